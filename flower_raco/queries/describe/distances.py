"""The total variation distance between groups' distributions of a column, corrected for noise.

The distance between two groups is half the sum of the absolute differences between their shares of
each category. It is 0 if they are alike, and 1 if the column tells them apart without error.

Noise makes every absolute difference larger, so the plain sum grows with the number of categories.
Here each |d| becomes |d| - (2 / sqrt(pi)) s exp(-d^2 / (2 s^2)), where s is the standard deviation
of the error in d. Its mean is 0 if the true difference is 0, never exceeds the true difference, and
falls short of it by less than s / 2.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from flower_raco.core.base.arrays import Floats
from flower_raco.queries.describe.group_counts import Distribution, Z

PROXY_DISTANCE = 0.2
"""A column is a proxy if its distance clearly exceeds this, allowing for noise and sampling.

The column alone then tells two equally large groups apart in over 60% of cases.
"""
_CORRECTION = 2 / np.sqrt(np.pi)
_SPREAD = 1.25
"""The largest standard deviation of a corrected |d|, as a multiple of s."""
_MAX_NOISE = 1 / 8
"""Beyond this noise, a distance could look large by chance, so only a proxy's is stated."""


@dataclass(frozen=True)
class Distance:
    """The largest total variation distance between any two groups.

    Attributes:
        value: The estimate.
        noise: The standard deviation of the estimate, at most.
        low: The lower end of a 95% interval.
        high: The upper end of that interval.
        between: The positions of the two groups that differ most clearly.
    """

    value: float
    noise: float
    low: float
    high: float
    between: tuple[int, int]


def largest_distance(
    distribution: Distribution, groups: slice, *, beyond_chance: bool = False
) -> Distance | None:
    """Estimate the largest distance between two groups that are large enough to measure.

    Each value of a list is taken as a column of its own, whose cells list it or do not.

    Args:
        distribution: Each group's noisy counts of a column's categories or bins.
        groups: The positions of the groups to compare.
        beyond_chance: Whether to correct for sampling as well as for the noise. The result is then
            about the population from which the records were drawn, and not about the records.

    Returns:
        The distance, or None if fewer than two groups can be measured or the noise hides it.
    """
    shares = distribution.shares.values
    known = [at for at in range(len(shares))[groups] if np.isfinite(shares[at]).all()]
    pairs = list(combinations(known, 2))
    if not pairs:
        return None
    found = [
        _between(distribution, at, known[n + 1 :], beyond_chance) for n, at in enumerate(known)
    ]
    corrected, plain, noise = (np.concatenate(each).ravel() for each in zip(*found, strict=True))
    # The largest of many estimates is too large, so the lower end must allow for all of them.
    margins = ndtri(1 - 0.025 / len(noise)) * _SPREAD * noise
    lows = corrected - margins
    highs = plain + Z * noise  # On average, the plain sum is at least the true distance.
    best = int(lows.argmax())
    if noise[best] > _MAX_NOISE and lows[best] <= PROXY_DISTANCE:
        return None
    rivals = int((corrected + margins >= corrected[best]).sum())
    value = corrected[best] - ndtri(rivals / (rivals + 1)) * noise[best]
    value, low, high = np.clip([value, lows[best], highs.max()], 0, 1).tolist()
    return Distance(value, float(noise[best]), low, high, pairs[best * len(pairs) // len(noise)])


def _between(
    distribution: Distribution, group: int, others: list[int], beyond_chance: bool
) -> tuple[Floats, Floats, Floats]:
    """Return the corrected and the plain distance from a group to others, and their noise.

    Each has a row for each other group. It has one column, or one for each value of a list.
    """
    (shares, variances), (sizes, of_sizes) = distribution.shares, distribution.totals
    differences, variance = shares[others] - shares[group], variances[others] + variances[group]
    if beyond_chance:
        own, theirs = sizes[group], sizes[others, None]
        pooled = ((own * shares[group] + theirs * shares[others]) / (own + theirs)).clip(0, 1)
        variance = variance + pooled * (1 - pooled) * (1 / own + 1 / theirs)
    plain = np.abs(differences)
    corrected = plain - _CORRECTION * np.sqrt(variance) * np.exp(-(plain**2) / (2 * variance))
    if not distribution.is_exclusive:
        return corrected, plain, np.sqrt(variance)
    # An error in a group's size moves all of its shares together.
    relative = of_sizes[others] / sizes[others] ** 2 + of_sizes[group] / sizes[group] ** 2
    distance = corrected.sum(1, keepdims=True) / 2
    common = relative[:, None] * distance.clip(0, 1) ** 2
    noise = np.sqrt(variance.sum(1, keepdims=True) / 4 + common)
    return distance, plain.sum(1, keepdims=True) / 2, noise
