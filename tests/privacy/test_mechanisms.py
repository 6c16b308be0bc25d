"""Each kind of noise has its distribution and granularity, and pays for the sampler's limits."""

import math

import numpy as np
import pytest
from scipy import stats

from flower_raco import UserError
from flower_raco.coordinator.rounds import real_values
from flower_raco.core.base import exact
from flower_raco.core.privacy import accounting, mechanisms, noise, wishart_accounting
from flower_raco.core.privacy.mechanisms import MECHANISMS, rounding_mu
from flower_raco.core.privacy.plan import Stage
from flower_raco.core.privacy.randomness import TAIL, Randomness
from flower_raco.job.planning import make_plan

from helpers import job

WIDE = {"columns": {"sex": {"categories": ["F", "M"]}, "region": {"categories": list(range(60))}}}
BY_REGION = {"kind": "positive_rate", "by": "region", "bound": 0.5}
JOBS = {
    "gaussian": job(BY_REGION, data=WIDE),
    "laplace": job(BY_REGION, data=WIDE, strategy={"variant": "published"}, epsilon=math.inf),
    "wishart": job(strategy={"name": "qop"}),
}


def first_release(mechanism, sites=1):
    plan = make_plan(JOBS[mechanism], sites)
    if plan.epsilon is None:  # Calibrating Laplace noise would take seconds.
        release = plan.release_in(1).model_copy(update={"noise_multiplier": 3.0})
        plan = plan.model_copy(update={"stages": (Stage(releases=(release,)),)})
    assert plan.release_in(1).mechanism == mechanism
    return plan, plan.release_in(1)


def noised(plan, release, value, share=1.0, seed=0):
    sums = np.full(plan.length(release), round(value / exact.UNIT))
    return noise.add_noise(sums, plan, release, share, Randomness.for_use(seed))


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("share", [1.0, 0.001])
def test_noise_is_rounded_alike_however_large_the_sum(mechanism, share):
    plan, release = first_release(mechanism)
    small, large = (noised(plan, release, value + 0.3, share) for value in (0, 2**29))
    assert small.dtype == np.int64
    assert (real_values(large - small, plan, release, share) == 2**29).all()


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_granularity_is_fine_beside_the_noise_and_the_widening_is_slight(mechanism):
    plan, release = first_release(mechanism, sites=5)
    for _, scale, granularity in plan.noise(release).parts(plan.site_share):
        assert math.log2(granularity).is_integer()
        assert 16 <= plan.noise(release).std(scale, plan.site_share) / granularity < 2**14
    assert 1 < plan.noise(release).widening_factor() < 1.001


def test_gaussian_noise_is_a_rounded_normal():
    plan, release = first_release("gaussian")
    span, scale, granularity = list(plan.noise(release).parts(1.0))[-1]
    replies = np.concatenate(
        [noised(plan, release, 0.3 * granularity, seed=s)[span] for s in range(40)]
    )
    edges = np.arange(-50, 51) + 0.5
    probabilities = np.diff(stats.norm.cdf([-np.inf, *edges, np.inf], 0.3, scale / granularity))
    counts = np.bincount(np.digitize(replies, edges), minlength=len(probabilities))
    assert stats.chisquare(counts, probabilities * len(replies)).pvalue > 0.001


@pytest.mark.parametrize("shares", [1, 5])
def test_shares_of_laplace_noise_add_up_to_laplace_noise(shares):
    (plan, release), draws = first_release("laplace"), []
    for seed in range(0, 200, 5):
        total = sum(noised(plan, release, 0, 1 / shares, seed + at) for at in range(shares))
        draws.extend(real_values(total, plan, release, 1 / shares))
    scale = plan.scale(release, "soft_histogram")
    assert stats.kstest(np.array(draws) / scale, "laplace").pvalue > 0.001


