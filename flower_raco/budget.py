"""Dividing a privacy budget among releases, and the noise that a plan's evaluation will have.

A *release* is the set of noisy sums that the sites send in one round. A *budget* here is a total
mu^2: the sum of 1 / noise_multiplier^2 over all rounds, if every release were Gaussian and
unsampled. `calibrate` finds the budget that costs a given epsilon.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from flower_raco.constraints.histogram import HitsNoise
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.mechanisms import MAX_NOISE_MULTIPLIER, Gaussian, Mechanism
from flower_raco.core.privacy.plan import Part, Plan, Release, Role, Stage
from flower_raco.core.privacy.wishart_accounting import largest_shift

_MAX_FREEDOM = 50_000
"""The most degrees of freedom that are chosen for Wishart noise. Each costs a column of draws."""

_FREEDOM_FACTOR = 8
"""The chosen degrees of freedom, as a multiple of those at which the noise's mean is smallest."""
_INTERPOLATED_TRIALS = 8
"""After this many trials, `calibrate` bisects, since interpolation can stall on a sharp bend."""


def release(
    role: Role,
    shares: dict[str, float],
    budget: float,
    count: int = 1,
    sample_rate: float = 1.0,
    mechanism: type[Mechanism] = Gaussian,
    **more: Any,
) -> Release:
    """Return a release (one round's noisy sums) whose sums take given shares of a privacy budget.

    Args:
        role: What the coordinator uses the release for. It is also the default name.
        shares: Each statistic's share of the budget, by name. A share of 0 leaves it out.
        budget: The privacy budget that is shared, as a total of 1 / noise_multiplier^2 over rounds.
        count: The number of rounds over which the shares are spread.
        sample_rate: The probability with which each person is sampled in a round.
        mechanism: The kind of noise: Gaussian or Laplace.
        **more: Other fields of the `Release`.

    Raises:
        UserError: If the budget is so small that the noise cannot be drawn.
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
    """Return each sum's share of one round's privacy cost, by its statistic's name.

    Args:
        release: The plan's entry for the round's sums.
    """
    return {part.statistic: part.share for part in release.parts}


def with_shares(release: Release, shares: dict[str, float]) -> Release:
    """Return a copy of a release (one round's noisy sums) with other sums or shares of the cost.

    A sum that keeps its share keeps its noise. The shares need not add up to 1, so the copy may
    cost more or less privacy.

    Args:
        release: The release to copy.
        shares: Each statistic's share of what the release costs now. A share of 0 leaves it out.
    """
    shares = {statistic: share for statistic, share in shares.items() if share}
    if shares == shares_of(release):
        return release
    total = sum(shares.values())
    parts = tuple(Part(statistic=name, share=share / total) for name, share in shares.items())
    multiplier = release.noise_multiplier / math.sqrt(total)
    return release.model_copy(update={"parts": parts, "noise_multiplier": multiplier})


def people_of(release: Release) -> str:
    """Return which people a release (one round's noisy sums) covers.

    The result is "set_aside" for those held out at random for evaluation, "training" for the rest
    of the training table, or "held_out" for a site's separate test file.

    Args:
        release: The release to classify.
    """
    return "set_aside" if release.set_aside else release.records


def split_evaluation(plan: Plan) -> Release | None:
    """Return the release that counts predictions for the people held out at random, or None.

    Args:
        plan: The plan to search.
    """
    return next((r for r, _ in plan.releases if r.set_aside and "histogram" in shares_of(r)), None)


def evaluation_noise(
    plan: Plan,
    evaluation: Release | None = None,
    sites: int | None = None,
    rounds: int | None = None,
) -> tuple[float, float]:
    """Return the standard deviations of the noise in the counts that evaluate a trained model.

    Args:
        plan: A plan that has a private evaluation.
        evaluation: The release (set of noisy sums) that has the counts. By default it is the plan's
            first evaluation on the training table.
        sites: How many sites answer. The default is all or `min_sites`, whichever gives more noise.
        rounds: How many of the evaluation's rounds are averaged. The default is all of them.

    Returns:
        The noise's standard deviation in the centred counts of predictions, and in the number of
        people in each stratum (combination of label and groups).
    """
    evaluation = evaluation or plan.release(Role.EVALUATION)
    site_counts = [sites] if sites else [plan.sites, plan.min_sites or plan.sites]
    pooling = math.sqrt(rounds or plan.count_of(evaluation))

    def sigma(release: Release, statistic: str) -> float:
        return max(plan.sigma(release, statistic, each) for each in site_counts) / pooling

    return sigma(evaluation, "histogram"), sigma(_with_sizes(plan, evaluation), "sizes")


def hits_noise(plan: Plan, evaluation: Release) -> HitsNoise | None:
    """Describe the noise in an evaluation's count of correct minus wrong predictions.

    Args:
        plan: The plan that contains the evaluation.
        evaluation: The evaluation's noisy sums. If it has that count (the statistic "hits"), it
            must have "sizes" too.

    Returns:
        Which predictions are correct in each stratum (combination of label and groups), and the
        ratio of the count's noise to the noise in the strata's sizes. It is None if the release has
        no such count.
    """
    if "hits" not in shares_of(evaluation):
        return None
    hits_sigma, sizes_sigma = plan.sigma(evaluation, "hits"), plan.sigma(evaluation, "sizes")
    is_correct = np.concatenate([partition.correct for partition in plan.strata.partitions])
    return HitsNoise(is_correct, hits_sigma / sizes_sigma if sizes_sigma else 0.0)


def _with_sizes(plan: Plan, evaluation: Release) -> Release:
    """Return a release that has the strata's sizes, and covers the same people as `evaluation`.

    That is `evaluation` itself if it has these counts, and otherwise the plan's first that does.
    """
    alike = (release for release, _ in plan.releases if people_of(release) == people_of(evaluation))
    return next(release for release in (evaluation, *alike) if "sizes" in plan.spans(release))


def _noise_multiplier(mu_squared: float, sample_rate: float) -> float:
    """Return the noise multiplier at which one round of a release costs `mu_squared`.

    For an unsampled Gaussian, the cost is exactly 1 / noise_multiplier^2. With sampling it holds in
    the central limit, and is a first guess that `calibrate` corrects.
    """
    full = mu_squared if sample_rate == 1 else math.log1p(mu_squared / sample_rate**2)
    noise_multiplier = float(full**-0.5)
    if noise_multiplier > MAX_NOISE_MULTIPLIER:
        raise UserError("epsilon is too small: so much noise cannot be drawn safely; raise it")
    return noise_multiplier


Stages = Callable[[float], Sequence[Stage]]
"""A function from a budget, which is a total mu^2, to the stages that share it.

An infinite budget gives stages without noise.
"""


def counted(stages: Sequence[Stage]) -> accounting.Counted:
    """Return each release of the stages, with the number of times that it is made.

    Args:
        stages: Some stages of a plan.
    """
    return tuple((release, stage.count) for stage in stages for release in stage.releases)


class _Trial(NamedTuple):
    """A budget that `calibrate` has tried, and the epsilon that it costs."""

    budget: float
    cost: float


def _between(low: _Trial, high: _Trial, target: float, interpolates: bool) -> float:
    """Return the next budget to try, between one that costs too little and one that costs too much.

    On log scales the cost is nearly a straight line, so interpolating takes about half as many
    trials as bisecting does.
    """
    share = 0.5
    if interpolates and low.cost > 0 and high.cost < math.inf:
        share = math.log(target / low.cost) / math.log(high.cost / low.cost)
    return float(low.budget * (high.budget / low.budget) ** share)


def calibrate(stages_with: Stages, epsilon: float, delta: float) -> tuple[Stage, ...]:
    """Return a plan's stages (its sequences of rounds) with the least noise that epsilon allows.

    The cost is checked by `accounting.epsilon_of`, which each site uses too. The search stops once
    the stages use 99.8% of epsilon.

    Args:
        stages_with: Builds the stages from a budget, which is a total of 1 / noise_multiplier^2.
        epsilon: The most that the stages may cost, or inf for no noise.
        delta: The delta at which the cost is stated.

    Raises:
        UserError: If no noise was found that costs at most epsilon.
    """
    if math.isinf(epsilon):
        return tuple(stages_with(math.inf))

    budget = accounting.gaussian_allowance(epsilon, delta) * (1 - 1e-9)
    # Unsampled Gaussians add up exactly, so one trial shows how much of the budget the stages use.
    spent = accounting.mu_squared(counted(stages_with(budget)))
    if spent:
        budget *= budget / spent
    best, enough, too_much = None, _Trial(0.0, 0.0), _Trial(math.inf, math.inf)
    for attempt in range(25):
        stages = tuple(stages_with(budget))
        cost = accounting.epsilon_of(counted(stages), delta)
        if cost <= epsilon:
            best, enough = stages, _Trial(budget, cost)
            if cost >= 0.998 * epsilon:
                break
        else:
            too_much = _Trial(budget, cost)
        # Epsilon grows roughly as the budget's square root.
        budget *= min(max(0.999 * epsilon / max(cost, 1e-12), 0.1), 10) ** 1.8
        if enough.budget and too_much.budget < math.inf:
            budget = _between(enough, too_much, 0.999 * epsilon, attempt < _INTERPOLATED_TRIALS)
    if best is None:
        raise UserError(
            f"no noise was found that gives epsilon {epsilon:g} at delta {delta:g}; "
            "use fewer steps, a sample rate of 1, or a larger delta of at most "
            f"{accounting.MAX_DELTA:g}"
        )
    return best


@lru_cache(maxsize=8)
def calibrate_wishart(epsilon: float, delta: float, dimension: int) -> tuple[int, float]:
    """Choose the Wishart noise for an (epsilon, delta)-private release.

    The noise is a multiple of G G^T, for a normal matrix G, and is added to a sum of z z^T. Any
    number of columns and variance that `wishart_delta` allows would be equally private, so the
    choice affects only accuracy. The noise's mean acts as a ridge penalty, which the coordinator
    can subtract. This finds the number of columns that gives the smallest mean, and takes a fixed
    multiple of it, because more columns leave less variation around the mean.

    Args:
        epsilon: The budget's epsilon.
        delta: The budget's delta.
        dimension: The length of z, and so the number of rows of G.

    Returns:
        The number of columns of G, and the shift: the largest |z|^2 over the noise's variance.
    """

    def log_ridge(log_freedom: float) -> float:
        freedom = round(math.exp(log_freedom))
        return math.log((freedom + dimension - 1) / largest_shift(epsilon, freedom, delta))

    bounds = math.log(3), math.log(_MAX_FREEDOM)
    least_ridge = math.exp(
        scipy.optimize.minimize_scalar(log_ridge, bounds=bounds, method="bounded").x
    )
    freedom = min(round(_FREEDOM_FACTOR * least_ridge), _MAX_FREEDOM)
    return freedom + dimension - 1, largest_shift(epsilon, freedom, delta) * (1 - 1e-8)
