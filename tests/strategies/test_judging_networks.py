"""A network's rates on new records are judged on people whom it was not fitted to."""

import math

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian

from flower_raco import Run, fit, frontier, tune
from flower_raco.budget import evaluation_noise, hits_noise, split_evaluation
from flower_raco.constraints import resolution
from flower_raco.constraints.histogram import FittedHistogram, NoisyHistogram, SplitEvaluation
from flower_raco.core.base.errors import PrivacyWarning
from flower_raco.core.privacy import accounting
from flower_raco.core.records.encoding import encode
from flower_raco.core.site import summation
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.capacity import resolutions
from flower_raco.job.planning import make_plan
from flower_raco.report import text
from flower_raco.report.report import Report
from flower_raco.tools import forecast, proposal

from helpers import PARITY, exact_sums, job, stop_after, summation_of, table

pytestmark = pytest.mark.integration

RECALL = {"kind": "recall", "bound": 0.7}
ON_RECORDS = PARITY | {"on": "records"}


def network_job(*constraints, steps=4, hidden=4, **settings):
    asked = job(*constraints, **settings)
    strategy = asked.strategy.given | {"steps": steps}
    return asked.replace(model={"kind": "mlp", "hidden": [hidden]}, strategy=strategy)


@pytest.mark.parametrize("asked", [job(RECALL), network_job(), network_job(ON_RECORDS)])
def test_nobody_is_set_aside_unless_a_network_has_a_bound_on_new_records(asked):
    assert "set_aside" not in make_plan(asked, 2).text


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"federation": {"held_out": True, "min_sites": 2}},
        {"strategy": {"name": "adaptive-clipping", "sample_rate": 1.0}},
    ],
)
def test_each_split_gets_the_whole_epsilon(settings):
    plan = make_plan(network_job(RECALL, steps=1, **settings), 3)
    costs = [
        accounting.epsilon_of(side, 1e-5)
        for side in accounting.releases_by_split(tuple(plan.releases))
    ]
    assert len(costs) == 2
    assert all(0.99 < cost <= 1 for cost in costs)
    assert [r.name for r, _ in plan.releases if "scores" in plan.spans(r)] == ["set_aside"]


def test_each_verdict_is_from_its_own_people_and_the_report_says_so(monkeypatch, tmp_path):
    sides, split_of = {}, summation.split_of

    def watched(records, plan, release, training):
        numbered = records.with_codes("row", np.arange(len(records)))
        sides[release.set_aside] = split_of(numbered, plan, release, training).codes["row"]
        return split_of(records, plan, release, training)

    monkeypatch.setattr(summation, "split_of", watched)
    rows = table(600)
    asked = network_job(RECALL | {"bound": 0.5}, ON_RECORDS, steps=12, epsilon=math.inf)
    run = fit(asked, rows, seed=0, out=tmp_path / "run")
    rest, aside = (rows.iloc[sides[is_aside]] for is_aside in (False, True))
    positives = aside[aside["y"] == "yes"]
    rates = (run.predict(rest)["prediction"] == "yes").groupby(rest["sex"].to_numpy()).mean()
    recall, parity = run.report["constraints"]

    assert (run.report["records"], run.report["records_set_aside"]) == (600, len(aside))
    assert recall["estimate"] == pytest.approx(
        np.mean(run.predict(positives)["prediction"] == "yes")
    )
    assert parity["estimate"] == pytest.approx(abs(rates["F"] - rates["M"]))
    assert (recall["on"], parity["on"]) == ("population", "records")
    # Without noise, the accuracy's interval is still that of a sample of new records.
    assert run.report["accuracy"]["interval"] == pytest.approx(
        run.evaluate(aside)["accuracy"]["interval"]
    )
    page = (tmp_path / "run" / "report.html").read_text()
    assert f"about {len(aside)} of the 600 records, which the sites set aside" in page
    assert "having been fitted to these" not in page
    assert Run.load(tmp_path / "run").report == run.report


def test_an_auditor_gets_the_epsilon_from_the_costlier_split_and_a_resumed_run_agrees(tmp_path):
    asked, rows = network_job(PARITY, data={"person": "id"}), table(500).assign(id=range(500))
    report = fit(asked, rows, split=2, seed=0).report
    spent = pd.DataFrame(report["releases"]).eval("mu2 = count / noise_multiplier**2")
    by_side = spent.groupby("set_aside")["mu2"].sum()
    assert get_epsilon_gaussian(by_side.max() ** -0.5, 1e-5) == pytest.approx(1, abs=1e-3)
    (constraint_result,) = report["constraints"]
    assert constraint_result["verdict"] == "undecided"
    assert constraint_result["on_records"]["estimate"] != constraint_result["estimate"]

    with pytest.raises(KeyboardInterrupt):
        fit(asked, rows, split=2, seed=0, out=tmp_path / "run", progress=stop_after(6))
    resumed = fit(asked, rows, split=2, seed=0, out=tmp_path / "run", resume=True).report
    assert resumed["constraints"] == report["constraints"]

    plan = make_plan(asked, 2)
    for view in (
        proposal.releases(plan),
        forecast.show_forecast(forecast.forecast(asked, 2, None)),
    ):
        assert "larger of the two results" in " ".join(text.as_string(view).split())
    assert "people set aside" in text.heading(Report(**report))


