"""An operator's approvals: the commands, and what a serving site does with and without one."""

import encodings
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from flower_raco import RaCO, UserError
from flower_raco.analyses import trials as series
from flower_raco.analyses.series import SeriesStrategy
from flower_raco.coordinator import sites as server_sites
from flower_raco.core.privacy.refusal import Code
from flower_raco.core.site.approvals import Approvals
from flower_raco.core.site.protocol import ENROL, Envelope, Invitation
from flower_raco.tools import site_review

from by_hand import NAMES, Coordinator
from helpers import (
    PARITY,
    DeployedGrid,
    Serving,
    approve,
    edit,
    job,
    make_sites,
    quick_job,
    statement,
    stop_after,
    table,
)

CLIENTS = Path(__file__).parents[2] / "clients"
JOB = quick_job(federation={"sites": NAMES})


def start(paths, trained=JOB, **options):
    return RaCO.from_job(trained).start(DeployedGrid(paths, app=Serving()), **options)


def approvals_of(path):
    return Approvals(path.with_name("approvals"))


@pytest.fixture
def site(cli):
    """A lone site in the working directory, with a job beside it."""
    table(1500).to_csv("data.csv", index=False)
    Path("job.toml").write_text(quick_job(federation={"sites": ["a"]}).to_toml())
    options = "--name", "a", "--data", "data.csv", "--epsilon", 3, "--max-rows", 2000
    assert cli("site", "init", *options).status == 0
    return {"a": Path("site.toml").absolute()}


def test_approving_prepares_the_model_once_and_so_warns_of_a_slow_one_once(cli, site):
    with patch.object(site_review, "matching_model", wraps=site_review.matching_model) as prepared:
        assert cli("site", "approve", "job.toml").status == 0
    assert prepared.call_count == 1


def test_approving_shows_what_is_asked_and_can_be_withdrawn(cli, site):
    shown = cli("site", "approve", "job.toml")
    for words in ("'no', 'yes'", "region", "linear", "Peers", "epsilon 1", "1,500 usable rows"):
        assert words in shown.out
    (listed,) = json.loads(cli("site", "approvals", "--json").out)
    assert (listed["job"], listed["runs_left"]) == ("job.toml", 1)
    assert listed["plan"] in shown.out
    assert listed["name"] in cli("site", "approvals").out
    assert not statement(site["a"]).charges

    assert "did you mean" in cli("site", "approvals", "--withdraw", listed["name"][1:]).err
    assert cli("site", "approvals", "--withdraw", "..").status == 2
    assert cli("site", "approvals", "--withdraw", listed["name"]).status == 0
    assert not list(Path("approvals").iterdir())


def test_at_a_terminal_the_operator_can_say_no(cli, site, monkeypatch):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    assert cli("site", "approve", "job.toml").status == 2
    assert not approvals_of(site["a"]).all()
    assert cli("site", "approve", "job.toml", "--yes").status == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "privacy.epsilon=5"], "has epsilon 3"),
        (["--set", "privacy.trust=trusted"], "`trust`"),
        (["--set", "data.label=outcome"], "outcome"),
        (["--set", 'model={factory="os:abort"}'], "[model]"),
        (["--bounds", "0.1"], "frontier"),
        (["tune"], "--try"),
    ],
)
def test_a_job_that_does_not_fit_is_not_approved(cli, site, options, cause):
    shown = cli("site", "approve", "job.toml", *options)
    assert (shown.status, cause in shown.out + shown.err) == (2, True)
    assert not approvals_of(site["a"]).all()


def test_a_table_above_max_rows_is_not_approved_whichever_rows_the_job_uses(cli, site):
    edit(site["a"], "max_rows = 2000", "max_rows = 1499")
    options = "--set", 'data.classes=["good", "bad"]'
    shown = cli("site", "approve", "job.toml", *options)
    assert (shown.status, "max_rows" in shown.out) == (2, True)
    edit(site["a"], "max_rows = 1499", "max_rows = 1500")
    assert cli("site", "approve", "job.toml", *options).status == 0


@pytest.mark.parametrize(
    "her", [b"", b"0,30,west,F,Alice\n", b'0,"30\n",west,F,Alice\n', b"0,\0,,,\n"]
)
def test_no_row_decides_an_approval(cli, site, her):
    header, rows = Path("data.csv").read_bytes().split(b"\n", 1)
    Path("data.csv").write_bytes(header + b"\n" + her + rows)
    shown = cli("site", "approve", "job.toml", "--set", 'data.classes=["Alice", "none"]')
    assert (shown.status, "problem: " in shown.out, "worthless" in shown.err) == (0, True, True)
    assert len(approvals_of(site["a"]).all()) == 1


