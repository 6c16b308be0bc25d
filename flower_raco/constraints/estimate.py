"""Estimate a constrained value from counts of predictions, and judge whether it meets its bound.

Each rate gets Fieller's interval, which allows for error in the denominator. For exact counts of a
random sample, that is the same as Wilson's interval. The intervals of single rates are combined
into one for a weighted sum by the method of variance estimates recovery (MOVER).
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from flower_raco.constraints.algebra import Inequalities, Rate, Rates
from flower_raco.constraints.histogram import Histogram
from flower_raco.core.base.arrays import Floats, Mask

MISS_PROBABILITY = 0.025
"""The nominal probability that a confidence interval fails to contain the true value.

Reports promise 5%. Half of that is kept in reserve, because combining intervals is approximate.
"""
_MIN_SIZE = 1e-4
"""A denominator with no more records than this counts as empty."""

Verdict = Literal["met", "missed", "undecided"]
"""Whether a metric's interval is wholly within the bound, wholly past it, or neither."""


@dataclass(frozen=True, eq=False)
class RateIntervals:
    """Estimates and confidence intervals of several rates.

    Attributes:
        values: The estimate of each rate.
        low: The lower end of each interval.
        high: The upper end of each interval.
        sizes: The estimated count in each denominator.
        records: The number of records behind each of `sizes`, which differs only with weights.
        known: Whether each denominator is clearly above zero. If not, the interval is [0, 1].
        correlation: The correlation matrix of the rates' errors.
    """

    values: Floats
    low: Floats
    high: Floats
    sizes: Floats
    records: Floats
    known: Mask
    correlation: Floats

    def spread(self, matrix: Floats) -> Floats:
        """Return the distance from each weighted sum of the rates to the top of its interval.

        Args:
            matrix: The weights, with shape (sums, rates). Negate it for the distance to the bottom.
        """
        distances = matrix * np.where(matrix > 0, self.high - self.values, self.values - self.low)
        spread: Floats = np.sqrt(np.maximum(np.vecdot(distances @ self.correlation, distances), 0))
        return spread


@dataclass(frozen=True, eq=False)
class Estimate:
    """The estimate of the value that a constraint bounds (its metric), such as the largest gap.

    The metric is the worst value over all the constraint's inequalities.

    Attributes:
        constraint: The constraint that was estimated, without the rates in `left_out`.
        rates: The intervals of the constraint's rates.
        value: The estimated metric, or None if no inequality can be measured.
        low: The lower end of the metric's confidence interval.
        high: The upper end of that interval.
        worst: The index of the inequality whose metric is `value`, or None if there is no value.
        doubtful: The index of the inequality whose interval reaches furthest past the bound.
        on_population: Whether the interval allows for sampling error, and so covers new records.
        left_out: The rates that were dropped because too few records have an empty or undeclared
            group.
        figure_with_left_out: The metric including the dropped rates, if it is clearly past the
            bound even so. Otherwise None.
    """

    constraint: Inequalities
    rates: RateIntervals
    value: float | None
    low: float
    high: float
    worst: int | None
    doubtful: int
    on_population: bool
    left_out: tuple[Rate, ...] = ()
    figure_with_left_out: float | None = None

    @property
    def verdict(self) -> Verdict:
        """Whether the confidence interval shows the bound to be "met" or "missed", or neither.

        Neither gives "undecided". "met" also requires every rate's denominator to be clearly above
        zero.
        """
        sign, bound = self.constraint.sign, self.constraint.bound
        best, worst = (self.low, self.high)[::sign]
        if sign * (best - bound) > 0:
            return "missed"
        return "met" if sign * (worst - bound) <= 0 and self.rates.known.all() else "undecided"


def z_score(claims: int) -> float:
    """Return the half-width of an interval in standard deviations, with Bonferroni's correction.

    Args:
        claims: The number of two-sided intervals that must hold at the same time.
    """
    return NormalDist().inv_cdf(1 - MISS_PROBABILITY / (2 * max(claims, 1)))


