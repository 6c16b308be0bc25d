"""The one function that adds noise to a release, and the check that a plan's noise can be drawn."""

from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.mechanisms import MAX_GRANULARITY
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness

MAX_WIDENING = 2
"""The largest factor by which noise may be widened to pay for the sampler's rounding errors."""


def add_noise(
    sums: Ints, plan: Plan, release: Release, share: float, randomness: Randomness
) -> Ints:
    """Add one party's share of the planned noise to exact sums.

    Every coordinate gets its own draw. The noise is rounded together with the sum, so no low bits
    remain from which either could be recovered.

    Args:
        sums: The exact sums, in fixed-point units (`exact.UNIT`).
        plan: The plan, which sets the noise.
        release: The plan's entry for this round's sums.
        share: The share of the noise's variance to add, from 0 to 1.
        randomness: The stream from which the noise is drawn.

    Returns:
        The noisy sums, as integers that count each statistic's granularity (its rounding step). If
        there is no noise to add, the sums are returned unchanged.
    """
    if not (share and release.noise_multiplier):
        return sums
    return plan.noise(release).noised(sums, share, randomness)


def require_drawable(plan: Plan) -> None:
    """Refuse a plan whose noise is too large to be drawn safely in finite precision.

    With such noise, the sampler's rounding errors would reveal more than the noisy sums do.

    Args:
        plan: The plan whose releases are checked.

    Raises:
        UserError: If making up for rounding errors would multiply some noise by more than
            `MAX_WIDENING`, or if its rounding step would be above `MAX_GRANULARITY`.
    """
    for noise in (plan.noise(release) for release, _ in plan.releases if release.noise_multiplier):
        granularity = max(part.granularity for part in noise.parts(1.0))
        if noise.widening_factor() > MAX_WIDENING or granularity > MAX_GRANULARITY:
            raise UserError("epsilon is too small: so much noise cannot be drawn safely; raise it")
