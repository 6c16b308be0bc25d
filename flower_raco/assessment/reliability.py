"""How well the probabilities that a model states agree with the outcomes, from noisy counts.

In each bin of scores, the *excess* is the number of positive rows that the stated probabilities
predict, minus the number that there are. It is linear in the noisy counts, so its error is known.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from flower_raco.assessment.calibration import stated_at
from flower_raco.assessment.evidence import Evidence
from flower_raco.assessment.results import Calibration, Estimated, Json, ProbabilityBin
from flower_raco.assessment.smoothing import slice_scores
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.values import Value
from flower_raco.core.statistics.counts import BINS

_POSITION_VARIANCE = 1 / 12
"""The prior variance of a bin's mean position, which may be anywhere from -1/2 to 1/2."""
_POSITION_ERROR = 0.03
"""How far a bin's mean probability is taken to be off, as a share of the bin's width.

All groups and sites share one mean for each bin, although their rows lie a little differently in
it. The error tends to have one sign in all the bins.
"""
_MIN_SIGMAS = 4.0
"""A share is estimated only if its denominator exceeds this many standard deviations of noise."""
_HALF_NORMAL_MEAN, _HALF_NORMAL_STD = np.sqrt(2 / np.pi), np.sqrt(1 - 2 / np.pi)
"""The moments of the absolute value of a standard normal error."""
_FAR_SCORE = 40.0
"""A score at which a probability has reached 0 or 1."""


class StatedProbabilities(NamedTuple):
    """The probabilities that a model states in each bin of scores. Arrays are (classes, bins)."""

    means: Floats
    """The mean stated probability of the bin's rows."""
    errors: Floats
    """The standard deviation of the noise in `means`."""
    widths: Floats
    """The difference between the stated probabilities at the bin's two ends."""


def stated_probabilities(
    counts: Floats, positions: Floats, sigma: float, edges: Floats, calibration: Calibration | None
) -> StatedProbabilities:
    """Return the mean probability that a model states for the rows in each bin of its scores.

    Args:
        counts: The released histograms of scores, as (classes, 2, bins).
        positions: The released sums of the scores' positions in their bins, in the same shape.
        sigma: The standard deviation of the noise in each of `positions`.
        edges: The scores between the bins.
        calibration: The curves that turn the model's scores into the probabilities that it states,
            or None if it states its raw probabilities.
    """
    rows, variance = counts.sum(axis=1).clip(min=0), 2 * sigma**2
    # A bin with few rows is pulled towards its middle, by the normal posterior.
    precision = (rows**2 + variance / _POSITION_VARIANCE).clip(min=np.finfo(float).tiny)
    position = (positions.sum(axis=1) * rows / precision).clip(-0.5, 0.5) + 0.5
    ends, slices = np.concatenate([[-_FAR_SCORE], edges, [_FAR_SCORE]]), slice_scores(edges)
    raw_ends: Floats = scipy.special.expit(ends)
    # A calibration curve bends within a bin. So it is averaged over evenly spread scores, and then
    # shifted by how far the rows' real positions differ from those.
    if_even = (scipy.special.expit(slices).mean(axis=1) - raw_ends[:-1]) / np.diff(raw_ends)
    curves = [partial(stated_at, calibration, index) for index in range(len(counts))]
    widths = np.array([np.diff(curve(ends)) for curve in curves])
    means = np.array([curve(slices).mean(axis=1) for curve in curves])
    means += widths * (position - if_even)
    return StatedProbabilities(means.clip(0, 1), widths * np.sqrt(variance / precision), widths)


