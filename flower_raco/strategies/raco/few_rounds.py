"""The default RaCO-DP: the same Lagrangian, arranged to need few rounds and no tuning.

A survey gives the start and, for a linear model, a basis that centres and whitens. Each step then
releases a gradient, a histogram of hard predictions, and what says how that histogram would answer
a move of the model. The result is the mean of the last iterates.
"""

import math

import numpy as np

from flower_raco.analysis import saved
from flower_raco.assessment.calibration import scores_of
from flower_raco.budget import check_aside, hits_noise, noise_of
from flower_raco.constraints.histogram import CheckAside, FittedHistogram, NoisyHistogram, fit_of
from flower_raco.core.base.arrays import Floats
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import released_total
from flower_raco.strategies.descent.algorithm import UNCLIPPED, ClippedDescent, Clipper
from flower_raco.strategies.descent.typical_row import surveyed_row
from flower_raco.strategies.raco.dual import Dual
from flower_raco.strategies.raco.estimates import NEAR, UNKNOWN, Boundary, Tracker
from flower_raco.strategies.raco.geometry import (
    Geometry,
    ShapeShrinkage,
    Whitening,
    Wide,
    curvatures_of,
)
from flower_raco.strategies.raco.lagrangian import by_constraint, line_names
from flower_raco.strategies.raco.settings import FewRoundSettings
from flower_raco.strategies.raco.steering import ByBiases, BySlopes, Situation, Steering, of_logits
from flower_raco.strategies.raco.whitening import whiten

