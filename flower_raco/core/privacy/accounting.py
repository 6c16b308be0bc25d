"""The privacy accountant: the epsilon that a plan's releases cost together.

Gaussian noise is measured by mu, the sensitivity divided by the noise's standard deviation. The
squared mus of unsampled Gaussian releases add up exactly.

Their total has a closed form. Anything else is composed by dp-accounting, which takes a second to
import. Each function imports its library when called, and no round of a run calls these functions.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.mechanisms import Gaussian, Laplace, degrees_of_freedom
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import TAIL

Counted = tuple[tuple[Release, int], ...]
"""Pairs of a release (one round's noisy sums) and the number of rounds that make it."""

MAX_DELTA = 1e-3
"""The largest delta of a new plan. Above it, a tiny epsilon can hide that there is little noise."""
USUAL_DELTA = 1e-5
"""The delta at which most published epsilons are stated, and so can be compared."""
MIN_NOISE_MULTIPLIER = 1e-3
"""A release with less noise than this counts as having none, and its epsilon is infinite."""

_TAILS_SHARE = 2.0**-40
"""The share of every plan's delta that pays for the noise sampler's truncated tails."""
_MAX_DRAWS = 2.0**64
"""A generous bound on the draws of noise by all sites in all rounds of the largest plan."""
_LOG_ERROR = 2.0**-49
"""A bound on the relative rounding error in the logarithm of a normal probability."""
_GRID_POINTS = 100_000
"""The number of points into which the range of the privacy loss is discretised."""


def largest_epsilon(delta: float) -> float:
    """Return the largest epsilon that can be guaranteed, given that noise has truncated tails.

    If ideal noise falls beyond the sampler's range with probability p, truncating it adds (1 +
    e^epsilon) p to delta. That must fit in the small share of delta that is reserved for it.

    Args:
        delta: The plan's delta.
    """
    return TAIL + math.log(delta * _TAILS_SHARE / (2 * _MAX_DRAWS))


def _ideal_delta(delta: float) -> float:
    """Return delta minus the share that is reserved for the noise sampler's truncated tails."""
    return delta * (1 - _TAILS_SHARE)


def releases_by_split(releases: Counted) -> list[Counted]:
    """Group a plan's releases (noisy sums) by the people whom they can include.

    A plan may hold people out at random for evaluation. Each person stays in one split for the
    whole run, by a secret draw that no record influences. So a plan costs only as much as its
    costlier split. Anyone may also be in a site's separate test file, so releases on that file
    count in both splits.

    Args:
        releases: The releases of one plan. Never pool two plans, since each has its own split.

    Returns:
        The releases that can include a person of the training split, and then those that can
        include a person of the evaluation split. A group without releases is left out.
    """
    aside = tuple((r, count) for r, count in releases if r.set_aside or r.records == "held_out")
    rest = tuple((r, count) for r, count in releases if not r.set_aside)
    return [split for split in (rest, aside) if split]


def mu_squared(releases: Counted) -> float | None:
    """Return the total mu^2 of one plan's releases: the sum of 1 / noise_multiplier^2.

    Unsampled Gaussian releases compose exactly into one Gaussian mechanism with this mu^2. If the
    plan holds people out for evaluation, the training and evaluation splits are added up
    separately, and the larger total is returned.

    Args:
        releases: Each release, with the number of times that it is made.

    Returns:
        The total, or None if any release is sampled, is not Gaussian, or has no noise.
    """
    if not all(_is_plain(release) and release.noise_multiplier for release, _ in releases):
        return None
    totals = [
        sum(n / release.noise_multiplier**2 for release, n in s)
        for s in releases_by_split(releases)
    ]
    return max(totals, default=0.0)


@lru_cache(maxsize=64)
def gaussian_allowance(epsilon: float, delta: float) -> float:
    """Return the largest mu^2 at which a Gaussian mechanism is (epsilon, delta)-private.

    Mu is the sensitivity divided by the noise's standard deviation.

    Args:
        epsilon: The budget's epsilon. It is capped at `largest_epsilon`.
        delta: The budget's delta.
    """
    epsilon, delta = min(epsilon, largest_epsilon(delta)), _ideal_delta(delta)
    too_large = math.sqrt(2 * epsilon) + 20  # At this mu, delta is all but 1.
    return _last_safe(lambda mu: _is_private(mu, epsilon, delta), 0.0, too_large) ** 2


def gaussian_epsilon(mu_squared: float, delta: float) -> float:
    """Return the epsilon of one Gaussian mechanism, allowing for the sampler's truncated tails.

    Args:
        mu_squared: The squared ratio of the sensitivity to the noise's standard deviation.
        delta: The delta at which to state the cost.
    """
    mu, delta = math.sqrt(mu_squared), _ideal_delta(delta)
    if not mu or _is_private(mu, 0.0, delta):
        return 0.0
    enough = mu_squared / 2 + mu * math.sqrt(-2 * math.log(delta))  # A tail bound on the loss.
    return _last_safe(lambda epsilon: _is_private(mu, epsilon, delta), enough, 0.0)


def _is_private(mu: float, epsilon: float, delta: float) -> bool:
    """Return whether a Gaussian mechanism is (epsilon, delta)-private.

    With Phi the normal distribution function, its least delta is exactly

        Phi(mu / 2 - epsilon / mu) - exp(epsilon) * Phi(-mu / 2 - epsilon / mu)

    (Balle and Wang, arXiv 1805.06530). The terms are taken as logarithms, which cannot overflow.
    """
    from scipy.special import log_ndtr

    first = float(log_ndtr(mu / 2 - epsilon / mu))
    second = epsilon + float(log_ndtr(-mu / 2 - epsilon / mu))
    rounding = _LOG_ERROR * (1 + abs(first) + abs(second))
    return math.exp(first) * -math.expm1(min(second - first, 0.0) - rounding) <= delta


def _last_safe(is_safe: Callable[[float], bool], safe: float, unsafe: float) -> float:
    """Return the safe number next to where a condition changes, by bisection to the last bit."""
    while min(safe, unsafe) < (safe + unsafe) / 2 < max(safe, unsafe):
        middle = (safe + unsafe) / 2
        safe, unsafe = (middle, unsafe) if is_safe(middle) else (safe, middle)
    return safe


def epsilon_of(releases: Counted, delta: float) -> float:
    """Return the epsilon of one plan's releases together, for adding or removing one person.

    A release is one round's noisy sums. Both the planner and each site's budget ledger call this.
    The result is infinite for releases that the accountant cannot bound.

    Args:
        releases: Each release, with the number of times that it is made.
        delta: The delta at which to state the cost.
    """
    return max(_epsilon_of_split(split, delta) for split in releases_by_split(releases))


@lru_cache(maxsize=256)
def _epsilon_of_split(releases: Counted, delta: float) -> float:
    """Return the epsilon of releases that can all include the same person."""
    (first, count), *others = releases
    if any(release.noise_multiplier < MIN_NOISE_MULTIPLIER for release, _ in releases):
        epsilon = math.inf
    elif (total := mu_squared(releases)) is not None:
        epsilon = gaussian_epsilon(total, delta)
    elif not any(release.wishart for release, _ in releases):
        epsilon = _composed(releases, _ideal_delta(delta))
    elif first.wishart and count == 1 and not others:
        from flower_raco.core.privacy.wishart_accounting import wishart_epsilon

        freedom = degrees_of_freedom(first.wishart)
        epsilon = wishart_epsilon(first.noise_multiplier**-2, freedom, _ideal_delta(delta))
    else:  # No bound is known for Wishart noise in composition.
        epsilon = math.inf
    return epsilon if epsilon <= largest_epsilon(delta) else math.inf


def require_small_delta(plan: Plan) -> None:
    """Refuse a plan whose delta is so large that its epsilon would mislead.

    Call this where a plan is made or first agreed to, and not where a stored one is read. A plan
    without any noise passes, since it has no epsilon. Whether it has noise is read from its noise
    multipliers, and not from the epsilon that it claims.

    Args:
        plan: Any valid plan, from this machine or from a coordinator.

    Raises:
        UserError: If delta is above `MAX_DELTA`. The message gives the epsilon that the same noise
            has at `USUAL_DELTA`.
    """
    releases = tuple(plan.releases)
    if plan.delta <= MAX_DELTA or not any(release.noise_multiplier for release, _ in releases):
        return
    epsilon = epsilon_of(releases, USUAL_DELTA)
    same_noise = f"epsilon {epsilon:.3g}" if math.isfinite(epsilon) else "no finite epsilon"
    raise UserError(
        f"privacy.delta is {plan.delta:g} and the limit is {MAX_DELTA:g}, since a large delta "
        f"makes epsilon look smaller than it is: at delta {USUAL_DELTA:g}, the same noise has "
        f"{same_noise}. Use a delta below one over the number of people"
    )


def _composed(releases: Counted, delta: float) -> float:
    """Return the epsilon of Gaussian and Laplace releases, by composing loss distributions."""
    from dp_accounting.pld import privacy_loss_distribution as pld

    losses = {Gaussian.name: pld.from_gaussian_mechanism, Laplace.name: pld.from_laplace_mechanism}
    spacing = _loss_range(releases) / _GRID_POINTS
    total = pld.identity(spacing)
    if plain := mu_squared(tuple(pair for pair in releases if _is_plain(pair[0]))):
        total = pld.from_gaussian_mechanism(plain**-0.5, value_discretization_interval=spacing)
    counts: Counter[tuple[str, float, float]] = Counter()
    for release, count in releases:
        if not _is_plain(release):
            counts[release.mechanism, release.noise_multiplier, release.sample_rate] += count
    for (name, multiplier, rate), count in counts.items():
        once = losses[name](multiplier, sampling_prob=rate, value_discretization_interval=spacing)
        total = total.compose(once.self_compose(count))
    return float(total.get_epsilon_for_delta(delta))


def _is_plain(release: Release) -> bool:
    """Return whether a release has Gaussian noise and no sampling."""
    return release.noise is Gaussian and release.sample_rate == 1


def _loss_range(releases: Counted) -> float:
    """Estimate the width of the range of the privacy loss.

    The step by which the accountant discretises the loss is proportional to this width, which
    bounds the time and memory needed. The accountant rounds towards a larger epsilon, so a poor
    estimate costs accuracy and never privacy.
    """
    spread = single = 0.0
    for release, count in releases:
        unsampled = release.noise_multiplier**-2
        spread += count * min(unsampled, release.sample_rate**2 * math.expm1(min(unsampled, 100)))
        single = max(single, unsampled + 10 * math.sqrt(unsampled))
    return spread / 2 + 8 * math.sqrt(spread) + single
