"""The model that a validation measures, and the job that the sites are sent for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flower_raco.constraints.base import Constraint
from flower_raco.constraints.named import PositiveRate
from flower_raco.core.base.errors import UserError, listing, warn_of_data
from flower_raco.core.spec.columns import Column
from flower_raco.core.spec.external import ExternalOutputs
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import START
from flower_raco.job.job import SET_BY_THE_MODEL, Job
from flower_raco.run.warm_start import RunSource, WarmStart
from flower_raco.strategies.monotone import without_order

_FILE_FORMAT = {"decimal", "thousands", "encoding", "header", "date_format"}
"""The `[data]` keys that describe the files. A run's values apply where the job gives none."""
NEEDS_LABELS = "It needs the labels, which this validation did not read."
NEEDS_EARLIER_MODEL = (
    "It needs the earlier model's predictions. Store them in a column, and name that as the "
    "constraint's `column`."
)


@dataclass(frozen=True)
class ValidatedModel:
    """A fixed model: one of this package's runs, or an external model's stored outputs.

    Attributes:
        run: The run whose model the sites compute, or None for an external model.
        external: The columns with the external model's outputs, or None for a run.
        kind: The name of the Python class that made those outputs, if they come from `model=`.
    """

    run: WarmStart | None = None
    external: ExternalOutputs | None = None
    kind: str | None = None

    @classmethod
    def of(
        cls,
        run: RunSource | None = None,
        predictions: str | None = None,
        scores: str | Sequence[str] | None = None,
        threshold: float | None = None,
    ) -> "ValidatedModel":
        """Return the model that a user's options name.

        Args:
            run: A finished run, or its folder.
            predictions: The column of an external model's predicted classes.
            scores: The column of its probabilities, or one column for each class.
            threshold: The least score at which the second of two classes is predicted.

        Raises:
            UserError: If the options name no model or two, or the run cannot be read.
        """
        names = (
            [scores] if isinstance(scores, str | int) else list(() if scores is None else scores)
        )
        has_columns = bool(names) or predictions is not None
        if has_columns == (run is not None):
            raise UserError("name one model to validate: a --run, or its --scores or --predictions")
        if run is None:
            given = {"predictions": predictions, "scores": names, "threshold": threshold}
            return cls(external=ExternalOutputs.checked(given, "the options"))
        if threshold is not None:
            raise UserError("a run's model makes its own predictions; leave out --threshold")
        return cls(run=WarmStart.of(run))

    @property
    def has_scores(self) -> bool:
        """Whether the model gives probabilities, and not only predicted classes."""
        return self.external is None or bool(self.external.scores)

    @property
    def has_measurable_calibration(self) -> bool:
        """Whether each class's stated probability follows from that class's score alone.

        A run's calibrated probabilities of three or more classes are rescaled to add up to 1, so
        each depends on all the scores, which no histogram of one class's scores can show.
        """
        calibration = self.run.run.typed_report.calibration if self.run else None
        return calibration is None or len(calibration.classes) == 1

    def asked(self, job: Job, labelled: bool) -> Job:
        """Return the job to send to the sites. It reads only this model's columns and the groups.

        A constraint that cannot be checked is replaced by one that always holds and has the same
        groups, whose shares are then still measured.

        Args:
            job: The job as the user wrote it.
            labelled: Whether the sites read the label.

        Raises:
            UserError: If the job is a regression, or its classes do not suit the model.
        """
        if job.data.range:
            raise UserError("validate measures classifiers; for a regression, use `evaluate`")
        self._warn_of_unkept_order(job)
        constraints = [
            _counting_groups_of(each, job) if why_unchecked(each, job, labelled) else each
            for each in job.constraints
        ]
        needed = {name for each in constraints for name in each.columns}
        groups = {
            name: without_order(column).model_copy(update={"feature": False})
            for name, column in job.data.columns.items()
            if name in needed
        }
        ignored = {"columns", "input", *SET_BY_THE_MODEL}
        data = {key: value for key, value in job.data.as_table().items() if key not in ignored}
        data |= {"columns": groups, "external": self.external, "labelled": labelled}
        model: Any = {}
        costs = self.run.run.job.costs if self.run else None  # The model predicts by its own.
        if self.run:
            trained = self.run.run.job
            data |= _with_features(trained.data, job.data, groups)
            model = trained.model.model_copy(update={"indicators": trained.data.with_indicators})
        federation = job.federation.model_copy(update={"held_out": False})
        tables = {"data": data, "model": model, "constraints": constraints, "strategy": {}}
        return job.replace(**tables, costs=costs, federation=federation)

    def _warn_of_unkept_order(self, job: Job) -> None:
        """Warn of the job's monotone columns that the model was not trained to keep in order."""
        trained = self.run.run.job.data.columns if self.run else {}
        kept = {(name, column.monotone) for name, column in trained.items()}
        asked = {(name, c.monotone) for name, c in job.data.columns.items() if c.monotone}
        if asked - kept:
            names = listing(sorted(repr(name) for name, _ in asked - kept))
            warn_of_data(f"a validation cannot check whether this model is monotone in {names}")


def why_unchecked(constraint: Constraint, job: Job, labelled: bool) -> str | None:
    """Return the reason why a validation cannot check a constraint, or None if it can.

    Args:
        constraint: One of the job's constraints.
        job: The job as the user wrote it.
        labelled: Whether the sites read the label.
    """
    if START in constraint.columns:
        return NEEDS_EARLIER_MODEL
    return None if labelled or not constraint.reads(job.data.label) else NEEDS_LABELS


def same_cells(one: Column, other: Column) -> bool:
    """Return whether two entries of `[data.columns]` read and encode their cells alike.

    Args:
        one: An entry, which may or may not be a feature.
        other: The entry of the same name in another job.
    """
    return one.model_copy(update={"feature": other.feature, "monotone": other.monotone}) == other


def _counting_groups_of(constraint: Constraint, job: Job) -> Constraint:
    """Return a constraint that cannot fail, but has the records counted by the same groups."""
    by = tuple(name for name in constraint.columns if name not in (START, job.data.label))
    return PositiveRate(by=by, bound=1.0, name=f"{constraint.title} (not checked)")


def _with_features(trained: Schema, own: Schema, groups: dict[str, Column]) -> dict[str, Any]:
    """Return the `[data]` keys by which sites encode a trained model's inputs beside the groups.

    The features keep the run's definitions and their order, whatever the job `own` declares.
    """
    was, now = (list(map(str, each.classes)) for each in (trained, own))
    if was != now:
        predicted = f"the classes {listing(was)}" if was else "a number"
        raise UserError(f"the run predicts {predicted}, but the job's classes are {listing(now)}")
    features = {}
    for name, column in trained.features.items():
        if name in groups and not same_cells(groups[name], column):
            features[f"{name} (feature)"] = column.model_copy(update={"source": column.reads(name)})
        else:
            features[name] = column
    columns = features | {name: each for name, each in groups.items() if name not in features}
    inherited = {key: getattr(trained, key) for key in _FILE_FORMAT - own.model_fields_set}
    drafted = own.drafted or trained.drafted
    return inherited | {"columns": columns, "input": trained.input, "drafted": drafted}
