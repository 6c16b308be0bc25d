"""RaCO-DP as published by Yaghini, Cebere, Menart, Bellet and Papernot (ICLR 2026).

Each step takes two rounds, on separate samples. The first releases a histogram of softmax
probabilities, which gives each inequality's `excess` over its bound and the `slopes` of the excess:

    penalties   = batch_size * sum(multipliers * slopes)
    multipliers = clip(multipliers + dual_rate * excess, 0, multiplier_cap)

The second releases the sum of the clipped gradients of the penalised loss, over the clipping norm:

    parameters -= learning_rate * clipper.norm * gradient / batch_size
"""

from typing import Literal

import numpy as np

from flower_raco.analysis import Sums, saved
from flower_raco.budget import release
from flower_raco.constraints import undeclared
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.privacy.mechanisms import Laplace
from flower_raco.core.privacy.plan import Release, Role, Stage
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm, Hyperparameter, SampleRate, Steps
from flower_raco.strategies.descent.algorithm import SMOOTHING, ClippedDescent
from flower_raco.strategies.descent.clipping import UNCLIPPED, Clipper
from flower_raco.strategies.descent.settings import DescentSettings, Schedule
from flower_raco.strategies.descent.typical_row import assumed_typical_row
from flower_raco.strategies.raco.lagrangian import LinearisedConstraints, by_constraint


class PublishedSettings(DescentSettings):
    """The settings of the published RaCO-DP."""

    name: Literal["raco"] = "raco"
    variant: Literal["published"] = "published"
    """The variant of the strategy."""
    steps: Steps = 1_000
    sample_rate: SampleRate = 0.125
    learning_rate: Hyperparameter = 0.3
    schedule: Schedule = "constant"
    dual_rate: Hyperparameter = 0.15
    """The learning rate of the Lagrange multipliers."""
    multiplier_cap: Hyperparameter = 10.0
    """The largest value of a Lagrange multiplier."""
    temperature: Hyperparameter = 2.0
    """The factor on the logits in the penalty term's softmax, and in a linear model's loss."""
    clip: Hyperparameter = 3.0

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        # The histogram and the gradient are separate releases, each with its own sample. To share
        # one sample between them and account for two would understate epsilon.
        steps = budget, self.steps, self.sample_rate
        histogram = release(Role.STEP, {"soft_histogram": 0.15}, *steps, Laplace, name="histogram")
        gradient = release(Role.STEP, self.gradient_shares(0.75), *steps, name="gradient")
        final = release(Role.EVALUATION, {"sizes": 0.03, "histogram": 0.07}, budget)
        return [Stage(releases=(histogram, gradient), count=self.steps), Stage(releases=(final,))]

    @property
    def algorithm(self) -> type[Algorithm]:
        return PublishedRaCO


class PublishedRaCO(ClippedDescent):
    """RaCO-DP as published: DP-SGD on the Lagrangian, and gradient ascent on its multipliers."""

    settings: PublishedSettings
    multipliers: Floats = saved("multipliers")
    """The Lagrange multiplier of each inequality."""
    penalties: Floats = saved("prices")
    """What predicting each class adds to a record's loss, as (strata, classes)."""
    smoothed: Floats = saved("smoothed")
    """A running mean of the steps' histograms of predicted probabilities."""
    batch_size: float = saved("batch_size", 0.0)
    """The mean size of a sample according to the noisy histograms. True sizes are private."""

    def prepare(self, initial: Floats) -> None:
        plan, settings = self.plan, self.settings
        # The paper's loss multiplies the logits by the temperature. Only a linear model can absorb
        # that factor into its parameters afterwards, so other models go without it.
        self._sharpness = settings.temperature if plan.family.has_coefficients else 1.0
        super().prepare(initial / self._sharpness)
        if plan.epsilon is None and settings.clipping == "constant":
            self.clipper = Clipper(settings, settings.clip * UNCLIPPED)
        self.unused.find(assumed_typical_row(plan.data))
        self.multipliers = np.zeros(
            sum(len(constraint.inequalities) for constraint in self.constraints)
        )
        self.penalties, self.smoothed = np.zeros(plan.strata.shape), np.zeros(plan.strata.shape)

    @property
    def model(self) -> Floats:
        return self._sharpness * super().model

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(
            self.parameters,
            self.penalties,
            temperature=self.settings.temperature,
            sharpness=self._sharpness,
            **self.clipper.terms(),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        # Only `frontier` and `tune` have preliminary statistics, which this variant does not use.
        if release.role is Role.PRELIMINARY:
            return
        if "soft_histogram" in sums:
            self._ascend(sums["soft_histogram"], self.plan.sigma(release, "soft_histogram"))
            return
        self.unused.observe(sums["gradient"], self.plan.sigma(release, "gradient"))
        batch_size = max(self.batch_size, 1.0)
        gradient = self.clipper.norm * sums["gradient"] / batch_size
        self.optimizer.move(self.optimizer.direction(gradient))
        mass = self.smoothed / release.sample_rate
        self.add_history_row(round_number, mass, by_constraint(self.constraints, self.multipliers))
        self.clipper.adapt(sums, batch_size)

    def _ascend(self, histogram: Floats, sigma: float) -> None:
        """Update the penalties and multipliers from a step's noisy sums of probabilities."""
        step = self.optimizer.steps + 1
        size = histogram[self.plan.strata.partitions[0].span].sum()
        self.batch_size += float(size - self.batch_size) / step
        self.smoothed += (histogram - self.smoothed) * max(1 / step, SMOOTHING)

        linear = LinearisedConstraints(self.constraints, histogram, min_size=max(sigma, 1.0))
        self.penalties = linear.penalties(self.multipliers, max(self.batch_size, 1.0))
        ascended = self.multipliers + self.settings.dual_rate * linear.excess
        self.multipliers = np.clip(ascended, 0, self.settings.multiplier_cap)
        self.multipliers[self._may_have_no_rows(sigma)] = 0

    def _may_have_no_rows(self, sigma: float) -> Mask:
        """Mark the inequalities about a blank or undeclared group that may have no rows."""
        histogram = NoisyHistogram(self.smoothed, sigma, sigma * self.smoothed.shape[1] ** 0.5)
        masks = [
            c.inequalities_using(undeclared.possibly_empty(c, histogram)) for c in self.constraints
        ]
        return np.concatenate([np.zeros(0, bool), *masks])
