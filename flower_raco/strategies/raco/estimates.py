"""Running estimates, from the training steps' noisy sums, of how the model treats each stratum.

A stratum is a combination of label and group. `RateFilter` estimates the share of each stratum that
is predicted as each class. `DensityEstimate` estimates how fast that share changes with a logit.
"""

from typing import Literal

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.strata import Strata

UNKNOWN_VARIANCE = 1e6
"""The variance of a rate of which nothing is known, so that the next histogram alone decides it."""
TARGET_SLOPE = 0.35
"""The mean softmax slope, 4p(1-p), that the temperature is adjusted to reach.

With a lower mean, the released sums of softmax slopes and the rates' gradients are lost in their
noise. With a higher mean, they count records that are far from the decision threshold.
"""
_PREDICTION_ERROR = 0.5
"""The standard deviation of the error in a predicted change of a rate, as a share of the change."""
_DRIFT = 0.03
"""The standard deviation of a rate's unpredicted change in a step at the full learning rate."""
_MIN_LATEST_WEIGHT = 0.35
"""The least weight of the latest release in a running mean, so that the mean follows the model."""
_DENSITY_SPREAD = 0.4
"""How far a stratum's density is expected to differ from its label's mean density, as a share."""
_MIN_DENSITY = 0.01
"""A floor on a density, so that a rate which is stuck at 0 or 1 still gets a penalty."""
_TEMPERATURE_RANGE = 1.0, 20.0
"""The limits on the temperature, for a model that is confident about all records or about none."""
_TEMPERATURE_GAIN = 0.7
"""The share of the way to the ideal temperature that one step goes, on a logarithmic scale."""
_MAX_TEMPERATURE_FACTOR = 1.4
"""The largest factor by which one step changes the temperature."""


class RateFilter(Stateful):
    """A Kalman filter for the rates at which each stratum is predicted as each class.

    A stratum is a combination of label and group. The estimate for a large stratum follows the
    latest histogram. The estimate for a small stratum averages many histograms, so that their noise
    does not drive the multipliers.

    Args:
        shape: The numbers of strata and of classes.
    """

    rates: Floats = saved("rates")
    """The estimated rates, as (strata, classes)."""
    variance: Floats = saved("variance")
    """The variance of the error in each stratum's rates."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.rates = np.full(shape, 1 / shape[1])
        self.variance = np.full(shape[0], UNKNOWN_VARIANCE)

    def observe(self, rates: Floats, noise_variance: Floats) -> None:
        """Move the estimated prediction rates towards a noisy measurement, by the Kalman gain.

        Args:
            rates: The measured rates, as (strata, classes).
            noise_variance: The variance of the measurement's error in each stratum.
        """
        gain = self.variance / (self.variance + noise_variance)
        self.rates = self.rates + gain[:, None] * (rates - self.rates)
        self.variance = (1 - gain) * self.variance

    def predict(self, change: Floats, step_size: float) -> None:
        """Advance the estimated prediction rates over a training step, and increase their variance.

        Args:
            change: The change in the rates that the step is expected to cause.
            step_size: The step's learning rate, as a share of the full learning rate.
        """
        self.rates = self.rates + change
        error = _PREDICTION_ERROR * np.abs(change).max(axis=1)
        self.add_variance(error**2 + (_DRIFT * step_size) ** 2)

    def add_variance(self, variance: Floats | float) -> None:
        """Make the estimate less certain, because the groups' prediction rates may have changed.

        Args:
            variance: The variance of the possible change, for each stratum or for all.
        """
        self.variance = self.variance + variance


class RunningMean(Stateful):
    """A running mean of noisy arrays that favours the latest, with the variance of its noise.

    Args:
        shape: The shape of each array. The noise may differ along the first axis.
    """

    mean: Floats = saved("mean")
    """The weighted mean of the arrays added so far."""
    variance: Floats = saved("variance")
    """The variance of the noise in each row of `mean`."""
    count: int = saved("count", 0)
    """The number of arrays added so far."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self.variance = np.zeros(shape), np.zeros(shape[0])

    def add(self, values: Floats, sigmas: Floats) -> None:
        """Add one step's noisy array to the running mean.

        Args:
            values: The noisy values.
            sigmas: The standard deviation of the noise in each row of `values`.
        """
        self.count += 1
        weight = max(1 / self.count, _MIN_LATEST_WEIGHT)
        self.mean = (1 - weight) * self.mean + weight * values
        self.variance = (1 - weight) ** 2 * self.variance + (weight * sigmas) ** 2


