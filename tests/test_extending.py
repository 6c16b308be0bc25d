"""The recipes of CONTRIBUTING.md as they are written, with each file outside the package."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame
from sklearn.metrics import precision_score

from flower_raco import Run, UserError, export_onnx, fit
from flower_raco.analyses.strategy import strategy_for
from flower_raco.api.fit import in_process
from flower_raco.constraints.registry import CONSTRAINTS
from flower_raco.coordinator.waiting import Waiting
from flower_raco.core.models.families import FAMILIES
from flower_raco.core.records.encoding import encode
from flower_raco.core.spec.columns import COLUMNS
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.job.planning import make_plan
from flower_raco.options import Options
from flower_raco.queries.asking import QUERIES, QueryCoordinator
from flower_raco.report.plots import PLOTS
from flower_raco.strategies.registry import STRATEGIES
from flower_raco.tools.guessing import DRAFTS

import helpers
from helpers import (
    DeployedGrid,
    Serving,
    exact_sums,
    job,
    make_sites,
    stop_after,
    summation_of,
    table,
)

GUIDE = (helpers.ROOT / "CONTRIBUTING.md").read_text()
RECIPES = {
    name: (code, lines)
    for name, code, lines in re.findall(
        r"```python\n# (\w+)\n(.*?)```\n\n```python\n(.*?)```", GUIDE, re.S
    )
}
REGISTRIES = {
    "STATISTICS": STATISTICS,
    "FAMILIES": FAMILIES,
    "QUERIES": QUERIES,
    "COLUMNS": COLUMNS,
    "DRAFTS": DRAFTS,
    "CONSTRAINTS": CONSTRAINTS,
    "STRATEGIES": STRATEGIES,
    "PLOTS": PLOTS,
}


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Write the named recipes' code as modules, register it for one test, and return the lines."""
    monkeypatch.syspath_prepend(tmp_path)

    def add(*names):
        for name in names:
            (tmp_path / f"{name}.py").write_text(RECIPES[name][0])
        lines = "".join(f"from {name} import *\n{RECIPES[name][1]}" for name in names)
        exec(lines, REGISTRIES | {"add_query": lambda *_: None})  # Only a subprocess runs it.
        return lines

    with ExitStack() as stack:
        for registry in REGISTRIES.values():
            stack.enter_context(patch.dict(registry))
        yield add


def test_every_registry_has_a_recipe_and_every_entry_a_class_of_its_name():
    registered = re.findall(r"^([A-Z]+)\[", "".join(lines for _, lines in RECIPES.values()), re.M)
    assert registered == list(REGISTRIES)
    assert all(kind.model_fields["kind"].default == key for key, kind in CONSTRAINTS.items())
    for key, kind in STRATEGIES.items():
        assert (kind.model_fields["name"].default, kind.model_fields["variant"].default) == key


