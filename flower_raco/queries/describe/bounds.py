"""From a number's quantiles to its entry in a job."""

import math

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.data.columns.date import Dated
from flower_raco.data.columns.number import Numeric
from flower_raco.queries.describe.quantiles import Binned

_TAILS = 0.01, 0.003, 0.001
"""The share of cells beyond each bound. Where that leaves no range, the next is tried."""
_QUARTILES = np.array([0.25, 0.75])
_CRAMPED, _ROOMIER = 0.15, 1.5
"""A log scale helps where the middle half of the cells fills less than the first share of the
range, and would fill the second many times as much."""
_LEAST_RANGE = 2.0**-21
"""A range of features below this is one value: sites round them to 2**-24."""


def tightened(own: Numeric, found: Binned, is_whole: bool) -> Numeric | None:
    """The job's entry with bounds that leave out the tails, or None if it seems to be constant."""
    for tail in _TAILS:
        ends = found.quantiles(np.array([tail, 1 - tail]))
        if np.ptp(found.column.features_of(ends)) > _LEAST_RANGE:
            low, high = rounded(ends, ends, 2, is_whole).clip(*own.ends).tolist()
            if low < high:
                break
    else:
        return None
    linear = _between(own, low, high, "linear")
    quartiles = rounded(found.quantiles(_QUARTILES), ends, 6, is_whole)
    if isinstance(own, Dated) or (plain := np.ptp(linear.features_of(quartiles)) / 2) >= _CRAMPED:
        return linear
    # On a log scale each bound needs digits of its own, since a small one matters as much.
    least, most = np.clip(
        [float(f"{end:.2g}") * (abs(end) >= 1) for end in ends], *own.ends
    ).tolist()
    if least >= most:
        return linear
    log = _between(own, least, most, "log")
    is_roomier = np.ptp(log.features_of(quartiles)) / 2 > max(_ROOMIER * plain, _CRAMPED / 2)
    return log if is_roomier else linear


def _between(own: Numeric, low: float, high: float, scale: str) -> Numeric:
    ends = {"min": own.cell_of(low + 0.0), "max": own.cell_of(high + 0.0)}
    return own.model_copy(update=ends | {"scale": scale})


def rounded(values: Floats, ends: Floats, digits: int, is_whole: bool) -> Floats:
    """The values to so many digits of the range between two ends, and to none that they lack."""
    spread = float(np.ptp(ends)) or abs(float(ends[0])) or 1.0
    places = digits - math.ceil(math.log10(spread / 2))
    places = min(places, 0) if is_whole else places
    return np.array([round(value, places) + 0.0 for value in values.tolist()])
