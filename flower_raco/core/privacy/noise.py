"""The one function that adds noise to a release, and the check that a plan's noise can be drawn."""

from collections.abc import Iterator
from contextlib import contextmanager

from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.blocks import threads
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.mechanisms import MAX_GRANULARITY, Gaussian
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import LONG_DRAW, DrawnAhead, Randomness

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


@contextmanager
def noise_stream(
    plan: Plan, release: Release, share: float, randomness: Randomness, *, ahead: bool
) -> Iterator[Randomness]:
    """Provide the stream to pass to `add_noise`, once the block has computed a round's sums.

    The draws depend on no record, and neither does the time that they take. Any that the block has
    not used are discarded with it, so no draw can reach another round.

    Args:
        plan: The plan, which sets the noise.
        release: The plan's entry for this round's sums.
        share: The share of the noise's variance that will be added, from 0 to 1.
        randomness: The round's secret stream, from which the block may draw its sample.
        ahead: Whether to draw a long Gaussian noise in other threads while the block runs. That
            changes no draw. It saves time only if the block leaves the processor's cores idle.

    Yields:
        A stream that is independent of whatever else the block draws from `randomness`.
    """
    count = plan.length(release)
    if count <= LONG_DRAW or release.noise is not Gaussian:
        yield randomness
        return
    key = randomness.words(4).tobytes()
    if ahead and share and release.noise_multiplier:
        with threads() as pool:
            yield DrawnAhead(key, count, pool)
    else:
        yield Randomness(key)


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
