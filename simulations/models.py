"""The linear and additive models with no constraint, beside other models of the same columns."""

from functools import partial
from typing import Any

import pandas as pd
from interpret.privacy import DPExplainableBoostingClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score

import flower_raco as raco
from flower_raco.core.spec.columns import NumberColumn
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

CASES = {
    "adult": tables.adult,
    "income": tables.acs_income,
    "employment": tables.acs_employment,
    "credit-default": tables.credit_default,
}
_PRIVATE = "linear", "additive", "dp-ebm"
_NOT_PRIVATE = {
    "logistic": partial(LogisticRegression, max_iter=2000),
    "boosted trees": partial(HistGradientBoostingClassifier, random_state=0),
}
PRIVACY = {"epsilon": 1.0, "delta": 1e-5}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(table=names, model=_PRIVATE, seed=runner.seeds(5))
    points += grid(table=names, model=_NOT_PRIVATE, seed=[0])
    trials = runner.sweep("models", partial(_trial, runner.quick), points)
    summary = trials.groupby(["table", "model"], sort=False)[["accuracy", "auc"]].mean()
    figure, all_axes = panels(2)
    for axes, column in zip(all_axes, ("accuracy", "auc"), strict=True):
        summary[column].unstack().plot.bar(ax=axes, rot=0, ylabel=column, ylim=(0.7, 0.95))
    runner.draw("models", figure)
    return summary.round(4).reset_index()


def _trial(quick: bool, table: str, model: str, seed: int) -> Row:
    found = CASES[table]()
    training, test = pd.concat(found.sites)[: 2_000 if quick else None], found.test
    labels, truth = (
        rows[found.data["label"]] == found.data["classes"][1] for rows in (training, test)
    )
    kind = "additive" if model == "additive" else "linear"
    job = {"data": found.data, "privacy": PRIVACY, "model": {"kind": kind}}
    ours = raco.fit(job, training, seed=seed)
    if model in _NOT_PRIVATE:  # They get the linear model's features.
        fitted = _NOT_PRIVATE[model]().fit(ours.encode(training), labels)
        chances = fitted.predict_proba(ours.encode(test))[:, 1]
    elif model == "dp-ebm":
        fitted = boosting_machine(ours.job, seed).fit(columns_of(ours.job, training), labels)
        chances = fitted.predict_proba(columns_of(ours.job, test))[:, 1]
    else:
        chances = ours.predict(test).iloc[:, -1]
    return {"accuracy": accuracy_score(truth, chances > 0.5), "auc": roc_auc_score(truth, chances)}


def boosting_machine(job: raco.Job, seed: int) -> Any:
    """DP-EBM with its own defaults, and with the job's public bounds."""
    features = job.data.features
    return DPExplainableBoostingClassifier(
        **PRIVACY,
        feature_types=["nominal" if c.categories else "continuous" for c in features.values()],
        privacy_bounds={n: (c.min, c.max) for n, c in features.items() if not c.categories},
        random_state=seed,
        n_jobs=1,
    )


def columns_of(job: raco.Job, rows: pd.DataFrame) -> pd.DataFrame:
    """The job's features, with categories as text and numbers clamped to their bounds."""
    return pd.DataFrame(
        {
            name: rows[name].clip(*c.ends) if isinstance(c, NumberColumn) else rows[name].map(str)
            for name, c in job.data.features.items()
        }
    )
