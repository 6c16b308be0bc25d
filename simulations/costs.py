"""Sets the test cost of training with `[costs]` beside logistic regression's without privacy."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner

BINARY = {"5:1": [[0, 1], [5, 0]], "20:1": [[0, 1], [20, 0]], "1:5": [[0, 5], [1, 0]]}
"""A false negative's cost against a false positive's."""
THREE_CLASSES = {
    "squared": [[0, 1, 4], [1, 0, 1], [4, 1, 0]],
    "under": [[0, 1, 2], [5, 0, 1], [10, 5, 0]],
    "hedge": [[0, 1, 3], [3, 0, 3], [3, 1, 0]],
}
"""Matrices that are not one weight for each class."""


class Case(NamedTuple):
    table: Any
    rows: int | None = None
    constraint: tuple[str, str] | None = None


CASES = {
    "credit-default": Case(tables.credit_default),
    "adult": Case(tables.adult),
    "income": Case(tables.acs_income),
    "heart-10000": Case(tables.heart, 10_000),
    "adult-500": Case(tables.adult, 500),
    "schooling": Case(tables.acs_schooling),
    "marriage": Case(tables.acs_marriage, 20_000),
    "adult-parity": Case(tables.adult, constraint=("demographic_parity", "sex")),
    "income-odds": Case(tables.acs_income, constraint=("equalized_odds", "SEX")),
    "marriage-odds": Case(tables.acs_marriage, 20_000, ("equalized_odds", "SEX")),
}
_BOUND = 0.05
_FIRST_SEED = 100
"""The defaults were chosen on lower seeds."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = []
    for name in names:
        matrices = BINARY if len(CASES[name].table().data["classes"]) == 2 else THREE_CLASSES
        kinds = [*matrices, *["none"] * bool(CASES[name].constraint)]
        points += [
            {"case": name, "costs": costs, "seed": _FIRST_SEED + seed}
            for costs in kinds[: 1 if runner.quick else None]
            for seed in runner.seeds(10)
        ]
    summary = (
        runner.sweep("costs", _trial, points)
        .groupby(["case", "costs"], sort=False)
        .agg(
            runs=("seed", "size"),
            cost=("cost", "mean"),
            ratio=("ratio", "mean"),
            worst_ratio=("ratio", "max"),
            covered=("covered", "sum"),
            within=("within", "sum"),
            calibration_error=("calibration_error", "mean"),
        )
    )
    return summary.round(3).reset_index()


def _trial(case: str, costs: str, seed: int) -> Row:
    own, matrix = CASES[case], (BINARY | THREE_CLASSES).get(costs)
    table, training = own.table(), _training(case)
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "costs": matrix and {"matrix": matrix},
        "constraints": [
            {"kind": kind, "by": by, "bound": _BOUND, "on": "records"}
            for kind, by in filter(None, [own.constraint])
        ],
    }
    trained = raco.fit(job, training, seed=seed)
    seen, tested = trained.evaluate(training), trained.evaluate(table.test)
    found = {
        "within": all(each["estimate"] <= _BOUND for each in seen["constraints"]),
        "calibration_error": tested["calibration_error"]["estimate"],
    }
    if not matrix:
        return found | {"cost": None, "ratio": None, "covered": False}
    (low, high), cost = trained.report["mean_cost"]["interval"], tested["mean_cost"]["estimate"]
    return found | {
        "cost": cost,
        "ratio": cost / _least_cost(*_not_private(case), np.array(matrix)),
        "covered": low <= seen["mean_cost"]["estimate"] <= high,
    }


@cache
def _training(case: str) -> pd.DataFrame:
    rows: pd.DataFrame = pd.concat(CASES[case].table().sites, ignore_index=True)
    return rows.sample(CASES[case].rows or len(rows), random_state=1)


@cache
def _not_private(case: str) -> tuple[Any, Any]:
    """The test rows' labels and their probabilities by logistic regression on the same features."""
    table, training = CASES[case].table(), _training(case)
    job = raco.Job(data=table.data, privacy=raco.Privacy(1.0, 1e-5))
    encode = raco.Run(job, np.zeros((job.data.outputs, job.data.width)), {}, pd.DataFrame()).encode
    labels, test_labels = (
        pd.Index(table.data["classes"]).get_indexer(rows[job.data.label])
        for rows in (training, table.test)
    )
    assert min(labels.min(), test_labels.min()) >= 0
    model = LogisticRegression(max_iter=1000).fit(encode(training), labels)
    return test_labels, model.predict_proba(encode(table.test))


def _least_cost(labels: Any, probabilities: Any, matrix: Any) -> float:
    """With two classes, at the test rows' own best threshold. With more, by the Bayes rule."""
    if len(matrix) > 2:
        return float(matrix[labels, (probabilities @ matrix).argmin(axis=1)].mean())
    false_alarms, recall, _ = roc_curve(labels, probabilities[:, 1])
    share = labels.mean()
    costs = matrix[0, 1] * (1 - share) * false_alarms + matrix[1, 0] * share * (1 - recall)
    return float(costs.min())
