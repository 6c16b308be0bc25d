"""Exported models, run by onnxruntime and compared with `predict`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from flower_raco import Job, Run, UserError, fit
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.export.writing import export_onnx
from flower_raco.report.report import Report

from helpers import CLASSES, COLUMNS, ROOT, blocks, job, table

pytestmark = pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")

FIXTURES = ROOT / "tests" / "fixtures"
WIDE = COLUMNS | {
    "debt": {"min": -100, "max": 1e6, "scale": "log"},
    "joined": {"min": "1960-01-01", "max": "1980-12-31"},
    "group": {"categories": ["a", "b"], "feature": False},
}


@pytest.fixture(scope="module")
def trained():
    """With a seed, since some noise gives a calibration so steep that it rounds to 0 and 1."""
    jobs = {n: job(classes=n, strategy={"steps": 2}) for n in (2, 3)}
    return {n: fit(asked, table(2000, classes=n), seed=0) for n, asked in jobs.items()}


@pytest.fixture
def synthetic(trained):
    """Make a run with a real report and random weights, in which every feature matters."""

    def make(model=None, **data):
        like = trained[len(data.get("classes", CLASSES[2]))]
        data = {"label": "y", "classes": CLASSES[2], "columns": COLUMNS} | data
        tables = {"data": data, "model": model or {}, "privacy": {"epsilon": 1.0, "delta": 1e-5}}
        chosen = Job.checked(tables, "the job")
        built = chosen.model.build(chosen.data)
        shift = np.random.default_rng(0).normal(size=built.initial().shape)
        state = built.state(
            built.initial() + shift * (1 if chosen.model.family.has_coefficients else 0.02)
        )
        return Run(chosen, state, like.report, like.history)

    return make


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def served(run):
    export_onnx(run, "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    return onnxruntime.InferenceSession("model.onnx")


def as_input(cells):
    if cells.dtype.kind == "M":
        return ((cells - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)).to_numpy()
    if cells.dtype.kind in "if":
        return cells.to_numpy(np.float64)
    return np.stack(cells) if np.ndim(cells.iloc[0]) else cells.fillna("").to_numpy(object)


def assert_agrees(run, rows, within=1e-9):
    """Compare every output with `predict`, on these rows and on none."""
    session, risk = served(run), bool(run.job.data.classes and run.report.get("calibration"))
    inputs = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    assert [each.name for each in session.get_inputs()] == list(inputs.values())
    feed = {name: as_input(rows[column]) for column, name in inputs.items()}
    names = [each.name for each in session.get_outputs()]
    found = dict(zip(names, session.run(None, feed), strict=True))
    predicted = run.predict(rows, risk=risk, scores=bool(run.job.data.classes))
    expected = {"prediction": predicted["prediction"].to_numpy()}
    if run.job.data.classes:
        expected["probabilities"] = predicted.filter(regex="^probability").to_numpy()
    if risk:
        expected["risk"] = predicted.filter(regex="^risk").to_numpy().squeeze()
    if run.job.data.classes:
        expected["scores"] = predicted.filter(regex="^score").to_numpy()
    assert list(found) == list(expected)
    for name, values in expected.items():
        if values.dtype == np.float64:
            np.testing.assert_allclose(found[name], values, rtol=0, atol=within, strict=True)
        else:
            np.testing.assert_array_equal(found[name], values, strict=True)
    empty = session.run(None, {name: cells[:0] for name, cells in feed.items()})
    assert [each.shape for each in empty] == [(0, *each.shape[1:]) for each in found.values()]
    return found


def wide_table():
    """Rows with cells that are empty, unknown, out of bounds, and on a date's either side."""
    rng = np.random.default_rng(1)
    hours = pd.to_timedelta(rng.integers(0, 30 * 365 * 24, 300), "h")
    rows = table(300, 1).assign(
        debt=rng.choice([-1, 1], 300) * np.expm1(rng.uniform(0, 15, 300)),
        joined=pd.Timestamp("1955-01-01") + hours,
    )
    rows.loc[:5, "score"] = [-np.inf, np.inf, -4, 4, 0, 1e300]
    rows.loc[:5, "debt"] = [0, -np.inf, np.inf, -100, 1e6, 1e-20]
    rows.loc[::7, "region"] = "east"
    return rows.mask(rng.random(rows.shape) < 0.1)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_trained_model_agrees_with_predict(trained, classes):
    found = assert_agrees(trained[classes], table(200, 1))
    assert found["risk"].shape == ((200,) if classes == 2 else (200, 3))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("model", "within"),
    [
        ({"kind": "linear"}, 1e-9),
        ({"kind": "additive"}, 1e-9),
        ({"kind": "mlp", "hidden": [8, 4]}, 1e-5),
        ({"kind": "mlp", "hidden": []}, 1e-5),
    ],
)
def test_every_kind_of_column_is_encoded_as_predict_does(synthetic, model, within, classes):
    assert_agrees(synthetic(model, columns=WIDE, classes=CLASSES[classes]), wide_table(), within)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("mlp", {"shape": [3, 2]}),
        ("cnn", {"shape": [1, 15, 17], "pixels": True, "column": "scan"}),
        ("resnet16", {"shape": [2, 17, 20], "pixels": True}),
    ],
)
@pytest.mark.integration
def test_a_network_on_arrays_agrees_with_predict(synthetic, kind, spec):
    run = synthetic({"kind": kind, "micro_batch": 1}, input=spec, columns={})
    declared = run.job.data.input
    arrays = np.random.default_rng(0).uniform(0, 256 if declared.pixels else 1, (4, *spec["shape"]))
    rows = pd.DataFrame({declared.column: list(arrays.astype(declared.dtype))})
    spread = np.ptp(assert_agrees(run, rows, 1e-5)["scores"][:, 1])
    assert spread > 1e-4, "a network that ignores its input would prove nothing"