@pytest.mark.integration
def test_a_frontier_and_a_search_each_need_their_own_approval(cli, site):
    alone = quick_job(federation={"sites": ["a"]})
    frontier = series.frontier_trials(alone, [0.1], 1)
    search = series.search_trials(alone, {"strategy.steps": [1, 2]}, "accuracy")

    def run(trials):
        return SeriesStrategy(trials).start(DeployedGrid(site, app=Serving()), timeout=0)

    cli("site", "approve", "job.toml")
    cli("site", "approve", "job.toml", "frontier", "--bounds", "0.2")
    with pytest.raises(UserError, match="not approved"):
        run(search)
    assert list(run(frontier).points) == ["none", "0.1"]  # No site is told a bound.
    cli("site", "approve", "job.toml", "tune", "--try", "strategy.steps=1,2")
    assert len(run(search).report["search"]["trials"]) == 2


def test_the_coordinator_is_told_who_waits_for_what_and_goes_on_once_it_is_approved(
    paths, caplog, monkeypatch
):
    monkeypatch.setattr(server_sites, "REINVITE_SECONDS", 0)
    approve(paths, JOB)
    (withheld,) = approvals_of(paths["b"]).all()
    shutil.move(withheld.folder, aside := paths["b"].with_name("aside"))
    told = []

    def on_wait(whom):
        told.append(whom)
        if len(told) == 3:
            assert not any(statement(path).charges for path in paths.values())
            shutil.move(aside, withheld.folder)

    assert start(paths, on_wait=on_wait).report["exchanges"] == 7
    label = withheld.grant.plan.short_id
    assert told[0] == f"site 'b' (plan {label} is not approved)"
    assert caplog.text.count(f"site 'b' is waiting for its operator to approve plan {label}") == 1


@pytest.mark.parametrize(
    "other",
    [
        quick_job(epsilon=1.2),
        quick_job(trust="local"),
        quick_job(data={"classes": ["yes", "no"]}),
        quick_job(PARITY | {"by": "region"}),
        job(PARITY, strategy={"steps": 5}),
        quick_job().replace(model={"kind": "mlp"}),
    ],
)
def test_no_other_plan_enrols(paths, other):
    approve(paths, quick_job())
    assert Coordinator(paths, other, app=Serving()).invite() == Code.NOT_APPROVED.name


def test_an_approval_is_for_its_runs_and_then_its_snapshot_goes(tmp_path):
    paths = make_sites(tmp_path, {name: table(200) for name in NAMES})
    approve(paths, JOB, runs=2)
    (approval,) = approvals_of(paths["a"]).all()
    for is_kept in (True, False):
        start(paths)
        assert approval.snapshot("training").exists() == is_kept
    with pytest.raises(UserError, match="not approved"):
        start(paths, timeout=0)
    assert len(statement(paths["a"]).charges) == 2


def test_two_enrolments_cannot_share_one_run(tmp_path):
    paths = make_sites(tmp_path, {"a": table(200)})
    approve(paths, quick_job())
    first, second = (Coordinator(paths, training=c * 32, app=Serving()).enrol() for c in "01")
    assert second.ask().body
    assert first.ask() == Code.NOT_APPROVED.name
    assert len(statement(paths["a"]).charges) == 1


def test_a_run_that_the_budget_refuses_is_not_counted(tmp_path):
    paths = make_sites(tmp_path, {"a": table(200)}, epsilon=1.5)
    approve(paths, quick_job(), runs=2)
    first, second = (Coordinator(paths, training=c * 32, app=Serving()).enrol() for c in "01")
    assert (bool(first.ask().body), second.ask()) == (True, Code.BUDGET.name)
    assert approvals_of(paths["a"]).all()[0].runs_left == 1


def test_withdrawn_records_do_not_stay_in_memory(tmp_path):
    paths = make_sites(tmp_path, {"a": table(200)})
    approve(paths, quick_job())
    server, kept = Coordinator(paths, app=Serving()).enrol(), approvals_of(paths["a"])
    server.ask()
    kept.withdraw(kept.all()[0].name)
    assert server.ask(number=2) == Code.NOT_APPROVED.name
    assert not server.grid.app.services[paths["a"]].worker


