"""A running estimate of each stratum's prediction rates, from the rounds' noisy histograms."""

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats

WARM_UP = 3
"""The number of first steps, in which the model moves too fast for old histograms to tell."""
PRIOR = 0.14
"""How far a stratum's rate is thought to lie from that of its label, before any evidence."""
DRIFT = 0.06
"""How far a stratum's logits wander in a step."""
MISMATCH = 1.3
"""The error of an expected change, relative to its size."""


class Tracker(Stateful):
    """A Kalman filter for each stratum's prediction rates.

    A large stratum follows its latest histogram. A small one averages many, and moves with the
    other strata of its label until its own evidence says otherwise, so that its noise does not
    steer the model.
    """

    rates: Floats = saved("rates")
    variance: Floats = saved("variance")

    def __init__(self, shape: tuple[int, int]) -> None:
        self.rates = np.full(shape, 1 / shape[1])
        self.variance = np.ones(shape[0])

    def expect(self, change: Floats, density: Floats, step: int) -> None:
        """Move the rates by what the prices should do in this step, and raise their variance."""
        self.rates = self.rates + change
        wander = density.max(axis=1) ** 2 * (DRIFT**2 + 1 / step**2)
        self.variance = self.variance + wander + (MISMATCH * np.abs(change).max(axis=1)) ** 2

    def observe(self, rates: Floats, noise_variance: Floats, step: int) -> None:
        if step <= WARM_UP:
            self.variance = np.full_like(self.variance, PRIOR**2)
            self.rates = np.clip(self._by_label(rates, noise_variance, 1e-9), 0, 1)
        gain = (self.variance / (self.variance + noise_variance))[:, None]
        if step > WARM_UP:
            common = self._by_label(rates - self.rates, noise_variance, (step / 0.24) ** 2)
            self.rates = self.rates + (1 - gain) * common
        self.rates = self.rates + gain * (rates - self.rates)
        self.variance = (1 - gain[:, 0]) * self.variance

    def _by_label(self, values: Floats, noise_variance: Floats, prior_weight: float) -> Floats:
        """For each stratum, the mean over the strata of its label, weighted by their precision."""
        classes = values.shape[1]
        weights = (1 / (self.variance + noise_variance)).reshape(-1, classes, 1)
        total = (weights * values.reshape(-1, classes, classes)).sum(axis=0)
        return np.tile(total / (weights.sum(axis=0) + prior_weight), (len(weights), 1))
