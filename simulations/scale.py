"""Time and peak memory of a whole training from CSV files, as the rows and the sites grow."""

import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import flower_raco as raco
from simulations import tables
from simulations.census import INCOME_STATES
from simulations.memory import peak_bytes
from simulations.runner import Row, Runner, grid, panels

CASES = ("1", "5", "46")
"""How many sites."""


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    table = tables.acs_income(" ".join(INCOME_STATES[: 1 if runner.quick else None]))
    everyone = pd.concat([*table.sites, table.test])
    job = {
        "data": table.data,
        "privacy": {"epsilon": 1.0, "delta": 1e-7},
        "constraints": [{"kind": "demographic_parity", "by": "SEX", "bound": 0.05}],
        "strategy": {"steps": 2} if runner.quick else {},
    }

    def trial(sites: int, rows: int) -> Row:
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1) as fresh,
        ):
            chosen = everyone.sample(rows, random_state=0)
            files = [Path(folder, f"{site}.csv") for site in range(sites)]
            for site, file in enumerate(files):
                chosen[site::sites].to_csv(file, index=False)
            return fresh.apply(_measured, (job, files, rows))

    sizes = [3_000] if runner.quick else [110_000, 1_100_000]
    trials = Runner(runner.out, runner.quick).sweep(
        "scale", trial, grid(sites=map(int, names), rows=sizes)
    )
    figure, all_axes = panels(2)
    for axes, column in zip(all_axes, ("microseconds_a_row", "peak_over_table"), strict=True):
        wide = trials.pivot(index="sites", columns="rows", values=column)
        wide.plot.bar(ax=axes, rot=0, ylabel=column.replace("_", " "))
    runner.draw("scale", figure)
    return trials.round(2)


def _measured(job: dict[str, Any], files: list[Path], rows: int) -> Row:
    """In a process of its own. A first tiny run does the imports."""
    small = raco.fit(job | {"strategy": {"steps": 1}}, pd.read_csv(files[0], nrows=50))
    encoded = rows * (small.parameters.size * np.dtype(np.float64).itemsize)
    start = time.perf_counter()
    peak = peak_bytes(lambda: raco.fit(job, files))
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "microseconds_a_row": 1e6 * seconds / rows,
        "table_mb": encoded / 1e6,
        "peak_mb": peak / 1e6,
        "peak_over_table": peak / encoded,
    }
