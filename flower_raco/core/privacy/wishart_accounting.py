"""The privacy cost of releasing a sum of z z^T with Wishart noise, as derived for this project.

Let the noise be variance * G G^T, where G has `dimension` rows and `columns` columns, and let
|z|^2 <= shift * variance. By the matrix determinant lemma, telling whether z was added is as hard
as telling a chi-squared variable from the same variable plus `shift`. That variable has
columns - dimension + 1 degrees of freedom.
"""

import math
from collections.abc import Callable
from typing import Any

import scipy


def wishart_delta(epsilon: float, shift: float, freedom: int) -> float:
    """Return the delta of one Wishart release, for the worse of adding and removing a record.

    A term that underflows only makes the result larger, which is the safe direction.

    Args:
        epsilon: The epsilon at which to state delta.
        shift: The largest squared norm of the vector z whose z z^T a record adds, divided by the
            noise's variance.
        freedom: The degrees of freedom: columns - rows + 1 of the normal matrix G in the noise G
            G^T.
    """
    half = freedom / 2 - 1

    def crossing(loss: float) -> float:
        """Return x - shift, for the x at which the privacy loss crosses epsilon or -epsilon."""
        return shift / math.expm1(min(loss / half, 700))

    def weighted(probability: Any) -> float:
        return math.exp(min(epsilon + math.log(probability), 700)) if probability > 1e-300 else 0.0

    low = crossing(epsilon + shift / 2)
    removing = scipy.special.chdtr(freedom, low + shift) - weighted(
        scipy.special.chdtr(freedom, low)
    )
    if shift <= 2 * epsilon:
        return float(removing)
    high = crossing(shift / 2 - epsilon)
    return float(
        max(
            removing,
            scipy.special.chdtrc(freedom, high)
            - weighted(scipy.special.chdtrc(freedom, high + shift)),
        )
    )


def wishart_epsilon(shift: float, freedom: int, delta: float) -> float:
    """Return the least epsilon of one Wishart release, or inf if it is over 1e5.

    Args:
        shift: The largest squared norm of the vector z whose z z^T a record adds, divided by the
            noise's variance.
        freedom: The degrees of freedom: columns - rows + 1 of the normal matrix G in the noise G
            G^T.
        delta: The delta at which to state epsilon.
    """
    if wishart_delta(1e5, shift, freedom) > delta:
        return math.inf
    return _boundary(lambda epsilon: wishart_delta(epsilon, shift, freedom) <= delta, 1e5, 1e-9)


def largest_shift(epsilon: float, freedom: int, delta: float) -> float:
    """Return the largest shift, and so the least Wishart noise, that is (epsilon, delta)-private.

    Each record adds z z^T to the sum. The shift is the largest |z|^2 over the noise's variance.

    Args:
        epsilon: The budget's epsilon.
        freedom: The degrees of freedom: columns - rows + 1 of the normal matrix G in the noise G
            G^T.
        delta: The budget's delta.
    """
    return _boundary(lambda shift: wishart_delta(epsilon, shift, freedom) <= delta, 1e-30, 1e6)


def _boundary(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Bisect from `inside` towards `outside` for the last point at which `holds` is true.

    The result is always a point at which `holds` is true, so a guarantee stays on its safe side.
    """
    for _ in range(56):
        middle = math.sqrt(inside * outside)
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside
