"""Trains on a small sample, and judges the bounds and intervals on all the table's other rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels
from simulations.satisfaction import judged


class Case(NamedTuple):
    table: Callable[[], tables.Table]
    model: str
    constraint: dict[str, Any]


_MISSES = {"kind": "false_negative_rate", "bound": 0.2}
CASES = {
    "adult-additive-misses": Case(tables.adult, "additive", _MISSES),
    "adult-additive-parity": Case(
        tables.adult, "additive", {"kind": "demographic_parity", "by": "sex", "bound": 0.1}
    ),
    "income-in-full-misses": Case(tables.acs_income_in_full, "linear", _MISSES),
}
_SETTINGS = (2_000, 3.0), (2_000, 30.0), (10_000, 1.0), (10_000, 30.0)
"""Rows and epsilon. A large epsilon leaves the model free to overfit."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = [
        point
        for rows, epsilon in _SETTINGS[: 1 if runner.quick else None]
        for point in grid(
            case=names,
            rows=[rows],
            epsilon=[epsilon],
            on=["records", "population"],
            seed=runner.seeds(10),
        )
    ]
    trials = runner.sweep("population", _trial, points)
    figure, (axes,) = panels(1)
    for on, own in trials.groupby("on"):
        axes.scatter(own["excess"], own["case"], s=12, alpha=0.5, label=f"on = {on}")
    axes.axvline(0, color="0.3", lw=1)
    axes.set_xlabel("figure on other rows less the bound")
    axes.legend()
    runner.draw("population", figure)
    summary = trials.groupby(["case", "rows", "epsilon", "on"]).agg(
        runs=("seed", "size"),
        accuracy=("accuracy", "mean"),
        within=("within", "sum"),
        met=("met", "sum"),
        falsely_met=("falsely_met", "sum"),
        covered=("covered", "sum"),
    )
    return summary.round(4).reset_index()


def _trial(case: str, rows: int, epsilon: float, on: str, seed: int) -> Row:
    asked, table = CASES[case], CASES[case].table()
    everyone = pd.concat([*table.sites, table.test]).sample(frac=1, random_state=seed)
    job = {
        "data": table.data,
        "privacy": {"epsilon": epsilon, "delta": 1e-5},
        "constraints": [asked.constraint | {"on": on}],
        "model": {"kind": asked.model},
    }
    trained = raco.fit(job, everyone[:rows], seed=seed)
    others = trained.evaluate(everyone[rows:])
    found = judged(trained, others)
    falsely_met = found["met"] and not found["within"]
    return {"accuracy": others["accuracy"]["estimate"], "falsely_met": falsely_met, **found}
