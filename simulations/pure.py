"""What a delta of zero costs, beside the usual delta. The pure folder's model is tested."""

from typing import NamedTuple

import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid


class Task(NamedTuple):
    table: str
    rows: int | None = None
    constraint: Row | None = None
    kind: str = "linear"


_FLOOR = {"kind": "recall", "bound": 0.8}
CASES = {
    "adult": Task("adult"),
    "adult-additive": Task("adult", kind="additive"),
    "adult-5000": Task("adult", 5_000),
    "adult-500": Task("adult", 500),
    "adult-parity": Task("adult", None, {"kind": "demographic_parity", "by": "sex", "bound": 0.05}),
    "heart-recall": Task("heart", None, _FLOOR),
    "heart-20000-recall": Task("heart", 20_000, _FLOOR),
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(case=names, delta=[0.0, 1e-5], seed=runner.seeds(20))
    trials = runner.sweep("pure", _trial, points).drop(columns="seed")
    return trials.groupby(["case", "delta"], sort=False).mean().round(3).reset_index()


def _trial(case: str, delta: float, seed: int) -> Row:
    task = CASES[case]
    table = tables.BY_NAME[task.table]()
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": delta},
        "constraints": [task.constraint] if task.constraint else [],
        "model": {"kind": task.kind},
    }
    rows = table.sites[0].sample(task.rows or len(table.sites[0]), random_state=seed)
    trained = raco.fit(job, rows, seed=seed)
    published = trained.pure or trained
    tested = published.evaluate(table.test)
    found = {
        "noise_factor": trained.report["pure"]["noise_factor"] if trained.pure else 1.0,
        "accuracy": tested["accuracy"]["estimate"],
        "auc": tested["auc"]["estimate"],
    }
    for result, claimed in zip(tested["constraints"], published.report["constraints"], strict=True):
        excess = (result["estimate"] - result["bound"]) * (
            1 if result["limit"] == "at most" else -1
        )
        found |= {
            "figure": result["estimate"],
            "within": float(excess <= 0),
            "met": float(claimed["verdict"] == "met"),
        }
    return found
