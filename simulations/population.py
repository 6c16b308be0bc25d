"""Trains on a sample, and judges the verdicts and intervals on all the table's other rows."""

from collections.abc import Callable
from functools import cache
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
    rows: tuple[int, ...] = (2_000, 10_000, 50_000)


def _income() -> tables.Table:
    return tables.acs_income("PA VA WA")


def _misses(bound: float) -> dict[str, Any]:
    return {"kind": "false_negative_rate", "bound": bound}


def _gap(kind: str, by: str, bound: float) -> dict[str, Any]:
    return {"kind": kind, "by": by, "bound": bound}


_SMALLER, _SMALLEST = (2_000, 5_000, 15_000), (2_000, 5_000, 10_000)
"""The samples of tables that have too few rows for the usual ones."""
CASES = {
    "adult-additive-misses": Case(tables.adult, "additive", _misses(0.2), _SMALLER),
    "adult-parity": Case(tables.adult, "linear", _gap("demographic_parity", "sex", 0.05), _SMALLER),
    "credit-misses": Case(tables.credit_default, "linear", _misses(0.3), _SMALLER),
    "credit-precision": Case(
        tables.credit_default, "linear", {"kind": "precision", "bound": 0.65}, _SMALLER
    ),
    "employment-misses": Case(tables.acs_employment, "additive", _misses(0.1), _SMALLEST),
    "employment-parity": Case(
        tables.acs_employment, "linear", _gap("demographic_parity", "DIS", 0.15), _SMALLEST
    ),
    "heart-misses": Case(tables.heart, "linear", _misses(0.2)),
    "heart-false-alarms": Case(
        tables.heart, "linear", {"kind": "false_positive_rate", "bound": 0.005}
    ),
    "income-odds": Case(_income, "linear", _gap("equalized_odds", "SEX", 0.08)),
    "income-in-full-misses": Case(tables.acs_income_in_full, "linear", _misses(0.15)),
}
_EPSILONS = [1.0, 3.0, 8.0]


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    some = slice(1 if runner.quick else None)
    points = [
        point
        for name in names
        for point in grid(
            case=[name],
            rows=CASES[name].rows[some],
            epsilon=_EPSILONS[some],
            on=["population", "records"],
            seed=runner.seeds(4),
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
    summary = trials.groupby(["on", "rows"]).agg(
        runs=("seed", "size"),
        accuracy=("accuracy", "mean"),
        within=("within", "sum"),
        met=("met", "sum"),
        falsely_met=("falsely_met", "sum"),
        undecided=("undecided", "sum"),
        covered=("covered", "sum"),
    )
    return summary.round(4).reset_index()


@cache
def _all_rows(case: str) -> pd.DataFrame:
    table = CASES[case].table()
    return pd.concat([*table.sites, table.test])


def _trial(case: str, rows: int, epsilon: float, on: str, seed: int) -> Row:
    asked, own_seed = CASES[case], seed + 100 * round(epsilon) + rows
    everyone = _all_rows(case).sample(frac=1, random_state=own_seed)
    job = {
        "data": asked.table().data,
        "privacy": {"epsilon": epsilon, "delta": 1e-5},
        "constraints": [asked.constraint | {"on": on}],
        "model": {"kind": asked.model},
    }
    trained = raco.fit(job, everyone[:rows], seed=own_seed)
    others = trained.evaluate(everyone[rows:])
    found = judged(trained, others)
    return {
        "accuracy": others["accuracy"]["estimate"],
        "falsely_met": found["met"] and not found["within"],
        "undecided": trained.report["constraints"][0]["verdict"] == "undecided",
        **found,
    }
