"""What it costs to release a sum of z zT with Wishart noise. This was derived for this project.

Let the noise be variance * G G^T, with G of `dimension` rows and `columns` columns, and let
|z|^2 <= shift * variance. By the determinant lemma, adding or removing z is as hard to tell as
chi-squared from chi-squared plus `shift`, at columns - dimension + 1 degrees of freedom.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from scipy.optimize import minimize_scalar
from scipy.special import chdtr, chdtrc

_MOST_FREEDOM = 50_000
_BEYOND = 8


def delta_of(epsilon: float, shift: float, freedom: int) -> float:
    """The delta at this epsilon, for the worse of adding and removing a record.

    A term that underflows only makes it larger.
    """
    half = freedom / 2 - 1

    def crossing(loss: float) -> float:
        """Where the privacy loss crosses epsilon, less the shift."""
        return shift / math.expm1(min(loss / half, 700))

    def weighted(chance: Any) -> float:
        return math.exp(min(epsilon + math.log(chance), 700)) if chance > 1e-300 else 0.0

    low = crossing(epsilon + shift / 2)
    removing = chdtr(freedom, low + shift) - weighted(chdtr(freedom, low))
    if shift <= 2 * epsilon:
        return float(removing)
    high = crossing(shift / 2 - epsilon)
    return float(max(removing, chdtrc(freedom, high) - weighted(chdtrc(freedom, high + shift))))


def wishart_epsilon(shift: float, freedom: int, delta: float) -> float:
    """The least epsilon at which `delta_of` is within delta, or infinity if over 1e5."""
    if delta_of(1e5, shift, freedom) > delta:
        return math.inf
    return _boundary(lambda epsilon: delta_of(epsilon, shift, freedom) <= delta, 1e5, 1e-9)


def largest_shift(epsilon: float, freedom: int, delta: float) -> float:
    """The largest shift, and so the least noise, that is (epsilon, delta)-private."""
    return _boundary(lambda shift: delta_of(epsilon, shift, freedom) <= delta, 1e-30, 1e6)


@lru_cache(maxsize=8)
def calibrate_wishart(epsilon: float, delta: float, dimension: int) -> tuple[int, float]:
    """Choose G's columns and the shift for an (epsilon, delta)-private release.

    Any pair that `delta_of` allows would be as private.

    The noise's mean is a ridge, which the server can subtract. More columns than give the least
    ridge leave smaller swings about it, though with little gain past a few times as many.
    """

    def log_ridge(log_freedom: float) -> float:
        freedom = round(math.exp(log_freedom))
        return math.log((freedom + dimension - 1) / largest_shift(epsilon, freedom, delta))

    bounds = math.log(3), math.log(_MOST_FREEDOM)
    least_ridge = math.exp(minimize_scalar(log_ridge, bounds=bounds, method="bounded").x)
    freedom = min(round(_BEYOND * least_ridge), _MOST_FREEDOM)
    return freedom + dimension - 1, largest_shift(epsilon, freedom, delta) * (1 - 1e-8)


def _boundary(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Bisect between `inside` and `outside` for the last point at which `holds` is true."""
    for _ in range(56):
        middle = math.sqrt(inside * outside)
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside
