"""The default RaCO-DP: the same Lagrangian, arranged to need few rounds and no tuning.

A survey gives the cells' sizes and a whitening basis. Each step then releases a gradient and a
histogram of hard predictions together, and the result is the mean of the last iterates.
"""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.raco import FewRounds
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.protocol import Query
from flower_raco.server.algorithm import UNCLIPPED, Algorithm
from flower_raco.server.raco.dual import Dual
from flower_raco.server.raco.lagrangian import by_constraint
from flower_raco.server.raco.response import Response
from flower_raco.server.raco.survey import Geometry

CLIP = 0.8
"""The default clipping norm, as a share of a typical whitened row's norm."""
TAIL = 0.3
"""The share of the steps whose iterates are averaged."""
DECAY = 0.8
"""The share of the learning rate that is lost over the second half of the steps."""


class FewRoundRaCO(Algorithm):
    def __init__(
        self, plan: Plan, constraints: Sequence[Rows], parameters: Floats, settings: FewRounds
    ) -> None:
        super().__init__(plan, constraints, parameters)
        self.settings = settings
        self.geometry = Geometry(plan.data.width)
        self.dual = Dual(plan, constraints)
        self.velocity = np.zeros_like(parameters)
        self.average = parameters

    @property
    def model(self) -> Floats:
        return self.average

    @property
    def clip(self) -> float:
        clip = self.settings.clip or CLIP * self.geometry.row_norm
        return clip if self.plan.epsilon else clip * UNCLIPPED

    def query(self, release: Release) -> Query:
        if release.name == "survey":
            return Query(self.parameters)
        # Clipping at a larger norm, and not multiplying back, is scaling the loss down.
        clip, basis = self.clip * self.dual.loss_scale, self.geometry.basis
        return Query(self.parameters, self.dual.prices, basis, clip, self.settings.temperature)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.name == "survey":
            self.dual.start(sums["sizes"])
            unit = self.plan.data.radius**2 / self.dual.total
            self.geometry.fit(unit * sums["moments"], unit * self.plan.sigma(release, "moments"))
            return
        step = len(self.history) + 1
        rate = self._learning_rate(step)
        gradient = self.clip * sums["gradient"] / (release.sample_rate * self.dual.total)
        self._descend(gradient, rate, step)
        self.dual.update(sums["histogram"], step, self._response(rate))
        self.note(
            round_number, self.dual.mass, by_constraint(self.constraints, self.dual.multipliers)
        )

    def _response(self, rate: float) -> Response:
        settings, dual = self.settings, self.dual
        # A centred price is half the gap between two classes' prices.
        step_size = 2 * settings.temperature * rate / (1 - settings.momentum) / dual.loss_scale
        spread, shares = self.geometry.spread(self.parameters), dual.sizes / dual.total
        return Response(dual.tracker.rates, shares, spread, self.geometry.floor, step_size)

    def _learning_rate(self, step: int) -> float:
        decayed = 1 - DECAY * max(2 * step / self.settings.steps - 1, 0)
        # With a logit for each class, the gap between two of them moves twice as fast.
        return self.settings.learning_rate * decayed / min(self.plan.data.outputs, 2)

    def _descend(self, gradient: Floats, rate: float, step: int) -> None:
        """Nesterov's step in the whitened space, folded back into the features' own."""
        momentum, steps = self.settings.momentum, self.settings.steps
        self.velocity = momentum * self.velocity + gradient
        direction = (gradient + momentum * self.velocity) @ self.geometry.basis.T
        self.parameters = self.parameters - rate * direction
        averaged = max(step - (steps - math.ceil(TAIL * steps)), 1)
        self.average = self.average + (self.parameters - self.average) / averaged
