"""The audit's statistical tests: confidence bounds on noise and sampling, and a test of low bits.

Every bound errs in the site's favour, so that an honest site is rarely accused. Throughout, `alpha`
is the probability with which a bound may be wrong.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import beta, chi2, norm, poisson

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.privacy.mechanisms import GAUSSIAN_RESOLUTION


def variance_upper_bound(
    squares: float | Floats, freedom: float, alpha: float, laplace: bool
) -> Floats:
    """Return an upper confidence bound on a variance.

    Args:
        squares: The sum of squared deviations, or an array of such sums.
        freedom: The degrees of freedom of each sum.
        alpha: The probability with which the bound may be too low.
        laplace: Whether the noise is Laplace noise, whose heavier tails leave 2/5 of the degrees of
            freedom.
    """
    effective = freedom * (0.4 if laplace else 1)
    bound: Floats = np.asarray(squares) / freedom * effective / chi2.ppf(alpha, effective)
    return bound


def unexplained_squares(noise: Floats, known: Floats) -> tuple[float, int]:
    """Measure how much of a sum's noise an adversary cannot predict by linear regression.

    The predictors are the other sites' noise, the previous round, and the neighbouring coordinate
    along each axis. None of them should help.

    Args:
        noise: The noise that was observed, as (rounds, ...).
        known: The other sites' noise that the adversary knows, in the same shape.

    Returns:
        The sum of the squared residuals, and its degrees of freedom.
    """
    earlier = [np.roll(noise, 1, axis) for axis in range(noise.ndim) if noise.shape[axis] > 1]
    predictors = np.stack([each.ravel() for each in (known, *earlier)], axis=1)
    # Skip entries without a predecessor. They would hide that the others are predicted exactly.
    inner = np.zeros(noise.shape, dtype=bool)
    inner[tuple(slice(length > 1, None) for length in noise.shape)] = True
    predictors, values = predictors[inner.ravel()], noise[inner]
    residuals = values - predictors @ np.linalg.lstsq(predictors, values)[0]
    return float(residuals @ residuals), len(values) - predictors.shape[1]


def rate_lower_bound(successes: int, trials: int, alpha: float) -> float:
    """Return the Clopper-Pearson lower confidence bound on a probability.

    Args:
        successes: The number of trials that succeeded.
        trials: The number of independent trials.
        alpha: The probability with which the bound may be too high.
    """
    return float(beta.ppf(alpha, successes, trials - successes + 1)) if successes else 0.0


def is_too_steady(counts: Ints, trials: int, alpha: float) -> bool:
    """Return whether the sizes of samples vary too little for each to be drawn afresh.

    A sample that is the same in every round hides nobody.

    Args:
        counts: The number of people in each sample.
        trials: The number of people who could be in each sample.
        alpha: The probability with which fresh samples may be called too steady.
    """
    mean, rounds = counts.mean(), len(counts)
    variance = mean * (1 - mean / trials)
    if variance <= 2 or rounds <= 1:
        return False
    return bool(rounds * counts.var() < variance * chi2.ppf(alpha, rounds - 1) / 2)


def wishart_upper_bounds(noise: Floats, rows: int, alpha: float) -> tuple[float, int]:
    """Return upper confidence bounds on the scale of Wishart noise and on its number of columns.

    A diagonal entry has the mean scale * columns, and any other has the variance scale^2 * columns.
    The mean's relative error is far smaller, so only the variance gets an interval.

    Args:
        noise: The upper triangle of each round's noise, as (rounds, entries).
        rows: The number of rows of the noise matrix.
        alpha: The probability with which each bound may be too low.
    """
    on_diagonal = np.equal(*np.triu_indices(rows))
    mean, others = float(noise[:, on_diagonal].mean()), noise[:, ~on_diagonal]
    squares = float((others**2).sum())
    if not (mean > 0 and squares > 0):
        return 0.0, rows
    low, high = (squares / chi2.ppf(tail, others.size) for tail in (1 - alpha, alpha))
    return high / mean, math.ceil(mean**2 / low)


def repeats_too_often(replies: Floats, alpha: float) -> bool:
    """Return whether identical replies occur more often than independent noise explains.

    Args:
        replies: The replies, as (rounds, coordinates). Short ones are often equal by accident.
        alpha: The probability with which independent noise may fail the test.
    """
    rounds, length = replies.shape
    tie_probability = 1 / (2 * math.sqrt(math.pi) * GAUSSIAN_RESOLUTION)
    expected = math.comb(rounds, 2) * tie_probability**length
    repeats = rounds - len({reply.tobytes() for reply in replies})
    return bool(poisson.sf(repeats - 1, expected) < alpha)


NoiseScore = Callable[[Floats], float]
"""A function that scores how much a vector looks like the sampler's output with no sum added."""

LOW_BIT_TESTS = 2
"""The number of scores that `revealed_mu` tries."""
_SMALL_UNIFORMS = 2.0**-8, 2.0**-4
"""The range in which a uniform number can be recovered exactly from the two normals it made."""


def revealed_mu(
    absent: Floats, present: Floats, sums: Floats, deviations: Floats, alpha: float
) -> float:
    """Return a lower bound on mu, by guessing from a reply's low bits whether a record is there.

    Mu is the parameter of Gaussian differential privacy: sensitivity / noise. The guesser subtracts
    the record's sums from a reply. If the remainder looks more like the sampler's output than the
    reply itself does, it guesses that the record is present. Replies that are integer multiples of
    a public rounding step give it nothing to go on.

    Args:
        absent: Replies without the record, as (rounds, coordinates).
        present: Replies with the record, in the same shape.
        sums: What the record adds to each coordinate.
        deviations: The standard deviation of the noise in each coordinate.
        alpha: The probability with which each of the guesser's two success rates may be overstated.
    """

    def mu(score: NoiseScore) -> float:
        true_alarms, false_alarms = (
            sum(score(reply - sums) > score(reply) for reply in replies)
            for replies in (present, absent)
        )
        recall = rate_lower_bound(true_alarms, len(present), alpha)
        specificity = rate_lower_bound(len(absent) - false_alarms, len(absent), alpha)
        return float(norm.ppf(recall) + norm.ppf(specificity)) if recall and specificity else 0.0

    return max(mu(_coarseness), mu(partial(_closeness_to_uniforms, deviations)), 0.0)


def _coarseness(noise: Floats) -> float:
    """Return the mean exponent of the numbers' lowest set bits.

    It is high for noise that was rounded by itself and has no finer sum added to it.
    """
    mantissas, exponents = np.frexp(noise[noise != 0])
    integers = (mantissas * 2.0**53).astype(np.int64)
    return float(np.mean(exponents + np.log2(integers & -integers))) if len(integers) else 0.0


def _closeness_to_uniforms(deviations: Floats, noise: Floats) -> float:
    """Invert the Box-Muller method, and score the results' closeness to possible uniforms."""
    pairs = (len(noise) + 1) // 2
    normal = noise.astype(np.longdouble) / deviations
    first, second = normal[: len(noise) - pairs], normal[pairs:]
    uniforms = np.exp(-(first**2 + second**2) / 2)
    scaled = uniforms[(_SMALL_UNIFORMS[0] < uniforms) & (uniforms < _SMALL_UNIFORMS[1])] * 2**52
    return float(np.sum(0.25 - np.abs(scaled - np.floor(scaled) - 0.5)))
