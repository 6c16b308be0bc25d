"""A running estimate of each stratum's prediction rates, from the steps' noisy histograms."""

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats

UNKNOWN = 1e6
"""The variance of a rate of which nothing is known, so that the next histogram alone decides it."""
MISMATCH = 0.5
"""The error of a predicted change in a rate, as a share of that change."""
DRIFT = 0.03
"""How far a rate moves unforeseen in a step at the full learning rate."""


class Tracker(Stateful):
    """A Kalman filter for each stratum's prediction rates.

    A large stratum follows its latest histogram. A small one averages many, so that its noise does
    not steer the model.
    """

    rates: Floats = saved("rates")
    variance: Floats = saved("variance")

    def __init__(self, shape: tuple[int, int]) -> None:
        self.rates = np.full(shape, 1 / shape[1])
        self.variance = np.full(shape[0], UNKNOWN)

    def observe(self, rates: Floats, noise_variance: Floats) -> None:
        """Move towards measured rates, by the share of the doubt that is the filter's own."""
        gain = self.variance / (self.variance + noise_variance)
        self.rates = self.rates + gain[:, None] * (rates - self.rates)
        self.variance = (1 - gain) * self.variance

    def expect(self, change: Floats, pace: float) -> None:
        """Allow for a step that should change the rates so, at this share of the learning rate."""
        self.rates = self.rates + change
        self.doubt((MISMATCH * np.abs(change).max(axis=1)) ** 2 + (DRIFT * pace) ** 2)

    def doubt(self, variance: Floats | float) -> None:
        self.variance = self.variance + variance
