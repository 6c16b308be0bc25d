"""DP-SGD under bounded adaptive clipping. It measures a job's constraints, and enforces none.

As in the paper, the gradient is not multiplied back by the clipping norm:

    parameters -= learning_rate * sum of g / max(norm, |g|) / (sample_rate * total)
"""

import warnings
from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.descent import AdaptiveSettings
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.server.algorithm import Algorithm, released_total
from flower_raco.server.descent import SMOOTHING, ClippedDescent
from flower_raco.server.strategy import PrivateStrategy
from flower_raco.statistics.broadcast import Broadcast


class AdaptiveClipping(PrivateStrategy):
    """Private training in which small classes keep their voice as most gradients shrink."""

    name = "adaptive-clipping"

    def algorithm(self, plan: Plan, constraints: Sequence[Rows], initial: Floats) -> Algorithm:
        assert isinstance(self.job.strategy, AdaptiveSettings)
        if constraints:
            text = 'adaptive-clipping only measures constraints; name = "raco" trains for them'
            warnings.warn(text, stacklevel=2)
        return AdaptiveDescent(plan, constraints, initial, self.job.strategy)


class AdaptiveDescent(ClippedDescent):
    def __init__(
        self,
        plan: Plan,
        constraints: Sequence[Rows],
        parameters: Floats,
        settings: AdaptiveSettings,
    ) -> None:
        super().__init__(plan, constraints, parameters, settings)
        self.sizes = np.zeros(plan.strata.count)
        self.total = 1.0
        self.smoothed = np.zeros(plan.strata.shape)

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(self.optimizer.parameters, **self.clipper.terms())

    def recount(self, sizes: Floats) -> None:
        self.sizes, self.total = sizes, released_total(self.plan, sizes)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.name == "survey":
            self.recount(sums["sizes"])
            return
        batch_size = release.sample_rate * self.total
        self.optimizer.move(self.optimizer.direction(sums["gradient"] / batch_size))
        weight = max(2 / (self.optimizer.steps + 1), SMOOTHING)
        self.smoothed += weight * (sums["histogram"] / release.sample_rate - self.smoothed)
        mass = self.smoothed + self.sizes[:, None] / self.smoothed.shape[1]
        self.note(round_number, mass, [np.zeros(0) for _ in self.constraints])
        self.clipper.adapt(sums, batch_size)