class _Excess:
    """One class's predicted minus observed positive rows in each bin, with their errors."""

    def __init__(self, evidence: Evidence, stated: StatedProbabilities, index: int) -> None:
        means, errors, widths = (each[index] for each in stated)
        counts, noise = evidence.reconciled, evidence.reconciled_covariance
        self.rows = counts.sum(axis=0)
        weights = np.hstack([np.diag(means), np.diag(means - 1)])
        self.values = weights @ counts.ravel()
        rows = self.rows.clip(min=0)
        # The outcomes vary at least as much as the model says, even in a bin that shows none.
        sampling = np.maximum(weights**2 @ counts.clip(min=0).ravel(), rows * means * (1 - means))
        shared = _POSITION_ERROR * widths * rows
        self.covariance = weights @ noise @ weights.T + np.outer(shared, shared)
        self.covariance += np.diag(sampling + (errors * rows) ** 2)
        self.total = float(self.rows.sum())
        self.is_known = self.total > max(_MIN_SIGMAS * np.sqrt(noise.sum()), 1.0)

    def gap(self) -> tuple[float, float, float]:
        """Return the mean stated probability minus the share of positives, and its interval."""
        value, margin = self.values.sum(), z_score(1) * np.sqrt(self.covariance.sum())
        return value / self.total, (value - margin) / self.total, (value + margin) / self.total

    def error(self) -> tuple[float, float, float]:
        """Return the mean absolute gap over the bins, and its interval.

        Errors in the counts make the sum of the absolute gaps too large. The estimate takes their
        variance out of each bin's square, and the interval's lower end allows for all of them.
        """
        variances, observed = np.diag(self.covariance), np.abs(self.values).sum()
        margin = z_score(1) * np.sqrt(np.abs(self.covariance).sum())
        low = observed - _HALF_NORMAL_MEAN * np.sqrt(variances).sum() - _HALF_NORMAL_STD * margin
        _, least_gap, most_gap = self.gap()
        low = max(low / self.total, least_gap, -most_gap, 0.0)
        value = np.sqrt((self.values**2 - variances).clip(min=0)).sum() / self.total
        return max(value, low), low, (observed + margin) / self.total


def calibration_metrics(classes: Sequence[Evidence], stated: StatedProbabilities) -> Json:
    """Return the calibration error and, with two classes, the calibration gap, on new rows.

    Args:
        classes: Each class's noisy histogram. A binary model has only its positive class's.
        stated: The probabilities that the model states in each bin.

    Returns:
        The fields `calibration_error`, which is averaged over the classes, and `calibration_gap`.
    """
    excesses = [_Excess(evidence, stated, index) for index, evidence in enumerate(classes)]

    def estimated(metric: Callable[[_Excess], tuple[float, ...]], least: float) -> Estimated:
        if not all(each.is_known for each in excesses):
            return Estimated(estimate=None, interval=[least, 1.0])
        value, *ends = np.mean([metric(each) for each in excesses], axis=0).clip(least, 1).tolist()
        return Estimated(estimate=value, interval=ends)

    gap = {"calibration_gap": estimated(_Excess.gap, -1.0)} if len(classes) == 1 else {}
    return gap | {"calibration_error": estimated(_Excess.error, 0.0)}


def probability_bins(
    values: Sequence[Value], classes: Sequence[Evidence], stated: StatedProbabilities, unit: float
) -> list[ProbabilityBin]:
    """Return the points of a calibration plot, for the bins whose rows stand out from the noise.

    Args:
        values: The classes that have a score.
        classes: Each of those classes' noisy histogram.
        stated: The probabilities that the model states in each bin.
        unit: The weight of one row in the counts.
    """
    points = []
    for value, evidence, means in zip(values, classes, stated.means, strict=True):
        positives, rows = evidence.reconciled[1], evidence.reconciled.sum(axis=0)
        least = max(_MIN_SIGMAS * np.sqrt(2) * evidence.sigma, unit / 2)
        points += [
            ProbabilityBin(
                value=value,
                rows=round(rows[index] / unit),
                probability=means[index],
                observed=float(np.clip(positives[index] / rows[index], 0, 1)),
            )
            for index in range(BINS)
            if rows[index] > least
        ]
    return points
