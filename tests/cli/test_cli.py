"""The commands, run as a user would run them."""

import io
import json
import logging
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from pydantic import BaseModel, Field

import flower_raco
from flower_raco import Job, Run, fit
from flower_raco.cli.console import advising_to_resume, progress_bar
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.site.site import Site
from flower_raco.run.folder import FILES, RunFolder

from helpers import DeployedGrid, edit, make_sites, table

JOB = """\
[data]
label = "y"
classes = ["no", "yes"]

[data.columns]
score = { min = -4, max = 4 }
region = { categories = ["north", "south", "west"] }
sex = { categories = ["F", "M"], feature = false }

[privacy]
epsilon = 1.0
delta = 1e-5

[[constraints]]
kind = "demographic_parity"
by = "sex"
bound = 0.1

[strategy]
steps = 6
"""
TRAIN = ("train", "job.toml", "rows.csv", "--out", "run")


@pytest.fixture(autouse=True)
def files(cli):
    Path("job.toml").write_text(JOB)
    table(3000).to_csv("rows.csv", index=False)
    table(500, 1).to_csv("more.csv", index=False)


@pytest.fixture
def nothing_spent(monkeypatch):
    released = []
    monkeypatch.setattr(Site, "release", lambda *given: released.append(given))
    yield
    assert released == []


def assert_refused(outcome, words):
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err
    assert len(outcome.err.splitlines()) == 1


def test_train_predict_and_evaluate(cli):
    trained = cli(*TRAIN, "--seed", 0, "--test", "more.csv")
    assert trained.status == 0
    assert "NOT PRIVATE" in trained.out
    assert "outside the privacy guarantee" in trained.out
    assert {path.name for path in Path("run").iterdir()} == set(FILES)
    assert Job.load("run/job.toml").constraints == Job.load("job.toml").constraints
    np.testing.assert_array_equal(
        Run.load("run").parameters, fit("job.toml", "rows.csv", seed=0).parameters
    )

    rows = table(500, 1)
    rows[["region", "score"]].to_csv("unlabelled.csv", index=False)
    predicted = pd.read_csv(io.StringIO(cli("predict", "run", "unlabelled.csv").out))
    assert list(predicted) == ["prediction", "probability_no", "probability_yes"]
    found = json.loads(cli("evaluate", "run", "more.csv", "--json").out)
    assert found["accuracy"]["estimate"] == (predicted["prediction"] == rows["y"]).mean()
    assert found["private"] is False

    layer = torch.nn.Linear(6, 1).double()
    layer.load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    inputs = torch.tensor(ParsedTable(rows, Job.load("job.toml").data).inputs().dense()[:, :-1])
    raw = pd.read_csv(io.StringIO(cli("predict", "run", "unlabelled.csv", "--scores").out))
    np.testing.assert_allclose(layer(inputs).sigmoid().detach()[:, 0], raw["score_yes"], atol=1e-5)


