"""Trains on five sixths of the people, and then on the rest: from that run, and from nothing."""

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.risks import CASES, job_for, tested
from simulations.runner import Row, Runner, grid, panels
from simulations.satisfaction import judged

__all__ = ["CASES", "run"]


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    trials = runner.sweep("updating", _trial, grid(case=names, seed=runner.seeds(20)))
    trials["lost"], trials["won"] = (
        trials["first"] - trials["warm"],
        trials["warm"] > trials["cold"],
    )
    figure, (axes,) = panels(1)
    for start in ("first", "warm", "cold"):
        axes.scatter(trials[start], trials["case"], s=12, alpha=0.5, label=start)
    axes.set_xlabel("AUC on the test rows")
    axes.legend()
    runner.draw("updating", figure)
    summary = trials.groupby("case", sort=False).agg(
        runs=("seed", "size"),
        **{start: (start, "mean") for start in ("first", "warm", "cold")},
        worst_loss=("lost", "max"),
        beats_cold=("won", "sum"),
        within=("within", "sum"),
        gap=("gap", "mean"),
    )
    return summary.round(4).reset_index()


def _trial(case: str, seed: int) -> Row:
    table, job = tables.BY_NAME[case](), job_for(case)
    rows, person = pd.concat(table.sites), table.data.get("person")
    people = rows[person].factorize()[0] if person else np.arange(len(rows))
    is_new = np.random.default_rng(seed).permutation(people.max() + 1)[people] % 6 == 0
    first = raco.fit(job, rows[~is_new], seed=2 * seed)
    warm = raco.fit(job, rows[is_new], seed=2 * seed + 1, start=first)
    cold = raco.fit(job, rows[is_new], seed=2 * seed + 1)
    runs = {"first": first, "warm": warm, "cold": cold}
    found = {name: tested(each, table.test) for name, each in runs.items()}
    within = judged(warm, warm.evaluate(rows[is_new]))["within"]
    return {name: each["auc"] for name, each in found.items()} | {
        "within": within,
        "gap": found["warm"]["gap"],
    }
