"""The privacy cost of releasing a sum of z z^T with Wishart noise, as derived for this project.

Let the noise be variance * G G^T, where G has `dimension` rows and `columns` columns, and let
|z|^2 <= shift * variance. By the matrix determinant lemma, telling whether z was added is as hard
as telling a chi-squared variable from the same variable plus `shift`. That variable has
columns - dimension + 1 degrees of freedom.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from scipy.optimize import minimize_scalar
from scipy.special import chdtr, chdtrc

_MAX_FREEDOM = 50_000
"""The most degrees of freedom that are chosen for Wishart noise. Each costs a column of draws."""
_FREEDOM_FACTOR = 8
"""The chosen degrees of freedom, as a multiple of those at which the noise's mean is smallest."""


def delta_of(epsilon: float, shift: float, freedom: int) -> float:
    """Return the delta of one Wishart release, for the worse of adding and removing a record.

    A term that underflows only makes the result larger, which is the safe direction.

    Args:
        epsilon: The epsilon at which to state delta.
        shift: The largest squared norm of z, divided by the noise's variance.
        freedom: The degrees of freedom: the columns of G minus its rows, plus 1.
    """
    half = freedom / 2 - 1

    def crossing(loss: float) -> float:
        """Return the point at which the privacy loss crosses epsilon, minus the shift."""
        return shift / math.expm1(min(loss / half, 700))

    def weighted(probability: Any) -> float:
        return math.exp(min(epsilon + math.log(probability), 700)) if probability > 1e-300 else 0.0

    low = crossing(epsilon + shift / 2)
    removing = chdtr(freedom, low + shift) - weighted(chdtr(freedom, low))
    if shift <= 2 * epsilon:
        return float(removing)
    high = crossing(shift / 2 - epsilon)
    return float(max(removing, chdtrc(freedom, high) - weighted(chdtrc(freedom, high + shift))))


def wishart_epsilon(shift: float, freedom: int, delta: float) -> float:
    """Return the least epsilon of one Wishart release, or inf if it is over 1e5.

    Args:
        shift: The largest squared norm of z, divided by the noise's variance.
        freedom: The degrees of freedom: the columns of G minus its rows, plus 1.
        delta: The delta at which to state epsilon.
    """
    if delta_of(1e5, shift, freedom) > delta:
        return math.inf
    return _boundary(lambda epsilon: delta_of(epsilon, shift, freedom) <= delta, 1e5, 1e-9)


def largest_shift(epsilon: float, freedom: int, delta: float) -> float:
    """Return the largest shift, and so the least noise, that is (epsilon, delta)-private.

    Args:
        epsilon: The budget's epsilon.
        freedom: The degrees of freedom: the columns of G minus its rows, plus 1.
        delta: The budget's delta.
    """
    return _boundary(lambda shift: delta_of(epsilon, shift, freedom) <= delta, 1e-30, 1e6)


@lru_cache(maxsize=8)
def calibrate_wishart(epsilon: float, delta: float, dimension: int) -> tuple[int, float]:
    """Choose the Wishart noise for an (epsilon, delta)-private release.

    Any pair that `delta_of` allows would be equally private, so the choice affects only accuracy.
    The noise's mean acts as a ridge penalty, which the coordinator can subtract. Some number of
    columns gives the smallest mean. More columns leave less variation around the mean, though with
    little gain beyond a few times as many.

    Args:
        epsilon: The budget's epsilon.
        delta: The budget's delta.
        dimension: The length of z, and so the number of rows of G.

    Returns:
        The number of columns of G, and the shift: the largest |z|^2 over the noise's variance.
    """

    def log_ridge(log_freedom: float) -> float:
        freedom = round(math.exp(log_freedom))
        return math.log((freedom + dimension - 1) / largest_shift(epsilon, freedom, delta))

    bounds = math.log(3), math.log(_MAX_FREEDOM)
    least_ridge = math.exp(minimize_scalar(log_ridge, bounds=bounds, method="bounded").x)
    freedom = min(round(_FREEDOM_FACTOR * least_ridge), _MAX_FREEDOM)
    return freedom + dimension - 1, largest_shift(epsilon, freedom, delta) * (1 - 1e-8)


def _boundary(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Bisect between `inside`, where `holds` is true, and `outside`, for the last such point.

    The result is always a point at which `holds` is true, so a guarantee stays on its safe side.
    """
    for _ in range(56):
        middle = math.sqrt(inside * outside)
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside
