"""What each pair of columns adds to a `pairs` model's outputs, beyond the columns' own effects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.models.interactions import NUMBER_BINS, Interactions, bin_counts
from flower_raco.core.models.pairs import split_parameters
from flower_raco.core.spec.columns import Column, DateColumn, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.report.effects import BAND_SIGMAS, EffectNoise, GetParameters

_BLANK = "(blank)"
_OTHER = "(blank or other)"
_EDGE_PRECISION = 0.02
"""How precisely a label gives the edge of a range, as a share of a bin's width."""


class Side(NamedTuple):
    """One column of a pair, with its values in the sets that the pair treats alike.

    Values that are too rare to take part in the pair are in no set.
    """

    name: str
    """The column's name."""
    labels: list[str]
    """Each set in words: a range of numbers, or a list of values."""
    factors: Floats
    """The factor of each set in each of the pair's interactions, as (interactions, sets)."""


@dataclass(frozen=True, eq=False)
class Pair:
    """Two columns that interact.

    Attributes:
        first: The column that comes first in the job.
        second: The other column.
        features: The index of each of the pair's interactions among the model's features.
    """

    first: Side
    second: Side
    features: Ints

    @property
    def key(self) -> str:
        """The pair's name in a report's `effect_noise`. No column's name starts with @."""
        return f"@{self.first.name} @{self.second.name}"

    def amounts(self, weights: Floats) -> Floats:
        """Return the pair's effect, as (outputs, the first column's sets times the second's).

        Args:
            weights: The weight of each feature in each output, as (outputs, features).
        """
        own = weights[:, self.features]
        if len(own) > 1:  # With several classes, only the differences between logits matter.
            own = own - own.mean(axis=0)
        table = np.einsum("of,fi,fj->oij", own, self.first.factors, self.second.factors)
        return np.asarray(table.reshape(len(own), -1))


def pairs_in(schema: Schema, interactions: Interactions) -> Iterator[Pair]:
    """Yield each pair of columns that has an interaction, in the job's order of columns.

    Args:
        schema: The job's schema.
        interactions: The model's interactions.
    """
    names, counts, is_used = list(schema.pairable), bin_counts(schema), interactions.is_used
    for pair in np.unique(interactions.pairs[is_used], axis=0):
        slots = np.flatnonzero(is_used & (interactions.pairs == pair).all(axis=1))
        sides = []
        for side, position in enumerate(pair):
            index = interactions.columns[position]
            groups = interactions.groups[position, : counts[index]]
            by_bin = interactions.factors[slots, side][:, groups]
            sides.append(_side(names[index], schema.columns[names[index]], by_bin))
        if all(side.labels for side in sides):
            yield Pair(sides[0], sides[1], schema.interaction_slots.start + slots)


class PairEffect(NamedTuple):
    """What a pair adds to each output, with arrays of shape (outputs, first's sets, second's)."""

    pair: Pair
    """The two columns, and the sets of their values."""
    amounts: Floats
    """What is added for each two sets."""
    reach: Floats
    """How far the noise may have moved each amount, given the interactions, or NaN if unknown."""


def pair_effects(schema: Schema, parameters: GetParameters, noise: EffectNoise) -> list[PairEffect]:
    """Return the effect of each pair of columns that interact. Only a `pairs` model has any.

    Args:
        schema: The job's schema.
        parameters: Returns the model's parameters.
        noise: The `effect_noise` of the model's report.
    """
    if not schema.interactions:
        return []
    weights, interactions = split_parameters(schema, parameters())
    effects = []
    for pair in pairs_in(schema, interactions):
        amounts = pair.amounts(weights)
        reach = BAND_SIGMAS * np.broadcast_to(noise.get(pair.key, np.nan), amounts.shape)
        shape = len(amounts), len(pair.first.labels), len(pair.second.labels)
        effects.append(PairEffect(pair, amounts.reshape(shape), reach.reshape(shape)))
    return effects


def with_pair_rows(
    table: pd.DataFrame, schema: Schema, effects: Sequence[PairEffect]
) -> pd.DataFrame:
    """Return a table of effects with a row for each cell of each pair, if the model is `pairs`.

    Args:
        table: The columns' own effects, from `effects_table`.
        schema: The job's schema.
        effects: The result of `pair_effects`.
    """
    if not schema.interactions:
        return table
    rows = table.assign(with_column=None, with_value=None).to_dict("records")
    for pair, amounts, reach in effects:
        for (output, row, column), amount in np.ndenumerate(amounts):
            margin = reach[output, row, column]
            rows.append(
                {"column": pair.first.name, "value": pair.first.labels[row]}
                | {"with_column": pair.second.name, "with_value": pair.second.labels[column]}
                | {"class": schema.classes[output], "effect": amount}
                | {"low": amount - margin, "high": amount + margin}
            )
    names = [*table.columns[:2], "with_column", "with_value", *table.columns[2:]]
    return pd.DataFrame(rows, columns=names, dtype=object).astype(table.dtypes.to_dict())


def _side(name: str, column: Column, by_bin: Floats) -> Side:
    """Merge the bins that have the same factors, which are given as (interactions, bins)."""
    if not isinstance(column, NumberColumn):
        return Side(name, *_merged([*map(str, column.categories), _OTHER], by_bin))
    ranges, special = np.split(by_bin, [NUMBER_BINS], axis=1)
    starts = np.flatnonzero(np.diff(ranges).any(axis=0)) + 1
    values = [*map(str, column.special_cells), _BLANK][: special.shape[1]]
    labels, factors = _merged(values, special)
    factors = np.hstack([ranges[:, [0, *starts]], factors])
    return Side(name, [*_range_labels(column, starts), *labels], factors)


def _merged(values: list[str], factors: Floats) -> tuple[list[str], Floats]:
    """Return a label and the factors for each set of values whose factors are equal, and not 0."""
    sets: dict[bytes, list[int]] = {}
    for index, own in enumerate(factors.T):
        if own.any():
            sets.setdefault(own.tobytes(), []).append(index)
    labels = [", ".join(values[index] for index in members) for members in sets.values()]
    return labels, factors[:, [members[0] for members in sets.values()]]


def _range_labels(column: NumberColumn, starts: Ints) -> list[str]:
    """Return a label for each range of a number, given the bins at which later ranges start."""
    edges = column.values_at(2 * starts / NUMBER_BINS - 1)
    if isinstance(column, DateColumn):
        texts = [str(column.cell_of(day)) for day in np.ceil(edges)]
    else:
        widths = edges - column.values_at(2 * (starts - 1) / NUMBER_BINS - 1)
        decimals = np.ceil(-np.log10(widths * _EDGE_PRECISION)).clip(min=0).astype(int)
        texts = [f"{edge:.{places}f}" for edge, places in zip(edges, decimals, strict=True)]
    if not texts:
        return ["any amount"]
    inner = [f"{low} to {high}" for low, high in pairwise(texts)]
    return [f"below {texts[0]}", *inner, f"from {texts[-1]}"]
