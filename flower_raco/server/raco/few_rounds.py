"""The default RaCO-DP: the same Lagrangian, arranged to need few rounds and no tuning.

A survey gives the strata's sizes and, for a linear model, a whitening basis. Each step then releases
a gradient and a histogram of hard predictions together, and the result is the mean of the last
iterates.
"""

from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.raco import FewRoundSettings
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.server.clipper import Clipper
from flower_raco.server.descent import UNCLIPPED, ClippedDescent
from flower_raco.server.raco.dual import Dual
from flower_raco.server.raco.lagrangian import by_constraint
from flower_raco.server.raco.response import Response
from flower_raco.server.raco.survey import Geometry, Whitening, Wide
from flower_raco.statistics.broadcast import Broadcast

CLIP = 0.8
"""The default clipping norm, as a share of a typical whitened row's norm."""
_USUAL = FewRoundSettings()
"""The dual step was made for these settings' number of steps and pace."""


class FewRoundRaCO(ClippedDescent):
    def __init__(
        self,
        plan: Plan,
        constraints: Sequence[Rows],
        parameters: Floats,
        settings: FewRoundSettings,
    ) -> None:
        super().__init__(plan, constraints, parameters, settings)
        self.settings = settings
        self.geometry = Geometry() if plan.network else Wide(plan.data.radius)
        if settings.moments_share:
            self.geometry = Whitening(plan.data.width)
        self.dual = Dual(plan, constraints)
        self.pooled = np.zeros(plan.strata.shape)
        """The histograms since the last dual step."""

    def broadcast(self, release: Release) -> Broadcast:
        if release.name == "survey":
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
        if release.name == "survey":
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
        """Without whitening, prices take longer to tell, so several steps share a dual step."""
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
