"""The guides to a user's own Flower app, and its usual mistakes, on Flower's simulation runtime."""

import json
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flower_raco import Run
from simulations.flower_processes import Flower

from helpers import ROOT, DeployedGrid, blocks, make_sites, write_loans
from simulated import context_with

pytestmark = pytest.mark.integration

JOB = blocks("README.md", "toml")[0]

PLAIN_APP = """
from pathlib import Path

import flower_raco as raco
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()
client.train()(lambda message, context: Message(RecordDict(), reply_to=message))


@server.main()
def main(grid, context):
    raco.RaCO.from_job(Path(__file__).with_name("job.toml")).start(grid, sites=3, timeout=300)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)
    for seed, name in enumerate(["north", "south"]):
        write_loans(f"{name}.csv", seed)
    return tmp_path


def write_app(code):
    Path("my-app").mkdir()
    files = {
        "app.py": code,
        "job.toml": JOB,
        "pyproject.toml": blocks("docs/own-app.md", "toml")[0],
    }
    for name, text in files.items():
        Path("my-app", name).write_text(text)


def run_as_the_guide_says(flower):
    (command,) = blocks("docs/own-app.md", "sh")
    return flower.flwr(
        *shlex.split(command.replace("$PWD", str(flower.folder)).replace("\\\n", ""))[1:]
    )


def test_the_guides_app_trains_logs_and_reports_with_the_package_from_a_wheel(folder):
    """It has its own ServerApp, a number of sites, and a ClientApp with a mod and a handler."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall("installed")
    where = f"assert raco.__file__.startswith({str(folder / 'installed')!r})\n"
    write_app(blocks("docs/own-app.md", "python")[0] + where)
    flower = Flower(folder, simulation=True)
    flower.env["PYTHONPATH"] = str(folder / "installed")
    with flower:
        log = run_as_the_guide_says(flower)
    assert Path("run/report.html").exists(), log
    run = Run.load("run")
    assert (run.report["private"], run.report["sites"]) == (True, 3)
    assert run.report["records"] == pytest.approx(8000, abs=400)
    accuracies = [*run.history["accuracy"], run.report["accuracy"]["estimate"]]
    assert [*map(float, re.findall(r"round \d+: \{'accuracy': ([\d.]+)", log))] == pytest.approx(
        accuracies
    )
    assert "Incoming message size" in log
    assert "greeted by [0, 1, 2]" in log
    assert not [*folder.rglob(".sites")]


def test_a_client_without_the_handlers_is_named_long_before_the_timeout(folder):
    write_app(PLAIN_APP)
    with Flower(folder, simulation=True) as flower:
        log = run_as_the_guide_says(flower)
    assert re.search(r"declined: its ClientApp lacks the handlers.*add_to=app", log), log
    assert "no answer from" not in log


def test_the_guide_to_flwr_datasets_gives_each_site_its_partition(folder):
    (code,) = blocks("docs/partitions.md", "python")
    write_app(code.replace("/path/to", str(folder)))
    Path("my-app/job.toml").write_text(JOB + "[federation]\nby_site = true\n")
    with Flower(folder, simulation=True) as flower:
        log = run_as_the_guide_says(flower)
    assert Path("run/report.json").exists(), log
    load_partition = runpy.run_path("my-app/app.py")["load_partition"]
    sizes = [len(load_partition(index, 3)) for index in range(3)]
    released = [each["records"] for each in Run.load("run").report["by_site"].values()]
    assert released == pytest.approx(sizes, abs=400)  # The noise is not seeded.
    assert (sum(sizes), max(sizes) - min(sizes) > 1000) == (8000, True)


def test_the_guides_app_for_real_sites_trains(folder):
    paths = make_sites(folder, {name: pd.read_csv(f"{name}.csv") for name in ("north", "south")})
    exec(blocks("docs/own-app.md", "python")[1], app := {})
    config = {"job": "job.toml", "out": "run"}
    app["server"](DeployedGrid(paths, app=app["client"]), context_with(config))
    assert Run.load("run").report["site_names"] == ["north", "south"]


def test_the_guides_splits_run(folder, cli):
    (commands,) = blocks("docs/partitions.md", "sh")
    assert [cli(*line.split()[1:]).status for line in commands.splitlines()] == [0, 0, 0]
    assert list(Run.load("by-region").report["by_site"]) == ["north", "south", "west"]
    assert Run.load("skewed").report["simulated_split"] == {"column": "default", "alpha": 0.3}


def test_the_guide_to_tensorboard_logs_every_estimate(folder):
    exec(blocks("docs/watching.md", "python")[0], {})
    logged = EventAccumulator("logs/first").Reload()
    history, report = (
        pd.read_csv("first/history.csv"),
        json.loads(Path("first/report.json").read_text()),
    )
    steps, values = zip(
        *((each.step, each.value) for each in logged.Scalars("accuracy")), strict=True
    )
    assert steps == (*history["round"], report["exchanges"] - 1)
    assert values == pytest.approx([*history["accuracy"], report["accuracy"]["estimate"]])
    assert {"constraint_2", "multiplier_2", "auc_low"} < set(logged.Tags()["scalars"])