@pytest.mark.parametrize("share", [1, 0.5, 0.05])
def test_a_share_of_a_geometric_variable_is_negative_binomial(share):
    randomness, rate = Randomness.for_use(0), 0.11
    draws = mechanisms.polya(200_000, rate, share, randomness)
    law = stats.nbinom(share, -math.expm1(-rate))
    probabilities = [*law.pmf(np.arange(25)), law.sf(24)]
    assert (
        stats.chisquare(np.bincount(draws.clip(max=25)), np.multiply(probabilities, 200_000))[1]
        > 0.001
    )


def test_a_sum_is_rounded_without_bias_before_laplace_noise(monkeypatch):
    plan, release = first_release("laplace")
    ((_, _, granularity),) = plan.noise(release).parts(1.0)
    monkeypatch.setattr(mechanisms, "polya", lambda count, *_: np.zeros(count, np.int64))
    replies = np.concatenate(
        [noised(plan, release, -2.25 * granularity, seed=s) for s in range(40)]
    )
    assert (set(replies), replies.mean()) == ({-3, -2}, pytest.approx(-2.25, abs=0.02))


def test_a_wishart_share_comes_with_gaussian_noise_of_many_times_the_granularity(monkeypatch):
    plan, release = first_release("wishart")
    monkeypatch.setattr("flower_raco.core.privacy.mechanisms.gram", lambda n, *_: np.zeros((n, n)))
    replies = np.concatenate([noised(plan, release, 0, 1e-6, seed) for seed in range(100)])
    assert replies.std() == pytest.approx(16, rel=0.05)


class Scripted(Randomness):
    """Its first so many draws are the least possible."""

    def __init__(self, zeros):
        self.zeros = zeros

    def words(self, count):
        self.zeros -= 1
        return np.full(count, 0 if self.zeros >= 0 else 2**63, np.uint64)


def test_the_samplers_tails_reach_as_far_as_delta_is_charged_for():
    assert Scripted(3).exponential(1) == pytest.approx(25 * math.log(2))
    assert TAIL < Scripted(10**6).exponential(1) < TAIL + 50
    assert np.hypot(*Scripted(10**6).normal(2)) > 64


def test_exponential_draws_have_their_law_past_the_point_of_redrawing():
    draws = Randomness.for_use(0).exponential(2_000_000)
    assert stats.kstest(draws, "expon").pvalue > 0.001
    assert stats.kstest(draws[draws > 5] - 5, "expon").pvalue > 0.001


def test_no_epsilon_is_stated_at_which_the_truncated_tails_would_show():
    def cost(multiplier):
        release = first_release("gaussian")[1].model_copy(update={"noise_multiplier": multiplier})
        return accounting.epsilon_of(((release, 1),), 1e-5)

    assert 1000 < cost(1 / 50) < math.inf == cost(1 / 64)  # The shift would reach past the tails.
    assert accounting.gaussian_allowance(10_000, 1e-5) < 64**2


def test_widened_gaussian_noise_and_its_rounding_are_within_the_planned_mu():
    plan, release = first_release("gaussian", sites=1000)
    widened = release.noise_multiplier * plan.noise(release).widening_factor()
    rounding = rounding_mu(1000 * plan.length(release))
    assert rounding > 1e-7
    assert 1 / widened + 2 * rounding == pytest.approx(1 / release.noise_multiplier, rel=1e-12)


def test_widened_wishart_noise_leaves_some_epsilon_for_its_rounding():
    plan, release = first_release("wishart")
    shift = release.noise_multiplier**-2 / plan.noise(release).widening_factor()
    assert (
        0.999
        < wishart_accounting.wishart_epsilon(
            shift, release.wishart[1] - release.wishart[0] + 1, 1e-5
        )
        < 1 - 1e-6
    )


def test_noise_too_large_for_the_sampler_is_refused():
    plan, release = first_release("gaussian")
    huge = plan.stages[0].model_copy(
        update={"releases": (release.model_copy(update={"noise_multiplier": 1e9}),)}
    )
    with pytest.raises(UserError, match="epsilon is too small"):
        noise.require_drawable(plan.model_copy(update={"stages": (huge,)}))
