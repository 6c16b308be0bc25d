"""What to do with a job: train, sweep a constraint's bound (`frontier`), tune, or run a query."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flower_raco.cli.console import tell
from flower_raco.core.base.errors import UserError, suggestion

if TYPE_CHECKING:
    from flower_raco.analyses.trials import Series
    from flower_raco.budget import Stages
    from flower_raco.coordinator.coordinator import Coordinator
    from flower_raco.core.records.embedding import Embedder
    from flower_raco.job.job import Job

_TRAINING_COMMANDS = "train", "frontier", "tune"


@dataclass(frozen=True)
class Task:
    """The command-line arguments that decide the privacy plan (which noisy sums are released).

    `site approve` and `coordinate` both build a `Task`, so the same arguments give a site and the
    coordinator the same plan.

    Attributes:
        job_file: The path of the job file.
        changes: The job's overrides from `--set`, each as KEY=VALUE.
        command: "train", "frontier", "tune" or the name of a query.
        bounds: For `frontier`, the values of the constraint's bound to train at, separated by
            commas.
        constraint: For `frontier`, the constraint to vary, counting from 1.
        tries: For tuning, the values from `--try`, each as KEY=A,B.
        score: For tuning, the metric that ranks the trials.
        rows: For `synthesize`, the number of rows to write. It does not affect the plan.

    Raises:
        UserError: If the command is unknown, or a flag belongs to another command.
    """

    job_file: Path
    changes: list[str] | None
    command: str = "train"
    bounds: str | None = None
    constraint: int = 1
    tries: list[str] | None = None
    score: str = "accuracy"
    rows: int | None = None

    def __post_init__(self) -> None:
        from flower_raco.queries.asking import QUERIES

        known = *_TRAINING_COMMANDS, *QUERIES
        if self.command not in known:
            raise UserError(f"unknown command {self.command!r}; {suggestion(self.command, known)}")
        if self.command != "frontier" and (self.bounds or self.constraint != 1):
            raise UserError("--bounds and --constraint need the word frontier after the job file")
        if self.command != "tune" and (self.tries or self.score != "accuracy"):
            raise UserError("--try and --score need the word tune after the job file")
        if self.command != "synthesize" and self.rows:
            raise UserError("--rows needs the word synthesize after the job file")
        if self.command == "tune" and not self.tries:
            raise UserError("tune needs --try, as in --try strategy.learning_rate=1,3,10")

    @property
    def is_query(self) -> bool:
        """Whether the task is a query, such as `describe`, and so trains no model."""
        return self.command not in _TRAINING_COMMANDS

    @property
    def activity(self) -> str:
        """The title of the progress bar."""
        return "Querying" if self.is_query else "Training"

    def load_job(self, embedder: "Embedder | None" = None) -> "Job":
        """Return the job from its file, with the `--set` overrides applied.

        Args:
            embedder: Opens the pretrained encoders that embed the job's text or image columns. A
                site passes its own embedder.
        """
        from flower_raco.job.job import Job

        return Job.load(self.job_file, self.changes or (), embedder=embedder)

    def plan_inputs(self, job: "Job") -> "tuple[Job, Stages | None]":
        """Return the arguments that `make_plan` needs to make this task's privacy plan.

        Args:
            job: The job from `load_job`.

        Returns:
            The job to send to the sites (a query sends a modified copy), and the function that
            divides the privacy budget among the releases. The function is None for a single
            training run, whose strategy divides the budget.
        """
        from flower_raco.queries.asking import QUERIES

        if self.is_query:
            asked = QUERIES[self.command].asked(job)
            return asked, partial(QUERIES[self.command].stages, asked)
        return job, None if self.command == "train" else self._series(job).stages

    def coordinator(self, job: "Job") -> "Coordinator[Any]":
        """Return the coordinator that runs this task's rounds.

        Args:
            job: The job from `load_job`.
        """
        from flower_raco.analyses.series import SeriesStrategy
        from flower_raco.analyses.strategy import strategy_for
        from flower_raco.queries.asking import QueryCoordinator

        if self.is_query:
            return QueryCoordinator(self.command, job, **({"rows": self.rows} if self.rows else {}))
        return strategy_for(job) if self.command == "train" else SeriesStrategy(self._series(job))

    def as_typed(self) -> str:
        """Return the task as command-line text, which a site stores as its approval's title."""
        words = [] if self.command == "train" else [self.command]
        words += ["--bounds", self.bounds] if self.bounds else []
        words += ["--constraint", str(self.constraint)] if self.constraint != 1 else []
        words += [word for each in self.tries or () for word in ("--try", each)]
        words += ["--score", self.score] if self.score != "accuracy" else []
        words += [word for each in self.changes or () for word in ("--set", each)]
        return shlex.join([self.job_file.name, *words])

    def tell_where(self, out: Path) -> None:
        """Tell the user where to find the finished task's files.

        Args:
            out: The folder that the result was written to.
        """
        result, page = "answer" if self.is_query else "run", out / "report.html"
        tell(f"The {result} is in {out}" + (f"; open {page}" if page.exists() else ""))
        if self.command == "frontier":
            tell(f"The plot is {out / 'frontier.png'}; each bound's model is in {out / 'points'}")

    def _series(self, job: "Job") -> "Series":
        """Return the series of training runs that `frontier` or `tune` will carry out."""
        from flower_raco.analyses.trials import frontier_trials, search_trials

        if self.command == "tune":
            return search_trials(job, self._choices(), self.score)
        try:
            bounds = [float(bound) for bound in self.bounds.split(",")] if self.bounds else []
        except ValueError:
            raise UserError(f"--bounds {self.bounds}: write numbers, as in 0.02,0.05,0.1") from None
        return frontier_trials(job, bounds, self.constraint)

    def _choices(self) -> dict[str, list[Any]]:
        """Parse the `--try` flags into the values to try for each key."""
        from flower_raco.job.job import parse_value

        choices: dict[str, list[Any]] = {}
        for key, equals, values in (each.partition("=") for each in self.tries or ()):
            if not equals:
                raise UserError(f"--try {key}: write KEY=A,B, as in strategy.learning_rate=1,3,10")
            choices.setdefault(key.strip(), []).extend(map(parse_value, values.split(",")))
        return choices
