"""Accuracy under a parity bound, against the number of sites and the number of rounds."""

from functools import partial

import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.census import INCOME_STATES
from simulations.runner import Row, Runner, grid, panels

CASES = ("sites", "rounds", "hospitals")
TRUST = ("local", "secure", "trusted")
ROWS = 1_000
"""From each state. With all of a state's rows, no trust mode's noise would show."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    few = slice(2 if runner.quick else None)
    steps = [4 if runner.quick else 17]
    cases = {
        "sites": grid(trust=TRUST[few], sites=[1, 2, 5, 10, 20, 46][few], steps=steps),
        "rounds": grid(
            trust=["secure"],
            sites=[2 if runner.quick else 20],
            steps=[4, 8, 12, 17, 28, 56, 112][few],
        ),
        "hospitals": grid(trust=TRUST[few], sites=[4], steps=steps),
    }
    points = [{"case": n, **p, "seed": s} for n in names for p in cases[n] for s in runner.seeds(5)]
    trials = runner.sweep("federation", partial(_trial, runner.quick), points)
    means = (
        trials.groupby(["case", "trust", "sites", "steps"], sort=False).mean().drop(columns="seed")
    )
    _draw(runner, means.reset_index())
    return means.round(4).reset_index()


def _trial(quick: bool, case: str, trust: str, sites: int, steps: int, seed: int) -> Row:
    if case == "hospitals":
        table, epsilon, constraints = tables.heart_hospitals(), 3.0, []
    else:
        table, epsilon = tables.acs_income(" ".join(INCOME_STATES[: 2 if quick else None])), 1.0
        constraints = [raco.DemographicParity(by=("SEX",), bound=0.05, on="records")]
    job = {
        "data": table.data,
        "privacy": {"epsilon": epsilon, "delta": 1e-5, "trust": trust},
        "constraints": constraints,
        "strategy": {"steps": steps},
    }
    own = [site.sample(min(ROWS, len(site)), random_state=seed) for site in table.sites[:sites]]
    trained = raco.fit(job, own, seed=seed)
    tested = trained.evaluate(table.test[:: 1 if case == "hospitals" else 8])
    gaps = [entry["estimate"] for entry in trained.evaluate(pd.concat(own))["constraints"]]
    return {"accuracy": tested["accuracy"]["estimate"], "gap": max(gaps, default=float("nan"))}


def _draw(runner: Runner, means: pd.DataFrame) -> None:
    figure, (by_sites, by_steps, gaps) = panels(3)
    for trust, own in means[means["case"] == "sites"].groupby("trust"):
        by_sites.plot(own["sites"], own["accuracy"], marker="o", label=trust)
        by_sites.legend(frameon=False)
    rounds = means[means["case"] == "rounds"]
    by_steps.plot(rounds["steps"], rounds["accuracy"], marker="o", color="C1")
    gaps.plot(rounds["steps"], rounds["gap"], marker="o", color="C1")
    gaps.axhline(0.05, color="#b3261e", linestyle="--", lw=1)
    by_sites.set(xscale="log", xlabel=f"states of {ROWS:,} rows", ylabel="test accuracy")
    by_steps.set(xscale="log", xlabel="steps", ylabel="test accuracy")
    gaps.set(xscale="log", xlabel="steps", ylabel="parity gap on the training rows")
    runner.draw("federation", figure)
