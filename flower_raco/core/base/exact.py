"""Arithmetic in which no record can change another's numbers, by as little as one bit.

Libraries round a sum or a matrix product by its shape and by each row's place, which one more
record changes. A coordinator can choose a broadcast at which that rounding decides every record's
prediction. Two kinds of arithmetic are free of this, and all that touches a record uses them:

- Sums of whole numbers that stay below 2**53 are exact, in any order. So each record's terms are
  cut to whole units before they are added up.
- Adding, multiplying, dividing and taking roots entry by entry round alike in every place.
"""

from typing import Any

import numpy as np

from flower_raco.core.base.arrays import Floats, Placed, namespace

BITS = 32
UNIT = 2.0**-BITS
"""The unit in which every sum over records is a whole number.

A person adds at most 1, which is 2**BITS units, to a coordinate.
"""
MAX_PEOPLE = 10**9
"""The limit on people over all sites. Below it, no total overflows a 64-bit integer."""
MAX_TERMS = 2**20
"""The most records whose terms can be added in double precision with no rounding."""
FEATURE_BITS = 24
"""The bits to which a linear model's features are rounded. Its coefficients get the rest."""

_INSIDE = 1 - 2.0**-30
"""A factor just below 1, by which `cut` shrinks values.

It outweighs the rounding of a norm and a quotient, which could leave a vector just too long.
"""
_SMALLEST = 2.0**-200
"""A floor on a row's size in `coefficients`, so that no product's square underflows."""
_HALVINGS = 12
"""How often `exp` halves its argument. Five terms of the series are then right to about 1e-12."""


def cut(values: Placed, bits: int, factors: Placed = 1.0) -> Placed:
    """Values times factors, in whole units of 2**-bits, cut towards zero so that no norm grows."""
    scaled = values * (factors * (_INSIDE * 2.0**bits))
    return namespace(values).trunc(scaled, out=scaled)


def portions(weights: Placed, count: int = 1) -> Placed:
    """One of `count` equal portions of each record's weight, in whole units and never more."""
    return namespace(weights).trunc(weights * 2.0**BITS / count)


def rounded(values: Placed, bits: int) -> Placed:
    """The nearest whole multiples of 2**-bits."""
    scaled = values * 2.0**bits
    namespace(values).round(scaled, out=scaled)
    scaled *= 2.0**-bits
    return scaled


def round_features(features: Floats) -> None:
    """Clamp features to [-1, 1] and round them, in place, as `coefficients` requires."""
    features[:] = rounded(np.nan_to_num(features, copy=False).clip(-1, 1), FEATURE_BITS)


def coefficients(rows: Floats, feature_bits: int = FEATURE_BITS) -> Floats:
    """Each row rounded just enough that its dot product with rounded features is exact.

    A record's logits then do not depend on its place in a matrix product, or on the other rows.
    """
    _, exponents = np.frexp(np.abs(rows).sum(axis=1, keepdims=True) + _SMALLEST)
    ticks = np.ldexp(1.0, exponents - (52 - feature_bits))
    nearest: Floats = np.rint(rows / ticks) * ticks
    return nearest


def ordered_sum(values: Placed) -> Placed:
    """The sum along the first axis, in an order that depends on that axis's length alone."""
    while (count := len(values)) > 1:
        half = count // 2
        folded = values[:half] + values[half : 2 * half]
        if count % 2:
            folded[0] += values[-1]
        values = folded
    return values[0]


def lengths(columns: Placed) -> Placed:
    """The L2 norm of each column, rounded alike however many columns there are."""
    return namespace(columns).sqrt(ordered_sum(columns * columns))


def exp(values: Placed) -> Placed:
    """The exponential of values that are at most 0, rounded alike in every place.

    A library's exponential has more than one code path, and picks one by the array.
    """
    small: Any = values.clip(min=-700) * 2.0**-_HALVINGS
    result = small / 24
    for term in (1 / 6, 1 / 2, 1):
        result += term
        result *= small
    result += 1
    for _ in range(_HALVINGS):
        result *= result
    return result
