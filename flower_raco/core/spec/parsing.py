"""The marks with which a file writes its numbers, as in 1,234.5 or 1 234,5."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, count, islice
from typing import Literal, NamedTuple, Self, get_args

from flower_raco.core.spec.values import REST, Bands, MergedCategories, Value

DecimalMark = Literal[".", ","]
Thousands = Literal["", ",", ".", " ", "'"]
"""What separates thousands. The empty text says outright that nothing does."""

_GROUPED = {
    mark: re.compile(rf"([-+(]?[1-9]\d{{0,2}})((?:[{mark}]\d\d)*(?:[{mark}]\d{{3}})+)(\D.*)?")
    for mark in filter(None, get_args(Thousands))
}
"""A number's first digits, its groups, and its rest. Groups of two are Indian, as in 12,34,567."""
_TYPOGRAPHIC = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_LONGEST_GROUPED = 100
"""No number with more characters is looked at for groups, so that a long cell takes no time."""


class NumberFormat(NamedTuple):
    decimal: str = "."
    thousands: str = ""

    @classmethod
    def of(cls, decimal: str, thousands: str | None) -> Self:
        """The marks that a job or a site file sets, which must differ."""
        if thousands == decimal:
            other = cls(decimal).swapped.decimal
            raise ValueError(f'with thousands = "{thousands}", set decimal = "{other}" too')
        return cls(decimal, thousands or "")

    @property
    def swapped(self) -> "NumberFormat":
        """The marks under which this decimal mark separates thousands."""
        return NumberFormat("," if self.decimal == "." else ".", self.decimal)

    def ungrouped(self, text: str) -> str:
        """A number's text without its thousands separators. One that is out of place stays."""
        if not self.thousands or len(text) > _LONGEST_GROUPED:
            return text
        if found := _GROUPED[self.thousands].fullmatch(in_ascii(text).strip()):
            return found[1] + found[2].replace(self.thousands, "") + (found[3] or "")
        return text


def in_ascii(text: str) -> str:
    """A number's text with plain digits, spaces and signs in place of typographic ones."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC)


PLAIN = NumberFormat()
EVERY = [NumberFormat(d, t) for t in get_args(Thousands) for d in get_args(DecimalMark) if d != t]
"""All the marks that a file can have, with the plainest first."""


MISSING = frozenset({"", "?", "-", ".", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"})
_TRUTH = {"true": 1.0, "false": 0.0}
_ACCOUNTING = re.compile(r"\((\d+(?:\.\d*)?)\)|(\d+(?:\.\d*)?)-")
"""Negative numbers as bookkeepers write them: (12) or 12-."""

ISO = "%Y-%m-%d"
_DATE_FORMATS = (
    *(ISO, "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
    *(f"%{a}{mark}%{b}{mark}%{year}" for a, b in ("dm", "md") for mark in "/.-" for year in "Yy"),
)


def folded(text: str) -> str:
    """Text without the differences that people do not mean: case, spacing, Unicode forms."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def title_key(text: str) -> str:
    """What two names of one column share. An apostrophe is how a spreadsheet marks text."""
    return folded(text).removeprefix("'")


def is_missing(text: str) -> bool:
    return folded(text) in MISSING


def number(text: str, number_format: NumberFormat) -> float:
    """The cell's number, or NaN."""
    text = number_format.ungrouped(in_ascii(text))
    if number_format.decimal == ",":
        if "." in text:  # It could separate thousands, so its meaning is unclear.
            return math.nan
        text = text.replace(",", ".")
    try:
        return float(text.replace("_", "?"))  # Python would read the code 18_24 as 1824.
    except ValueError:
        if owed := _ACCOUNTING.fullmatch(text.strip()):
            return -float(owed[1] or owed[2])
        return _TRUTH.get(folded(text), math.nan)


def day(text: str, date_format: str | None) -> float:
    """The number of the cell's day, or NaN. ISO dates are never ambiguous, so they always count."""
    for each in dict.fromkeys([date_format or ISO, ISO]):
        if (found := _day_in(text, each)) is not None:
            return found
    return math.nan


def _day_in(text: str, date_format: str) -> int | None:
    with suppress(ValueError, re.error):
        dated = (
            text.strip() if "%H" in date_format else re.sub(r"[T ]\d\d?:\d\d.*", "", text.strip())
        )
        return datetime.strptime(dated, date_format).toordinal()
    return None


