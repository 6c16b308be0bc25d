"""The dates and durations of SAS, Stata and SPSS.

These programs store both as plain numbers. Only a column's display format says what they count.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats

Converter = Callable[[Floats], NDArray[Any]]
"""A function from a column's stored numbers to its dates or durations."""

_MILLISECOND, _SECOND, _DAY = 1e3, 1e6, 86_400e6
"""Units of time, in microseconds."""
_MAX_MICROSECONDS = 2**62
"""A longer time, of over 146,000 years, could overflow and so counts as empty."""
_STATA_WEEKS = 52
"""The weeks in each year of Stata. The last one takes the remaining days."""


@dataclass(frozen=True)
class Calendar:
    """How one program stores dates and durations."""

    converters: Mapping[str, Converter]
    """The converter for each pattern of display formats. The first pattern that matches is used."""

    def converter(self, display_format: str) -> Converter | None:
        """Return the function that converts a column, or None if it holds plain numbers.

        Args:
            display_format: The column's format, such as "DATE9" or "%td".
        """
        pairs = self.converters.items()
        return next(
            (each for pattern, each in pairs if re.fullmatch(pattern, display_format)), None
        )


def _durations(unit: float, counts: Floats) -> NDArray[Any]:
    """Convert counts of a unit, which is given in microseconds."""
    possible = np.where(np.abs(counts) < _MAX_MICROSECONDS / unit, counts, np.nan)
    return np.asarray(np.round(possible * unit), "timedelta64[us]")


def _times(origin: str, unit: float, counts: Floats) -> NDArray[Any]:
    """Convert counts of a unit since the start of the day `origin`."""
    return np.asarray(np.datetime64(origin) + _durations(unit, counts))


def _first_days(months: int, counts: Floats) -> NDArray[Any]:
    """Convert counts of periods of some months since 1960, each to its first day."""
    limit = _MAX_MICROSECONDS / (31 * _DAY * months)
    possible = np.where(np.abs(counts) < limit, np.floor(counts), np.nan)
    starts = np.datetime64("1960-01") + (possible * months).astype("timedelta64[M]")
    return np.asarray(starts, "datetime64[us]")


def _first_days_of_weeks(counts: Floats) -> NDArray[Any]:
    """Convert counts of Stata's weeks since 1960, each to its first day."""
    years, weeks = np.divmod(np.floor(counts), _STATA_WEEKS)
    return np.asarray(_first_days(12, years) + _durations(7 * _DAY, weeks))


def _named(*names: str) -> str:
    """Return a pattern for formats of SAS or SPSS, with any width and decimals, as in TIME11.2."""
    return rf"(?i)({'|'.join(names)})\d*\.?\d*"


SAS = Calendar(
    {
        _named(
            "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)",
            "(B|E|IS)8601D[NTXZ]|NLDATM[A-Z]*|EURDFDT",
        ): partial(_times, "1960-01-01", _SECOND),
        _named(
            "(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|DATE|DAY|DOWNAME|JULDAY|JULIAN",
            "MONNAME|MONTH|MONYY|QTRR?|WEEKDAT[EX]|WEEKDAY|WEEK[UVW]|WORDDAT[EX]|YEAR|YYMON",
            "(B|E|IS)8601DA|NLDATE[A-Z]*|EURDF[A-Z]+|MINGUO|NENGO",
        ): partial(_times, "1960-01-01", _DAY),
        _named(
            "TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(B|E|IS)8601(T[MXZ]|LZ)|NLTIM(E|AP)",
        ): partial(_durations, _SECOND),
    }
)
SPSS = Calendar(
    {
        _named("[AEJS]?DATE|DATETIME|YMDHMS|MOYR|QYR|WKYR"): partial(_times, "1582-10-14", _SECOND),
        _named("[DM]?TIME"): partial(_durations, _SECOND),
    }
)
STATA = Calendar(
    {
        r"%-?t?d.*": partial(_times, "1960-01-01", _DAY),
        # Stata has no format for a time of day other than a date and time that shows no date.
        r"%-?t[cC][HhMmSs:.]+(_?[aA]\.?[mM]\.?)?": partial(_durations, _MILLISECOND),
        r"%-?t[cC].*": partial(_times, "1960-01-01", _MILLISECOND),
        r"%-?tw.*": _first_days_of_weeks,
        r"%-?tm.*": partial(_first_days, 1),
        r"%-?tq.*": partial(_first_days, 3),
        r"%-?th.*": partial(_first_days, 6),
    }
)
