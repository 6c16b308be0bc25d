"""Weighted records: whole weights as repeats, intervals under skewed weights, and a loose max.

A public table stands for the population. Each of its rows gets a survey-like weight, and a run
trains on a sample of them. The truth is Fairlearn's or scikit-learn's figure over the whole table,
with `sample_weight`.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid

CASES = ("repeats", "adult", "credit", "loose")

_TABLES = {"adult": (tables.adult, "sex"), "credit": (tables.credit_default, "SEX")}
_MAX = 10.0
_SIZES = (20_000, 1.0), (2_000, 1.0), (10_000, 20.0)
"""The rows and epsilon of a run. In the last, sampling error outweighs the noise."""
_BOUNDS = {"demographic_parity": 0.1, "equalized_odds": 0.15, "false_negative_rate": 0.3}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    summaries = []
    if "repeats" in names:
        points = grid(model=["linear", "additive"], constraint=["none", "demographic_parity"])
        trials = runner.sweep("weights-repeats", _repeats, points[-1:] if runner.quick else points)
        summaries.append(trials.assign(case="repeats"))
    for name in (name for name in _TABLES if name in names):
        points = [
            {"table": name, "rows": rows, "epsilon": epsilon, **point}
            for rows, epsilon in _SIZES[: 1 if runner.quick else None]
            for point in grid(constraint=_BOUNDS, seed=runner.seeds(20))
        ]
        trials = runner.sweep(f"weights-{name}", _intervals, points).assign(case=name)
        summaries.append(_means(trials, ["case", "rows", "epsilon"]))
    if "loose" in names:
        points = grid(largest=[3, 10, 30, 100], seed=runner.seeds(10))
        trials = runner.sweep("weights-loose", _loose, points).assign(case="loose")
        summaries.append(_means(trials, ["case", "largest"]))
    return pd.concat(summaries)


def _means(trials: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return trials.drop(columns="seed").groupby(keys).mean(numeric_only=True).round(4).reset_index()


@cache
def _population(name: str) -> pd.DataFrame:
    """The table with log-normal weights of mean 1, which depend on the group, label and age too."""
    load, group = _TABLES[name]
    table = load()
    rows = pd.concat([*table.sites, table.test], ignore_index=True)
    age = rows["age" if "age" in rows else "AGE"]
    logs = np.random.default_rng(0).normal(0, 0.8, len(rows)) + 0.3 * (age - age.mean()) / age.std()
    logs += 0.7 * (rows[group] == rows[group].mode()[0]) + 0.5 * _is_positive(name, rows)
    return rows.assign(w=(np.exp(logs) / np.exp(logs).mean()).clip(upper=_MAX))


@cache
def _data(name: str) -> dict[str, Any]:
    return _TABLES[name][0]().data


def _is_positive(name: str, rows: pd.DataFrame, column: str | None = None) -> pd.Series:
    data = _data(name)
    return rows[column or data["label"]].astype(str) == str(data["classes"][1])


def _job(name: str, constraint: str, largest: float | None, epsilon: float = 1.0) -> dict[str, Any]:
    by = {} if constraint == "false_negative_rate" else {"by": _TABLES[name][1]}
    bounded = (
        [{"kind": constraint, "bound": _BOUNDS[constraint], **by}] if constraint in _BOUNDS else []
    )
    weight = {"weight": {"column": "w", "max": largest}} if largest else {}
    privacy = {"epsilon": epsilon, "delta": 1e-5}
    return {"data": _data(name) | weight, "privacy": privacy, "constraints": bounded}


def _repeats(model: str, constraint: str) -> Row:
    """The largest difference in a probability between weights of 0 to 5 and as many repeats."""
    rows = _population("adult").sample(5_000, random_state=0)
    rows["w"] = np.random.default_rng(0).integers(6, size=len(rows))

    def predicted(table: pd.DataFrame, largest: float | None) -> pd.DataFrame:
        job = _job("adult", constraint, largest, math.inf) | {"model": {"kind": model}}
        return raco.fit(job, table, seed=0).predict(rows)

    repeated = predicted(rows.loc[rows.index.repeat(rows["w"])], None).iloc[:, -1]
    return {
        f"max_{largest}": float((predicted(rows, largest).iloc[:, -1] - repeated).abs().max())
        for largest in (5, 10, 100)
    }


def _truth(name: str, trained: raco.Run, constraint: str) -> Row:
    """The model's weighted figures over the whole population."""
    rows = _population(name)
    predicted = trained.predict(rows)
    actual, positive = _is_positive(name, rows), _is_positive(name, predicted, "prediction")
    weights = {"sample_weight": rows["w"]}
    if constraint == "false_negative_rate":
        value = 1 - recall_score(actual, positive, **weights)
    else:
        is_parity = constraint == "demographic_parity"
        gap = demographic_parity_difference if is_parity else equalized_odds_difference
        value = gap(actual, positive, sensitive_features=rows[_TABLES[name][1]], **weights)
    return {
        "value": float(value),
        "accuracy": accuracy_score(actual, positive, **weights),
        "auc": roc_auc_score(actual, predicted.iloc[:, -1], **weights),
    }


def _intervals(table: str, rows: int, epsilon: float, constraint: str, seed: int) -> Row:
    sample = _population(table).sample(rows, replace=True, random_state=seed)
    trained = raco.fit(_job(table, constraint, _MAX, epsilon), sample, seed=seed)
    truth, report = _truth(table, trained, constraint), trained.report
    (result,) = report["constraints"]
    is_within = truth["value"] <= _BOUNDS[constraint]
    kish = sample["w"].sum() ** 2 / (sample["w"] ** 2).sum()
    return {
        "accuracy": truth["accuracy"],
        "within": is_within,
        "met": result["verdict"] == "met",
        "false_verdict": result["verdict"] == ("missed" if is_within else "met"),
        "covered": result["interval"][0] <= truth["value"] <= result["interval"][1],
        "auc_covered": report["auc"]["interval"][0] <= truth["auc"] <= report["auc"]["interval"][1],
        "effective_over_true": report["weights"]["effective_records"] / float(kish),
    }


def _loose(largest: float, seed: int) -> Row:
    sample = _population("adult").sample(20_000, replace=True, random_state=seed)
    trained = raco.fit(_job("adult", "false_negative_rate", largest), sample, seed=seed)
    (result,) = trained.report["constraints"]
    truth = _truth("adult", trained, "false_negative_rate")
    return {
        "accuracy": truth["accuracy"],
        "auc": truth["auc"],
        "met": result["verdict"] == "met",
        "interval_width": result["interval"][1] - result["interval"][0],
        "clamped": float((sample["w"] > largest).mean()),
    }
