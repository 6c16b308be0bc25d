"""DP-SGD under bounded adaptive clipping. It measures a job's constraints, and enforces none.

As in the paper, the gradient is not multiplied back by the clipping norm:

    parameters -= learning_rate * sum of g / max(norm, |g|) / (sample_rate * total)
"""

import warnings
from typing import Literal

import numpy as np

from flower_raco.analysis import saved
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.settings import SampleRate, Setting, Steps
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Release, Role, Stage
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm, released_total
from flower_raco.strategies.descent.algorithm import SMOOTHING, ClippedDescent
from flower_raco.strategies.descent.settings import Clipping, DescentSettings
from flower_raco.strategies.descent.typical_row import surveyed_row


class AdaptiveSettings(DescentSettings):
    """Bounded adaptive clipping, with its authors' constants."""

    name: Literal["adaptive-clipping"] = "adaptive-clipping"
    variant: Literal["default"] = "default"
    steps: Steps = 500
    sample_rate: SampleRate = 0.1
    learning_rate: Setting = 2.0
    clipping: Clipping = "bounded"
    clip: Setting = 1.0

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        """Divide the budget so that nearly all of it goes to the gradients."""
        # Sizes and histograms only serve the history and the report, and means the unused slots.
        survey = {"sizes": 0.02, "means": 0.02}
        return self.surveyed_steps(budget, survey, histogram=0.03, check=0.04)

    @property
    def algorithm(self) -> type[Algorithm]:
        return AdaptiveDescent


class AdaptiveDescent(ClippedDescent):
    sizes: Floats = saved("sizes")
    total: float = saved("total", 1.0)
    smoothed: Floats = saved("smoothed")
    """A running mean of the histograms, for the history."""

    def prepare(self, initial: Floats) -> None:
        super().prepare(initial)
        if self.constraints:
            text = 'adaptive-clipping only measures constraints; name = "raco" trains for them'
            warnings.warn(text, stacklevel=2)
        self.sizes = np.zeros(self.plan.strata.count)
        self.smoothed = np.zeros(self.plan.strata.shape)

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(self.parameters, **self.clipper.terms())

    def recount(self, sizes: Floats) -> None:
        self.sizes, self.total = sizes, released_total(self.plan, sizes)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self.recount(sums["sizes"])
            self.unused.find(surveyed_row(self.plan, release, sums, self.total))
            return
        self.unused.observe(sums["gradient"], self.plan.sigma(release, "gradient"))
        batch_size = release.sample_rate * self.total
        self.optimizer.move(self.optimizer.direction(sums["gradient"] / batch_size))
        weight = max(2 / (self.optimizer.steps + 1), SMOOTHING)
        self.smoothed += weight * (sums["histogram"] / release.sample_rate - self.smoothed)
        mass = self.smoothed + self.sizes[:, None] / self.smoothed.shape[1]
        self.note(round_number, mass, [np.zeros(0) for _ in self.constraints])
        self.clipper.adapt(sums, batch_size)
