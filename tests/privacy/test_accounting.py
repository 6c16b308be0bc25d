import math

import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from flower_raco.core.privacy.accounting import (
    epsilon_of,
    gaussian_allowance,
    gaussian_epsilon,
    mu_squared,
)
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.job.planning import make_plan

from helpers import PARITY, job

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:opacus", "ignore:Optimal order")


def opacus_epsilon(releases, delta):
    accountant = PRVAccountant()
    accountant.history = [(r.noise_multiplier, r.sample_rate, count) for r, count in releases]
    return accountant.get_epsilon(delta, eps_error=0.003)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:dp_accounting")
@pytest.mark.parametrize("delta", [1e-14, 1e-5, 0.3, 0.999])
def test_the_gaussian_formula_is_solved_as_dp_accounting_solves_it(delta):
    for epsilon in (1e-4, 0.05, 1.0, 8.0, 1_500.0):
        expected = get_sigma_gaussian(epsilon, delta, tol=1e-15) ** -2
        assert gaussian_allowance(epsilon, delta) == pytest.approx(expected, rel=1e-8, abs=0)
    for mu in (1e-9, 1e-4, 0.3, 5.0, 1_000.0):
        expected = get_epsilon_gaussian(1 / mu, delta)
        assert gaussian_epsilon(mu**2, delta) == pytest.approx(expected, rel=1e-9, abs=1e-11)
    assert (gaussian_epsilon(0.0, delta), gaussian_epsilon(math.inf, delta)) == (0, math.inf)


@pytest.mark.parametrize("epsilon", [0.05, 1.0, 50.0])
@pytest.mark.parametrize("held_out", [False, True])
def test_the_parts_noise_gives_delta_by_the_gaussian_formula(epsilon, held_out):
    plan = make_plan(job(PARITY, epsilon=epsilon, federation={"held_out": held_out}), 1)
    mu = math.sqrt(
        sum(
            count * (plan.sensitivity(release, p.statistic) / plan.scale(release, p.statistic)) ** 2
            for release, count in plan.releases
            for p in release.parts
        )
    )
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.999e-5 <= delta <= 1e-5


@pytest.mark.parametrize(
    "strategy", [{}, {"sample_rate": 0.2}, {"sample_rate": 0.01, "steps": 500}]
)
def test_epsilon_agrees_with_opacus(strategy):
    plan = make_plan(job(PARITY, strategy=strategy), 1)
    assert opacus_epsilon(plan.releases, 1e-5) == pytest.approx(1.0, abs=0.008)
    assert epsilon_of(tuple(plan.releases), 1e-5) <= 1.0


def test_a_laplace_release_costs_what_its_closed_form_says():
    parts = [Part(statistic="soft_histogram")]
    release = Release(
        name="h", parts=parts, noise_multiplier=0.5, mechanism="laplace", sample_rate=0.1
    )
    assert epsilon_of(((release, 1),), 1e-10) == pytest.approx(
        math.log1p(0.1 * math.expm1(2)), abs=1e-3
    )


def test_the_published_variant_pays_for_its_histogram_as_a_release_of_its_own():
    plan = make_plan(job(PARITY, strategy={"variant": "published"}), 1)
    assert [(r.name, r.mechanism, n) for r, n in plan.releases] == [
        ("histogram", "laplace", 1000),
        ("gradient", "gaussian", 1000),
        ("check", "gaussian", 1),
    ]
    assert mu_squared(tuple(plan.releases)) is None
    assert 0.99 <= epsilon_of(tuple(plan.releases), 1e-5) <= 1.0
    assert opacus_epsilon(plan.releases[1:], 1e-5) < 0.95


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(0.05, 0.1, 100), (50.0, 0.1, 100), (1.0, 1e-4, 100_000)]
)
@pytest.mark.integration
def test_extreme_settings_calibrate(epsilon, rate, steps):
    plan = make_plan(job(epsilon=epsilon, strategy={"sample_rate": rate, "steps": steps}), 1)
    assert 0.97 * epsilon <= epsilon_of(tuple(plan.releases), 1e-5) <= epsilon


@pytest.mark.parametrize(
    ("parts", "more"),
    [
        ([("gradient", 0.8), ("histogram", 0.8)], {}),
        ([("gradient", 0.5), ("gradient", 0.5)], {}),
        ([("gradient", 0.5), ("soft_histogram", 0.5)], {"mechanism": "laplace"}),
    ],
)
def test_a_release_that_the_accountant_would_undercharge_cannot_be_made(parts, more):
    parts = [Part(statistic=name, share=share) for name, share in parts]
    with pytest.raises(ValueError, match=r"more than 1|twice|of its own"):
        Release(name="r", parts=parts, noise_multiplier=1.0, **more)
