"""Columns that a job declares monotone, in training and in everything that builds on a run."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from sklearn.isotonic import isotonic_regression

import flower_raco
from flower_raco import DataWarning, Job, RaCOClassifier, UserError, adapt, fit
from flower_raco.strategies.monotone import MonotoneProjection

from helpers import PARITY, stop_after

NO_NOISE = {"epsilon": float("inf"), "delta": 1e-5}
GRADES = ["a", "b", "c", "never", "d"]
COLUMNS = {
    "x": {"min": -2, "max": 2, "special": [-9], "monotone": "increasing"},
    "grade": {"categories": GRADES, "monotone": "decreasing"},
    "day": {"min": "2020-01-01", "max": "2020-12-31", "monotone": "increasing"},
    "sex": {"categories": ["F", "M"]},
}
RISING = {
    "x": np.linspace(-2.5, 2.5, 101),
    "grade": GRADES[::-1],
    "day": pd.date_range("2020-01-01", "2020-12-31", freq="10D").strftime("%Y-%m-%d"),
}


def table(rows=3000, seed=0):
    """The truth breaks every declared order. Blanks and the code -9 have the highest risk."""
    rng = np.random.default_rng(seed)
    sex, grade, day = rng.choice(["F", "M"], rows), rng.integers(4, size=rows), rng.random(rows)
    x = rng.uniform(-2, 2, rows) + 0.3 * (sex == "M")
    logit = x + 2 * np.sin(3 * x) + np.array([1.5, -1, 0.5, -1.5])[grade] - 2 * day + (sex == "M")
    kind = rng.choice(3, rows, p=[0.8, 0.1, 0.1])
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta((365 * day).astype(int), "D")
    columns = {
        "x": np.choose(kind, [x, np.nan, -9]),
        "grade": np.array(["a", "b", "c", "d"])[grade],
        "day": days.strftime("%Y-%m-%d"),
        "sex": sex,
    }
    return pd.DataFrame(columns).assign(y=1 * (np.where(kind, 4, logit) > rng.logistic(size=rows)))


def job(kind="additive", columns=COLUMNS, data=None, **sections):
    return {
        "data": {"label": "y", "classes": [0, 1], "columns": columns, **(data or {})},
        "privacy": {"epsilon": 2.0, "delta": 1e-5},
        "model": {"kind": kind},
        "strategy": {"steps": 6},
    } | sections


FREE = {name: {k: v for k, v in c.items() if k != "monotone"} for name, c in COLUMNS.items()}


def reversed_in(run):
    """Return the columns along which the probability ever falls, with no tolerance."""
    base = {"x": 0.3, "grade": "b", "day": "2020-06-01", "sex": "F"}
    grids = {name: pd.DataFrame(base | {name: values}) for name, values in RISING.items()}
    return {n for n, rows in grids.items() if (run.predict(rows)["probability_1"].diff() < 0).any()}


@pytest.fixture(scope="module")
def free():
    return fit(job(columns=FREE), table(), seed=0)


@pytest.fixture(scope="module")
def ordered():
    return fit(job(constraints=[PARITY], strategy={}), table(), seed=0)


def test_the_order_holds_where_the_data_break_it(free, ordered):
    assert reversed_in(free) == set(RISING)
    assert not reversed_in(ordered)
    assert ordered.evaluate(table(seed=1))["constraints"][0]["estimate"] < PARITY["bound"]


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        ("linear", {}),
        ("additive", {"optimizer": "adam"}),
        ("additive", {"name": "adaptive-clipping"}),
        ("additive", {"variant": "published"}),
    ],
)
def test_every_kind_of_descent_keeps_the_order(kind, strategy):
    asked = job(kind, strategy={"steps": 6, "sample_rate": 1.0, **strategy}, privacy=NO_NOISE)
    assert not reversed_in(fit(asked, table(500)))


def test_blanks_and_special_values_are_outside_the_order():
    effects = fit(job(), table(), seed=0).effects().query("column == 'x'")["effect"].to_numpy()
    assert effects[-2:].min() > effects[:-2].max() + 0.5


def test_the_evaluation_counts_the_predictions_of_the_ordered_model():
    rows = table(1000)
    run = fit(job(privacy=NO_NOISE), rows)
    accuracy = (run.predict(rows)["prediction"] == rows["y"]).mean()
    assert run.report["accuracy"]["estimate"] == pytest.approx(accuracy, abs=1e-6)


def test_without_noise_the_probabilities_are_the_isotonic_regression():
    counts, positives = np.array([800, 200, 600, 400]), np.array([160, 120, 240, 320])
    labels = np.concatenate([np.arange(n) < k for n, k in zip(counts, positives, strict=True)])
    rows = pd.DataFrame({"grade": np.repeat(list("abcd"), counts), "y": 1 * labels})
    columns = {"grade": {"categories": list("abcd"), "monotone": "increasing"}}
    run = fit(job("linear", columns, privacy=NO_NOISE, strategy={}), rows)
    scores = run.predict(pd.DataFrame({"grade": list("abcd")}), scores=True)["score_1"]
    expected = isotonic_regression(positives / counts, sample_weight=counts)
    assert scores.tolist() == pytest.approx(expected, abs=0.01)


def test_the_projection_is_the_nearest_model_in_the_whitened_space():
    schema = Job(**job(columns={"grade": COLUMNS["grade"], "sex": COLUMNS["sex"]})).data
    rng = np.random.default_rng(0)
    whitening, start = np.eye(10) + 0.3 * rng.normal(size=(10, 10)), rng.normal(size=10)
    falls = {"type": "ineq", "fun": lambda move: -np.diff((start + whitening @ move)[:5])}
    move = minimize(lambda move: move @ move, np.zeros(10), constraints=falls, tol=1e-12).x
    assert np.abs(move).max() > 0.1
    nearest = MonotoneProjection(schema, whitening).nearest(start)
    assert nearest == pytest.approx(start + whitening @ move, abs=1e-5)


def test_an_unused_category_gives_way_to_its_neighbours():
    schema = Job(**job(columns={"grade": COLUMNS["grade"]})).data
    projection = MonotoneProjection(schema, unused=np.array([0, 3]))
    weights = projection.exact(projection.nearest(np.array([0.0, 3, 2, 9, 1, 7, 5])))
    assert weights.tolist() == pytest.approx([3, 3, 2, 2, 1, 7, 5])


def test_a_warm_start_from_a_free_model_is_put_in_order(free):
    assert not reversed_in(fit(job(), table(300, seed=1), start=free, seed=0))


@pytest.mark.parametrize("constraints", [[], [PARITY]])
def test_adapting_keeps_the_order(constraints):
    shared = fit(job(constraints=constraints), table(1000), seed=0)
    own = table(300, seed=1).query("grade != 'c'")
    adapted = adapt(shared, own.assign(y=np.where(own["x"] > 1, 0, own["y"])))
    assert not np.allclose(adapted.parameters, shared.parameters)
    assert not reversed_in(adapted)


def test_every_point_of_a_frontier_keeps_the_order_and_has_its_own_bands():
    run = flower_raco.frontier(job(constraints=[PARITY]), table(1000), bounds=[0.05], seed=0)
    assert [reversed_in(point) for point in run.points.values()] == [set(), set()]
    first, second = (point.report["effect_noise"] for point in run.points.values())
    assert first != second


def test_a_resumed_run_has_the_same_model_and_bands(tmp_path):
    whole = fit(job(), table(500), seed=0)
    with pytest.raises(KeyboardInterrupt):
        fit(job(), table(500), seed=0, out=tmp_path, progress=stop_after(4))
    resumed = fit(job(), table(500), seed=0, out=tmp_path, resume=True)
    pd.testing.assert_frame_equal(resumed.effects(), whole.effects())


def test_a_validation_says_that_it_cannot_check_an_order(free):
    with pytest.warns(DataWarning, match="cannot check whether this model is monotone in 'day'"):
        flower_raco.validate(job(), table(300), run=free, seed=0)


def test_the_classifier_takes_monotone_features():
    rows = table(500).dropna().query("x > -9")
    settings = {"bounds": (-2, 2), "classes": [0, 1], "strategy": {"steps": 3}, "random_state": 0}
    grid = pd.DataFrame({"x": [-2.0, 2.0]})
    for direction, is_rising in (("increasing", True), ("decreasing", False)):
        model = RaCOClassifier(monotone={"x": direction}, **settings).fit(rows[["x"]], rows["y"])
        low, high = model.predict_proba(grid)[:, 1]
        assert (high > low) == is_rising


UP = {"monotone": "increasing"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (job("mlp"), "needs a linear or an additive model"),
        (job(strategy={"name": "qop"}), "cannot be kept by qop"),
        (job(data={"classes": [], "range": [0, 1]}, strategy={}), "not in a regression"),
        (job(data={"classes": [0, 1, 2]}), "needs two classes"),
        (job(columns={"x": FREE["x"] | {"monotone": "up"}}), "'increasing' or 'decreasing'"),
        (job(columns={"sex": FREE["sex"] | UP | {"feature": False}}), "has feature = false"),
        (job(columns=COLUMNS | {"band": {"from": "x", "bands": [0]}}), "same cells as 'x'"),
        (job(columns={"x": {"categories": list(range(1002)), **UP}}), "the limit is 1,000"),
        (
            job(columns={"x": {"any_of": ["a"], "separator": ";", "at_most": 1, **UP}}),
            "only a number, a date or categories",
        ),
    ],
)
def test_what_cannot_be_kept_in_order_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        Job.checked(given, "the job")
