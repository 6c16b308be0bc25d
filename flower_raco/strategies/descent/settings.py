"""The settings of training by clipped gradients."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from flower_raco.budget import release
from flower_raco.core.base.settings import Fraction, SampleRate, Setting, Steps
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Role, Stage
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.base import StrategySettings

OptimizerName = Literal["sgd", "adam"]
Schedule = Literal["constant", "cosine", "late"]
Rates = Mapping[OptimizerName, Mapping[str, float]]
Clipping = Literal["constant", "bounded", "unbounded", "automatic"]

_COUNT_SHARE = 0.02
"""The clip count's share of the budget. One number needs little, beside a whole gradient."""


class DescentSettings(StrategySettings):
    """What the strategies that follow clipped gradients have in common."""

    steps: Steps
    sample_rate: SampleRate

    optimizer: OptimizerName = "sgd"
    learning_rate: Setting
    momentum: Fraction = 0.0
    weight_decay: Fraction = 0.0
    schedule: Schedule = "late"
    average: Fraction = 0.0
    """The share of the steps, at the end, whose iterates are averaged."""

    clipping: Clipping = "constant"
    clip: Setting | None = 1.0
    clip_floor: Setting | None = None
    clip_target: Annotated[Fraction, Field(gt=0)] = 0.5
    clip_threshold: Setting = 2.5
    clip_rate: Annotated[Setting, Field(le=10)] = 0.2

    rates: ClassVar[Rates] = {
        "adam": {"learning_rate": 0.02, "momentum": 0.9},
        "sgd": {"learning_rate": 2.0, "momentum": 0.3},
    }
    """The defaults for each optimizer, where a job picks it in place of the usual one."""

    @model_validator(mode="before")
    @classmethod
    def _rates_follow_the_optimizer(cls, given: Any) -> Any:
        """Give another optimizer its own default learning rate and momentum.

        A rate that suits one optimizer is a hundred times off for the other.
        """
        chosen = given.get("optimizer") if isinstance(given, dict) else None
        if chosen not in ("sgd", "adam") or chosen == cls.model_fields["optimizer"].default:
            return given
        return {**cls.rates[chosen], **given}

    @model_validator(mode="after")
    def _floor_is_used(self) -> Self:
        if self.clip_floor and self.clipping != "bounded":
            raise ValueError('only clipping = "bounded" has a clip_floor')
        return self

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        usual_rate = cls.model_fields["sample_rate"].default
        settings = cls.model_validate(in_steps(dict(given), schema.rows, usual_rate))
        # Rates that only follow the optimizer are defaults, which another model has of its own.
        settings.model_fields_set.difference_update({"learning_rate", "momentum"} - set(given))
        return settings

    def require_fit(self, schema: Schema) -> None:
        if schema.range:
            raise ValueError(f'{self.name} needs data.classes; for a range, use name = "qop"')

    @property
    def adapts(self) -> bool:
        return self.clipping in ("bounded", "unbounded")

    def gradient_shares(self, share: float) -> dict[str, float]:
        """Split a share of the budget between the gradient and, if needed, the clip count.

        The two are of the same sample, so they are parts of one release.
        """
        count = _COUNT_SHARE if self.adapts else 0.0
        return {"gradient": share - count, "clip_count": count}

    def surveyed_steps(
        self, budget: float, survey: dict[str, float], histogram: float, check: float, **more: float
    ) -> list[Stage]:
        """Divide the budget among a survey, the steps and a check.

        The other arguments are shares of the budget: of the survey's parts, of all the steps'
        histograms, of the check, and of any `more` statistics in the steps. The steps' gradients
        and clip counts get the rest.
        """
        rest = 1.0
        for share in (*survey.values(), histogram, check, *more.values()):
            rest -= share
        shares: dict[str, float] = {**self.gradient_shares(rest), "histogram": histogram, **more}
        step = release(Role.STEP, shares, budget, self.steps, self.sample_rate)
        first = Stage(releases=(release(Role.PRELIMINARY, survey, budget),))
        last = Stage(releases=(release(Role.EVALUATION, {"histogram": check}, budget),))
        return [first, Stage(releases=(step,), count=self.steps), last]


def in_steps(table: dict[str, Any], rows: int | None, default_rate: float) -> dict[str, Any]:
    """Turn a table's `batch_size` and `epochs` into `sample_rate` and `steps`.

    `rows` is the job's public estimate, since the plan would publish a true number of rows.
    """
    table = dict(table)
    for key, plain in (("batch_size", "sample_rate"), ("epochs", "steps")):
        if key not in table:
            continue
        value, rate = table.pop(key), table.get("sample_rate", default_rate)
        if plain in table:
            raise ValueError(f"give either {key} or {plain}, not both")
        if not all(type(each) in (int, float) and 1e-9 < each < 1e12 for each in (value, rate)):
            raise ValueError(f"{key} and the sample rate must be positive numbers")
        if key == "epochs":
            table[plain] = math.ceil(round(value / rate, 6))
        elif rows:
            table[plain] = min(value / rows, 1.0)
        else:
            raise ValueError("batch_size needs a public estimate of the rows, as data.rows")
    return table
