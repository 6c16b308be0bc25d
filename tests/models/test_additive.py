"""The additive model: its features by hand, and that it works wherever the linear one does."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch

from flower_raco import Job, RaCO, RaCOClassifier, Run, UserError, fit
from flower_raco.core.privacy.plan import Part, Release
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.policy import row_bytes
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from helpers import (
    PARITY,
    DeployedGrid,
    Serving,
    approve,
    exact_sums,
    job,
    make_sites,
    summation_of,
    table,
)

ADDITIVE = {"kind": "additive"}
PUBLISHED_QOP = {"name": "qop", "variant": "published", "assume_interpolation": True}
ROWS = table(4000)
ROWS["y"] = np.where(ROWS["age"].between(34, 64), "yes", "no")
"""No straight line gets more than three quarters of these labels right."""


def additive(*constraints, **settings):
    return job(*constraints, **settings).replace(model=ADDITIVE)


def accuracy(run):
    return run.evaluate(ROWS)["accuracy"]["estimate"]


def test_the_features_by_hand():
    columns = {
        "x": {"min": 0, "max": 16},
        "c": {"categories": ["a"]},
        "day": {"min": date(2020, 1, 1), "max": date(2020, 1, 9)},
        "unused": {"min": 0, "max": 1, "feature": False},
    }
    schema = additive(data={"columns": columns}).data
    days = ["2020-01-01", "2020-01-07", "2021-01-01"]
    rows = pd.DataFrame({"x": [2.5, None, 99], "c": ["a", "b", "a"], "day": days, "y": "no"})
    records, hat = encode(rows.assign(unused=0), schema), np.eye(9)
    expected = [
        [-11 / 16, *(0.75 * hat[1] + 0.25 * hat[2]), 0, 1, 0, -1, *hat[0], 0, 1],
        [0, *np.zeros(9), 1, 0, 1, 0.5, *hat[6], 0, 1],
        [1, *hat[8], 0, 1, 0, 1, *hat[8], 0, 1],
    ]
    np.testing.assert_array_equal(records.inputs, expected)
    assert (schema.width, schema.kept) == (25, 10)
    assert schema.radius == np.linalg.norm(expected[2]) == 6**0.5
    assert sum(array.nbytes for array in records.arrays.values()) <= 3 * row_bytes(schema)


def test_the_moments_are_those_of_the_whole_rows():
    plan = make_plan(additive(), 1)
    records = encode(ROWS[:30], plan.data)
    release = Release(name="s", parts=[Part(statistic="moments")], noise_multiplier=1.0)
    summation, rows = summation_of(records, plan), records.inputs.dense() / plan.data.radius
    found = exact_sums(summation, release, Broadcast(summation.model.initial()))["moments"]
    np.testing.assert_allclose(found, rows.T @ rows, atol=30 * 2**-16)


def test_the_schema_follows_the_model_and_no_other_job_mentions_it(tmp_path):
    plain, curved = job(PARITY), additive(PARITY)
    assert "additive" not in plain.to_toml() + make_plan(plain, 1).model_dump_json()
    assert curved.to_toml() == plain.to_toml().replace('"linear"', '"additive"')
    (path := tmp_path / "job.toml").write_text(curved.to_toml())
    assert Job.load(path) == curved == Job.model_validate_json(curved.model_dump_json())
    assert curved.replace(model={}) == plain == plain.replace(data=curved.data)
    assert curved.replace(model={"kind": "mlp"}).data == plain.data
    assert make_plan(curved, 1).data.width == plain.data.width + 18
    with pytest.raises(UserError, match=r"model\.kind"):
        Job.load(path, ["model.kind=linear", "data.additive=true"])


@pytest.mark.parametrize(
    "strategy",
    [
        {},
        {"variant": "published", "steps": 150, "sample_rate": 0.2, "learning_rate": 1.0},
        {"name": "adaptive-clipping", "steps": 100},
        {"name": "qop"},
        PUBLISHED_QOP | {"anchor_distance": 0.0},
    ],
    ids=range(5),
)
@pytest.mark.integration
def test_every_strategy_learns_a_shape_function(strategy):
    asked = additive(strategy=strategy, epsilon=100.0, data={"rows": len(ROWS)})
    assert accuracy(fit(asked, ROWS, seed=0)) > 0.9


def test_a_run_opens_again_gives_its_module_and_anchors_only_its_like(tmp_path):
    fit(additive(strategy={"name": "qop"}, epsilon=30.0), ROWS, out=tmp_path / "run", seed=0)
    run, anchored = Run.load(tmp_path / "run"), {"name": "qop", "anchor": str(tmp_path / "run")}
    shares = run.module()(torch.from_numpy(run.encode(ROWS))).sigmoid().detach()[:, 0]
    np.testing.assert_allclose(shares, run.predict(ROWS, scores=True)["score_yes"], atol=1e-5)
    assert run.report["model"] == "additive"
    assert accuracy(fit(additive(strategy=anchored), ROWS[:200], seed=0)) > 0.85
    with pytest.raises(UserError, match="must be a linear run"):
        fit(job(strategy=anchored), ROWS)


def test_the_classifier_learns_a_shape_function():
    settings = {"bounds": (18, 80), "classes": ["no", "yes"], "epsilon": 10, "random_state": 0}
    fitted = RaCOClassifier(model=ADDITIVE, **settings).fit(ROWS[["age"]], ROWS["y"])
    assert fitted.score(ROWS[["age"]], ROWS["y"]) > 0.9


def test_a_serving_site_needs_no_model_of_its_own(tmp_path):
    paths = make_sites(tmp_path, {"a": ROWS}, epsilon=30.0)
    asked = additive(federation={"sites": 1}, epsilon=20.0, strategy={"steps": 12})
    approve(paths, asked)
    assert accuracy(RaCO.from_job(asked).start(DeployedGrid(paths, app=Serving()))) > 0.85


def test_the_operator_is_shown_the_shape_functions(tmp_path, cli):
    (path,) = make_sites(tmp_path, {"a": ROWS[:50]}).values()
    path.write_text(path.read_text().replace("max_rows = 100000", "max_rows = 100"))
    (tmp_path / "job.toml").write_text(additive(federation={"sites": 1}).to_toml())
    approved = cli("site", "approve", "job.toml", "--site", path)
    assert approved.status == 0
    assert "additive" in approved.out
    assert approved.out.count("feature, shape") == 2
