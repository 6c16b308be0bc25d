"""Each line's own correction to the response model, learned while training."""

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats, Ints

_MEMORY = 0.3
_GROW, _SHRINK, _RELAX = 1.18, 1.12, 0.955
_LEAST, _MOST = 0.3, 16.0


class Gains(Stateful):
    """A factor for each line, by which the moves of its multiplier are scaled.

    A line that stays on one side of its aim answers less than was thought, as when its groups are
    hidden from the model, and its moves grow. One that swings from side to side makes smaller ones.
    """

    values: Floats = saved("values")
    mean: Floats = saved("mean")
    mean_square: Floats = saved("mean_square")

    def __init__(self, lines: int) -> None:
        self.values = np.ones(lines)
        self.mean = np.zeros(lines)
        self.mean_square = np.zeros(lines)

    def adapt(self, excess: Floats, noise: Floats, active: Ints) -> Floats:
        """Update and return the gains, from each line's excess and its noise's deviation."""
        self.mean += _MEMORY * (excess - self.mean)
        self.mean_square += _MEMORY * (excess**2 - self.mean_square)
        steadiness = self.mean**2 / np.maximum(self.mean_square, 1e-30)
        is_active = np.isin(np.arange(len(excess)), active)
        one_sided = (np.abs(self.mean) > 0.75 * noise) & (excess * self.mean > 0)
        wide = self.mean_square - self.mean**2 > 2 * noise**2 + 0.01**2
        stuck = is_active & one_sided & (steadiness > 0.75)
        swinging = is_active & wide & (steadiness < 0.3)
        grown, shrunk, relaxed = self.values * _GROW, self.values / _SHRINK, self.values**_RELAX
        values: Floats = np.select([stuck, swinging], [grown, shrunk], relaxed).clip(_LEAST, _MOST)
        self.values = values
        return values
