"""Guesses from a reply's low bits whether a record is there.

Take a guessed sum from the reply. If what is left looks more like the sampler's own output than it
does under the other guess, that guess wins. Replies in whole ticks leave nothing to choose by.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import norm

from flower_raco.arrays import Floats
from flower_raco.audit import bounds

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
        found = bounds.least_rate(right, len(present), risk)
        cleared = bounds.least_rate(len(absent) - wrong, len(absent), risk)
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
