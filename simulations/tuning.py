"""The clipping rules on Skewed MNIST, with each one's search within the epsilon of 1."""

from functools import partial

import pandas as pd

import flower_raco as raco
from simulations.clipping import RULES, job_for, measured
from simulations.runner import Row, Runner, grid, panels

CASES = RULES
RATES = (2.5, 5.0, 10.0)
_PAPERS_FLOOR = 0.1
"""The floor that the paper uses where it tunes none. Only the learning rate is searched here."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    points = grid(rule=names[:1] if runner.quick else names, seed=runner.seeds(3))
    trials = runner.sweep("tuning", partial(_trial, runner), points)
    means = trials.drop(columns="seed").groupby("rule", sort=False).mean()
    figure, (axes,) = panels(1)
    means[["mean_class", "worst_class"]].plot.bar(ax=axes, rot=0, ylabel="test accuracy")
    axes.legend(["mean of the classes", "worst class"], loc="lower right")
    runner.draw("tuning", figure)
    return means.round(4).reset_index()


def _trial(runner: Runner, rule: str, seed: int) -> Row:
    job, training, test = job_for("skewed-mnist", "mlp", rule, runner.quick)
    if rule == "bounded":
        job["strategy"]["clip_floor"] = _PAPERS_FLOOR
    choices = {"strategy.learning_rate": RATES}
    best = raco.tune(job, training, choices, score="mean-class", seed=seed, device=runner.device)
    return {"rate": best.job.strategy.given["learning_rate"], **measured(best, test)}
