"""What `describe` and `synthesize` are worth, beside a well-written job on the real rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid, panels

CASES: dict[str, Callable[[], tables.Table]] = {
    "adult": tables.adult,
    "credit-default": tables.credit_default,
    "income-WA": partial(tables.acs_income, "WA"),
    "income-VT": partial(tables.acs_income, "VT"),
    "heart": tables.heart,
    "diabetes": tables.diabetes,
}
_PRIVACY = {"epsilon": 1.0, "delta": 1e-5}
_WIDE = {"min": -1e6, "max": 1e6}
_TOP = 5
_GAPS = "described", "synthetic", "rehearsal"


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """The `_GAPS` are accuracies less the real one."""
    trials = runner.sweep("queries", _trial, grid(case=names, seed=runner.seeds(10)))
    figure, (axes,) = panels(1)
    for at, gap in enumerate(_GAPS):
        axes.scatter(trials["case"].map(names.index) + (at - 1) / 5, trials[gap], s=12, label=gap)
    axes.axhline(0, color="0.3", lw=1)
    axes.set(xticks=range(len(names)), xticklabels=names, ylabel="accuracy less the real one")
    axes.legend()
    runner.draw("queries", figure)

    def furthest(gaps: pd.Series) -> float:
        return float(gaps.iloc[gaps.abs().argmax()])

    figures: dict[str, Any] = {"rows": ("rows", "max"), "real": ("real", "mean")}
    for gap in _GAPS:
        figures |= {gap: (gap, "mean"), f"{gap}_furthest": (gap, furthest)}
    figures |= {"variance": ("variance", "mean"), "least_variance": ("variance", "min")}
    figures |= {"auc": ("auc", "mean"), "synthetic_auc": ("synthetic_auc", "mean")}
    summary: pd.DataFrame = trials.groupby("case", sort=False).agg(**figures)
    return summary.round(4).reset_index()


def _trial(case: str, seed: int) -> Row:
    table = CASES[case]()
    job = {"data": table.data, "privacy": _PRIVACY}
    columns = {name: _WIDE if "min" in own else own for name, own in table.data["columns"].items()}
    wide = job | {"data": table.data | {"columns": columns}}
    described = raco.describe(wide, table.sites, seed=seed).job
    made = raco.synthesize(job, table.sites, seed=seed)
    real, revised, rehearsal = (
        raco.fit(own, rows, seed=seed)
        for own, rows in ((job, table.sites), (described, table.sites), (job, made.table))
    )
    tested, of_revised, copied = (each.evaluate(table.test) for each in (real, revised, rehearsal))
    accuracy = tested["accuracy"]["estimate"]
    return {
        "rows": sum(map(len, table.sites)),
        "real": accuracy,
        "described": of_revised["accuracy"]["estimate"] - accuracy,
        "synthetic": copied["accuracy"]["estimate"] - accuracy,
        "rehearsal": rehearsal.report["accuracy"]["estimate"] - accuracy,
        "auc": tested["auc"]["estimate"],
        "synthetic_auc": copied["auc"]["estimate"],
        "variance": _captured(real.encode(pd.concat(table.sites)), made.components),
    }


def _captured(features: Any, components: pd.DataFrame) -> float:
    """The variance along the top released components, as a share of that along the exact ones."""
    covariance = np.cov(features.T)
    top = components.loc[components["component"] <= _TOP, "loading"].to_numpy().reshape(_TOP, -1)
    return float(np.trace(top @ covariance @ top.T) / np.linalg.eigvalsh(covariance)[-_TOP:].sum())
