"""QOP: the default on real tables and awkward labels, the paper's comparison, and its two solvers.

The paper leaves out the noise on the output, which the product never does, and its baselines are
not in the product. So those two cases use the package's mathematics directly.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import flower_raco as raco
from flower_raco.core.base.arrays import Floats
from flower_raco.strategies.qop.published_noise import Assumptions, NoiseCalibration
from flower_raco.strategies.qop.solvers import (
    PerturbedObjective,
    Problem,
    Region,
    accelerated,
    last_iterate,
    squared_slope,
)
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

CASES = ("tables", "labels", "box", "solvers")
ROWS, FEATURES, ROW_NORM, EPSILON, DELTA, STEPS, CLIP = 300, 100, 5.0, 0.5, 0.01, 1_000, 1e4
SMOOTHNESS = FEATURES * ROW_NORM**2
_METHODS = ["LOP", "clipped LOP", "QOP", "the anchor alone"]
_NEW_ROWS = 100_000
_LABELS: dict[str, tuple[list[int], Callable[[Floats, Floats, Floats], Floats]]] = {
    "skewed": ([0, 50_000], lambda signal, error, _: np.exp(7 + 0.7 * signal + 0.7 * error)),
    "mostly zero": ([0, 50_000], lambda s, e, u: (s + e > 1.5) * np.exp(7 + 0.3 * s + 2 * u)),
    "spikes": ([0, 50_000], lambda s, e, u: np.where(u < 0.003, 40_000, 1_000 + 200 * (s + e))),
    "normal": ([0, 100], lambda signal, error, _: 50 + 7 * (signal + error)),
    "far and narrow": ([0, 10_000], lambda signal, error, _: 9_000 + 20 * (signal + error)),
    "noise": ([0, 100], lambda _, error, __: 50 + 10 * error),
}
"""Each label's range, and how it follows from a signal, an error and a uniform draw."""
_SETTINGS = [
    *(("skewed", rows, 1.0) for rows in (5_000, 1_000, 50_000)),
    ("skewed", 5_000, 8.0),
    *((label, 5_000, 1.0) for label in ("mostly zero", "spikes", "far and narrow", "normal")),
    ("normal", 50_000, 1.0),
    *(("noise", rows, 1.0) for rows in (300, 2_000)),
]


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    found = []
    if "tables" in names:
        points = grid(data=["adult"], sites=[1, 5], seed=runner.seeds(10))
        points += [] if runner.quick else grid(data=["hours"], sites=[5], seed=runner.seeds(10))
        trials = runner.sweep("qop-tables", _on_a_table, points).drop(columns="seed")
        long = trials.melt(["data", "sites"]).groupby(["data", "sites", "variable"])["value"]
        found += [long.agg(["mean", "min", "max"])]
    if "labels" in names:
        settings = _SETTINGS[:1] if runner.quick else _SETTINGS
        points = [
            point
            for label, rows, epsilon in settings
            for point in grid(label=[label], rows=[rows], epsilon=[epsilon], seed=runner.seeds(40))
        ]
        trials = runner.sweep("qop-labels", _on_a_label, points).drop(columns="seed")
        keys = ["label", "rows", "epsilon"]
        each = trials.melt(keys).astype({"value": float}).groupby([*keys, "variable"], sort=False)
        found += [each["value"].agg(["mean", "median", "min", "max"])]
    if "box" in names:
        boxes = np.logspace(-2, 3, 2 if runner.quick else 11).round(4).tolist()
        trials = runner.sweep("qop-box", _in_a_box, grid(box=boxes, seed=runner.seeds(10)))
        figure, (axes,) = panels(1)
        means = trials.groupby("box")[_METHODS].mean()
        means.plot(ax=axes, loglog=True, style=["o-", "s-", "o-", "k--"], markersize=4)
        axes.set(xlabel="half-width of the box", ylabel="half the mean squared error")
        runner.draw("qop", figure)
        ends = means.iloc[[0, len(means) // 2, -1]].reset_index()
        found += [ends.melt("box", value_name="mean").set_index(["variable", "box"])]
    if "solvers" in names:  # Times are never taken from an earlier run.
        times = runner.write("qop-solvers", pd.DataFrame(map(_timed, runner.seeds(10))))
        found += [times.agg(["mean", "min", "max"]).T]
    labelled = [
        table.set_axis([" ".join(map(str, np.atleast_1d(k))) for k in table.index])
        for table in found
    ]
    return pd.concat(labelled).dropna(how="all").round(4).reset_index(names="figure")


def linear_noise(gradient_bound: float) -> float:
    """Of linear objective perturbation, by Kifer, Smith and Thakurta."""
    return gradient_bound * math.sqrt(8 * math.log(2 / DELTA) + 4 * EPSILON) / EPSILON


def _on_a_table(data: str, sites: int, seed: int) -> Row:
    table = tables.BY_NAME[data]()
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "strategy": {"name": "qop"},
    }
    trained = raco.fit(job, table.sites, split=sites if len(table.sites) == 1 else None, seed=seed)
    found = trained.evaluate(table.test)
    if "rmse" not in found:
        return {"accuracy": found["accuracy"]["estimate"]}
    rows, label = pd.concat(table.sites), table.data["label"]
    inputs, tested = (
        np.c_[trained.encode(each), np.ones(len(each))] for each in (rows, table.test)
    )
    errors = tested @ np.linalg.lstsq(inputs, rows[label], rcond=1e-6)[0] - table.test[label]
    return {"error over least squares": found["rmse"]["estimate"] ** 2 / float(np.mean(errors**2))}


def _on_a_label(label: str, rows: int, epsilon: float, seed: int) -> Row:
    """A regression on six normal features, beside least squares without privacy on all the rows."""
    rng, (ends, made_from) = np.random.default_rng(seed), _LABELS[label]
    count = rows + _NEW_ROWS
    features = rng.normal(size=(count, 6)).clip(-4, 4)
    labels = made_from(features.sum(axis=1) / 6**0.5, rng.normal(size=count), rng.random(count))
    labels = labels.clip(ends[0], ends[1])
    frame = pd.DataFrame(features[:rows]).add_prefix("x")
    data = {"label": "y", "range": ends, "columns": {c: {"min": -4, "max": 4} for c in frame}}
    job = {"data": data, "privacy": {"epsilon": epsilon, "delta": 1e-5}}
    trained = raco.fit(job, frame.assign(y=labels[:rows]), seed=seed)
    weights = np.delete(trained.parameters[0], list(trained.job.data.indicators.values()))
    inputs = np.c_[features / 4, np.ones(count)]

    def error_of(parameters: Floats) -> float:
        return float(np.mean(((inputs[rows:] @ parameters).clip(*ends) - labels[rows:]) ** 2))

    error, variance = error_of(weights), float(labels[rows:].var())
    fit, rmse = trained.report["r_squared"], trained.report["rmse"]
    plain = error_of(np.linalg.lstsq(inputs[:rows], labels[:rows])[0])
    return {
        "R squared": 1 - error / variance,
        "of least squares": 1 - plain / variance,
        "estimate": fit["estimate"],
        "low": fit["interval"][0],
        "high": fit["interval"][1],
        "covered": fit["interval"][0] <= 1 - error / variance <= fit["interval"][1],
        "RMSE covered": rmse["interval"][0] <= math.sqrt(error) <= rmse["interval"][1],
    }


def _papers_objective(box: float, rng: np.random.Generator) -> PerturbedObjective:
    inputs, truth = rng.normal(size=(ROWS, FEATURES)), rng.normal(size=FEATURES)
    inputs *= ROW_NORM / np.linalg.norm(inputs, axis=1, keepdims=True)
    noise = NoiseCalibration(
        Assumptions(FEATURES, SMOOTHNESS), 200, (EPSILON, 0), (DELTA / 2, 0, DELTA / 2, 0)
    )
    factor, ones = rng.normal(size=(FEATURES, noise.columns)), np.ones(FEATURES)
    curvature, anchor = noise.variance * factor @ factor.T, truth + 0.1 * rng.normal(size=FEATURES)
    region = Region(ones, -box * ones, box * ones)
    return PerturbedObjective(inputs, inputs @ truth, squared_slope, curvature, anchor, region)


def _in_a_box(box: float, seed: int) -> Row:
    rng = np.random.default_rng(seed)
    quadratic, ridge = _papers_objective(box, rng), 2 * SMOOTHNESS / EPSILON

    def linear(gradient_bound: float) -> PerturbedObjective:
        """A ridge and a random slope are a ridge about a random centre."""
        centre = -linear_noise(gradient_bound) * rng.normal(size=FEATURES) / ridge
        return replace(quadratic, curvature=ridge * np.eye(FEATURES), anchor=centre)

    def clipped_slope(scores: Floats, targets: Floats) -> Floats:
        return np.clip(scores - targets, -CLIP / ROW_NORM, CLIP / ROW_NORM)

    longest = (box * FEATURES * ROW_NORM + quadratic.targets.max()) * ROW_NORM * FEATURES**0.5
    objectives = linear(longest), replace(linear(CLIP), slope=clipped_slope), quadratic
    drawn = rng.integers(ROWS, size=STEPS)
    solutions = [last_iterate(each.by_stotos(drawn, ROWS * SMOOTHNESS)) for each in objectives]
    solutions += [quadratic.region.project(quadratic.anchor)]
    risks = [float(np.mean((quadratic.inputs @ s - quadratic.targets) ** 2) / 2) for s in solutions]
    return dict(zip(_METHODS, risks, strict=True))


def _timed(seed: int, distance: float = 1e-3) -> Row:
    """How long each takes to come within the distance of the minimum, eigenvalues included."""
    rng = np.random.default_rng(seed)
    objective, losses = _papers_objective(10.0, rng), ROWS * SMOOTHNESS

    def by_acceleration() -> Iterator[Floats]:
        least, *_, most = np.linalg.eigvalsh(objective.curvature)
        problem = Problem(objective.gradient, objective.region, least, losses + most)
        return accelerated(problem, np.zeros(FEATURES))

    minimum, times = last_iterate(by_acceleration(), 2_000), {}
    by_stotos = partial(objective.by_stotos, rng.integers(ROWS, size=200_000), losses)
    for name, solver in (("accelerated ms", by_acceleration), ("StoTOS ms", by_stotos)):
        steps = next(
            n for n, point in enumerate(solver(), 1) if math.dist(point, minimum) < distance
        )
        start = time.perf_counter()
        last_iterate(solver(), steps)
        times[name] = 1000 * (time.perf_counter() - start)
    return times
