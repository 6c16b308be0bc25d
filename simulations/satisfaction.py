"""Trains each task over many seeds with default settings, and measures the models exactly."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd

import flower_raco as raco
from flower_raco.tools.forecast import forecast
from simulations import tables
from simulations.census import INCOME_STATES
from simulations.runner import Row, Runner, grid, panels


@dataclass(frozen=True)
class Task:
    table: Callable[[], Any]
    constraints: Sequence[Any]
    epsilon: float = 1.0
    trust: str = "secure"
    split: int | None = None
    strategy: dict[str, Any] = field(default_factory=dict)
    model: str = "linear"
    seeds: int = 20


def _odds_and_misses(by: str, gap: float, misses: float) -> list[Any]:
    return [raco.EqualizedOdds(by=(by,), bound=gap), raco.FalseNegativeRate(bound=misses)]


def _parity(by: str, bound: float) -> list[Any]:
    return [raco.DemographicParity(by=(by,), bound=bound)]


def _on_records(constraints: list[Any]) -> list[Any]:
    """A network's bounds on new records have an experiment of their own, `set_aside`."""
    return [each.model_copy(update={"on": "records"}) for each in constraints]


def _demo(table: Callable[[], tables.Table], name: str) -> Task:
    job = raco.Job.load(tables.JOBS / f"{name}.toml")
    return Task(lambda: replace(table(), data=job.data.model_dump()), job.constraints)


def mnist() -> Any:
    from simulations.images import skewed_mnist

    found = skewed_mnist(14)
    return tables.Table(found.data, [found.training], found.test)


_MORE: dict[str, tuple[Callable[[], Any], list[Any]]] = {
    "diabetes-odds-and-misses": (tables.diabetes, _odds_and_misses("gender", 0.05, 0.4)),
    "marriage-odds": (tables.acs_marriage, [raco.EqualizedOdds(by=("SEX",), bound=0.06)]),
    "screening-opportunity-and-misses": (
        tables.heart_diabetes,
        [raco.EqualOpportunity(by=("Sex",), bound=0.04), raco.FalseNegativeRate(bound=0.25)],
    ),
}
"""Tasks that are each run at three epsilons."""

CASES = {
    "adult-free": Task(tables.adult, []),
    "adult-parity": Task(tables.adult, _parity("sex", 0.05)),
    "adult-parity-10-secure": Task(tables.adult, _parity("sex", 0.05), split=10),
    "adult-parity-10-local": Task(tables.adult, _parity("sex", 0.05), split=10, trust="local"),
    "adult-odds-and-misses": Task(tables.adult, _odds_and_misses("sex", 0.05, 0.1)),
    "adult-precision": Task(tables.adult, [raco.Precision(bound=0.85)]),
    "adult-race": Task(tables.adult, _parity("race", 0.1)),
    "adult-published": Task(tables.adult, _parity("sex", 0.05), strategy={"variant": "published"}),
    "adult-additive-parity": Task(tables.adult, _parity("sex", 0.05), model="additive"),
    "adult-mlp-parity": Task(tables.adult, _on_records(_parity("sex", 0.05)), model="mlp"),
    "adult-mlp-odds-and-misses": Task(
        tables.adult, _on_records(_odds_and_misses("sex", 0.05, 0.1)), model="mlp"
    ),
    "diabetes-mlp-recall": Task(
        tables.diabetes, [raco.Recall(bound=0.6, on="records")], model="mlp"
    ),
    "mnist-mlp-free": Task(mnist, [], model="mlp", seeds=3),
    "mnist-mlp-recall": Task(mnist, [raco.Recall(bound=0.75, on="records")], model="mlp"),
    "demo-heart": _demo(tables.heart, "heart-false-negatives"),
    "demo-employment": _demo(tables.acs_employment, "employment-parity"),
    "income-nine-races": Task(
        partial(tables.acs_income, " ".join(INCOME_STATES)),
        [raco.DemographicParity(by=("RAC1P",), bound=0.1, compare="rest")],
        seeds=5,
    ),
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
    **{
        f"{name}-{epsilon:g}": Task(table, constraints, epsilon)
        for name, (table, constraints) in _MORE.items()
        for epsilon in (0.3, 1.0, 3.0)
    },
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    if runner.quick and names == list(CASES):
        names = names[1:2]
    points = [p for name in names for p in grid(task=[name], seed=runner.seeds(CASES[name].seeds))]
    trials = runner.sweep("satisfaction", partial(_trial, runner.device), points)
    _draw(runner, trials.dropna(subset="excess"))
    summary = trials.groupby("task", sort=False).agg(
        runs=("seed", "size"),
        accuracy=("accuracy", "mean"),
        worst_class=("worst_class", "mean"),
        resolved=("resolved", "all"),
        within=("within", "sum"),
        within_on_test=("within_on_test", "sum"),
        met=("met", "sum"),
        falsely_met=("falsely_met", "sum"),
        worst_excess=("excess", "max"),
        exchanges=("exchanges", "max"),
    )
    return summary.round(4).reset_index()


def _trial(device: str, task: str, seed: int) -> Row:
    asked = CASES[task]
    table = asked.table()
    job = {
        "data": table.data,
        "privacy": {"epsilon": asked.epsilon, "delta": 1e-5, "trust": asked.trust},
        "constraints": asked.constraints,
        "strategy": asked.strategy,
        "model": {"kind": asked.model},
    }
    trained = raco.fit(job, table.sites, split=asked.split, seed=seed, device=device)
    exact, tested = trained.evaluate(table.sites), trained.evaluate(table.test)
    needs = forecast(trained.job, trained.report["sites"], exact["records"]).constraints
    smallest = [min(rate["size"] for rate in each["rates"]) for each in exact["constraints"]]
    found, on_test = judged(trained, exact), judged(trained, tested)
    return {
        "within_on_test": on_test["within"],
        "falsely_met": on_test["met"] and not on_test["within"],
        "accuracy": tested["accuracy"]["estimate"],
        "worst_class": min(entry["recall"]["estimate"] for entry in tested["classes"]),
        "exchanges": trained.report["exchanges"],
        "resolved": all(
            size >= (need.smallest_group or math.inf)
            for size, need in zip(smallest, needs, strict=True)
        ),
        **found,
    }


def judged(trained: raco.Run, exact: Row) -> Row:
    """How a run's bounds, verdicts and intervals fare against the figures from `evaluate`."""
    pairs = list(zip(trained.report["constraints"], exact["constraints"], strict=True))
    excesses = [
        (true["estimate"] - true["bound"]) * (1 if true["limit"] == "at most" else -1)
        for _, true in pairs
    ]
    return {
        "excess": max(excesses, default=None),
        "within": all(excess <= 0 for excess in excesses),
        "met": all(said["verdict"] == "met" for said, _ in pairs),
        "covered": all(s["interval"][0] <= t["estimate"] <= s["interval"][1] for s, t in pairs),
    }


def _draw(runner: Runner, trials: pd.DataFrame) -> None:
    figure, (axes,) = panels(1)
    figure.set_size_inches(8, 1.2 + 0.26 * trials["task"].nunique())
    colours = ["#1f5fa8" if within else "#b3261e" for within in trials["within"]]
    axes.scatter(trials["excess"], trials["task"], s=12, c=colours, alpha=0.5)
    axes.axvline(0, color="0.3", lw=1)
    axes.set_xlabel("achieved figure less the requested bound; right of 0 is a miss")
    axes.invert_yaxis()
    runner.draw("satisfaction", figure)
