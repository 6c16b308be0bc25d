"""Confidence bounds on noise and sampling, each on the side that favours the site."""

import math

import numpy as np
from scipy.stats import beta, chi2, poisson

from flower_raco.arrays import Floats, Ints
from flower_raco.privacy.mechanisms.gaussian import SMOOTH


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