def test_the_report_keeps_its_contract_and_holds_no_test_metrics(cli):
    cli(
        "train",
        "job.toml",
        "rows.csv",
        "more.csv",
        "--out",
        "run",
        "--set",
        "constraints.1.bound=0.2",
    )
    report = json.loads(Path("run/report.json").read_text())
    expected = {
        "format_version": 1,
        "private": True,
        "epsilon": 1.0,
        "delta": 1e-5,
        "trust": "secure",
    }
    expected |= {"sites": 2, "site_names": ["rows", "more"], "exchanges": 9}
    assert {key: report[key] for key in expected} == expected
    assert [(r["name"], r["count"]) for r in report["releases"]] == [
        ("survey", 1),
        ("step", 6),
        ("check", 1),
    ]
    mu_squared = sum(r["count"] / r["noise_multiplier"] ** 2 for r in report["releases"])
    assert mu_squared**-0.5 == pytest.approx(3.7306316)
    (entry,) = report["constraints"]
    assert entry["bound"] == 0.2
    assert entry["interval"][0] <= entry["estimate"] <= entry["interval"][1]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("epsilon", "epsilom", "privacy: unknown key 'epsilom'; did you mean 'epsilon'?"),
        ("[privacy]", "[privcy]", "did you mean 'privacy'?"),
        ("epsilon = 1.0", "epsilon = 0", "privacy.epsilon"),
        ("epsilon = 1.0", "epsilon = nan", "privacy.epsilon"),
        ("epsilon = 1.0", 'epsilon = "1"', "privacy.epsilon"),
        ("delta = 1e-5", "", "privacy.delta: is missing"),
        ("delta = 1e-5", "delta = 1", "privacy.delta"),
        ("delta = 1e-5", 'delta = 1e-5\ntrust = "all"', "privacy.trust"),
        ("demographic_parity", "demografic_parity", "did you mean 'demographic_parity'?"),
        ('by = "sex"', 'by = "Sex"', "constraints[1] (demographic_parity): 'Sex' is not in"),
        ('by = "sex"', 'by = "score"', "'score' is a number"),
        ('by = "sex"', 'by = "y"', "cannot be the label"),
        ('by = "sex"', 'by = "@site"', "at least two groups"),
        ('by = "sex"', "", "constraints[1].by: is missing"),
        ("bound = 0.1", "bound = 10", "constraints[1].bound"),
        ("[[constraints]]", "[constraints]", "constraints: must be a list"),
        ("min = -4", "min = 4", "data.columns.score: min must be below max"),
        ('"no", "yes"', '"no", "no"', "'no' is listed twice"),
        ('"no", "yes"', '"Nein", "Ja"', "none of the classes"),
        ("score =", "scores =", "rows.csv: there is no column 'scores'"),
        ("score =", "y =", "'y' is the label"),
        ("steps = 6", "steps = 0", "strategy.steps"),
        ("steps = 6", "dual_rate = 1", "unknown key 'dual_rate'"),
        ("steps = 6", 'name = "fedavg"', "unknown name 'fedavg'"),
        ("[strategy]", "[federation]\nsites = 0\n[strategy]", "federation.sites"),
        ("[strategy]", "[federation]\nheld_out = true\n[strategy]", "--held-out"),
        ("[data]", "format_version = 2\n[data]", "upgrade"),
        ("[data]", "[data", "job.toml is not valid TOML"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_in_the_job_gives_one_message(cli, nothing_spent, old, new, words):
    edit(Path("job.toml"), old, new)
    assert_refused(cli(*TRAIN), words)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("train", "none.toml", "rows.csv", "--out", "run"), "none.toml"),
        (("train", "job.toml", "none.csv", "--out", "run"), "none.csv"),
        (("train", "job.toml", ".", "--out", "run"), ". is a folder"),
        (("train", "job.toml", "rows.csv", "--out", "rows.csv/run"), "cannot write"),
        (("train", "job.toml", "rows.csv", "--out", "."), "would replace job.toml"),
        ((*TRAIN, "./rows.csv"), "given twice"),
        ((*TRAIN, "more.csv", "--split", 2), "--split"),
        ((*TRAIN, "--split", 0), "between 1 and"),
        ((*TRAIN, "--test", "none.csv"), "none.csv"),
        ((*TRAIN, "--resume"), "no stopped run"),
        ((*TRAIN, "--ledger", "none.sqlite"), "site ledger"),
        ((*TRAIN, "--ledger", "rows.csv"), "rows.csv"),
        ((*TRAIN, "--set", "epsilon"), "KEY=VALUE"),
        ((*TRAIN, "--set", "constraints.0.bound=1"), "count from 1"),
        (("predict", ".", "rows.csv"), "no finished run"),
        (("app", "job.toml", "--out", "app"), "[federation]"),
        (("app", "job.toml", "--out", ".", "--simulation"), "not empty"),
        (("site", "key"), "site.toml"),
        (("tune", *TRAIN[1:]), "tune needs --try"),
        (("frontier", *TRAIN[1:], "--bounds", "a"), "write numbers"),
        (("audit", "job.toml", "descibe"), "did you mean 'describe'?"),
    ],
)
def test_a_mistake_in_a_command_gives_one_message(cli, nothing_spent, arguments, words):
    assert_refused(cli(*arguments), words)
    assert Path("job.toml").read_text() == JOB


