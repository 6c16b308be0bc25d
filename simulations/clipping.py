"""The four clipping rules at epsilon 1, with the floor and the constant tuned alike.

Every setting of a grid is tried first. Each rule's best setting is then run again on fresh seeds,
and only those runs are reported, so that a rule does not gain from the luck of its search.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import images, tables
from simulations.runner import Row, Runner, grid, panels

RULES = ("bounded", "unbounded", "constant", "automatic")
_NORM_KEYS = {"bounded": "clip_floor", "constant": "clip"}
"""The job's key for the norm that a rule tunes. The other rules have none, which is written 0."""
_IMAGES = {"skewed-mnist": images.skewed_mnist, "fashion-mnist": images.fashion_mnist}
_TABLES = {
    "adult": tables.adult,
    "credit-default": tables.credit_default,
    "schooling": tables.acs_schooling,
    "parkinsons": tables.parkinsons,
}
CASES = (*_IMAGES, *_TABLES)

_DEFAULT_RATE = 2.0
"""The default learning rate of `adaptive-clipping`."""
_CNN_MICRO_BATCH = 2048
"""Three of these hold a sample of about 6,000 images with hardly any padding."""
_FIRST_FRESH_SEED = 100
_SETTING = ["data", "model", "rule", "norm", "rate"]


class Search(NamedTuple):
    """The grid on which a model's clipping is tuned."""

    model: str
    norms: tuple[float, ...]
    """The values to try, both as the floor of "bounded" and as the norm of "constant"."""
    rates: tuple[float, ...]

    def points(self, data: str, quick: bool) -> list[Row]:
        """List every rule with each of its norms and each learning rate, all on one seed."""
        points = [
            {"data": data, "model": self.model, "rule": rule, **setting, "seed": 0}
            for rule in RULES
            for setting in grid(norm=self.norms if rule in _NORM_KEYS else [0.0], rate=self.rates)
        ]
        return points[:1] if quick else points


_ON_IMAGES = Search("mlp", norms=(0.1, 1.0, 3.0, 10.0), rates=(10.0,))
_ON_TABLES = Search("linear", norms=(0.1, 0.3, 1.0, 3.0), rates=(_DEFAULT_RATE, 8.0, 32.0))


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """Compare the tuned rules, and on the tables also the floors at the default learning rate."""
    searches = {data: _ON_IMAGES if data in _IMAGES else _ON_TABLES for data in names}
    floors = grid(
        data=[data for data in names if data in _TABLES],
        model=[_ON_TABLES.model],
        rule=["bounded"],
        norm=_ON_TABLES.norms[: 1 if runner.quick else None],
        rate=[_DEFAULT_RATE],
    )
    return compare(runner, "clipping", searches, runner.seeds(3), floors)


def compare(
    runner: Runner, name: str, searches: dict[str, Search], seeds: range, untuned: list[Row]
) -> pd.DataFrame:
    """Choose each rule's setting by the mean recall over the classes, and confirm it.

    Args:
        runner: Runs the trials, and keeps each as it finishes.
        name: The name of the files to write.
        searches: The grid for each data set.
        seeds: Numbers the fresh seeds.
        untuned: Further settings to run on the fresh seeds.

    Returns:
        Each setting's means over the fresh seeds, with the standard errors of the recalls.
    """
    trial = partial(_trial, runner)
    tuning = [p for data, search in searches.items() for p in search.points(data, runner.quick)]
    searched = runner.sweep(f"{name}-search", trial, tuning).set_index(_SETTING)
    best = searched.groupby(["data", "rule"], sort=False)["mean_class"].idxmax()
    tuned: list[Row] = [dict(zip(_SETTING, setting, strict=True)) for setting in best]
    settings = tuned + [setting for setting in untuned if setting not in tuned]
    fresh = [setting | {"seed": _FIRST_FRESH_SEED + seed} for seed in seeds for setting in settings]
    trials = runner.sweep(name, trial, fresh).drop(columns="seed").groupby(_SETTING, sort=False)
    errors = trials[["mean_class", "worst_class"]].sem().add_suffix("_error")
    summary = trials.mean().join(errors).round(4).reset_index()
    summary.insert(len(_SETTING), "tuned", [setting in tuned for setting in settings])
    _draw(runner, name, searched.reset_index())
    return summary


def job_for(data: str, model: str, rule: str, quick: bool) -> tuple[dict[str, Any], Any, Any]:
    """The job, its training data and its test data.

    On images, the batches and epochs are the paper's. On tables, they are our defaults.
    """
    strategy: dict[str, Any] = {"name": "adaptive-clipping", "clipping": rule}
    architecture: dict[str, Any] = {"kind": model}
    if data in _IMAGES:
        strategy |= {"schedule": "constant", "sample_rate": 0.11, "steps": 450}
    if model == "cnn" and not quick:
        architecture["micro_batch"] = _CNN_MICRO_BATCH
    if quick:
        strategy |= {"sample_rate": 1.0, "steps": 3}
    job: dict[str, Any] = {
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "strategy": strategy,
        "model": architecture,
    }
    if data == "adult":
        job["constraints"] = [
            raco.DemographicParity(by=("sex",), bound=1),
            raco.AccuracyParity(by=("sex",), bound=1),
        ]
    if data in _TABLES:
        table = _TABLES[data]()
        return job | {"data": table.data}, pd.concat(table.sites), table.test
    found = _IMAGES[data](28 if model == "cnn" else 14, 300 if quick else None)
    return job | {"data": found.data}, found.training, found.test


def measured(run: raco.Run, test: Any) -> Row:
    """The accuracy, recalls and any gaps on the test data, and the last clipping norm."""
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


def _trial(
    runner: Runner, data: str, model: str, rule: str, norm: float, rate: float, seed: int
) -> Row:
    job, training, test = job_for(data, model, rule, runner.quick)
    job["strategy"]["learning_rate"] = rate
    if rule in _NORM_KEYS:
        job["strategy"][_NORM_KEYS[rule]] = norm
    return measured(raco.fit(job, training, seed=seed, device=runner.device), test)


def _draw(runner: Runner, name: str, trials: pd.DataFrame) -> None:
    """Plot the search: the worst class's recall at each norm's best learning rate."""
    best = trials.loc[trials.groupby(["data", "rule", "norm"], sort=False)["mean_class"].idxmax()]
    figure, all_axes = panels(best["data"].nunique())
    for axes, (data, own) in zip(all_axes, best.groupby("data", sort=False), strict=True):
        for rule, points in own.groupby("rule", sort=False):
            style = {"label": rule, "color": f"C{RULES.index(str(rule))}"}
            if rule in _NORM_KEYS:
                axes.semilogx(points["norm"], points["worst_class"], marker="o", **style)
            else:
                axes.axhline(points["worst_class"].item(), linestyle="--", **style)
        axes.set(title=data, xlabel="floor, or constant norm", ylabel="recall of the worst class")
    all_axes[0].legend(frameon=False)
    runner.draw(name, figure)
