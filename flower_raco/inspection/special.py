"""Finding the values in a column that are codes and not amounts, such as -9, 999 or 9999-12-31.

This looks at a whole column, so its results are only for the data's owner.
"""

import re
from datetime import date

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.inspection.findings import RARE

REAL_DAYS = range(date(1900, 1, 2).toordinal(), date(2099, 1, 1).toordinal())
"""The days on which a record's event may lie. Others are placeholders."""
_MAX_SPECIAL = 5
"""The most special values at each end of a column. It takes as many others to show what is far."""
_MIN_REPEATS = 3
"""A value that occurs less often is an outlier and not a code, unless it looks like 999."""
_FAR = 3
"""Repeated numbers are special if they lie this many times as far from the rest as that is wide.

Dates have no long tails, so for them once as far is enough.
"""
_LIKE_A_CODE = re.compile(r"9+[5-8]?|7+|8+|-99+[5-8]?|-77+|-88+|-?99+\.9+")
"""Matches the numbers with which surveys write "refused" or "not asked", such as 77 or -998."""


def split_special(values: Floats, are_days: bool = False) -> tuple[list[float], Floats]:
    """Separate a column's special values from its amounts.

    A few values at one end are special if they repeat and lie far from the rest. Values that look
    like codes need only lie far, or else repeat and stand out by a gap or by their number.

    Args:
        values: The column's finite numbers.
        are_days: Whether the numbers are the ordinals of dates.

    Returns:
        The special values in rising order, and the column's other numbers.
    """
    distinct, counts = np.unique(values, return_counts=True)
    for _ in ("highest", "lowest"):
        for size in range(min(_MAX_SPECIAL, len(distinct) - 2), 0, -1):
            rest, end = distinct[:-size], distinct[-size:]
            gap, repeats = abs(end[0] - rest[-1]), counts[-size:].min() >= _MIN_REPEATS
            if all(int(v) not in REAL_DAYS if are_days else _is_a_code(v, rest) for v in end):
                stands_out = gap > 1 or counts[-1] > max(counts.mean() / 2, RARE * len(values))
                are_special = gap > np.ptp(rest) or (repeats and stands_out)
            else:
                is_far = gap > max((1 if are_days else _FAR) * np.ptp(rest), np.ptp(end))
                are_special = is_far and repeats and len(rest) >= _MAX_SPECIAL
            if are_special:
                distinct, counts = rest, counts[:-size]
                break
        distinct, counts = distinct[::-1], counts[::-1]
    is_amount = np.isin(values, distinct)
    return np.unique(values[~is_amount]).tolist(), values[is_amount]


def _is_a_code(value: float, rest: Floats) -> bool:
    """Return whether a value is 99 or the like beyond all amounts, or -9 below amounts from 0."""
    if value < 0 <= rest.min() and value % 1 == 0:
        return -value > _MAX_SPECIAL or len(rest) > -2 * value  # Not so on a scale of -2 to 2.
    is_beyond = value > rest.max() + 1 if value > 0 else value < rest.min() - 1
    return is_beyond and bool(_LIKE_A_CODE.fullmatch(f"{value:.15g}"))
