"""Calibrates the noise of the published QOP, by Cortild and Cartis (arXiv 2605.05905).

The objective gains the term `variance / 2 * |G^T (parameters - anchor)|^2`, where G is a matrix of
standard normal numbers. The anchor is a public model. If the solver may stop short of the minimum,
or the anchor may differ from the model that fits every record, the fitted parameters get Gaussian
noise too.

The formulas follow the authors' code, except for `quantile_band`: see docs/qop.md. They are
computed in logarithms, because the gamma functions overflow at a few hundred columns.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import scipy

from flower_raco.core.base.arrays import Floats

_RANK = 1
"""The rank of one record's Hessian in a linear model."""
_MIN_SHARE = 1e-3
"""The least share of epsilon or of delta that any one part of the mechanism gets."""


@dataclass(frozen=True)
class Assumptions:
    """What the published QOP's privacy guarantee assumes about the loss, solver and anchor.

    The anchor is the public model at the centre of the random quadratic that perturbs the loss.
    """

    dimension: int
    """The number of parameters, which is also the number of rows of the random matrix G."""
    smoothness: float
    """An upper bound on the curvature of one record's loss."""
    tolerance: float = 0.0
    """How far above the minimum the solver may stop."""
    distance: float = 0.0
    """A bound on the distance from the anchor to the model that minimises every record's loss."""

    @property
    def is_exact(self) -> bool:
        """Whether `tolerance` and `distance` are 0, so that the fitted model needs no noise."""
        return not (self.tolerance or self.distance)


@dataclass(frozen=True)
class NoiseCalibration:
    """The noise of the published QOP, for one division of epsilon and delta among its parts.

    The objective gains a random quadratic with the matrix `variance * G G^T`, where G has standard
    normal entries. The result, the fitted parameters, may also get Gaussian noise.
    """

    assumed: Assumptions
    """The assumptions for which the noise is calibrated."""
    columns: int
    """The number of columns of the random matrix G."""
    epsilons: tuple[float, float]
    """The epsilons that are spent on the random quadratic, and on the noise on the result."""
    deltas: tuple[float, float, float, float]
    """The deltas for the quadratic, the result, `min_eigenvalue` and `max_eigenvalue`."""

    @cached_property
    def min_eigenvalue(self) -> float:
        """A lower bound on the eigenvalues of G G^T, which fails with probability `deltas[2]`.

        G is the standard normal matrix from which the objective's random quadratic is built.
        """
        return _quantile(self.deltas[2], self.assumed.dimension, self.columns)

    @property
    def quantile_band(self) -> float:
        """How far `min_eigenvalue` rises if its failure probability grows by about `deltas[0]`."""
        probability = self.deltas[2] + self.deltas[0] * (1 - self.deltas[2])
        return _quantile(probability, self.assumed.dimension, self.columns) - self.min_eigenvalue

    @property
    def max_eigenvalue(self) -> float:
        """An upper bound on the eigenvalues of G G^T, which fails with probability `deltas[3]`.

        G is the standard normal matrix from which the objective's random quadratic is built. If
        that delta is 0, the bound serves only to set the solver's step size.
        """
        tail = 2 * math.log(2 / ((self.deltas[3] or 1e-30) * (1 - self.deltas[2])))
        return float((self.columns**0.5 + self.assumed.dimension**0.5 + tail**0.5) ** 2)

    @cached_property
    def variance(self) -> float:
        """The scale of the random quadratic G G^T that `epsilons[0]` and `deltas[0]` require."""
        spare = self.columns - self.assumed.dimension + 4 * _RANK + 5
        needed = max((1 + spare / self.min_eigenvalue) / self.epsilons[0], 1 / self.quantile_band)
        return 2 * self.assumed.smoothness * needed

    @property
    def output_sigma(self) -> float:
        """The standard deviation of the noise on the fitted parameters. It is 0 if `is_exact`."""
        if self.assumed.is_exact:
            return 0.0
        from_solver = math.sqrt(2 * self.assumed.tolerance / (self.min_eigenvalue * self.variance))
        from_anchor = self.max_eigenvalue * self.assumed.distance / self.min_eigenvalue
        multiplier = 2 / self.epsilons[1] * math.sqrt(2 * math.log(1.25 / self.deltas[1]))
        return multiplier * (from_solver + from_anchor)


