"""The features that a `pairs` model adds to an additive one: products of two columns' factors.

A cell falls in a *bin*: its category, or one of `NUMBER_BINS` equal parts of a number's range, or
its special value. The coordinator picks a few columns, and merges each one's bins into a few
*groups*. A *factor* gives a number to each group of one column, and an *interaction* is the product
of two columns' factors.

The coordinator chooses all of this during a run, so a site trusts none of it. The shapes follow
from the schema alone, and every value is forced into its range. Whatever was chosen, each row then
costs the same work, and gets features within [-1, 1] that depend on that row alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, Ints, namespace, take
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.schema import Schema

NUMBER_BINS = 128
"""The number of equal bins in a number's range. As a power of two, it makes the edges exact."""
MAX_GROUPS = 11
"""The most groups of one column. With more, each would hold too few rows for the noise."""
MAX_PICKED = 9
"""The most columns that take part in interactions. Their 36 pairs share one sum's budget."""
_FACTOR_BITS = exact.FEATURE_BITS // 2
"""The fractional bits of a factor, so that a product of two is a feature with no rounding."""

Place = Callable[[NDArray[Any]], DeviceArray]
"""A function that moves an array to the device that holds the rows."""


def bin_counts(schema: Schema) -> list[int]:
    """Return the number of bins of each column in `Schema.pairable`.

    A number's bins are its `NUMBER_BINS` ranges, and then one for each of its indicators.

    Args:
        schema: The description of the table.
    """
    indicators = {name: at.stop - at.start for name, at in schema.indicator_slices.items()}
    return [
        column.width if column.categories else NUMBER_BINS + indicators.get(name, 0)
        for name, column in schema.pairable.items()
    ]


def picked_count(schema: Schema) -> int:
    """Return how many columns the coordinator picks.

    Args:
        schema: The description of the table.
    """
    return min(len(schema.pairable), MAX_PICKED)


def column_pairs(schema: Schema) -> Ints:
    """Return every pair of the picked columns, as their positions, with shape (pairs, 2).

    Args:
        schema: The description of the table, which decides how many columns are picked.
    """
    return np.array(list(combinations(range(picked_count(schema)), 2)))


def bins_of(schema: Schema, rows: CompactRows) -> DeviceArray:
    """Return each row's bin in each column of `Schema.pairable`, as (columns, rows).

    Args:
        schema: The description of the table.
        rows: The encoded rows.
    """
    xp, bins = namespace(rows.numbers), []
    position = {feature: index for index, feature in enumerate(rows.numbers_at.tolist())}
    one_hot = [name for name, column in schema.features.items() if column.categories]
    entries = dict(zip(one_hot, rows.places[len(rows.values) :], strict=True))
    spans, indicator_slices = schema.feature_slices, schema.indicator_slices
    for name in schema.pairable:
        if name in entries:  # The synthetic row of zeros is in no category, hence the floor.
            bins.append((entries[name] - spans[name].start).clip(min=0))
            continue
        feature = exact.rounded(rows.numbers[:, position[spans[name].start]], exact.FEATURE_BITS)
        own = ((feature + 1) * (NUMBER_BINS / 2)).clip(0, NUMBER_BINS - 1)
        indicators = range(schema.width)[indicator_slices.get(name, slice(0))]
        for number, at in enumerate(indicators, NUMBER_BINS):
            own = xp.where(rows.numbers[:, position[at]] > 0, number, own)
        bins.append(xp.asarray(own, dtype=xp.int32))
    return xp.stack(bins)


@dataclass(frozen=True, eq=False)
class Interactions:
    """Which interactions a model has. One that is not in use has factors of 0."""

    columns: Ints
    """The index in `Schema.pairable` of each picked column."""
    groups: Ints
    """The group of each bin, as (picked columns, the most bins of any column)."""
    pairs: Ints
    """For each interaction, the positions in `columns` of its two, as (interactions, 2)."""
    factors: Floats
    """Each group's value, within [-1, 1], as (interactions, 2, `MAX_GROUPS`)."""

    @staticmethod
    def shapes(schema: Schema) -> dict[str, tuple[int, ...]]:
        """Return the shape of each field, by the field's name.

        Args:
            schema: The description of the table.
        """
        picked = picked_count(schema)
        return {
            "columns": (picked,),
            "groups": (picked, max(bin_counts(schema))),
            "pairs": (schema.interactions, 2),
            "factors": (schema.interactions, 2, MAX_GROUPS),
        }

    @classmethod
    def size(cls, schema: Schema) -> int:
        """Return the length of `flat`.

        Args:
            schema: The description of the table.
        """
        return sum(map(math.prod, cls.shapes(schema).values()))

    @classmethod
    def from_flat(cls, schema: Schema, flat: Floats) -> Self:
        """Return the interactions that any finite numbers stand for, each forced into its range.

        Args:
            schema: The description of the table.
            flat: The fields' entries, end to end.
        """
        shapes = list(cls.shapes(schema).values())
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        columns, groups, pairs, factors = map(np.reshape, parts, shapes)
        return cls(
            columns.clip(0, len(schema.pairable) - 1).astype(np.int64),
            groups.clip(0, MAX_GROUPS - 1).astype(np.int64),
            pairs.clip(0, len(columns) - 1).astype(np.int64),
            exact.rounded(factors.clip(-1, 1), _FACTOR_BITS),
        )

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The fields, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def flat(self) -> Floats:
        """The fields' entries, end to end."""
        return np.concatenate([each.ravel() for each in self.arrays.values()], dtype=np.float64)

    @property
    def is_used(self) -> NDArray[np.bool_]:
        """Which interactions are in use."""
        return np.asarray(np.all(self.factors.any(axis=2), axis=1))

    def groups_of(self, bins: DeviceArray, place: Place = np.asarray) -> DeviceArray:
        """Return each row's group in each picked column, as (picked columns, rows).

        Args:
            bins: The result of `bins_of`.
            place: Moves an array to the device that holds `bins`.
        """
        picked = zip(place(self.groups), self.columns.tolist(), strict=True)
        return namespace(bins).stack([take(own, bins[column], 0) for own, column in picked])

    def added_to(
        self, rows: CompactRows, groups: DeviceArray, place: Place = np.asarray
    ) -> CompactRows:
        """Return encoded rows with the interactions' features filled in, just before the constant.

        Args:
            rows: The encoded rows, which do not store those features.
            groups: The result of `groups_of` for these rows.
            place: Moves an array to the device that holds the rows.
        """
        xp, count = namespace(groups), len(self.pairs)
        products = [
            take(left, groups[first], 0) * take(right, groups[second], 0)
            for (first, second), (left, right) in zip(
                self.pairs.tolist(), place(self.factors), strict=True
            )
        ]
        added = xp.stack([*products, rows.numbers[:, -1]], 1)
        added_at = place(np.arange(rows.width - 1 - count, rows.width))
        return replace(
            rows,
            numbers=xp.concatenate([rows.numbers[:, :-1], added], 1),
            numbers_at=xp.concatenate([rows.numbers_at[:-1], added_at]),
        )
