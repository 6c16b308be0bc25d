"""Frontiers and searches: several models within one epsilon."""

import json
from pathlib import Path

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from opacus.accountants import PRVAccountant

from flower_raco import Run, UserError, frontier, tune
from flower_raco.report.plots import Plot

from helpers import PARITY, job, quick_job, table


@pytest.mark.integration
def test_a_frontier_spends_one_epsilon_on_models_that_meet_their_bounds(cli):
    Path("job.toml").write_text(job(PARITY).to_toml())
    (rows := table(30_000)).to_csv("a.csv", index=False)
    cli("site", "ledger", "budget.sqlite", "--new", "--epsilon", 1)
    command = "frontier", "job.toml", "a.csv", "--bounds", "0.04,0.12", "--split", 2, "--out"
    assert "The frontier of demographic parity" in cli(*command, "run", "--seed", 0).out
    run = Run.load("run")
    releases = run.report["releases"]
    assert [release["name"] for release in releases].count("survey") == 1
    mu_squared = sum(each["count"] / each["noise_multiplier"] ** 2 for each in releases)
    assert 0.99 < dp_accounting.get_epsilon_gaussian(mu_squared**-0.5, 1e-5) <= 1

    points = pd.read_csv("run/frontier.csv")
    assert points["accuracy"].is_monotonic_decreasing
    for label, point in zip(["none", "0.12", "0.04"], points.itertuples(), strict=True):
        exact = run.points[label].evaluate(rows)
        gap, accuracy = exact["constraints"][0]["estimate"], exact["accuracy"]["estimate"]
        assert point.low <= gap <= min(point.high, point.bound)
        assert point.accuracy_low <= accuracy <= point.accuracy_high
    assert run.points["0.04"].history["accuracy"].iloc[0] > 0.75  # It started from the last.
    assert run.job.constraints[0].bound == 0.04
    assert Path("run/frontier.png").read_bytes().startswith(b"\x89PNG")

    charged = "--ledger", "budget.sqlite", "--set", "strategy.steps=2"
    assert [cli(*command, out, *charged).status for out in ("first", "second")] == [0, 2]


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.integration
def test_a_search_picks_a_good_setting_and_charges_the_losers_too(cli):
    Path("job.toml").write_text(job(strategy={"steps": 10, "sample_rate": 0.5}).to_toml())
    table(8000).to_csv("a.csv", index=False)
    tries = (
        "--try",
        "strategy.learning_rate=0.000001,3",
        "--try",
        "strategy.clipping=constant,bounded",
    )
    result = cli(
        "tune", "job.toml", "a.csv", "--out", "run", "--score", "worst-class", "--seed", 0, *tries
    )
    assert "chosen" in result.out
    report = json.loads(Path("run/report.json").read_text())
    trials = report["search"]["trials"]
    assert [t["chosen"] for t in trials] == [
        t["score"] == max(u["score"] for u in trials) for t in trials
    ]
    assert Run.load("run").job.strategy.learning_rate == 3
    assert sum(release["count"] for release in report["releases"]) == 1 + 4 * 11 + 1
    accountant = PRVAccountant()
    accountant.history = [
        (r["noise_multiplier"], r["sample_rate"], r["count"]) for r in report["releases"]
    ]
    assert accountant.get_epsilon(1e-5) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("stop", [3, 6, 8])
@pytest.mark.parametrize(
    "act",
    [
        lambda *given, **how: frontier(*given, [0.1], **how),
        lambda *given, **how: tune(*given, {"strategy.optimizer": ["sgd", "adam"]}, **how),
    ],
)
@pytest.mark.integration
def test_a_stopped_series_resumes_to_the_same_result(act, stop, tmp_path, monkeypatch):
    monkeypatch.setattr(Plot, "image", lambda *_: b"")  # Drawing takes longer than training.

    def interrupt(done, rounds):
        if done == stop:
            raise KeyboardInterrupt

    given = quick_job(), table()
    with pytest.raises(KeyboardInterrupt):
        act(*given, seed=1, out=tmp_path, progress=interrupt)
    with pytest.raises(UserError, match="another job"):
        frontier(*given, [0.2], seed=1, out=tmp_path, resume=True)
    resumed, whole = act(*given, seed=1, out=tmp_path, resume=True), act(*given, seed=1)
    np.testing.assert_array_equal(resumed.parameters, whole.parameters)
    pd.testing.assert_frame_equal(resumed.history, whole.history)


def test_the_allowance_for_overfitting_does_not_depend_on_the_order_of_a_searchs_variants():
    recall = {"kind": "recall", "bound": 0.5}
    asked = job(recall, strategy={"steps": 4, "sample_rate": 1.0}, epsilon=float("inf"))
    first, second = (
        tune(asked, table(500), {"strategy.variant": variants}).report["constraints"][0]["interval"]
        for variants in (["default", "published"], ["published", "default"])
    )
    assert first == pytest.approx(second)


def test_variants_and_floors_work_too():
    rows, recall = table(), {"kind": "recall", "bound": 0.8}
    found = tune(
        job(PARITY, strategy={"steps": 2, "sample_rate": 1.0}),
        rows,
        {"strategy.variant": ["default", "published"]},
    )
    assert len(found.report["search"]["trials"]) == 2
    assert list(frontier(quick_job(recall), rows).points) == ["none", "0.4", "0.6", "0.8", "0.9"]


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda rows: frontier(job(), rows), "a constraint number 1"),
        (lambda rows: frontier(job(PARITY), rows, [1.5]), "bound"),
        (lambda rows: tune(job(), rows, {"privacy.epsilon": [1, 2]}), r"only keys of \[strategy\]"),
        (lambda rows: tune(job(), rows, {"strategy.lerning_rate": [1, 2]}), "did you mean"),
        (lambda rows: tune(job(), rows, {"strategy.steps": range(1, 10**9)}), "the limit is 24"),
        (
            lambda rows: tune(job(), rows, {"strategy.name": ["raco", "qop"]}),
            "qop cannot be a trial",
        ),
    ],
)
def test_a_series_that_cannot_run_is_refused(act, words):
    with pytest.raises(UserError, match=words):
        act(table(10))
