"""From shares of a budget to releases, and from a plan to the noise that its check will have."""

import math
from typing import Any

import numpy as np

from flower_raco.constraints.histogram import HitsNoise
from flower_raco.core.privacy.mechanisms import GAUSSIAN, Composable
from flower_raco.core.privacy.plan import Part, Plan, Release, Role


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
        noise_multiplier=mechanism.calibrate(budget * total / count, sample_rate),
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
    check = check or plan.release(Role.CHECK)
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
