"""Trains on one quarter's rows, and validates on another's, with and without a planted shift."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.runner import Row, Runner, grid


class Case(NamedTuple):
    table: Callable[[], tables.Table]
    group: str
    column: str
    """A numeric column on which the scores depend."""
    rows: int
    """The rows of each quarter, over three sites."""


CASES = {
    "credit-default": Case(tables.credit_default, "SEX", "LIMIT_BAL", 10_000),
    "heart": Case(tables.heart, "Sex", "Age", 10_000),
    "income": Case(partial(tables.acs_income, "PA VA"), "SEX", "WKHP", 40_000),
    "500-rows": Case(tables.adult, "sex", "education_num", 500),
}
SHIFTS = "none", "label", "group", "column"
_ODDS = 1.5
"""The factor on the odds of the second class, or of the first group, in a shifted quarter."""
_STEP = 0.5
"""How far the column moves, in standard deviations."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    trials = runner.sweep("drift", _trial, grid(case=names, seed=runner.seeds(100)))
    by_case = trials.drop(columns="seed").groupby("case", sort=False)
    return pd.concat([by_case.size().rename("runs"), by_case.sum()], axis=1).reset_index()


def _trial(case: str, seed: int) -> Row:
    """Whether a shift is reported in each kind of quarter."""
    make_table, group, column, count = CASES[case]
    table, rng = make_table(), np.random.default_rng(seed)
    rows = pd.concat([*table.sites, table.test], ignore_index=True)
    rows = rows.iloc[rng.permutation(len(rows))]
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": [raco.DemographicParity(by=group, bound=0.1)],
    }
    trained, later = raco.fit(job, rows[:count], split=3, seed=seed), rows[count:]

    def favouring(is_favoured: "pd.Series[bool]") -> pd.DataFrame:
        return later[is_favoured | (rng.random(len(later)) < 1 / _ODDS)]

    quarters = {
        "none": later,
        "label": favouring(later[table.data["label"]] == table.data["classes"][1]),
        "group": favouring(later[group] == table.data["columns"][group]["categories"][0]),
        "column": later.assign(**{column: later[column] - _STEP * later[column].std()}),
    }
    reports = (
        raco.validate(job, quarters[shift][:count], run=trained, split=3, seed=seed + 10**6).report
        for shift in SHIFTS
    )
    return {shift: each["drift"]["shifted"] for shift, each in zip(SHIFTS, reports, strict=True)}
