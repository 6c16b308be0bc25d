"""The default RaCO-DP: the same Lagrangian, arranged to need few rounds and no tuning.

A survey gives the strata's sizes and, for a linear model, a whitening basis. Each step then
releases a gradient and a histogram of hard predictions together, and the result is the mean of the
last iterates.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from flower_raco.analysis import saved
from flower_raco.arrays import Floats
from flower_raco.data.schema import Schema
from flower_raco.models.choice import ModelChoice
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Release, Role, Stage
from flower_raco.settings import Fraction, SampleRate, Setting, Steps
from flower_raco.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm, StrategySettings
from flower_raco.strategies.clipper import Clipper
from flower_raco.strategies.descent import UNCLIPPED, ClippedDescent
from flower_raco.strategies.descent_settings import DescentSettings, OptimizerName
from flower_raco.strategies.raco.dual import Dual
from flower_raco.strategies.raco.lagrangian import by_constraint
from flower_raco.strategies.raco.response import Response
from flower_raco.strategies.raco.survey import Geometry, Whitening, Wide

CLIP = 0.8
"""The default clipping norm, as a share of a typical whitened row's norm."""


class FewRoundSettings(DescentSettings):
    """The settings of the default RaCO-DP: a survey, whitened full-batch steps, and a check."""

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

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        if cls is FewRoundSettings and not model.is_linear:
            return NetworkSettings.read(given, schema, model)
        if cls is FewRoundSettings and schema.width > MAX_MOMENTS_WIDTH:
            return WideSettings.read(given, schema, model)
        return super().read(given, schema, model)

    @property
    def algorithm(self) -> type[Algorithm]:
        return FewRoundRaCO

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        """Divide the budget, with more for sizes and histograms where there are constraints."""
        # Without constraints, sizes and histograms only serve to report the accuracy.
        sizes, histogram, check = (0.09, 0.23, 0.08) if constrained else (0.02, 0.02, 0.04)
        return self.surveyed_steps(
            budget, {"sizes": sizes, "moments": self.moments_share}, histogram, check
        )


class NetworkSettings(FewRoundSettings):
    """The default settings for a network, which has no features to whiten and needs more steps."""

    steps: Steps = 224
    sample_rate: SampleRate = 0.25
    optimizer: OptimizerName = "adam"
    learning_rate: Setting = 0.02
    momentum: Fraction = 0.9
    clip: Setting | None = 4.0
    moments_share: ClassVar[float] = 0.0


class WideSettings(FewRoundSettings):
    """The default settings where the moments would be too many to send, and mostly noise."""

    steps: Steps = 112
    optimizer: OptimizerName = "adam"
    learning_rate: Setting = 0.06
    momentum: Fraction = 0.8
    moments_share: ClassVar[float] = 0.0


_USUAL = FewRoundSettings()
"""The settings whose number of steps and pace the dual update was tuned for."""


class FewRoundRaCO(ClippedDescent):
    settings: FewRoundSettings
    geometry: Geometry = saved("geometry")
    dual: Dual = saved("dual")
    pooled: Floats = saved("pooled")
    """The sum of the histograms since the last dual update."""

    def prepare(self, initial: Floats) -> None:
        super().prepare(initial)
        self.geometry = Geometry() if self.plan.network else Wide(self.plan.data.radius)
        if self.settings.moments_share:
            self.geometry = Whitening(self.plan.data.width)
        self.dual = Dual(self.plan, self.constraints)
        self.pooled = np.zeros(self.plan.strata.shape)

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.SURVEY:
            return Broadcast(self.optimizer.parameters)
        # Clipping at a larger norm, and not multiplying back, is scaling the loss down.
        return Broadcast(
            self.optimizer.parameters,
            self.dual.prices,
            self.geometry.basis,
            temperature=self.settings.temperature,
            **self.clipper.terms(self.dual.loss_scale),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.SURVEY:
            self._survey(release, sums)
            return
        batch_size = release.sample_rate * self.dual.total
        direction = self.optimizer.direction(self.clipper.norm * sums["gradient"] / batch_size)
        self.optimizer.move(self.geometry.folded_back(direction))
        self._ascend(sums["histogram"])
        self.note(
            round_number, self.dual.mass, by_constraint(self.constraints, self.dual.multipliers)
        )
        self.clipper.adapt(sums, batch_size)

    def recount(self, sizes: Floats) -> None:
        self.dual.start(sizes)

    def _survey(self, release: Release, sums: Sums) -> None:
        self.dual.start(sums["sizes"])
        if isinstance(self.geometry, Whitening):
            unit = self.plan.data.radius**2 / self.dual.total
            sigma = self.plan.sigma(release, "moments") / self.plan.count_of(release) ** 0.5
            self.geometry.fit(unit * sums["moments"], unit * sigma)
        clip = self.settings.clip or CLIP * self.geometry.row_norm
        is_off = self.plan.epsilon is None and self.settings.clipping == "constant"
        self.clipper = Clipper(self.settings, clip * UNCLIPPED if is_off else clip)

    def _ascend(self, histogram: Floats) -> None:
        """Pool a step's histogram, and update the multipliers when that is due.

        Without whitening, prices take longer to tell, so several steps share one dual update.
        """
        stride = 1 if self.settings.moments_share else max(self.settings.steps // _USUAL.steps, 1)
        self.pooled = self.pooled + histogram
        step, within = divmod(self.optimizer.steps, stride)
        if within == 0:
            self.dual.update(self.pooled / stride, stride, step, self._response())
            self.pooled = np.zeros_like(self.pooled)

    def _response(self) -> Response:
        settings, dual, rate = self.settings, self.dual, self.optimizer.rate
        if not settings.moments_share or settings.optimizer != "sgd":
            pace = _USUAL.learning_rate * rate / settings.learning_rate / (1 - _USUAL.momentum)
        else:
            pace = rate / (1 - settings.momentum)
        # A centred price is half the gap between two classes' prices.
        step_size = (
            2 * settings.temperature * pace / min(self.plan.data.outputs, 2) / dual.loss_scale
        )
        spread, shares = self.geometry.spread(self.optimizer.parameters), dual.sizes / dual.total
        return Response(dual.tracker.rates, shares, spread, self.geometry.floor, step_size)
