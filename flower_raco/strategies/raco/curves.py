"""Keeps each of the additive model's curves straight until its bend stands above the noise."""

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats
from flower_raco.data.schema import Schema

THRESHOLD = 0.75
"""How much of the length that noise alone would give a bend is taken off it.

All of it would leave half of the false bends at zero, and cost true ones more than that gains.
"""
_SAMPLING = 0.5
"""The share of a logit's sampling variance that is left once a model fits and clips."""


class Curves(Stateful):
    """Adds up each curve's moves, and lets it bend by as much as that sum exceeds its noise.

    This is Xiao's regularised dual averaging (JMLR 11, 2010), with a group for each curve. It works
    in the whitened space, where the hats' weights hold only what no straight line can.
    """

    wanted: Floats = saved("wanted")
    """The sum of all the moves so far."""
    noise: Floats = saved("noise")
    """For each logit, the variance of the privacy noise in an entry of that sum."""
    sampling: Floats = saved("sampling")
    """The deviation of its sampling error, which is the same in every step and so adds up."""

    def __init__(self, schema: Schema) -> None:
        slots = schema.slots
        self._hats = [schema.hats_in(slots[name]) for name in schema.curves]
        self.wanted, self.noise, self.sampling = np.zeros((3, 1, 1))

    def admitted(self, move: Floats, noise: Floats, sampling: Floats, spread: Floats) -> Floats:
        """The part of a move that the model makes.

        Args:
            move: The move in the whitened space, as (logits, features).
            noise: For each logit, the deviation of the privacy noise that this step adds in all.
            sampling: The same for the sampling error, in a feature of variance 1.
            spread: The variance of each whitened feature.
        """
        if not self._hats:
            return move
        self.wanted = np.broadcast_to(self.wanted, move.shape)
        before = self._shrunk(spread)
        self.wanted, self.noise = self.wanted + move, self.noise + noise**2
        self.sampling = self.sampling + sampling
        return self._shrunk(spread) - before

    def _shrunk(self, spread: Floats) -> Floats:
        shrunk = self.wanted.copy()
        for hats in self._hats:
            variances = self.noise + _SAMPLING * self.sampling**2 * spread[hats]
            length = max(float(np.linalg.norm(shrunk[:, hats])), 1e-30)
            shrunk[:, hats] *= max(1 - THRESHOLD * np.sqrt(variances.sum()) / length, 0)
        return shrunk
