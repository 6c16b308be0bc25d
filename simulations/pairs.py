"""The pairs model beside the additive one, with no constraint and with some."""

from functools import partial
from typing import Any

import pandas as pd
from sklearn.metrics import accuracy_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels
from simulations.satisfaction import Task, judged

_INCOME = partial(tables.acs_income, "AK AL AZ HI NM OK SD WA")


def _parity(by: str, bound: float, **more: Any) -> raco.DemographicParity:
    return raco.DemographicParity(by=(by,), bound=bound, on="records", **more)


def _odds(by: str, bound: float) -> raco.EqualizedOdds:
    return raco.EqualizedOdds(by=(by,), bound=bound, on="records")


def _misses(bound: float) -> raco.FalseNegativeRate:
    return raco.FalseNegativeRate(bound=bound, on="records")


CASES = {
    "employment": Task(tables.acs_employment, [], seeds=40),
    "income": Task(_INCOME, [], seeds=10),
    "adult": Task(tables.adult, [], seeds=10),
    "credit-default": Task(tables.credit_default, [], seeds=10),
    "marriage": Task(tables.acs_marriage, [], seeds=5),
    "screening": Task(tables.heart_diabetes, [], seeds=5),
    "adult-parity": Task(tables.adult, [_parity("sex", 0.05)], seeds=10),
    "adult-odds": Task(tables.adult, [_odds("sex", 0.05)], seeds=10),
    "adult-misses": Task(tables.adult, [_misses(0.1)], seeds=10),
    "adult-odds-and-misses": Task(tables.adult, [_odds("sex", 0.05), _misses(0.1)], seeds=10),
    "credit-odds-and-misses": Task(
        tables.credit_default, [_odds("SEX", 0.03), _misses(0.4)], seeds=10
    ),
    "employment-parity": Task(tables.acs_employment, [_parity("DIS", 0.1)], seeds=10),
    "employment-parity-0.3": Task(tables.acs_employment, [_parity("DIS", 0.1)], 0.3, seeds=10),
    "income-races": Task(_INCOME, [_parity("RAC1P", 0.1, compare="rest")], seeds=5),
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = [
        point
        for name in names
        for point in grid(
            task=[name], model=["additive", "pairs"], seed=runner.seeds(CASES[name].seeds)
        )
    ]
    trials = runner.sweep("pairs", partial(_trial, runner.quick), points)
    summary = trials.groupby(["task", "model"], sort=False).agg(
        runs=("seed", "size"),
        accuracy=("accuracy", "mean"),
        error=("accuracy", "sem"),
        auc=("auc", "mean"),
        within=("within", "sum"),
        worst_excess=("excess", "max"),
    )
    accuracies = summary["accuracy"].unstack()
    figure, (axes,) = panels(1)
    gains = accuracies["pairs"] - accuracies["additive"]
    gains.plot.barh(ax=axes, xlabel="accuracy gained by the interactions", ylabel="")
    runner.draw("pairs", figure)
    return summary.round(4).reset_index()


def _trial(quick: bool, task: str, model: str, seed: int) -> Row:
    asked = CASES[task]
    table = asked.table()
    training = pd.concat(table.sites)[: 2_000 if quick else None]
    job = {
        "data": table.data,
        "privacy": {"epsilon": asked.epsilon, "delta": 1e-5},
        "constraints": asked.constraints,
        "model": {"kind": model},
    }
    trained = raco.fit(job, training, seed=seed)
    labels, predicted = table.test[table.data["label"]], trained.predict(table.test)["prediction"]
    return {
        "accuracy": accuracy_score(labels.astype(str), predicted.astype(str)),
        "auc": (trained.evaluate(table.test).get("auc") or {}).get("estimate"),
        **judged(trained, trained.evaluate(training)),
    }
