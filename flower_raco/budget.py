"""From shares of a budget to releases, and from a plan to the noise that its check will have."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flower_raco.constraints.histogram import HitsNoise
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.accounting import (
    MAX_DELTA,
    epsilon_of,
    gaussian_allowance,
    mu_squared,
)
from flower_raco.core.privacy.mechanisms import GAUSSIAN, MAX_NOISE_MULTIPLIER, Composable
from flower_raco.core.privacy.plan import Part, Plan, Release, Role, Stage


def release(
    role: Role,
    shares: dict[str, float],
    budget: float,
    count: int = 1,
    sample_rate: float = 1.0,
    mechanism: Composable = GAUSSIAN,
    **more: Any,
) -> Release:
    """A release whose parts take these shares of the budget, a total mu^2, over `count` rounds.

    `more` are other fields of a `Release`. Its name, which only reports show, is by default its
    role.
    """
    shares = {statistic: share for statistic, share in shares.items() if share}
    total = sum(shares.values())
    return Release(
        role=role,
        parts=tuple(Part(statistic=part, share=share / total) for part, share in shares.items()),
        noise_multiplier=_noise_multiplier(budget * total / count, sample_rate),
        mechanism=mechanism.name,
        sample_rate=sample_rate,
        **{"name": role.value, **more},
    )


def shares_of(release: Release) -> dict[str, float]:
    return {part.statistic: part.share for part in release.parts}


def with_shares(release: Release, shares: dict[str, float]) -> Release:
    """The release with these parts, whose shares are of what it costs now. A share of 0 is none.

    A part that keeps its share keeps its noise, so the release costs more or less than it did.
    """
    shares = {statistic: share for statistic, share in shares.items() if share}
    if shares == shares_of(release):
        return release
    total = sum(shares.values())
    parts = tuple(Part(statistic=name, share=share / total) for name, share in shares.items())
    multiplier = release.noise_multiplier / math.sqrt(total)
    return release.model_copy(update={"parts": parts, "noise_multiplier": multiplier})


def people_of(release: Release) -> str:
    """Whom a release sums over: "set_aside", the rest of the "training" table, or "held_out"."""
    return "set_aside" if release.set_aside else release.records


def check_aside(plan: Plan) -> Release | None:
    """The release that counts the predictions for the people who are set aside, if there is one."""
    return next((r for r, _ in plan.releases if r.set_aside and "histogram" in shares_of(r)), None)


def noise_of(
    plan: Plan, check: Release | None = None, sites: int | None = None, rounds: int | None = None
) -> tuple[float, float]:
    """The deviations of the noise in a check's centred histogram and in its strata's sizes.

    Args:
        plan: A plan that has a check.
        check: One of its checks. The default is that of the records which the model is fitted to.
        sites: How many sites answer. The default is all or the fewest, whichever gives more noise.
        rounds: How many of the check's rounds are averaged. The default is all.
    """
    check = check or plan.release(Role.EVALUATION)
    rosters = [sites] if sites else [plan.sites, plan.min_sites or plan.sites]
    pooling = math.sqrt(rounds or plan.count_of(check))

    def sigma(release: Release, statistic: str) -> float:
        return max(plan.sigma(release, statistic, each) for each in rosters) / pooling

    return sigma(check, "histogram"), sigma(_with_sizes(plan, check), "sizes")


def hits_noise(plan: Plan, check: Release) -> HitsNoise | None:
    """What is known of the noise in a check's `hits`, or None if it has none.

    Args:
        plan: The check's plan.
        check: A check. If it has `hits`, it has sizes too.
    """
    if "hits" not in shares_of(check):
        return None
    of_hits, of_sizes = plan.sigma(check, "hits"), plan.sigma(check, "sizes")
    is_right = np.concatenate([partition.correct for partition in plan.strata.partitions])
    return HitsNoise(is_right, of_hits / of_sizes if of_sizes else 0.0)


def _with_sizes(plan: Plan, check: Release) -> Release:
    """The check if it has the strata's sizes, or else the first release of its people that has."""
    alike = (release for release, _ in plan.releases if people_of(release) == people_of(check))
    return next(release for release in (check, *alike) if "sizes" in plan.spans(release))


def _noise_multiplier(mu_squared: float, sample_rate: float) -> float:
    """The noise multiplier at which one release takes this much of a budget.

    That is exact for an unsampled Gaussian. Otherwise it holds in the central limit, and is a first
    guess which `calibrate` corrects.
    """
    full = mu_squared if sample_rate == 1 else math.log1p(mu_squared / sample_rate**2)
    noise_multiplier = float(full**-0.5)
    if noise_multiplier > MAX_NOISE_MULTIPLIER:
        raise UserError("epsilon is too small for these releases; use a larger one")
    return noise_multiplier


Stages = Callable[[float], Sequence[Stage]]
"""A function from a budget, which is a total mu^2, to the stages that share it.

An infinite budget leaves no noise.
"""


def calibrate(stages_with: Stages, epsilon: float, delta: float) -> tuple[Stage, ...]:
    """The stages with the least noise that costs at most epsilon, by `epsilon_of` itself."""
    if math.isinf(epsilon):
        return tuple(stages_with(math.inf))

    budget = gaussian_allowance(epsilon, delta) * (1 - 1e-9)
    # Unsampled Gaussians add up exactly, so one look tells how far their shares are from 1.
    if spent := mu_squared(tuple((r, s.count) for s in stages_with(budget) for r in s.releases)):
        budget *= budget / spent
    best, enough, too_much = None, 0.0, math.inf
    for _ in range(25):
        stages = tuple(stages_with(budget))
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
            f"use fewer steps, a sample rate of 1, or a larger delta of at most {MAX_DELTA:g}"
        )
    return best
