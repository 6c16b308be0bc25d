"""Chooses the residuals' centre and the clipping bounds for the default QOP's noisy moments.

The noise in the moments grows with the bound on a residual and the bound on a row's norm. The
bounds that follow from the schema are often many times larger than the records need. So the bounds
are chosen from the preliminary statistics: noisy histograms over the people who are held out from
the fit. `counts` explains such histograms and their knots (grid points).
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from flower_raco.analysis import Sums
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.privacy.plan import Plan, Role
from flower_raco.core.statistics.moments import lifted_norms
from flower_raco.core.statistics.regression import FineResiduals, Residuals
from flower_raco.strategies.qop.counts import occupied, with_neighbours

FEATURE_SHARE = 0.75
"""The features' share of the squared norm of a scaled (features, residual) vector.

The residual has the rest. The noise in the features' own moments is multiplied by the weights, so
it harms a fit more than the noise in their products with the residual does.
"""
_THRESHOLD = 4.5
"""How many standard deviations above 0 a count must be. One false far knot spoils the bound."""
_WEAK_THRESHOLD = 3.0
"""The threshold that is tried if no knots pass `_THRESHOLD`."""
_MIN_USUAL_RESIDUAL = 2**-8
"""`_WEAK_THRESHOLD` applies only to residuals above this share of the label's range."""
_FEW_KNOTS = 6
"""The fine histogram is tried if at most this many coarse knots, with neighbours, are occupied."""
_MIN_FINE_SHARE, _MIN_FINE_NARROWING = 0.8, 2.5
"""The fine histogram is used if it shows this share of the people, and is this factor narrower."""
_TAIL_FACTOR = 1.5
"""A few hidden residuals are assumed to lie this many times as far out as the farthest one seen."""
_MIN_BOUND = 1.5
"""The least bound on residuals, in standard deviations. With less, a wrong mean would remain."""
_RADIUS_FACTOR = 1.15
"""The bound on a row's norm, over the root mean square norm. Few rows are much longer."""
_FEATURE_VARIANCE = 0.05
"""A guess at the variance of an encoded feature, used to predict the error that noise causes."""
_EXPLAINED = 0.4
"""A guess at the share of the residuals' variance that a fit can explain."""
_NEGLIGIBLE = 0.001
"""The loss of R squared that is accepted for a wider bound, which then clips fewer labels."""


@dataclass(frozen=True)
class Scales:
    """How the sites centre and clip the residuals, and clip the rows, before summing moments."""

    mean_residual: float
    """The estimated mean residual, which is added to the model's bias to centre the residuals."""
    bound: float
    """The absolute value to which the centred residuals are clipped."""
    radius: float
    """The norm to which the encoded rows are clipped."""

    @classmethod
    def estimate(cls, sums: Sums, plan: Plan, start: Floats, fallback: Self) -> Self:
        """Return the centre and the clipping bounds, from noisy sums released before the fit.

        Args:
            sums: The noisy sums of the preliminary statistics.
            plan: The run's plan, which gives their noise.
            start: The weights and the bias of the model whose residuals the sums describe.
            fallback: The mean residual and the bound to use if the noise hides everyone.
        """
        radius = _radius(sums["row_lengths"], plan)
        residuals, people = _residuals(sums, plan, start)
        if not people.any():
            return cls(fallback.mean_residual, fallback.bound, radius)
        mean = float(np.average(residuals, weights=people))
        return cls(mean, _bound(residuals - mean, people, radius, plan), radius)


def _sigma(plan: Plan, statistic: str) -> float:
    """Return the standard deviation of the noise in one of the preliminary statistics."""
    return plan.sigma(plan.release(Role.PRELIMINARY), statistic)


def _radius(row_lengths: Floats, plan: Plan) -> float:
    """Return the norm to which rows are clipped: one that few exceed, erring on the long side.

    In a run without noise, no row is clipped.
    """
    sigma = _sigma(plan, "row_lengths")
    filled, rest = row_lengths.clip(min=0)
    share = (filled + sigma) / (filled + sigma + rest) if sigma else 1.0
    least, _ = lifted_norms(FEATURE_SHARE)
    return max(plan.data.radius * min(_RADIUS_FACTOR * math.sqrt(share), 1), least)


