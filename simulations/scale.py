"""CPU time and peak memory of whole `flower-raco train` processes, as a table grows."""

import os
import resource
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tomli_w

import flower_raco
from simulations import census
from simulations.memory import bytes_in
from simulations.runner import Row, Runner, panels, tracked


class Case(NamedTuple):
    sites: int
    is_wide: bool = False
    """Whether it has every occupation and place of birth, or only twenty bands of occupations."""


CASES = {"1": Case(1), "5": Case(5), "46": Case(46), "wide": Case(1, is_wide=True)}

_NUMBERS = {"AGEP": (17, 90), "SCHL": (1, 24), "WKHP": (1, 80)}
_LABEL = "PINCP"
_TRAIN = """
import atexit, pathlib
from flower_raco.cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
main()
"""
"""The command, which then tells its own peak. `getrusage` would count its parent's memory too."""


def run(runner: Runner, names: list[str], peer: Path | None = None) -> pd.DataFrame:
    """Train on a tenth of ACSIncome and on all of it. Times are never taken from an earlier run.

    `peer` is another checkout of the package, which takes turns with this one.
    """
    checkouts = {"ours": Path(flower_raco.__file__).parents[1]}
    if peer:
        if not (peer / "flower_raco").is_dir():
            raise flower_raco.UserError(f"{peer} is not a checkout of flower-raco")
        checkouts["peer"] = peer.absolute()
    states = census.INCOME_STATES[: 1 if runner.quick else None]
    everyone = pd.concat(census.state_table("ACSIncome", 2018, state) for state in states)
    sizes = [len(everyone)] if runner.quick else [len(everyone) // 10, len(everyone)]
    found = []
    for name, rows in tracked(list(product(names, sizes)), "scale"):
        with tempfile.TemporaryDirectory() as folder:
            words = _written(Path(folder), everyone, CASES[name], rows, runner.quick)
            for who, checkout in checkouts.items():
                measured = _measured(checkout, Path(folder), [*words, "--out", who], rows)
                found.append({"case": name, "rows": rows, "checkout": who, **measured})
    trials = runner.write("scale", pd.DataFrame(found).round(2))
    figure, all_axes = panels(2)
    for axes, column in zip(all_axes, ("microseconds_a_row", "bytes_a_row"), strict=True):
        wide = trials.pivot(index="case", columns=["checkout", "rows"], values=column)
        wide.plot.bar(ax=axes, rot=0, ylabel=column.replace("_", " "))
    runner.draw("scale", figure)
    return trials


def _written(folder: Path, table: pd.DataFrame, case: Case, rows: int, quick: bool) -> list[str]:
    """Write the job and each site's file, and return the words of the command that trains."""
    if not case.is_wide:
        table = table.drop(columns="POBP").assign(OCCP=table["OCCP"] // 500)
    columns: dict[str, Any] = {n: {"min": low, "max": high} for n, (low, high) in _NUMBERS.items()}
    for name in table.columns.drop([*_NUMBERS, _LABEL]):
        columns[name] = {"categories": sorted(map(int, table[name].unique()))}
    job = {
        "data": {"label": _LABEL, "classes": ["False", "True"], "columns": columns},
        "privacy": {"epsilon": 1.0, "delta": 1e-7},
        "constraints": [{"kind": "demographic_parity", "by": "SEX", "bound": 0.05}],
        "strategy": {"steps": 4} if quick else {},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    chosen, files = table.sample(rows, random_state=0), [f"{at}.csv" for at in range(case.sites)]
    for site, file in enumerate(files):
        chosen[site :: case.sites].to_csv(folder / file, index=False)
    return ["train", "job.toml", *files]


def _measured(checkout: Path, folder: Path, words: list[str], rows: int) -> Row:
    start, environment = _seconds_of_children(), os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-c", _TRAIN, *words]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise flower_raco.UserError(f"the training with {checkout} failed: {done.stderr}")
    seconds, peak = _seconds_of_children() - start, bytes_in(done.stdout, "VmHWM")
    return {
        "cpu_seconds": seconds,
        "peak_mb": peak / 1e6,
        "microseconds_a_row": 1e6 * seconds / rows,
        "bytes_a_row": peak / rows,
    }


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
