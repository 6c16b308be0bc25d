"""The paper's mechanism, its solvers, and the limits on where it runs."""

import json
import math
from pathlib import Path

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

from flower_raco import QOP, Job, Run, UserError, fit
from flower_raco.strategies.qop.published_noise import (
    Assumptions,
    NoiseCalibration,
    calibrate_perturbation,
)
from flower_raco.strategies.qop.solvers import (
    PerturbedObjective,
    Problem,
    Region,
    accelerated,
    last_iterate,
    logistic_slope,
    squared_slope,
)
from simulations.qop import linear_noise

from helpers import DeployedGrid, job, table

PUBLISHED = {"name": "qop", "variant": "published", "assume_interpolation": True}


@pytest.mark.parametrize(
    ("smoothness", "epsilon", "delta", "dimension", "columns", "expected"),
    [
        (1, 1, 5e-6, 2, 10, (0.242125882, 0.0413814201, 142.422823)),
        (1, 1, 5e-6, 12, 24, (0.29299475, 0.0337024132, 145.347279)),
        (1, 1, 5e-6, 12, 60, (8.03719946, 0.275024839, 16.1840451)),
        (1, 0.5, 0.005, 10, 20, (0.684833182, 0.0974235123, 114.975931)),
        (2500, 0.5, 0.005, 100, 200, (9.95625146, 0.151971032, 119478.954)),
        (1, 1, 5e-6, 200, 400, (18.732158, 0.14291171, 24.3145673)),
    ],
)
def test_the_golden_values(smoothness, epsilon, delta, dimension, columns, expected):
    found = NoiseCalibration(
        Assumptions(dimension, smoothness), columns, (epsilon, 0), (delta, 0, delta, 0)
    )
    assert (found.min_eigenvalue, found.quantile_band, found.variance) == pytest.approx(
        expected, rel=1e-6
    )


def test_the_golden_output_noise_and_linear_noise():
    found = NoiseCalibration(Assumptions(12, 1, 0.001, 0.001), 60, (0.5, 0.5), (2.5e-6,) * 4)
    assert (found.max_eigenvalue, found.output_sigma) == pytest.approx(
        (269.746690, 0.7680735), rel=1e-6
    )
    assert linear_noise(1) == pytest.approx(13.3246447, rel=1e-6)


@pytest.mark.parametrize(("dimension", "columns"), [(2000, 6000), (1, 5000), (2000, 2002)])
def test_the_quantile_holds_where_a_direct_formula_overflows(dimension, columns):
    noise = NoiseCalibration(Assumptions(dimension, 1), columns, (1, 0), (1e-6, 0, 1e-6, 0))
    least = noise.min_eigenvalue
    k, gamma = mpmath.mpf(columns - dimension + 1) / 2, mpmath.gamma
    a = gamma(0.5) * gamma((columns + 1) / 2) / (gamma(dimension / 2) * gamma(k + 0.5))
    assert float(a * mpmath.gammainc(k, 0, least / 2, regularized=True)) == pytest.approx(
        1e-6, rel=1e-6
    )


@pytest.mark.parametrize(("inexact", "epsilon"), [(0.0, 1.0), (1e-3, 1.0), (1e-3, 8.0)])
def test_the_optimised_splits_add_up_and_beat_even_ones(inexact, epsilon):
    assumed = Assumptions(12, 1, inexact, inexact)
    found = calibrate_perturbation(assumed, epsilon, 1e-5, 300, 0.0, 10.0)
    assert (sum(found.epsilons), sum(found.deltas)) == pytest.approx((epsilon, 1e-5))
    assert found.epsilons[1] <= 1
    if inexact:
        assert (
            found.output_sigma
            < NoiseCalibration(assumed, 60, (0.5, 0.5), (2.5e-6,) * 4).output_sigma / 2
        )
    else:
        even = [NoiseCalibration(assumed, m, (1, 0), (5e-6, 0, 5e-6, 0)) for m in range(14, 200)]
        assert found.variance * found.columns < min(e.variance * e.columns for e in even)


