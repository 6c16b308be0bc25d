"""The default variant of QOP: least squares from one release of moments with Wishart noise.

Each record is *lifted* to one vector z = (x, e), where x is its encoded row and e is its residual,
each divided by a bound. The sites release the sum of z z^T, plus Wishart noise.

No privacy cost is known for that noise combined with any other. So the preliminary statistics and
the private evaluation use only an evaluation split, held out at random, and the moments use only
the remaining people. Each of the two splits may spend the whole budget.
"""

import copy
import math
from dataclasses import replace
from typing import Literal

import numpy as np

from flower_raco.analysis import Sums, saved
from flower_raco.assessment.rates import unmeasured, weight_fields
from flower_raco.assessment.results import Assessment
from flower_raco.budget import calibrate, calibrate_wishart, release
from flower_raco.constraints.histogram import fit_of
from flower_raco.constraints.weighting import Weighting
from flower_raco.core.base.arrays import Arrays, Floats, with_prefix, without_prefix
from flower_raco.core.privacy.mechanisms import Wishart
from flower_raco.core.privacy.plan import Part, Release, Role, Stage
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.moments import lifted_norms
from flower_raco.strategies.averages import with_unused_at_average
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.qop.evaluation import RegressionEvaluation, evaluation_broadcast
from flower_raco.strategies.qop.least_squares import Discriminant, NoisyMoments, constant_model
from flower_raco.strategies.qop.scales import FEATURE_SHARE, Scales
from flower_raco.strategies.qop.settings import Limit, PerturbationSettings

EVALUATION_SHARE = 0.3
"""The probability that a person is held out from the fit, in the evaluation split.

That split must serve two releases: the preliminary statistics and the private evaluation.
"""
_PRELIMINARY_SHARES = {"residuals": 0.3, "fine_residuals": 0.05, "row_lengths": 0.08}
"""The preliminary statistics' shares of the evaluation split's privacy budget.

With less, the noise would hide all the labels of a table with a few hundred rows.
"""
_REGRESSION_SHARES = {"squared_errors": 0.22, "gains": 0.25, "deviations": 0.1}
"""The shares of the privacy budget for the private evaluation of a regression.

The noise in the far ends of its histograms sets the width of the reported intervals.
"""
_CLASSIFIER_SHARES = {"sizes": 0.15, "histogram": 0.25, "scores": 0.6}
"""The shares of the privacy budget for the private evaluation of a classifier.

The scores, which calibrate the probabilities, get the most, as no constraint is judged.
"""
_WEIGHT_SHARE = 0.05
"""The further share of the budget for the spread of the weights, if the job has `data.weight`."""
_ANCHOR_SIGMAS = 3.0
"""How many standard deviations of an anchor's scores are added to the evaluation's label bound."""
_REFITS = 32
"""How many times the model is fitted again with fresh noise, to estimate the noise in it."""
_MAX_REFITTED_WIDTH = 300
"""The most features of a model that is fitted again. The time of a fit is cubic in them."""


class LiftedSettings(PerturbationSettings):
    """The settings of the default variant of QOP, which is private for any data."""

    variant: Literal["default"] = "default"
    """The variant of the strategy."""
    residual_bound: Limit | None = None
    """The bound to which residuals are clipped. By default it is chosen from the data."""

    def calibrated_stages(self, schema: Schema, epsilon: float, delta: float) -> list[Stage]:
        """Return the plan's stages, with their noise calibrated to the job's epsilon and delta.

        People are divided at random into a training split and an evaluation split. Nobody is in
        both, so the releases over each split may cost the whole epsilon and delta.

        Args:
            schema: The description of the table.
            epsilon: The job's epsilon.
            delta: The job's delta.
        """

        def on_evaluation_split(budget: float) -> list[Stage]:
            of_weights = _WEIGHT_SHARE if schema.weight else 0.0
            if schema.classes:
                shares = _CLASSIFIER_SHARES | {"weight_spread": of_weights}
                releases = [release(Role.EVALUATION, shares, budget, set_aside=True)]
            else:
                shares = _PRELIMINARY_SHARES | {"total_weight_spread": of_weights}
                # This evaluation has the role of a step, as it may replace the model by the mean.
                releases = [
                    release(Role.PRELIMINARY, shares, budget, set_aside=True),
                    release(Role.STEP, _REGRESSION_SHARES, budget, name="check", set_aside=True),
                ]
            return [Stage(releases=(each,)) for each in releases]

        rows = schema.width + 1
        noise_multiplier, columns = _wishart_noise(epsilon, delta, rows)
        moments = Release(
            name="moments",
            role=Role.STEP,
            parts=(Part(statistic="lifted_moments"),),
            mechanism=Wishart.name,
            noise_multiplier=noise_multiplier,
            wishart=(rows, columns),
        )
        *preliminary, evaluation = calibrate(on_evaluation_split, epsilon, delta)
        return [*preliminary, Stage(releases=(moments,)), evaluation]

    @property
    def algorithm(self) -> type[Algorithm]:
        return LiftedQOP


