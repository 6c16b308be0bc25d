"""Drafts a job from a raw table with `init`, and trains on it without editing it."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from flower_raco.tools.draft import draft
from simulations import tables
from simulations.runner import Row, Runner, grid

CASES: dict[str, tuple[Callable[[], pd.DataFrame], str, str]] = {
    "adult": (lambda: raco.load_adult()[0], "income", ">50K"),
    "credit-default": (tables.raw_credit_default, "default payment next month", "1"),
    "diabetes": (tables.raw_diabetes, "readmitted", "<30"),
    "heart": (tables.raw_heart, "HeartDiseaseorAttack", "1"),
}
"""For each case: what reads its raw table, its label, and the positive class."""
_SIZES = 1_000, 8_000, 0
"""The numbers of training rows. 0 stands for all of them."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(case=names, rows=_SIZES[:1] if runner.quick else _SIZES, seed=runner.seeds(5))
    trials = runner.sweep("drafts", _trial, points).drop(columns="seed")
    groups = trials.groupby(["case", "rows"], sort=False)
    return groups.mean().assign(lowest=groups["auc"].min()).round(3).reset_index()


def _trial(case: str, rows: int, seed: int) -> Row:
    """A quarter of the people is held out. `init` sees only the training rows."""
    read, label, positive = CASES[case]
    table, random = read(), np.random.default_rng(seed)
    people = table.get("patient_nbr", table.index.to_series()).factorize()[0]
    is_held_out = random.permutation(people.max() + 1)[people] % 4 == 0
    training, test = table[~is_held_out], table[is_held_out]
    training = training.sample(rows, random_state=seed) if rows else training
    with TemporaryDirectory() as folder:
        training.to_csv(file := Path(folder, "training.csv"), index=False)
        drafted = draft(file, label, positive)
    job = drafted.job()
    model = raco.fit(job, training, seed=seed)
    outcomes = [
        each[label].map(str).str.removesuffix(".0") == positive for each in (training, test)
    ]

    def auc(trained: raco.Run) -> float:
        return float(roc_auc_score(outcomes[1], trained.predict(test).iloc[:, -1]))

    found = {"columns": len(job.data.features), "auc": auc(model)}
    found["without_floor"] = auc(raco.fit(job.replace(constraints=()), training, seed=seed))
    drafted.columns |= drafted.proposals
    everything = raco.fit(drafted.job(), training, seed=seed)
    trees = HistGradientBoostingClassifier(random_state=0, early_stopping=True)
    trees.fit(everything.encode(training), outcomes[0])
    by_trees = roc_auc_score(outcomes[1], trees.predict_proba(everything.encode(test))[:, 1])
    return found | {"all_columns": auc(everything), "trees": float(by_trees)}
