"""Accuracy on ACSIncome with each site's whole table as the unit of privacy, beside records."""

from functools import partial

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.census import INCOME_STATES
from simulations.runner import Row, Runner, grid

CASES = ("1000", "300", "100")
"""The numbers of sites."""
_LEAST_ROWS, _MOST_ROWS = 20, 400
"""The least and the most rows of a site. Sizes between them are equally likely on a log scale."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(sites=map(int, names), seed=runner.seeds(10))
    trials = runner.sweep("site_unit", partial(_trial, runner.quick), points).drop(columns="seed")
    by_sites = trials.groupby("sites", sort=False)
    return by_sites.mean().assign(least=by_sites["accuracy"].min()).round(3).reset_index()


def _trial(quick: bool, sites: int, seed: int) -> Row:
    """Each site has rows of one state, which is drawn in proportion to its size."""
    table = tables.acs_income(" ".join(INCOME_STATES[: 2 if quick else None]))
    random, sizes = np.random.default_rng(seed), np.array([len(each) for each in table.sites])
    states = random.choice(len(sizes), sites, p=sizes / sizes.sum())
    logarithms = random.uniform(np.log(_LEAST_ROWS), np.log(_MOST_ROWS), sites)
    lengths = np.exp(logarithms).astype(int) // (5 if quick else 1)
    own = []
    for state, rows in enumerate(table.sites):
        ends = lengths[states == state].cumsum()
        own += [rows.iloc[part] for part in np.split(random.permutation(len(rows)), ends)[:-1]]
    job = {"data": table.data | {"person": "@site"}, "privacy": {"epsilon": 1.0, "delta": 1e-5}}
    of_sites = raco.fit(job, own, seed=seed)
    of_records = raco.fit(job | {"data": table.data}, pd.concat(own), seed=seed)
    test = table.test[::4]
    return {
        "accuracy": of_sites.evaluate(test)["accuracy"]["estimate"],
        "accuracy_of_records": of_records.evaluate(test)["accuracy"]["estimate"],
        "majority": float(test[table.data["label"]].value_counts(normalize=True).max()),
    }