CURVATURE = 0.13
"""The loss's usual curvature in the whitened space, for a fitted model of two even classes."""
_SCORE_DRAWS = 1000
"""How many made-up rows give the scores' moments. They then err by 0.03 of a deviation."""
NOISE_OF_PRICES = 1.7
"""The noise that prices put into a gradient, for each unit of noise in the rate of all records.

Prices answer the histogram's noise too. On a small table that is as much as the gradient's own.
"""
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
    inherited_shifts: Floats = saved("inherited_shifts")
    """The shifts that the initial parameters hold already."""
    curves: ShapeShrinkage = saved("curves")

    def prepare(self, initial: Floats) -> None:
        super().prepare(initial)
        plan, settings, strata = self.plan, self.settings, self.plan.strata
        self._initial = initial
        self._parts = plan.spans(plan.release(Role.STEP))
        self.sizes, self.tracker = np.ones(strata.count), Tracker(strata.shape)
        self.boundary = Boundary(strata, settings.temperature)
        self.dual = Dual(self.constraints, strata.shape, can_shift=bool(len(self.layout.biases)))
        self.inherited_shifts = self.dual.shifts
        self.geometry = Wide(plan.data.radius) if plan.family.has_coefficients else Geometry()
        self.steering = ByBiases(strata, self.layout.biases, settings.steps)
        self.curves = ShapeShrinkage(plan.data)
        if settings.whitens:
            self.geometry = whitening = Whitening(len(initial), plan.data.width)
            if "near_count" in self._parts:
                self.steering = BySlopes(strata, whitening, "slopes" in self._parts)

    @property
    def freedom(self) -> float:
        """Directions of the features that the noise hides cannot be fitted, and do not count."""
        if not isinstance(self.geometry, Whitening):
            return super().freedom
        return self.plan.data.outputs * self.geometry.directions

    @property
    def share(self) -> float:
        return self.warm_start.share(self.total, self.plan.epsilon) if self.warm_start else 1.0

    @property
    def named_multipliers(self) -> dict[str, float]:
        named = zip(line_names(self.constraints), self.dual.multipliers.tolist(), strict=True)
        return {name: multiplier for name, multiplier in named if multiplier > 0}

    def score_moments(self) -> tuple[Floats, Floats] | None:
        """The scores' moments if the whitened rows were normal, with the survey's covariance."""
        space = self.geometry
        if not isinstance(space, Whitening):
            return None
        weights = space.whitened(self.optimizer.average)
        mean, covariance = self.model @ space.mean, weights @ space.covariance @ weights.T
        normal = np.random.default_rng(0).multivariate_normal
        scores = scores_of(normal(mean, covariance, _SCORE_DRAWS, "ignore", method="eigh").T)
        return scores.mean(axis=1), scores.std(axis=1)

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.PRELIMINARY:
            return Broadcast(self.optimizer.parameters)
        return Broadcast(
            self.parameters,
            self.dual.prices / self.boundary.unit if self.constraints else None,
            self.geometry.basis,
            shifts=self.dual.shifts if self.dual.shifts.any() else None,
            temperature=self.boundary.temperature,
            row_norm=self.geometry.row_norm if "slopes" in self._parts else None,
            **self.clipper.terms(self._clip_scale),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self._survey(release, sums)
            return
        batch_size = release.sample_rate * self.total
        scale = self.clipper.norm * self._clip_scale / self._growth(1)
        sigma = self.plan.sigma(release, "gradient")
        self.unused.observe(sums["gradient"], sigma)
        noise = self.share * scale * sigma / batch_size
        of_rates = self.plan.sigma(release, "histogram") / batch_size if self.constraints else 0.0
        gradient = self._tempered(scale * sums["gradient"] / batch_size)
        gradient = self._paced(gradient, math.hypot(noise, self.share * NOISE_OF_PRICES * of_rates))
        mass = self._filtered(release, sums["histogram"])
        if self.constraints and self.optimizer.steps >= math.ceil(WARM_UP * self.settings.steps):
            now = self._situation(release, sums, mass)
            gradient, change, shifts = self.steering.steer(now, self.dual, self.optimizer, gradient)
            self._shift(shifts)
            pace = self.optimizer.rate / self.settings.learning_rate
            self.tracker.expect(change / self.sizes[:, None], pace)
        else:
            self.tracker.doubt(UNKNOWN)
            self.dual.reprice(self._check(mass))
        direction = self.geometry.pace * self.optimizer.direction(gradient)
        direction = self.geometry.folded_back(self._straightened(direction, noise))
        self.optimizer.move(direction if self.settings.whitens else self.share * direction)
        self.note(round_number, mass, by_constraint(self.constraints, self.dual.multipliers))
        self.clipper.adapt(sums, batch_size)

    def recount(self, sizes: Floats) -> None:
        kept = np.maximum(sizes, max(noise_of(self.plan)[1], 1e-3))
        # The rates of the records that have gone may have been anything.
        self.tracker.doubt(((kept - self.sizes) / (2 * kept)) ** 2)
        self.sizes, self.total = kept, released_total(self.plan, sizes)

    def _tempered(self, gradient: Floats) -> Floats:
        """The gradient of the new records' share of the loss, and of the earlier ones' share.

        The earlier records' loss is taken to be a bowl about the weights that they left. It is
        known only in the whitened space. Elsewhere, the steps are shortened instead.
        """
        if not (self.warm_start and isinstance(self.geometry, Whitening)):
            return gradient
        moved = self.optimizer.parameters - self._initial
        moved[:, -1] -= of_logits(self.dual.shifts - self.inherited_shifts)
        away = self.geometry.whitened(moved)
        pull = CURVATURE * self._curvatures[:, None] * away
        return self.share * gradient + (1 - self.share) * pull

    def _paced(self, gradient: Floats, noise: float) -> Floats:
        """Set the step's length for a gradient with this noise, and return it within limits."""
        if not (isinstance(self.geometry, Whitening) and self.settings.is_paced):
            return gradient
        # A sample's gradient also strays from that of all the records.
        left_out = 1 / self.plan.release(Role.STEP).sample_rate - 1
        sampling = self.share**2 * left_out * self._curvatures / 4 / self.total
        self.geometry.watch(gradient, np.sqrt(noise**2 + sampling))
        self.geometry.set_pace(self._curvatures, noise, self.settings.learning_rate)
        return self.geometry.limited(gradient, self.settings.learning_rate)

    def _straightened(self, direction: Floats, noise: float) -> Floats:
        """The step's direction, without the bends that are as likely to be noise."""
        space, rate = self.geometry, self.optimizer.rate
        if not (isinstance(space, Whitening) and self.settings.is_paced):
            return direction
        gain = rate * np.asarray(space.pace) / (1 - self.settings.momentum)
        sampling = self.share * np.sqrt(self._curvatures[:, None] / 4 / self.total)
        errors = gain * noise, gain * sampling, space.covariance.diagonal()
        return self.curves.admitted(rate * direction, *errors) / rate

    @property
    def _shares(self) -> Floats:
        """Each class's share of the records. One that the noise hides is taken to be that large."""
        labels = self.plan.strata.partitions[0]
        counts = self.sizes[labels.span].reshape(-1, labels.labels).sum(axis=0)
        shares: Floats = counts / counts.sum()
        return shares

    @property
    def _curvatures(self) -> Floats:
        """The loss's curvature for each logit. A price pulls only on records near the boundary."""
        prices = self.dual.prices
        pulls = self.sizes @ np.abs(prices - np.median(prices, axis=1, keepdims=True)) / self.total
        return curvatures_of(self._shares, NEAR * pulls)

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
        schema, row = self.plan.data, surveyed_row(self.plan, release, sums, self.total)
        self.unused.find(row)
        evenness = math.exp(np.log(self._curvatures).mean())
        if isinstance(self.geometry, Whitening):
            unit = schema.radius**2 / self.total
            sigma = self.plan.sigma(release, "moments") / self.plan.count_of(release) ** 0.5
            pooled = self.total / self.share
            found = whiten(schema, row, unit * sums["moments"], unit * sigma, evenness, pooled)
            self.geometry.adopt(found, row.mean(schema))
        if self.layout.is_untrained:
            self._start_at_the_shares()
        self.clipper = Clipper(self.settings, self._first_clip(evenness))
        if self.warm_start:
            left, names = self.warm_start.multipliers, line_names(self.constraints)
            check = self._check(self.sizes[:, None] * self.tracker.rates)
            firmness = 0.0 if self.warm_start.has_other_bounds else 1 - self.share
            self.dual.inherit(np.array([left.get(name, 0.0) for name in names]), firmness, check)
            self.inherited_shifts = self.dual.shifts

    def _first_clip(self, evenness: float) -> float:
        """The job's clipping norm, or else the one that suits the noise in all the steps."""
        settings, step = self.settings, self.plan.release(Role.STEP)
        if self.plan.epsilon is None and settings.clipping == "constant":
            return UNCLIPPED * (settings.clip or self.geometry.row_norm)
        sigma = self.plan.sigma(step, "gradient") / math.sqrt(settings.steps)
        noise = sigma / (step.sample_rate * self.total * evenness)
        return settings.clip or self.geometry.clip(noise)

    def _start_at_the_shares(self) -> None:
        """Set the biases so that each class's probability is its share of the records."""
        logs = np.log(self._shares)
        self._shift(of_logits(logs - logs.mean()))

    def _shift(self, shifts: Floats) -> None:
        """Add to the logits' biases, if the model has any."""
        self.optimizer.shift(self.layout.biases, shifts[: len(self.layout.biases)])

    def _check(self, mass: Floats) -> NoisyHistogram:
        """This histogram, with the errors that the final checks will have."""
        plan, fit = self.plan, fit_of(self.freedom, self.total)
        check = check_aside(plan)
        if not (check and plan.set_aside):
            return NoisyHistogram(mass, *noise_of(plan), fit)
        noise, hits = noise_of(plan, check), hits_noise(plan, check)
        aside = CheckAside(plan.set_aside, *noise, self.fit_aside(self.total), hits)
        return FittedHistogram(mass, *noise_of(plan), fit, aside=aside)

    def _filtered(self, release: Release, histogram: Floats) -> Floats:
        """The best estimate of the present histogram, given this step's centred one."""
        rate, sizes, classes = release.sample_rate, self.sizes, histogram.shape[1]
        sigma = self.plan.sigma(release, "histogram") / rate
        seen = NoisyHistogram.released(histogram / rate, sizes, sigma, 0.0)
        noise = (sigma / sizes) ** 2 * (1 - 1 / classes) + (1 / rate - 1) / (4 * sizes)
        self.tracker.observe(seen.mass / sizes[:, None], noise + 1e-12)
        # Clipping each of many classes' noisy rates at 0 would take that mass from the true ones.
        rates = self.tracker.rates.clip(0, 1) if classes == 2 else self.tracker.rates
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
        loss_scale = self._growth(1) / (self.share if self.settings.whitens else 1)
        check, doubts = self._check(mass), np.sqrt(self.tracker.variance)
        return Situation(check, self.sizes, self.total, densities, unit, loss_scale, doubts)
