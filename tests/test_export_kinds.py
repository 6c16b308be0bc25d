"""Exported special values, ranges of codes, lists and units, run by onnxruntime."""

import re
from datetime import date

import numpy as np
import onnx
import pandas as pd
import pytest

from flower_raco import Run, UserError, fit
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.models.pairs import joined_parameters, split_parameters

import kinds
from helpers import CLASSES, job, table
from test_export import assert_agrees, served

pytestmark = pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")

NUMBERS = {name: kinds.COLUMNS[name] for name in ("visits", "usage", "left")}
GATHERED = {
    "diabetes": ["250*"],
    "type 1": ["250.01", "250.1*"],
    "glands": [{"min": 240, "max": 279}, {"min": 0, "max": 139}],
    "wide": [{"min": 95, "max": 1234}, "V45"],
    "cancer": [{"min": "C00", "max": "D49"}, {"min": "E10.2", "max": "E11.5"}],
    "odd": ["a+(b*", "Ü*", {"exactly": "A*"}],
}


@pytest.fixture(scope="module")
def calibrated():
    return {n: fit(job(classes=n, strategy={"steps": 2}), table(2000, classes=n)) for n in (2, 3)}


@pytest.fixture
def with_random_weights(calibrated, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def make(columns, model=None, classes=2, **data):
        asked = job(classes=classes, data={"columns": columns, **data}).replace(model=model or {})
        built, like = asked.model.build(asked.data), calibrated[classes]
        assert like.report["calibration"]
        weights = np.random.default_rng(0).normal(0, 0.3, built.initial().shape)
        if asked.data.interactions:
            weights = with_random_interactions(asked.data, weights)
        return Run(asked, built.state(weights), like.report, like.history)

    return make


def with_random_interactions(schema, parameters):
    """Every column takes part, and neighbouring bins are in different groups."""
    rng, shapes = np.random.default_rng(1), Interactions.shapes(schema)
    columns, groups = np.arange(shapes["columns"][0]), rng.integers(11, size=shapes["groups"])
    pairs, factors = rng.choice(columns, shapes["pairs"]), rng.uniform(-1, 1, shapes["factors"])
    chosen = Interactions(columns, groups, pairs, factors)
    return joined_parameters(split_parameters(schema, parameters)[0], chosen)


def operator_set():
    return {each.domain: each.version for each in onnx.load("model.onnx").opset_import}[""]


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        ({}, 2),
        ({"indicators": False}, 3),
        ({"kind": "additive"}, 3),
        ({"kind": "additive", "indicators": False}, 2),
        ({"kind": "pairs"}, 3),
        ({"kind": "pairs", "indicators": False}, 2),
        pytest.param({"kind": "mlp", "hidden": [4]}, 3, marks=pytest.mark.integration),
    ],
)
def test_every_kind_of_column_agrees_with_predict(with_random_weights, model, classes):
    rows = kinds.kinds_table(100).assign(usage=np.linspace(-5, 105, 100), stay=np.arange(100.0))
    days = ["2021-03-04", "9999-12-31", "9999-12-31T18:00", "9999-12-30", "NaT"]
    rows["left"] = np.array(days * 20, "datetime64[s]")
    rows.loc[:2, "drugs"] = ["unused;statin; Insulin;aspirin", "statin;statin;tea;", "tea"]
    rows.loc[98:, ["visits", "drugs", "code", "usage", "stay"]] = None
    run = with_random_weights(kinds.COLUMNS, model, classes)
    within = 1e-5 if "hidden" in model else 1e-9
    assert set(assert_agrees(run, rows, within)["prediction"]) <= set(CLASSES[classes])
    assert_agrees(run, rows[98:], within)
    assert operator_set() == 20


def test_a_file_without_lists_or_ranges_of_texts_needs_no_newer_runtime(with_random_weights):
    ranges = {
        "few": [{"min": 0, "max": 4}],
        "three": [3],
        "many": {"min": 2, "max": 9},
        "rest": "*",
    }
    run = with_random_weights(NUMBERS | {"count": {"from": "visits", "categories": ranges}})
    visits = [*np.arange(-9, 12, 0.5), np.nan]
    rows = pd.DataFrame({"visits": visits, "usage": 5.0, "left": pd.Timestamp(date(2021, 1, 1))})
    assert_agrees(run, rows)
    assert operator_set() == 17


@pytest.mark.parametrize(("decimal", "rest"), [(".", {}), (",", {"other": "*"})])
def test_ranges_of_codes_agree_with_predict(with_random_weights, decimal, rest):
    rng = np.random.default_rng(0)
    codes = [f"{n}{end}" for n in [*range(290), *range(1220, 1250)] for end in ("", ".9")] + [
        "008",
        "0",
        " 251 ",
        "250.",
    ]
    codes += [
        f"{a}{n:02}{end}"
        for a in "BCdE"
        for n in (0, 9, 10, 11, 12, 49, 50, 99)
        for end in ("", ".1", ".2", ".5", ".6", "3")
    ]
    codes += ["250.01", "250.13", "v45", "A+(B1", "ü1", "A*", "A1", "", "?", "C", "-5"]
    codes = [re.sub(r"^(\d+)\.", rf"\1{decimal}", code) for code in codes]
    lists = ["|".join(rng.choice(codes, rng.integers(5))) for _ in codes]
    columns = {
        "code": {"categories": GATHERED | rest},
        "codes": {"any_of": GATHERED | rest, "separator": "|", "at_most": 2},
    }
    run = with_random_weights(columns, decimal=decimal)
    assert_agrees(run, pd.DataFrame({"code": codes, "codes": lists}))


@pytest.mark.parametrize("separator", [" ", ", ", "\n", "、"])
def test_any_separator_agrees_with_predict(with_random_weights, separator):
    run = with_random_weights({"x": {"any_of": ["a", 1], "separator": separator, "at_most": 2}})
    lists = [["a", "1.0"], ["1", "", "A"], [], ["", ""], ["z", "NA"]]
    assert_agrees(run, pd.DataFrame({"x": list(map(separator.join, lists))}))


@pytest.mark.parametrize(
    "other",
    [
        {"any_of": [1], "separator": ";", "at_most": 1},
        {"min": 0, "max": 9, "unit": "days"},
        {"categories": {"one": "1*"}},
    ],
)
def test_a_column_that_no_one_input_can_serve_is_refused(with_random_weights, other):
    with pytest.raises(UserError, match="cannot export"):
        served(with_random_weights({"x": {"min": 0, "max": 9}, "other": other | {"from": "x"}}))
