"""What to do with a job: train, sweep a bound (`frontier`), tune, validate, or run a query."""

import shlex
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flower_raco.cli.console import tell
from flower_raco.core.base.errors import UserError, suggestion

if TYPE_CHECKING:
    from flower_raco.analyses.trials import Series
    from flower_raco.analyses.validated_model import ValidatedModel
    from flower_raco.budget import Stages
    from flower_raco.coordinator.coordinator import Coordinator
    from flower_raco.core.records.embedding import Embedder
    from flower_raco.job.job import Job

_TRAINING_COMMANDS = "train", "frontier", "tune"
_OWNERS = {
    "frontier": ("bounds", "constraint"),
    "tune": ("tries", "score"),
    "synthesize": ("rows",),
    "describe": ("by",),
    "cluster": ("k", "rank"),
    "validate": ("run", "predictions", "scores", "threshold", "no_labels"),
}
"""The fields of `Task` that belong to one command."""


@dataclass(frozen=True)
class Task:
    """The command-line arguments that decide the privacy plan (which noisy sums are released).

    `site approve` and `coordinate` both build a `Task`, so the same arguments give a site and the
    coordinator the same plan.

    Attributes:
        job_file: The path of the job file.
        changes: The job's overrides from `--set`, each as KEY=VALUE.
        command: "train", "frontier", "tune", "validate" or the name of a query.
        bounds: For `frontier`, the values of the constraint's bound to train at, separated by
            commas.
        constraint: For `frontier`, the constraint to vary, counting from 1.
        tries: For tuning, the values from `--try`, each as KEY=A,B.
        score: For tuning, the metric that ranks the trials.
        rows: For `synthesize`, the number of rows to write. It does not affect the plan.
        by: For `describe`, the column by whose groups to describe the others.
        k: For `cluster`, the number of clusters.
        rank: For `cluster`, the dimensions of each cluster's subspace.
        run: For `validate`, the folder of the run whose model is measured.
        predictions: For `validate`, the column of an external model's predicted classes.
        scores: For `validate`, the columns of that model's probabilities.
        threshold: For `validate`, the least score at which the second class is predicted.
        no_labels: For `validate`, whether to leave the label unread.
        by_site: For `train`, `tune` and `validate`, whether to report each site's own figures.

    Raises:
        UserError: If the command is unknown, or a flag belongs to another command.
    """

    job_file: Path
    changes: list[str] | None
    command: str = "train"
    bounds: str | None = None
    constraint: int = 1
    tries: list[str] | None = None
    score: str | None = None
    rows: int | None = None
    _: KW_ONLY
    by: str | None = None
    k: int | None = None
    rank: int | None = None
    run: Path | None = None
    predictions: str | None = None
    scores: list[str] | None = None
    threshold: float | None = None
    no_labels: bool = False
    by_site: bool = False

    def __post_init__(self) -> None:
        if self.is_query:  # The queries take a while to import, which a training run is spared.
            from flower_raco.queries.asking import QUERIES

            if self.command not in QUERIES:
                hint = suggestion(self.command, (*_TRAINING_COMMANDS, "validate", *QUERIES))
                raise UserError(f"unknown command {self.command!r}; {hint}")
        for command, names in _OWNERS.items():
            given = [_flag(name) for name in names if self._is_given(name)]
            if given and command != self.command:
                raise UserError(f"{given[0]} needs the word {command} after the job file")
        if self.by_site and self.is_query:
            raise UserError("a query takes no --by-site; describe has --by @site")
        if self.command == "cluster" and self.k is None:
            raise UserError("cluster needs --k, the number of clusters")
        if self.command == "tune" and not self.tries:
            raise UserError("tune needs --try, as in --try strategy.learning_rate=1,3,10")

    @property
    def is_query(self) -> bool:
        """Whether the task is a query, such as `describe`, and so trains no model."""
        return self.command not in (*_TRAINING_COMMANDS, "validate")

    @property
    def activity(self) -> str:
        """The title of the progress bar."""
        if self.command == "validate":
            return "Validating"
        return "Querying" if self.is_query else "Training"

    def load_job(self, embedder: "Embedder | None" = None) -> "Job":
        """Return the job from its file, with the `--set` overrides applied.

        Args:
            embedder: Opens the pretrained encoders that embed the job's text or image columns. A
                site passes its own embedder.
        """
        from flower_raco.job.job import Job

        job = Job.load(self.job_file, self.changes or (), embedder=embedder)
        return job.with_figures_by_site(self.by_site)

    def validated_model(self) -> "ValidatedModel":
        """Return the model that the flags of `validate` name."""
        from flower_raco.analyses.validated_model import ValidatedModel

        return ValidatedModel.of(self.run, self.predictions, self.scores, self.threshold)

    def plan_inputs(self, job: "Job") -> "tuple[Job, Stages | None]":
        """Return the arguments that `make_plan` needs to make this task's privacy plan.

        Args:
            job: The job from `load_job`.

        Returns:
            The job to send to the sites (a query or a validation sends a modified copy), and the
            function that divides the privacy budget among the releases. The function is None for a
            single training run, whose strategy divides the budget.
        """
        coordinator = self.coordinator(job)
        return coordinator.job, coordinator.stages

    def coordinator(self, job: "Job") -> "Coordinator[Any]":
        """Return the coordinator that runs this task's rounds.

        Args:
            job: The job from `load_job`.
        """
        from flower_raco.analyses.series import SeriesStrategy
        from flower_raco.analyses.strategy import strategy_for
        from flower_raco.analyses.validation import Validator
        from flower_raco.queries.asking import QueryCoordinator

        if self.command == "validate":
            return Validator(job, self.validated_model(), labelled=not self.no_labels)
        if self.is_query:
            names = filter(self._is_given, _OWNERS.get(self.command, ()))
            given = {name: getattr(self, name) for name in names}
            return QueryCoordinator(self.command, job, **given)
        return strategy_for(job) if self.command == "train" else SeriesStrategy(self._series(job))

    def as_typed(self) -> str:
        """Return the task as command-line text, which a site stores as its approval's title."""
        words = [] if self.command == "train" else [self.command]
        for name in filter(self._is_given, [*_OWNERS.get(self.command, ()), "by_site"]):
            value = getattr(self, name)
            for each in value if isinstance(value, list) else [value]:
                words += [_flag(name)] if each is True else [_flag(name), str(each)]
        words += [word for each in self.changes or () for word in ("--set", each)]
        return shlex.join([self.job_file.name, *words])

    def tell_where(self, out: Path) -> None:
        """Tell the user where to find the finished task's files.

        Args:
            out: The folder that the result was written to.
        """
        result = "answer" if self.is_query else "report" if self.command == "validate" else "run"
        page = out / "report.html"
        tell(f"The {result} is in {out}" + (f"; open {page}" if page.exists() else ""))
        if self.command == "frontier":
            tell(f"The plot is {out / 'frontier.png'}; each bound's model is in {out / 'points'}")

    def _is_given(self, name: str) -> bool:
        """Return whether a field differs from its default."""
        return getattr(self, name) not in (getattr(Task, name), [])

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


def _flag(field: str) -> str:
    """Return the flag that sets a field of `Task`."""
    return "--try" if field == "tries" else f"--{field.replace('_', '-')}"
