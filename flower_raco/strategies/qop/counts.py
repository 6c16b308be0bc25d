"""What a noisy histogram on a geometric grid says: where its people are, and their total."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
from scipy.optimize import least_squares

from flower_raco.constraints.estimate import MISS, z_score
from flower_raco.core.base.arrays import Floats, Mask

SURE = 4.0
"""The deviations above zero at which a run of knots is taken to hold people, wherever it lies."""
_LIKELY = 2.0
"""The same for one knot beside such a run, where far fewer are tried."""
_WIDTHS = 1, 2, 4, 8
"""The lengths of the runs. People who are spread thin show only in the sum of several knots."""
_FITTED_KNOTS = 3
"""The knots before the body's last from which its tail is continued."""
_LEAST_BEND = 0.06
"""A tail's log-counts bend down by at least this times the squared steps, so that it is finite."""
_ONE_SIDED = NormalDist().inv_cdf(1 - MISS)
"""The deviations allowed for a hidden tail. Where there is one, the other end cannot miss."""


def occupied(counts: Floats, sigma: float, threshold: float = SURE) -> Mask:
    """Mark the knots that hold people, and not just noise.

    Args:
        counts: The released count at each knot.
        sigma: The deviation of the noise in a count.
        threshold: The deviations above zero that the first run of knots must reach.
    """
    if not sigma:
        return counts > 0
    found = np.zeros(len(counts), bool)
    while True:
        best, chosen = 0.0, slice(0)
        for width in _WIDTHS:
            window = np.ones(width)
            scores = np.convolve(counts * ~found, window, "valid") / (sigma * math.sqrt(width))
            needed = np.full(len(scores), SURE if found.any() else threshold)
            if width == 1:
                needed[np.convolve(found, np.ones(3), "same") > 0] = _LIKELY
            scores *= scores > needed
            start = int(scores.argmax())
            if scores[start] > best:
                best, chosen = scores[start], slice(start, start + width)
        if not best:
            return found
        found[chosen] = True


@dataclass(frozen=True)
class Total:
    """The total of a value over as many new people as were counted, with its 95% interval."""

    estimate: float
    """The total of the body: the knots out to the last that holds people."""
    deviation: float
    """The estimate's standard error, from sampling and from the noise."""
    low: float
    high: float
    largest: float
    """The body's last knot."""
    people: float
    """How many the knots that hold people have, or 0 if the noise hides them all."""
    with_tails: float
    """The estimate and what lies beyond, if the counts go on falling as they do in the body."""

    @property
    def of_body(self) -> Self:
        """The same, if nobody lay beyond the body."""
        margin = z_score(1) * self.deviation
        return replace(self, low=self.estimate - margin, high=self.estimate + margin)


def total_of(counts: Floats, knots: Floats, sigma: float) -> Total:
    """Estimate the total of the values behind a histogram, and bound it whatever their tails are.

    Beyond the body a few people may be hidden by the noise, or missing from the sample by chance.
    Each end of the interval allows for as many as could be, at the farthest knot on its side.

    Args:
        counts: The released count at each knot.
        knots: The values that the knots stand for, in rising order.
        sigma: The deviation of the noise in a count.
    """
    is_seen = occupied(counts, sigma)
    seen = knots[is_seen]
    is_body = (seen.min(initial=0) <= knots) & (knots <= seen.max(initial=0))
    estimate, people = float(counts[is_body] @ knots[is_body]), max(counts[is_body].sum(), 1)
    squares = counts[is_body].clip(min=0) @ knots[is_body] ** 2
    variance = max(squares - estimate**2 / people, 0) + sigma**2 * np.sum(knots[is_body] ** 2)
    deviation = math.sqrt(variance)

    def margin(side: int) -> float:
        """How far beyond the estimate the total may lie, as in Wilson's score interval."""
        is_tail = ~is_body & (side * knots > 0)
        tail, farthest = side * knots[is_tail], max(side * knots)
        hidden = float(counts[is_tail] @ tail)
        with_tail = variance + sigma**2 * (tail @ tail) + max(hidden, 0) * farthest
        unseen = _ONE_SIDED**2 * farthest / 2
        reach = hidden + unseen + math.sqrt(unseen**2 + _ONE_SIDED**2 * with_tail)
        return float(max(reach, z_score(1) * deviation))

    low, high = estimate - margin(-1), estimate + margin(1)
    rising, falling = knots > 0, np.flatnonzero(knots < 0)[::-1]
    tails = sum(_tail(counts[at], knots[at], is_body[at], sigma) for at in (rising, falling))
    largest, shown = float(seen.max(initial=0)), float(counts[is_seen].sum())
    return Total(estimate, deviation, low, high, largest, shown, estimate + tails)


def _tail(counts: Floats, knots: Floats, is_body: Mask, sigma: float) -> float:
    """The total that the noise hides beyond the body, under a log-normal tail that is fitted to it.

    The arguments are those of one side, from zero outwards.
    """
    last = int(is_body.sum()) - 1
    if not sigma or last < _FITTED_KNOTS or counts[last - _FITTED_KNOTS : last].min() < sigma:
        return 0.0
    near = slice(last - _FITTED_KNOTS, None)
    counts, knots = counts[near], knots[near]
    steps, errors = np.arange(len(counts)) - _FITTED_KNOTS, np.sqrt(sigma**2 + counts.clip(min=0))

    def expected(shape: Floats) -> Floats:
        found: Floats = np.exp(shape[0] + shape[1] * steps + shape[2] * steps**2)
        return found

    def misfit(shape: Floats) -> Floats:
        found: Floats = (expected(shape) - counts) / errors
        return found

    start = [math.log(max(counts[_FITTED_KNOTS], sigma)), -1, -2 * _LEAST_BEND]
    bounds = -np.inf, [np.inf, 0, -_LEAST_BEND]
    shape = least_squares(misfit, start, bounds=bounds).x
    return float(expected(shape)[steps > 0] @ knots[steps > 0])