def test_a_model_family_trains_reloads_and_exports(add, tmp_path):
    add("two_layers")
    rows = table(2000)
    asked = job(strategy={"steps": 30, "sample_rate": 1.0}, epsilon=8.0).replace(
        model={"kind": "two_layers"}
    )
    fit(asked, rows, split=2, seed=0, out=tmp_path / "run")
    run = Run.load(tmp_path / "run")
    assert run.module()[3].weight.shape == (64, 64)
    assert run.evaluate(rows)["auc"]["estimate"] > 0.8
    export_onnx(run, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").exists()


def test_a_statistic(add):
    add("feature_sums", "means")
    plan = make_plan(job(), 1, stages_with=QueryCoordinator("means", job()).stages)

    def sums(rows):
        batch, zeros = summation_of(encode(rows, plan.data), plan), np.zeros((1, plan.data.width))
        return exact_sums(batch, plan.release_in(1), Broadcast(zeros))["feature_sums"]

    rows = table(50)
    expected = encode(rows, plan.data).inputs.dense().sum(axis=0) / plan.data.radius
    np.testing.assert_allclose(sums(rows), expected, atol=1e-5)
    np.testing.assert_array_equal(sums(rows) - sums(rows[1:]), sums(rows[:1]))


def mean_age(answer):
    return 49 + 31 * answer.set_index("column").loc["age", "mean"]


def test_a_query_resumes_and_needs_no_model(add, tmp_path):
    add("feature_sums", "means")
    rows, options = table(9000), {"out": tmp_path / "answer", "split": 3}
    with pytest.raises(KeyboardInterrupt):
        in_process(
            lambda j: QueryCoordinator("means", j),
            job(),
            rows,
            Options(**options, progress=stop_after(1)),
        )
    with pytest.raises(UserError, match="another job"):
        fit(job(), rows, resume=True, **options)
    network = job().replace(model={"kind": "mlp"})
    answer = in_process(
        lambda j: QueryCoordinator("means", j), network, rows, Options(**options, resume=True)
    )
    assert mean_age(answer.table) == pytest.approx(rows["age"].mean(), abs=0.3)
    assert (answer.guarantee.epsilon, answer.guarantee.exchanges) == (1, 2)


@pytest.mark.integration
def test_a_query_is_a_command_and_is_approved_and_charged_at_a_serving_site(add, tmp_path):
    lines = add("feature_sums", "means")
    homes = (
        "queries.asking import QUERIES",
        "core.statistics.registry import STATISTICS",
        "cli.train import add_query",
    )
    start = "".join(f"from flower_raco.{home}\n" for home in homes) + lines
    code = f"{start}\nfrom flower_raco.cli.main import main\nmain()"

    def command(*words):
        subprocess.run(
            [sys.executable, "-c", code, *words], cwd=tmp_path, check=True, env=os.environ
        )

    rows, asked = table(9000), job(federation={"sites": ["a"]})
    paths = make_sites(tmp_path, {"a": rows})
    helpers.edit(paths["a"], "max_rows = 100000", "max_rows = 10000")
    (tmp_path / "job.toml").write_text(asked.to_toml())
    command("means", "job.toml", "a/data.csv", "--out", "answer")
    written = pd.read_csv(tmp_path / "answer" / "answer.csv")
    assert mean_age(written) == pytest.approx(rows["age"].mean(), abs=0.3)
    (released,) = json.loads(Path(tmp_path, "answer", "report.json").read_text())["releases"]
    assert [part["statistic"] for part in released["parts"]] == ["feature_sums"]

    command("site", "approve", "job.toml", "means", "--site", paths["a"])
    grid = DeployedGrid(paths, app=Serving())
    with pytest.raises(UserError, match="not approved"):
        strategy_for(asked).run(grid, Waiting(0), None)
    answer = QueryCoordinator("means", asked).run(grid, Waiting(), None)
    assert mean_age(answer.table) == pytest.approx(rows["age"].mean(), abs=0.3)
    assert helpers.statement(paths["a"]).epsilon == pytest.approx(1, abs=1e-3)


def test_a_column_kind(add, cli):
    add("cycle")
    hours = np.random.default_rng(0).uniform(0, 24, 6000).round(2)
    rows = pd.DataFrame({"hour": hours, "y": np.where(np.abs(hours - 12) > 8, "yes", "no")})
    rows.to_csv("night.csv", index=False)
    drafted = cli("init", "night.csv", "--label", "y").out
    assert "period = 24" in drafted
    Path("job.toml").write_text(drafted)
    assert cli("train", "job.toml", "night.csv", "--out", "run", "--seed", 0).status == 0
    assert Run.load("run").evaluate(rows)["accuracy"]["estimate"] > 0.95  # A line reaches 0.83.


def test_a_constraint(add):
    add("predictive_parity")
    rows = table(8000)
    run = fit(job({"kind": "predictive_parity", "by": "sex", "bound": 0.1}), rows, seed=0)
    labels, predicted = rows["y"] == "yes", run.predict(rows)["prediction"] == "yes"
    groups = {"y_true": labels, "y_pred": predicted, "sensitive_features": rows["sex"]}
    gap = MetricFrame(metrics=precision_score, **groups).difference()
    assert run.evaluate(rows)["constraints"][0]["estimate"] == pytest.approx(gap)
    assert gap < 0.1


def test_a_strategy_trains_and_resumes(add, tmp_path):
    add("signs")
    signs, rows, options = job(strategy={"name": "signs"}), table(6000), {"split": 2, "seed": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(signs, rows, out=tmp_path / "run", progress=stop_after(9), **options)
    resumed = fit(signs, rows, out=tmp_path / "run", resume=True, **options)
    pd.testing.assert_frame_equal(resumed.history, fit(signs, rows, **options).history)
    assert Run.load(tmp_path / "run").evaluate(rows)["accuracy"]["estimate"] > 0.78


def test_a_plot(add):
    add("shares")
    page = fit(helpers.quick_job(), table()).files()["report.html"]
    assert re.search(r'<section id="shares">\s*<h2>Classes by share</h2>\s*<img src="data:', page)
