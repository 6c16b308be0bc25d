"""Confidence bounds on noise and sampling, each on the side that favours the site.

Guesses from a reply's low bits whether a record is there.

Take a guessed sum from the reply. If what is left looks more like the sampler's own output than it
does under the other guess, that guess wins. Replies in whole ticks leave nothing to choose by.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import beta, chi2, norm, poisson

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.privacy.mechanisms import SMOOTH


def most_variance(squares: float | Floats, freedom: float, risk: float, laplace: bool) -> Floats:
    """An upper confidence bound on a variance, from a sum of squared deviations.

    Laplace noise has heavier tails, which leave 2/5 of the degrees of freedom.
    """
    effective = freedom * (0.4 if laplace else 1)
    bound: Floats = np.asarray(squares) / freedom * effective / chi2.ppf(risk, effective)
    return bound


def unexplained(noise: Floats, known: Floats) -> tuple[float, int]:
    """The squares of a part's noise that an adversary cannot predict, and their freedom.

    Both arrays are (rounds, ...). The predictors are the other sites' noise, the round before,
    and the neighbouring coordinate along each axis, none of which should tell anything.
    """
    earlier = [np.roll(noise, 1, axis) for axis in range(noise.ndim) if noise.shape[axis] > 1]
    predictors = np.stack([each.ravel() for each in (known, *earlier)], axis=1)
    # An entry with nothing before it would hide that the others are predicted exactly.
    inner = np.zeros(noise.shape, dtype=bool)
    inner[tuple(slice(length > 1, None) for length in noise.shape)] = True
    predictors, values = predictors[inner.ravel()], noise[inner]
    left = values - predictors @ np.linalg.lstsq(predictors, values)[0]
    return float(left @ left), len(values) - predictors.shape[1]


def least_rate(taken: int, offered: int, risk: float) -> float:
    """Clopper and Pearson's lower confidence bound on a rate of `taken` out of `offered`."""
    return float(beta.ppf(risk, taken, offered - taken + 1)) if taken else 0.0


def is_too_steady(counts: Ints, offered: int, risk: float) -> bool:
    """Whether samples vary too little in size to be fresh ones. A fixed sample hides nobody."""
    mean, rounds = counts.mean(), len(counts)
    variance = mean * (1 - mean / offered)
    if variance <= 2 or rounds <= 1:
        return False
    return bool(rounds * counts.var() < variance * chi2.ppf(risk, rounds - 1) / 2)


def wishart_terms(noise: Floats, rows: int, risk: float) -> tuple[float, int]:
    """Upper bounds on Wishart noise's scale and columns, from upper triangles (rounds, entries).

    A diagonal entry has the mean scale * columns, and any other the variance scale^2 * columns.
    The diagonals' relative error is far the smaller.
    """
    on_diagonal = np.equal(*np.triu_indices(rows))
    mean, others = float(noise[:, on_diagonal].mean()), noise[:, ~on_diagonal]
    squares = float((others**2).sum())
    if not (mean > 0 and squares > 0):
        return 0.0, rows
    low, high = (squares / chi2.ppf(tail, others.size) for tail in (1 - risk, risk))
    return high / mean, math.ceil(mean**2 / low)


def repeats_too_often(replies: Floats, risk: float) -> bool:
    """Whether the same noise came twice. Replies of few numbers also agree by chance."""
    rounds, length = replies.shape
    in_one_number = 1 / (2 * math.sqrt(math.pi) * SMOOTH)
    expected = math.comb(rounds, 2) * in_one_number**length
    repeats = rounds - len({reply.tobytes() for reply in replies})
    return bool(poisson.sf(repeats - 1, expected) < risk)


Likeness = Callable[[Floats], float]
"""A score of how much a vector looks like bare noise."""

GUESSERS = 2
_SMALL_UNIFORMS = 2.0**-8, 2.0**-4
"""The range of uniform numbers that a pair of normals made from them shows to the last bit."""


def revealed_mu(
    absent: Floats, present: Floats, sums: Floats, deviations: Floats, risk: float
) -> float:
    """A lower bound on the release's mu, from replies without a record and with its `sums`.

    Both sets of replies are (rounds, coordinates), and `deviations` are those of their noise.
    """

    def mu(likeness: Likeness) -> float:
        right, wrong = (
            sum(likeness(reply - sums) > likeness(reply) for reply in replies)
            for replies in (present, absent)
        )
        found = least_rate(right, len(present), risk)
        cleared = least_rate(len(absent) - wrong, len(absent), risk)
        return float(norm.ppf(found) + norm.ppf(cleared)) if found and cleared else 0.0

    return max(mu(_coarseness), mu(partial(_nearness_to_uniforms, deviations)), 0.0)


def _coarseness(noise: Floats) -> float:
    """The mean place of the lowest set bit, which is high if the noise has a grid of its own."""
    mantissas, exponents = np.frexp(noise[noise != 0])
    whole = (mantissas * 2.0**53).astype(np.int64)
    return float(np.mean(exponents + np.log2(whole & -whole))) if len(whole) else 0.0


def _nearness_to_uniforms(deviations: Floats, noise: Floats) -> float:
    """Undo Box and Muller's method, and see how near the result lies to the uniforms' grid."""
    pairs = (len(noise) + 1) // 2
    normal = noise.astype(np.longdouble) / deviations
    first, second = normal[: len(noise) - pairs], normal[pairs:]
    uniforms = np.exp(-(first**2 + second**2) / 2)
    places = uniforms[(_SMALL_UNIFORMS[0] < uniforms) & (uniforms < _SMALL_UNIFORMS[1])] * 2**52
    return float(np.sum(0.25 - np.abs(places - np.floor(places) - 0.5)))
