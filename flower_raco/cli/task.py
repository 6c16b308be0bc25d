"""What is done with a job, for every command that runs or approves a plan."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flower_raco.cli.console import Changes, JobFile, option
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.options import MAX_ROWS
from flower_raco.queries.registry import QUERIES

if TYPE_CHECKING:
    from flower_raco.coordinator.coordinator import Coordinator
    from flower_raco.core.records.embedding import Embedder
    from flower_raco.job.job import Job

COMMANDS = ("train", "frontier", "tune", *QUERIES)
_WHICH = typer.Argument(metavar=f"[{'|'.join(COMMANDS)}]", help="What is done with the job.")
_BOUNDS = option("A,B,...", "A frontier's; by default, four about the job's own.")
_MOVED = option("N", "Which one a frontier moves, from 1.")
_TRY = option("KEY=A,B,...", "What tune tries, as in strategy.learning_rate=1,3,10.", "--try")
_ROWS = option("N", "For synthesize; by default, the released count.", min=1, max=MAX_ROWS)
_SCORE = typer.Option(help="For tune: accuracy, mean-class or worst-class.")


@dataclass(frozen=True, kw_only=True)
class Task:
    """The words of a command line that decide which plan is made."""

    job_file: JobFile
    command: Annotated[str, _WHICH] = "train"
    bounds: Annotated[str | None, _BOUNDS] = None
    constraint: Annotated[int, _MOVED] = 1
    tries: Annotated[list[str] | None, _TRY] = None
    score: Annotated[str, _SCORE] = "accuracy"
    rows: Annotated[int | None, _ROWS] = None
    changes: Changes = None

    def __post_init__(self) -> None:
        if self.command not in COMMANDS:
            raise UserError(
                f"unknown command {self.command!r}; {suggestion(self.command, COMMANDS)}"
            )
        if self.command != "frontier" and (self.bounds or self.constraint != 1):
            raise UserError("--bounds and --constraint need the word frontier after the job")
        if self.command != "tune" and (self.tries or self.score != "accuracy"):
            raise UserError("--try and --score need the word tune after the job")
        if self.command != "synthesize" and self.rows:
            raise UserError("--rows needs the word synthesize after the job")
        if self.command == "tune" and not self.tries:
            raise UserError("tune needs --try, as in --try strategy.learning_rate=1,3,10")

    def job(self, embedder: "Embedder | None" = None) -> "Job":
        from flower_raco.job.job import Job

        return Job.load(self.job_file, self.changes or (), embedder=embedder)

    def coordinator(self, job: "Job") -> "Coordinator[Any]":
        from flower_raco.analyses.series import SeriesStrategy
        from flower_raco.analyses.strategy import strategy_for
        from flower_raco.analyses.trials import frontier_trials, search_trials
        from flower_raco.queries.asking import Asking

        if self.command == "frontier":
            return SeriesStrategy(frontier_trials(job, self._bounds(), self.constraint))
        if self.command == "tune":
            return SeriesStrategy(search_trials(job, self._choices(), self.score))
        if self.command in QUERIES:
            return Asking(self.command, job, **self.settings)
        return strategy_for(job)

    @property
    def settings(self) -> dict[str, Any]:
        """What a query is told about its answer."""
        return {"rows": self.rows} if self.rows else {}

    @property
    def doing(self) -> str:
        """The title of the progress bar."""
        return "Asking" if self.command in QUERIES else "Training"

    def as_typed(self) -> str:
        words = [] if self.command == "train" else [self.command]
        words += ["--bounds", self.bounds] if self.bounds else []
        words += ["--constraint", str(self.constraint)] if self.constraint != 1 else []
        words += [word for each in self.tries or () for word in ("--try", each)]
        words += ["--score", self.score] if self.score != "accuracy" else []
        words += [word for each in self.changes or () for word in ("--set", each)]
        return shlex.join([self.job_file.name, *words])

    def _bounds(self) -> list[float]:
        try:
            return [float(bound) for bound in self.bounds.split(",")] if self.bounds else []
        except ValueError:
            raise UserError(f"--bounds {self.bounds}: write numbers, as in 0.02,0.05,0.1") from None

    def _choices(self) -> dict[str, list[Any]]:
        from flower_raco.job.job import value_of

        choices: dict[str, list[Any]] = {}
        for key, equals, values in (each.partition("=") for each in self.tries or ()):
            if not equals:
                raise UserError(f"--try {key}: write KEY=A,B, as in strategy.learning_rate=1,3,10")
            choices.setdefault(key.strip(), []).extend(map(value_of, values.split(",")))
        return choices


WORDS: Mapping[str, Parameter] = signature(Task).parameters
"""A task's fields as a command's parameters."""
