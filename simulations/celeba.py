"""The ResNet-16 on CelebA: who smiles, with like predictions for men and women? It needs a GPU."""

from functools import partial

import pandas as pd

import flower_raco as raco
from simulations import images
from simulations.runner import Row, Runner, grid, panels

CASES = ("free", "0.1", "0.05", "0.02")


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    images.celeba()  # A missing copy is reported before any trial starts.
    points = grid(bound=names[:2] if runner.quick else names, seed=runner.seeds(1))
    trials = runner.sweep("celeba", partial(_trial, runner), points)
    figure, (axes,) = panels(1)
    axes.scatter(trials["gap"], trials["accuracy"])
    axes.set(title="CelebA at epsilon 1", xlabel="parity gap on the test images", ylabel="accuracy")
    runner.draw("celeba", figure)
    return trials


def _trial(runner: Runner, bound: str, seed: int) -> Row:
    faces = images.celeba()
    job = {
        "data": faces.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-6},
        "constraints": [
            raco.DemographicParity(
                by=("Male",), bound=1 if bound == "free" else float(bound), on="records"
            )
        ],
        "model": {"kind": "resnet16", "micro_batch": 2 if runner.quick else None},
        "strategy": {"steps": 1, "sample_rate": 1.0}
        if runner.quick
        else {"steps": 448, "sample_rate": 0.05, "learning_rate": 0.002},
    }
    trained = raco.fit(job, faces.training, seed=seed, device=runner.device)
    found = trained.evaluate(faces.test)
    return {
        "accuracy": found["accuracy"]["estimate"],
        "gap": found["constraints"][0]["estimate"],
        "verdict": trained.report["constraints"][0]["verdict"],
    }
