"""Rare outcomes, uneven classes, a bound on few rows and a telling blank, with default settings."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid

_RECALL_FLOOR, _PARITY_GAP = 0.8, 0.15
_WEIGHTS = np.linspace(0.87, 0.26, 6)
"""The made-up features' weights in the logit. The best model has an AUC of about 0.83."""
_BOUND = 4
"""The made-up features' public bound, in deviations."""


def _rare_recall(seed: int) -> Row:
    """A recall floor with exactly 100 positives in 10,000 rows, at epsilon 3."""
    rng = np.random.default_rng(seed)
    training, test = (_two_classes(rng, rows, rows // 100) for rows in (10_000, 50_000))
    trained = _fit(training, seed, 3.0, [raco.Recall(bound=_RECALL_FLOOR)])
    recall = recall_score(training["y"], trained.predict(training)["prediction"])
    return {"within": recall >= _RECALL_FLOOR, **_aucs(trained, training, test)}


def _adult_parity(seed: int) -> Row:
    """A parity gap by sex on 1,000 rows of Adult, at epsilon 1."""
    adult = tables.adult()
    label, positive = adult.data["label"], adult.data["classes"][1]
    training = adult.sites[0].sample(1000, random_state=seed)
    job = {
        "data": adult.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": [raco.DemographicParity(by=("sex",), bound=_PARITY_GAP)],
    }
    trained = raco.fit(job, training, seed=seed)
    is_flagged = trained.predict(training)["prediction"].to_numpy() == positive
    rates = training.assign(flagged=is_flagged).groupby("sex")["flagged"].mean()
    peer = _logistic().fit(trained.encode(training), training[label] == positive)
    truth = adult.test[label] == positive
    return {
        "within": bool(rates.max() - rates.min() <= _PARITY_GAP),
        "ours": roc_auc_score(truth, trained.risk(adult.test)),
        "not_private": roc_auc_score(truth, peer.decision_function(trained.encode(adult.test))),
    }


def _twenty_classes(epsilon: float, seed: int) -> Row:
    """Each class has three quarters of the last one's rows, and the rarest about 40 in 40,000."""
    rng, shares = np.random.default_rng(seed), 0.75 ** np.arange(20)
    labels = rng.choice(len(shares), 80_000, p=shares / shares.sum())
    centres = 0.9 * rng.normal(size=(len(shares), 12))
    rows = _frame(centres[labels] + rng.normal(size=(len(labels), 12)), labels)
    training, test = rows[:40_000], rows[40_000:]
    ours = _fit(training, seed, epsilon).predict(test)["prediction"]
    peer = _logistic().fit(training.drop(columns="y"), training["y"])
    return {
        "ours": balanced_accuracy_score(test["y"], ours),
        "not_private": balanced_accuracy_score(test["y"], peer.predict(test.drop(columns="y"))),
    }


def _telling_blank(seed: int) -> Row:
    """A number is blank for 60% of the positives and 10% of the rest, in 15,000 rows."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(30_000, len(_WEIGHTS)))
    labels = rng.random(len(features)) < expit(features @ _WEIGHTS - 1.2)
    features[rng.random(len(labels)) < np.where(labels, 0.6, 0.1), -1] = np.nan
    rows = _frame(features, labels.astype(int))
    training, test = rows[:15_000], rows[15_000:]
    return _aucs(_fit(training, seed, 1.0), training, test)


CASES: dict[str, tuple[str, Callable[[int], Row]]] = {
    "rare-recall": ("AUC", _rare_recall),
    "adult-parity": ("AUC", _adult_parity),
    **{
        f"classes-{epsilon:g}": ("mean recall", partial(_twenty_classes, epsilon))
        for epsilon in (1.0, 8.0, math.inf)
    },
    "blank": ("AUC", _telling_blank),
}
"""Each case's figure on the test rows, and its trial. `within` is about the training rows."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    trials = runner.sweep("uneven", _trial, grid(case=names, seed=runner.seeds(20)))
    summary = trials.groupby(["case", "figure"], sort=False).agg(
        runs=("seed", "size"),
        within=("within", lambda own: own.sum(min_count=1)),
        ours=("ours", "mean"),
        not_private=("not_private", "mean"),
    )
    return summary.round(4).reset_index()


def _trial(case: str, seed: int) -> Row:
    figure, trial = CASES[case]
    found = trial(seed)
    return {**found, "figure": figure, "within": float(found.get("within", math.nan))}


def _two_classes(rng: np.random.Generator, rows: int, positives: int) -> pd.DataFrame:
    """Normal features whose mean moves by `_WEIGHTS` for a positive, which is a logistic model."""
    labels = (np.arange(rows) < positives).astype(int)
    return _frame(rng.normal(size=(rows, len(_WEIGHTS))) + np.outer(labels, _WEIGHTS), labels)


def _frame(features: Any, labels: Any) -> pd.DataFrame:
    return pd.DataFrame(features).add_prefix("x").assign(y=labels)


def _fit(rows: pd.DataFrame, seed: int, epsilon: float, bounds: Sequence[Any] = ()) -> raco.Run:
    columns = {name: {"min": -_BOUND, "max": _BOUND} for name in rows.columns.drop("y")}
    data = {"label": "y", "classes": sorted(rows["y"].unique().tolist()), "columns": columns}
    job = {"data": data, "privacy": {"epsilon": epsilon, "delta": 1e-5}, "constraints": bounds}
    return raco.fit(job, rows, seed=seed)


def _logistic() -> Any:
    return LogisticRegression(max_iter=2000)


def _aucs(trained: raco.Run, training: pd.DataFrame, test: pd.DataFrame) -> Row:
    """Our AUC and scikit-learn's, which gets an indicator of each blank."""

    def with_indicators(rows: pd.DataFrame) -> Any:
        features = rows.drop(columns="y")
        return np.hstack([features.fillna(0), features.isna()])

    peer = _logistic().fit(with_indicators(training), training["y"])
    return {
        "ours": roc_auc_score(test["y"], trained.risk(test)),
        "not_private": roc_auc_score(test["y"], peer.decision_function(with_indicators(test))),
    }