@pytest.mark.parametrize("slope", [squared_slope, logistic_slope])
def test_both_solvers_agree_with_scipy_and_the_certificate_holds(slope):
    rng, ones = np.random.default_rng(0), np.ones(6)
    inputs, factor = rng.uniform(-1, 1, (30, 6)), 3 * rng.normal(size=(6, 14))
    targets, anchor = rng.integers(2, size=30).astype(float), np.array([2, -2, 0, 0, 0.5, -0.3])
    region = Region(40 * ones, -ones, ones)
    objective = PerturbedObjective(inputs, targets, slope, factor @ factor.T, anchor, region)

    def value(point):
        scores = inputs @ point
        losses = (
            (scores - targets) ** 2 / 2
            if slope is squared_slope
            else np.logaddexp(0, scores) - targets * scores
        )
        return losses.sum() + np.sum((factor.T @ (point - anchor)) ** 2) / 2

    split = minimize(
        lambda p: value(p[:6] - p[6:]) + 40 * p.sum(), np.zeros(12), bounds=[(0, 1)] * 12, tol=1e-15
    )
    expected = split.x[:6] - split.x[6:]
    assert {0, 1} <= set(np.abs(expected).round(6))
    least, *_, most = np.linalg.eigvalsh(objective.curvature)
    problem = Problem(objective.gradient, region, least, most + 30 * 6)
    for tolerance in (1.0, 1e-3, 1e-12):
        found = last_iterate(accelerated(problem, -ones), problem.steps_for(tolerance))
        assert (
            value(found) + 40 * np.abs(found).sum() - split.fun
            <= min(tolerance, problem.gap(found)) + 1e-9
        )
    assert problem.gap(found) < 1e-10 < 1 < problem.gap(ones / 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    stochastic = last_iterate(objective.by_stotos(rng.integers(30, size=20_000), 30 * 6))
    np.testing.assert_allclose(stochastic, expected, atol=0.02)


def on_a_line(rows, **settings):
    data = {"label": "y", "range": [-5, 5], "columns": {"x": {"min": -1, "max": 1}}, "rows": rows}
    asked = Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}, strategy=PUBLISHED | settings)
    return asked, pd.DataFrame({"x": (x := np.linspace(-1, 1, rows)), "y": 3 * x + 1})


@pytest.mark.parametrize(
    "settings", [{}, {"solver": "stotos", "steps": 5000, "tolerance": 1e-5, "l1": 1.0}]
)
def test_the_exact_mechanism_is_pulled_a_little_towards_its_anchor(settings):
    run = fit(*on_a_line(50_000, anchor_distance=0.0, **settings), seed=0)
    assert (run.report["releases"][0]["output_noise"] > 0) == bool(settings)
    assert 2.5 < run.state["weight"].item() < 2.99
    assert ("StoTOS" in run.report["conditions"][-1]) == bool(settings)


def test_the_inexact_mechanism_adds_its_stated_noise():
    asked, rows = on_a_line(10, anchor_distance=0.01, tolerance=1e-6)
    runs = [fit(asked, rows, seed=seed) for seed in range(40)]
    spread = np.sqrt(np.mean([run.parameters**2 for run in runs]))
    assert spread == pytest.approx(runs[0].report["releases"][0]["output_noise"], rel=0.25)


def test_its_epsilon_is_labelled_conditional_wherever_it_is_shown(cli):
    Path("job.toml").write_text(job(data={"rows": 500}, strategy=PUBLISHED).to_toml())
    table(500).to_csv("a.csv", index=False)
    shown = [cli("plan", "job.toml").out, cli("train", "job.toml", "a.csv", "--out", "run").out]
    run = Run.load("run")
    for text in [*shown, Path("run/report.html").read_text(), repr(run), run._repr_html_()]:
        assert text.count("epsilon 1,") == text.count("CONDITIONAL epsilon 1,") > 0
    assert (
        run.report["conditional"]
        is json.loads(cli("plan", "job.toml", "--json").out)["conditional"]
        is True
    )
    assert math.isfinite(run.evaluate("a.csv")["accuracy"]["estimate"])


def test_it_runs_only_when_asked_for_and_for_one_data_owner(cli, paths):
    with pytest.raises(UserError, match="assume_interpolation = true"):
        job(data={"rows": 500}, strategy=PUBLISHED | {"assume_interpolation": False})
    asked, rows = job(data={"rows": 500}, strategy=PUBLISHED), table(500)
    cli("site", "ledger", "budget.sqlite", "--new", "--epsilon", 9)
    for refused in (
        lambda: fit(asked, rows, split=2),
        lambda: fit(asked, rows, ledger="budget.sqlite"),
        lambda: QOP.from_job(asked.replace(federation={"sites": 3})).start(DeployedGrid(paths)),
    ):
        with pytest.raises(UserError, match="only in one process"):
            refused()
    with pytest.raises(UserError, match=r"more than data\.rows"):
        fit(asked, table(501))
