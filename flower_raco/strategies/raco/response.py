"""How the strata's prediction rates answer a change of prices, by a rough model of the scores."""

import math

import numpy as np
from scipy.special import ndtri

from flower_raco.arrays import Floats

LAG = 0.3
"""The share of a price's remaining effect that shows in each step."""
REACH = 0.47
"""The share of a price's effect in theory that is expected in practice.

Clipping takes some of the effect, and overshoot is safer.
"""
OWN = 0.12
"""How much of a stratum's movement is its own, and not its group's."""
_EXTREME = 0.03
_LEAST_SPREAD = 0.2


class Response:
    """A model of how prices move the rates, which takes each stratum's logits as normal.

    Their spread is the one that the survey's moments imply. A price pushes on a record by the slope
    of its softmax. The model cannot see labels, so the strata of a group mostly move together. A
    rate then changes by the density of logits at the decision boundary, which is many times higher
    for a weak model than for a sure one.
    """

    def __init__(
        self, rates: Floats, shares: Floats, spread: float, floor: float, step_size: float
    ) -> None:
        self._sizes = np.broadcast_to(shares[:, None], rates.shape)
        # A group whose share is near the whitening floor is stretched less, and so answers late.
        groups = _by_group(self._sizes)
        self.lags = LAG * np.minimum(1.3 * groups / (groups + floor), 1) ** 0.8
        self._gain = REACH * step_size / LAG
        within = max(0.8 * spread, _LEAST_SPREAD)  # A stratum varies less than all the records do.
        centre = within * ndtri(np.clip(rates, _EXTREME, 1 - _EXTREME))
        self.density = _normal_density(centre, within)
        # The logistic function is close to the CDF of a normal whose deviation is 1.7.
        self._slope = _normal_density(centre, math.hypot(within, 1.7))

    def to(self, prices: Floats) -> Floats:
        """The change in the rates once these changes of price have had their whole effect."""
        push = self._slope * prices
        shared = _by_group(self._sizes * push) / _by_group(self._sizes)
        change = -self._gain * self.density * ((1 - OWN) * shared + OWN * push)
        centred: Floats = change - change.mean(axis=-1, keepdims=True)
        return centred


def _by_group(tables: Floats) -> Floats:
    """For each stratum, the sum over the strata that differ from it only in their label."""
    classes = tables.shape[-1]
    grouped = tables.reshape(*tables.shape[:-2], -1, classes, classes)
    return np.repeat(grouped.sum(axis=-2), classes, axis=-2)


def _normal_density(at: Floats, deviation: float) -> Floats:
    return np.exp(-((at / deviation) ** 2) / 2) / (deviation * math.sqrt(2 * math.pi))
