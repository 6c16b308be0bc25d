"""Validates boosted trees on five sites, and sets the intervals against other rows' figures."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid


class Case(NamedTuple):
    table: Callable[[], tables.Table]
    group: str
    rows: int = 2_000
    """The rows at each site."""
    positives: float | None = None
    """The share to which the second class is thinned."""
    blanks: float = 0.0
    """The share of the groups, and of the scores, that are blank."""
    by_site: bool = False


CASES = {
    "heart": Case(tables.heart, "Sex"),
    "income": Case(partial(tables.acs_income, "PA VA"), "SEX"),
    "adult": Case(tables.adult, "sex"),
    "credit-default": Case(tables.credit_default, "SEX"),
    "marriage": Case(tables.acs_marriage, "SEX"),
    "by-site": Case(tables.heart, "Sex", by_site=True),
    "500-rows": Case(tables.adult, "sex", rows=100),
    "rare": Case(tables.heart, "Sex", positives=0.01),
    "blanks": Case(tables.heart, "Sex", blanks=0.1),
}
_SITES, _FITTED_ROWS = 5, 6_000


class Scored(NamedTuple):
    """The rows that the trees were not fitted on, with the trees' scores."""

    job: dict[str, Any]
    rows: pd.DataFrame
    scores: list[str]
    threshold: float | None


@cache
def scored(name: str) -> Scored:
    case, rng = CASES[name], np.random.default_rng(0)
    table = case.table()
    label, classes = table.data["label"], table.data["classes"]
    rows = pd.concat([*table.sites, table.test]).sample(frac=1, random_state=0, ignore_index=True)
    rows["y"] = pd.Index(classes).get_indexer(pd.Index(rows[label]))
    features = pd.get_dummies(rows[list(table.data["columns"])])
    trees = HistGradientBoostingClassifier(random_state=0)
    trees.fit(features[:_FITTED_ROWS], rows["y"][:_FITTED_ROWS])
    names = [f"score_{index}" for index in range(len(classes))]
    rows[names] = trees.predict_proba(features)
    rows = rows[[case.group, "y", *names]][_FITTED_ROWS:]
    if case.positives:
        kept = case.positives / (1 - case.positives) * (1 / rows["y"].mean() - 1)
        rows = rows[(rows["y"] == 0) | (rng.random(len(rows)) < kept)]
    # The threshold flags as many rows as there are positives, which is at least a twentieth.
    threshold = float(rows["score_1"].quantile(1 - max(rows["y"].mean(), 0.05)))
    is_binary = len(classes) == 2
    flagged = (rows["score_1"] >= threshold).astype(int)
    rows = rows.assign(predicted=flagged if is_binary else rows[names].to_numpy().argmax(axis=1))
    constraints = [raco.DemographicParity(by=case.group, bound=0.1, classes=1)]
    job = {
        "data": {
            "label": "y",
            "classes": list(range(len(classes))),
            "columns": {case.group: table.data["columns"][case.group]},
        },
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": constraints + [raco.EqualizedOdds(by=case.group, bound=0.1)] * is_binary,
    }
    return Scored(job, rows, names[1:] if is_binary else names, threshold if is_binary else None)


def exact(rows: pd.DataFrame, scores: list[str]) -> Row:
    """The figures on some rows, by scikit-learn and pandas."""
    labels, stated = rows["y"], rows[scores]
    errors = []
    for name in scores:
        excess = (rows[name] - (labels == int(name.removeprefix("score_")))).to_numpy()
        tenths = np.array_split(excess[np.argsort(rows[name].to_numpy())], 10)
        errors.append(sum(abs(each.sum()) for each in tenths) / len(rows))
    found = {
        "accuracy": (labels == rows["predicted"]).mean(),
        "auc": roc_auc_score(labels, stated.squeeze(axis=1), multi_class="ovr"),
        "calibration_error": np.mean(errors),
    }
    return found | ({"calibration_gap": excess.mean()} if len(scores) == 1 else {})


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    trials = runner.sweep("validation", _trial, grid(case=names, seed=runner.seeds(100)))
    by_case = trials.drop(columns="seed").groupby("case", sort=False)
    covered = [name for name in trials if str(name).startswith("covers")]
    widths = [name for name in trials if str(name).startswith("width")]
    summary = by_case[covered].mean().join(by_case[widths].max())
    return summary.assign(runs=by_case.size()).round(3).reset_index()


def _trial(case: str, seed: int) -> Row:
    settings, (job, rows, scores, threshold) = CASES[case], scored(case)
    rng = np.random.default_rng(seed)
    order, count = rng.permutation(len(rows)), _SITES * settings.rows
    own, others = rows.iloc[order[:count]].copy(), rows.iloc[order[count:]]
    for name in (settings.group, *scores):
        own[name] = own[name].mask(rng.random(count) < settings.blanks)
    sites = [own.iloc[index::_SITES] for index in range(_SITES)]
    options: Row = {"scores": scores, "threshold": threshold, "by_site": settings.by_site}
    report = raco.validate(job, sites, seed=seed, **options).report

    groups, truth = others[settings.group], exact(others, scores)
    is_flagged = others["predicted"] == 1
    gaps = [np.ptp(is_flagged.groupby(groups).mean())]
    if threshold is not None:
        by_label = is_flagged.astype(float).groupby([others["y"], groups]).mean().groupby(level=0)
        gaps.append((by_label.max() - by_label.min()).max())

    def covers(metric: Row, value: float) -> bool:
        return bool(metric["interval"][0] <= value <= metric["interval"][1])

    found: Row = {f"covers {name}": covers(report[name], value) for name, value in truth.items()}
    found["covers constraints"] = all(map(covers, report["constraints"], gaps))
    first = exact(others[groups == job["data"]["columns"][settings.group]["categories"][0]], scores)
    parts = {"group": (report["groups"][0], first)}
    if settings.by_site:
        parts["site"] = next(iter(report["by_site"].values())), truth
    for part, (said, values) in parts.items():
        found |= {
            f"covers {part} {name}": covers(said[name], each) for name, each in values.items()
        }
        found[f"width {part} auc"] = float(np.ptp(said["auc"]["interval"]))
    return found | {f"width {name}": float(np.ptp(report[name]["interval"])) for name in truth}
