"""Trains each task over many seeds with default settings, and measures the models exactly."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import track

import flower_raco as raco
from simulations import tables


@dataclass(frozen=True)
class Task:
    table: Callable[[], tables.Table]
    constraints: Sequence[Any]
    epsilon: float = 1.0
    trust: str = "secure"
    split: int | None = None
    strategy: dict[str, Any] = field(default_factory=dict)


def _odds_and_misses(by: str, gap: float, misses: float) -> list[Any]:
    return [raco.EqualizedOdds(by=(by,), bound=gap), raco.FalseNegativeRate(bound=misses)]


def _parity(by: str, bound: float) -> list[Any]:
    return [raco.DemographicParity(by=(by,), bound=bound)]


TASKS = {
    "adult-free": Task(tables.adult, []),
    "adult-parity": Task(tables.adult, _parity("sex", 0.05)),
    "adult-parity-10-secure": Task(tables.adult, _parity("sex", 0.05), split=10),
    "adult-parity-10-local": Task(tables.adult, _parity("sex", 0.05), split=10, trust="local"),
    "adult-odds-and-misses": Task(tables.adult, _odds_and_misses("sex", 0.05, 0.1)),
    "adult-precision": Task(tables.adult, [raco.Precision(bound=0.85)]),
    "adult-race": Task(tables.adult, _parity("race", 0.1)),
    "adult-published": Task(tables.adult, _parity("sex", 0.05), strategy={"variant": "published"}),
    **{
        f"income-odds-and-misses-{epsilon:g}": Task(
            tables.acs_income, _odds_and_misses("SEX", 0.08, 0.15), epsilon
        )
        for epsilon in (0.3, 1.0, 3.0)
    },
    "income-ratio": Task(tables.acs_income, [raco.ParityRatio(by=("SEX",), bound=0.8)]),
    "income-precision": Task(tables.acs_income, [raco.Precision(bound=0.8)]),
    "schooling-parity": Task(tables.acs_schooling, _parity("SEX", 0.05)),
    "schooling-recall": Task(tables.acs_schooling, [raco.Recall(bound=0.45)]),
    **{
        f"employment-parity-{epsilon:g}": Task(tables.acs_employment, _parity("DIS", 0.1), epsilon)
        for epsilon in (0.3, 1.0, 3.0)
    },
    **{
        f"parkinsons-parity-{epsilon:g}": Task(tables.parkinsons, _parity("sex", 0.04), epsilon)
        for epsilon in (0.3, 1.0, 3.0)
    },
}


def run(names: Sequence[str], seeds: int, out: Path) -> pd.DataFrame:
    if unknown := set(names) - set(TASKS):
        raise SystemExit(f"no task {min(unknown)!r}; choose from {', '.join(TASKS)}")
    work = list(product(names or TASKS, range(seeds)))
    trials = pd.DataFrame(_trial(*each) for each in track(work, console=Console(stderr=True)))
    out.mkdir(parents=True, exist_ok=True)
    trials.to_csv(out / "satisfaction.csv", index=False)
    summary = trials.groupby("task", sort=False).agg(
        accuracy=("accuracy", "mean"),
        within=("within", "sum"),
        met=("met", "sum"),
        covered=("covered", "sum"),
        worst_excess=("excess", "max"),
    )
    return summary.round(4)


def _trial(name: str, seed: int) -> dict[str, object]:
    task = TASKS[name]
    table = _loaded(task.table)
    job = {
        "data": table.data,
        "privacy": {"epsilon": task.epsilon, "delta": 1e-5, "trust": task.trust},
        "constraints": task.constraints,
        "strategy": task.strategy,
    }
    with warnings.catch_warnings(action="ignore", category=raco.DataWarning):
        trained = raco.fit(job, table.sites, split=task.split, seed=seed)
        exact, tested = trained.evaluate(table.sites), trained.evaluate(table.test)
    pairs = list(zip(trained.report["constraints"], exact["constraints"], strict=True))
    excesses = [
        (true["estimate"] - true["bound"]) * (1 if true["limit"] == "at most" else -1)
        for _, true in pairs
    ]
    return {
        "task": name,
        "seed": seed,
        "accuracy": tested["accuracy"]["estimate"],
        "excess": max(excesses, default=None),
        "within": all(excess <= 0 for excess in excesses),
        "met": all(said["verdict"] == "met" for said, _ in pairs),
        "covered": all(s["interval"][0] <= t["estimate"] <= s["interval"][1] for s, t in pairs),
    }


@cache
def _loaded(load: Callable[[], tables.Table]) -> tables.Table:
    return load()
