"""The default RaCO-DP: the paper's Lagrangian, arranged to need few rounds and no tuning.

The preliminary statistics, which are noisy sums released before training, give the initial biases,
the clipping norm and, for a linear model, a matrix that centres and whitens the features. Each step
then releases a gradient, a histogram of hard predictions, and sums that tell how that histogram
would respond to a change of the model. In outline, the server then computes:

    mass              = the histogram, averaged with earlier ones by rate_filter
    gradient, offsets = controller.step(...), which also updates dual.multipliers
    biases           += offsets
    direction         = geometry.step_scale * optimizer.direction(gradient)
    parameters       -= learning_rate * geometry.unwhitened(direction)

The final model is the mean of the last iterates. docs/algorithm.md describes each part.
"""

import math
from typing import ClassVar, Literal, cast

import numpy as np

from flower_raco.analysis import Sums, saved
from flower_raco.assessment.calibration import scores_of
from flower_raco.budget import evaluation_noise, hits_noise, split_evaluation
from flower_raco.constraints.histogram import (
    FittedHistogram,
    NoisyHistogram,
    SplitEvaluation,
    fit_of,
)
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.privacy.plan import Release, Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm, Hyperparameter, released_total
from flower_raco.strategies.costs import CostTerms
from flower_raco.strategies.descent.algorithm import ClippedDescent
from flower_raco.strategies.descent.clipping import UNCLIPPED, Clipper
from flower_raco.strategies.descent.settings import DescentSettings
from flower_raco.strategies.descent.typical_row import released_typical_row
from flower_raco.strategies.raco import controllers, estimates
from flower_raco.strategies.raco.controllers import SlopeController, StepEstimates, per_logit
from flower_raco.strategies.raco.dual import Dual
from flower_raco.strategies.raco.geometry import (
    Geometry,
    ShapeShrinkage,
    WhitenedGeometry,
    WideGeometry,
    logit_curvatures,
)
from flower_raco.strategies.raco.lagrangian import by_constraint, inequality_names
from flower_raco.strategies.raco.replay import NoiseReplay
from flower_raco.strategies.raco.whitening import whiten
from flower_raco.strategies.record_counts import RecordCounts

_FITTED_CURVATURE = 0.13
"""The loss's usual curvature in the whitened space, for a fitted model of two balanced classes."""
_SCORE_DRAWS = 1000
"""How many synthetic rows estimate the scores' moments, to 0.03 of a standard deviation."""
_PENALTY_NOISE = 1.7
"""The noise that penalties add to a gradient, for each unit of noise in a rate over all records.

The penalties react to the histogram's noise. On a small table, that adds as much noise as the
gradient has of its own.
"""
_WARM_UP = 1 / 12
"""The share of early steps in which the multipliers stay fixed, as the model changes too fast."""


class RaCOSettings(DescentSettings):
    """The settings that `FewRoundRaCO` reads. `FewRoundSettings` adds the defaults and the plan."""

    name: Literal["raco"] = "raco"
    variant: Literal["default"] = "default"
    """The variant of the strategy."""
    temperature: Hyperparameter = 1.7
    """The initial factor on the logits in the penalty term's softmax. The server adjusts it."""
    whitens: ClassVar[bool] = True
    """Whether the features are whitened.

    If so, the sites also release the features' second moments and the prediction rates' gradients.
    """

    @property
    def sets_step_sizes(self) -> bool:
        """Whether the server sets the step sizes from the data and the noise. Adam sets its own."""
        return self.whitens and self.optimizer == "sgd"

    @property
    def algorithm(self) -> type[Algorithm]:
        return FewRoundRaCO


