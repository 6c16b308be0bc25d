"""A regression on awkward labels: what it learns, and whether its metrics hold on new rows."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, root_mean_squared_error

from flower_raco import Run, fit
from flower_raco.core.records.encoding import encode
from flower_raco.core.statistics.regression import SquaredErrors
from flower_raco.strategies.qop.counts import occupied, total_of
from flower_raco.strategies.qop.evaluation import evaluation_broadcast

from helpers import job, stop_after, table

pytestmark = pytest.mark.filterwarnings("ignore:.*a sliver of its bounds")

NAMES = ["a", "b", "c"]
LABELS = {
    "plain": ([0, 100], lambda signal, error, _: 50 + 7 * signal + 7 * error),
    "noise": ([0, 100], lambda _, error, __: 50 + 10 * error),
    "skewed": ([0, 50_000], lambda signal, error, _: np.exp(7 + 0.7 * signal + 0.7 * error)),
    "mostly zero": ([0, 50_000], lambda signal, error, u: (signal + error > 1) * 2000 * u),
    "far": ([0, 10_000], lambda signal, error, _: 9000 + 20 * signal + 20 * error),
    "too wide": ([-1e6, 1e6], lambda signal, error, _: signal + error),
    "spikes": ([0, 50_000], lambda s, e, u: np.where(u < 0.002, 50_000, 1000 + 200 * (s + e))),
}


def rows_of(kind, count, seed):
    rng = np.random.default_rng(seed)
    (low, high), label = LABELS[kind]
    features = rng.normal(size=(count, 3))
    labels = label(features.sum(axis=1) / 3**0.5, rng.normal(size=count), rng.random(count))
    return pd.DataFrame(features, columns=NAMES).assign(y=labels.clip(low, high))


def job_of(kind, epsilon=1.0, **strategy):
    columns = {name: {"min": -4, "max": 4} for name in NAMES}
    data = {"label": "y", "range": LABELS[kind][0], "columns": columns}
    return {"data": data, "privacy": {"epsilon": epsilon, "delta": 1e-5}, "strategy": strategy}


def true_metrics(run, new):
    weights = run.state["weight"][0, ::2]  # Each is followed by its indicator's.
    predicted = (run.state["bias"] + new[NAMES].clip(-4, 4) / 4 @ weights).to_numpy()
    predicted = predicted.clip(*run.job.data.range)
    rmse = root_mean_squared_error(new["y"], predicted)
    return {"r_squared": r2_score(new["y"], predicted), "rmse": rmse}


def misses(run, truth):
    ends = {name: run.report[name]["interval"] for name in truth}
    return sum(not ends[name][0] <= value <= ends[name][1] for name, value in truth.items())


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.integration
def test_it_learns_what_there_is_and_its_intervals_hold(kind):
    new, missed, reached = rows_of(kind, 50_000, 99), 0, []
    for seed in range(5):
        run = fit(job_of(kind), rows_of(kind, 4000, seed), seed=seed)
        truth = true_metrics(run, new)
        missed += misses(run, truth)
        reached.append(truth["r_squared"])
    best = LinearRegression().fit(new[NAMES], new["y"]).score(new[NAMES], new["y"])
    assert missed <= 1
    assert np.median(reached) >= 0.85 * best - 0.005


def test_on_a_large_table_the_intervals_are_narrow():
    run = fit(job_of("plain", epsilon=3.0), rows_of("plain", 50_000, 0), seed=0)
    truth = true_metrics(run, rows_of("plain", 200_000, 1))
    assert (misses(run, truth), run.report["warnings"]) == (0, [])
    assert run.report["r_squared"]["estimate"] == pytest.approx(truth["r_squared"], abs=0.02)
    assert np.ptp(run.report["r_squared"]["interval"]) < 0.1
    assert np.ptp(run.report["rmse"]["interval"]) < 0.1 * truth["rmse"]


def test_noise_gives_the_mean_and_says_so():
    runs = [fit(job_of("noise"), rows_of("noise", 2000, seed), seed=seed) for seed in range(6)]
    constant = [run for run in runs if not run.state["weight"].any()]
    assert len(constant) >= 4
    for run in constant:
        assert run.state["bias"] == pytest.approx(50, abs=1.5)
        assert run.report["r_squared"]["interval"][1] <= 0.001
        assert "predicts the mean" in run.report["warnings"][0]


def test_the_evaluation_gives_up_an_anchor_that_is_worse_than_the_mean(tmp_path):
    reversed_rows = rows_of("plain", 2000, 0).assign(y=lambda rows: 100 - rows["y"])
    fit(job_of("plain", math.inf), reversed_rows, out=tmp_path / "anchor")
    stuck = job_of("plain", anchor=str(tmp_path / "anchor"), residual_bound=0.01)
    run = fit(stuck, rows_of("plain", 4000, 1), seed=0)
    assert not run.state["weight"].any()
    assert not misses(run, true_metrics(run, rows_of("plain", 50_000, 2)))


def test_a_run_that_stops_after_every_round_ends_as_one_that_does_not(tmp_path):
    given, options = (job_of("skewed"), rows_of("skewed", 3000, 0)), {"out": tmp_path, "seed": 0}
    for rounds in (1, 2, 3):
        with pytest.raises(KeyboardInterrupt):
            fit(*given, progress=stop_after(rounds), resume=rounds > 1, **options)
    resumed, whole = fit(*given, resume=True, **options), fit(*given, seed=0)
    np.testing.assert_array_equal(resumed.parameters, whole.parameters)
    assert resumed.report["r_squared"] == whole.report["r_squared"]


def test_a_range_that_is_too_wide_is_named_as_the_cause_of_wide_intervals():
    run = fit(job_of("too wide"), rows_of("too wide", 4000, 0), seed=0)
    assert run.report["rmse"]["estimate"] == pytest.approx(1, rel=0.2)
    assert "Declare a narrower range" in run.report["warnings"][0]


@pytest.mark.parametrize("epsilon", [0.3, math.inf])
@pytest.mark.parametrize("count", [1, 5, 500])
def test_a_constant_label_and_a_handful_of_rows_give_a_whole_run(tmp_path, count, epsilon):
    rows = rows_of("plain", count, 0).assign(y=37.0)
    fit(job_of("plain", epsilon), rows, out=tmp_path / "run", seed=0)
    run = Run.load(tmp_path / "run")
    error = root_mean_squared_error(rows["y"], run.predict(rows)["prediction"])
    assert error <= run.report["rmse"]["interval"][1] + 1e-6
    assert "1000000" not in repr(run)
    assert json.dumps(run.report, allow_nan=False)


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_no_row_has_an_error_or_a_gain_beyond_the_ends_of_the_histograms(kind):
    schema = job(data={"classes": [], "range": [-50, 50]}).replace(model={"kind": kind}).data
    rng = np.random.default_rng(0)
    rows = table(3000).assign(score=rng.uniform(-5, 5, 3000), y=rng.choice([-50, 50], 3000))
    inputs = encode(
        rows.mask(rng.random(rows.shape) < [0.1, 0.1, 0.1, 0.1, 0]), schema
    ).inputs.dense()
    for _ in range(20):
        parameters, centre = rng.normal(0, 4, (1, schema.width)), rng.uniform(-50, 50)
        asked = evaluation_broadcast(parameters, centre, 1.0, schema)
        errors = (rows["y"] - (inputs @ parameters[0]).clip(-50, 50)) ** 2
        gains = ((rows["y"] - centre) ** 2 - errors) * (1 - 1e-12)
        assert errors.max() * (1 - 1e-12) <= asked.arguments["largest_error"] ** 2
        assert (
            -(asked.arguments["largest_loss"] ** 2)
            <= gains.min()
            <= gains.max()
            <= asked.arguments["largest_gain"] ** 2
        )


def test_noise_alone_seldom_marks_a_knot_and_thin_crowds_are_found():
    rng = np.random.default_rng(0)
    assert sum(occupied(rng.normal(size=50), 1.0).any() for _ in range(300)) <= 4
    thin = np.zeros(50)
    thin[20:28] = 2.5
    assert sum(occupied(thin + rng.normal(size=50), 1.0)[20:28].any() for _ in range(50)) >= 48


@pytest.mark.parametrize("sigma", [0.0, 8.0])
@pytest.mark.parametrize("hidden", [0, 2, 12])
def test_a_total_is_covered_also_where_a_few_people_at_the_end_make_most_of_it(sigma, hidden):
    rng, grid, people, missed = np.random.default_rng(hidden), SquaredErrors.grid, 1000, 0
    for _ in range(100):
        values = np.where(rng.random(people) < hidden / people, 1, rng.exponential(1e-4, people))
        counts = grid.counts(values, np.ones(people)) / 2**32 + rng.normal(0, sigma, 49)
        found = total_of(counts, grid.knots, sigma)
        missed += not found.low <= hidden + (people - hidden) * 1e-4 <= found.high
    assert missed <= 10
