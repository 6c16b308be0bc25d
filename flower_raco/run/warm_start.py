"""Carries a built-in model's weights over to a table whose blanks have indicators."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

import numpy as np

from flower_raco.constraints.named import Churn, Constraint, Named
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.models.model import Model
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.job.job import Job
from flower_raco.report.build import digests_of
from flower_raco.report.costs import EarlierRun
from flower_raco.run.run import Run
from flower_raco.strategies.base import WarmStartState, worth_of

_FIRST_LAYERS = "weight", "1.weight"
"""What a linear model and the MLP call the weights that they apply to a row's features."""


def with_indicators(state: Arrays, schema: Schema) -> Arrays:
    """Give a model that lacks the schema's indicators weights for them, so that it predicts alike.

    Without an indicator, a blank sits at the middle of its bounds. There a number's own feature is
    0, and of a curve only the middle hat is 1.

    Args:
        state: The state dict of a linear model, an additive one or the MLP. It is returned as it is
            unless its first layer takes just the features other than the indicators.
        schema: The description of the table that the model is to read.
    """
    indicators = np.array(list(schema.indicators.values()), np.int64)
    others = np.delete(np.arange(schema.width - 1), indicators)
    for name in _FIRST_LAYERS:
        if name in state and state[name].shape[1:] == others.shape:
            weight = np.zeros((len(state[name]), schema.width - 1), state[name].dtype)
            weight[:, others] = state[name]
            if schema.additive:
                weight[:, indicators] = weight[:, indicators - 1 - PIECES // 2]
            return state | {name: weight}
    return state


RunSource = Run | str | PathLike[str]


@dataclass(frozen=True, eq=False)
class WarmStart:
    """A finished run, and what a later run's report says of it."""

    run: Run
    origin: EarlierRun

    @classmethod
    def of(cls, source: RunSource) -> "WarmStart":
        run = source if isinstance(source, Run) else Run.load(source)
        report = run._typed
        # A description that only the job lists is behind the run too. Repeats count once.
        descriptions = [*report.descriptions, *run.job.descriptions]
        report = report.model_copy(update={"descriptions": descriptions})
        return cls(run, report.as_origin(run._name, digests_of(run.job, run.state).model))

    def require_fit(self, job: Job) -> None:
        """Refuse a job whose model reads or predicts anything else, and name each difference."""
        if found := list(_differences(self.run.job, job)):
            raise UserError(f"cannot start from {self.origin.title}: {'; '.join(found[:10])}")

    def parameters(self, model: Model, schema: Schema) -> Floats:
        """The run's weights, as parameters with which the job's model predicts just as it does.

        Args:
            model: The job's model.
            schema: The job's schema, which may have indicators that the run lacked.
        """
        signature, state = model.signature, self.run.state
        if schema.indicators and not self.run.job.data.indicators:
            state = with_indicators(state, schema)
        parameters = model.adopt(state, "the earlier run's model")
        if model.signature != signature:
            raise UserError("the earlier run's frozen weights are not those of the job's model")
        return parameters

    def warm_start(self, job: Job) -> WarmStartState:
        """What a training of this job takes over, beside the weights."""
        report = self.run._typed
        share = report.start.share if report.start else 1.0
        fitted = (report.records or 0) - (report.records_set_aside or 0)
        worth = worth_of(fitted, report.epsilon) / share
        return WarmStartState(report.multipliers, worth, _bounds(job) != _bounds(self.run.job))


def _bounds(job: Job) -> set[tuple[object, ...]]:
    """The bounds that make a model move. One on churn only holds it where it is."""

    def meaning(constraint: Constraint) -> tuple[object, ...]:
        undeclared = (
            constraint.undeclared if isinstance(constraint, Named) and constraint.by else ""
        )
        return constraint.title, constraint.bound, constraint.on, undeclared

    return {meaning(each) for each in job.constraints if not isinstance(each, Churn)}


def _differences(earlier: Job, job: Job) -> Iterator[str]:
    """How two jobs' models differ in what they read and predict. Group columns may differ."""
    for key in ("label", "classes", "range", "input"):
        was, now = (_declared(each.data, key) for each in (earlier, job))
        if was != now:
            yield f"data.{key} was {was!r} and is {now!r}"
    if earlier.model.kind != job.model.kind:
        yield f"model.kind was {earlier.model.kind!r} and is {job.model.kind!r}"
    yield from _feature_differences(earlier.data, job.data)
    had, has = earlier.data.with_indicators, job.data.with_indicators
    is_comparable = (
        earlier.model.kind == job.model.kind and earlier.data.features == job.data.features
    )
    # Only a built-in model can be given weights for new indicators.
    if is_comparable and had != has and (had or job.model.family.is_user_code):
        yield f"model.indicators was {str(had).lower()} and is {str(has).lower()}"


def _declared(schema: Schema, key: str) -> object:
    """A key's value. Recoded classes keep their order, which their table would not compare."""
    return schema.classes if key == "classes" else schema.model_dump().get(key)


def _feature_differences(earlier: Schema, schema: Schema) -> Iterator[str]:
    was, now = earlier.features, schema.features
    yield from (f"the feature {name!r} is gone" for name in was if name not in now)
    yield from (f"the feature {name!r} is new" for name in now if name not in was)
    for name in (name for name in was if name in now and was[name] != now[name]):
        if (old := was[name].reads(name)) != (new := now[name].reads(name)):
            yield f"{name!r} was from {old!r} and is from {new!r}"
            continue
        scales = [f" on a {each[name].scale} scale" for each in (was, now)]
        first, second = scales if scales[0] != scales[1] else ("", "")
        yield f"{name!r} was [{was[name].summary}]{first} and is [{now[name].summary}]{second}"
    if set(was) == set(now) and list(was) != list(now):
        yield f"the features stood in the order [{listing(was, len(was))}]"
