"""What releases cost, and the noise at which they cost a given epsilon. Both use dp-accounting.

Importing that takes seconds, so each function does it when called: a training round never does.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from flower_raco.errors import UserError
from flower_raco.privacy.plan import Release, Stage

Counted = tuple[tuple[Release, int], ...]
Multiplier = Callable[[float, int, float], float]
"""The noise multiplier for a share of the budget, spent over a count of samples at a rate."""
Stages = Callable[[Multiplier], Sequence[Stage]]

_GRID_POINTS = 100_000


def mu_squared(releases: Counted) -> float | None:
    """Unsampled Gaussians compose exactly into one, with this 1 / multiplier^2. Else None."""
    if not all(_is_plain(release) and release.noise_multiplier for release, _ in releases):
        return None
    return sum(count / release.noise_multiplier**2 for release, count in releases)


@lru_cache(maxsize=64)
def gaussian_allowance(epsilon: float, delta: float) -> float:
    """The largest mu^2 that is (epsilon, delta)-private."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta)) ** -2


def gaussian_epsilon(mu_squared: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(mu_squared**-0.5, delta)) if mu_squared else 0.0


@lru_cache(maxsize=256)
def epsilon_of(releases: Counted, delta: float) -> float:
    """The epsilon of all these releases together, for adding or removing one person."""
    if any(release.wishart for release, _ in releases):
        return _wishart_epsilon(releases, delta)
    if any(release.noise_multiplier < 1e-3 for release, _ in releases):
        return math.inf
    if (exact := mu_squared(releases)) is not None:
        return gaussian_epsilon(exact, delta)

    from dp_accounting.pld import privacy_loss_distribution as pld

    step = _loss_range(releases) / _GRID_POINTS
    total = pld.identity(step)
    if plain := mu_squared(tuple(pair for pair in releases if _is_plain(pair[0]))):
        total = pld.from_gaussian_mechanism(plain**-0.5, value_discretization_interval=step)
    make = {"gaussian": pld.from_gaussian_mechanism, "laplace": pld.from_laplace_mechanism}
    alike: Counter[tuple[str, float, float]] = Counter()
    for release, count in releases:
        if not _is_plain(release):
            alike[release.mechanism, release.noise_multiplier, release.sample_rate] += count
    for (mechanism, multiplier, rate), count in alike.items():
        once = make[mechanism](multiplier, sampling_prob=rate, value_discretization_interval=step)
        total = total.compose(once.self_compose(count))
    return float(total.get_epsilon_for_delta(delta))


def calibrate(stages_with: Stages, epsilon: float, delta: float) -> tuple[Stage, ...]:
    """The stages with the least noise that costs at most epsilon, by `epsilon_of` itself."""
    if math.isinf(epsilon):
        return tuple(stages_with(lambda share, count, rate: 0.0))

    budget = gaussian_allowance(epsilon, delta) * (1 - 1e-9)
    best, enough, too_much = None, 0.0, math.inf
    for _ in range(25):
        stages = tuple(stages_with(_multiplier_for(budget)))
        cost = epsilon_of(tuple((r, s.count) for s in stages for r in s.releases), delta)
        if cost <= epsilon:
            best, enough = stages, budget
            if cost >= 0.998 * epsilon:
                break
        else:
            too_much = budget
        # Epsilon grows about as the root of the budget. Once that guess has overshot, bisect.
        budget *= min(max(0.999 * epsilon / max(cost, 1e-12), 0.1), 10) ** 1.8
        if enough and too_much < math.inf:
            budget = math.sqrt(enough * too_much)
    if best is None:
        raise UserError(
            f"no noise was found that gives epsilon {epsilon:g} at delta {delta:g}; "
            "use a larger delta, fewer steps or a sample rate of 1"
        )
    return best


def _wishart_epsilon(releases: Counted, delta: float) -> float:
    """It is analysed only on its own."""
    from flower_raco.privacy import wishart

    release, count = releases[0]
    if len(releases) > 1 or count > 1 or not release.wishart or release.noise_multiplier < 1e-3:
        return math.inf
    rows, columns = release.wishart
    return wishart.epsilon_of(release.noise_multiplier**-2, columns - rows + 1, delta)


def _multiplier_for(budget: float) -> Multiplier:
    """Split a total mu^2: exactly for full batches, and by the central limit for samples."""

    def multiplier(share: float, count: int, rate: float) -> float:
        each = budget * share / count
        needed = (each if rate == 1 else math.log1p(each / rate**2)) ** -0.5
        if needed > 1e9:
            raise UserError("epsilon is too small for these releases; use a larger one")
        return float(needed)

    return multiplier


def _is_plain(release: Release) -> bool:
    return release.mechanism == "gaussian" and release.sample_rate == 1


def _loss_range(releases: Counted) -> float:
    """Roughly how far the privacy loss ranges. A grid scaled to it bounds time and memory.

    The accountant rounds against the user, so a poor guess costs accuracy and never privacy.
    """
    spread = single = 0.0
    for release, count in releases:
        full = release.noise_multiplier**-2
        spread += count * min(full, release.sample_rate**2 * math.expm1(min(full, 100)))
        single = max(single, full + 10 * math.sqrt(full))
    return spread / 2 + 8 * math.sqrt(spread) + single
