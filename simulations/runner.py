"""Runs an experiment's trials, and keeps each result at once, so that a stopped sweep goes on."""

import json
import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
from rich.console import Console
from rich.progress import track

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")
Row = dict[str, Any]
Trial = Callable[..., Row]
"""Takes a point's settings as keywords, and returns what it measured."""
FAILURE = "failure"
"""The column that holds the error of a point that could not be measured."""


def grid(**choices: Iterable[Any]) -> list[Row]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


@dataclass(frozen=True)
class Runner:
    out: Path
    quick: bool = False
    device: str = "auto"
    workers: int = 1
    seed_count: int | None = None

    def seeds(self, usual: int) -> range:
        return range(self.seed_count or (1 if self.quick else usual))

    def sweep(self, name: str, trial: Trial, points: Sequence[Row]) -> pd.DataFrame:
        """A row for each point, which is also written to `name.csv`."""
        journal = self._path(name, ".trials")
        journal.mkdir(exist_ok=True)
        done = {key: row for file in journal.glob("*.json") for key, row in [_read(file)]}
        left = [point for point in points if _key(point) not in done]
        with closing(self._results(trial, left)) as results:  # type: ignore[type-var]
            for point, found in tracked(results, name, len(left)):
                done[_key(point)] = {**point, **found}
                draft = journal / "draft"
                draft.write_text(json.dumps([_key(point), done[_key(point)]]))
                draft.replace(journal / f"{sha256(_key(point).encode()).hexdigest()[:16]}.json")
        return self.write(name, pd.DataFrame([done[_key(point)] for point in points]))

    def measure(self, name: str, trial: Trial, points: Sequence[Row]) -> pd.DataFrame:
        """Measure the points anew, one at a time, and rewrite `name.csv` after each.

        A point that fails gets its error in the column `FAILURE`, and the rest go on. Except in the
        tiny form, the trials run in a child process that is replaced after a failure, since a trial
        can be killed for its memory, or leave a GPU unusable for its process.
        """
        rows: list[Row] = []
        child = _pool(1)
        try:
            for point in tracked(points, name):
                attempt = partial(_attempt, trial, point)
                try:
                    _, found = attempt() if self.quick else child.submit(attempt).result()
                except Exception as error:
                    traceback.print_exception(error)
                    found = {FAILURE: f"{type(error).__name__}: {error}"}
                    child.shutdown()
                    child = _pool(1)
                rows.append({**point, **found})
                self.write(name, pd.DataFrame(rows))
        finally:
            child.shutdown(cancel_futures=True)
        return pd.DataFrame(rows)

    def write(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        table.to_csv(self._path(name, ".csv"), index=False)
        return table

    def draw(self, name: str, figure: "Figure") -> None:
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(self._path(name, ".png"), dpi=110)

    def _path(self, name: str, suffix: str) -> Path:
        self.out.mkdir(parents=True, exist_ok=True)
        return self.out / f"{name}{'-quick' if self.quick else ''}{suffix}"

    def _results(self, trial: Trial, points: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
        if self.workers == 1:
            yield from (_attempt(trial, point) for point in points)
            return
        threads = str(max((os.cpu_count() or 1) // self.workers, 1))
        os.environ |= {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        pool = _pool(self.workers)
        try:
            for future in as_completed(pool.submit(_attempt, trial, point) for point in points):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def tracked(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """With a progress bar that redraws only between items, and so disturbs no timing."""
    return track(items, title, total, auto_refresh=False, console=Console(stderr=True))


def panels(count: int, columns: int = 3) -> tuple["Figure", list[Any]]:
    from matplotlib.figure import Figure

    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((max(4.3 * columns, 6.5), 3.7 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def _pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def _attempt(trial: Trial, point: Row) -> tuple[Row, Row]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return point, trial(**point)


def _key(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


def _read(file: Path) -> tuple[str, Row]:
    key, row = json.loads(file.read_text())
    return key, row
