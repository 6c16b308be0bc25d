"""The product under Flower's own runtimes, as real processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from flwr.cli.build import build_fab_from_disk
from packaging.requirements import Requirement

from flower_raco import Job, Run, fit
from flower_raco.apps.template import app_files, write_app
from flower_raco.coordinator.checkpoint import read_checkpoint
from flower_raco.data.adult import JOB
from flower_raco.strategies.registry import STRATEGIES
from simulations.flower_processes import Flower, descendants, wait_until

from helpers import PARITY, edit, job, make_sites, statement, table

APPS = Path(__file__).parents[2] / "strategies"
NAMES = ["north", "south", "west"]
STRATEGY_NAMES = [name for name, variant in STRATEGIES if variant == "default"]


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_each_ready_app_is_what_the_template_writes(name):
    text = (JOB if name == "raco" else APPS / name / "job.toml").read_text()
    project = tomllib.loads((APPS / name / "pyproject.toml").read_text())["project"]
    expected = app_files(name, text, simulation=True, demo=True, description=project["description"])
    assert {file: (APPS / name / file).read_text() for file in expected} == expected
    assert Job.load(APPS / name / "job.toml").strategy.name == name


@pytest.mark.parametrize("name", STRATEGY_NAMES)
@pytest.mark.integration
def test_each_ready_app_builds_and_lacks_only_a_licence_for_the_hubs_format(tmp_path, name):
    app = shutil.copytree(APPS / name, tmp_path / name)
    Flower(tmp_path, simulation=True).flwr("build", "--app", app)
    with zipfile.ZipFile(next(tmp_path.glob("*.fab"))) as bundle:
        assert {"README.md", "app.py", "job.toml"} < set(bundle.namelist())
        project = tomllib.loads(bundle.read("pyproject.toml").decode())["project"]
    needed = [Requirement(each) for each in project["dependencies"]]
    assert [each.name for each in needed] == ["flower-raco", "flwr"]
    assert all(version(each.name) in each.specifier for each in needed)
    assert 0 < len(project["description"]) <= 200  # The hub's limit.

    edit(app / "pyproject.toml", "publisher =", "fab-format-version = 1\npublisher =")
    with pytest.raises(ValueError, match="license"):
        build_fab_from_disk(app)
    edit(app / "pyproject.toml", "description =", 'license = { file = "LICENSE" }\ndescription =')
    (app / "LICENSE").write_text("A stand-in.")
    assert build_fab_from_disk(app)


@pytest.mark.integration
def test_installing_an_apps_dependencies_fetches_nothing(tmp_path):
    """This is the command that a SuperLink runs by default. Offline, any look-up would fail."""
    app = shutil.copytree(APPS / "raco", tmp_path / "raco")
    command = [sys.executable, "-m", "uv", "sync", "--python", sys.executable, "--inexact"]
    command += ["--no-install-project", "--no-install-package", "flwr"]
    offline = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    subprocess.run(command, cwd=app, env=os.environ | offline, check=True, capture_output=True)
    assert (app / ".venv").is_dir()
    assert not list(app.glob(".venv/**/*.dist-info"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "raco")) for name in STRATEGY_NAMES],
)
@pytest.mark.integration
def test_a_seeded_run_on_ray_matches_the_one_in_process(tmp_path, adult, name):
    with Flower(tmp_path, simulation=True) as flower:
        log = flower.flwr(
            *("run", APPS / name, "--stream", "--run-config", f"seed=7 out='{tmp_path / 'run'}'"),
            *("--federation-config", "num-supernodes=3 client-resources-num-cpus=1"),
        )
    assert (tmp_path / "run" / "report.json").exists(), log
    simulated, own = Run.load(tmp_path / "run"), tmp_path / "local"
    local = fit(APPS / name / "job.toml", adult[0], split=3, seed=7, out=own, device="cpu")
    np.testing.assert_allclose(simulated.parameters, local.parameters, atol=1e-6)
    assert simulated.job == local.job
    assert simulated.report["releases"] == local.report["releases"]
    assert simulated.report["private"] is False
    assert {f.name for f in (tmp_path / "run").iterdir()} == {f.name for f in own.iterdir()}


def deploy(flower, folder, steps, names=NAMES):
    tables = {name: table(9000 // len(names), seed) for seed, name in enumerate(names)}
    sites = make_sites(folder, tables)
    trained = job(PARITY, strategy={"steps": steps}, federation={"sites": names})
    write_app(folder / "app", app_files("app", trained.to_toml(), simulation=False))
    for name, path in sites.items():
        flower.register(path)
        flower.start_node(name, path)
    return sites


def assert_one_whole_plan(sites, run):
    report = json.loads((run / "report.json").read_text())
    for path in sites.values():
        (charge,) = statement(path).charges
        assert charge.training == report["training"]
        assert charge.rounds == charge.plan.rounds
        assert not list(path.with_name("snapshots").iterdir())
    assert (report["private"], report["trust"], report["site_names"]) == (True, "secure", [*sites])
    return report


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.integration
def test_supernodes_train_with_tls_and_node_authentication(tmp_path, count):
    with Flower(tmp_path) as flower:
        sites = deploy(flower, tmp_path, steps=2, names=NAMES[:count])
        log = flower.flwr("run", "app", "--stream", "--run-config", f"out='{tmp_path / 'run'}'")
    assert (tmp_path / "run" / "report.json").exists(), log
    report = assert_one_whole_plan(sites, tmp_path / "run")
    assert report["exchanges"] == 5
    assert report["accuracy"]["estimate"] > 0.75


@pytest.mark.slow
def test_a_training_outlives_a_killed_site_and_a_killed_coordinator(tmp_path):
    run = tmp_path / "run"

    def finished_rounds():
        path = run / "checkpoint.safetensors"
        return int(read_checkpoint(path)[1]["rota.passed"]) if path.exists() else 0

    def running(parent, program):
        found = descendants(flower.processes[parent].pid)
        return [pid for pid, command in found.items() if program in command]

    with Flower(tmp_path) as flower:
        sites = deploy(flower, tmp_path, steps=6)
        flower.start("first", "flwr", "run", "app", "--stream", "--run-config", f"out='{run}'")
        wait_until(lambda: finished_rounds() >= 2, 300, "two rounds")
        wait_until(lambda: running("south", "flwr-clientapp"), 60, "a round at the site")
        flower.kill("south")
        first = tmp_path / "first.log"
        wait_until(lambda: re.search("site 'south'", first.read_text()), 120, "its name in the log")
        deadline, before = time.monotonic() + 400, finished_rounds()
        while finished_rounds() < before + 2:  # Flower refuses the same key for about a minute.
            assert time.monotonic() < deadline, first.read_text()
            if "south" not in flower.processes or flower.processes["south"].poll() is not None:
                flower.start_node("south", sites["south"])
            time.sleep(0.2)

        (coordinator,) = running("link", "flwr-serverapp")
        os.kill(coordinator, signal.SIGKILL)
        assert not (run / "report.json").exists()
        log = flower.flwr("run", "app", "--stream", "--run-config", f"out='{run}' resume=true")
    assert (run / "report.json").exists(), log
    assert_one_whole_plan(sites, run)


@pytest.mark.slow
def test_real_sites_train_a_model_from_a_factory_and_then_qop(tmp_path):
    source = "import torch\n\ndef make():\n    return torch.nn.Linear(9, 2)\n"
    (tmp_path / "own_model.py").write_text(source)
    jobs = {
        "network": job(strategy={"steps": 2}).replace(model={"factory": "own_model:make"}),
        "qop": job(strategy={"name": "qop"}),
    }
    with Flower(tmp_path) as flower:
        sites = deploy(flower, tmp_path, steps=1)
        for name, asked in jobs.items():
            (tmp_path / "job.toml").write_text(asked.replace(federation={"sites": NAMES}).to_toml())
            flower.call("flower-raco", "app", "job.toml", "--out", name)
            log = flower.flwr(
                "run", name, "--stream", "--run-config", f"out='{tmp_path / name}-run'"
            )
            assert (tmp_path / f"{name}-run" / "report.json").exists(), log
    assert [charge.rounds for charge in statement(sites["north"]).charges] == [4, 2]