def _residuals(sums: Sums, plan: Plan, start: Floats) -> tuple[Floats, Floats]:
    """Return the residual values that the noisy histograms show, and the people at each."""
    (low, high), sigma = plan.data.span, _sigma(plan, "residuals")
    width, has_anchor = high - low, start[:-1].any()
    knots, counts = width * Residuals.grid.knots, sums["residuals"]
    if not has_anchor:  # The knots that no label can reach hold only noise.
        counts = counts * with_neighbours((low < start[-1] + knots) & (start[-1] + knots < high))
    is_seen = occupied(counts, sigma, _THRESHOLD)
    if not (is_seen.any() or has_anchor):  # Even a guess is better than the middle of the range.
        is_usual = np.abs(knots) > _MIN_USUAL_RESIDUAL * width
        is_seen = occupied(counts * is_usual, sigma, _WEAK_THRESHOLD)
    coarse = _seen(knots, counts, is_seen, sigma)
    if not 0 < len(coarse[0]) <= _FEW_KNOTS:
        return coarse

    knots, sigma = width * FineResiduals.grid.knots, _sigma(plan, "fine_residuals")
    counts = sums["fine_residuals"] * ((coarse[0][0] <= knots) & (knots <= coarse[0][-1]))
    fine = _seen(knots, counts, occupied(counts, sigma), sigma)
    has_most = fine[1].sum() >= _MIN_FINE_SHARE * coarse[1].sum()
    return fine if has_most and _MIN_FINE_NARROWING * _spread(*fine) < _spread(*coarse) else coarse


def _seen(knots: Floats, counts: Floats, is_seen: Mask, sigma: float) -> tuple[Floats, Floats]:
    """Return a histogram's occupied grid points and their neighbours, and the count at each.

    A neighbour's own count cannot be told from noise, so it is replaced by `sigma / 2`.
    """
    is_kept = with_neighbours(is_seen)
    return knots[is_kept], np.where(is_seen, counts.clip(min=0), sigma / 2)[is_kept]


def _spread(values: Floats, people: Floats) -> float:
    """Return the standard deviation of the values, each weighted by its number of people."""
    centred = values - np.average(values, weights=people)
    return math.sqrt(np.average(centred**2, weights=people))


def _bound(residuals: Floats, people: Floats, radius: float, plan: Plan) -> float:
    """Return the bound to which residuals are clipped, which trades bias against noise.

    It is the widest bound at which clipping and noise together add nearly the least squared error.
    """
    assert plan.set_aside
    low, high = plan.data.span
    if not _sigma(plan, "residuals"):
        return high - low
    # Allow for a thin tail that the noise hides.
    residuals = np.append(residuals, _TAIL_FACTOR * max(residuals, key=abs))
    people = np.append(people, _sigma(plan, "residuals") / 2)
    shares = people / people.sum()
    variance = shares @ residuals**2

    # For each candidate bound, clipping biases the mean and flattens the fitted slopes.
    least = min(_MIN_BOUND * math.sqrt(variance), high - low)
    bounds = np.geomspace(least, high - low, 200)
    clipped_off = residuals - residuals.clip(-bounds[:, None], bounds[:, None])
    flattening = (clipped_off * residuals) @ shares / variance
    from_clipping = (clipped_off @ shares) ** 2 + _EXPLAINED * variance * flattening**2

    # Noise adds an error to the mean and the weights. Shrinkage caps the error in the weights.
    fitted = people.sum() * (1 - plan.set_aside) / plan.set_aside
    noise = plan.sigma(plan.release(Role.STEP), "lifted_moments") * radius / fitted
    in_mean = (noise * bounds) ** 2
    features = plan.data.width - len(plan.data.indicators)  # The fit leaves out unused indicators.
    in_weights, cap = in_mean * features / _FEATURE_VARIANCE, _EXPLAINED * variance
    loss = from_clipping + in_mean + in_weights * cap / (in_weights + cap)
    return float(bounds[loss <= loss.min() + _NEGLIGIBLE * variance].max())
