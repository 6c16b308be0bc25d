"""The one place where noise is added, and the way back from a reply's whole numbers to values."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy import mechanisms
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness

Sums = Mapping[str, Floats]
"""The values of a release's parts, by their statistics' names."""

MOST_WIDENING = 2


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


def split(vector: NDArray[Any], plan: Plan, release: Release) -> Sums:
    """Views of a release's vector, one for each part."""
    spans = plan.spans(release).items()
    return {name: vector[span].reshape(plan.shape(name)) for name, span in spans}


def require_drawable(plan: Plan) -> None:
    """Refuse noise so large that the sampler's rounding would tell more than the sums beneath."""
    for release, _ in plan.releases:
        if release.noise_multiplier and (
            release.noise.widening(plan, release) > MOST_WIDENING
            or any(
                slot.granularity > mechanisms.COARSEST
                for slot in release.noise.slots(plan, release, 1.0)
            )
        ):
            raise UserError("epsilon is too small for these releases; use a larger one")