def person(text: str, number_format: NumberFormat) -> str | None:
    """Who the row is about. `17` and `17.0` are one person; letter case tells people apart."""
    if is_missing(text):
        return None
    return re.sub(
        rf"^(\d+){re.escape(number_format.decimal)}0*$",
        r"\1",
        number_format.ungrouped(text).strip(),
    )


def matching(
    values: Sequence[Value], number_format: NumberFormat
) -> Callable[[str, NumberFormat], int]:
    """A function from a cell's text and marks to its index among the values.

    A cell that matches none gets the index after the last.
    """
    if isinstance(values, Bands):
        starts = values.starts
        return lambda text, own: _band(number(text, own), starts)
    matchers = {each: Matcher(values, each) for each in {PLAIN, number_format}}
    return lambda text, own: matchers[own](text)


def _band(value: float, starts: Sequence[float]) -> int:
    return bisect_right(starts, value) - 1 if value >= starts[0] else len(starts)


class Matcher:
    """Finds a cell among declared values: by exact text, else by folded text, else by number."""

    def __init__(self, values: Sequence[Value], number_format: NumberFormat = PLAIN) -> None:
        self._marks = number_format
        self.rest = self._extra = len(values)
        """The index that a filled cell gets if it matches no value."""
        self.listed = [(value, index) for index, value in enumerate(values)]
        """Each value that a cell can match, with the index that the cell then gets."""
        if isinstance(values, MergedCategories):
            self.listed = values.listed
            self.rest = self._extra if values.rest is None else values.rest
        readings = [[(key, at) for key in _readings(str(each), PLAIN)] for each, at in self.listed]
        self._lookups = [_unambiguous(pairs) for pairs in zip(*readings, strict=True)]

    def __call__(self, text: str) -> int:
        """The index of the cell's value, or the index after the last if it has none."""
        for lookup, key in zip(self._lookups, _readings(text, self._marks), strict=False):
            if key is not None and key in lookup:
                return lookup[key]
        return self._extra if is_missing(text) else self.rest


def _readings(text: str, number_format: NumberFormat) -> tuple[Hashable, ...]:
    value = number(text, number_format)
    # A leading apostrophe is how spreadsheets, and `predict`, mark a cell as text.
    loose = folded(text).removeprefix("'").removesuffix(".")
    return text.strip(), loose, value if math.isfinite(value) else None


def _unambiguous(pairs: Sequence[tuple[Hashable, int]]) -> dict[Hashable, int]:
    """The keys that lead to only one index."""
    counts = Counter(key for key, _ in set(pairs))
    return {key: index for key, index in pairs if counts[key] == 1}


def example_cells(values: Sequence[Value]) -> list[Value]:
    """For each class or category, a value that a cell of it could hold."""
    if isinstance(values, Bands):
        first, *others = values.starts
        if first == -math.inf:
            above = min(others, default=math.inf)
            first = above - max(1, abs(above) / 10) if math.isfinite(above) else 0.0
        return [int(start) if start.is_integer() else start for start in (first, *others)]
    if isinstance(values, MergedCategories):
        firsts = (next((v for v in own if v != REST), None) for own in values.rules.values())
        return [_of_the_rest(values) if first is None else first for first in firsts]
    return list(values)


def _of_the_rest(values: MergedCategories) -> Value:
    """The name that takes the rest, or another word if that name is a listed value."""
    index_of = Matcher(values)
    words = chain([values[index_of.rest]], (f"other {number}" for number in count(1)))
    return next(word for word in words if index_of(str(word)) == index_of.rest)


def date_formats(counts: Mapping[str, int]) -> list[str]:
    """The formats that read the most of these texts, if that is nearly all of them.

    This looks at a whole column, so it is only for the data's holder.
    """
    sample = dict(islice(counts.items(), 0, None, len(counts) // 2000 + 1))
    first = list(sample)[:10]
    likely = [f for f in _DATE_FORMATS if any(_day_in(text, f) for text in first)]
    read = {f: sum(n for text, n in sample.items() if _day_in(text, f)) for f in likely}
    enough = max([0.95 * sum(sample.values()), *read.values()])
    return [each for each, count in read.items() if count >= enough]
