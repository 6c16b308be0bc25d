"""How often an effect's band covers the mean of 50 retrainings, and how wide the bands are."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.reasons import DELAYS
from simulations.runner import Row, Runner, grid, panels


class Case(NamedTuple):
    table: Callable[[], tables.Table]
    kind: str
    rows: int | None = None
    increasing: tuple[str, ...] = ()
    constraints: tuple[dict[str, Any], ...] = ()


_PARITY = {"kind": "demographic_parity", "by": "sex", "bound": 0.05}
CASES = {
    "credit-monotone": Case(tables.credit_default, "additive", increasing=tuple(DELAYS)),
    "credit-linear": Case(tables.credit_default, "linear"),
    "adult": Case(tables.adult, "additive"),
    "adult-parity": Case(tables.adult, "linear", constraints=(_PARITY,)),
    "adult-500": Case(tables.adult, "linear", 500),
    "employment-5000": Case(tables.acs_employment, "additive", 5_000),
    "heart-2000": Case(tables.heart, "additive", 2_000),
    "schooling": Case(tables.acs_schooling, "linear", 20_000),
}
_FIRST_SEED = 100
"""The replay's constants were chosen on lower seeds."""
_ROUNDING = 1e-6
"""An effect that varies by less is 0 by definition, such as that of the middle of a range."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    seeds = range(_FIRST_SEED, _FIRST_SEED + max(len(runner.seeds(50)), 3))
    summary = runner.sweep("bands", partial(_trial, runner.quick, seeds), grid(case=names))
    figure, (axes,) = panels(1)
    summary.plot.barh(ax=axes, x="case", y="covered", xlim=(0.5, 1))
    runner.draw("bands", figure)
    return summary.round(3)


def _trial(quick: bool, seeds: range, case: str) -> Row:
    found = CASES[case]
    table = found.table()
    columns = table.data["columns"]
    ordered = {name: columns[name] | {"monotone": "increasing"} for name in found.increasing}
    job = {
        "data": table.data | {"columns": columns | ordered},
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "model": {"kind": found.kind},
        "constraints": found.constraints,
    }
    rows = pd.concat(table.sites).sample(frac=1, random_state=1)[: 500 if quick else found.rows]
    runs = [raco.fit(job, rows, seed=seed).effects()[["effect", "low", "high"]] for seed in seeds]
    effects, low, high = np.transpose(runs, (2, 0, 1))
    mean, spread = effects.mean(axis=0), effects.std(axis=0, ddof=1)
    varies = spread > _ROUNDING
    covered = ((low - _ROUNDING <= mean) & (mean <= high + _ROUNDING))[:, varies]
    return {
        "covered": covered.mean(),
        "worst_run": covered.mean(axis=1).min(),
        # 1 is the width of a normal 95% interval from the true spread of the retrainings.
        "width": np.median((high - low).mean(axis=0)[varies] / (2 * 1.96 * spread[varies])),
    }
