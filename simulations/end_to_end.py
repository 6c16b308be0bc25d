"""The time from a file to a model of a given accuracy at epsilon 1, beside Opacus's.

Every run is a new process, so starting Python, imports, reading, calibrating the noise and tracing
the network all count. Tuning and testing do not. `end_to_end_search` finds the tuned settings.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import tomli_w

import flower_raco as raco
from simulations import images, tables
from simulations.end_to_end_programs import DELTA, EPSILON, Settings
from simulations.runner import FAILURE, Row, Runner, grid


class Task(NamedTuple):
    """The test accuracy to reach, and each program's settings, where None means our defaults."""

    target: float
    settings: dict[str, Settings | None]


CASES = {
    "adult": Task(0.845, {"ours": None, "opacus": Settings(0.5, 256, 1.0)}),
    "mnist": Task(0.90, {"ours": Settings(0.25, 256, 0.4), "opacus": Settings(0.25, 256, 0.4)}),
}


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """Run the programs in turns, and return their median times and their accuracies."""
    points = grid(data=names, run=runner.seeds(3), program=["ours", "opacus"])
    with written(names, runner.quick) as folder:
        runs = runner.measure("end_to_end", partial(_timed, folder), points)
    if FAILURE in runs:
        return runs
    summary = runs.groupby(["data", "program", "target"], sort=False).agg(
        seconds=("seconds", "median"),
        accuracy=("accuracy", "mean"),
        lowest_accuracy=("accuracy", "min"),
    )
    return summary.round(4).reset_index()


@contextmanager
def written(names: list[str], quick: bool) -> Iterator[Path]:
    """Write the tasks' training and test files to a temporary folder, and yield the folder."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "adult" in names:
            privacy = {"epsilon": EPSILON, "delta": DELTA}
            job = {"data": tables.adult().data, "privacy": privacy}
            (folder / "job.toml").write_text(tomli_w.dumps(job))
            for file, rows in zip(files_of(folder, "adult"), raco.load_adult(), strict=True):
                rows.to_csv(file, index=False)
        if "mnist" in names:
            kept = slice(600 if quick else None)
            for file, part in zip(files_of(folder, "mnist"), ("train", "t10k"), strict=True):
                pixels, labels = images.idx("mnist", part)
                np.savez(file, pixels=pixels[kept], labels=labels[kept])
        yield folder


def files_of(folder: Path, data: str) -> tuple[str, str]:
    """Return the paths of a task's training file and test file."""
    suffix = "csv" if data == "adult" else "npz"
    return str(folder / f"training.{suffix}"), str(folder / f"test.{suffix}")


def _timed(folder: Path, data: str, run: int, program: str) -> Row:
    task, (training, test) = CASES[data], files_of(folder, data)
    given = {"program": program, "training": training, "test": test}
    command = [sys.executable, "-m", "simulations.end_to_end_programs"]
    command.append(json.dumps(given | {"settings": task.settings[program]}))
    start = time.time()
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent))
    seconds = found["trained_at"] - start
    return {"target": task.target, "seconds": seconds, "accuracy": found["accuracy"]}
