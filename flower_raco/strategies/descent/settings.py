"""The settings that all strategies with clipped gradients share. See docs/clipping.md."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from flower_raco.budget import release
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Role, Stage
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.base import (
    Fraction,
    Hyperparameter,
    SampleRate,
    Steps,
    StrategySettings,
)

OptimizerName = Literal["sgd", "adam"]
Schedule = Literal["constant", "cosine", "late"]
Clipping = Literal["constant", "bounded", "unbounded", "automatic"]

_COUNT_SHARE = 0.02
"""The privacy budget's share for counting long gradients. One number needs little budget."""


class DescentSettings(StrategySettings):
    """The settings of gradient descent: its steps, its optimizer and its clipping rule."""

    steps: Steps
    """The number of training steps. A job may give `epochs` instead."""
    sample_rate: SampleRate
    """The probability that a record is in a step's sample. A job may give `batch_size` instead."""

    optimizer: OptimizerName = "sgd"
    """The server's optimizer."""
    learning_rate: Hyperparameter
    """The optimizer's learning rate, before the schedule lowers it."""
    momentum: Fraction = 0.0
    """For SGD, the Nesterov momentum. For Adam, the first decay rate."""
    weight_decay: Fraction = 0.0
    """Weight decay, which the server applies separately from the gradient."""
    schedule: Schedule = "late"
    """How the learning rate changes. "late" lowers it to a fifth over the run's second half."""
    average: Fraction = 0.0
    """The share of the steps, at the end of the run, whose iterates are averaged into the model."""

    clipping: Clipping = "constant"
    """The clipping rule. Under "bounded" and "unbounded", the clipping norm adapts."""
    clip: Hyperparameter | None = 1.0
    """The clipping norm, or its first value if it adapts. With None, the algorithm chooses it."""
    clip_floor: Hyperparameter | None = None
    """The lowest clipping norm under "bounded". By default, `clip_floor_share` sets it."""
    clip_floor_share: Hyperparameter = 0.1
    """The floor as a share of the first clipping norm, if `clip_floor` is not given."""
    clip_target: Annotated[Fraction, Field(gt=0)] = 0.5
    """The share of gradients that should be long (see `clip_threshold`) if the norm adapts.

    The clipping norm rises if more are long, and falls if fewer are.
    """
    clip_threshold: Hyperparameter = 2.5
    """A gradient counts as long if its norm exceeds this multiple of the clipping norm."""
    clip_rate: Annotated[Hyperparameter, Field(le=10)] = 0.2
    """How fast the clipping norm adapts."""

    optimizer_defaults: ClassVar[dict[str, dict[str, float]]] = {
        "adam": {"learning_rate": 0.02, "momentum": 0.9},
        "sgd": {"learning_rate": 2.0, "momentum": 0.3},
    }
    """The defaults that apply if a job chooses an optimizer other than the class's default."""

    @model_validator(mode="before")
    @classmethod
    def _apply_optimizer_defaults(cls, given: Any) -> Any:
        """Switch the default learning rate and momentum if the job switches the optimizer.

        A learning rate that suits one optimizer is a hundred times off for the other.
        """
        chosen = given.get("optimizer") if isinstance(given, dict) else None
        if chosen not in ("sgd", "adam") or chosen == cls.model_fields["optimizer"].default:
            return given
        return {**cls.optimizer_defaults[chosen], **given}

    @model_validator(mode="after")
    def _refuse_unused_floor(self) -> Self:
        if self.clip_floor and self.clipping != "bounded":
            raise ValueError('clip_floor needs clipping = "bounded"; set that or remove clip_floor')
        return self

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        default_rate = cls.model_fields["sample_rate"].default
        settings = cls.model_validate(_in_steps(given, schema.rows, default_rate))
        # Values from `optimizer_defaults` must not count as set by the user, or they would be kept
        # when the job is read again for another model.
        settings.model_fields_set.difference_update({"learning_rate", "momentum"} - set(given))
        return settings

    def require_fit(self, schema: Schema) -> None:
        if schema.range:
            raise ValueError(f'{self.name} needs data.classes; for a range, use name = "qop"')

    @property
    def adapts(self) -> bool:
        """Whether the clipping norm adapts, so that each step counts the gradients that are long.

        A gradient is long if its norm exceeds `clip_threshold` times the clipping norm.
        """
        return self.clipping in ("bounded", "unbounded")

    def gradient_shares(self, share: float) -> dict[str, float]:
        """Split a share of the privacy budget between the gradient and the count of long gradients.

        The count gets a share only if the clipping norm adapts. The two sums are over the same
        sample, so they must be parts of one release.

        Args:
            share: The share of the budget for both sums together.

        Returns:
            The share of each statistic, by name.
        """
        count = _COUNT_SHARE if self.adapts else 0.0
        return {"gradient": share - count, "clip_count": count}

    def descent_stages(
        self,
        budget: float,
        preliminary: dict[str, float],
        histogram: float,
        evaluation: float,
        **more: float,
    ) -> list[Stage]:
        """Return three stages: the preliminary statistics, the steps and the private evaluation.

        Each share is a fraction of `budget`. What remains after all the shares goes to the
        gradients, and to the counts of long gradients if the clipping norm adapts.

        Args:
            budget: The total privacy budget, as mu^2 of Gaussian differential privacy.
            preliminary: The share of the budget for each preliminary statistic, by name.
            histogram: The share for the histograms of predictions in all the steps together.
            evaluation: The share for the private evaluation's histogram.
            **more: The share for each further statistic that the steps release, by name.
        """
        rest = 1.0
        for share in (*preliminary.values(), histogram, evaluation, *more.values()):
            rest -= share
        shares: dict[str, float] = {**self.gradient_shares(rest), "histogram": histogram, **more}
        step = release(Role.STEP, shares, budget, self.steps, self.sample_rate)
        first = Stage(releases=(release(Role.PRELIMINARY, preliminary, budget),))
        last = Stage(releases=(release(Role.EVALUATION, {"histogram": evaluation}, budget),))
        return [first, Stage(releases=(step,), count=self.steps), last]


def _in_steps(given: Mapping[str, Any], rows: int | None, default_rate: float) -> dict[str, Any]:
    """Return the settings with `batch_size` and `epochs` converted to `sample_rate` and `steps`.

    `rows` must be the job's public estimate. The plan is public, so a sample rate that was computed
    from the true number of rows would reveal that number.
    """
    table = dict(given)
    for key, converted in (("batch_size", "sample_rate"), ("epochs", "steps")):
        if key not in table:
            continue
        value, rate = table.pop(key), table.get("sample_rate", default_rate)
        if converted in table:
            raise ValueError(f"give either {key} or {converted}, not both")
        if not all(type(each) in (int, float) and 1e-9 < each < 1e12 for each in (value, rate)):
            raise ValueError(f"{key} and the sample rate must be positive numbers")
        if key == "epochs":
            table[converted] = math.ceil(round(value / rate, 6))
        elif rows:
            table[converted] = min(value / rows, 1.0)
        else:
            raise ValueError("batch_size needs data.rows, a public estimate of the number of rows")
    return table
