"""RaCO-DP as published by Yaghini, Cebere, Menart, Bellet and Papernot (ICLR 2026).

Each step releases a soft histogram and then a clipped gradient, on separate samples:

    prices      = total * sum of multiplier * slope, from the histogram
    parameters -= learning_rate * clip * gradient / (sample_rate * total)
    multipliers = multipliers + dual_rate * excess, kept within [0, multiplier_cap]
"""

from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.raco import Published
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.protocol import Query
from flower_raco.server.algorithm import UNCLIPPED, Algorithm
from flower_raco.server.raco.lagrangian import Linearised, by_constraint, line_count

_HISTORY_SMOOTHING = 0.05


class PublishedRaCO(Algorithm):
    def __init__(
        self, plan: Plan, constraints: Sequence[Rows], parameters: Floats, settings: Published
    ) -> None:
        super().__init__(plan, constraints, parameters / settings.temperature)
        self.settings = settings
        self.clip = settings.clip * (1 if plan.epsilon else UNCLIPPED)
        self.multipliers = np.zeros(line_count(constraints))
        self.prices = np.zeros(plan.layout.shape)
        self.smoothed = np.zeros(plan.layout.shape)
        self.batch_size = 0.0
        """The mean released size of a sample. The true one never leaves the sites."""

    @property
    def model(self) -> Floats:
        """The loss saw the logits times the temperature, so those are the calibrated ones."""
        return self.settings.temperature * self.parameters

    def query(self, release: Release) -> Query:
        temperature = self.settings.temperature
        return Query(self.parameters, self.prices, None, self.clip, temperature, temperature)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.name == "histogram":
            self._ascend(sums["soft_histogram"], self.plan.sigma(release, "soft_histogram"))
            return
        mean = self.clip * sums["gradient"] / max(self.batch_size, 1.0)
        self.parameters = self.parameters - self.settings.learning_rate * mean
        whole = self.smoothed / release.sample_rate
        self.note(round_number, whole, by_constraint(self.constraints, self.multipliers))

    def _ascend(self, histogram: Floats, sigma: float) -> None:
        step = len(self.history) + 1
        size = histogram[self.plan.layout.partitions[0].span].sum()
        self.batch_size += float(size - self.batch_size) / step
        self.smoothed += (histogram - self.smoothed) * max(1 / step, _HISTORY_SMOOTHING)

        bounds = [np.full(len(rows.lines), rows.bound) for rows in self.constraints]
        linear = Linearised(self.constraints, histogram, bounds, least_size=max(sigma, 1.0))
        self.prices = linear.prices(self.multipliers, max(self.batch_size, 1.0))
        ascended = self.multipliers + self.settings.dual_rate * linear.excess
        self.multipliers = np.clip(ascended, 0, self.settings.multiplier_cap)
