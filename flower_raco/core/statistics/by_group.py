"""Statistics that describe a table's columns within each group, for `describe --by`.

The groups are those of the plan's last partition: its group columns, such as `@site`, or the label
if it has none. A row is in exactly one group, and a person's weights add up to at most 1. So
splitting a sum by group leaves its sensitivity unchanged.
"""

import math
from functools import partial

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, namespace, sums_by_index
from flower_raco.core.spec.columns import ListColumn, NumberColumn
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.base import Argument, Dimensions
from flower_raco.core.statistics.columns import (
    EDGES,
    Bins,
    ColumnStatistic,
    Counts,
    binned_cells,
    dense_slices,
    for_each_number,
    numeric_cells,
)
from flower_raco.core.statistics.micro_batch import MicroBatch

MAX_GROUPS = 100
"""The most groups, besides the one for cells that are empty or undeclared."""
MAX_SUMS = 250_000
"""The most numbers in one statistic, over all groups."""


def group_count(strata: Strata) -> int:
    """Return the number of groups, including any for cells that are empty or undeclared.

    Args:
        strata: The plan's strata.
    """
    partition = strata.partitions[-1]
    return math.prod(partition.shape[:-1]) if partition.columns else partition.labels


def _sum_by_group(
    rows: MicroBatch, indices: DeviceArray, terms: DeviceArray, width: int
) -> DeviceArray:
    """Add each row's fixed-point term at its group and index, to give (groups, `width`)."""
    partition, count = rows.strata.partitions[-1], group_count(rows.strata)
    located = rows.located[-1] - partition.span.start
    groups = located // (math.prod(partition.shape) // count)
    return sums_by_index(groups * width + indices, terms, count * width).reshape(count, width)


class GroupStatistic(ColumnStatistic):
    """A sum that describes a table's columns in each group. Its first axis runs over the groups."""

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        groups = group_count(dimensions.strata) - bool(dimensions.strata.partitions[-1].columns)
        if groups > MAX_GROUPS:
            raise ValueError(f"there are {groups:,} groups, and the limit is {MAX_GROUPS}")
        if (sums := math.prod(self.shape(dimensions))) > MAX_SUMS:
            raise ValueError(
                f"the {self.title} are {sums:,} numbers, and the limit is {MAX_SUMS:,}; "
                "use fewer groups, columns or categories"
            )


class GroupCounts(GroupStatistic, Counts):
    """The `Counts` of each group."""

    title = "counts of categories and empty cells in each group"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return group_count(dimensions.strata), *super().shape(dimensions)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        schema, weights = rows.strata.schema, exact.weights_in_units(rows.weights)
        counts, dense = [], dense_slices(schema)
        for codes, (name, count) in zip(rows.codes, schema.coded.items(), strict=True):
            if isinstance(schema.columns[name], ListColumn):
                listed = rows.inputs.rows.numbers[:, dense[name]].T
                counts += [_sum_by_group(rows, 0, weights * each, 1) for each in listed]
            else:
                counts.append(_sum_by_group(rows, codes, weights, count))
        return rows.xp.concatenate(counts, 1)


class GroupBins(GroupStatistic, Bins):
    """The `Bins` of each group. All groups have the same edges."""

    title = "histograms of the numeric columns in each group"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return group_count(dimensions.strata), *super().shape(dimensions)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        counts = [_sum_by_group(rows, *each, EDGES + 1) for each in binned_cells(rows)]
        return rows.xp.stack(counts, 1)


LIMITS = Argument("limits", is_positive=False, shape=partial(for_each_number, 2))
"""Each numeric column's lower and upper limit, on its feature's scale. The default is -1 and 1."""


class GroupMoments(GroupStatistic, Bins):
    """The sums from which each numeric column's mean and variance in each group follow.

    A filled cell's value, in the column's own units, is clamped to limits that the coordinator
    chooses and scaled to t in [-1, 1]. The row adds its weight times (a t, b (2 t^2 - 1)), where
    a^2 + b^2 = 1. Whatever the limits are, that has a norm of at most 1. With N numeric columns,
    the L2 sensitivity is therefore sqrt(N), as for `Bins`.
    """

    title = "means and variances of the numeric columns in each group"
    arguments = (LIMITS,)
    factors = math.sqrt(0.5), math.sqrt(0.5)
    """The factors a and b."""

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return group_count(dimensions.strata), super().shape(dimensions)[0], 2

    def sum(self, rows: MicroBatch) -> DeviceArray:
        xp, (features, are_filled) = rows.xp, numeric_cells(rows)
        columns = [c for c in rows.strata.schema.columns.values() if isinstance(c, NumberColumn)]
        limits, sums = LIMITS.value_in(rows), []
        for at, column in enumerate(columns):
            ends = np.array([-1.0, 1.0]) if limits is None else limits[at]
            low, high = column.values_at(ends).tolist()
            fraction = (_values_at(column, features[at]) - low) / (high - low)
            scaled = xp.nan_to_num(2 * fraction - 1).clip(-1, 1)  # The limits may be equal.
            weights = rows.weights * are_filled[at]
            for term, factor in zip((scaled, 2 * scaled * scaled - 1), self.factors, strict=True):
                terms = exact.truncate(weights * term, exact.BITS, factor)
                sums.append(_sum_by_group(rows, 0, terms, 1))
        return xp.concatenate(sums, 1).reshape(-1, len(columns), 2)


def _values_at(column: NumberColumn, features: DeviceArray) -> DeviceArray:
    """Return `column.values_at(features)`, with rounding that depends on no other record."""
    is_log = column.scale == "log"
    low, high = (math.copysign(math.log1p(abs(e)), e) if is_log else e for e in column.ends)
    values = low + (features + 1) * ((high - low) / 2)
    return namespace(values).sign(values) * (1 / exact.exp(-abs(values)) - 1) if is_log else values
