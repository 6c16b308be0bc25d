"""Serving sites and `flower-raco coordinate`, as real processes on a stock SuperLink."""

import json
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from flower_raco import Run
from flower_raco.apps.template import app_files, write_app
from flower_raco.coordinator.checkpoint import read_checkpoint
from simulations.flower_processes import Flower, wait_until

from helpers import PARITY, approve, blocks, edit, job, make_sites, statement, table, write_loans

pytestmark = pytest.mark.integration

NAMES = ["north", "south"]

# Its ServerApp is flower-raco's own, so the site is sent messages that it answers.
_MARKING = """
from pathlib import Path
import flower_raco

server = flower_raco.server_app(Path(__file__).with_name("job.toml"))
"""
_MARKER = """
from pathlib import Path
import flower_raco

Path({marker!r}).touch()
client = flower_raco.client_app()
"""


def set_up(flower, names, trained, seconds=None):
    tables = {name: table(3000, seed) for seed, name in enumerate(names)}
    sites = make_sites(flower.folder, tables)
    (flower.folder / "job.toml").write_text(trained.to_toml())
    approve(sites, trained, seconds=seconds)
    for path in sites.values():
        link = f'superlink = "{flower.address}"\ncertificate = "../ca.crt"\nmax_rows'
        edit(path, "max_rows", link)
        flower.register(path)
    return sites


def test_a_serving_site_never_runs_the_app_that_a_supernode_does(tmp_path):
    trained, marker = job(strategy={"name": "qop"}, federation={"sites": 1}), tmp_path / "marker"
    files = app_files("app", trained.to_toml(), simulation=False)
    files["pyproject.toml"] = files["pyproject.toml"].replace("app:client", "marker:client")
    files |= {"app.py": _MARKING, "marker.py": _MARKER.format(marker=str(marker))}
    write_app(tmp_path / "app", files)
    with Flower(tmp_path) as flower:
        (site,) = set_up(flower, ["north"], trained).values()
        flower.serve("north", site)
        log = flower.flwr("run", "app", "--stream", "--run-config", f"out='{tmp_path / 'run'}'")
        assert (tmp_path / "run" / "report.json").exists(), log
        assert not marker.exists()

        flower.processes["north"].send_signal(signal.SIGTERM)
        assert flower.processes["north"].wait(60) == 0
        events = [line.split()[2] for line in flower.log("north").splitlines()]
        events = [event for event in events if event != "overran"]
        rounds = ["answered", "finished", "answered"]
        assert events == ["serving", "joined", "enrolled", *rounds, "stopped"]

        flower.start_node("stock", site)
        flower.flwr("run", "app", "--run-config", f"out='{tmp_path / 'again'}'")
        wait_until(marker.exists, 120, "the marker")


def test_a_killed_site_superlink_and_coordinator_each_resume_with_one_charge(tmp_path):
    run = tmp_path / "run"
    trained = job(PARITY, strategy={"steps": 12}, federation={"sites": NAMES})

    def finished_rounds():
        path = run / "checkpoint.safetensors"
        return int(read_checkpoint(path)[1]["rota.passed"]) if path.exists() else 0

    def two_more_rounds():
        goal = finished_rounds() + 2
        wait_until(lambda: finished_rounds() >= goal, 180, "two more rounds")

    with Flower(tmp_path, runs_apps=False) as flower:
        sites = set_up(flower, NAMES, trained, seconds=0.4)
        command = "flower-raco", "coordinate", "job.toml", "--out", run, *flower.link_options
        for name, path in sites.items():
            flower.serve(name, path)
        flower.start("coordinator", *command)
        two_more_rounds()

        flower.kill("south")
        flower.serve("south", sites["south"])
        two_more_rounds()

        flower.kill("link")
        flower.start_link()
        two_more_rounds()

        flower.kill("coordinator")
        assert not (run / "report.json").exists()
        shown = flower.call(*command, "--resume")
        assert "lost the SuperLink" in flower.log("coordinator")
    report = json.loads((run / "report.json").read_text())
    assert "Privacy spent: epsilon 1," in shown.stdout
    assert len(Run.load(run).history) == 12
    for path in sites.values():
        (charge,) = statement(path).charges
        assert (charge.training, charge.rounds) == (report["training"], charge.plan.rounds)