def estimate(constraint: Inequalities, histogram: Histogram, claims: int = 1) -> Estimate:
    """Return the estimate and the confidence interval of the value that a constraint bounds.

    Args:
        constraint: The constraint, all of whose inequalities are counted.
        histogram: The counts of predictions by label and group, for all the constraints.
        claims: The number of constraints whose intervals must hold at the same time.
    """
    part = constraint.own_part(histogram)
    # The pessimistic end of the interval is wrong only if the truly worst inequality is misjudged.
    # The optimistic end is wrong if any one is, so it is also corrected for their number.
    rates = rate_intervals(constraint, part, z_score(claims))
    wide = rate_intervals(constraint, part, z_score(claims * len(constraint.inequalities)))
    known = ~constraint.inequalities_using(~rates.known)

    def highest_excess(limit: float) -> Floats:
        matrix, constant = constraint.linear(limit)
        return np.where(known, matrix @ rates.values + constant + rates.spread(matrix), np.inf)

    def lowest_excess(limit: float) -> Floats:
        matrix, constant = constraint.linear(limit)
        return np.where(known, matrix @ rates.values + constant - wide.spread(-matrix), -np.inf)

    ends = [_tightest_limit(constraint, excess) for excess in (lowest_excess, highest_excess)]
    value = worst = None
    if known.any():
        metrics = constraint.metrics(rates.values)
        worst = int(np.argmax(np.where(known, constraint.sign * metrics, -np.inf)))
        value = float(np.clip(metrics[worst], *constraint.reach))
        ends.append(value)
    doubtful = int(np.argmax(highest_excess(constraint.bound)))
    return Estimate(constraint, rates, value, min(ends), max(ends), worst, doubtful, part.is_sample)


def rate_intervals(rates: Rates, histogram: Histogram, z: float) -> RateIntervals:
    """Return Fieller's confidence interval for each rate.

    The interval holds every r for which `numerator - r * denominator` is within `z` standard
    deviations of zero. Its ends are the roots of a quadratic in r.

    Args:
        rates: The rates to estimate.
        histogram: The counts of predictions, for the labels and groups over which the rates are
            defined.
        z: The half-width in standard deviations, as from `z_score`.
    """
    top, sizes = histogram.total(rates.of), histogram.total(rates.among)
    a, b, c = histogram.variance(rates.of, rates.among)
    square, cross = sizes**2 - z**2 * c, top * sizes - z**2 * b
    known = (sizes > _MIN_SIZE * histogram.unit) & (square > 0)
    square = np.where(known, square, 1.0)
    half = np.sqrt(np.maximum(cross**2 - square * (top**2 - z**2 * a), 0))
    values = rates.values(histogram.mass)
    low = np.where(known, np.clip((cross - half) / square, 0, values), 0.0)
    high = np.where(known, np.clip((cross + half) / square, values, 1), 1.0)

    errors = histogram.errors(rates.slopes(values, np.ones_like(sizes)))
    errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True), 1e-300)
    correlation = errors @ errors.T
    np.fill_diagonal(correlation, 1.0)
    records = rates.sizes(histogram.records)
    return RateIntervals(values, low, high, sizes, records, known, correlation)


def _tightest_limit(constraint: Inequalities, excess: Callable[[float], Floats]) -> float:
    """Find by bisection the tightest bound that a constraint would satisfy, according to `excess`.

    `excess(bound)` says how far each inequality is past `bound`, and must be at most 0 for all. The
    result is the loose end of the last bracket, so rounding never makes a constraint look met.
    SciPy's root finders return a point on either side. They also need a change of sign, and the
    excess can be positive over the whole range.
    """
    # Unless there is a ratio, a looser bound lowers every excess alike, so one call is enough.
    at_zero = None if constraint.over.any() else float(excess(0.0).max())

    def satisfies(bound: float) -> bool:
        if at_zero is None:
            return bool(excess(bound).max() <= 0)
        return at_zero <= constraint.sign * bound

    tight, loose = constraint.reach[:: constraint.sign]
    if satisfies(tight):
        return tight
    for _ in range(40):
        middle = (tight + loose) / 2
        tight, loose = (tight, middle) if satisfies(middle) else (middle, loose)
    return loose
