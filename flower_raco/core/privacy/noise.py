"""The one place where noise is added, and the way back from a reply's whole numbers to values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy import mechanisms
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness

Sums = Mapping[str, Floats]
"""The values of a release's parts, by their statistics' names."""

_MOST_WIDENING = 2
_FAR = 100
"""A number of deviations from its mean that no honest total's noise reaches."""


def add_noise(
    sums: Ints, plan: Plan, release: Release, share: float, randomness: Randomness
) -> Ints:
    """Add `share` of the planned noise to exact sums, and return them in whole ticks.

    Every coordinate gets a draw of its own. The noise is rounded with the sum, and so leaves no low
    bits from which either could be told. With no noise to add, the sums stay in their own units.
    """
    if not (share and release.noise_multiplier):
        return sums
    return release.noise.noised(sums, plan, release, share, randomness)


def values_of(ticks: Ints, plan: Plan, release: Release, share: float) -> Floats:
    """Convert the whole ticks from `add_noise`, or a total of them, to real values."""
    values = ticks.astype(np.float64)
    for span, _, tick in release.noise.slots(plan, release, share):
        values[span] *= tick
    return values


def split(vector: NDArray[Any], plan: Plan, release: Release) -> Sums:
    """Views of a release's vector, one for each part."""
    spans = plan.spans(release).items()
    return {name: vector[span].reshape(plan.shape(name)) for name, span in spans}


def largest_total(plan: Plan, release: Release, sites: int) -> float:
    """The most that a coordinate can be in a total of honest replies from `sites` sites.

    Masks that fail to cancel leave far more.
    """
    scale = max(plan.scale(release, part.statistic) for part in release.parts)
    sigma = max(plan.sigma(release, part.statistic, sites) for part in release.parts)
    mean = sites * release.noise.largest_mean(release, scale, plan.share_among(sites))
    return exact.MAX_PEOPLE + _MOST_WIDENING * (mean + _FAR * sigma)


def require_drawable(plan: Plan) -> None:
    """Refuse noise so large that the sampler's rounding would tell more than the sums beneath."""
    for release, _ in plan.releases:
        if release.noise_multiplier and (
            release.noise.widening(plan, release) > _MOST_WIDENING
            or any(
                slot.tick > mechanisms.COARSEST for slot in release.noise.slots(plan, release, 1.0)
            )
        ):
            raise UserError("epsilon is too small for these releases; use a larger one")
