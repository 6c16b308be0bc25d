"""The options of a run on simulated sites, shared by the Python API and the command line."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flwr.app import MetricRecord

    from flower_raco.core.records.reading import Source
    from flower_raco.run.warm_start import RunSource

Progress = Callable[[int, int], None]
"""A progress callback, which is called as `progress(finished_rounds, total_rounds)`."""

OnRound = Callable[[int, "MetricRecord"], object]
"""A callback for released estimates, which is called as `on_round(round_number, metrics)`."""

MAX_ROWS = 2_000_000
"""The most rows in a synthetic table. With 50 columns, drawing this many takes about 4 GB."""


@dataclass(frozen=True)
class Options:
    """How to run a job on simulated sites. `fit` describes each option in full.

    Attributes:
        split: How to split a single table over sites, in one of the forms of `parse_split`.
        images: The folder that image paths are relative to.
        ledger: The file that tracks a lifetime privacy budget, to which the run is charged.
        resume: Whether to continue the stopped run in `out`.
        seed: Makes the run repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        out: The folder for the checkpoint and the result.
        progress: Called after each round, as `progress(finished_rounds, total_rounds)`.
        held_out: Test tables for a private evaluation, one for each training table.
        start: An earlier run to warm-start from.
        on_round: Called with each round's number and its released estimates.
    """

    split: int | str | None = None
    images: str | PathLike[str] | None = None
    ledger: str | PathLike[str] | None = None
    resume: bool = False
    seed: int | None = None
    device: str = "auto"
    out: str | PathLike[str] | None = None
    progress: Progress | None = None
    held_out: "Source | Sequence[Source]" = ()
    start: "RunSource | None" = None
    on_round: OnRound | None = None
