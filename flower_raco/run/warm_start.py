"""Uses a finished run as the warm start of a new one, after checking that their models match."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

import numpy as np

from flower_raco.constraints.base import Constraint
from flower_raco.constraints.named import Churn, Named
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.models.model import Model
from flower_raco.core.spec.columns import Column
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.job.job import Job
from flower_raco.report.build import model_digest
from flower_raco.report.costs import EarlierRun
from flower_raco.run.run import Run
from flower_raco.strategies.base import WarmStartState, information_in
from flower_raco.strategies.monotone import without_order

RunSource = Run | str | PathLike[str]
"""A finished run, or its folder."""

_FIRST_LAYERS = "weight", "1.weight"
"""The state-dict keys of the first layer's weights, in a linear model and in the MLP."""


def with_indicators(state: Arrays, schema: Schema) -> Arrays:
    """Add weights for the features that mark blank cells (indicators), keeping all predictions.

    Without an indicator, a blank number is encoded as the middle of its bounds. There the number's
    own feature is 0. In an additive model, the middle one of the column's piecewise-linear (hat)
    features is 1 and the others are 0, so the indicator gets that feature's weight.

    Args:
        state: The state dict of a linear model, an additive one or the MLP.
        schema: The description of the table that the model is to read.

    Returns:
        The widened state dict. It is unchanged unless its first layer takes exactly the schema's
        features other than the indicators.
    """
    indicators = np.array(list(schema.indicators.values()), np.int64)
    others = np.delete(np.arange(schema.width - 1), indicators)
    for name in _FIRST_LAYERS:
        if name in state and state[name].shape[1:] == others.shape:
            weight = np.zeros((len(state[name]), schema.width - 1), state[name].dtype)
            weight[:, others] = state[name]
            if schema.additive:
                hats = (schema.hats_in(schema.feature_slices[name]) for name in schema.indicators)
                weight[:, indicators] = weight[:, [each.start + PIECES // 2 for each in hats]]
            return state | {name: weight}
    return state


@dataclass(frozen=True, eq=False)
class WarmStart:
    """A finished run from which a new run starts.

    Attributes:
        run: The earlier run.
        origin: How the new run's report describes the earlier run and its privacy cost.
    """

    run: Run
    origin: EarlierRun

    @classmethod
    def of(cls, source: RunSource) -> "WarmStart":
        """Return the warm start for a finished run.

        Args:
            source: The run, or its folder.

        Raises:
            UserError: If the folder holds no readable run.
        """
        run = source if isinstance(source, Run) else Run.load(source)
        report = run.typed_report
        # A `describe` run that only the job lists adds to the total cost too. Repeats count once.
        descriptions = [*report.descriptions, *run.job.descriptions]
        report = report.model_copy(update={"descriptions": descriptions})
        return cls(run, report.as_earlier_run(run._name, model_digest(run.state)))

    def require_fit(self, job: Job) -> None:
        """Check that a job's model has the same inputs and outputs as the earlier run's.

        Args:
            job: The new run's job.

        Raises:
            UserError: If they differ. The message lists up to ten differences.
        """
        differences = "; ".join(list(_differences(self.run.job, job))[:10])
        if differences:
            raise UserError(f"cannot start from {self.origin.title}: {differences}")

    def parameters(self, model: Model, schema: Schema) -> Floats:
        """Return the parameters with which the new job's model predicts as the earlier run does.

        Args:
            model: The new job's model.
            schema: The new job's schema, which may have indicators that the earlier run lacked.

        Raises:
            UserError: If the earlier weights do not fit the model, or its frozen weights differ.
        """
        signature, state = model.signature, self.run.state
        if schema.indicators and not self.run.job.data.indicators:
            state = with_indicators(state, schema)
        parameters = model.adopt(state, "the earlier run's model")
        if model.signature != signature:
            raise UserError("the earlier run's frozen weights are not those of the job's model")
        return parameters

    def warm_start(self, job: Job) -> WarmStartState:
        """Return what a new run inherits besides the weights, such as the Lagrange multipliers.

        Args:
            job: The new run's job.
        """
        report = self.run.typed_report
        share = report.start.share if report.start else 1.0
        fitted: float = (report.records or 0) - (report.records_set_aside or 0)
        # A sum's noise is relative to the total scaled weight, and not to the number of records.
        if report.weights and (weight := self.run.job.data.weight):
            measured = report.records_set_aside or report.records
            fitted *= report.weights.total / weight.max / max(measured or 0, 1)
        worth = information_in(fitted, report.epsilon) / share
        return WarmStartState(report.multipliers, worth, _bounds(job) != _bounds(self.run.job))


def _bounds(job: Job) -> set[tuple[object, ...]]:
    """Return a summary of each constraint, to tell whether two jobs' constraints differ.

    Churn constraints are left out, since they only hold a model near an earlier one.
    """

    def meaning(constraint: Constraint) -> tuple[object, ...]:
        has_groups = isinstance(constraint, Named) and (constraint.by or constraint.within)
        undeclared = constraint.bounds_undeclared if has_groups else None
        return constraint.title, constraint.bound, constraint.on, constraint.within, undeclared

    return {meaning(each) for each in job.constraints if not isinstance(each, Churn)}


def _differences(earlier: Job, job: Job) -> Iterator[str]:
    """Yield a phrase for each difference between the inputs or outputs of two jobs' models.

    Columns that only define a constraint's groups are not compared.
    """
    for key in ("label", "classes", "range", "input"):
        was, now = (_declared(each.data, key) for each in (earlier, job))
        if was != now:
            yield f"data.{key} was {was!r} and is {now!r}"
    if earlier.model.kind != job.model.kind:
        yield f"model.kind was {earlier.model.kind!r} and is {job.model.kind!r}"
    elif earlier.model.interactions != job.model.interactions:
        yield f"model.interactions was {earlier.model.interactions} and is {job.model.interactions}"
    yield from _feature_differences(earlier.data, job.data)
    had, has = earlier.data.with_indicators, job.data.with_indicators
    is_same_kind = earlier.model.kind == job.model.kind
    is_comparable = is_same_kind and _encoded(earlier.data) == _encoded(job.data)
    # New indicators get weights only in a built-in model that has no interactions.
    if (
        is_comparable
        and had != has
        and (had or job.model.family.is_user_code or job.data.interactions)
    ):
        yield f"model.indicators was {str(had).lower()} and is {str(has).lower()}"


def _declared(schema: Schema, key: str) -> object:
    """Return a `[data]` key's value. Classes come as a tuple, so that their order is compared."""
    return schema.classes if key == "classes" else schema.model_dump().get(key)


def _encoded(schema: Schema) -> dict[str, Column]:
    """Return the features without `monotone`, which a new run may add or drop."""
    return {name: without_order(column) for name, column in schema.features.items()}


def _feature_differences(earlier: Schema, schema: Schema) -> Iterator[str]:
    """Yield a phrase for each feature that is gone, new or changed, and for a changed order."""
    was, now = _encoded(earlier), _encoded(schema)
    yield from (f"the feature {name!r} is gone" for name in was if name not in now)
    yield from (f"the feature {name!r} is new" for name in now if name not in was)
    for name in (name for name in was if name in now and was[name] != now[name]):
        old, new = was[name].reads(name), now[name].reads(name)
        if old != new:
            yield f"{name!r} was read from {old!r} and is now read from {new!r}"
            continue
        scales = [f" on a {each[name].scale} scale" for each in (was, now)]
        first, second = scales if scales[0] != scales[1] else ("", "")
        yield f"{name!r} was [{was[name].summary}]{first} and is [{now[name].summary}]{second}"
    if earlier.interactions and was == now and list(earlier.pairable) != list(schema.pairable):
        yield "other columns are monotone, which changes those that a pairs model lets interact"
    if set(was) == set(now) and list(was) != list(now):
        yield f"the features were in the order [{listing(was, len(was))}], which has changed"
