"""An MLP's verdicts on new records, from people set aside and from an allowance for overfitting."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import pandas as pd

import flower_raco as raco
from flower_raco.job import planning
from simulations import tables
from simulations.runner import Row, Runner, grid
from simulations.satisfaction import judged, mnist


class Case(NamedTuple):
    table: Callable[[], tables.Table]
    constraint: Any
    rows: int | None = None
    """How many rows to train on, if not all. The others then join the test rows."""


_MISSES = raco.FalseNegativeRate(bound=0.2)
CASES = {
    "adult-2000-misses": Case(tables.adult, _MISSES, 2_000),
    "adult-2000-parity": Case(tables.adult, raco.DemographicParity(by=("sex",), bound=0.1), 2_000),
    "adult-misses": Case(tables.adult, _MISSES),
    "adult-parity": Case(tables.adult, raco.DemographicParity(by=("sex",), bound=0.05)),
    "mnist-recall": Case(mnist, raco.Recall(bound=0.7)),
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    if runner.quick and names == list(CASES):
        names = names[:1]
    points = grid(case=names, seed=runner.seeds(10), set_aside=[True, False])
    trials = runner.sweep("set_aside", partial(_trial, runner.device), points)
    summary = trials.groupby(["case", "set_aside"]).agg(
        runs=("seed", "size"),
        accuracy=("accuracy", "mean"),
        within=("within", "sum"),
        met=("met", "sum"),
        missed=("missed", "sum"),
        falsely_met=("falsely_met", "sum"),
        covered=("covered", "sum"),
    )
    return summary.round(4).reset_index()


def _trial(device: str, case: str, seed: int, set_aside: bool) -> Row:
    asked = CASES[case]
    table = asked.table()
    training, test = table.sites, table.test
    if asked.rows:
        everyone = pd.concat([*training, test]).sample(frac=1, random_state=seed)
        training, test = [everyone[: asked.rows]], everyone[asked.rows :]
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": [asked.constraint],
        "model": {"kind": "mlp"},
    }
    # No setting turns it off, so the comparison is planned as a linear model's training is.
    with (
        nullcontext()
        if set_aside
        else patch.object(planning, "needs_evaluation_split", return_value=False)
    ):
        trained = raco.fit(job, training, seed=seed, device=device)
    tested = trained.evaluate(test)
    found = judged(trained, tested)
    return {
        "accuracy": tested["accuracy"]["estimate"],
        "missed": trained.report["constraints"][0]["verdict"] == "missed",
        "falsely_met": found["met"] and not found["within"],
        **found,
    }