@pytest.mark.parametrize("scale", [0, 1000])
@pytest.mark.parametrize("classes", [2, 3])
def test_ties_and_certainties_agree_with_predict(trained, classes, scale):
    run = trained[classes]
    assert_agrees(Run(run.job, run.parameters * scale, run.report, run.history), table(50))


def test_a_regression_is_clipped_to_its_range():
    run = Run.load(FIXTURES / "checkpoint-2" / "qop" / "finished")
    steep = Run(run.job, np.array([[100.0, 50.0]]), run.report, run.history)
    found = assert_agrees(steep, table(100))["prediction"]
    assert (found.min(), found.max(), len(set(found)) > 10) == (18, 80, True)


@pytest.mark.parametrize(
    ("categories", "decimal", "cells"),
    [
        (["north", "New York"], ".", ["NORTH", " North", "north ", "new_york", "NEW YORK", "x"]),
        ([0, 1, 2.5, -3], ".", ["1", "1.0", " 1.00", "True", "FALSE", "2.50", "-3.0", "2", "nan"]),
        ([False, True], ".", ["True", "true", "1", "0.0", "FALSE", "yes", ""]),
        (["01", "1", "07"], ".", ["01", "1", "1.0", "7", "7.0", "07"]),
        (["ab", "AB", " cd "], ".", ["ab", " AB", "Ab", "cd", " cd "]),
        ([1, 2.5], ",", ["1,0", "1.0", "2,5", "2.5"]),
        (["Zürich", "東京", "None", "_"], ".", ["ZÜRICH", "Zu\u0308rich", "東京", "none", ""]),
    ],
)
def test_the_usual_spellings_match_as_in_predict(synthetic, categories, decimal, cells):
    run = synthetic(columns={"x": {"categories": categories}}, decimal=decimal)
    assert_agrees(run, pd.DataFrame({"x": cells}))


def test_thousands_of_categories_are_never_one_hot(synthetic):
    run = synthetic(columns={"x": {"categories": [f"c{at}" for at in range(3000)]}})
    assert_agrees(run, pd.DataFrame({"x": ["c0", "C2999", "c3000"]}))
    inferred = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph.value_info
    assert max(d.dim_value for each in inferred for d in each.type.tensor_type.shape.dim) < 100


@pytest.mark.parametrize(
    ("classes", "dtype"), [([7, 3], np.int64), ([0.5, 1], np.float64), ([1, "two"], object)]
)
def test_predictions_are_numbers_where_all_classes_are(synthetic, classes, dtype):
    session = served(synthetic(classes=classes, columns={"x": {"min": -1, "max": 1}}))
    [found] = session.run(["prediction"], {"x": np.zeros(1)})
    assert found.dtype == dtype
    assert found[0] in (["1", "two"] if dtype is object else classes)


def test_any_text_can_name_a_column(synthetic):
    names = ["risk", "input_risk", "prediction", "0", "n", "größe (m²)", 'a/b:"c"']
    run = synthetic(columns={name: {"min": 0, "max": 1} for name in names})
    rows = pd.DataFrame(np.random.default_rng(0).random((5, len(names))), columns=names)
    with pytest.warns(UserWarning, match="no input can be named"):
        assert_agrees(run, rows)
    inputs = [each.name for each in onnx.load("model.onnx").graph.input]
    assert inputs == ["input_input_risk", "input_risk", "input_prediction", *names[3:]]


