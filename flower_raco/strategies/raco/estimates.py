"""A running estimate of each stratum's prediction rates, from the steps' noisy histograms."""

from typing import Literal

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.strata import Strata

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


NEAR = 0.35
"""The mean nearness that the temperature is steered to.

With less, the near counts and slopes drown in noise. With more, they blur the boundary.
"""
MEMORY = 0.35
"""The least weight of the latest release in a running mean, which so follows the moving model."""
UNLIKE = 0.4
"""How far a stratum's density is thought to lie from its label's, as a share of that."""
LEAST_DENSITY = 0.01
"""A floor on a density, so that a rate which is stuck at 0 or 1 still gets a price."""
_TEMPERATURES = 1.0, 20.0
"""The limits on the temperature, for a model that is sure of everyone or of no one."""
_EAGERNESS = 0.7
"""The share of the way to the right temperature that a step goes, on a log scale."""
_MOST_CHANGE = 1.4
"""The most that one step changes the temperature, as a factor."""


class RunningMean(Stateful):
    """A mean of releases that favours the latest, and the variance of the noise that it holds."""

    mean: Floats = saved("mean")
    variance: Floats = saved("variance")
    count: int = saved("count", 0)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self.variance = np.zeros(shape), np.zeros(shape[0])

    def add(self, values: Floats, sigmas: Floats) -> None:
        """Take in a release, with the deviation of the noise in each of its rows."""
        self.count += 1
        weight = max(1 / self.count, MEMORY)
        self.mean = (1 - weight) * self.mean + weight * values
        self.variance = (1 - weight) ** 2 * self.variance + (weight * sigmas) ** 2


class Boundary(Stateful):
    """Each stratum's density: the share of it that a class would win if its logit rose by 1.

    That is the mean nearness times temperature / 4, which is the mean slope of the softmax.
    """

    measured: RunningMean = saved("measured")
    temperature: float = saved("temperature")

    def __init__(self, strata: Strata, temperature: float) -> None:
        self._strata, self.temperature = strata, temperature
        self.measured = RunningMean((strata.count, strata.schema.outputs))

    @property
    def unit(self) -> float:
        """The slope of the softmax at a record whose nearness is 1."""
        return self.temperature / 4

    def observe(self, near_count: Floats, sigma: float, sizes: Floats) -> None:
        """Take in a step's near count, and then steer the temperature towards `NEAR`."""
        has_one_logit = near_count.shape[1] == 1
        softmax_slope = near_count / sizes[:, None] + (0.5 if has_one_logit else 0)
        self.measured.add(self.unit * softmax_slope, self.unit * sigma / sizes)
        # With a logit for each class, a record at a boundary is near for two of them.
        mean = sizes @ softmax_slope.sum(axis=1) / sizes.sum() / (1 if has_one_logit else 2)
        factor = np.clip(max(mean / NEAR, 0) ** _EAGERNESS, 1 / _MOST_CHANGE, _MOST_CHANGE)
        self.temperature = float(np.clip(self.temperature * factor, *_TEMPERATURES))

    def densities(self, sizes: Floats) -> Floats:
        """The densities as (strata, logits). A noisy one is drawn towards that of its label."""
        measured = self.measured.mean
        if not self.measured.count:  # The plan has no near counts.
            return np.full(measured.shape, self.unit * NEAR)
        usual = weighted_means(self._strata, measured, sizes[:, None], over="groups")
        spread = (UNLIKE * usual) ** 2 + 1e-30
        trust = spread / (spread + self.measured.variance[:, None])
        return np.maximum(usual + trust * (measured - usual), LEAST_DENSITY)


def weighted_means(
    strata: Strata, values: Floats, weights: Floats, over: Literal["groups", "labels"]
) -> Floats:
    """For each stratum, the mean of the values over its partition's groups, or over the labels.

    The strata are the last axis but one of `values`, and the first of `weights`.
    """
    means, axis = np.empty_like(values), -3 if over == "groups" else -2
    for partition in strata.partitions:
        own, span = values[..., partition.span, :], partition.span
        layout = (span.stop - span.start) // partition.labels, partition.labels
        table = own.reshape(*own.shape[:-2], *layout, own.shape[-1])
        each = weights[span].reshape(*layout, -1)
        mean = (each * table).sum(axis, keepdims=True) / each.sum(axis, keepdims=True)
        means[..., span, :] = np.broadcast_to(mean, table.shape).reshape(own.shape)
    return means
