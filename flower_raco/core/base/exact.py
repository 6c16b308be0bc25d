"""Arithmetic in which no record can change another record's numbers, even by one bit.

How a library rounds a sum or a matrix product depends on the array's shape and on each row's
position, and adding one record changes both. A coordinator can choose a model for which that
rounding decides every record's prediction, which would break the sensitivity bound. So all code
that touches a record uses one of two kinds of arithmetic that are free of this:

- Sums of integers that stay below 2**53 are exact in any order. So each record's terms are
  truncated to fixed point before they are added up.
- Elementwise addition, multiplication, division and square roots round alike at every position.
"""

import math
from typing import Any

import numpy as np

from flower_raco.core.base.arrays import DeviceArray, Floats, namespace

BITS = 32
UNIT = 2.0**-BITS
"""The fixed-point unit. Every sum over records is an integer multiple of it.

A person adds at most 1, which is 2**BITS units, to a coordinate.
"""
MAX_PEOPLE = 10**9
"""The most people over all sites. Below this limit, no total overflows a 64-bit integer."""
MAX_TERMS = 2**20
"""The most records whose terms can be added in double precision with no rounding."""
FEATURE_BITS = 24
"""The fractional bits of a linear model's features. Its coefficients get a double's other bits."""

_SHRINK = 1 - 2.0**-30
"""A factor just below 1, by which `truncate` shrinks values.

It outweighs the rounding errors of a norm and a division, which could otherwise leave a clipped
vector slightly too long.
"""
_MIN_ROW_NORM = 2.0**-200
"""A floor on a row's L1 norm in `coefficients`, so that no product's square underflows."""
_LOG_TERMS = 16
"""The terms of the series in `log`. The next one is below a double's precision."""
_HALVINGS = 12
"""How often `exp` halves its argument. Five series terms are then accurate to about 1e-12."""


def truncate(values: DeviceArray, bits: int, factors: DeviceArray = 1.0) -> DeviceArray:
    """Scale values and truncate them to fixed point, towards zero so that no norm grows.

    Args:
        values: The values to truncate.
        bits: The number of fractional bits to keep.
        factors: What to multiply the values by first, such as their clipping factors.

    Returns:
        Integer-valued floats, in units of 2**-bits.
    """
    scaled = values * (factors * (_SHRINK * 2.0**bits))
    return namespace(values).trunc(scaled, out=scaled)


def weights_in_units(weights: DeviceArray, count: int = 1) -> DeviceArray:
    """Return `weights / count` in fixed-point units, rounded down so that no weight is exceeded.

    Args:
        weights: Each record's weight, at most 1.
        count: The number of equal parts into which a weight is divided.
    """
    is_power_of_two = count & (count - 1) == 0  # Its reciprocal is exact, and a product is faster.
    units = weights * (2.0**BITS / count) if is_power_of_two else weights * 2.0**BITS / count
    return namespace(weights).trunc(units)


def rounded(values: DeviceArray, bits: int) -> DeviceArray:
    """Return values rounded to the nearest multiple of 2**-bits.

    Args:
        values: The values to round.
        bits: The number of fractional bits to keep.
    """
    scaled = values * 2.0**bits
    namespace(values).round(scaled, out=scaled)
    scaled *= 2.0**-bits
    return scaled


def round_features(features: Floats) -> None:
    """Clamp features to [-1, 1] and round them to `FEATURE_BITS`, as `coefficients` requires.

    Args:
        features: The features, which are changed in place. NaN becomes 0.
    """
    features[:] = rounded(np.nan_to_num(features, copy=False).clip(-1, 1), FEATURE_BITS)


def coefficients(rows: Floats, feature_bits: int = FEATURE_BITS) -> Floats:
    """Round a matrix just enough that its products with rounded features are exact.

    A record's logits then depend neither on its position in a matrix product nor on other records.

    Args:
        rows: The matrix, with one row of coefficients for each output.
        feature_bits: The number of fractional bits in the features, which lie within [-1, 1].

    Returns:
        The rounded matrix.
    """
    _, exponents = np.frexp(np.abs(rows).sum(axis=1, keepdims=True) + _MIN_ROW_NORM)
    spacing = np.ldexp(1.0, exponents - (52 - feature_bits))
    nearest: Floats = np.rint(rows / spacing) * spacing
    return nearest


def ordered_sum(values: DeviceArray) -> DeviceArray:
    """Return the sum along the first axis, in an order that depends only on that axis's length.

    Args:
        values: An array whose first axis is not empty.
    """
    while (count := len(values)) > 1:
        half = count // 2
        folded = values[:half] + values[half : 2 * half]
        if count % 2:
            folded[0] += values[-1]
        values = folded
    return values[0]


def lengths(columns: DeviceArray) -> DeviceArray:
    """Return the L2 norm of each column, with rounding that does not depend on the other columns.

    Args:
        columns: A matrix with one column for each record.
    """
    return namespace(columns).sqrt(ordered_sum(columns * columns))


def exp(values: DeviceArray) -> DeviceArray:
    """Return the elementwise exponential, with the same rounding at every position.

    A library's exponential has several code paths that round differently, and chooses between them
    by the array's layout.

    Args:
        values: Numbers that are at most 0.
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


def log(values: DeviceArray) -> DeviceArray:
    """Return the elementwise natural logarithm, with the same rounding at every position.

    Args:
        values: Positive numbers.
    """
    fractions, exponents = namespace(values).frexp(values)
    ratio = (fractions - 1) / (fractions + 1)  # It is at most 1/3 in magnitude.
    series: Any = 0.0
    for power in range(_LOG_TERMS, 0, -1):
        series = series * (ratio * ratio) + 1 / (2 * power - 1)
    return 2 * ratio * series + (0 * fractions + exponents) * math.log(2)
