"""A large delta is refused in new plans, and restated where it is large for the people."""

import json
import re
from pathlib import Path

import pytest
from dp_accounting import dp_event, get_epsilon_gaussian
from dp_accounting.pld import PLDAccountant

from flower_raco import RaCO, Run, UserError, describe, fit, frontier, synthesize
from flower_raco.core.privacy import accounting
from flower_raco.job.planning import make_plan

from helpers import DeployedGrid, job, make_sites, quick_job, statement, stop_after, table

LARGE = {"epsilon": 0.01, "delta": 0.3}
ROWS = table(2000)


@pytest.fixture
def unlimited(monkeypatch):
    """Call a function with no limit on delta, to make what a user may have stored."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patched:
            patched.setattr(accounting, "MAX_DELTA", 1.0, raising=False)
            return function(*arguments, **options)

    return call


def gaussian_epsilon(report, delta):
    mu_squared = sum(r["count"] / r["noise_multiplier"] ** 2 for r in report["releases"])
    return get_epsilon_gaussian(mu_squared**-0.5, delta)


@pytest.mark.parametrize(
    "command",
    [
        "plan job.toml",
        "audit job.toml",
        "app job.toml --simulation --out made",
        "train job.toml data.csv --out made",
        "frontier job.toml data.csv --out made",
        "tune job.toml data.csv --try strategy.steps=1,2 --out made",
        "describe job.toml data.csv --out made",
        "synthesize job.toml data.csv --out made",
        "site check job.toml",
        "site approve job.toml",
    ],
)
def test_every_command_refuses_a_large_delta_and_says_what_the_noise_is_worth(cli, command):
    table(100).to_csv("data.csv", index=False)
    Path("job.toml").write_text(quick_job(**LARGE).to_toml())
    cli("site", "init", "--name", "a", "--data", "data.csv", "--epsilon", 4, "--delta", 0.5)
    refused = cli(*command.split())
    assert refused.status == 2
    # The Gaussian mechanism of (0.01, 0.3) has a deviation of 1.282, and so 3.29 at 1e-5.
    assert "at delta 1e-05, the same noise has epsilon 3.29" in refused.err
    assert not Path("made").exists()


def test_a_coordinator_refuses_before_it_invites_a_site(tmp_path):
    paths = make_sites(tmp_path, {"a": table(100)})
    grid = DeployedGrid(paths)
    with pytest.raises(UserError, match=r"the limit is 0\.001"):
        RaCO.from_job(quick_job(federation={"sites": 1}, delta=1.001e-3)).start(grid)
    assert (grid.traffic, statement(paths["a"]).charges) == ([], [])


@pytest.mark.integration
def test_the_refusal_of_a_sampled_plan_has_dp_accountings_epsilon(unlimited):
    plan = unlimited(make_plan, job(strategy={"steps": 4, "sample_rate": 0.2}, delta=0.01), 1)
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for release, count in plan.releases:
        noise = dp_event.GaussianDpEvent(release.noise_multiplier)
        accountant.compose(dp_event.PoissonSampledDpEvent(release.sample_rate, noise), count)
    with pytest.raises(UserError) as refusal:
        accounting.require_small_delta(plan)
    stated = float(re.search(r"noise has epsilon (\d+\.\d+)", str(refusal.value))[1])
    assert stated == pytest.approx(accountant.get_epsilon(1e-5), abs=0.01)


@pytest.mark.parametrize("delta", [0.002, 0.9])
def test_wishart_noise_is_refused_too(delta):
    with pytest.raises(UserError, match="the same noise has"):
        make_plan(job(strategy={"name": "qop"}, delta=delta), 1)


def test_only_a_plan_without_noise_is_exempt_whatever_it_claims(unlimited):
    assert make_plan(quick_job(epsilon=float("inf"), delta=0.3), 1).delta == 0.3
    noisy = unlimited(make_plan, quick_job(**LARGE), 1)
    with pytest.raises(UserError, match=r"epsilon 3\.29"):
        accounting.require_small_delta(noisy.model_copy(update={"epsilon": None}))


def test_the_published_qop_keeps_its_papers_delta_and_no_larger_one():
    published = {"name": "qop", "variant": "published", "assume_interpolation": True}
    settings = {"data": {"rows": 100}, "strategy": published}
    assert fit(job(**settings, delta=0.01), table(100)).report["delta"] == 0.01
    with pytest.raises(UserError, match=r"paper's 0\.01"):
        fit(job(**settings, delta=0.3), table(100))


@pytest.mark.parametrize("spend", [fit, frontier, describe])
@pytest.mark.integration
def test_a_stopped_run_with_a_large_delta_resumes(unlimited, tmp_path, spend):
    with pytest.raises(KeyboardInterrupt):
        unlimited(spend, quick_job(**LARGE), ROWS, out=tmp_path, progress=stop_after(2))
    report = spend(quick_job(**LARGE), ROWS, out=tmp_path, resume=True).report
    assert (report["delta"], report["at_small_delta"]["delta"]) == (0.3, 1e-4)


def test_a_finished_run_with_a_large_delta_opens_and_is_a_start(unlimited, tmp_path):
    unlimited(fit, quick_job(**LARGE), ROWS, out=tmp_path)
    stored = Run.load(tmp_path)
    assert len(stored.predict(ROWS)) == len(ROWS)
    assert "delta 0.3 " in stored.files()["report.html"]
    later = fit(quick_job(), ROWS, start=stored).report
    halves = sum(gaussian_epsilon(each, 0.5e-4) for each in (stored.report, later))
    assert later["total"]["delta"] == pytest.approx(0.30001)
    assert halves <= later["at_small_delta"]["total_epsilon"] <= halves + 0.001


@pytest.mark.parametrize("spend", [fit, describe, synthesize])
def test_a_delta_that_is_large_for_the_people_is_restated_in_every_view(tmp_path, spend):
    columns = {"sex": {"categories": ["F", "M"]}}
    result = spend(quick_job(data={"columns": columns}, delta=1e-3), ROWS, out=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    small, expected = report["at_small_delta"], gaussian_epsilon(report, 1e-4)
    assert (small["delta"], small["people"]) == (1e-4, pytest.approx(2000, abs=300))
    assert expected <= small["epsilon"] == small["total_epsilon"] <= expected + 0.001
    for view in (repr(result), (tmp_path / "report.html").read_text()):
        assert f"epsilon {small['epsilon']:g} at delta 0.0001" in " ".join(view.split())


def test_the_number_of_people_is_the_released_one():
    report = fit(quick_job(epsilon=0.1, delta=1e-3), ROWS, seed=0).report
    assert report["at_small_delta"]["people"] == report["records"] != len(ROWS)
    assert "at_small_delta" not in fit(quick_job(delta=1e-3), table(500), seed=0).report


def test_the_forecast_restates_a_delta_of_exactly_one_over_the_rows(cli):
    Path("job.toml").write_text(quick_job().to_toml())
    below, at = (
        json.loads(cli("plan", "job.toml", "--rows", rows, "--json").out)
        for rows in (99_999, 100_000)
    )
    assert "at_small_delta" not in below
    assert at["at_small_delta"]["delta"] == 1e-6
    assert at["at_small_delta"]["epsilon"] == pytest.approx(gaussian_epsilon(at, 1e-6), abs=0.001)