@pytest.mark.parametrize("app", [None, Serving()], ids=["supernode", "serve"])
def test_a_renamed_site_does_not_answer_a_paid_plan_again(tmp_path, app):
    paths = make_sites(tmp_path, {"a": table(200)})
    approve(paths, quick_job())
    server = Coordinator(paths, app=app).enrol()
    server.ask()
    edit(paths["a"], 'name = "a"', 'name = "b"')
    assert server.invite() == Code.CHANGED.name


@pytest.mark.parametrize("name", ["bz2", "no such codec"])
def test_an_invitation_makes_a_site_look_up_no_codec(paths, name):
    server = Coordinator(paths, app=Serving())
    header = Invitation(training="0" * 32, plan=server.plan).to_bytes()
    cached = set(encodings._cache)
    assert server.send(0, ENROL, Envelope(header.replace(b"utf-8", name.encode()))) == "MALFORMED"
    assert not {key for key in set(encodings._cache) - cached if "utf" not in key}


def test_serving_opens_no_data_file_and_reads_the_snapshot_once(paths):
    approve(paths, JOB)
    for path in paths.values():
        path.with_name("data.csv").unlink()

    def spoil_the_snapshots(done, _):
        for path in paths.values() if done == 1 else ():
            approvals_of(path).all()[0].snapshot("training").write_bytes(b"")

    records = start(paths, progress=spoil_the_snapshots).report["records"]
    assert records == pytest.approx(600, abs=400)  # The unseeded noise has a scale near 80.


def test_a_training_does_not_go_on_under_a_later_approval(paths, tmp_path):
    approve(paths, JOB)
    with pytest.raises(KeyboardInterrupt):
        start(paths, out=tmp_path / "run", progress=stop_after(2))
    kept = approvals_of(paths["a"])
    kept.withdraw(kept.all()[0].name)
    with pytest.raises(UserError, match="'a' declined: its operator has not approved"):
        start(paths, out=tmp_path / "run", resume=True)
    approve(paths, JOB)
    with pytest.raises(UserError, match="'a' declined: it no longer has the records"):
        start(paths, out=tmp_path / "run", resume=True)


def test_a_restarted_site_finishes_with_one_charge(paths, tmp_path):
    approve(paths, JOB)
    with pytest.raises(KeyboardInterrupt):
        start(paths, out=tmp_path / "run", progress=stop_after(3))
    approve(paths, JOB)
    start(paths, out=tmp_path / "run", resume=True)
    assert [len(statement(path).charges) for path in paths.values()] == [1, 1, 1]
    assert [each.runs_left for each in approvals_of(paths["a"]).all()] == [0, 1]


@pytest.mark.parametrize("app", [None, Serving()], ids=["supernode", "serve"])
def test_one_wrong_pin_costs_nobody_a_budget(paths, app):
    approve(paths, JOB)
    for key in paths["c"].read_text().splitlines()[-1].split('"')[3::2]:
        edit(paths["c"], key, key[::-1])
    grid = DeployedGrid(paths, app=app)
    with pytest.raises(UserError, match="site 'c' has another key for 'b'"):
        RaCO.from_job(JOB).start(grid)
    assert len(grid.traffic) == 3
    assert not any(statement(path).charges for path in paths.values())


@pytest.mark.integration
def test_the_image_site_trains_its_own_model_from_its_own_loader(cli):
    from PIL import Image

    shutil.copytree(CLIENTS / "images", ".", dirs_exist_ok=True)
    lines = ["file,finding,sex"]
    for at in range(40):
        Image.fromarray(np.full((8, 8), 5 * at, np.uint8)).save(f"{at}.png")
        lines.append(f"{at}.png,{['clear', 'lesion'][at % 2]},{'FM'[at % 3 == 0]}")
    Path("scans.csv").write_text("\n".join(lines))
    own = "--loader", "scan_loader:Scans", "--max-rows", 50
    cli("site", "init", "--name", "a", "--data", "scans.csv", "--epsilon", 9, *own)
    with Path("site.toml").open("a") as file:
        file.write('\n[model]\nfactory = "scan_model:make"\n')
    changes = 'federation.sites=["a"]', "strategy.steps=1"
    shown = cli("site", "approve", "job.toml", *(w for c in changes for w in ("--set", c)))
    assert "40 usable rows" in shown.out, shown
    run = start({"a": Path("site.toml").absolute()}, JOB.load("job.toml", changes))
    assert run.report["model"] == "custom"