@lru_cache(maxsize=8)
def calibrate_perturbation(
    assumed: Assumptions, epsilon: float, delta: float, rows: int, l1: float, diameter: float
) -> NoiseCalibration:
    """Return the noise that minimises the paper's bound on the excess risk.

    The search is over the number of columns of the random matrix G that perturbs the objective, and
    over the ways to divide epsilon and delta among the parts of the mechanism.

    Args:
        assumed: The assumptions about the loss, the solver and the anchor.
        epsilon: The job's epsilon.
        delta: The job's delta.
        rows: The public number of rows.
        l1: The weight of the L1 penalty.
        diameter: The diameter of the box that bounds the parameters.
    """
    dimension = assumed.dimension

    def noise_at(point: Floats) -> NoiseCalibration:
        columns = dimension + 1 + round(math.exp(min(point[0], 10)))
        if assumed.is_exact:
            first, third = delta * _shares(point[1:3])
            return NoiseCalibration(assumed, columns, (epsilon, 0), (first, 0, third, 0))
        # The classical formula for Gaussian noise holds only up to an epsilon of 1.
        for_result = min(epsilon * _shares(point[1:3])[1], 1)
        deltas = tuple(delta * _shares(point[3:]))
        return NoiseCalibration(assumed, columns, (epsilon - for_result, for_result), deltas)

    def log_risk(point: Floats) -> float:
        noise = noise_at(point)
        mean_curvature, sigma = noise.variance * noise.columns, noise.output_sigma
        if assumed.is_exact:
            return math.log(mean_curvature)
        squared_distance = (diameter if l1 else 0) ** 2 + assumed.distance**2
        from_noise = dimension * sigma * (rows * assumed.smoothness * sigma / 2 + l1)
        return math.log(from_noise + assumed.tolerance + mean_curvature * squared_distance)

    start = np.array([math.log(4 * dimension + 40), *[0.0] * (2 if assumed.is_exact else 6)])
    simplex = np.vstack([start, start + np.eye(len(start))])
    options = {"initial_simplex": simplex, "fatol": 1e-4, "xatol": 1e-2}
    best = scipy.optimize.minimize(log_risk, start, method="Nelder-Mead", options=options)  # type: ignore[call-overload]
    return noise_at(best.x)


def _shares(scores: Floats) -> Floats:
    """Map any numbers to shares that add up to 1, and are each at least `_MIN_SHARE`."""
    return np.asarray(_MIN_SHARE + (1 - len(scores) * _MIN_SHARE) * scipy.special.softmax(scores))


def _quantile(probability: float, dimension: int, columns: int) -> float:
    """Return a Q below which the least eigenvalue of G G^T lies with at most this probability.

    G is a standard normal matrix of shape (`dimension`, `columns`). Q solves A * P(k, Q / 2) =
    probability, where P is the regularised lower incomplete gamma function, and the constants A and
    k follow from the shape of G.
    """
    k, log_gamma = (columns - dimension + 1) / 2, math.lgamma
    log_numerator = log_gamma(0.5) + log_gamma((columns + 1) / 2)
    log_a = log_numerator - log_gamma(dimension / 2) - log_gamma(k + 0.5)

    def excess(log_half: float) -> float:
        half = math.exp(log_half)
        log_p = (
            k * log_half - half - log_gamma(k + 1) + math.log(scipy.special.hyp1f1(1, k + 1, half))
        )
        return log_a + log_p - math.log(probability)

    return 2 * math.exp(
        scipy.optimize.brentq(excess, -700, math.log(k + 8 * math.sqrt(k) + 8), xtol=1e-14)
    )
