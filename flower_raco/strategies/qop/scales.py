"""From a survey of the people set aside to the centre and the bounds of QOP's one release.

The noise of that release grows with the bounds on a residual and on a row's length. Those that the
schema declares are often many times what the records need.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Plan, Role
from flower_raco.core.statistics.moments import lengths_in_z
from flower_raco.core.statistics.regression import FineResiduals, Residuals
from flower_raco.strategies.qop.counts import occupied

FEATURE_SHARE = 0.75
"""The features' share of a lifted row's squared norm.

The noise among the features' own moments is multiplied by the weights, so it harms a fit more than
the noise in their products with the residual does.
"""
_SURE = 4.5
"""The deviations above zero at which knots hold people. One false knot far out spoils the bound."""
_FIRST_SIGN, _USUAL_SIZE = 3.0, 2**-8
"""Where none is sure, so many deviations do among residuals above this share of the range."""
_FEW_KNOTS = 6
"""Labels on at most so many coarse knots, with their neighbours, are sought among the fine ones."""
_ACCOUNTED_FOR, _MUCH_NARROWER = 0.8, 2.5
"""The fine histogram is used if it shows this share of the people, so many times as close."""
_TAIL = 1.5
"""How many times as far out as the farthest that are seen a few residuals are taken to lie."""
_NARROWEST = 1.5
"""The least bound, in standard deviations. Under less, the fit could not mend the survey's mean."""
_ROW_ROOM = 1.15
"""The bound on a row's length, over the root of its mean square. Few rows are much longer."""
_FEATURE_VARIANCE = 0.05
"""A guess at the variance of an encoded feature, by which the cost of noise is foreseen."""
_EXPLAINED = 0.4
"""A guess at the share of the residuals' variance that a fit can explain."""
_NEGLIGIBLE = 0.001
"""A loss of R squared that is worth paying for a wider bound, which then clips fewer labels."""


@dataclass(frozen=True)
class Scales:
    """What the moments are released under."""

    shift: float
    """The mean residual, which is added to the bias that the residuals are taken from."""
    bound: float
    radius: float

    @classmethod
    def surveyed(cls, sums: Sums, plan: Plan, start: Floats, otherwise: Self) -> Self:
        """Choose the scales from a survey.

        Args:
            sums: The survey's noisy sums.
            plan: The plan, which gives their noise.
            start: The weights and the bias that the survey's residuals were taken under.
            otherwise: The shift and the bound to keep if the survey shows nobody.
        """
        radius = _radius(sums["row_lengths"], plan)
        residuals, people = _residuals(sums, plan, start)
        if not people.any():
            return cls(otherwise.shift, otherwise.bound, radius)
        shift = float(np.average(residuals, weights=people))
        return cls(shift, _bound(residuals - shift, people, radius, plan), radius)


def _sigma(plan: Plan, statistic: str) -> float:
    return plan.sigma(plan.release(Role.PRELIMINARY), statistic)


def _radius(lengths: Floats, plan: Plan) -> float:
    """A length that few rows exceed. Noise only makes it longer, and without noise it is whole."""
    sigma = _sigma(plan, "row_lengths")
    filled, rest = lengths.clip(min=0)
    share = (filled + sigma) / (filled + sigma + rest) if sigma else 1.0
    least, _ = lengths_in_z(FEATURE_SHARE)
    return max(plan.data.radius * min(_ROW_ROOM * math.sqrt(share), 1), least)


def _residuals(sums: Sums, plan: Plan, start: Floats) -> tuple[Floats, Floats]:
    """The residuals that the survey shows, and about how many people have each."""
    (low, high), sigma = plan.data.span, _sigma(plan, "residuals")
    width, has_anchor = high - low, start[:-1].any()
    knots, counts = width * Residuals.grid.knots, sums["residuals"]
    if not has_anchor:  # The knots that no label can reach hold only noise.
        counts = counts * _with_neighbours((low < start[-1] + knots) & (start[-1] + knots < high))
    is_seen = occupied(counts, sigma, _SURE)
    if not (is_seen.any() or has_anchor):  # Even a guess beats the middle of the range.
        is_seen = occupied(counts * (np.abs(knots) > _USUAL_SIZE * width), sigma, _FIRST_SIGN)
    coarse = _seen(knots, counts, is_seen, sigma)
    if not 0 < len(coarse[0]) <= _FEW_KNOTS:
        return coarse

    knots, sigma = width * FineResiduals.grid.knots, _sigma(plan, "fine_residuals")
    counts = sums["fine_residuals"] * ((coarse[0][0] <= knots) & (knots <= coarse[0][-1]))
    fine = _seen(knots, counts, occupied(counts, sigma), sigma)
    is_everyone = fine[1].sum() >= _ACCOUNTED_FOR * coarse[1].sum()
    return fine if is_everyone and _MUCH_NARROWER * _spread(*fine) < _spread(*coarse) else coarse


def _with_neighbours(chosen: Mask) -> Mask:
    return np.convolve(chosen, np.ones(3), "same") > 0


def _seen(knots: Floats, counts: Floats, is_seen: Mask, sigma: float) -> tuple[Floats, Floats]:
    """The knots that hold people and those beside them, where a few more are likely to be."""
    is_kept = _with_neighbours(is_seen)
    return knots[is_kept], np.where(is_seen, counts.clip(min=0), sigma / 2)[is_kept]


def _spread(values: Floats, people: Floats) -> float:
    deviations = values - np.average(values, weights=people)
    return math.sqrt(np.average(deviations**2, weights=people))


def _bound(residuals: Floats, people: Floats, radius: float, plan: Plan) -> float:
    """The widest bound at which clipping and noise together cost about the least squared error."""
    assert plan.set_aside
    low, high = plan.data.span
    if not _sigma(plan, "residuals"):
        return high - low
    # A thin tail is hidden by the noise.
    residuals = np.append(residuals, _TAIL * max(residuals, key=abs))
    people = np.append(people, _sigma(plan, "residuals") / 2)
    shares = people / people.sum()
    variance = shares @ residuals**2

    least = min(_NARROWEST * math.sqrt(variance), high - low)
    bounds = np.geomspace(least, high - low, 200)
    cut = residuals - residuals.clip(-bounds[:, None], bounds[:, None])
    flattening = (cut * residuals) @ shares / variance
    clipping = (cut @ shares) ** 2 + _EXPLAINED * variance * flattening**2

    fitted = people.sum() * (1 - plan.set_aside) / plan.set_aside
    noise = plan.sigma(plan.release(Role.STEP), "lifted_moments") * radius / fitted
    of_mean = (noise * bounds) ** 2
    features = plan.data.width - len(plan.data.indicators)  # The fit leaves out unused indicators.
    of_weights, at_most = of_mean * features / _FEATURE_VARIANCE, _EXPLAINED * variance
    loss = clipping + of_mean + of_weights * at_most / (of_weights + at_most)
    return float(bounds[loss <= loss.min() + _NEGLIGIBLE * variance].max())
