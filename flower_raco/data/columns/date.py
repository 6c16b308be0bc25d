"""A date with public bounds."""

from calendar import monthrange
from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from flower_raco.data import parsing
from flower_raco.data.columns.base import RARE, Parser, Unusable
from flower_raco.data.columns.number import Numeric

if TYPE_CHECKING:
    from flower_raco.data.profile import Profile
    from flower_raco.data.schema import Schema

_QUARTER = 92
"""Dates within fewer days would fill a sliver of whole years, so their draft has whole months."""


class Dated(Numeric):
    """A column of dates. Each is read as its day's number, then clamped and scaled as one."""

    expected: ClassVar[str] = "a date"

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return isinstance(given.get("min"), str | date)

    @classmethod
    def draft(cls, profile: "Profile") -> dict[str, Any] | None:
        if not (formats := profile.date_formats()):
            return None
        if not {profile.date_format, parsing.ISO} & set(formats):
            raise Unusable(f"dates; give --date-format {' or '.join(formats)}")
        ends = np.nanquantile(profile.days(), [RARE, 1 - RARE])
        first, last = (date.fromordinal(int(end)) for end in ends)
        if first == last:
            raise Unusable("constant, or nearly")
        if (last - first).days < _QUARTER:
            month_end = last.replace(day=monthrange(last.year, last.month)[1])
            return {"min": first.replace(day=1), "max": month_end}
        return {"min": date(first.year, 1, 1), "max": date(last.year, 12, 31)}

    @property
    def ends(self) -> tuple[float, float]:
        return cast(date, self.min).toordinal(), cast(date, self.max).toordinal()

    def parser(self, schema: "Schema") -> Parser:
        return lambda text, _: parsing.day(text, schema.date_format)

    def cell_of(self, value: float) -> object:
        return date.fromordinal(round(value))
