"""From a histogram to each constraint's estimate, interval and verdict.

Each rate gets Fieller's interval, which allows for error in its denominator; for exact counts of a
sample that is Wilson's. Sums of rates combine these by the method of variance estimates recovery.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from flower_raco.constraints.algebra import Inequalities, Rate, Rates
from flower_raco.constraints.histogram import Histogram
from flower_raco.core.base.arrays import Floats, Mask

# Half of the 5% that the intervals may miss is kept back, since combining them is approximate.
MISS = 0.025
_NOBODY = 1e-4

Verdict = Literal["met", "missed", "undecided"]


@dataclass(frozen=True, eq=False)
class RateIntervals:
    values: Floats
    low: Floats
    high: Floats
    sizes: Floats
    known: Mask
    """Whether the rate's denominator can be told from zero."""
    correlation: Floats

    def spread(self, matrix: Floats) -> Floats:
        """How far above its estimate each row of `matrix @ rates` may be."""
        reaches = matrix * np.where(matrix > 0, self.high - self.values, self.values - self.low)
        spread: Floats = np.sqrt(np.maximum(np.vecdot(reaches @ self.correlation, reaches), 0))
        return spread


@dataclass(frozen=True, eq=False)
class Estimate:
    rows: Inequalities
    rates: RateIntervals
    value: float | None
    low: float
    high: float
    worst: int | None
    """The index of the line whose figure is the estimate, or None if no line can be measured."""
    doubtful: int
    """The index of the line that may be furthest past the bound."""
    on_population: bool
    """Whether the interval allows for sampling, and so is about new records."""
    left_out: tuple[Rate, ...] = ()
    """The rates of undeclared rows that `rows` lacks, because they rest on too few records."""
    figure_with_left_out: float | None = None
    """The figure with those rates, if they are shown to be past the bound although they are few."""

    @property
    def verdict(self) -> Verdict:
        best, worst = (self.low, self.high)[:: self.rows.sign]
        if self.rows.sign * (best - self.rows.bound) > 0:
            return "missed"
        within = self.rows.sign * (worst - self.rows.bound) <= 0
        return "met" if within and self.rates.known.all() else "undecided"


def z_score(claims: int) -> float:
    """The deviations to allow on one side of each of so many simultaneous intervals."""
    return NormalDist().inv_cdf(1 - MISS / (2 * max(claims, 1)))


def estimate(rows: Inequalities, histogram: Histogram, claims: int = 1) -> Estimate:
    """Estimate one constraint's figure over all its lines.

    Args:
        rows: The constraint.
        histogram: The counts of all partitions.
        claims: How many constraints' intervals must hold together.
    """
    histogram = rows.judged_by(histogram)
    # The truly worst line alone decides whether the figure is worse than stated. Any line can
    # make it look worse than it is, so the other side allows for the number of lines.
    rates = rate_intervals(rows, histogram, z_score(claims))
    wide = rate_intervals(rows, histogram, z_score(claims * len(rows.lines)))
    known = ~(rows.uses & ~rates.known).any(axis=1)

    def most_excess(limit: float) -> Floats:
        matrix, constant = rows.linear(limit)
        return np.where(known, matrix @ rates.values + constant + rates.spread(matrix), np.inf)

    def least_excess(limit: float) -> Floats:
        matrix, constant = rows.linear(limit)
        return np.where(known, matrix @ rates.values + constant - wide.spread(-matrix), -np.inf)

    ends = [_tightest_limit(rows, least_excess), _tightest_limit(rows, most_excess)]
    value = worst = None
    if known.any():
        figures = rows.figures(rates.values)
        worst = int(np.argmax(np.where(known, rows.sign * figures, -np.inf)))
        value = float(np.clip(figures[worst], *rows.reach))
        ends.append(value)
    doubtful = int(np.argmax(most_excess(rows.bound)))
    return Estimate(rows, rates, value, min(ends), max(ends), worst, doubtful, histogram.is_sample)


def rate_intervals(rows: Rates, histogram: Histogram, z: float) -> RateIntervals:
    """Each rate's interval: all r for which `of - r * among` is within z deviations of zero."""
    top, sizes = histogram.total(rows.of), histogram.total(rows.among)
    a, b, c = histogram.variance(rows.of, rows.among)
    square, cross = sizes**2 - z**2 * c, top * sizes - z**2 * b
    known = (sizes > _NOBODY) & (square > 0)
    square = np.where(known, square, 1.0)
    half = np.sqrt(np.maximum(cross**2 - square * (top**2 - z**2 * a), 0))
    values = rows.values(histogram.mass)
    low = np.where(known, np.clip((cross - half) / square, 0, values), 0.0)
    high = np.where(known, np.clip((cross + half) / square, values, 1), 1.0)

    errors = histogram.errors(rows.slopes(values, np.ones_like(sizes)))
    errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True), 1e-300)
    correlation = errors @ errors.T
    np.fill_diagonal(correlation, 1.0)
    return RateIntervals(values, low, high, sizes, known, correlation)


def _tightest_limit(rows: Inequalities, excess: Callable[[float], Floats]) -> float:
    """The tightest limit at which no line has any excess, by bisection."""
    tight, loose = rows.reach[:: rows.sign]
    if excess(tight).max() <= 0:
        return tight
    for _ in range(40):
        middle = (tight + loose) / 2
        tight, loose = (tight, middle) if excess(middle).max() <= 0 else (middle, loose)
    return loose
