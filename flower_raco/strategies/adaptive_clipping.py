"""The strategy `adaptive-clipping`: DP-SGD with a clipping norm that adapts, but has a floor.

It measures a job's constraints, and does not train to meet them. As in the paper (arXiv
2506.01396), the released gradient is not multiplied by the clipping norm again. With g a record's
gradient, a step is

    parameters -= learning_rate * sum(g / max(clipper.norm, |g|)) / (sample_rate * total)
"""

import warnings
from typing import Literal

import numpy as np

from flower_raco.analysis import Sums, saved
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.blocks import elementwise
from flower_raco.core.privacy.plan import Release, Role, Stage
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm, Hyperparameter, SampleRate, Steps, released_total
from flower_raco.strategies.costs import CostTerms
from flower_raco.strategies.descent.algorithm import SMOOTHING, ClippedDescent
from flower_raco.strategies.descent.settings import Clipping, DescentSettings
from flower_raco.strategies.descent.typical_row import released_typical_row

_ONLY_MEASURES = 'adaptive-clipping only measures constraints; to meet them, use name = "raco"'


class AdaptiveSettings(DescentSettings):
    """The settings of `adaptive-clipping`, with the rule of arXiv 2506.01396."""

    name: Literal["adaptive-clipping"] = "adaptive-clipping"
    variant: Literal["default"] = "default"
    """The variant of the strategy. There is only one."""
    steps: Steps = 500
    sample_rate: SampleRate = 0.1
    learning_rate: Hyperparameter = 2.0
    clipping: Clipping = "bounded"
    clip: Hyperparameter = 1.0
    clip_floor_share: Hyperparameter = 1.0
    """The norm may only rise above `clip`. The paper's untuned 0.1 did worse on our tables."""

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        # The gradients get nearly all of the budget. The sizes and histograms serve only the
        # history and the report, and the means only find the unused one-hot features.
        preliminary = {"sizes": 0.02, "means": 0.02}
        return self.descent_stages(budget, preliminary, histogram=0.03, evaluation=0.04)

    @property
    def algorithm(self) -> type[Algorithm]:
        return AdaptiveDescent


class AdaptiveDescent(ClippedDescent):
    """The algorithm of `adaptive-clipping`: DP-SGD that adapts its clipping norm in each step."""

    sizes: Floats = saved("sizes")
    """The noisy number of records in each stratum (combination of label and group)."""
    total: float = saved("total", 1.0)
    """The noisy number of records at all the sites together."""
    smoothed: Floats = saved("smoothed")
    """A running mean of the steps' centred histograms of predictions, for the training history."""

    def prepare(self, initial: Floats) -> None:
        super().prepare(initial)
        if self.constraints:
            warnings.warn(_ONLY_MEASURES, stacklevel=2)
        self._costs = CostTerms(self.plan.data.costs, knows_norms=False)
        self.sizes = np.zeros(self.plan.strata.count)
        self.smoothed = np.zeros(self.plan.strata.shape)

    def broadcast(self, release: Release) -> Broadcast:
        weights = self._costs.label_weights
        return Broadcast(self.parameters, label_weights=weights, **self.clipper.terms())

    def update_sizes(self, sizes: Floats) -> None:
        self.sizes, self.total = sizes, released_total(self.plan, sizes)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self.update_sizes(sums["sizes"])
            self.unused.find(released_typical_row(self.plan, release, sums, self.total))
            return
        self.unused.observe(sums["gradient"], self.plan.sigma(release, "gradient"))
        batch_size = release.sample_rate * self.total
        by_class = self.plan.strata.partitions[0].confusion(self.sizes[:, None])[:, 0]
        least = max(self.evaluation_noise[1], 1e-3)  # Noise can hide a whole class.
        total_weight = batch_size * self._costs.mean_weight(by_class.clip(min=least))
        gradient = elementwise(lambda total: total / total_weight, sums["gradient"])
        self.optimizer.move(self.optimizer.direction(gradient))
        weight = max(2 / (self.optimizer.steps + 1), SMOOTHING)
        self.smoothed += weight * (sums["histogram"] / release.sample_rate - self.smoothed)
        mass = self.smoothed + self.sizes[:, None] / self.smoothed.shape[1]
        self.add_history_row(round_number, mass, [np.zeros(0) for _ in self.constraints])
        self.clipper.adapt(sums, batch_size)
