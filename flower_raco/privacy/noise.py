"""The one place where noise is added, and the layout of a release as one vector."""

import math
from collections.abc import Mapping

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.privacy.plan import Plan, Release, Statistic
from flower_raco.privacy.randomness import Randomness

Sums = Mapping[Statistic, Floats]


def add_noise(
    vector: Floats, plan: Plan, release: Release, share: float, randomness: Randomness
) -> Floats:
    """Add `share` of the planned noise, with a draw of its own for every coordinate.

    Independent shares that add up to 1 have exactly the planned distribution: Gaussian variances
    add, and a Laplace variable is the difference of two Gamma variables, whose shapes add.
    """
    if share == 0:
        return vector
    scales = [plan.scale(release, part.statistic) for part in release.parts]
    count = length(plan, release)
    if release.mechanism == "gaussian":
        noise = math.sqrt(share) * randomness.normal(count)
    else:
        noise = randomness.gamma(share, count) - randomness.gamma(share, count)
    noised: Floats = vector + np.repeat(scales, _lengths(plan, release)) * noise
    return noised


def length(plan: Plan, release: Release) -> int:
    return sum(_lengths(plan, release))


def join(sums: Sums, plan: Plan, release: Release) -> Floats:
    planned = [sums[part.statistic].reshape(plan.shape(part.statistic)) for part in release.parts]
    return np.concatenate([array.ravel() for array in planned])


def split(vector: Floats, plan: Plan, release: Release) -> Sums:
    pieces = np.split(vector, np.cumsum(_lengths(plan, release))[:-1])
    return {
        part.statistic: piece.reshape(plan.shape(part.statistic))
        for part, piece in zip(release.parts, pieces, strict=True)
    }


def _lengths(plan: Plan, release: Release) -> list[int]:
    return [math.prod(plan.shape(part.statistic)) for part in release.parts]