@pytest.mark.parametrize(
    ("tables", "names"),
    [
        (["rows.csv"], ["rows"]),
        (["rows.csv", "more.csv"], ["rows", "more"]),
        ([table(9), table(9, 1)], ["more", "rows"]),
    ],
)
def test_a_job_for_real_sites_runs_in_one_process_too(tables, names):
    job = Job.load("job.toml", ['federation.sites=["more", "rows"]'])
    run = fit(job, tables)
    assert (run.report["site_names"], run.job) == (names, job)


def test_a_finished_or_running_run_is_not_overwritten(cli):
    with RunFolder.claimed("run"):
        assert_refused(cli(*TRAIN), "another training is running")
    cli(*TRAIN)
    before = Path("run/model.safetensors").read_bytes()
    assert_refused(cli(*TRAIN), "budget is spent")
    assert_refused(cli(*TRAIN, "--resume"), "budget is spent")
    assert Path("run/model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", [name for name in FILES if name != "report.html"])
@pytest.mark.integration
def test_a_damaged_run_is_named(cli, name):
    cli(*TRAIN)
    Path("run", name).write_bytes(b"\xff{")
    assert_refused(cli("predict", "run", "rows.csv"), name)


def test_a_ledger_keeps_one_data_owners_lifetime_budget_through_a_stop(cli, monkeypatch):
    assert cli("site", "ledger", "budget.sqlite", "--new", "--epsilon", 1.5).status == 0
    assert_refused(cli("site", "ledger", "budget.sqlite", "--new", "--epsilon", 9), "budget.sqlite")
    charged = (*TRAIN, "--ledger", "budget.sqlite", "--split", 3)
    assert_refused(cli(*charged, "--seed", 1), "not private")
    with monkeypatch.context() as patch:
        patch.setattr("flower_raco.analyses.strategy.build_report", lambda *_, **__: sys.exit(9))
        assert cli(*charged).status == 9
    assert_refused(cli(*charged), "holds a stopped run")
    assert cli(*charged, "--resume").status == 0
    assert_refused(cli(*charged, "--out", "second"), "has epsilon 0.5 and")
    account = json.loads(cli("site", "ledger", "budget.sqlite", "--json").out)
    assert account["spent"]["epsilon"] == pytest.approx(1)
    assert [plan["rounds_released"] for plan in account["plans"]] == [8]


def test_plan_shows_what_training_then_releases(cli):
    shown = cli("plan", "job.toml", "--sites", 5, "--rows", 30000)
    assert "9 exchanges" in shown.out
    assert "of 30,000 rows" in shown.out
    plan = "plan", "job.toml", "--sites", 5, "--json", "--set", "constraints.1.on=records"
    planned = json.loads(cli(*plan).out)
    assert planned["releases"] == fit("job.toml", "rows.csv", split=5).report["releases"]
    richer = json.loads(cli(*plan, "--set", "privacy.epsilon=3").out)
    assert (
        richer["constraints"][0]["smallest_group"] < planned["constraints"][0]["smallest_group"] / 2
    )


