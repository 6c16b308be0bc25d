"""Estimates, from a noisy histogram on a geometric grid, the values' extent and their sum.

A *knot* is a grid point. Each row splits its weight between the two knots beside its value, so that
the knots times the counts add up to the sum of the values (see `GeometricGrid`). The *body* of a
histogram runs from zero out to the farthest knots that hold people. Beyond it lie the tails, whose
counts cannot be told from noise.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
import scipy

from flower_raco.constraints.estimate import MISS_PROBABILITY, z_score
from flower_raco.core.base.arrays import Floats, Mask

_THRESHOLD = 4.0
"""How many standard deviations above 0 adjacent knots' summed count must be to be occupied."""
_NEIGHBOUR_THRESHOLD = 2.0
"""The threshold for one knot beside occupied ones. It is lower because few knots are tested."""
_RUN_LENGTHS = 1, 2, 4, 8
"""How many adjacent knots are tested together. Thinly spread people show only in such a sum."""
_FITTED_KNOTS = 3
"""How many knots before the body's last one are used to extrapolate a tail."""
_MIN_TAIL_CURVATURE = 0.06
"""A tail's log-counts fall by at least this times the squared steps, so its total is finite."""
_ONE_SIDED = NormalDist().inv_cdf(1 - MISS_PROBABILITY)
"""The one-sided z-score for a tail that the noise may hide.

One side suffices: if there is such a tail, the interval's other end cannot miss the total.
"""


def occupied(counts: Floats, sigma: float, threshold: float = _THRESHOLD) -> Mask:
    """Return which of a noisy histogram's knots (grid points) hold people, and not only noise.

    Args:
        counts: The noisy count at each knot.
        sigma: The standard deviation of the noise in a count.
        threshold: How many standard deviations above zero the summed count of some adjacent knots
            must be, for the first such knots to count as occupied.
    """
    if not sigma:
        return counts > 0
    found = np.zeros(len(counts), bool)
    while True:
        best, chosen = 0.0, slice(0)
        for length in _RUN_LENGTHS:
            window = np.ones(length)
            scores = np.convolve(counts * ~found, window, "valid") / (sigma * math.sqrt(length))
            needed = np.full(len(scores), _THRESHOLD if found.any() else threshold)
            if length == 1:
                needed[with_neighbours(found)] = _NEIGHBOUR_THRESHOLD
            scores *= scores > needed
            start = int(scores.argmax())
            if scores[start] > best:
                best, chosen = scores[start], slice(start, start + length)
        if not best:
            return found
        found[chosen] = True


def with_neighbours(chosen: Mask) -> Mask:
    """Return a mask of the chosen knots (a histogram's grid points) and the knots beside them.

    Args:
        chosen: A mask over the knots.
    """
    return np.convolve(chosen, np.ones(3), "same") > 0


@dataclass(frozen=True)
class Total:
    """The sum of a value, such as the squared error, estimated from a noisy histogram.

    The estimate and its interval are for the sum expected over as many new people as were counted.
    The histogram's *body* runs from zero out to the farthest knots (grid points) that hold people.
    """

    estimate: float
    """The total of the histogram's body."""
    standard_error: float
    """The standard error of `estimate`, from sampling and from the noise."""
    low: float
    """The lower end of the 95% interval, which allows for people hidden in the tails."""
    high: float
    """The upper end of that interval."""
    largest: float
    """The value of the body's highest knot."""
    people: float
    """The count at the occupied knots, or 0 if the noise hides everyone."""
    with_tails: float
    """`estimate` plus the tails' total, if the counts go on falling as they do in the body."""

    @property
    def without_tails(self) -> Self:
        """This total with a narrower interval, which assumes that the noise hides no far values."""
        margin = z_score(1) * self.standard_error
        return replace(self, low=self.estimate - margin, high=self.estimate + margin)


def total_of(counts: Floats, knots: Floats, sigma: float) -> Total:
    """Return the total of the values behind a histogram, with an interval that holds for any tails.

    The histogram's body runs from zero out to the farthest knots (grid points) that hold people.
    Beyond it, a few people may be hidden by the noise, or missing from the sample by chance. Each
    end of the interval allows for as many as there could be, at the farthest knot on its side.

    Args:
        counts: The noisy count at each knot.
        knots: The value of each knot, in rising order.
        sigma: The standard deviation of the noise in a count.
    """
    is_seen = occupied(counts, sigma)
    seen = knots[is_seen]
    is_body = (seen.min(initial=0) <= knots) & (knots <= seen.max(initial=0))
    estimate, people = float(counts[is_body] @ knots[is_body]), max(counts[is_body].sum(), 1)
    squares = counts[is_body].clip(min=0) @ knots[is_body] ** 2
    variance = max(squares - estimate**2 / people, 0) + sigma**2 * np.sum(knots[is_body] ** 2)
    standard_error = math.sqrt(variance)

    def margin(sign: int) -> float:
        """Return how far the total may lie to one side of the estimate, as in Wilson's interval."""
        is_tail = ~is_body & (sign * knots > 0)
        tail, farthest = sign * knots[is_tail], max(sign * knots)
        hidden = float(counts[is_tail] @ tail)
        with_tail = variance + sigma**2 * (tail @ tail) + max(hidden, 0) * farthest
        unseen = _ONE_SIDED**2 * farthest / 2
        distance = hidden + unseen + math.sqrt(unseen**2 + _ONE_SIDED**2 * with_tail)
        return float(max(distance, z_score(1) * standard_error))

    low, high = estimate - margin(-1), estimate + margin(1)
    positive, negative = knots > 0, np.flatnonzero(knots < 0)[::-1]
    tails = sum(_tail(counts[at], knots[at], is_body[at], sigma) for at in (positive, negative))
    largest, shown = float(seen.max(initial=0)), float(counts[is_seen].sum())
    return Total(estimate, standard_error, low, high, largest, shown, estimate + tails)


def _tail(counts: Floats, knots: Floats, is_body: Mask, sigma: float) -> float:
    """Estimate the sum of the far values that noise hides, by fitting a log-normal tail.

    The arrays cover one side of the histogram, from zero outwards. `is_body` marks its grid points
    out to the farthest one that visibly holds people.
    """
    last = int(is_body.sum()) - 1
    if not sigma or last < _FITTED_KNOTS or counts[last - _FITTED_KNOTS : last].min() < sigma:
        return 0.0
    counts, knots = counts[last - _FITTED_KNOTS :], knots[last - _FITTED_KNOTS :]
    steps, errors = np.arange(len(counts)) - _FITTED_KNOTS, np.sqrt(sigma**2 + counts.clip(min=0))

    def expected(shape: Floats) -> Floats:
        return np.asarray(np.exp(shape[0] + shape[1] * steps + shape[2] * steps**2))

    def misfit(shape: Floats) -> Floats:
        return np.asarray((expected(shape) - counts) / errors)

    start = [math.log(max(counts[_FITTED_KNOTS], sigma)), -1, -2 * _MIN_TAIL_CURVATURE]
    bounds = -np.inf, [np.inf, 0, -_MIN_TAIL_CURVATURE]
    shape = scipy.optimize.least_squares(misfit, start, bounds=bounds).x
    return float(expected(shape)[steps > 0] @ knots[steps > 0])
