"""What releases cost together, and the noise at which they cost a given epsilon.

Importing dp-accounting takes seconds, so each function does it when called: a round never does.
"""

import math
from collections import Counter
from functools import lru_cache

from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.mechanisms import GAUSSIAN, Composable
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import TAIL

Counted = tuple[tuple[Release, int], ...]
"""Releases, each with the number of times that it is made."""

MAX_DELTA = 1e-3
"""The largest delta of a new plan. Above it, even a tiny epsilon can stand for little noise."""
USUAL_DELTA = 1e-5
"""The delta at which most published epsilons are stated, and so can be compared."""
MIN_NOISE_MULTIPLIER = 1e-3
"""A release with less noise than this counts as having none, and its epsilon is infinite."""

_TAILS_SHARE = 2.0**-40
"""The share of every plan's delta that pays for the sampler's cut tails."""
_MOST_DRAWS = 2.0**64
"""A generous bound on the draws of noise by all sites in all rounds of the largest plan."""
_GRID_POINTS = 100_000


def largest_epsilon(delta: float) -> float:
    """The largest epsilon at which the tails' share of delta pays for the sampler's cut tails.

    If ideal noise reaches past the cut with a chance p, cutting it adds (1 + e^epsilon) p to delta.
    """
    return TAIL + math.log(delta * _TAILS_SHARE / (2 * _MOST_DRAWS))


def _ideal(delta: float) -> float:
    """What the cut tails leave of delta for the ideal mechanism."""
    return delta * (1 - _TAILS_SHARE)


def sides(releases: Counted) -> list[Counted]:
    """The releases that can touch one person: if that person is set aside, and if not.

    A person is on one side for the whole run, by a secret coin that no record influences. So the
    cost of a plan is that of its dearer side. Anyone may be in a held-out table too.

    Args:
        releases: The releases of one plan. Another plan has other coins, so never pool two.
    """
    aside = tuple(pair for pair in releases if pair[0].set_aside or pair[0].records == "held_out")
    rest = tuple(pair for pair in releases if not pair[0].set_aside)
    return [side for side in (rest, aside) if side]


def mu_squared(releases: Counted) -> float | None:
    """The total 1 / noise_multiplier^2 of one plan's releases, on the dearer of their `sides`.

    Unsampled Gaussian releases compose exactly into one Gaussian mechanism. Any other release, or
    one without noise, gives None.
    """
    if not all(_is_plain(release) and release.noise_multiplier for release, _ in releases):
        return None
    totals = [sum(n / release.noise_multiplier**2 for release, n in s) for s in sides(releases)]
    return max(totals, default=0.0)


@lru_cache(maxsize=64)
def gaussian_allowance(epsilon: float, delta: float) -> float:
    """The largest mu^2 that is (epsilon, delta)-private."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(min(epsilon, largest_epsilon(delta)), _ideal(delta))) ** -2


def gaussian_epsilon(mu_squared: float, delta: float) -> float:
    """The epsilon of one Gaussian mechanism with this mu^2, after paying for the cut tails."""
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(mu_squared**-0.5, _ideal(delta))) if mu_squared else 0.0


def epsilon_of(releases: Counted, delta: float) -> float:
    """The epsilon of one plan's releases together, for adding or removing one person.

    Both the planner and each site's ledger call this. It is infinite for releases that it cannot
    account for.

    Args:
        releases: Each release, with the number of times that it is made.
        delta: The delta at which to state the cost.
    """
    return max(_epsilon_of_side(side, delta) for side in sides(releases))


@lru_cache(maxsize=256)
def _epsilon_of_side(releases: Counted, delta: float) -> float:
    (first, count), *others = releases
    if any(release.noise_multiplier < MIN_NOISE_MULTIPLIER for release, _ in releases):
        epsilon = math.inf
    elif (exact := mu_squared(releases)) is not None:
        epsilon = gaussian_epsilon(exact, delta)
    elif all(isinstance(release.noise, Composable) for release, _ in releases):
        epsilon = _composed(releases, _ideal(delta))
    else:
        epsilon = math.inf if others or count > 1 else first.noise.epsilon(first, _ideal(delta))
    return epsilon if epsilon <= largest_epsilon(delta) else math.inf


def require_small_delta(plan: Plan) -> None:
    """Refuse a plan whose delta is so large that its epsilon would mislead.

    Call this where a plan is made or first agreed to, and not where a stored one is read. A plan
    without any noise passes, since it has no epsilon. The releases decide that, and not the epsilon
    that the plan claims.

    Args:
        plan: Any valid plan, from this machine or from a coordinator.

    Raises:
        UserError: If delta is above `MAX_DELTA`. The message gives the epsilon that the same noise
            has at `USUAL_DELTA`.
    """
    releases = tuple(plan.releases)
    has_noise = any(release.noise_multiplier for release, _ in releases)
    if plan.delta <= MAX_DELTA or not has_noise:
        return
    epsilon = epsilon_of(releases, USUAL_DELTA)
    same_noise = f"epsilon {epsilon:.3g}" if math.isfinite(epsilon) else "no finite epsilon"
    raise UserError(
        f"privacy.delta is {plan.delta:g} and the limit is {MAX_DELTA:g}, since a large delta "
        f"makes epsilon look smaller than it is: at delta {USUAL_DELTA:g}, the same noise has "
        f"{same_noise}. Use a delta below one over the number of people"
    )


def _composed(releases: Counted, delta: float) -> float:
    """The releases' epsilon, by composing their privacy loss distributions."""
    from dp_accounting.pld.privacy_loss_distribution import identity

    spacing = _loss_range(releases) / _GRID_POINTS
    total = identity(spacing)
    if plain := mu_squared(tuple(pair for pair in releases if _is_plain(pair[0]))):
        total = GAUSSIAN.losses(plain**-0.5, 1.0, spacing)
    alike: Counter[tuple[Composable, float, float]] = Counter()
    for release, count in releases:
        if isinstance(release.noise, Composable) and not _is_plain(release):
            alike[release.noise, release.noise_multiplier, release.sample_rate] += count
    for (mechanism, noise_multiplier, rate), count in alike.items():
        total = total.compose(mechanism.losses(noise_multiplier, rate, spacing).self_compose(count))
    return float(total.get_epsilon_for_delta(delta))


def _is_plain(release: Release) -> bool:
    return release.noise is GAUSSIAN and release.sample_rate == 1


def _loss_range(releases: Counted) -> float:
    """Roughly how far the privacy loss ranges.

    The accountant's spacing is scaled to this, which bounds time and memory. It rounds against the
    user, so a poor guess costs accuracy and never privacy.
    """
    spread = single = 0.0
    for release, count in releases:
        full = release.noise_multiplier**-2
        spread += count * min(full, release.sample_rate**2 * math.expm1(min(full, 100)))
        single = max(single, full + 10 * math.sqrt(full))
    return spread / 2 + 8 * math.sqrt(spread) + single
