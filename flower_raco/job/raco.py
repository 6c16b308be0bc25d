"""RaCO-DP's settings, and how each variant divides the budget."""

from typing import Annotated, Any, Literal

from pydantic import Field

from flower_raco.privacy.accounting import Multiplier
from flower_raco.privacy.plan import Part, Release, Stage, Statistic
from flower_raco.settings import Count, Number, Positive, Settings, Share

Steps = Annotated[Count, Field(le=100_000)]
SampleRate = Annotated[Share, Field(ge=1e-6)]
Setting = Annotated[Positive, Field(ge=1e-6, le=1e4)]


def release(
    name: str,
    shares: dict[Statistic, float],
    multiplier: Multiplier,
    count: int = 1,
    sample_rate: float = 1.0,
    **more: Any,
) -> Release:
    """A release whose parts take these shares of the whole budget over `count` rounds."""
    total = sum(shares.values())
    return Release(
        name=name,
        parts=tuple(Part(statistic=part, share=share / total) for part, share in shares.items()),
        noise_multiplier=multiplier(total, count, sample_rate),
        sample_rate=sample_rate,
        **more,
    )


class FewRounds(Settings):
    """The default: a survey, full-batch steps in a whitened space, and a check."""

    name: Literal["raco"] = "raco"
    variant: Literal["default"] = "default"
    steps: Steps = 56
    sample_rate: SampleRate = 1.0
    learning_rate: Setting = 2.75
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.3
    temperature: Setting = 1.0
    clip: Setting | None = None

    def stages(self, multiplier: Multiplier, constrained: bool) -> list[Stage]:
        # Without constraints, sizes and histograms only serve to report the accuracy.
        sizes, histogram, check = (0.09, 0.23, 0.08) if constrained else (0.02, 0.02, 0.04)
        moments = 0.08
        gradient = 1 - sizes - moments - histogram - check
        survey = release("survey", {"sizes": sizes, "moments": moments}, multiplier)
        shares: dict[Statistic, float] = {"gradient": gradient, "histogram": histogram}
        step = release("step", shares, multiplier, self.steps, self.sample_rate)
        return [
            Stage(releases=(survey,)),
            Stage(releases=(step,), count=self.steps),
            Stage(releases=(release("check", {"histogram": check}, multiplier),)),
        ]


class Published(Settings):
    """The paper's algorithm, with a sample of its own for the histogram, and then a check."""

    name: Literal["raco"] = "raco"
    variant: Literal["published"] = "published"
    steps: Steps = 1_000
    sample_rate: SampleRate = 0.125
    learning_rate: Setting = 0.3
    dual_rate: Setting = 0.15
    multiplier_cap: Setting = 10.0
    temperature: Setting = 2.0
    clip: Setting = 3.0

    def stages(self, multiplier: Multiplier, constrained: bool) -> list[Stage]:
        each = multiplier, self.steps, self.sample_rate
        histogram = release("histogram", {"soft_histogram": 0.15}, *each, mechanism="laplace")
        gradient = release("gradient", {"gradient": 0.75}, *each)
        check = release("check", {"sizes": 0.03, "histogram": 0.07}, multiplier)
        return [Stage(releases=(histogram, gradient), count=self.steps), Stage(releases=(check,))]
