"""The noise of quadratic objective perturbation, by Cortild and Cartis (arXiv 2605.05905).

The formulas follow the authors' code, but for `spread`: see docs/qop.md. They are worked in
logarithms, since the gamma functions overflow at a few hundred columns.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import hyp1f1, softmax

from flower_raco.arrays import Floats

_RANK = 1
"""The rank of one record's Hessian in a linear model."""
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Assumptions:
    """What the published guarantee takes as given about the loss and the solver."""

    dimension: int
    smoothness: float
    """The most curvature of one record's loss."""
    tolerance: float = 0.0
    """How far the solver may stop above the minimum."""
    distance: float = 0.0
    """The distance from the anchor to the point that minimises every record's loss."""

    @property
    def is_exact(self) -> bool:
        return not (self.tolerance or self.distance)


@dataclass(frozen=True)
class Calibration:
    """The noise of the published mechanism, for one split of epsilon and delta.

    The objective gains variance / 2 * |G^T (parameters - anchor)|^2, with G standard normal.
    """

    assumed: Assumptions
    columns: int
    """The number of columns of G."""
    epsilons: tuple[float, float]
    """The epsilons spent on the curvature, and on the noise on the output."""
    deltas: tuple[float, float, float, float]
    """The deltas for the curvature, the output, and G G^T's least and largest eigenvalue."""

    @cached_property
    def least(self) -> float:
        """A lower bound on the eigenvalues of G G^T, which fails with the third delta's chance."""
        return _quantile(self.deltas[2], self.assumed.dimension, self.columns)

    @property
    def spread(self) -> float:
        first, _, third, _ = self.deltas
        chance = third + first * (1 - third)
        return _quantile(chance, self.assumed.dimension, self.columns) - self.least

    @property
    def largest(self) -> float:
        """An upper bound on the eigenvalues of G G^T, which fails with the fourth delta's chance.

        Where that delta is 0, the bound only sets the solver's step size.
        """
        tail = 2 * math.log(2 / ((self.deltas[3] or 1e-30) * (1 - self.deltas[2])))
        return (self.columns**0.5 + self.assumed.dimension**0.5 + tail**0.5) ** 2  # type: ignore[no-any-return]

    @cached_property
    def variance(self) -> float:
        """The factor on G G^T that the first epsilon and delta require."""
        spare = self.columns - self.assumed.dimension + 4 * _RANK + 5
        needed = max((1 + spare / self.least) / self.epsilons[0], 1 / self.spread)
        return 2 * self.assumed.smoothness * needed

    @property
    def output_sigma(self) -> float:
        """The deviation of the noise on the result, which covers an inexact solver or anchor."""
        if self.assumed.is_exact:
            return 0.0
        solver = math.sqrt(2 * self.assumed.tolerance / (self.least * self.variance))
        anchor = self.largest * self.assumed.distance / self.least
        classical = 2 / self.epsilons[1] * math.sqrt(2 * math.log(1.25 / self.deltas[1]))
        return classical * (solver + anchor)


@lru_cache(maxsize=8)
def calibrate(
    assumed: Assumptions, epsilon: float, delta: float, rows: int, l1: float, diameter: float
) -> Calibration:
    """Choose G's columns and the budget's splits to minimise the paper's bound on excess risk."""
    dimension = assumed.dimension

    def at(point: Floats) -> Calibration:
        columns = dimension + 1 + round(math.exp(min(point[0], 10)))
        if assumed.is_exact:
            first, third = delta * _shares(point[1:3])
            return Calibration(assumed, columns, (epsilon, 0), (first, 0, third, 0))
        output = min(epsilon * _shares(point[1:3])[1], 1)  # Its formula holds only up to 1.
        deltas = tuple(delta * _shares(point[3:]))
        return Calibration(assumed, columns, (epsilon - output, output), deltas)

    def log_risk(point: Floats) -> float:
        found = at(point)
        pull, sigma = found.variance * found.columns, found.output_sigma
        if assumed.is_exact:
            return math.log(pull)
        moved = (diameter if l1 else 0) ** 2 + assumed.distance**2
        noise = dimension * sigma * (rows * assumed.smoothness * sigma / 2 + l1)
        return math.log(noise + assumed.tolerance + pull * moved)

    start = np.array([math.log(4 * dimension + 40), *[0.0] * (2 if assumed.is_exact else 6)])
    simplex = np.vstack([start, start + np.eye(len(start))])
    options = {"initial_simplex": simplex, "fatol": 1e-4, "xatol": 1e-2}
    return at(minimize(log_risk, start, method="Nelder-Mead", options=options).x)  # type: ignore[call-overload]


def _shares(scores: Floats) -> Floats:
    shares: Floats = _LEAST_SHARE + (1 - len(scores) * _LEAST_SHARE) * softmax(scores)
    return shares


def _quantile(chance: float, dimension: int, columns: int) -> float:
    """The Q with A * P(k, Q / 2) = chance, where P is the regularised lower gamma function."""
    k, log_gamma = (columns - dimension + 1) / 2, math.lgamma
    log_above = log_gamma(0.5) + log_gamma((columns + 1) / 2)
    log_a = log_above - log_gamma(dimension / 2) - log_gamma(k + 0.5)

    def excess(log_half: float) -> float:
        half = math.exp(log_half)
        log_p = k * log_half - half - log_gamma(k + 1) + math.log(hyp1f1(1, k + 1, half))
        return log_a + log_p - math.log(chance)

    return 2 * math.exp(brentq(excess, -700, math.log(k + 8 * math.sqrt(k) + 8), xtol=1e-14))
