"""RaCO-DP's settings, and how each variant divides the budget."""

from typing import ClassVar, Literal

from flower_raco.job.descent import (
    DescentSettings,
    Fraction,
    Optimizer,
    SampleRate,
    Schedule,
    Setting,
    Steps,
)
from flower_raco.job.strategy import release
from flower_raco.privacy.mechanisms.registry import LAPLACE
from flower_raco.privacy.plan import Stage


class FewRoundSettings(DescentSettings):
    """The default: a survey, full-batch steps in a whitened space, and a check."""

    name: Literal["raco"] = "raco"
    variant: Literal["default"] = "default"
    steps: Steps = 56
    sample_rate: SampleRate = 1.0
    learning_rate: Setting = 2.75
    momentum: Fraction = 0.3
    average: Fraction = 0.3
    temperature: Setting = 1.0
    clip: Setting | None = None
    moments_share: ClassVar[float] = 0.08

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        # Without constraints, sizes and histograms only serve to report the accuracy.
        sizes, histogram, check = (0.09, 0.23, 0.08) if constrained else (0.02, 0.02, 0.04)
        return self.surveyed_steps(
            budget, {"sizes": sizes, "moments": self.moments_share}, histogram, check
        )


class NetworkSettings(FewRoundSettings):
    """The default for a network, which has no features to whiten and needs more steps."""

    steps: Steps = 224
    sample_rate: SampleRate = 0.25
    optimizer: Optimizer = "adam"
    learning_rate: Setting = 0.02
    momentum: Fraction = 0.9
    clip: Setting | None = 4.0
    moments_share: ClassVar[float] = 0.0


class WideSettings(FewRoundSettings):
    """The default where the moments would be too many to send, and mostly noise."""

    steps: Steps = 112
    optimizer: Optimizer = "adam"
    learning_rate: Setting = 0.06
    momentum: Fraction = 0.8
    moments_share: ClassVar[float] = 0.0


class PublishedSettings(DescentSettings):
    """The paper's algorithm, with a sample of its own for the histogram, and then a check."""

    name: Literal["raco"] = "raco"
    variant: Literal["published"] = "published"
    steps: Steps = 1_000
    sample_rate: SampleRate = 0.125
    learning_rate: Setting = 0.3
    schedule: Schedule = "constant"
    dual_rate: Setting = 0.15
    multiplier_cap: Setting = 10.0
    temperature: Setting = 2.0
    clip: Setting = 3.0

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        each = budget, self.steps, self.sample_rate
        histogram = release("histogram", {"soft_histogram": 0.15}, *each, mechanism=LAPLACE)
        gradient = release("gradient", self.gradient_shares(0.75), *each)
        check = release("check", {"sizes": 0.03, "histogram": 0.07}, budget)
        return [Stage(releases=(histogram, gradient), count=self.steps), Stage(releases=(check,))]
