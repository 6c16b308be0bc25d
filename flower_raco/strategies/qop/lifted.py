"""Lifted QOP: least squares from one release, with a survey and a check on people set aside.

With x a record's features over their bound, and e its residual under the anchor over its bound, the
sites release the sum of z zT for z = (x, e), with Wishart noise. That noise composes with no other,
so the survey and the check are of other people, and each side may spend the whole budget.
"""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from flower_raco.analysis import saved
from flower_raco.assessment.regression import unmeasured
from flower_raco.assessment.results import Assessment
from flower_raco.budget import calibrate, release
from flower_raco.constraints.histogram import fit_of
from flower_raco.core.base.arrays import Arrays, Floats, under, within
from flower_raco.core.privacy.mechanisms import WISHART
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Part, Release, Role, Stage
from flower_raco.core.privacy.wishart_accounting import calibrate_wishart
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.moments import lengths_in_z
from flower_raco.strategies.averages import with_unused_at_average
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.qop.evaluation import RegressionCheck, check_broadcast
from flower_raco.strategies.qop.least_squares import Discriminant, NoisyMoments
from flower_raco.strategies.qop.scales import FEATURE_SHARE, Scales
from flower_raco.strategies.qop.settings import PerturbationSettings, Size

SET_ASIDE = 0.3
"""The chance with which each person is set aside. They must carry both a survey and a check."""
_SURVEY = {"residuals": 0.3, "fine_residuals": 0.05, "row_lengths": 0.08}
"""Shares of the budget of those set aside. With less, a few hundred rows would show no labels."""
_CHECK = {"squared_errors": 0.22, "gains": 0.25, "deviations": 0.1}
"""The rest of that budget. The noise at the histograms' far knots sets the intervals' width."""
_CHECK_OF_CLASSES = {"sizes": 0.15, "histogram": 0.25, "scores": 0.6}
"""The same for two classes, where the calibration matters most since there is no verdict."""
_NEAR = 3.0
"""An anchor's scores widen the labels' bound in the check by so many of their deviations."""


class LiftedSettings(PerturbationSettings):
    """One release of the moments of (features, residual), which is private for any data."""

    variant: Literal["default"] = "default"
    residual_bound: Size | None = None

    def calibrated_stages(self, schema: Schema, epsilon: float, delta: float) -> list[Stage]:
        """The plan's stages. The moments cost all of epsilon and delta, and so do the others.

        Args:
            schema: The table's description.
            epsilon: The job's epsilon.
            delta: The job's delta.
        """

        def aside(budget: float) -> list[Stage]:
            if schema.classes:
                releases = [release(Role.EVALUATION, _CHECK_OF_CLASSES, budget, set_aside=True)]
            else:
                # The check is a step too: it may replace the model by the mean.
                releases = [
                    release(Role.PRELIMINARY, _SURVEY, budget, set_aside=True),
                    release(Role.STEP, _CHECK, budget, name="check", set_aside=True),
                ]
            return [Stage(releases=(each,)) for each in releases]

        rows = schema.width + 1
        noise_multiplier, columns = _wishart_noise(epsilon, delta, rows)
        moments = Release(
            name="moments",
            role=Role.STEP,
            parts=(Part(statistic="lifted_moments"),),
            mechanism=WISHART.name,
            noise_multiplier=noise_multiplier,
            wishart=(rows, columns),
        )
        *survey, check = calibrate(aside, epsilon, delta)
        return [*survey, Stage(releases=(moments,)), check]

    @property
    def algorithm(self) -> type[Algorithm]:
        return LiftedQOP