@pytest.mark.slow
def test_serving_sites_are_described_and_then_synthesized(tmp_path):
    asked = job(PARITY, federation={"sites": NAMES})
    with Flower(tmp_path, runs_apps=False) as flower:
        sites = set_up(flower, NAMES, asked)
        for name, path in sites.items():
            flower.serve(name, path)
        for file, query in (("job.toml", "describe"), ("describe/job.toml", "synthesize")):
            for path in sites.values():
                flower.call("flower-raco", "site", "approve", file, query, "--site", path)
            flower.call(
                "flower-raco", "coordinate", file, query, "--out", query, *flower.link_options
            )
    made = (tmp_path / "synthesize" / "synthetic.csv").read_text().splitlines()
    assert len(made) == pytest.approx(6000, abs=400)
    assert [len(statement(path).charges) for path in sites.values()] == [2, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--superlink", "nowhere"], "HOST:PORT"),
        (["--certificate", "job.toml"], "not a certificate"),
        (["--set", "federation={}"], "[federation]"),
        (["--resume"], "no stopped run"),
        ([], "cannot use the SuperLink"),
    ],
)
def test_the_coordinator_names_a_mistake(cli, options, cause):
    Path("job.toml").write_text(job(federation={"sites": 2}).to_toml())
    closed = Flower(Path("flower").absolute()).address
    shown = cli("coordinate", "job.toml", "--out", "run", "--superlink", closed, *options)
    assert (shown.status, cause in shown.err, Path("run").exists()) == (2, True, False)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_deployment_guide_leads_to_a_model(tmp_path):
    """Each block runs in its party's folder. Between blocks, the files to be sent are copied."""
    for seed, party in enumerate(["coordinator", *NAMES]):
        (tmp_path / party).mkdir()
        write_loans(tmp_path / party / f"{party}.csv", seed)
    readme = blocks("README.md", "toml")[0]
    (tmp_path / "coordinator" / "job.toml").write_text(f"strategy.steps = 4\n{readme}")
    flower = Flower(tmp_path, runs_apps=False)
    (tmp_path / "home" / ".flwr" / "config.toml").unlink()
    script = ["set -e", f"trap 'touch {tmp_path}/done; wait' EXIT"]
    post = "for f in ../*/*.{peer,crt} ../coordinator/job.toml; do cp -u $f . || true; done"
    guide = [b for b in blocks("docs/deployment.md", "sh") if b.split()[1] != "otherwise"]
    for block in guide:
        mirrored = re.sub("north|south", lambda m: "south" if m[0] == "north" else "north", block)
        for text in [block, mirrored] if block.split()[1] == "north" else [block]:
            script += [f"cd {shlex.quote(str(tmp_path / text.split()[1]))}", post]
            if "supernode register" in text:
                script += [f"cp ../{name}/node.pub {name}.pub" for name in NAMES]
                script += ["until grep -qi 'running' link.log; do sleep 0.2; done"]
            script += [
                text.replace(":8000", f":{flower.port}").replace("t 8000", f"t {flower.port}")
            ]
    (tmp_path / "guide.sh").write_text("\n".join(script))
    flower.start("guide", "bash", "guide.sh")
    try:
        wait_until((tmp_path / "done").exists, 600, "the guide")
    finally:
        flower.kill("guide")
    assert flower.log("guide").count("Spent: epsilon 1, delta 1e-05") == 2, flower.log("guide")
    assert Run.load(tmp_path / "coordinator" / "run").report["site_names"] == NAMES

    own = "".join(block for block in guide if block.split()[1] == "north").replace("\\\n", "")
    assert len([line for line in own.splitlines() if not line.startswith("#")]) <= 5
