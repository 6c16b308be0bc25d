"""The default RaCO-DP: the same Lagrangian, arranged to need few rounds and no tuning.

A survey gives the strata's sizes and, for a linear model, a whitening basis. Each step then
releases a gradient, a histogram of hard predictions, and what says how that histogram would answer
a move of the model. The result is the mean of the last iterates.
"""

import math

import numpy as np

from flower_raco.analysis import saved
from flower_raco.arrays import Arrays, Floats
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.constraints.optimism import fit_of
from flower_raco.privacy.budget import noise_of
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Release, Role
from flower_raco.statistics.broadcast import Broadcast
from flower_raco.strategies.base import released_total
from flower_raco.strategies.clipper import Clipper
from flower_raco.strategies.descent import UNCLIPPED, ClippedDescent
from flower_raco.strategies.raco import earlier
from flower_raco.strategies.raco.biases import ByBiases
from flower_raco.strategies.raco.boundary import Boundary
from flower_raco.strategies.raco.dual import Dual
from flower_raco.strategies.raco.lagrangian import by_constraint
from flower_raco.strategies.raco.settings import FewRoundSettings
from flower_raco.strategies.raco.slopes import BySlopes
from flower_raco.strategies.raco.steering import Situation, Steering
from flower_raco.strategies.raco.survey import Geometry, Whitening, Wide
from flower_raco.strategies.raco.tracker import UNKNOWN, Tracker

CLIP = 0.8
"""The default clipping norm, as a share of a typical whitened row's norm."""
WARM_UP = 1 / 12
"""The share of the steps, at the start, in which the model moves too fast to be steered."""


class FewRoundRaCO(ClippedDescent):
    settings: FewRoundSettings
    sizes: Floats = saved("sizes")
    total: float = saved("total", 1.0)
    geometry: Geometry = saved("geometry")
    tracker: Tracker = saved("tracker")
    boundary: Boundary = saved("boundary")
    steering: Steering = saved("steering")
    dual: Dual = saved("dual")

    def prepare(self, initial: Floats) -> None:
        super().prepare(initial)
        plan, settings, strata = self.plan, self.settings, self.plan.strata
        self._parts = plan.spans(plan.release(Role.STEP))
        self.sizes, self.tracker = np.ones(strata.count), Tracker(strata.shape)
        self.boundary = Boundary(strata, settings.temperature)
        self.dual = Dual(self.constraints, strata.shape)
        self.geometry = Geometry() if plan.network else Wide(plan.data.radius)
        self.steering = ByBiases(strata, self.biases, settings.steps)
        if settings.whitens:
            self.geometry = whitening = Whitening(*initial.shape)
            if "near_count" in self._parts:
                self.steering = BySlopes(strata, whitening, "slopes" in self._parts)

    def restore(self, state: Arrays) -> None:
        super().restore(earlier.converted(state, self.state()))

    @property
    def freedom(self) -> float:
        """Directions of the features that the noise hides cannot be fitted, and do not count."""
        whitened = self.plan.data.outputs * self.geometry.row_norm**2
        return whitened if self.settings.whitens else super().freedom

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.SURVEY:
            return Broadcast(self.optimizer.parameters)
        return Broadcast(
            self.optimizer.parameters,
            self.dual.prices / self.boundary.unit,
            self.geometry.basis,
            temperature=self.boundary.temperature,
            row_norm=self.geometry.row_norm if "slopes" in self._parts else None,
            **self.clipper.terms(self._clip_scale),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.SURVEY:
            self._survey(release, sums)
            return
        batch_size = release.sample_rate * self.total
        scale = self.clipper.norm * self._clip_scale / self._growth(1)
        gradient = scale * sums["gradient"] / batch_size
        mass = self._filtered(release, sums["histogram"])
        if self.constraints and self.optimizer.steps >= math.ceil(WARM_UP * self.settings.steps):
            now = self._situation(release, sums, mass)
            gradient, change = self.steering.steer(now, self.dual, self.optimizer, gradient)
            pace = self.optimizer.rate / self.settings.learning_rate
            self.tracker.expect(change / self.sizes[:, None], pace)
        else:
            self.tracker.doubt(UNKNOWN)
        self.optimizer.move(self.geometry.folded_back(self.optimizer.direction(gradient)))
        self.note(round_number, mass, by_constraint(self.constraints, self.dual.multipliers))
        self.clipper.adapt(sums, batch_size)

    def recount(self, sizes: Floats) -> None:
        kept = np.maximum(sizes, max(noise_of(self.plan)[1], 1e-3))
        # The rates of the records that have gone may have been anything.
        self.tracker.doubt(((kept - self.sizes) / (2 * kept)) ** 2)
        self.sizes, self.total = kept, released_total(self.plan, sizes)

    def _growth(self, power: int) -> float:
        """The mean over the records of a power of the factor by which prices grow a gradient."""
        factors = 1 + np.ptp(self.dual.prices, axis=1)
        return float(1 + self.sizes @ (factors**power - 1) / self.total)

    @property
    def _clip_scale(self) -> float:
        """The factor on the clipping norm, so that clipping does not take the prices away.

        It is the mean growth, with each record weighted by its own. A high price on a few records
        so counts as much as it pulls.
        """
        return self._growth(2) / self._growth(1)

    def _survey(self, release: Release, sums: Sums) -> None:
        self.recount(sums["sizes"])
        if isinstance(self.geometry, Whitening):
            unit = self.plan.data.radius**2 / self.total
            sigma = self.plan.sigma(release, "moments") / self.plan.count_of(release) ** 0.5
            self.geometry.fit(unit * sums["moments"], unit * sigma)
        clip = self.settings.clip or CLIP * self.geometry.row_norm
        is_off = self.plan.epsilon is None and self.settings.clipping == "constant"
        self.clipper = Clipper(self.settings, clip * UNCLIPPED if is_off else clip)

    def _filtered(self, release: Release, histogram: Floats) -> Floats:
        """The best estimate of the present histogram, given this step's centred one."""
        rate, sizes, classes = release.sample_rate, self.sizes, histogram.shape[1]
        sigma = self.plan.sigma(release, "histogram") / rate
        seen = NoisyHistogram.released(histogram / rate, sizes, sigma, 0.0)
        noise = (sigma / sizes) ** 2 * (1 - 1 / classes) + (1 / rate - 1) / (4 * sizes)
        self.tracker.observe(seen.mass / sizes[:, None], noise + 1e-12)
        rates = self.tracker.rates.clip(0, 1)
        mass: Floats = sizes[:, None] * rates / rates.sum(axis=1, keepdims=True)
        return mass

    def _situation(self, release: Release, sums: Sums, mass: Floats) -> Situation:
        """Take in the step's near count and slopes, and say what the server now knows."""

        def of_everyone(statistic: str) -> tuple[Floats, float, Floats]:
            rate = release.sample_rate
            return sums[statistic] / rate, self.plan.sigma(release, statistic) / rate, self.sizes

        unit = self.boundary.unit  # Observing sets the next step's.
        if "slopes" in sums and isinstance(self.steering, BySlopes):
            self.steering.observe(*of_everyone("slopes"), unit)
        if "near_count" in sums:
            self.boundary.observe(*of_everyone("near_count"))
            densities = self.boundary.densities(self.sizes)
        else:
            densities = earlier.guessed_densities(mass, self.plan.data.outputs)
        check = NoisyHistogram(mass, *noise_of(self.plan), fit_of(self.freedom, self.total))
        return Situation(check, self.sizes, self.total, densities, unit, self._growth(1))
