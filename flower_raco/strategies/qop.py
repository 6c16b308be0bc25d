"""Lifted QOP: least squares from one release.

With x the features over their largest norm, and e a record's residual under the anchor over its
bound, the sites release the sum of z zT for z = (x, e), with Wishart noise. Everything here is
post-processing of that matrix.
"""

import math
from itertools import islice
from typing import Literal

import numpy as np

from flower_raco.analysis import saved
from flower_raco.arrays import Floats
from flower_raco.assessment.model import Assessment
from flower_raco.assessment.regression import from_moments
from flower_raco.data.schema import Schema
from flower_raco.perturbation.solvers import Problem, accelerated
from flower_raco.privacy.mechanisms.registry import WISHART
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Part, Release, Role, Stage
from flower_raco.statistics.broadcast import Broadcast
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.qop_settings import PerturbationSettings, Size

_MOST_ITERATIONS = 50_000
"""The most iterations of the solver, which runs where a penalty or a box leaves no closed form."""
_FLOOR = 0.75
"""No curvature counts as less than this share of the noise's largest eigenvalue."""


class LiftedSettings(PerturbationSettings):
    """One release of the moments of (features, residual), which is private for any data."""

    variant: Literal["default"] = "default"
    residual_bound: Size | None = None

    def only_stage(self, schema: Schema, epsilon: float, delta: float) -> list[Stage]:
        """The plan's one release, which takes the whole of epsilon and delta.

        Wishart noise is calibrated to epsilon itself, and composes with no other release.
        """
        rows = schema.width + 1
        noise_multiplier, columns = WISHART.calibrate(epsilon, delta, rows)
        moments = Release(
            name="moments",
            role=Role.STEP,
            parts=(Part(statistic="lifted_moments"),),
            mechanism=WISHART.name,
            noise_multiplier=noise_multiplier,
            wishart=(rows, columns),
        )
        return [Stage(releases=(moments,))]

    @property
    def algorithm(self) -> type[Algorithm]:
        return LiftedQOP


class LiftedQOP(Algorithm):
    settings: LiftedSettings
    anchor: Floats = saved("anchor")
    parameters: Floats = saved("parameters")
    moments: Floats = saved("moments")
    """The second moments of (features, residual) in their own units, less the noise's mean."""
    bound: float = saved("bound")
    """The magnitude to which sites clamp each record's residual."""

    def prepare(self, initial: Floats) -> None:
        self.anchor = self.parameters = initial
        self.moments = np.zeros((self.plan.data.width + 1,) * 2)
        low, high = self.plan.data.span
        is_middle = not initial[0, :-1].any() and initial[0, -1] == (low + high) / 2
        self.bound = self.settings.residual_bound or (high - low) / (2 if is_middle else 1)

    @property
    def model(self) -> Floats:
        return self.parameters

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(self.anchor, clip=self.bound)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        plan, width = self.plan, self.plan.data.width
        columns = plan.sites * WISHART.columns(release, plan.site_share)
        columns += WISHART.columns(release, plan.server_share)
        variance = self.plan.scale(release, "lifted_moments") ** 2
        upper = np.zeros_like(self.moments)
        upper[np.triu_indices(width + 1)] = sums["lifted_moments"]
        matrix = upper + np.triu(upper, 1).T - variance * columns * np.eye(width + 1)
        units = np.array([*[self.plan.data.radius] * width, self.bound])
        self.moments = matrix * np.outer(units, units)
        swing = 2 * variance * math.sqrt(columns * width) * self.plan.data.radius**2
        self.parameters = self._solve(self.moments[:-1, :-1], self.moments[:-1, -1], swing)[None]
        self.history = np.array([[round_number]], dtype=np.float64)

    def _solve(self, gram: Floats, pull: Floats, swing: float) -> Floats:
        """The parameters that minimise the released squared error, under any penalty and box.

        `swing` is the noise's largest eigenvalue. Directions flatter than it stay near the anchor.
        """
        values, vectors = np.linalg.eigh(gram)
        # One-hot columns are collinear, so even without noise the matrix needs a floor.
        values = np.maximum(values, max(_FLOOR * swing, 1e-11 * values[-1], 1e-30))
        anchor, settings = self.anchor[0], self.settings
        free: Floats = anchor + vectors @ (vectors.T @ pull / values)
        if not (settings.l1 or settings.box):
            return free
        curvature = (vectors * values) @ vectors.T
        region = settings.region(len(free), settings.box or math.inf)
        problem = Problem(
            lambda p: curvature @ (p - free), region, max(values[0], 1e-7 * values[-1]), values[-1]
        )
        tolerance = 1e-14 * values[-1] * self.bound**2
        for point in islice(accelerated(problem, free), 0, _MOST_ITERATIONS, 25):
            if problem.gap(point) <= tolerance:
                break
        return point

    def findings(self) -> Assessment:
        noise = self.plan.sigma(self.plan.release(Role.STEP), "lifted_moments")
        least = 10 * noise * self.plan.data.radius**2
        return from_moments(self.moments, self.anchor[0], self.parameters[0], least, self.plan.data)