class LiftedQOP(Algorithm):
    """The default variant of QOP, which fits a linear model to one noisy matrix of moments.

    It can also finish a run whose stored plan holds nobody out for evaluation, and so releases only
    the moments. The fit is then plain least squares, and the model is not evaluated.
    """

    settings: LiftedSettings
    """The strategy's settings."""
    anchor: Floats = saved("anchor")
    """The public model towards which the fit is shrunk."""
    parameters: Floats = saved("parameters")
    """The fitted model. Before the fit, it is the model whose residuals the sites compute."""
    moments: Floats = saved("moments")
    """The second moments of (features, residual) in the data's units, minus the noise's mean."""
    bound: float = saved("bound")
    """The absolute value to which the sites clip each record's residual."""
    results: Arrays = saved("kept")
    """Values that later rounds need. Checkpoints store the keys, so they must never change.

    "radius" is the bound on a row's norm. "means" and "means_noise" are the features' means and
    their noise. "mean" is the label's mean, and "near" is a distance from it within which nearly
    all labels lie. The keys under "check" are the sums of the private evaluation. "refits" holds
    the fits to moments with fresh noise, as (refits, 1, features).
    """

    def prepare(self, initial: Floats) -> None:
        self.anchor = self.parameters = initial
        self.moments, self.results = np.zeros((self.plan.data.width + 1,) * 2), {}
        low, high = self.plan.data.span
        is_middle = not self._has_anchor and initial[0, -1] == (low + high) / 2
        self.bound = self.settings.residual_bound or (high - low) / (2 if is_middle else 1)

    def starts_from_anchor(self, anchor: Floats) -> bool:
        return np.array_equal(self.anchor, anchor)

    def feature_means(self) -> tuple[Floats, float] | None:
        if "means" not in self.results:
            return None
        return self.results["means"], float(self.results["means_noise"])

    def explanation(self) -> Arrays:
        if "refits" not in self.results:
            return super().explanation()
        return {"noise": self.results["refits"] - self.model}

    @property
    def model(self) -> Floats:
        if "check.gains" in self.results and self._evaluation.favours_the_mean:
            return constant_model(self.plan.data, float(self.results["mean"]))
        return self.parameters

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.PRELIMINARY:
            return Broadcast(self._preliminary_model)
        if release.wishart:
            return self._moments_broadcast
        centre, clip = float(self.results["mean"]), float(self.results["near"])
        return evaluation_broadcast(self.parameters, centre, clip, self.plan.data)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self._choose_scales(sums)
        elif release.wishart:
            moments = self._noisy_moments(release, sums["lifted_moments"])
            refits = self._refits(moments)
            self.moments, self.parameters = moments.matrix, self._fit(moments)[None]
            if refits:
                self.results["refits"] = np.array(refits)[:, None]
            self.history = np.array([[round_number]], dtype=np.float64)
        else:
            self.results |= with_prefix("check", dict(sums))

    def overfitting_on_split(self, fitted: float) -> float:
        # Only an anchor can have been fitted to the evaluation split. Assume that it was.
        share = self.plan.set_aside or 0
        return (
            math.sqrt(share)
            * fit_of(self.effective_parameters, fitted / (1 - share))
            * self._has_anchor
        )

    def findings(self) -> Assessment:
        if not self.plan.set_aside:
            return unmeasured(max(round(self.moments[-2, -2]), 0), self.plan.data)
        is_mean = not self.model[0, :-1].any()
        found = self._evaluation.assessment(is_mean, self.plan.data, self.plan.set_aside)
        if not (weighting := self._weighting):
            return found
        records = max(weighting.records.item(), 1.0)
        fields = weight_fields(
            self.plan.data.weight, weighting.totals.item(), weighting.unit, records
        )
        fields |= {
            "records": round(records / self.plan.set_aside),
            "records_set_aside": round(records),
        }
        return found.model_copy(update=fields)

    @property
    def _has_anchor(self) -> bool:
        """Whether the anchor (the public model to shrink towards) is more than a constant."""
        return bool(self.anchor[0, :-1].any())

    @property
    def _preliminary_model(self) -> Floats:
        """The model whose residuals the sites summarise before the fit, to choose clipping bounds.

        It is the anchor (a public model) if there is one. Otherwise it predicts the value in the
        label's range that is nearest to 0, since amounts tend to have a long tail away from 0.
        """
        nearest = float(np.clip(0, *self.plan.data.span))
        return self.anchor if self._has_anchor else constant_model(self.plan.data, nearest)

    def _choose_scales(self, sums: Sums) -> None:
        """Set the residuals' centre and the clipping bounds from the preliminary statistics."""
        start, schema = self._preliminary_model, self.plan.data
        fallback = Scales(self.anchor[0, -1] - start[0, -1], self.bound, schema.radius)
        scales = Scales.estimate(sums, self.plan, start[0], fallback)
        self.parameters = start + constant_model(schema, scales.mean_residual)
        self.bound = self.settings.residual_bound or max(scales.bound, 1 / LARGEST)
        self.results["radius"] = np.asarray(scales.radius)
        self.results["check.row_lengths"] = sums["row_lengths"]
        if schema.weight:
            self.results["check.total_weight_spread"] = sums["total_weight_spread"]

    @property
    def _moments_broadcast(self) -> Broadcast:
        """The model and the clipping bounds that the sites need to compute the second moments."""
        if not self.plan.set_aside:
            return Broadcast(self.parameters, clip=self.bound)
        radius = float(self.results.get("radius", self.plan.data.radius))
        return Broadcast(
            self.parameters, clip=self.bound, radius=radius, feature_share=FEATURE_SHARE
        )

    def _noisy_moments(self, release: Release, released: Floats) -> NoisyMoments:
        """Return the moments in the data's units, from the upper triangle that the sites summed.

        The mean of the Wishart noise is subtracted.
        """
        plan, width, arguments = self.plan, self.plan.data.width, self._moments_broadcast.arguments
        columns = plan.sites * plan.noise(release).wishart_columns(plan.site_share)
        columns += plan.noise(release).wishart_columns(plan.server_share)
        variance = plan.scale(release, "lifted_moments") ** 2
        upper = np.zeros_like(self.moments)
        upper[np.triu_indices(width + 1)] = released
        matrix = upper + np.triu(upper, 1).T - variance * columns * np.eye(width + 1)
        feature_length, residual_length = lifted_norms(arguments.get("feature_share"))
        feature_unit = arguments.get("radius", plan.data.radius) / feature_length
        units = np.array([*[feature_unit] * width, self.bound / residual_length])
        noise = plan.sigma(release, "lifted_moments")
        unit = self._weighting.unit if self._weighting else 1.0  # Count in effective records.
        matrix *= np.outer(units, units) / unit
        return NoisyMoments(matrix, noise / unit, feature_unit, units[-1])

    @property
    def _weighting(self) -> Weighting | None:
        """The sums over the evaluation split's weights, which only a weighted regression has."""
        spread = self.results.get("check.total_weight_spread")
        if spread is None:
            return None
        total = self.results["check.row_lengths"].sum().reshape(1, 1)
        sigma = self.plan.sigma(self.plan.release(Role.PRELIMINARY), "total_weight_spread")
        return Weighting.released(total, spread.reshape(2, 1, 1), sigma)

    def _refits(self, moments: NoisyMoments) -> list[Floats]:
        """Return fits to the moments with fresh noise, from a fixed seed.

        There are none if that would be slow, or if an anchor adds noise that no refit would show.
        """
        is_slow = (
            self.settings.l1 or self.settings.box or self.plan.data.width > _MAX_REFITTED_WIDTH
        )
        if is_slow or self._has_anchor or not moments.noise:
            return []
        random, trial = np.random.default_rng(0), copy.copy(self)
        trial.results = {}  # `_fit` writes to it.
        return [trial._fit(moments.with_fresh_noise(random)) for _ in range(_REFITS)]

    def _fit(self, moments: NoisyMoments) -> Floats:
        """Return the fitted weights and bias, and store what the evaluation needs in `results`."""
        schema, start = self.plan.data, self.parameters[0]
        if not self.plan.set_aside:
            return self._restricted(moments, start + moments.least_squares())

        noise = np.asarray(moments.noise_of_feature_means)
        self.results |= {"means": moments.feature_means, "means_noise": noise}
        # The moments of an unused indicator are only noise, which would shrink the other
        # weights. So those indicators are left out of the fit.
        is_unused, is_fitted = moments.unused(schema), np.ones(schema.width, bool)
        indicators = schema.all_indicators
        is_fitted[indicators] = ~is_unused[indicators]
        selected, selected_start = moments.select(is_fitted), start[is_fitted]

        def completed(parameters: Floats) -> Floats:
            """Return all the parameters, given those of the fitted features."""
            change = np.zeros(schema.width)
            change[is_fitted] = parameters - selected_start
            sums = moments.count * moments.feature_means
            return np.asarray(start + with_unused_at_average(change, schema, sums, is_unused))

        def restricted(free: Floats, scale: float = 1.0) -> Floats:
            """Apply the job's `l1` and `box` to the fitted weights, and `box` to the others."""
            if not (self.settings.l1 or self.settings.box):
                return free
            whole = completed(self._restricted(selected, free[is_fitted], scale))
            box = (self.settings.box or math.inf) / scale
            return np.append(whole[:-1].clip(-box, box), whole[-1])

        if schema.classes:
            # Even faint weights rank the rows, and the private evaluation then calibrates them.
            scores = completed(selected_start + selected.shrunk(min_evidence=-math.inf))
            discriminant = Discriminant.of_fit(selected, selected_start, scores[is_fitted])
            return discriminant.to_logits(restricted(scores, discriminant.slope))
        fitted = restricted(completed(selected_start + selected.shrunk())).clip(-LARGEST, LARGEST)
        mean = np.clip(fitted[is_fitted] @ selected.feature_means, *schema.span)
        near = self.bound + _ANCHOR_SIGMAS * math.sqrt(selected.variance_of(selected_start))
        self.results |= {"mean": np.asarray(mean), "near": np.asarray(min(near, LARGEST))}
        return fitted

    def _restricted(self, moments: NoisyMoments, free: Floats, scale: float = 1.0) -> Floats:
        """Return the unrestricted fit `free`, refitted under the job's `l1` and `box` if set.

        `l1` is an L1 penalty. `box` limits the absolute value of each weight times `scale`.
        """
        if not (self.settings.l1 or self.settings.box):
            return free
        region = self.settings.region(len(free), (self.settings.box or math.inf) / scale)
        # `l1` is relative to the errors of all the records, but only the training split is fitted.
        fitted_share = 1 - (self.plan.set_aside or 0)
        return moments.restricted(free, replace(region, l1=fitted_share * region.l1))

    @property
    def _evaluation(self) -> RegressionEvaluation:
        """The private evaluation of a regression, once its sums have arrived."""
        releases = [each for each, _ in self.plan.releases]
        sigmas = {p.statistic: self.plan.sigma(r, p.statistic) for r in releases for p in r.parts}
        # On its own n records, a fit of d parameters has an error that is lower by about 2 d / n.
        optimism = (
            2 * self.effective_parameters / max(self.moments[-2, -2], 1)
            if self._has_anchor
            else 0.0
        )
        unit = self._weighting.unit if self._weighting else 1.0  # Count in effective records.
        sums = {name: each / unit for name, each in without_prefix(self.results, "check").items()}
        sigmas = {name: each / unit for name, each in sigmas.items()}
        return RegressionEvaluation(self.broadcast(releases[-1]), sums, sigmas, optimism)


def _wishart_noise(epsilon: float, delta: float, rows: int) -> tuple[float, int]:
    """Return the noise multiplier and degrees of freedom of Wishart noise for epsilon and delta."""
    if math.isinf(epsilon):
        return 0.0, rows + 2
    columns, shift = calibrate_wishart(epsilon, delta, rows)
    return shift**-0.5, columns
