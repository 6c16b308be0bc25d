"""Sets the probabilities, the AUC's interval and the warnings of small runs against new rows."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

_PUBLIC = dict.fromkeys(("adult", "heart", "credit-default", "income"), (500, 2000, 5000, 20_000))
_RARE = {"rare-0.05": (500, 2000, 5000), "rare-0.02": (5000, 50_000), "rare-0.002": (50_000,)}
CASES = _PUBLIC | _RARE
"""The numbers of rows that are drawn from each table. A made-up one is named for its positives."""
_FLOOR = 0.8
_MADE_UP_ROWS, _FEATURES, _MOST_TESTED = 400_000, 6, 200_000


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    settings = {"epsilon": (1.0, 8.0), "floor": (False, True), "seed": runner.seeds(5)}
    points = [
        point
        for name in names
        for point in grid(case=[name], rows=CASES[name][: 1 if runner.quick else None], **settings)
    ]
    trials = runner.sweep("calibration", _trial, points)
    figure, (axes,) = panels(1)
    for case, own in trials.groupby("case"):
        axes.scatter(own["positives"], own["ratio"], s=12, label=case)
    axes.set(xscale="log", xlabel="positive rows", ylabel="mean probability over their share")
    axes.legend()
    runner.draw("calibration", figure)
    trials = trials.assign(off=(trials["ratio"] - 1).abs())
    summary = trials.groupby(["case", "rows", "epsilon"], sort=False).agg(
        runs=("seed", "size"),
        mean_off=("off", "median"),
        gap=("gap", "mean"),
        covered=("covered", "sum"),
        width=("width", "median"),
        falsely_constant=("falsely_constant", "sum"),
    )
    return summary.round(3).reset_index()


def _trial(case: str, rows: int, epsilon: float, floor: bool, seed: int) -> Row:
    table = _synthetic(float(case.partition("-")[2])) if case in _RARE else tables.BY_NAME[case]()
    draw = np.random.default_rng([seed, rows, int(epsilon), floor])
    training = pd.concat(table.sites, ignore_index=True).sample(rows, random_state=draw)
    job = {
        "data": table.data,
        "privacy": {"epsilon": epsilon, "delta": 1e-5},
        "constraints": [raco.Recall(bound=_FLOOR, on="records")] if floor else [],
    }
    trained = raco.fit(job, training, seed=int(draw.integers(2**31)))
    test = table.test.head(_MOST_TESTED)
    exact, (low, high) = trained.evaluate(test), trained.report["auc"]["interval"] or (0, 1)
    share, flagged = (exact["classes"][1][key]["estimate"] for key in ("share", "predicted"))
    is_called_constant = any("is constant" in each for each in trained.report["warnings"])
    return {
        "positives": share * rows,
        "ratio": float(trained.risk(test).to_numpy().mean() / share),
        "gap": exact["calibration_error"]["estimate"],
        "covered": low <= exact["auc"]["estimate"] <= high,
        "width": high - low,
        "falsely_constant": is_called_constant and 0.02 < flagged < 0.98,
    }


@cache
def _synthetic(share: float) -> tables.Table:
    """Rows of a logistic model with an AUC of about 0.87, of which this share is positive."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(_MADE_UP_ROWS, _FEATURES))).add_prefix("x")
    logits = 1.7 * features.sum(axis=1) / np.sqrt(_FEATURES)
    logits += brentq(lambda shift: expit(logits + shift).mean() - share, -30, 30)
    rows = features.assign(y=(rng.random(_MADE_UP_ROWS) < expit(logits)).astype(int))
    columns = {name: {"min": -4, "max": 4} for name in features}
    data = {"label": "y", "classes": [0, 1], "columns": columns}
    return tables.Table(data, [rows[_MOST_TESTED:]], rows[:_MOST_TESTED])
