"""Wishart noise, scale^2 * G G^T for a standard normal G. The shares' columns add.

A share of few columns is far from smooth, so each party also adds a little Gaussian noise before
it rounds. The total is then a function of the ideal release and of fresh randomness, and the
rounding of G G^T only shifts that Gaussian slightly.
"""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from flower_raco.arrays import Floats, Ints
from flower_raco.privacy import grid
from flower_raco.privacy.mechanisms import gaussian
from flower_raco.privacy.mechanisms.base import Mechanism
from flower_raco.privacy.randomness import TAIL, Randomness

if TYPE_CHECKING:
    from flower_raco.privacy.plan import Plan, Release

_TICKS_IN_A_DEVIATION = 32 * gaussian.SMOOTH
"""The fewest ticks in a share's deviation.

The Gaussian noise then adds at most 0.1% to the variance.
"""
_COLUMNS_AT_ONCE = 512
_PRODUCT_ERROR = 2.0**-40
"""The most by which an entry of G G^T is off, over the largest squared norm of a row of G."""
_SPARE_DELTA = 2.0**-20
"""The share of delta that goes to the rare draws whose rounding tells more than the others'."""


class Wishart(Mechanism):
    name = "wishart"
    hides_one_row = True

    def require_fit(self, release: "Release") -> None:
        is_one_vector = [each.is_outer_product for each in release.statistics] == [True]
        if not (release.wishart and is_one_vector and release.sample_rate == 1):
            raise ValueError("lifted moments, unsampled and alone, take Wishart noise and no other")
        if _freedom(release) < 3:
            raise ValueError("Wishart noise needs two more columns than rows")

    def calibrate(self, epsilon: float, delta: float, rows: int) -> tuple[float, int]:
        """The noise multiplier and the columns at which one release costs epsilon."""
        from flower_raco.privacy import wishart

        if math.isinf(epsilon):
            return 0.0, rows + 2
        columns, shift = wishart.calibrate(epsilon, delta, rows)
        return shift**-0.5, columns

    def epsilon(self, release: "Release", delta: float) -> float:
        from flower_raco.privacy import wishart

        return wishart.epsilon_of(release.noise_multiplier**-2, _freedom(release), delta)

    def columns(self, release: "Release", share: float) -> int:
        """How many columns of G one share has."""
        return math.ceil(share * _shape(release)[1] - 1e-9)

    def deviation(self, release: "Release", scale: float, share: float) -> float:
        return scale**2 * math.sqrt(self.columns(release, share))

    def largest_mean(self, release: "Release", scale: float, share: float) -> float:
        return scale**2 * self.columns(release, share)

    def tick(self, release: "Release", scale: float, share: float) -> float:
        return grid.tick_within(self.deviation(release, scale, share) / _TICKS_IN_A_DEVIATION)

    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the noise's variance that pays for rounding G G^T and the draws."""
        columns = self.columns(release, plan.site_share or plan.server_share)
        longest = (math.sqrt(columns) + math.sqrt(2 * TAIL)) ** 2
        smoothing = gaussian.SMOOTH * math.sqrt(columns) / (2 * _TICKS_IN_A_DEVIATION)
        draws = plan.length(release) * plan.sites
        mu = _PRODUCT_ERROR * longest / smoothing * math.sqrt(draws) + gaussian.rounding_mu(draws)
        # Wider noise is rounded more coarsely too. `require_drawable` refuses more than twice it.
        return _widening(release.noise_multiplier**-2, _freedom(release), plan.delta, 2 * mu)

    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Add one share's G G^T and a little Gaussian noise, and round to the nearest tick."""
        ((_, scale, tick),), rows = self.slots(plan, release, share), _shape(release)[0]
        noise = gram(rows, self.columns(release, share), randomness)[np.triu_indices(rows)]
        noise *= self.widening(plan, release) * scale**2 / tick
        noise += gaussian.SMOOTH * randomness.normal(len(sums))
        return gaussian.rounded(sums, noise, tick)

    def terms(self, plan: "Plan", release: "Release") -> dict[str, Any]:
        (rows, columns), ((_, scale, _),) = _shape(release), self.slots(plan, release, 1.0)
        return {"degrees_of_freedom": columns, "scale": scale**2, "dimension": rows}


def gram(rows: int, columns: int, randomness: Randomness) -> Floats:
    """G G^T for a standard normal G, drawn some columns at a time."""
    matrix = np.zeros((rows, rows))
    for at in range(0, columns, _COLUMNS_AT_ONCE):
        some = randomness.normal(rows * min(_COLUMNS_AT_ONCE, columns - at)).reshape(-1, rows)
        matrix += some.T @ some
    return matrix


@lru_cache(maxsize=8)
def _widening(shift: float, freedom: int, delta: float, mu: float) -> float:
    """The factor on the variance that saves as much of epsilon as a Gaussian of this mu takes.

    The rounded release is that near to the ideal one, with the record and without it.
    """
    from flower_raco.privacy import wishart

    epsilon = wishart.epsilon_of(shift, freedom, delta)
    taken = mu**2 / 2 + mu * math.sqrt(2 * (epsilon - math.log(delta * _SPARE_DELTA / 2)))
    if not 2 * taken < epsilon < math.inf:
        return math.inf
    left = delta * (1 - _SPARE_DELTA) * math.exp(-taken)
    return shift / wishart.largest_shift(epsilon - 2 * taken, freedom, left)


def _shape(release: "Release") -> tuple[int, int]:
    assert release.wishart
    return release.wishart


def _freedom(release: "Release") -> int:
    rows, columns = _shape(release)
    return columns - rows + 1
