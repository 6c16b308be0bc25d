"""How often retraining keeps the top reason on credit default, and what monotone delays cost."""

from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

DELAYS = [f"PAY_{month}" for month in (0, 2, 3, 4, 5, 6)]
CASES: dict[str, dict[str, Any]] = {
    "numbers": {"min": -2, "max": 8},
    "categories": {"categories": list(range(-2, 9))},
}
"""The two ways to declare the months by which a repayment is late."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(delays=names, model=["additive", "linear"], monotone=[False, True])
    seeds = range(max(len(runner.seeds(10)), 2))
    summary = runner.sweep("reasons", partial(_trial, runner.quick, seeds), points)
    figure, (axes,) = panels(1)
    table = summary.pivot(index=["delays", "model"], columns="monotone", values="same_reason")
    table.plot.bar(ax=axes, rot=0, ylabel="same top reason", ylim=(0, 1))
    runner.draw("reasons", figure)
    return summary.round(4)


def _trial(quick: bool, seeds: range, delays: str, model: str, monotone: bool) -> Row:
    table = tables.credit_default()
    declared = CASES[delays] | ({"monotone": "increasing"} if monotone else {})
    data = table.data | {"columns": table.data["columns"] | dict.fromkeys(DELAYS, declared)}
    job = {"data": data, "privacy": {"epsilon": 1.0, "delta": 1e-5}, "model": {"kind": model}}
    training, truth = table.sites[0][: 5_000 if quick else None], table.test[data["label"]]
    results = [raco.fit(job, training, seed=s).predict(table.test, reasons=1) for s in seeds]
    same = [
        (one["reason_1"] == other["reason_1"])[one["prediction"] + other["prediction"] == 2].mean()
        for one, other in combinations(results, 2)
    ]
    return {
        "auc": np.mean([roc_auc_score(truth, each["probability_1"]) for each in results]),
        "same_reason": np.mean(same),
        "worst_pair": np.min(same),
    }
