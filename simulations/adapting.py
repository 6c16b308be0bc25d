"""Trains one model on states of 1,000 rows, adapts it to each, and tests on that state's others."""

from functools import partial

import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.census import INCOME_STATES
from simulations.runner import Row, Runner, grid, panels

CASES = {
    "recall": [raco.Recall(bound=0.8)],
    "parity": [raco.DemographicParity(by="SEX", bound=0.05)],
    "free": [],
}
ROWS, TEST_ROWS = 1_000, 4_000
MODELS = "shared", "adapted", "alone", "alone_exact"
"""A state alone trains at the same epsilon, or with no noise."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(case=names, seed=runner.seeds(3))
    trials = runner.sweep("adapting", partial(_trial, runner.quick), points)
    states = pd.DataFrame(trials["states"].explode().tolist())
    figure, (axes,) = panels(1)
    for case, own in states.groupby("case"):
        each = own.pivot_table("accuracy", "state", "model")
        axes.scatter(each["shared"], each["adapted"] - each["shared"], s=12, label=case)
    axes.set(xlabel="a state's accuracy under the shared model", ylabel="gain from adapting")
    axes.legend()
    runner.draw("adapting", figure)
    means = states.drop(columns="state").groupby(["case", "model"], sort=False).mean()
    return means.round(4).reset_index()


def _holds(found: Row) -> float:
    """1 if an evaluation's exact figure is within the bound, and otherwise 0."""
    (constraint_result,) = found["constraints"]
    excess = constraint_result["estimate"] - constraint_result["bound"]
    return float(excess <= 0 if constraint_result["limit"] == "at most" else excess >= 0)


def _trial(quick: bool, case: str, seed: int) -> Row:
    table = tables.acs_income(" ".join(INCOME_STATES[: 2 if quick else None]))
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "constraints": CASES[case],
    }
    exact = job | {"privacy": {"epsilon": float("inf"), "delta": 1e-5}}
    shuffled = [site.sample(frac=1, random_state=seed) for site in table.sites]
    shared, states = raco.fit(job, [rows[:ROWS] for rows in shuffled], seed=seed), []
    for state, rows in zip(INCOME_STATES, shuffled, strict=False):
        own, test = rows[:ROWS], rows[ROWS:][:TEST_ROWS]
        alone = (raco.fit(each, own, seed=seed) for each in (job, exact))
        for model, trained in zip(MODELS, (shared, raco.adapt(shared, own), *alone), strict=True):
            found = trained.evaluate(test)
            figures = {
                key: found[key]["estimate"] for key in ("accuracy", "auc", "calibration_error")
            }
            if CASES[case]:
                figures["figure"] = found["constraints"][0]["estimate"]
                figures["holds_on_own"] = _holds(trained.evaluate(own))
                figures["holds_on_new"] = _holds(found)
            states.append(dict(case=case, state=state, model=model, **figures))
    return {"states": states}
