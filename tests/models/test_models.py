"""Networks from Python, from a factory and at real sites."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from flower_raco import DataWarning, Job, Privacy, RaCO, Run, UserError, client_app, fit
from flower_raco.analyses.strategy import PrivateStrategy

from helpers import PARITY, DeployedGrid, edit, job, make_sites, statement, table
from networks import FLAT, Made, built, stack

ROOT = Path(__file__).parents[2]
QUICK = {"steps": 12, "sample_rate": 1.0, "learning_rate": 0.1}
POINTS = {
    "data": {
        "label": "y",
        "classes": [0, 1, 2],
        "input": FLAT,
        "columns": {"sex": {"categories": [0, 1]}},
    },
    "privacy": {"epsilon": 5.0, "delta": 1e-5},
    "constraints": [PARITY | {"bound": 0.3}],
    "strategy": QUICK,
}
FACTORY = """
from torch import nn

def make():
    return nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 2))
"""


def points(count=900, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1), (inputs[:, 5] > 0).long())


def small():
    return stack(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def remembering(m, x):
    last, m.__dict__["last"] = m.__dict__.get("last", 0), x.mean()
    return m.dense(x + last)


def averaging(m, x):
    m.mean = getattr(m, "mean", 0) * (1 - 1e-6) + 1e-6 * float(x.mean())
    return m.dense(x - m.mean)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.detach().sum()
        return x


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: stack(nn.Linear(6, 3), nn.BatchNorm1d(3)), r"'1' \(BatchNorm1d\).*GroupNorm"),
        (lambda: stack(nn.Linear(6, 3), Centred()), r"'1' \(Centred\) mixes records"),
        (lambda: stack(nn.Linear(6, 3), nn.Softmax(0)), r"\(Softmax\) mixes records"),
        (lambda: stack(Counting(), nn.Linear(6, 3)), r"\(Counting\) changes '0.seen'"),
        (lambda: Made(remembering, dense=nn.Linear(6, 3)), "mixes records"),
        (lambda: Made(averaging, dense=nn.Linear(6, 3)), "remembers earlier ones"),
        (lambda: stack(nn.Linear(6, 3), nn.Softmax(1)), "logits, not probabilities"),
        (lambda: Made(lambda m, x: m.dense(x).detach(), dense=nn.Linear(6, 3)), "has no gradient"),
        (lambda: nn.Linear(6, 3, device="meta"), "cannot copy the model"),
        (lambda: nn.Linear(5, 3), r"fails on the job's inputs, of shape \[6\]"),
        (lambda: nn.Linear(6, 4), r"logits \[3, 3\], not \[3, 4\]"),
        (lambda: nn.Linear(6, 3).requires_grad_(False), "0 parameters that are not frozen"),
        (lambda: "a model", "returned str"),
    ],
)
def test_an_unfit_model_is_refused_before_anything_is_spent(make, words, tmp_path):
    with pytest.raises(UserError, match=words):
        fit(POINTS, points(20), model=make, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("device", ["auto", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_module_trains_on_data_sets_and_is_left_as_it_was(tmp_path, device):
    module, generator = small(), torch.get_rng_state()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    run = fit(POINTS, [points(), points(seed=1)], model=module, out=tmp_path, device=device)
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before)
    assert not any(layer._forward_hooks for layer in module.modules())

    test = points(300, seed=2)
    assert run.evaluate(test)["accuracy"]["estimate"] > 0.8
    module.load_state_dict(run.module().state_dict())
    expected = module(test.tensors[0]).argmax(1).tolist()
    assert run.predict(test.tensors[0])["prediction"].tolist() == expected
    assert Run.load(tmp_path, model=small).predict(test)["prediction"].tolist() == expected
    assert Run.load(tmp_path).report == run.report
    with pytest.raises(UserError, match="pass it as model="):
        Run.load(tmp_path).predict(test)


@pytest.mark.integration
def test_files_and_every_form_of_data_set_give_the_same_model(tmp_path):
    inputs, labels, sex = points(200).tensors
    np.savez(tmp_path / "a.npz", input=inputs, Y=labels, sex=sex)
    frame = pd.DataFrame({"input": list(inputs.numpy()), "y": labels, "sex": sex})
    frame.to_parquet(tmp_path / "a.parquet")
    mapped = [(x.numpy(), int(y), {"sex": s}) for x, y, s in points(200)]
    sources = points(200), tmp_path / "a.npz", frame, tmp_path / "a.parquet", mapped
    asked = Job(**POINTS, model=small).replace(federation={"sites": ["a"]})
    first, *others = (fit(asked, source, seed=1).parameters for source in sources)
    for parameters in others:
        np.testing.assert_array_equal(parameters, first)


def test_the_data_owner_is_told_of_inputs_that_do_not_fit():
    good = list(points(50))
    with pytest.warns(DataWarning, match="row 51 it holds a number that is not finite"):
        run = fit(POINTS, [*good, (torch.full((6,), np.nan), 0, 0)], model=small)
    with pytest.raises(UserError, match=r"has the shape \[2, 3\], not \[6\]"):
        fit(POINTS, [(x.view(2, 3), y, s) for x, y, s in good], model=small)
    with pytest.raises(UserError, match=r"row 2 it has the shape \[5\]"):
        run.predict([(torch.zeros(6),), (torch.zeros(5),), *good])
    with pytest.raises(UserError, match="needs a network"):
        fit(POINTS, good)


def test_frozen_layers_are_neither_sent_nor_changed():
    module = stack(nn.Linear(6, 500), nn.ReLU(), nn.Linear(500, 3))
    module[0].requires_grad_(False)
    run = fit(POINTS, points(), model=module)
    assert run.report["releases"][1]["parts"][0]["shape"] == [1503]
    torch.testing.assert_close(run.module()[0].weight, module[0].weight, rtol=0, atol=0)
    assert not torch.equal(run.module()[2].weight, module[2].weight)


def test_memory_for_a_pass_does_not_grow_with_the_batch():
    model = built(small, FLAT, micro_batch=64)
    sizes = [len(range(10_000)[rows]) for rows in model.micro_batches(10_000)]
    assert (max(sizes), sum(sizes)) == (64, 10_000)
    assert built(lambda: stack(nn.Linear(6, 64000), nn.Linear(64000, 3)), FLAT).micro_batch < 512


@pytest.mark.integration
def test_a_factory_trains_resumes_and_predicts_from_the_command_line(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "own_model", raising=False)
    Path("own_model.py").write_text(FACTORY)
    asked = job(PARITY).replace(model={"factory": "own_model:make"}, strategy=QUICK)
    Path("job.toml").write_text(asked.to_toml())
    table(100).to_csv("a.csv", index=False)
    train = "train", "job.toml", "a.csv", "--seed", 1, "--split", 2, "--device", "cpu", "--out"
    assert cli(*train, "whole").status == 0

    with monkeypatch.context() as stopping:
        aggregate = PrivateStrategy.aggregate_train
        stopping.setattr(
            PrivateStrategy,
            "aggregate_train",
            lambda self, number, replies: (
                sys.exit(9) if number == 7 else aggregate(self, number, replies)
            ),
        )
        assert cli(*train, "stopped").status == 9
    assert cli(*train, "stopped", "--resume").status == 0
    assert cli("predict", "stopped", "a.csv").out == cli("predict", "whole", "a.csv").out

    assert cli("app", "job.toml", "--out", "app", "--set", "federation.sites=1").status == 0
    assert Path("app/own_model.py").read_text() == FACTORY
    assert "not 'tpu'" in cli(*train, "other", "--device", "tpu").err
    assert "no device 'cuda:99'" in cli(*train, "other", "--device", "cuda:99").err
    assert (
        "No module named 'nowhere'"
        in cli("plan", "job.toml", "--set", "model.factory=nowhere:f").err
    )


@pytest.mark.integration
def test_a_site_builds_only_the_model_that_it_names_itself(tmp_path):
    def frozen_at(value):
        module = stack(nn.Linear(9, 4), nn.Linear(4, 2))
        nn.init.constant_(module[0].weight, value).requires_grad_(False)
        return module

    paths = make_sites(tmp_path, {"a": table(300)})
    tables = {"data": job().data, "privacy": Privacy(1.0, 1e-5), "sites": 1, "steps": 2}
    for own in (None, {"kind": "mlp"}, lambda: frozen_at(2.0)):
        grid = DeployedGrid(paths, app=client_app(make_model=own))
        with pytest.raises(UserError, match="does not name the job's model"):
            RaCO(**tables, model=lambda: frozen_at(1.0)).start(grid)
    assert not statement(paths["a"]).charges

    grid, start = DeployedGrid(paths, app=client_app(None, lambda: frozen_at(1.0))), frozen_at(1.0)
    result = RaCO(**tables, model=start).start(grid, ArrayRecord(start.state_dict()))
    start.load_state_dict(result.arrays.to_torch_state_dict())

    paths["a"].write_text(paths["a"].read_text() + '\n[model]\nkind = "mlp"\n')
    RaCO(**tables, model={"kind": "mlp"}).start(grid := DeployedGrid(paths))
    assert b"mlp" not in grid.traffic[0][1].content["flower-raco"]["header"]


@pytest.mark.integration
def test_the_image_site_trains_and_skips_a_broken_file_without_a_sign(tmp_path, monkeypatch):
    app = Path(shutil.copytree(ROOT / "clients" / "images", tmp_path / "app"))
    monkeypatch.syspath_prepend(app)
    rows = pd.DataFrame({"finding": ["clear", "lesion"] * 200, "sex": list("FFMM") * 100})
    rows["file"] = rows["finding"] + ".png"
    rows.loc[0, "file"] = "missing.png"
    paths = make_sites(tmp_path, {"north": rows, "south": rows}, epsilon=50.0)
    for path in paths.values():
        for name, value in (("clear", 0), ("lesion", 255)):
            Image.fromarray(value * np.eye(40, dtype=np.uint8)).save(path.with_name(f"{name}.png"))
    edit(app / "job.toml", "epsilon = 1.0", "epsilon = 50.0")
    model = {"factory": "scan_model:make", "micro_batch": 32}  # Each message probes a batch.
    loader = runpy.run_path(str(app / "scan_loader.py"))["Scans"]
    asked = Job.load(app / "job.toml").replace(strategy={"steps": 8, "sample_rate": 0.5})
    grid = DeployedGrid(paths, app=client_app(loader, model))
    report = RaCO.from_job(asked).start(grid).report
    assert report["records"] == pytest.approx(798, abs=8)
    assert report["accuracy"]["estimate"] > 0.95


@pytest.mark.parametrize(
    ("classes", "last", "from_the_end"),
    [
        (2, [nn.Linear(4, 1)], [1]),
        (2, [nn.Linear(4, 2)], [1]),
        (3, [nn.Linear(4, 3), nn.LogSoftmax(1)], [3, 2, 1]),
        (3, [nn.Linear(4, 3), nn.Tanh()], []),
        (3, [nn.Linear(4, 3, bias=False)], []),
    ],
)
def test_a_networks_output_biases_are_found_if_it_has_them(classes, last, from_the_end):
    asked = job(classes=classes)
    module = nn.Sequential(nn.Linear(asked.data.width - 1, 4), nn.Dropout(), *last)
    model = asked.replace(model=module).model.build(asked.data)
    assert (len(model.initial()) - model.biases).tolist() == from_the_end
