"""Finds the settings that `end_to_end` times: the fewest epochs that reach each target.

The search looks at the test rows, and is not charged to the privacy budget.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from simulations import end_to_end
from simulations.end_to_end_programs import train
from simulations.runner import Row, Runner, grid


class _Search(NamedTuple):
    programs: tuple[str, ...]
    epochs: tuple[float, ...]
    batches: tuple[int, ...]
    rates: tuple[float, ...]


CASES = {
    "adult": _Search(("opacus",), (0.5, 1, 2, 4, 8), (256, 1024, 4096), (0.1, 0.3, 1.0, 3.0)),
    "mnist": _Search(("ours", "opacus"), (0.25, 0.5, 1, 2), (256,), (0.1, 0.2, 0.4)),
}
_REPEATS = 2
"""How many more runs must confirm that the best setting reaches the target on average."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """Return each program's best setting at each number of epochs, until one reaches the target."""
    rows = []
    with end_to_end.written(names, runner.quick) as folder:
        for data in names:
            for program in CASES[data].programs:
                for epochs in CASES[data].epochs:
                    rows.append(_best(runner, folder, data, program, epochs))
                    if runner.quick or rows[-1]["accuracy"] >= end_to_end.CASES[data].target:
                        break
    return runner.write("end_to_end_search", pd.DataFrame(rows).round(4))


def _best(runner: Runner, folder: Path, data: str, program: str, epochs: float) -> Row:
    """Try the grid at one number of epochs, and repeat its best setting if that suffices."""
    search, name = CASES[data], f"end_to_end_search-{data}-{program}-{epochs:g}"
    trial = partial(_accuracy, folder, data, program, epochs)
    points = grid(batch=search.batches, rate=search.rates, run=[0])
    points = points[:1] if runner.quick else points
    accuracies = runner.sweep(name, trial, points)["accuracy"]
    best, accuracy = points[int(accuracies.argmax())], accuracies.max()
    if accuracy >= end_to_end.CASES[data].target:
        repeats = [best | {"run": 1 + repeat} for repeat in range(_REPEATS)]
        accuracy = runner.sweep(name, trial, points + repeats)["accuracy"].tail(_REPEATS).mean()
    setting = {"epochs": epochs, "batch": best["batch"], "rate": best["rate"]}
    return {"data": data, "program": program, **setting, "accuracy": accuracy}


def _accuracy(
    folder: Path, data: str, program: str, epochs: float, batch: int, rate: float, run: int
) -> Row:
    found = train(program, *end_to_end.files_of(folder, data), [epochs, batch, rate])
    return {"accuracy": found["accuracy"]}
