"""Gaussian noise, scaled to the L2 sensitivity. The shares' variances add."""

import math
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from flower_raco import exact
from flower_raco.arrays import Floats, Ints
from flower_raco.privacy import grid
from flower_raco.privacy.mechanisms.composable import Composable
from flower_raco.privacy.randomness import ROUGHNESS, Randomness

if TYPE_CHECKING:
    from flower_raco.privacy.plan import Plan, Release

SMOOTH = 16
"""The least deviation of a share, in ticks. Rounding then adds 0.03% to the variance.

It also leaves no trace of where between two ticks a site's own sum lay: a total of rounded shares
is within exp(-pi**2 * SMOOTH**2) of a function of the unrounded total, far below the cut tails.
"""
_AT_ONCE = 2**17
"""How many draws are made at a time, so that they stay in the processor's cache."""


class Gaussian(Composable):
    name = "gaussian"

    def deviation(self, release: "Release", scale: float, share: float) -> float:
        return scale * math.sqrt(share)

    def tick(self, release: "Release", scale: float, share: float) -> float:
        return grid.tick_within(self.deviation(release, scale, share) / SMOOTH)

    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the planned noise that pays for the sampler's rounding.

        A release's mu is 1 / noise_multiplier. Rounding adds to it on both neighbours.
        """
        left = 1 - 2 * rounding_mu(plan.length(release) * plan.sites) * release.noise_multiplier
        return 1 / left if left > 0 else math.inf

    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Add a normal draw of its own to each coordinate, and round to the nearest tick."""
        xp = import_module("torch") if plan.network else np
        widening, slots = self.widening(plan, release), list(self.slots(plan, release, share))
        ticks = np.zeros(len(sums), np.int64)
        for start in range(0, len(sums), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            noise = randomness.normal(len(sums[some]), xp)
            for span, scale, tick in slots:
                part = slice(max(span.start - start, 0), max(span.stop - start, 0))
                if len(own := noise[part]):
                    own *= widening * self.deviation(release, scale, share) / tick
                    ticks[some][part] = rounded(sums[some][part], own, tick)
        return ticks

    def losses(self, noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
        from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

        return from_gaussian_mechanism(
            noise_multiplier, sampling_prob=sample_rate, value_discretization_interval=spacing
        )


def rounded(sums: Ints, noise: Floats, tick: float) -> Ints:
    """The whole number of ticks nearest to each exact sum plus its noise, which is in ticks."""
    whole, left = grid.divided(sums, tick)
    noise += left * (exact.UNIT / tick)
    whole += np.rint(noise, out=noise).astype(np.int64)
    return whole


def rounding_mu(draws: int) -> float:
    """A bound mu on what the sampler's rounding tells over this many draws.

    The rounded draws are no easier to tell from ideal ones than N(0, 1) from N(mu, 1). Each draw is
    ROUGHNESS-private against its ideal, which is a mu of at most sqrt(pi / 2) times that, and mus
    add in squares (Dong, Roth and Su, arXiv 1905.02383).
    """
    return ROUGHNESS * math.sqrt(math.pi / 2 * draws)