def test_a_warm_start_keeps_an_allowance_since_it_may_have_seen_those_set_aside():
    asked, rows = network_job(RECALL, epsilon=math.inf), table(500)
    first = fit(asked, rows, seed=0)
    with pytest.warns(PrivacyWarning):
        second = fit(asked, rows, seed=1, start=first)

    def width_over_sampling(run):
        accuracy, count = run.report["accuracy"], run.report["records_set_aside"]
        deviation = math.sqrt(accuracy["estimate"] * (1 - accuracy["estimate"]) / count)
        return np.ptp(accuracy["interval"]) / (2 * 2.2414 * deviation)

    used = asked.data.width - len(asked.data.indicators)
    overfitting_on_split = used * math.sqrt(0.25 / 500)
    assert width_over_sampling(first) == pytest.approx(1, abs=0.02)
    assert width_over_sampling(second) == pytest.approx(1 + 1.5 * overfitting_on_split, abs=0.06)


def test_a_search_judges_its_winner_on_those_set_aside_and_a_frontier_has_none():
    asked, rows = network_job(RECALL, steps=2), table(500)
    report = tune(asked, rows, {"strategy.learning_rate": [0.01, 0.1]}, seed=0).report
    assert [each["name"] for each in report["releases"] if each.get("set_aside")] == ["set_aside"]
    assert report["constraints"][0]["rates"][0]["size"] < report["records_set_aside"] < 200
    assert not frontier(asked, rows, [0.7], seed=0).report.get("set_aside")


@pytest.mark.parametrize(
    ("constraints", "classes", "has_hits"),
    [
        ([RECALL, ON_RECORDS], 3, True),
        ([RECALL], 2, False),
        ([RECALL, {"kind": "precision", "bound": 0.5}], 3, False),
        ([PARITY], 3, False),
    ],
)
def test_hits_are_counted_where_the_verdicts_follow_from_them(constraints, classes, has_hits):
    plan = make_plan(network_job(*constraints, classes=classes), 1)
    assert ("hits" in plan.spans(split_evaluation(plan))) == has_hits


def test_a_histogram_with_hits_is_unbiased_and_has_the_errors_that_it_states():
    asked = network_job(RECALL | {"by": "sex"}, classes=3)
    plan, rng = make_plan(asked, 1), np.random.default_rng(0)
    check, model = split_evaluation(plan), asked.model.build(asked.data)
    summation = summation_of(encode(table(300, classes=3), plan.data), plan, model)
    sums = exact_sums(summation, check, Broadcast(rng.normal(size=model.initial().shape)))

    def released(noise):
        noisy = {
            part: total + noise * rng.normal(0, plan.sigma(check, part), total.shape)
            for part, total in sums.items()
        }
        plain = NoisyHistogram.released(
            noisy["histogram"], noisy["sizes"], *evaluation_noise(plan, check)
        )
        return plain, plain.with_hits(noisy["hits"], hits_noise(plan, check))

    plain, exact = released(noise=0)
    assert exact.mass == pytest.approx(plain.mass, abs=1e-6)
    tables = rng.normal(size=(3, *exact.mass.shape))
    draws = [released(noise=1)[1] for _ in range(1500)]
    stated = np.linalg.norm(exact.errors(tables), axis=1)
    assert np.std([each.total(tables) for each in draws], axis=0) == pytest.approx(stated, rel=0.06)
    # The share of predictions of the first class, from all the other labels' strata as one.
    is_first, predicted = exact.hits.is_right[:, 0], np.array([[[1.0, 0, 0], [1, 0, 0]]])
    spread = np.std([each.merged(is_first).total(predicted) for each in draws])
    assert spread == pytest.approx(np.linalg.norm(exact.merged(is_first).errors(predicted)), 0.06)


def test_the_tightened_bound_by_hand():
    """Of 7,000 fitted positives, 80% are found. Those set aside will be 3,000, with no noise."""
    (rows,) = job(RECALL).inequalities([])
    mass = np.array([[7000.0, 0.0], [1400.0, 5600.0]])
    check = FittedHistogram(mass, 50.0, 50.0, 0.5, aside=SplitEvaluation(0.3, 0.0, 0.0))
    margin, optimism = 3.5 * math.sqrt(0.16 / 3000), 3 * 0.5 * math.sqrt(0.16 / 7000)
    assert resolution.tightened_bounds(rows, check, 0.0) == pytest.approx([0.7 + margin + optimism])


def test_the_plans_smallest_group_counts_both_splits():
    asked = network_job(RECALL, epsilon=math.inf)
    ((size, _),) = resolutions(asked, make_plan(asked, 1), rows=1000)
    assert 3.5 * math.sqrt(0.7 * 0.3 / (0.25 * size)) == pytest.approx(0.15)
