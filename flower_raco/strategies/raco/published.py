"""RaCO-DP as published by Yaghini, Cebere, Menart, Bellet and Papernot (ICLR 2026).

Each step releases a soft histogram and then a clipped gradient, on separate samples:

    prices      = total * sum of multiplier * slope, from the histogram
    parameters -= learning_rate * clip * gradient / (sample_rate * total)
    multipliers = multipliers + dual_rate * excess, kept within [0, multiplier_cap]
"""

from typing import Literal

import numpy as np

from flower_raco.analysis import saved
from flower_raco.budget import release
from flower_raco.constraints import undeclared
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.base.settings import SampleRate, Setting, Steps
from flower_raco.core.privacy.mechanisms import LAPLACE
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Release, Role, Stage
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.descent.algorithm import SMOOTHING, UNCLIPPED, ClippedDescent, Clipper
from flower_raco.strategies.descent.settings import DescentSettings, Schedule
from flower_raco.strategies.descent.typical_row import unsurveyed_row
from flower_raco.strategies.raco.lagrangian import Linearised, by_constraint, line_count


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
        """Divide the budget among the steps' Laplace histograms, their gradients, and a check."""
        each = budget, self.steps, self.sample_rate
        histogram = release(Role.STEP, {"soft_histogram": 0.15}, *each, LAPLACE, name="histogram")
        gradient = release(Role.STEP, self.gradient_shares(0.75), *each, name="gradient")
        check = release(Role.EVALUATION, {"sizes": 0.03, "histogram": 0.07}, budget)
        return [Stage(releases=(histogram, gradient), count=self.steps), Stage(releases=(check,))]

    @property
    def algorithm(self) -> type[Algorithm]:
        return PublishedRaCO


class PublishedRaCO(ClippedDescent):
    settings: PublishedSettings
    multipliers: Floats = saved("multipliers")
    prices: Floats = saved("prices")
    smoothed: Floats = saved("smoothed")
    """A running mean of the histograms, for the history."""
    batch_size: float = saved("batch_size", 0.0)
    """The mean size of a sample, by the noisy histograms. The true one never leaves the sites."""

    def prepare(self, initial: Floats) -> None:
        plan, settings = self.plan, self.settings
        # The loss sees the logits times the temperature, which only a linear model can fold in.
        self._sharpness = settings.temperature if plan.family.has_coefficients else 1.0
        super().prepare(initial / self._sharpness)
        if plan.epsilon is None and settings.clipping == "constant":
            self.clipper = Clipper(settings, settings.clip * UNCLIPPED)
        self.unused.find(unsurveyed_row(plan.data))
        self.multipliers = np.zeros(line_count(self.constraints))
        self.prices, self.smoothed = np.zeros(plan.strata.shape), np.zeros(plan.strata.shape)

    @property
    def model(self) -> Floats:
        return self._sharpness * super().model

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(
            self.parameters,
            self.prices,
            temperature=self.settings.temperature,
            sharpness=self._sharpness,
            **self.clipper.terms(),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if (
            release.role is Role.PRELIMINARY
        ):  # Only a series has one, for other trials and the checks.
            return
        if "soft_histogram" in sums:
            self._ascend(sums["soft_histogram"], self.plan.sigma(release, "soft_histogram"))
            return
        self.unused.observe(sums["gradient"], self.plan.sigma(release, "gradient"))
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
        self.multipliers[self._lines_of_nobody(sigma)] = 0

    def _lines_of_nobody(self, sigma: float) -> Mask:
        """The lines of undeclared rows that one step's histogram cannot tell from no rows."""
        classes = self.smoothed.shape[1]
        seen = NoisyHistogram(self.smoothed, sigma, sigma * classes**0.5)
        lines = [rows.lines_using(undeclared.maybe_nobody(rows, seen)) for rows in self.constraints]
        return np.concatenate([np.zeros(0, bool), *lines])
