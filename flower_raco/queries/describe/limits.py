"""Choose the limits to which a numeric column is clamped for its means and standard deviations.

A mean's noise is in proportion to the distance between the limits, so they cannot be the job's
bounds if those are far too wide. But limits that cut off a tail bias the mean.
"""

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.queries.describe.quantiles import BinnedColumn

_TAIL_SIGMAS, _MAX_TAIL = 2.0, 0.15
"""The cells at each end that a histogram cannot place: a multiple of the noise in a bin, but at
most a share of all the cells.
"""
_MOST_CLAMPED = 0.015
"""The largest share of the cells that each limit aims to leave beyond it."""
_MAX_MISSED = 0.32
"""A histogram has lost track of the values if a larger share lies beyond one end of its range."""
_MARGIN = 0.1
"""How much further out each limit lies, as a share of the values' range."""
_NEAR_BOUND = 0.3
"""A limit moves out to the job's bound if that is within this share of the values' range."""
_ROUNDING = np.array([-1, 1]) * 2.0**-21
"""What to add to a range of features so that it allows for the sites' rounding of them."""
_NEAR_ZERO = 1e-3
"""If no value is seen below 0 by this share of their range, the lower limit stops at 0."""


def without_lost(
    rounds: list[BinnedColumn], usable: list[BinnedColumn], filled: float
) -> list[BinnedColumn]:
    """Return the usable histograms, without any last ones that miss many of the values.

    In a small table, each round may narrow its bins to the part that stood out from the noise.

    Args:
        rounds: Each round's histogram of a column, over all the records.
        usable: Those that agree with the column's counts.
        filled: The noisy number of cells that hold an amount.
    """
    while usable and _counts_beyond(rounds, _core(usable)).max() > _MAX_MISSED * filled:
        usable = usable[:-1]
    return usable


def choose_limits(
    rounds: list[BinnedColumn], usable: list[BinnedColumn], filled: float, is_integer: bool
) -> Floats:
    """Return round limits, within the job's bounds, that hold nearly all of a column's values.

    Args:
        rounds: Each round's histogram of the column, over all the records.
        usable: The result of `without_lost`. Without any, the limits are the bounds.
        filled: The noisy number of cells that hold an amount.
        is_integer: Whether the column holds only integers.
    """
    column = rounds[0].column
    bounds = np.array(column.ends, float)
    if not usable:
        return bounds
    # Extend each end as if its tail were exponential, starting from the median.
    core, aim = _core(usable), min(_tail(usable[-1]), _MOST_CLAMPED)
    tails = (_counts_beyond(rounds, core) / filled).clip(aim, _MAX_MISSED)
    median = usable[-1].quantiles(np.array([0.5])).clip(*core)
    found = median + (core - median) * np.log(0.5 / aim) / np.log(0.5 / tails)
    width = max(np.ptp(widened(column, found)), is_integer)
    step = max(10 ** np.floor(np.log10(width / 5)), is_integer)
    low, high = (found + np.array([-_MARGIN, _MARGIN]) * width) / step
    limits = np.array([float(f"{each * step:.12g}") + 0.0 for each in (low // 1, -(-high // 1))])
    limits = np.where(np.abs(bounds - found) <= _NEAR_BOUND * width, bounds, limits.clip(*bounds))
    is_never_negative = core[0] >= -(0.5 if is_integer else _NEAR_ZERO * width) and limits[1] > 0
    return np.array([max(limits[0], 0), limits[1]]) if is_never_negative else limits


def widened(column: NumberColumn, ends: Floats) -> Floats:
    """Return a range, widened by a little more than the sites' rounding of a feature.

    Args:
        column: The column as the sites encoded it.
        ends: The range's lower and upper end, in the column's own units.
    """
    return column.values_at(column.features_of(ends) + _ROUNDING)


def _core(usable: list[BinnedColumn]) -> Floats:
    """Return the range of the values that stand out from the noise in the last two histograms.

    Noise alone can fill a far bin, but seldom does so in two rounds.
    """
    seen = [each.quantiles(np.array([_tail(each), 1 - _tail(each)])) for each in usable[-2:]]
    return np.sort([max(low for low, _ in seen), min(high for _, high in seen)])


def _tail(histogram: BinnedColumn) -> float:
    """Return the share of the cells at each end that a histogram cannot tell from its noise."""
    return min(_TAIL_SIGMAS * histogram.sigma / histogram.total, _MAX_TAIL)


def _counts_beyond(rounds: list[BinnedColumn], ends: Floats) -> Floats:
    """Return the number of cells below a range and above it, pooled over every round's bins.

    Half a standard deviation is subtracted, so that noise seldom makes a short tail look long.
    """
    counts, precisions = [], []
    for each in rounds:
        nodes = np.concatenate([[-1], each.edges, [1]])
        # Look just outside the range, so that a common value at one of its ends is not beyond it.
        low, high = np.interp(each.column.features_of(ends) + _ROUNDING, nodes, range(len(nodes)))
        indices = np.arange(len(each.counts))
        portions = np.array([low - indices, indices + 1 - high]).clip(0, 1)
        counts.append(portions @ each.counts)
        of_noise = each.sigma**2 * (portions**2).sum(1).clip(min=1)
        # The cells of a bin that holds one of the ends could be on either side of it.
        precisions.append(1 / (of_noise + (portions * (1 - portions)) @ each.counts**2))
    return np.asarray(np.average(counts, 0, precisions) - np.sum(precisions, 0) ** -0.5 / 2)
