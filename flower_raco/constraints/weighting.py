"""How the weights of a job's records change the sampling error of its counts.

With `data.weight`, a count is a sum of scaled weights v, each from 0 to 1. Its sampling variance is
the sum of v^2, where an unweighted count's is the count itself. The ratio of the two sums is called
the *unit*, because the count varies as if each record had that weight:

    unit                        = sum(v^2) / sum(v)
    effective number of records = sum(v) / unit

The second line is Kish's effective sample size. A unit is at most 1, and one that is too large only
widens an interval.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.exact import UNIT

_SAFETY_SIGMAS = 2.0
"""How many standard deviations are added to a noisy sum of squares, so that it errs upwards."""


@dataclass(frozen=True, eq=False)
class Weighting:
    """The sums over the weights behind a histogram of predictions. Each is (strata, classes).

    If the predictions are not known, the arrays have one column that stands for every class.

    Attributes:
        totals: The sums of the scaled weights.
        squares: The sums of their squares.
        records: The numbers of records.
        variances: The variance of the privacy noise in each of `squares`.
    """

    totals: Floats
    squares: Floats
    records: Floats
    variances: Floats

    @classmethod
    def released(cls, totals: Floats, spread: Floats, sigma: float) -> Self:
        """Return the weighting that the statistic `weight_spread` shows.

        Args:
            totals: The released sums of the scaled weights.
            spread: The released sums of v^2 and of 1 - v, each in the shape of `totals`.
            sigma: The standard deviation of the noise in each entry of `spread`.
        """
        records = totals + spread[1]
        lost_to_rounding = UNIT * records.clip(min=0)
        return cls(totals, spread[0] + lost_to_rounding, records, np.full(totals.shape, sigma**2))

    @classmethod
    def exact(cls, sums: Floats) -> Self:
        """Return a weighting without noise.

        Args:
            sums: The `totals`, `squares` and `records`, stacked.
        """
        totals, squares, records = sums
        return cls(totals, squares, records, np.zeros_like(totals))

    def within(self, span: slice | Ints) -> Self:
        """Return the weighting of some strata.

        Args:
            span: The indices of the strata.
        """
        return type(self)(*(each[span] for each in vars(self).values()))

    def merged(self, chosen: Mask) -> Self:
        """Return a weighting with two strata: the sum of the chosen ones, and the sum of the rest.

        Args:
            chosen: A mask over the strata.
        """
        both = np.array([chosen, ~chosen], np.float64)
        return type(self)(*(both @ each for each in vars(self).values()))

    @property
    def unit(self) -> float:
        """The unit of all the records together. It is above 0."""
        return float(self.units_of(np.ones((1, *self.totals.shape)))[0]) or 1.0

    @property
    def units(self) -> Floats:
        """The unit of each count alone."""
        return _safe_units(self.totals, self.squares, self.variances)

    def units_of(self, events: Floats) -> Floats:
        """Return the unit of each of several sets of records. An exactly empty set has 0.

        Args:
            events: 1 where a count belongs to a set, as (sets, strata, classes).
        """
        if self.totals.shape[1] == 1:
            events = events.max(axis=2, keepdims=True)
        sums = self.totals, self.squares, self.variances
        return _safe_units(*(np.tensordot(events, each, 2) for each in sums))

    def units_of_rates(self, of: Floats, among: Floats, rates: Floats) -> Floats:
        """Return the factor on each rate's binomial variance.

        A rate r varies with the weights of the records in its numerator by the share 1 - r, and
        with those of the other records by r. A small sample may lack the numerator's heaviest
        records, so the result is never below the unit of the whole denominator.

        Args:
            of: 1 where a count is in a rate's numerator, as (rates, strata, classes).
            among: 1 where a count is in a rate's denominator.
            rates: The value of each rate.
        """
        by_side = (1 - rates) * self.units_of(of) + rates * self.units_of(among - of)
        return np.maximum(by_side, self.units_of(among))


def _safe_units(totals: Floats, squares: Floats, variances: Floats) -> Floats:
    """Return `squares / totals`, raised to allow for noise, but not past the largest possible."""
    bounds = squares.clip(min=0) + _SAFETY_SIGMAS * np.sqrt(variances)
    divisors = np.where(variances > 0, np.maximum(totals, bounds), totals)
    return np.asarray(np.divide(bounds, divisors, out=np.zeros_like(bounds), where=divisors > 0))
