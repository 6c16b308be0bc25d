"""Laplace noise, scaled to the L1 sensitivity.

A share of it is mostly a spike at zero, so rounding a noisy share would show the sum beneath. The
sum is therefore rounded first, up or down at random and without bias, and the noise is drawn in
whole ticks. A share is the difference of two Pólya variables, whose shapes add, and so the total
has discrete Laplace noise. The logarithm of each outcome's chance then changes by at most
1 / scale for each unit by which the sum moves, and no such release tells more than a Laplace one.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from flower_raco.arrays import Ints
from flower_raco.privacy import grid
from flower_raco.privacy.mechanisms.composable import Composable
from flower_raco.privacy.randomness import ROUGHNESS, Randomness
from flower_raco.statistics.base import Dimensions, Statistic

if TYPE_CHECKING:
    from flower_raco.privacy.plan import Plan, Release

_TICKS_IN_A_SCALE = 2**12
"""The fewest ticks in one scale of the noise.

Rounding the sum then costs about 0.01% more noise.
"""


class Laplace(Composable):
    name = "laplace"

    def require_fit(self, release: "Release") -> None:
        super().require_fit(release)
        if [each.has_l1_sensitivity for each in release.statistics] != [True]:
            raise ValueError(
                "Laplace noise takes one sum with an L1 sensitivity, on a sample of its own"
            )

    def sensitivity(self, statistic: Statistic, dimensions: Dimensions) -> float:
        return statistic.l1_sensitivity(dimensions)

    def deviation(self, release: "Release", scale: float, share: float) -> float:
        return scale * math.sqrt(2 * share)

    def tick(self, release: "Release", scale: float, share: float) -> float:
        return grid.tick_within(scale / _TICKS_IN_A_SCALE if share else 0)

    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the planned noise that pays for rounding the sum and the draws.

        With the draws' roughness, chances may fall by a factor of 1 + tick / scale a tick.
        """
        ((_, scale, tick),) = self.slots(plan, release, 1.0)
        return tick / scale / (math.log1p(tick / scale) - 4 * plan.sites * ROUGHNESS)

    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Round each sum to a tick at random, and add a difference of two Pólya draws."""
        ((_, scale, tick),) = self.slots(plan, release, share)
        whole, left = grid.divided(sums, tick)
        whole += randomness.bits(len(sums), grid.width_of(tick)) < left
        rate = tick / (scale * self.widening(plan, release))
        draws = _geometric(2 * len(sums), rate, randomness)
        up, down = _thinned(draws, share, randomness).reshape(2, -1)
        noised: Ints = whole + up - down
        return noised

    def losses(self, noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
        from dp_accounting.pld.privacy_loss_distribution import from_laplace_mechanism

        return from_laplace_mechanism(
            noise_multiplier, sampling_prob=sample_rate, value_discretization_interval=spacing
        )


def _geometric(count: int, rate: float, randomness: Randomness) -> Ints:
    """Draw whole numbers k with chances in proportion to exp(-rate * k).

    Their bits are independent. The low ones are drawn singly, so that no outcome is a narrow bin.
    """
    width = max(math.ceil(-math.log2(rate)), 0)
    powers = 1 << np.arange(width)
    chances = np.tile(1 / (1 + np.exp(rate * powers)), count)
    low: Ints = randomness.chance(len(chances), chances).reshape(count, width) @ powers
    high: Ints = (randomness.exponential(count) / (rate * 2**width)).astype(np.int64)
    return low + (high << width)


def _thinned(counts: Ints, share: float, randomness: Randomness) -> Ints:
    """Turn geometric variables into Pólya ones of shape `share`, in whole numbers throughout.

    A geometric variable is a Poisson sum of pieces, which are as long as the cycles of a random
    permutation of it. Keeping each piece with some chance leaves a Pólya variable of that shape.
    """
    if share == 1:
        return counts
    kept, left = np.zeros_like(counts), counts.copy()
    while len(unfinished := np.flatnonzero(left)):
        rest = left[unfinished]
        pieces = 1 + randomness.bits(len(rest), np.frexp(rest - 1)[1].astype(np.int64))
        pieces *= pieces <= rest  # One that is too long is drawn again.
        kept[unfinished] += pieces * ~randomness.chance(len(rest), 1 - share)
        left[unfinished] -= pieces
    return kept
