"""Four fifths by age at each of several lenders, with `within = "@site"` and without it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from fairlearn.metrics import demographic_parity_ratio
from sklearn.metrics import roc_auc_score

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid

_LABEL = "default payment next month"
_BOUND = 0.8
_AGE_EDGES = {2: [30], 3: [30, 45]}
"""The first age of each band after the youngest, by the number of bands."""
_CLASSES = {"approved": 0, "flagged": 1}

Lenders = Callable[[pd.DataFrame, np.random.Generator], np.ndarray]
"""Gives the index of each row's lender."""


def _by_limit(rows: pd.DataFrame, _: np.random.Generator) -> np.ndarray:
    """Lenders of 2,500, 13,900 and 13,600 clients, of whom 36%, 26% and 16% default."""
    return np.digitize(rows["LIMIT_BAL"], [30_000, 160_000])


def _drawn(*shares: list[float]) -> Lenders:
    """Draws each row's lender from the shares of its label: first who pays, then who defaults."""

    def lenders(rows: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        paying, defaulting = (rng.choice(len(each), len(rows), p=each) for each in shares)
        return np.where(rows[_LABEL], defaulting, paying)

    return lenders


_BY_LABEL = _drawn([0.08, 0.27, 0.65], [0.22, 0.36, 0.42])
"""Lenders of about 3,300, 8,700 and 18,000 clients, of whom 44%, 27% and 16% default."""
_TEN = _drawn(np.linspace(0.04, 0.16, 10).tolist(), [0.1] * 10)


class Case(NamedTuple):
    lenders: Lenders
    bands: tuple[int, ...] = (2,)
    rows: int | None = None
    """The most rows on which a lender trains."""
    defaults_kept: float = 1.0
    blank_ages: float = 0.0
    reads_age: bool = True


CASES = {
    "limit": Case(_by_limit, (2, 3)),
    "label": Case(_BY_LABEL, (2, 3)),
    "age-unread": Case(_by_limit, reads_age=False),
    "500-rows": Case(_BY_LABEL, rows=500),
    "rare": Case(_BY_LABEL, defaults_kept=0.1),
    "blanks": Case(_BY_LABEL, blank_ages=0.1),
    "ten-lenders": Case(_TEN),
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    some = slice(1 if runner.quick else None)
    points = [
        point
        for name in names
        for point in grid(
            case=[name],
            bands=CASES[name].bands[some],
            selected=list(_CLASSES)[some],
            within=[True, False],
            seed=runner.seeds(20),
        )
    ]
    trials = runner.sweep("within", _trial, points)
    summary = trials.groupby(["case", "bands", "selected", "within"], sort=False).agg(
        runs=("seed", "size"),
        holds=("ratio", lambda ratios: (ratios >= _BOUND).sum()),
        holds_held_out=("held_out_ratio", lambda ratios: (ratios >= _BOUND).sum()),
        met=("verdict", lambda verdicts: (verdicts == "met").sum()),
        ratio=("ratio", "median"),
        auc=("auc", "mean"),
        lowest_auc=("auc", "min"),
        accuracy=("accuracy", "mean"),
        flagged=("flagged", "mean"),
    )
    return summary.round(3).reset_index()


def _lenders(case: Case, bands: int, seed: int) -> tuple[list[pd.DataFrame], list[pd.DataFrame]]:
    """Each lender's training rows, and the quarter of its rows that it holds out."""
    rng = np.random.default_rng(seed)
    rows = tables.raw_credit_default().sample(frac=1, random_state=seed)
    rows = rows[(rows[_LABEL] == 0) | (rng.random(len(rows)) < case.defaults_kept)]
    is_blank = rng.random(len(rows)) < case.blank_ages
    band = pd.Series(np.digitize(rows["AGE"], _AGE_EDGES[bands]), rows.index, "Int64")
    rows = rows.assign(age_band=band.mask(is_blank), AGE=rows["AGE"].mask(is_blank))
    owned = [(own, len(own) // 4) for _, own in rows.groupby(case.lenders(rows, rng))]
    return [own[held:][: case.rows] for own, held in owned], [own[:held] for own, held in owned]


def _job(case: Case, bands: int, selected: str, within: bool) -> dict[str, Any]:
    data = tables.credit_default().data
    band = {"categories": list(range(bands)), "feature": case.reads_age}
    columns = data["columns"] | {"age_band": band}
    if not case.reads_age:
        del columns["AGE"]
    bound = raco.ParityRatio(
        by="age_band", within=["@site"] if within else [], classes=_CLASSES[selected], bound=_BOUND
    )
    return {
        "data": data | {"columns": columns},
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": [bound],
    }


def _lowest_ratio(lenders: list[pd.DataFrame], predicted: pd.Series, selected: str) -> float:
    """The lowest of the lenders' own ratios. Blank ages are one more band."""

    def ratio(rows: pd.DataFrame) -> float:
        chosen = predicted[rows.index] == _CLASSES[selected]
        if not chosen.any():
            return 1.0
        bands = rows["age_band"].fillna(-1).to_numpy(int)
        return float(demographic_parity_ratio(rows[_LABEL], chosen, sensitive_features=bands))

    return min(map(ratio, lenders))


def _trial(case: str, bands: int, selected: str, within: bool, seed: int) -> Row:
    training, held_out = _lenders(CASES[case], bands, seed)
    trained = raco.fit(_job(CASES[case], bands, selected, within), training, seed=seed)
    test = pd.concat(held_out)
    everyone = trained.predict(pd.concat([*training, test]))
    predicted = everyone.loc[test.index]
    return {
        "ratio": _lowest_ratio(training, everyone["prediction"], selected),
        "held_out_ratio": _lowest_ratio(held_out, everyone["prediction"], selected),
        "verdict": trained.report["constraints"][0]["verdict"],
        "auc": roc_auc_score(test[_LABEL], predicted["probability_1"]),
        "accuracy": float((predicted["prediction"] == test[_LABEL]).mean()),
        "flagged": float(predicted["prediction"].mean()),
    }