class FewRoundRaCO(ClippedDescent):
    """The default RaCO-DP, which trains a classifier under rate constraints in few rounds."""

    settings: RaCOSettings
    sizes: Floats = saved("sizes")
    """The noisy number of records in each stratum, raised to at least its standard deviation."""
    total: float = saved("total", 1.0)
    """The noisy number of records at all the sites together."""
    counts: RecordCounts = saved("record_counts")
    """How many records `sizes` and `total` stand for, if they are sums of weights."""
    geometry: Geometry = saved("geometry")
    """The space in which gradients are clipped and steps are taken."""
    rate_filter: estimates.RateFilter = saved("tracker")
    """The running estimate of each stratum's prediction rates."""
    density: estimates.DensityEstimate = saved("boundary")
    """The running estimate of each stratum's density at the decision threshold."""
    controller: controllers.Controller = saved("steering")
    """The part that predicts how rates respond to the multipliers, and updates the multipliers."""
    dual: Dual = saved("dual")
    """The Lagrange multipliers, with their penalties and logit offsets."""
    warm_offsets: Floats = saved("inherited_shifts")
    """The logit offsets that a warm start's parameters already contain."""
    shrinkage: ShapeShrinkage = saved("curves")
    """The part that keeps an additive model's shape functions from bending to fit noise."""
    replay: NoiseReplay = saved("replay")
    """The part that estimates the privacy noise in the model. It follows only whitened steps."""

    def prepare(self, initial: Floats) -> None:
        super().prepare(initial)
        plan, settings, strata = self.plan, self.settings, self.plan.strata
        self._initial, self.counts = initial, RecordCounts(plan)
        self._step_statistics = plan.spans(plan.release(Role.STEP))
        self.sizes, self.rate_filter = np.ones(strata.count), estimates.RateFilter(strata.shape)
        self.density = estimates.DensityEstimate(strata, settings.temperature)
        self.dual = Dual(self.constraints, strata.shape, has_biases=bool(len(self.layout.biases)))
        self.warm_offsets = self.dual.offsets
        is_linear = plan.family.has_coefficients
        sets_clip = settings.clip is None and settings.clipping == "constant"
        self._costs = CostTerms(plan.data.costs, knows_norms=is_linear and sets_clip)
        self.geometry = WideGeometry(plan.data.radius) if is_linear else Geometry()
        self.controller = controllers.BiasController(strata, self.layout.biases, settings.steps)
        self.shrinkage = ShapeShrinkage(plan.data)
        if settings.whitens:
            self.geometry = WhitenedGeometry(len(initial), plan.data.width)
            if "near_count" in self._step_statistics:
                has_slopes = "slopes" in self._step_statistics
                self.controller = SlopeController(strata, self.geometry, has_slopes)
        whitened = cast(WhitenedGeometry, self.geometry)
        self.replay = NoiseReplay(self.optimizer, whitened, self.shrinkage, self.unused)

    @property
    def whitening_matrix(self) -> Floats | None:
        return self.geometry.whitening_matrix

    def explanation(self) -> Arrays:
        known, draws = super().explanation(), self.replay.draws(self.projection)
        if isinstance(self.geometry, WhitenedGeometry):
            known["means"] = self.geometry.mean
        return known if draws is None else known | {"noise": draws}

    @property
    def effective_parameters(self) -> float:
        """The effective number of fitted parameters, without the directions that noise hides."""
        if not isinstance(self.geometry, WhitenedGeometry):
            return super().effective_parameters
        return self.plan.data.outputs * self.geometry.directions

    @property
    def new_data_weight(self) -> float:
        return (
            self.warm_start.new_data_weight(self.total, self.plan.epsilon)
            if self.warm_start
            else 1.0
        )

    @property
    def named_multipliers(self) -> dict[str, float]:
        named = zip(inequality_names(self.constraints), self.dual.multipliers.tolist(), strict=True)
        return {name: multiplier for name, multiplier in named if multiplier > 0}

    def score_moments(self) -> tuple[Floats, Floats] | None:
        """Return the mean and standard deviation of each class's log-odds, or None if unwhitened.

        The rows are taken to be normally distributed, with the estimated mean and covariance.
        """
        geometry = self.geometry
        if not isinstance(geometry, WhitenedGeometry):
            return None
        weights = geometry.whitened(self.projection.nearest(self.optimizer.average))
        mean = super().model @ geometry.mean  # A subclass's `model` may hold more than weights.
        covariance = weights @ geometry.covariance @ weights.T
        if len(mean) == 1:  # The score is the logit itself, so no draws are needed.
            return mean, np.sqrt(covariance[0].clip(min=0))
        normal = np.random.default_rng(0).multivariate_normal
        scores = scores_of(normal(mean, covariance, _SCORE_DRAWS, "ignore", method="eigh").T)
        return scores.mean(axis=1), scores.std(axis=1)

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.PRELIMINARY:
            return Broadcast(self.optimizer.parameters)
        shifts = self.dual.offsets + self._costs.shifts
        return Broadcast(
            self.parameters,
            self.dual.penalties / self.density.peak_slope if self.constraints else None,
            self.geometry.whitening_matrix,
            shifts=shifts if shifts.any() else None,
            label_weights=self._costs.label_weights,
            temperature=self.density.temperature,
            row_norm=self.geometry.row_norm if "slopes" in self._step_statistics else None,
            **self.clipper.terms(self._clip_scale),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self._initialise(release, sums)
            return
        batch_size = release.sample_rate * self.total
        scale = self.clipper.norm * self._clip_scale / self._gradient_growth(1)
        scale /= self._costs.mean_weight(self._class_sizes)
        sigma = self.plan.sigma(release, "gradient")
        self.unused.observe(sums["gradient"], sigma)
        noise = self.new_data_weight * scale * sigma / batch_size
        rate_noise = self.plan.sigma(release, "histogram") / batch_size if self.constraints else 0.0
        total_noise = math.hypot(noise, self.new_data_weight * _PENALTY_NOISE * rate_noise)
        gradient = self.pooled_gradient(scale * sums["gradient"] / batch_size)
        gradient = self._limit_step(gradient, total_noise)
        mass = self._filter_histogram(release, sums["histogram"])
        if self.constraints and self.optimizer.steps >= math.ceil(_WARM_UP * self.settings.steps):
            now = self._step_estimates(release, sums, mass)
            step = self.controller.step(now, self.dual, self.optimizer, gradient)
            gradient = step.gradient
            self._add_to_biases(step.offsets)
            step_size = self.optimizer.learning_rate / self.settings.learning_rate
            self.rate_filter.predict(step.change / self.sizes[:, None], step_size)
        else:
            self.rate_filter.add_variance(estimates.UNKNOWN_VARIANCE)
            self.dual.refresh(self._with_evaluation_noise(mass))
        direction = self.geometry.step_scale * self.optimizer.direction(gradient)
        direction = self.geometry.unwhitened(self._shrink_bends(direction, noise))
        self._replay_step(gradient, noise)
        self.optimizer.move(
            direction if self.settings.whitens else self.new_data_weight * direction
        )
        self.add_history_row(
            round_number, mass, by_constraint(self.constraints, self.dual.multipliers)
        )
        self.clipper.adapt(sums, batch_size)

    def update_sizes(self, sizes: Floats) -> None:
        floored = np.maximum(sizes, max(evaluation_noise(self.plan)[1], 1e-3 * self.counts.unit))
        # The records that have left may have had any rates.
        self.rate_filter.add_variance(((floored - self.sizes) / (2 * floored)) ** 2)
        self.sizes, self.total = floored, released_total(self.plan, sizes)

    def pooled_gradient(self, gradient: Floats) -> Floats:
        """Return the gradient of the loss over the new records and a warm start's earlier records.

        The earlier records' loss is approximated by a quadratic around the earlier model's
        parameters, `initial`. With `share` for `new_data_weight`, the result is

            share * gradient + (1 - share) * curvature * (parameters - initial)

        That curvature is known only in the whitened space. Without whitening, the gradient is
        returned unchanged, and `update` multiplies the step by `new_data_weight` instead.

        Args:
            gradient: The mean gradient of the new records.
        """
        if not (self.warm_start and isinstance(self.geometry, WhitenedGeometry)):
            return gradient
        moved = self.optimizer.parameters - self._initial
        moved[:, -1] -= per_logit(self.dual.offsets - self.warm_offsets)
        earlier = _FITTED_CURVATURE * self._curvatures[:, None] * self.geometry.whitened(moved)
        return self.new_data_weight * gradient + (1 - self.new_data_weight) * earlier

    def _initialise(self, release: Release, sums: Sums) -> None:
        """Set the whitening, the biases and the clipping norm from the preliminary statistics."""
        self.counts.observe(release, sums)
        self.update_sizes(sums["sizes"])
        schema, row = self.plan.data, released_typical_row(self.plan, release, sums, self.total)
        self.unused.find(row)
        balance = math.exp(np.log(self._curvatures).mean())
        if isinstance(self.geometry, WhitenedGeometry):
            unit = schema.radius**2 / self.total
            sigma = self.plan.sigma(release, "moments") / self.plan.count_of(release) ** 0.5
            pooled = self._records / self.new_data_weight
            found = whiten(schema, row, unit * sums["moments"], unit * sigma, balance, pooled)
            self.geometry.adopt(found, row.mean(schema))
            if self.settings.sets_step_sizes and self.plan.epsilon is not None:
                self.replay.begin(row.margins, self.projection)
        if self.layout.is_untrained:  # Start with each class's probability at its base rate.
            logs = np.log(self._class_shares)
            self._add_to_biases(per_logit(logs - logs.mean() + self._costs.shifts))
        self.clipper = Clipper(self.settings, self._first_clip(balance))
        if self.warm_start:
            earlier, names = self.warm_start.multipliers, inequality_names(self.constraints)
            multipliers = np.array([earlier.get(name, 0.0) for name in names])
            histogram = self._with_evaluation_noise(self.sizes[:, None] * self.rate_filter.rates)
            weight = 0.0 if self.warm_start.has_other_bounds else 1 - self.new_data_weight
            self.dual.start_from(multipliers, weight, histogram)
            self.warm_offsets = self.dual.offsets

    def _first_clip(self, balance: float) -> float:
        """Return the job's clipping norm, or else one that suits the noise of all the steps."""
        settings, step = self.settings, self.plan.release(Role.STEP)
        if self.plan.epsilon is None and settings.clipping == "constant":
            return UNCLIPPED * self.counts.headroom * (settings.clip or self.geometry.row_norm)
        sigma = self.plan.sigma(step, "gradient") / math.sqrt(settings.steps)
        noise = sigma / (step.sample_rate * self.total * balance)
        return settings.clip or self._costs.widened(
            self.geometry.clip(noise), self.geometry.row_norm
        )

    def _limit_step(self, gradient: Floats, noise: float) -> Floats:
        """Set the step size to suit the noise, and return the gradient, shortened if too long."""
        if not (isinstance(self.geometry, WhitenedGeometry) and self.settings.sets_step_sizes):
            return gradient
        self.geometry.detect_overshoot(gradient, self._with_sampling_error(noise))
        self.geometry.set_step_scale(self._curvatures, noise, self.settings.learning_rate)
        return self.geometry.limited(gradient, self.settings.learning_rate)

    def _with_sampling_error(self, noise: float) -> Floats:
        """Return each logit's gradient noise, with how a sample differs from all the records."""
        unsampled = 1 / self.plan.release(Role.STEP).sample_rate - 1
        variance = self.new_data_weight**2 * unsampled * self._curvatures / 4 / self._records
        return np.sqrt(noise**2 + variance)

    def _replay_step(self, gradient: Floats, noise: float) -> None:
        """Let the replay take the step that the optimizer is about to finish."""
        if self.replay.is_following:
            trained, is_penalised = self._is_trained, bool(self.dual.penalties.any())
            sigmas = trained * self._with_sampling_error(noise)[:, None]
            curvatures = self._curvatures
            self.replay.step(trained * gradient, sigmas, curvatures, self.projection, is_penalised)

    @property
    def _is_trained(self) -> Floats:
        """For each feature, 1 if the steps may move its weight, or else 0."""
        return np.ones(self.plan.data.width)

    def _shrink_bends(self, direction: Floats, noise: float) -> Floats:
        """Return the step's direction, less any bending of an additive model that may be noise."""
        geometry, learning_rate = self.geometry, self.optimizer.learning_rate
        if not (isinstance(geometry, WhitenedGeometry) and self.settings.sets_step_sizes):
            return direction
        gain = learning_rate * np.asarray(geometry.step_scale) / (1 - self.settings.momentum)
        sampling = self.new_data_weight * np.sqrt(self._curvatures[:, None] / 4 / self._records)
        errors = gain * noise, gain * sampling, geometry.covariance.diagonal()
        return self.shrinkage.shrink(learning_rate * direction, *errors) / learning_rate

    def _filter_histogram(self, release: Release, centred: Floats) -> Floats:
        """Return the histogram of predictions, after a Kalman update with a step's centred one."""
        sample_rate, sizes, classes = release.sample_rate, self.sizes, centred.shape[1]
        sigma = self.plan.sigma(release, "histogram") / sample_rate
        measured = NoisyHistogram.released(centred / sample_rate, sizes, sigma, 0.0)
        variance = (sigma / sizes) ** 2 * (1 - 1 / classes) + (1 / sample_rate - 1) / (4 * sizes)
        self.rate_filter.observe(measured.mass / sizes[:, None], variance + 1e-12)
        # With many classes, raising negative rates to 0 would take mass from the predicted classes.
        rates = self.rate_filter.rates.clip(0, 1) if classes == 2 else self.rate_filter.rates
        return np.asarray(sizes[:, None] * rates / rates.sum(axis=1, keepdims=True))

    def _step_estimates(self, release: Release, sums: Sums, mass: Floats) -> StepEstimates:
        """Return the estimates that the multipliers' update needs, refreshed from a step's sums."""

        def scaled_up(statistic: str) -> tuple[Floats, float, Floats]:
            """Return a sum and its noise, scaled up from the sample, and the strata's sizes."""
            rate = release.sample_rate
            return sums[statistic] / rate, self.plan.sigma(release, statistic) / rate, self.sizes

        peak = self.density.peak_slope  # Read it first, since `observe` changes the temperature.
        if "slopes" in sums and isinstance(self.controller, SlopeController):
            self.controller.observe(*scaled_up("slopes"), peak)
        if "near_count" in sums:
            self.density.observe(*scaled_up("near_count"))
        densities = self.density.densities(self.sizes)
        loss_scale = self._gradient_growth(1) / (
            self.new_data_weight if self.settings.whitens else 1
        )
        histogram, sigmas = self._with_evaluation_noise(mass), np.sqrt(self.rate_filter.variance)
        return StepEstimates(
            histogram, self.sizes, self.total, densities, peak, loss_scale, sigmas, self.projection
        )

    def _with_evaluation_noise(self, mass: Floats) -> NoisyHistogram:
        """Return the histogram of predictions, annotated with the private evaluations' errors.

        No noise is added to `mass`. The errors tell training how far inside each bound to aim.
        """
        plan, fit = self.plan, fit_of(self.effective_parameters, self._records)
        on_split, weighting = split_evaluation(plan), self.counts.weighting
        if not (on_split and plan.set_aside):
            return NoisyHistogram(mass, *evaluation_noise(plan), fit, weighting=weighting)
        noise, hits = evaluation_noise(plan, on_split), hits_noise(plan, on_split)
        aside = SplitEvaluation(
            plan.set_aside, *noise, self.overfitting_on_split(self._records), hits
        )
        return FittedHistogram(mass, *evaluation_noise(plan), fit, aside=aside, weighting=weighting)

    def _add_to_biases(self, offsets: Floats) -> None:
        """Add an offset to each logit's bias, if the model has biases."""
        self.optimizer.add_to_parameters(self.layout.biases, offsets[: len(self.layout.biases)])

    @property
    def _records(self) -> float:
        """The number of records that sampling errors depend on. Without weights, it is `total`."""
        return self.total / self.counts.unit

    @property
    def _class_sizes(self) -> Floats:
        """The records in each class, from counts raised to at least their noise level."""
        return self.plan.strata.partitions[0].confusion(self.sizes[:, None])[:, 0]

    @property
    def _class_shares(self) -> Floats:
        """Each class's share of the records, as the loss weighs them."""
        counts = self._costs.weighted(self._class_sizes)
        return np.asarray(counts / counts.sum())

    @property
    def _curvatures(self) -> Floats:
        """The curvature of the loss for each logit, including the effect of the penalties.

        Penalties act only on records near the decision threshold.
        """
        centred = self.dual.penalties - np.median(self.dual.penalties, axis=1, keepdims=True)
        mean_penalties = self.sizes @ np.abs(centred) / self.total
        return logit_curvatures(self._class_shares, estimates.TARGET_SLOPE * mean_penalties)

    def _gradient_growth(self, power: int) -> float:
        """Return the mean over the records of `factor ** power`.

        `factor` is how many times longer the constraints' penalties make a record's gradient.
        """
        factors = 1 + np.ptp(self.dual.penalties, axis=1)
        return float(1 + self.sizes @ (factors**power - 1) / self.total)

    @property
    def _clip_scale(self) -> float:
        """The factor on the clipping norm that keeps the penalties from being clipped away.

        The constraints' penalties lengthen each record's gradient by some factor. This is the mean
        of those factors, with each record weighted by its own factor. So a high penalty on a few
        records counts in proportion to its effect.
        """
        return self._gradient_growth(2) / self._gradient_growth(1)