class DensityEstimate(Stateful):
    """Estimates each stratum's density at the decision threshold, and sets the temperature.

    The *density* is the share of a stratum (combination of label and group) whose prediction would
    flip to a class if its logit rose by 1. The *temperature* multiplies the logits in the softmax.
    The sites release a *boundary count*: the sum of the records' softmax slopes 4p(1-p), where p is
    the class's probability at the current temperature. Then

        density = peak_slope * boundary count / size of the stratum

    Args:
        strata: The run's strata.
        temperature: The first temperature.
    """

    measured: RunningMean = saved("measured")
    """The running mean of the measured densities, as (strata, logits)."""
    temperature: float = saved("temperature")
    """The factor on the logits in the softmax of the next step's penalty term."""

    def __init__(self, strata: Strata, temperature: float) -> None:
        self._strata, self.temperature = strata, temperature
        self.measured = RunningMean((strata.count, strata.schema.outputs))

    @property
    def peak_slope(self) -> float:
        """The derivative of the softmax with respect to a logit, at the decision threshold."""
        return self.temperature / 4

    def observe(self, counts: Floats, sigma: float, sizes: Floats) -> None:
        """Update the densities at the decision threshold from a step's noisy boundary counts.

        A boundary count is a stratum's sum of softmax slopes, 4p(1-p). The softmax's temperature is
        then adjusted to bring the mean slope towards `TARGET_SLOPE`.

        Args:
            counts: The noisy boundary counts, as (strata, logits). With a single logit, the sites
                have subtracted a half from each record's softmax slope.
            sigma: The standard deviation of the noise in each count.
            sizes: The number of records in each stratum.
        """
        has_one_logit = counts.shape[1] == 1
        softmax_slope = counts / sizes[:, None] + (0.5 if has_one_logit else 0)
        self.measured.add(self.peak_slope * softmax_slope, self.peak_slope * sigma / sizes)
        # With a logit for each class, a record at a decision threshold counts for two classes.
        mean = sizes @ softmax_slope.sum(axis=1) / sizes.sum() / (1 if has_one_logit else 2)
        factor = max(mean / TARGET_SLOPE, 0) ** _TEMPERATURE_GAIN
        factor = np.clip(factor, 1 / _MAX_TEMPERATURE_FACTOR, _MAX_TEMPERATURE_FACTOR)
        self.temperature = float(np.clip(self.temperature * factor, *_TEMPERATURE_RANGE))

    def densities(self, sizes: Floats) -> Floats:
        """Return each stratum's density at the decision threshold, as (strata, logits).

        The noisier a density is, the more it is shrunk towards the mean of the strata with its
        label.

        Args:
            sizes: The number of records in each stratum.
        """
        measured = self.measured.mean
        if not self.measured.count:  # The plan releases no boundary counts.
            return np.full(measured.shape, self.peak_slope * TARGET_SLOPE)
        prior = weighted_means(self._strata, measured, sizes[:, None], over="groups")
        prior_variance = (_DENSITY_SPREAD * prior) ** 2 + 1e-30
        weight = prior_variance / (prior_variance + self.measured.variance[:, None])
        return np.maximum(prior + weight * (measured - prior), _MIN_DENSITY)


def weighted_means(
    strata: Strata, values: Floats, weights: Floats, over: Literal["groups", "labels"]
) -> Floats:
    """Return `values` with each stratum's entries replaced by a mean over related strata.

    Args:
        strata: The run's strata (combinations of label and group).
        values: An array whose second-last axis is the strata.
        weights: The weights of the mean, with the strata as the first axis.
        over: "groups" averages the strata that have the same label, and "labels" those of the same
            group. Each partition (a split of the records by some group columns) is averaged
            separately.
    """
    means, axis = np.empty_like(values), -3 if over == "groups" else -2
    for partition in strata.partitions:
        own, span = values[..., partition.span, :], partition.span
        layout = (span.stop - span.start) // partition.labels, partition.labels
        table = own.reshape(*own.shape[:-2], *layout, own.shape[-1])
        weight = weights[span].reshape(*layout, -1)
        mean = (weight * table).sum(axis, keepdims=True) / weight.sum(axis, keepdims=True)
        means[..., span, :] = np.broadcast_to(mean, table.shape).reshape(own.shape)
    return means
