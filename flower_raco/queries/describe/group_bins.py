"""Choose a numeric column's bins for the groups, from its histogram over all records."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.statistics.columns import EDGES
from flower_raco.queries.describe.limits import widened
from flower_raco.queries.describe.quantiles import BinnedColumn

_MANY_ZEROS = 0.2
"""The share of the values in a bin at 0 from which exact zeros could reach the lower quartile."""
_MIN_BINS = 5
"""The fewest bins between the limits. It is odd, so that no edge lies at the middle of the limits.

Values that fill a tiny part of bounds such as -1e6 and 1e6 then share one bin, which shows it.
"""
_EVEN_EDGES, _EVEN_WITHIN_BIN = 0.3, 0.02
"""The weight of an even spread between the limits, beside that of all the records' distribution.

The first places the edges, so that a small group in a tail gets bins too. The second interpolates
within a bin, and only has to make the ranks increase strictly.
"""


@dataclass(frozen=True, eq=False)
class Binning:
    """The limits and the bin edges with which every group's values of one column are summed.

    Attributes:
        column: The column as the sites encoded it.
        overall: The histogram of all the records, or None if the noise hid it.
        limits: The values to which the cells are clamped for means and standard deviations.
        padded_edges: The bin edges in the column's own units, padded with infinity.
    """

    column: NumberColumn
    overall: BinnedColumn | None
    limits: Floats
    padded_edges: Floats

    @property
    def edges(self) -> Floats:
        """The bin edges without their padding, in increasing order."""
        return self.padded_edges[np.isfinite(self.padded_edges)]

    @property
    def is_inside_bounds(self) -> tuple[bool, bool]:
        """Whether each limit is inside the job's bounds.

        If so, the outer bin holds the cells beyond the limit. If not, it holds those at the bound
        or beyond it, which the sites' encoding does not tell apart.
        """
        (low, high), (least, most) = self.limits, self.column.ends
        return bool(low > least), bool(high < most)

    @cached_property
    def _ranks(self) -> tuple[Floats, Floats]:
        return _ranks(self.overall, self.limits, _EVEN_WITHIN_BIN)

    @cached_property
    def _ranks_at_edges(self) -> Floats:
        return np.concatenate([[0], np.interp(self.edges, *self._ranks), [1]])

    @property
    def overall_shares(self) -> Floats:
        """The share of all the records that each bin was expected to hold, never quite 0."""
        return np.diff(self._ranks_at_edges).clip(min=np.finfo(float).eps)

    @property
    def overall_variance(self) -> float | None:
        """The variance that `overall` suggests, if the limits are scaled to -1 and 1, or None."""
        if self.overall is None:
            return None
        values = self.overall.quantiles(np.linspace(0, 1, 1001)[1:-1]).clip(*self.limits)
        return float(np.var(2 * values / np.ptp(self.limits)))

    def values_at(self, positions: Floats) -> Floats:
        """Return values inside bins, as if each bin's cells were spread as all the records' are.

        Args:
            positions: Each is a bin's index, plus the share of the bin's cells below the value.
        """
        (values, ranks), at_edges = self._ranks, self._ranks_at_edges
        wanted = np.interp(positions, np.arange(len(at_edges)), at_edges)
        found, (below, above) = np.interp(wanted, ranks, values), widened(self.column, np.zeros(2))
        is_zero = (below <= found) & (found <= above) & (self.limits[0] <= 0 <= self.limits[1])
        return np.where(is_zero, 0.0, found)


def choose_edges(
    column: NumberColumn,
    overall: BinnedColumn | None,
    limits: Floats,
    is_integer: bool,
    signal: float,
) -> Floats:
    """Return bin edges that suit a column's groups, in its own units and padded with infinity.

    Args:
        column: The column as the sites encoded it.
        overall: The histogram of all the records, or None if the noise hid it.
        limits: The limits for the column's means. The outer edges lie at them.
        is_integer: Whether the column holds only integers, so that edges go between integers.
        signal: A typical group's number of filled cells, over the noise in one bin. More bins add
            more noise to a quartile, and fewer leave more to interpolation.
    """
    count = int(np.clip(max(signal, 0) ** 0.5, _MIN_BINS, EDGES - 3)) if overall else _MIN_BINS
    values, ranks = _ranks(overall, limits, _EVEN_EDGES)
    inner = np.interp(np.arange(1, count) / count, ranks, values)
    outer = widened(column, limits)
    if is_integer:
        inner, outer = np.floor(inner) + 0.5, limits + np.array([-0.5, 0.5])
    inner = inner[(limits[0] < inner) & (inner < limits[1])]
    if overall and not is_integer and limits[0] <= 0 <= limits[1] and _may_be_often_zero(overall):
        around = widened(column, np.zeros(2))
        inner = np.append(inner, around[(outer[0] < around) & (around < outer[1])])
    # Widening a range whose ends are swapped narrows it.
    outer = np.where(limits == column.ends, widened(column, limits[::-1])[::-1], outer)
    edges = np.unique(np.append(inner.clip(*outer), outer))
    return np.pad(edges, (0, EDGES - len(edges)), constant_values=np.inf)


def _may_be_often_zero(overall: BinnedColumn) -> bool:
    """Return whether so many values are at or near 0 that exact zeros need a bin of their own."""
    at = int((overall.edges < overall.column.features_of(np.zeros(1))).sum())
    return bool(overall.counts[max(at - 1, 0) : at + 2].max() > _MANY_ZEROS * overall.total)


def _ranks(overall: BinnedColumn | None, limits: Floats, even: float) -> tuple[Floats, Floats]:
    """Return values between the limits, and their ranks, which increase strictly from 0 to 1.

    A rank mixes the share of all records below the value with, at weight `even`, an even spread.
    """
    if overall is None:
        return limits, np.array([0.0, 1.0])
    values = np.unique(np.append(overall.column.values_at(overall.edges).clip(*limits), limits))
    below = overall.shares_below(values)
    below[[0, -1]] = 0, 1
    return values, (1 - even) * below + even * (values - limits[0]) / np.ptp(limits)
