"""docs/quickstart.md, followed on an app that is shaped like Flower's PyTorch quickstart."""

import sys
from dataclasses import replace
from importlib import import_module

import pytest
from flwr.app import Context, RecordDict

from flower_raco import Run
from flower_raco.transport.in_process import InProcessGrid
from simulations.flower_processes import Flower

from helpers import blocks

pytestmark = pytest.mark.integration

TASK = """
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, StackDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.pool = nn.Conv2d(3, 8, 4, stride=4), nn.MaxPool2d(2, 2)
        self.dense = nn.Linear(8 * 4 * 4, 10)

    def forward(self, x):
        return self.dense(self.pool(functional.relu(self.convolution(x))).view(-1, 8 * 4 * 4))


def load_data(partition_id, num_partitions, batch_size):
    looks = torch.randn(10, 3, 4, 4, generator=torch.Generator().manual_seed(99))
    looks[3] = looks[5]  # So only the floor makes a model predict a 3, since 5 is commoner.
    generator = torch.Generator().manual_seed(partition_id)
    shares = torch.tensor([1, 1, 1, 1.5, 1, 4, 1, 1, 1, 1])
    labels = torch.multinomial(shares, 4800 // num_partitions, True, generator=generator)
    images = looks[labels].repeat_interleave(8, 2).repeat_interleave(8, 3)
    images += torch.randn(images.shape, generator=generator)
    return DataLoader(StackDataset(img=images, label=labels), batch_size, shuffle=True), None
"""
PROJECT = """
[project]
name = "pytorchexample"
version = "1.0.0"
dependencies = []

[tool.flwr.app]
publisher = "example"

[tool.flwr.app.config]
num-server-rounds = 3
seed = 0
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    (package := tmp_path / "app" / "pytorchexample").mkdir(parents=True)
    (code,), (components,) = (blocks("docs/quickstart.md", kind) for kind in ("python", "toml"))
    code = code.replace("model=Net,", 'model=Net, strategy={"steps": 80},')  # As the page offers.
    for name, text in {"__init__.py": "", "task.py": TASK, "private.py": code}.items():
        (package / name).write_text(text)
    package.with_name("pyproject.toml").write_text(PROJECT + components)
    monkeypatch.syspath_prepend(package.parent)
    yield package.parent
    for name in [name for name in sys.modules if name.startswith("pytorchexample")]:
        del sys.modules[name]


def assert_the_floor_is_met(folder):
    task = import_module("pytorchexample.task")
    run = Run.load(folder, model=task.Net)
    found = run.evaluate([task.load_data(at, 2, 32)[0].dataset for at in range(2)])
    assert (run.report["sites"], run.report["epsilon"]) == (2, pytest.approx(3, abs=0.01))
    assert found["constraints"][0]["estimate"] >= 0.6
    assert found["accuracy"]["estimate"] > 0.6


def test_the_page_leads_to_a_private_model_that_meets_its_floor(app, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    private, config = import_module("pytorchexample.private"), {"seed": 0}

    def client(message, context):
        return private.client(message, replace(context, run_config=config))

    private.server(InProcessGrid(client, 2), Context(1, 0, {}, RecordDict(), config))
    assert_the_floor_is_met(tmp_path / "flower-raco-runs" / "1")


@pytest.mark.slow
def test_the_page_works_under_flwr_run(app, tmp_path):
    with Flower(tmp_path, simulation=True) as flower:
        log = flower.flwr(
            *("run", app, "--stream", "--federation-config"),
            "num-supernodes=2 client-resources-num-cpus=1",
        )
    assert "The run is in" in log, log
    assert_the_floor_is_met(log.split("The run is in")[1].split()[0])
