"""Estimate a numeric column's quantiles from noisy histograms, and choose its bounds from them.

Each round places its bins where the previous round found the values, so the declared bounds may be
far too wide. Edges are on the scale of the column's feature, which runs from -1 to 1.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.statistics.columns import EDGES

_SIGNIFICANT = 3.7
"""A window of bins is occupied if its count exceeds this many standard deviations of the noise.

Noise alone reaches that in 2% of histograms.
"""
_WINDOWS = 1, 2, 4
"""The widths of the windows of adjacent bins tested against noise. Wide ones find thin tails."""
_SIGMAS_PER_BIN, _MIN_EDGES = 4, 12
"""The count to aim for in each bin, in standard deviations of the noise, and the fewest edges.

A small table gets fewer edges, so that its bins reach that count.
"""
_UNUSED = 2.0
"""The value that pads the edges to a fixed length. It exceeds any encoded value, so adds no bin."""


@dataclass(frozen=True, eq=False)
class BinnedColumn:
    """One round's noisy histogram of a numeric or date column.

    Attributes:
        column: The column as the sites encoded it.
        padded_edges: The bin edges that the sites were sent, padded to a fixed length.
        padded_counts: The noisy count of each bin, including the bins of the padding.
        sigma: The standard deviation of the noise in each count.
    """

    column: NumberColumn
    padded_edges: Floats
    padded_counts: Floats
    sigma: float

    @cached_property
    def edges(self) -> Floats:
        """The bin edges without their padding, in increasing order."""
        return self.padded_edges[self.padded_edges < _UNUSED]

    @property
    def counts(self) -> Floats:
        """The counts below the first edge, between each pair of edges, and above the last."""
        return self.padded_counts[: len(self.edges) + 1]

    @cached_property
    def occupied(self) -> Mask:
        """A mask of the bins that seem to hold data, and not only noise.

        A bin is marked if it is in a window of adjacent bins whose sum is significantly above zero.
        So the neighbours of a well-filled bin are marked too.
        """
        occupied = np.zeros(len(self.counts), dtype=bool)
        for width in _WINDOWS[: len(occupied)]:
            window = np.ones(min(width, len(occupied)))
            sums = np.convolve(self.counts, window, "valid")
            occupied |= np.convolve(sums > _SIGNIFICANT * self.sigma * width**0.5, window) > 0
        return occupied

    @cached_property
    def total(self) -> float:
        """The noisy number of people in the bins that stand out from the noise (`occupied`)."""
        return max(float(self.counts[self.occupied].sum()), 0)

    @cached_property
    def _cumulative_shares(self) -> Floats:
        """The share of the cells below each edge, made monotonic since noisy counts can be < 0."""
        below = (self.counts * self.occupied).cumsum()[:-1] / self.total
        return np.asarray(isotonic_regression(below).x.clip(0, 1))

    def shares_below(self, values: Floats) -> Floats:
        """Return the estimated share of the non-empty cells that lie below each value.

        Args:
            values: Values in the column's own units.
        """
        return np.asarray(
            np.interp(self.column.features_of(values), self.edges, self._cumulative_shares)
        )

    def quantiles(self, levels: Floats) -> Floats:
        """Return the estimated quantiles, in the column's own units.

        No quantile is beyond the outermost edges, because the two outer bins reach to the declared
        bounds, which may be a million times too wide.

        Args:
            levels: The share of the cells that lies below each quantile.
        """
        return self.column.values_at(np.interp(levels, self._cumulative_shares, self.edges))

    @property
    def level_noise(self) -> float:
        """The standard deviation that the noise causes in the share of cells below the median."""
        return float(self.sigma * self.occupied.sum() ** 0.5 / 2 / self.total)

    def next_edges(self, is_integer: bool) -> Floats:
        """Return the next round's bin edges, which subdivide the bins that seem to hold data.

        A bin gets edges in proportion to the square root of its count, so that fuller bins get more
        but one common value does not take them all. The result is padded to a fixed length.

        Args:
            is_integer: Whether the column holds only integers.
        """
        nodes, chosen = np.concatenate([[-1], self.edges, [1]]), self.occupied.copy()
        chosen[[0, -1]] = self.counts[[0, -1]] > _SIGNIFICANT * self.sigma
        if not chosen.any():
            return self.padded_edges
        borders = nodes[np.diff(chosen, prepend=False, append=False)]
        wanted = np.clip(self.total // (_SIGMAS_PER_BIN * self.sigma), _MIN_EDGES, EDGES)
        roots = np.sqrt(self.counts.clip(min=0) + self.sigma)
        weights = np.append(0, roots * chosen * (np.diff(nodes) > 0))
        levels = np.linspace(0, weights.sum(), max(int(wanted) - len(borders), 0) + 2)[1:-1]
        edges = np.append(borders, np.interp(levels, weights.cumsum(), nodes))
        if is_integer:  # Put each edge halfway between integers, and move the outermost outwards.
            values = self.column.values_at(edges)
            ends = np.ceil(values.min()) - 0.5, np.floor(values.max()) + 0.5
            edges = self.column.features_of(np.append(np.floor(values) + 0.5, ends))
        edges = np.unique(edges)
        edges = np.delete(edges, np.s_[1 : 1 + max(len(edges) - EDGES, 0)])
        return np.pad(edges, (0, EDGES - len(edges)), constant_values=_UNUSED)


_TAILS = 0.01, 0.003, 0.001
"""The share of cells to leave beyond each new bound. If the bounds coincide, the next is tried."""
_QUARTILES = np.array([0.25, 0.75])
_MIN_SPREAD, _MIN_LOG_GAIN = 0.15, 1.5
"""When to choose a log scale: if the interquartile range is less than the first constant as a share
of the bounds, and a log scale multiplies that share by more than the second.
"""
_MIN_RANGE = 2.0**-21
"""An encoded range narrower than this counts as one value, since sites round to 2**-24."""


def tightened(
    column: NumberColumn, histogram: BinnedColumn, is_integer: bool
) -> NumberColumn | None:
    """Choose a column's new `min` and `max`, which cut off only its tails, and its scale.

    Args:
        column: The column as the job declares it. The new bounds stay within its bounds.
        histogram: The column's latest histogram.
        is_integer: Whether the column holds only integers.

    Returns:
        The column with its new bounds and scale (linear or log), or None if it seems to be
        constant.
    """
    for tail in _TAILS:
        ends = histogram.quantiles(np.array([tail, 1 - tail]))
        if np.ptp(histogram.column.features_of(ends)) > _MIN_RANGE:
            low, high = rounded(ends, ends, 2, is_integer).clip(*column.ends).tolist()
            if low < high:
                break
    else:
        return None
    linear = _with_bounds(column, low, high, "linear")
    quartiles = rounded(histogram.quantiles(_QUARTILES), ends, 6, is_integer)
    linear_spread = np.ptp(linear.features_of(quartiles)) / 2
    if isinstance(column, DateColumn) or linear_spread >= _MIN_SPREAD:
        return linear
    # On a log scale a small bound matters as much as a large one, so each keeps two digits.
    log_ends = [float(f"{end:.2g}") * (abs(end) >= 1) for end in ends]
    low, high = np.clip(log_ends, *column.ends).tolist()
    if low >= high:
        return linear
    log = _with_bounds(column, low, high, "log")
    log_spread = np.ptp(log.features_of(quartiles)) / 2
    return log if log_spread > max(_MIN_LOG_GAIN * linear_spread, _MIN_SPREAD / 2) else linear


def _with_bounds(column: NumberColumn, low: float, high: float, scale: str) -> NumberColumn:
    """Copy a column with new bounds and a new scale. Adding 0.0 turns -0.0 into 0.0."""
    ends = {"min": column.cell_of(low + 0.0), "max": column.cell_of(high + 0.0)}
    return column.model_copy(update=ends | {"scale": scale})


def rounded(values: Floats, ends: Floats, digits: int, is_integer: bool) -> Floats:
    """Return values rounded to a precision that suits their range.

    Args:
        values: The numbers to round.
        ends: The lowest and the highest value of the range.
        digits: The number of significant digits, counted on half the range's width. A wider range
            therefore keeps fewer decimals.
        is_integer: Whether the column holds only integers, so that no decimals are kept.
    """
    spread = float(np.ptp(ends)) or abs(float(ends[0])) or 1.0
    decimals = digits - math.ceil(math.log10(spread / 2))
    decimals = min(decimals, 0) if is_integer else decimals
    return np.array([round(value, decimals) + 0.0 for value in values.tolist()])