class LiftedQOP(Algorithm):
    settings: LiftedSettings
    anchor: Floats = saved("anchor")
    parameters: Floats = saved("parameters")
    """The model so far. The moments' residuals are taken under it."""
    moments: Floats = saved("moments")
    """The second moments of (features, residual) in their own units, less the noise's mean."""
    bound: float = saved("bound")
    """The magnitude to which sites clamp each record's residual."""
    kept: Arrays = saved("kept")
    """What else the survey, the fit and the check leave for the rounds after them."""

    def prepare(self, initial: Floats) -> None:
        self.anchor = self.parameters = initial
        self.moments, self.kept = np.zeros((self.plan.data.width + 1,) * 2), {}
        low, high = self.plan.data.span
        is_middle = not initial[0, :-1].any() and initial[0, -1] == (low + high) / 2
        self.bound = self.settings.residual_bound or (high - low) / (2 if is_middle else 1)

    def starts_from_anchor(self, anchor: Floats) -> bool:
        return np.array_equal(self.anchor, anchor)

    def feature_means(self) -> tuple[Floats, float] | None:
        if "means" not in self.kept:
            return None
        return self.kept["means"], float(self.kept["means_noise"])

    @property
    def model(self) -> Floats:
        is_replaced = "check.gains" in self.kept and self._check.favours_the_mean
        return self._constant(float(self.kept["mean"])) if is_replaced else self.parameters

    def broadcast(self, release: Release) -> Broadcast:
        if release.role is Role.PRELIMINARY:
            return Broadcast(self._surveyed_from)
        if release.wishart:
            return self._lifting
        mean, near = float(self.kept["mean"]), float(self.kept["near"])
        return check_broadcast(self.parameters, mean, near, self.plan.data)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self._take_survey(sums)
        elif release.wishart:
            self._fit(self._noisy_moments(release, sums["lifted_moments"]))
            self.history = np.array([[round_number]], dtype=np.float64)
        else:
            self.kept |= under("check", dict(sums))

    def fit_aside(self, fitted: float) -> float:
        """Only an anchor can have seen those set aside. It is allowed for as if it had."""
        share = self.plan.set_aside or 0
        return math.sqrt(share) * fit_of(self.freedom, fitted / (1 - share)) * self._has_anchor

    def findings(self) -> Assessment:
        if not self.plan.set_aside:
            return unmeasured(max(round(self.moments[-2, -2]), 0), self.plan.data)
        is_mean = not self.model[0, :-1].any()
        return self._check.assessment(is_mean, self.plan.data, self.plan.set_aside)

    def _constant(self, value: float) -> Floats:
        return np.array([[*np.zeros(self.plan.data.width - 1), value]])

    @property
    def _has_anchor(self) -> bool:
        return bool(self.anchor[0, :-1].any())

    @property
    def _lifting(self) -> Broadcast:
        """The broadcast for the moments. A plan of that release alone has no survey to follow."""
        if not self.plan.set_aside:
            return Broadcast(self.parameters, clip=self.bound)
        radius = float(self.kept.get("radius", self.plan.data.radius))
        return Broadcast(
            self.parameters, clip=self.bound, radius=radius, feature_share=FEATURE_SHARE
        )

    @property
    def _surveyed_from(self) -> Floats:
        """The anchor, or else the label nearest to 0, since amounts are skewed away from that."""
        nearest = float(np.clip(0, *self.plan.data.span))
        return self.anchor if self._has_anchor else self._constant(nearest)

    def _take_survey(self, sums: Sums) -> None:
        start = self._surveyed_from
        unchanged = Scales(self.anchor[0, -1] - start[0, -1], self.bound, self.plan.data.radius)
        scales = Scales.surveyed(sums, self.plan, start[0], unchanged)
        self.parameters = start + self._constant(scales.shift)
        self.bound = self.settings.residual_bound or max(scales.bound, 1 / LARGEST)
        self.kept |= {"radius": np.asarray(scales.radius), "check.row_lengths": sums["row_lengths"]}

    def _noisy_moments(self, release: Release, released: Floats) -> NoisyMoments:
        """The whole matrix from its upper triangle, less the noise's mean and in its own units."""
        plan, width = self.plan, self.plan.data.width
        columns = plan.sites * WISHART.columns(release, plan.site_share)
        columns += WISHART.columns(release, plan.server_share)
        variance = plan.scale(release, "lifted_moments") ** 2
        upper = np.zeros_like(self.moments)
        upper[np.triu_indices(width + 1)] = released
        matrix = upper + np.triu(upper, 1).T - variance * columns * np.eye(width + 1)
        of_features, of_residual = lengths_in_z(self._lifting.arguments.get("feature_share"))
        feature_unit = self._lifting.arguments.get("radius", plan.data.radius) / of_features
        units = np.array([*[feature_unit] * width, self.bound / of_residual])
        noise = plan.sigma(release, "lifted_moments")
        return NoisyMoments(matrix * np.outer(units, units), noise, feature_unit, units[-1])

    def _fit(self, moments: NoisyMoments) -> None:
        schema, start = self.plan.data, self.parameters[0]
        if not self.plan.set_aside:
            fitted = self._restricted(moments, start + moments.least_squares())
            self.moments, self.parameters = moments.matrix, fitted[None]
            return

        noise = np.asarray(moments.noise_of_feature_means)
        self.kept |= {"means": moments.feature_means, "means_noise": noise}
        # An unused indicator's moments are only noise, which would draw the others' weights in.
        is_unused, is_read = moments.unused(schema), np.ones(schema.width, bool)
        indicators = list(schema.indicators.values())
        is_read[indicators] = ~is_unused[indicators]
        read = moments.among(is_read)

        def completed(parameters: Floats) -> Floats:
            """All the parameters, from those of the features that are read."""
            change = np.zeros(schema.width)
            change[is_read] = parameters - start[is_read]
            sums = moments.count * moments.feature_means
            return np.asarray(start + with_unused_at_average(change, schema, sums, is_unused))

        def restricted(free: Floats, stretch: float = 1.0) -> Floats:
            if not (self.settings.l1 or self.settings.box):
                return free
            whole = completed(self._restricted(read, free[is_read], stretch))
            box = (self.settings.box or math.inf) / stretch
            return np.append(whole[:-1].clip(-box, box), whole[-1])

        if schema.classes:
            # However faint the weights are, they rank the rows, and the check calibrates them.
            scores = completed(start[is_read] + read.shrunk(least_evidence=-math.inf))
            discriminant = Discriminant.of_fit(read, start[is_read], scores[is_read])
            fitted = discriminant.to_logits(restricted(scores, discriminant.slope))
        else:
            fitted = restricted(completed(start[is_read] + read.shrunk())).clip(-LARGEST, LARGEST)
            mean = np.clip(fitted[is_read] @ read.feature_means, *schema.span)
            near = min(self.bound + _NEAR * math.sqrt(read.variance_of(start[is_read])), LARGEST)
            self.kept |= {"mean": np.asarray(mean), "near": np.asarray(near)}
        self.moments, self.parameters = moments.matrix, fitted[None]

    def _restricted(self, moments: NoisyMoments, free: Floats, stretch: float = 1.0) -> Floats:
        """The fit under any penalty, and within any box once it is multiplied by `stretch`."""
        if not (self.settings.l1 or self.settings.box):
            return free
        region = self.settings.region(len(free), (self.settings.box or math.inf) / stretch)
        # The penalty stands beside the errors of all the records, of which only some are fitted.
        fitted_share = 1 - (self.plan.set_aside or 0)
        return moments.restricted(free, replace(region, l1=fitted_share * region.l1))

    @property
    def _check(self) -> RegressionCheck:
        releases = [each for each, _ in self.plan.releases]
        sigmas = {p.statistic: self.plan.sigma(r, p.statistic) for r in releases for p in r.parts}
        # A fit's error is lower on its own records by about twice its freedom over their number.
        optimism = 2 * self.freedom / max(self.moments[-2, -2], 1) if self._has_anchor else 0.0
        sums = within(self.kept, "check")
        return RegressionCheck(self.broadcast(releases[-1]), sums, sigmas, optimism)


def _wishart_noise(epsilon: float, delta: float, rows: int) -> tuple[float, int]:
    """The noise multiplier and the columns of G at which one Wishart release costs epsilon."""
    if math.isinf(epsilon):
        return 0.0, rows + 2
    columns, shift = calibrate_wishart(epsilon, delta, rows)
    return shift**-0.5, columns
