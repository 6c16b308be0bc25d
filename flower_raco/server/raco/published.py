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
from flower_raco.job.raco import PublishedSettings
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.server.clipper import Clipper
from flower_raco.server.descent import SMOOTHING, UNCLIPPED, ClippedDescent
from flower_raco.server.raco.lagrangian import Linearised, by_constraint, line_count
from flower_raco.statistics.broadcast import Broadcast


class PublishedRaCO(ClippedDescent):
    def __init__(
        self,
        plan: Plan,
        constraints: Sequence[Rows],
        parameters: Floats,
        settings: PublishedSettings,
    ) -> None:
        # The loss sees the logits times the temperature, which only a linear model can fold in.
        self._sharpness = 1.0 if plan.network else settings.temperature
        super().__init__(plan, constraints, parameters / self._sharpness, settings)
        self.settings = settings
        if plan.epsilon is None and settings.clipping == "constant":
            self.clipper = Clipper(settings, settings.clip * UNCLIPPED)
        self.multipliers = np.zeros(line_count(constraints))
        self.prices = np.zeros(plan.strata.shape)
        self.smoothed = np.zeros(plan.strata.shape)
        self.batch_size = 0.0
        """The mean released size of a sample. The true one never leaves the sites."""

    @property
    def model(self) -> Floats:
        return self._sharpness * self.optimizer.average

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(
            self.optimizer.parameters,
            self.prices,
            temperature=self.settings.temperature,
            sharpness=self._sharpness,
            **self.clipper.terms(),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.name == "survey":  # Only in a series, for the other trials and the checks.
            return
        if release.name == "histogram":
            self._ascend(sums["soft_histogram"], self.plan.sigma(release, "soft_histogram"))
            return
        batch_size = max(self.batch_size, 1.0)
        mean = self.clipper.norm * sums["gradient"] / batch_size
        self.optimizer.move(self.optimizer.direction(mean))
        whole = self.smoothed / release.sample_rate
        self.note(round_number, whole, by_constraint(self.constraints, self.multipliers))
        self.clipper.adapt(sums, batch_size)

    def _ascend(self, histogram: Floats, sigma: float) -> None:
        step = self.optimizer.steps + 1
        size = histogram[self.plan.strata.partitions[0].span].sum()
        self.batch_size += float(size - self.batch_size) / step
        self.smoothed += (histogram - self.smoothed) * max(1 / step, SMOOTHING)

        bounds = [np.full(len(rows.lines), rows.bound) for rows in self.constraints]
        linear = Linearised(self.constraints, histogram, bounds, least_size=max(sigma, 1.0))
        self.prices = linear.prices(self.multipliers, max(self.batch_size, 1.0))
        ascended = self.multipliers + self.settings.dual_rate * linear.excess
        self.multipliers = np.clip(ascended, 0, self.settings.multiplier_cap)
