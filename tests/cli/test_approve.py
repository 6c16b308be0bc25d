"""What `site approve` and `site check` show an operator."""

import re
from pathlib import Path

import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian

from flower_raco import UserError, fit
from flower_raco.cli.task import Task
from flower_raco.core.site.approvals import Approvals
from flower_raco.job.planning import make_plan

from helpers import edit, quick_job, statement, table

ROWS = table(100)


def set_up(cli, asked, *options):
    ROWS.to_csv("data.csv", index=False)
    Path("job.toml").write_text(asked.to_toml())
    site = "--name", "a", "--data", "data.csv", "--max-rows", 200
    assert cli("site", "init", *site, *options).status == 0


def shown_before_asking(cli, monkeypatch, *options):
    """The text of an approval that its operator turns down."""
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    shown = cli("site", "approve", "job.toml", *options)
    assert "is not approved" in shown.err
    return " ".join(shown.out.split())


def test_the_releases_and_the_held_out_table_are_shown_and_no_bound(cli, monkeypatch):
    set_up(cli, quick_job(), "--epsilon", 3)
    plain = shown_before_asking(cli, monkeypatch)
    assert re.search(r"survey 1 training .* step 4 training 100% clipped gradient", plain)
    assert "does not read the held-out table" in plain
    assert "0.05" not in plain
    assert "it can use any strategy, parameters, constraints or bounds" in plain
    held_out = shown_before_asking(cli, monkeypatch, "--set", "federation.held_out=true")
    assert "held_out 1 HELD-OUT" in held_out
    assert "reads any held-out table" in held_out


def test_the_most_interactions_and_the_costs_are_shown(cli, monkeypatch):
    tables = {"model": {"kind": "pairs", "interactions": 7}, "costs": {"false_negative": 5}}
    set_up(cli, quick_job().replace(strategy={"steps": 5}, **tables), "--epsilon", 3)
    shown = shown_before_asking(cli, monkeypatch)
    assert "Interactions at most 7, among any 4 of the columns" in shown
    assert "of each prediction: [0, 1], [5, 0]" in shown


def test_a_small_epsilon_at_a_large_delta_shows_its_real_share(cli, monkeypatch):
    options = "--epsilon", 0.05, "--delta", 1e-6, "--rule", "gaussian"
    set_up(cli, quick_job(epsilon=0.01, delta=1e-3), *options)
    sigma = get_sigma_gaussian(0.01, 1e-3)
    share = (get_sigma_gaussian(0.05, 1e-6) / sigma) ** 2
    assert share > 0.5
    checked = " ".join(cli("site", "check", "job.toml").out.split())
    for shown in (shown_before_asking(cli, monkeypatch), checked):
        assert f"One run would take {share:.1%} of this site's lifetime budget" in shown
        assert f"1e-06, one run costs epsilon {get_epsilon_gaussian(sigma, 1e-6):.3g}." in shown


def test_under_the_sum_rule_delta_can_take_the_larger_share(cli, monkeypatch):
    asked = quick_job(epsilon=0.1, delta=2e-5)
    set_up(cli, asked, "--epsilon", 2)
    fit(asked, ROWS, ledger="ledger.sqlite")
    shown = shown_before_asking(cli, monkeypatch, "--runs", 3)
    assert "Spent so far 0.1 (5.0%) 2e-05 (20.0%) 3 runs 0.3 (15.0%) 6e-05 (60.0%)" in shown
    assert "Left afterwards 1.6 (80.0%) 2e-05 (20.0%)" in shown
    assert "3 runs would take 60.0% of this site's lifetime budget, counted in delta" in shown
    assert "room for only" not in shown


@pytest.mark.parametrize("rule", ["sum", "gaussian"])
def test_the_ledger_takes_as_many_runs_as_were_said_to_fit(cli, monkeypatch, rule):
    asked = quick_job()
    set_up(cli, asked, "--epsilon", 2, "--rule", rule)
    fit(asked, ROWS, ledger="ledger.sqlite")
    shown = shown_before_asking(cli, monkeypatch, "--runs", 9)
    fitting = int(re.search(r"room for only (\d+) of them", shown)[1])
    for _ in range(fitting):
        fit(asked, ROWS, ledger="ledger.sqlite")
    with pytest.raises(UserError, match="left"):
        fit(asked, ROWS, ledger="ledger.sqlite")
    assert len(statement(Path("site.toml")).charges) == 1 + fitting


def test_a_sites_own_large_delta_does_not_make_the_cost_look_small(cli, monkeypatch):
    set_up(cli, quick_job(), "--epsilon", 0.05, "--delta", 0.3, "--rule", "gaussian")
    assert "at delta 1e-05, one run costs epsilon 1." in shown_before_asking(cli, monkeypatch)


def test_earlier_rows_that_stay_in_use_are_named(cli, monkeypatch):
    set_up(cli, quick_job(federation={"sites": 1}), "--epsilon", 9)
    assert cli("site", "approve", "job.toml", "--runs", 2).status == 0
    (approval,) = Approvals(Path("approvals")).all()
    withdrawal = f"site approvals --withdraw {approval.name}"
    shown = shown_before_asking(cli, monkeypatch)
    assert (f"replaces approval {approval.name}" in shown, withdrawal in shown) == (True, False)
    edit(Path("job.toml"), "epsilon = 1.0", "epsilon = 0.5")
    assert withdrawal in shown_before_asking(cli, monkeypatch)
    edit(Path("job.toml"), "epsilon = 0.5", "epsilon = 1.0")
    approval.begin("0" * 32)
    assert "in use, for an unfinished training run" in shown_before_asking(cli, monkeypatch)


@pytest.mark.parametrize(
    "words",
    [
        {"command": "train"},
        {"command": "frontier", "bounds": "0.1,0.05"},
        {"command": "tune", "tries": ["strategy.steps=2,3"]},
        {"command": "describe"},
        {"command": "synthesize", "rows": 10},
    ],
    ids=lambda words: words["command"],
)
def test_a_site_approves_the_plan_that_the_coordinator_makes(words):
    task = Task(Path("job.toml"), None, **words)
    job, stages = task.plan_inputs(quick_job())
    coordinator = task.coordinator(quick_job())
    expected = make_plan(coordinator.job, 2, None, coordinator.stages)
    assert (job, make_plan(job, 2, None, stages)) == (coordinator.job, expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["descibe"], "did you mean 'describe'?"),
        (["--bounds", "0.1"], "--bounds needs the word frontier"),
        (["frontier", "--score", "mean-class"], "--score needs the word tune"),
        (["describe", "--rows", 5], "needs the word synthesize"),
    ],
)
def test_an_unknown_task_or_a_flag_of_another_task_is_refused(cli, words, message):
    set_up(cli, quick_job(), "--epsilon", 3)
    refused = cli("site", "approve", "job.toml", *words)
    assert (refused.status, message in refused.err) == (2, True)
