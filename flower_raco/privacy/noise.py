"""The one place where noise is added, and the layout of a release as one vector."""

import math
from collections.abc import Mapping
from importlib import import_module

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.privacy.plan import Plan, Release, Statistic
from flower_raco.privacy.randomness import Randomness

Sums = Mapping[Statistic, Floats]

_AT_ONCE = 2**15
"""So many draws stay in the processor's cache."""
_COLUMNS_AT_ONCE = 512


def add_noise(
    vector: Floats, plan: Plan, release: Release, share: float, randomness: Randomness
) -> Floats:
    """Add `share` of the planned noise, with a draw of its own for every coordinate.

    Independent shares that add up to 1 have the planned distribution: Gaussian variances add, so
    do a Wishart's columns, and a Laplace variable is the difference of two Gamma variables, whose
    shapes add.
    """
    if share == 0:
        return vector
    xp = import_module("torch") if plan.network else np
    count = length(plan, release)
    if release.wishart:
        matrix = wishart(release.wishart[0], plan.wishart_columns(release, share), randomness)
        noise, spread = matrix[np.triu_indices(len(matrix))], plan.scale(release, "lifted_moments")
    elif release.mechanism == "gaussian":
        noise = np.empty(count)
        for at in range(0, count, _AT_ONCE):
            noise[at : at + _AT_ONCE] = randomness.normal(min(_AT_ONCE, count - at), xp)
        spread = math.sqrt(share)
    else:
        noise, spread = randomness.gamma(share, count) - randomness.gamma(share, count), 1.0
    for statistic, part in split(noise, plan, release).items():
        part *= spread * plan.scale(release, statistic)  # Each part is a view of the noise.
    noise += vector
    return noise


def wishart(rows: int, columns: int, randomness: Randomness) -> Floats:
    """G G^T for a standard normal G, drawn some columns at a time."""
    matrix = np.zeros((rows, rows))
    for at in range(0, columns, _COLUMNS_AT_ONCE):
        some = randomness.normal(rows * min(_COLUMNS_AT_ONCE, columns - at)).reshape(-1, rows)
        matrix += some.T @ some
    return matrix


def length(plan: Plan, release: Release) -> int:
    return sum(math.prod(plan.shape(part.statistic)) for part in release.parts)


def split(vector: Floats, plan: Plan, release: Release) -> Sums:
    """Views of a release's vector, one for each part."""
    parts, start = {}, 0
    for part in release.parts:
        shape = plan.shape(part.statistic)
        parts[part.statistic] = vector[start : (start := start + math.prod(shape))].reshape(shape)
    return parts