def test_the_file_says_what_it_is_in_a_format_that_older_runtimes_load(trained):
    about = served(run := trained[2]).get_modelmeta().custom_metadata_map
    assert about["training"] == run.report["training"]
    assert about["privacy"] == Report.model_validate(run.report).spent
    assert json.loads(about["classes"]) == CLASSES[2]
    assert "not for another threshold on `risk`" in about["verdicts"]
    model = onnx.load("model.onnx")
    assert (model.ir_version, [each.version for each in model.opset_import]) == (8, [17, 2])


def test_a_run_without_a_calibration_is_exported_without_risk(cli):
    folder = FIXTURES / "format-1" / "finished"
    outcome = cli("export", folder, "--onnx", "old.onnx")
    assert (outcome.status, "no `risk` output" in outcome.err) == (0, True)
    with pytest.warns(UserWarning, match="no `risk` output"):
        found = assert_agrees(Run.load(folder), pd.read_csv(folder.with_name("north.csv")))
    assert list(found) == ["prediction", "probabilities", "scores"]
    np.testing.assert_array_equal(found["probabilities"], found["scores"])


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_agree_where_the_scores_round_to_0_and_1(synthetic, classes):
    run = synthetic(classes=CLASSES[classes])
    run.parameters = 300 * run.parameters
    found = assert_agrees(run, table(300, classes=classes))
    assert found["scores"].max() == 1 > found["probabilities"].max()


def test_an_unknown_kind_of_column_is_refused(synthetic):
    class Squared(NumberColumn):
        pass

    run = synthetic()
    run.job.data.columns["age"] = Squared(min=18, max=80)
    with pytest.raises(UserError, match="the column 'age', whose kind is Squared"):
        export_onnx(run, "model.onnx")
    assert not list(Path().iterdir())


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    trained[2].save(path := tmp_path_factory.mktemp("export") / "run")
    return path


def test_the_command_replaces_only_an_earlier_export(cli, folder):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    Path("link.onnx").symlink_to(folder / "job.toml")
    refusals = dict.fromkeys([*before, "link.onnx"], "belongs to a run")
    refusals |= {folder: "is not a file", "absent/model.onnx": "cannot write absent/model.onnx"}
    for path, said in refusals.items():
        outcome = cli("export", folder, "--onnx", path)
        assert (outcome.status, said in outcome.err) == (2, True)
    assert [cli("export", folder, "--onnx", folder / "m.onnx").status for _ in range(2)] == [0, 0]
    (folder / "m.onnx").unlink()
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_the_command_names_what_it_lacks(cli, folder, monkeypatch):
    assert "holds no finished run" in cli("export", ".", "--onnx", "model.onnx").err
    monkeypatch.setitem(sys.modules, "onnx", None)
    outcome = cli("export", folder, "--onnx", "model.onnx")
    assert (outcome.status, 'pip install "flower-raco[onnx]"' in outcome.err) == (2, True)


def test_a_users_own_model_is_refused_without_running_its_factory(trained):
    run = trained[2]
    tables = run.job.model_dump() | {"model": {"factory": "absent.module:make"}}
    with pytest.raises(UserError, match="your own factory or module"):
        export_onnx(Run(Job.checked(tables, "the job"), {}, run.report, run.history), "model.onnx")


@pytest.mark.integration
def test_only_exporting_imports_onnx_and_a_linear_model_needs_no_torch(folder):
    code = f"""
import sys
from flower_raco.cli.main import app
from flower_raco.export.writing import export_onnx
assert "onnx" not in sys.modules
app(["export", {str(folder)!r}, "--onnx", "model.onnx"], standalone_mode=False)
assert "onnx" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manuals_example_runs(synthetic):
    columns = {
        "income": {"min": 0, "max": 200_000},
        "housing": {"categories": ["own", "rent"]},
        "opened": {"min": "2000-01-01", "max": "2030-12-31"},
    }
    run = synthetic(columns=columns)
    export_onnx(run, "model.onnx")
    exec(blocks("docs/export.md", "python")[0], names := {})
    np.testing.assert_allclose(names["risk"], run.risk(names["rows"]), rtol=0, atol=1e-9)


def test_recoded_columns_go_in_raw(synthetic):
    columns = COLUMNS | {
        "region": {"categories": {"up": ["north", "n"], "elsewhere": "*"}},
        "band": {"from": "age", "bands": {"young": 20, "old": 50}},
        "round": {"from": "age", "categories": {"tens": [20, 30, "40"], "other": "*"}},
        "sign": {"from": "extra", "bands": [0]},
    }
    rows = table(400).assign(extra=np.resize([-1, 0, np.nan, 2], 400))
    rows["region"] = np.resize(["North", "n", "west", "?", "", "NA", None, "zzz"], 400)
    rows["age"] = rows["age"].where(rows.index % 7 > 0)
    run = synthetic(columns=columns)
    assert [each.name for each in served(run).get_inputs()] == [*COLUMNS, "extra"]
    assert_agrees(run, rows)
