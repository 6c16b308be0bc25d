"""The four clipping rules at epsilon 1: who pays for the noise?"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import images, tables
from simulations.runner import Row, Runner, grid, panels

RULES = ("bounded", "unbounded", "constant", "automatic")
RATES = (1.0, 2.5, 5.0, 10.0, 20.0)
_IMAGES = {"skewed-mnist": images.skewed_mnist, "fashion-mnist": images.fashion_mnist}
CASES = (*_IMAGES, "adult")


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    import torch

    on_gpu = runner.device != "cpu" and torch.cuda.is_available()
    points = grid(
        data=names,
        model=["cnn" if on_gpu else "mlp"],
        rule=RULES[:2] if runner.quick else RULES,
        rate=RATES[:1] if runner.quick else RATES,
        seed=runner.seeds(3),
    )
    trials = runner.sweep("clipping", partial(_trial, runner), points)
    means = (
        trials.drop(columns=["seed", "model"]).groupby(["data", "rule", "rate"], sort=False).mean()
    )
    _draw(runner, means.reset_index())
    best = means.groupby(["data", "rule"], sort=False)["mean_class"].idxmax()
    return means.loc[best].round(4).reset_index()


def job_for(data: str, model: str, rule: str, quick: bool) -> tuple[dict[str, Any], Any, Any]:
    """The job, its training data and its test data. Batches and epochs are the paper's."""
    strategy = {"name": "adaptive-clipping", "clipping": rule, "schedule": "constant"}
    job: dict[str, Any] = {
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "strategy": {
            **strategy,
            "sample_rate": 1.0 if quick else 0.11,
            "steps": 3 if quick else 450,
        },
    }
    if data == "adult":
        table = tables.adult()
        measured = [
            raco.DemographicParity(by=("sex",), bound=1),
            raco.AccuracyParity(by=("sex",), bound=1),
        ]
        return job | {"data": table.data, "constraints": measured}, table.sites, table.test
    found = _IMAGES[data](28 if model == "cnn" else 14, 300 if quick else None)
    return job | {"data": found.data, "model": {"kind": model}}, found.training, found.test


def measured(run: raco.Run, test: Any) -> Row:
    found = run.evaluate(test)
    recalls = [entry["recall"]["estimate"] for entry in found["classes"]]
    gaps = (entry["estimate"] for entry in found["constraints"])
    return {
        "accuracy": found["accuracy"]["estimate"],
        "mean_class": float(np.mean(recalls)),
        "worst_class": min(recalls),
        "final_clip": float(run.history["clip"].iloc[-1]),
        **dict(zip(("parity_gap", "accuracy_gap"), gaps, strict=False)),
    }


def _trial(runner: Runner, data: str, model: str, rule: str, rate: float, seed: int) -> Row:
    job, training, test = job_for(data, model, rule, runner.quick)
    job["strategy"]["learning_rate"] = rate
    return measured(raco.fit(job, training, seed=seed, device=runner.device), test)


def _draw(runner: Runner, means: pd.DataFrame) -> None:
    figure, all_axes = panels(means["data"].nunique())
    for axes, (data, own) in zip(all_axes, means.groupby("data", sort=False), strict=True):
        x, y = ("accuracy", "parity_gap") if data == "adult" else ("mean_class", "worst_class")
        for rule, points in own.groupby("rule", sort=False):
            axes.scatter(points[x], points[y], s=15 + 8 * points["rate"], alpha=0.75, label=rule)
        axes.set(title=data, xlabel=_LABELS[x], ylabel=_LABELS[y])
    all_axes[0].legend(frameon=False, title="larger dot, higher rate")
    runner.draw("clipping", figure)


_LABELS = {
    "accuracy": "accuracy",
    "parity_gap": "parity gap by sex",
    "mean_class": "mean accuracy of the classes",
    "worst_class": "accuracy of the worst class",
}