def test_an_operator_sets_up_and_checks_a_site(cli):
    init = ("site", "init", "--name", 'St "Mary"', "--data", "rows.csv", "--epsilon", 2)
    line = cli(*init).out
    assert line == cli("site", "key").out
    assert_refused(cli(*init), "exists")
    assert "Nothing is spent" in cli("site", "ledger").out
    fits = cli("site", "check", "job.toml")
    assert fits.status == 0
    assert "3,000 usable rows" in fits.out
    assert "One run would take 50.0%" in fits.out

    edit(Path("job.toml"), "epsilon = 1.0", "epsilon = 3.0")
    table(50).to_csv("rows.csv", sep=";", decimal=",")
    unfit = cli("site", "check", "job.toml", "--sites", 3)
    assert unfit.status == 2
    assert all(words in unfit.out for words in ("[peers]", "has epsilon 2", 'separator = ";"'))
    edit(Path("site.toml"), 'separator = ","', 'separator = ";"')
    assert 'decimal = ","' in cli("site", "check", "job.toml").out
    edit(Path("site.toml"), 'decimal = "."', 'decimal = ","')
    assert "decimal" not in cli("site", "check", "job.toml").out


def test_coordinate_runs_its_task_on_the_sites_and_prints_their_warnings(cli, monkeypatch):
    paths = make_sites(Path("sites").absolute(), {"a": table(300)})

    def coordinate(coordinator, address, certificate, folder, waiting, progress):
        assert (address, waiting.timeout, waiting.patience) == ("localhost:1", 7, 5)
        logging.getLogger("flower_raco").warning("a site is late")
        waiting.on_wait("site 'a'")
        return coordinator.run(DeployedGrid(paths), waiting, folder, progress=progress)

    monkeypatch.setattr("flower_raco.apps.coordinate.coordinate", coordinate)
    monkeypatch.setattr("signal.signal", Mock())
    words = "job.toml tune --try strategy.steps=2,3 --set federation.sites=1 --out run"
    link = "--superlink localhost:1 --timeout 7 --patience 5"
    shown = cli("coordinate", *words.split(), *link.split())
    assert (shown.status, shown.err.count("a site is late")) == (0, 1)
    assert len(Run.load("run").report["search"]["trials"]) == 2


def test_the_demo_shows_both_runs(cli):
    shown = cli("demo", "--out", "run")
    free, fair = (line.split()[-6:-4] for line in shown.out.splitlines() if "epsilon 1," in line)
    assert float(free[1]) > 0.12 > 0.07 > float(fair[1])
    assert float(fair[0]) > 0.82
    assert "two runs on public data" in shown.out
    assert "19/19" in shown.err
    assert Run.load("run").report["private"]


def test_importing_the_package_or_its_command_is_light():
    code = "import sys, flower_raco, flower_raco.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"flwr", "torch", "pandas", "numpy"}


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(flower_raco, name).__doc__ for name in flower_raco.__all__)


def test_the_public_names_are_those_of_the_first_release_and_ten_more():
    first = """QOP AccuracyParity AdaptiveClipping Churn Coverage DataWarning DemographicParity
    EqualOpportunity EqualizedOdds FalseNegativeRate FalsePositiveRate Job ParityRatio PositiveRate
    Precision Privacy PrivacyWarning RaCO RaCOClassifier Recall Run UserError client_app fit
    frontier load_adult rate server_app simulation_apps tune"""
    later = (
        "Clusters Costs RunResult adapt cluster describe dp_events export_onnx synthesize validate"
    )
    assert set(flower_raco.__all__) == {*first.split(), *later.split()}


def test_ctrl_c_while_pydantic_writes_json_stays_an_interrupt(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    class Header(BaseModel):
        left: int = Field(0, exclude_if=interrupt)

    with pytest.raises(KeyboardInterrupt), advising_to_resume(tmp_path, KeyboardInterrupt):
        Header().model_dump_json()


def test_ctrl_c_while_the_bar_starts_stays_an_interrupt(monkeypatch):
    monkeypatch.setattr(
        "rich.console.Console.push_render_hook", Mock(side_effect=KeyboardInterrupt)
    )
    with pytest.raises(KeyboardInterrupt), progress_bar("Training") as bar:
        bar(0, 5)
