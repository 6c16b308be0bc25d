"""What a linear or additive model has learnt: each column's effect, in the column's own units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.families import LinearFamily, ModelFamily, linear_model
from flower_raco.core.spec.columns import Column, ListColumn, NumberColumn
from flower_raco.core.spec.schema import PIECES, Schema

_KNOTS = np.linspace(-1, 1, PIECES + 1)
"""The knots of an additive model's piecewise linear shape functions, with inputs scaled to ±1."""
POINTS = np.linspace(-1, 1, 4 * PIECES + 1)
"""Where a numeric column's effect is computed, with its range scaled to ±1. Includes every knot."""

GetParameters = Callable[[], Floats]
"""A function that returns a model's parameters. Called only if needed: it may run a user's code."""
EffectNoise = Mapping[str, Sequence[Sequence[float]]]
"""The standard deviation of the privacy noise in each `Effect.amounts`, by the effect's name."""
BAND_SIGMAS = 2.1
"""A band's half-width in standard deviations.

It is a little over the 1.96 of a 95% interval, since the standard deviation is itself an estimate.
"""


@dataclass(frozen=True, eq=False)
class Effect:
    """What one column adds to each of the model's outputs, at some of the column's values.

    Attributes:
        name: The column's name.
        column: The column's declaration in the job.
        values: The declared values, or a numeric column's values at the `POINTS` and then its
            special values. A final None stands for a blank or undeclared value. A numeric column
            has that entry only if one of its features flags blanks.
        amounts: The effects, as (outputs, values). They are 0 at the middle of a numeric column's
            range, and 0 on average over the declared categories. A list's values each add theirs.
        sigmas: The standard deviation of the privacy noise in each amount, or None if unknown.
    """

    name: str
    column: Column
    values: list[object]
    amounts: Floats
    sigmas: Floats | None = None

    @property
    def band(self) -> tuple[Floats, Floats]:
        """The ends of the range in which the privacy noise leaves each amount. NaN if unknown."""
        reach = np.nan if self.sigmas is None else BAND_SIGMAS * self.sigmas
        low, high = self.amounts - reach, self.amounts + reach
        if self.column.monotone and isinstance(self.column, NumberColumn):
            # On each side of the middle, every run's effect has the same sign.
            signs = POINTS if self.column.monotone == "increasing" else -POINTS
            above, below = np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)
            low[:, above], high[:, below] = low[:, above].clip(min=0), high[:, below].clip(max=0)
        return low, high


@singledispatch
def effects_of(
    family: ModelFamily, schema: Schema, parameters: GetParameters
) -> list[Effect] | None:
    """Compute what each column adds to a model's outputs (the column's effect).

    A model family whose outputs are a sum over the columns registers its own implementation.

    Args:
        family: The model's family.
        schema: The job's schema.
        parameters: Returns the model's parameters.

    Returns:
        The effect of each column other than text and images, or None if the family's columns have
        no separate effects.
    """
    return None


@effects_of.register
def _linear_effects(
    family: LinearFamily, schema: Schema, parameters: GetParameters
) -> list[Effect]:
    """Read the effects off the coefficients of a linear or additive model."""
    return column_effects(schema, linear_model(schema).coefficients(parameters()))


def column_effects(schema: Schema, weights: Floats) -> list[Effect]:
    """Return the effect of each column other than text and images. It is linear in the weights.

    Args:
        schema: The job's schema.
        weights: The weight of each feature in each output, as (outputs, features).
    """
    effects = []
    if len(weights) > 1:  # With several classes, only the differences between logits matter.
        weights = weights - weights.mean(axis=0)
    curves, indicators = set(schema.curves), schema.indicator_slices
    for name, features in schema.feature_slices.items():
        column, own = schema.columns[name], weights[:, features]
        if column.categories:
            centred = own - own[:, :-1].mean(axis=1, keepdims=True)
            effects.append(Effect(name, column, [*column.categories, None], centred))
        elif isinstance(column, ListColumn):
            effects.append(Effect(name, column, [*column.any_of, None], own))
        elif isinstance(column, NumberColumn):
            amounts = own[:, :1] * POINTS
            if name in curves:
                amounts += [np.interp(POINTS, _KNOTS, hats) for hats in own[:, 1 : PIECES + 2]]
            values, middle = column.decode(POINTS), amounts[:, [len(POINTS) // 2]]
            if name in indicators:
                values += [*column.special_cells, *[None] * schema.with_indicators]
                amounts = np.hstack([amounts, weights[:, indicators[name]]])
            effects.append(Effect(name, column, values, amounts - middle))
    return effects


def with_noise(effects: Sequence[Effect], noise: EffectNoise) -> list[Effect]:
    """Return effects with their `sigmas`, where these are known.

    Args:
        effects: A model's effects.
        noise: The `effect_noise` of the model's report. An entry of another shape than its effect
            is about another model, and counts as unknown.
    """

    def is_known(effect: Effect) -> bool:
        outputs, values = effect.amounts.shape
        return list(map(len, noise.get(effect.name, ()))) == [values] * outputs

    return [replace(e, sigmas=np.array(noise[e.name])) if is_known(e) else e for e in effects]


def effects_table(
    family: ModelFamily, schema: Schema, parameters: GetParameters, noise: EffectNoise
) -> pd.DataFrame:
    """Return a table of what each column adds to a model's output, at a range of its values.

    The table's columns are `column`, `value`, `effect`, `low` and `high`, and also `class` for a
    multiclass model.

    Args:
        family: The model's family.
        schema: The job's schema.
        parameters: Returns the model's parameters.
        noise: The `effect_noise` of the model's report.

    Raises:
        UserError: If the model is a network, whose columns have no separate effects.
    """
    effects = effects_of(family, schema, parameters)
    if effects is None:
        raise UserError(
            "in a neural network the columns act together, so no column has an effect of its own; "
            "train a linear or additive model to get effects"
        )
    classes = schema.classes if schema.outputs > 1 else [None]
    rows = [
        (effect.name, value, label, *numbers)
        for effect in with_noise(effects, noise)
        for label, *of_class in zip(classes, effect.amounts, *effect.band, strict=True)
        for value, *numbers in zip(effect.values, *of_class, strict=True)
    ]
    amounts = ["effect", "low", "high"]
    table = pd.DataFrame(rows, columns=["column", "value", "class", *amounts], dtype=object)
    table = table.astype({"column": str} | dict.fromkeys(amounts, float))
    return table if schema.outputs > 1 else table.drop(columns="class")
