"""Parsing one cell's text as a number, a date, a person's id, a category or a list.

Each parser sees a single cell and public settings, so no record can change how another is read.
"""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain
from typing import Literal, NamedTuple, Self, get_args

from flower_raco.core.spec.values import REST, Bands, CodeRange, MergedCategories, Value

DecimalMark = Literal[".", ","]
Thousands = Literal["", ",", ".", " ", "'"]
"""A thousands separator. The empty string states explicitly that there is none."""

_GROUPED = {
    sep: re.compile(rf"([-+(]?[1-9]\d{{0,2}})((?:[{sep}]\d\d)*(?:[{sep}]\d{{3}})+)(\D.*)?")
    for sep in filter(None, get_args(Thousands))
}
"""For each thousands separator, a pattern for a number's leading digits, groups and remainder.

Groups of two digits are accepted for the Indian style, as in 12,34,567.
"""
_TYPOGRAPHIC = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_MAX_GROUPED_LENGTH = 100
"""Longer cells are not searched for thousands separators, which keeps parsing fast."""


class NumberFormat(NamedTuple):
    """The separators with which a file writes numbers, as in 1,234.5 or 1 234,5."""

    decimal: str = "."
    """The decimal separator."""
    thousands: str = ""
    """The thousands separator, or "" if there is none."""

    @classmethod
    def of(cls, decimal: str, thousands: str | None) -> Self:
        """Return the format that a job or a site file sets.

        Args:
            decimal: The decimal separator.
            thousands: The thousands separator, or None if it is not set.

        Raises:
            ValueError: If the two separators are the same.
        """
        if thousands == decimal:
            other = cls(decimal).swapped.decimal
            raise ValueError(f'with thousands = "{thousands}", set decimal = "{other}" too')
        return cls(decimal, thousands or "")

    @property
    def swapped(self) -> "NumberFormat":
        """The opposite convention, in which this format's decimal separator separates thousands."""
        return NumberFormat("," if self.decimal == "." else ".", self.decimal)

    def without_thousands(self, text: str) -> str:
        """Return a number's text without its thousands separators.

        Args:
            text: A cell's text. If a separator is misplaced, as in "1,5", the text is not changed.
        """
        if not self.thousands or len(text) > _MAX_GROUPED_LENGTH:
            return text
        if found := _GROUPED[self.thousands].fullmatch(_in_ascii(text).strip()):
            return found[1] + found[2].replace(self.thousands, "") + (found[3] or "")
        return text


def _in_ascii(text: str) -> str:
    """Replace the typographic digits, spaces and signs in a number's text with ASCII ones."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC)


PLAIN = NumberFormat()
"""Python's own format: a decimal point, and no thousands separator."""


MISSING = frozenset({"", "?", "-", ".", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"})
"""The texts that mean a missing value, after `normalised_text`."""
_PRINTED_BYTES = re.compile(r"^b'(.*)'$")
"""Matches b'F', which is how pandas saves the bytes that it read from a SAS file."""
_PRINTED_DAYS = re.compile(r"^(\d{1,9}) days?,? (\d\d?):")
"""Matches the days and hours of 2 days 01:05:00, which is how pandas saves 49:05:00."""
_BOOLEANS = {"true": 1.0, "false": 0.0}
_ACCOUNTING = re.compile(r"\((\d+(?:\.\d*)?)\)|(\d+(?:\.\d*)?)-")
"""Matches negative numbers in accounting style: (12) or 12-."""

ISO = "%Y-%m-%d"
DateFormats = str | tuple[str, ...] | None
"""The `strptime` format of a table's dates, or several to try in order."""
_TIME_OF_DAY = re.compile(r"(?: |(?<=\d)[T:])\d\d?:\d\d.*")
_DIGITS = re.compile(r"(\d+)(?:[.,]0+)?")
"""Matches a date such as 20220521, which a column with blanks often stores as 20220521.0."""
_TRIED_CODES = 1_000
"""How many of a range's codes are tried in the search for an example."""
_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+""" + '"'
_BRACKETED = re.compile(rf"""(?:[\[{{]|(\()(?=['"]))((?:{_QUOTED}|[^][{{}}'"])*)(?(1)\)|[]}}])""")
"""Matches a list, a set or a tuple as a programming language writes it."""
_BRACKETED_ITEM = re.compile(rf"""({_QUOTED})|([^\s,'"][^,'"]*)""")
_SPACED_NUMBERS = re.compile(r"\[[-.\d\s]*]")
"""Matches a list of numbers as NumPy writes it, such as [1 2]."""
_ESCAPED = re.compile(r"""\\(?:([\\/'"])|x([0-9a-f]{2})|u([0-9a-fA-F]{4}))""")


def normalised_text(text: str) -> str:
    """Return text normalised for comparison, ignoring case, spacing, underscores and Unicode form.

    Args:
        text: A cell or a column's name.
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def title_key(text: str) -> str:
    """Return the key under which two spellings of a column's name compare equal.

    Args:
        text: The name. A leading apostrophe, with which spreadsheets mark text, is ignored.
    """
    return normalised_text(text).removeprefix("'")


def is_missing(text: str) -> bool:
    """Return whether a cell is empty, or holds a placeholder such as "NA" or "?".

    Args:
        text: The cell's text.
    """
    return normalised_text(text) in MISSING


def number(text: str, number_format: NumberFormat) -> float:
    """Return the number in a cell, or NaN if there is none. "true" and "false" are 1 and 0.

    Args:
        text: The cell's text.
        number_format: The separators with which the cell is written.
    """
    text = number_format.without_thousands(_in_ascii(text))
    if number_format.decimal == ",":
        if "." in text:  # The point could be a thousands separator, so the number is ambiguous.
            return math.nan
        text = text.replace(",", ".")
    try:
        return float(text.replace("_", "?"))  # Python would read the code 18_24 as 1824.
    except ValueError:
        if negative := _ACCOUNTING.fullmatch(text.strip()):
            return -float(negative[1] or negative[2])
        return _BOOLEANS.get(normalised_text(text), math.nan)


def day(text: str, date_format: DateFormats) -> float:
    """Return the ordinal of the date in a cell, as by `date.toordinal`, or NaN if there is none.

    Args:
        text: The cell's text.
        date_format: The formats to try first. ISO dates are unambiguous, so they are always
            accepted too.
    """
    formats = [date_format] if isinstance(date_format, str) else date_format or ()
    for each in dict.fromkeys([*formats, ISO]):
        if (found := day_in_format(text, each)) is not None:
            return found
    return math.nan


def day_in_format(text: str, date_format: str) -> int | None:
    """Return the ordinal of a date that is written in one given format, or else None.

    Args:
        text: The cell's text. A time of day that the format lacks is ignored.
        date_format: The `strptime` format. Without a day, it gives the first of the month.
    """
    with suppress(ValueError, re.error):
        text = text.strip() if "%H" in date_format else _TIME_OF_DAY.sub("", text.strip())
        full = datetime(2001, 2, 1).strftime(date_format)
        if full.isdigit() and (digits := _DIGITS.fullmatch(text)):
            # Without separators every digit is needed, or 202211 would be the 1st of January. Only
            # a leading zero may be lost, when the date is stored as a number.
            text = digits[1].zfill(len(full))
            if len(text) != len(full) or len(digits[1]) + full.startswith("0") < len(full):
                return None
        return datetime.strptime(text, date_format).toordinal()
    return None


def list_items(text: str, separator: str) -> list[str]:
    """Return the values that a cell lists, trimmed.

    Args:
        text: The cell's text. A list as Python, NumPy, JSON or SQL writes it, such as ['a', 'b'],
            is understood whatever the separator.
        separator: The text between two values.
    """
    if _SPACED_NUMBERS.fullmatch(text):
        return text[1:-1].split()
    if not (bracketed := _BRACKETED.fullmatch(text.strip())):
        return [item.strip() for item in text.split(separator)]
    items: list[str] = []
    for quoted, bare in _BRACKETED_ITEM.findall(bracketed[2]):
        unquoted = _ESCAPED.sub(lambda it: it[1] or chr(int(it[2] or it[3], 16)), quoted[1:-1])
        items += [unquoted] if quoted else bare.split(separator)
    return [item.strip() for item in items]


def person(text: str, number_format: NumberFormat) -> str | None:
    """Return the normalised id of the person whom a row is about, or None if it is missing.

    "17" and "17.0" are the same person, but ids that differ in letter case are different people.

    Args:
        text: The cell's text.
        number_format: The separators with which a numeric id is written.
    """
    if is_missing(text):
        return None
    text = number_format.without_thousands(text).strip()
    return re.sub(rf"^(\d+){re.escape(number_format.decimal)}0*$", r"\1", text)


def index_parser(
    values: Sequence[Value],
    number_format: NumberFormat,
    number_in: Callable[[str, NumberFormat], float] = number,
) -> Callable[[str, NumberFormat], int]:
    """Build a parser that finds a cell among declared classes or categories.

    Args:
        values: The declared values, which may be bands or merged categories.
        number_format: The file's separators. The parser accepts these and `PLAIN`.
        number_in: The parser of a cell's number, for bands.

    Returns:
        A function from a cell's text and number format to the index of its value, or to
        `len(values)` if it matches none.
    """
    if isinstance(values, Bands):
        starts = values.starts
        return lambda text, cell_format: _band_index(number_in(text, cell_format), starts)
    matchers = {each: Matcher(values, each) for each in {PLAIN, number_format}}
    return lambda text, cell_format: matchers[cell_format](text)


def _band_index(value: float, starts: Sequence[float]) -> int:
    """Return the index of a value's interval, or `len(starts)` if it is NaN or below them all."""
    return bisect_right(starts, value) - 1 if value >= starts[0] else len(starts)


class Matcher:
    """Finds a cell among declared values: by exact text, else by normalised text, else by number.

    Calling a matcher with a cell's text returns the index of the cell's value. Ranges of codes are
    tried only if no single value matches.

    Args:
        values: The declared values, which may be merged categories.
        number_format: The separators with which the cells are written.
    """

    def __init__(self, values: Sequence[Value], number_format: NumberFormat = PLAIN) -> None:
        self._number_format = number_format
        self.rest = self._empty_index = len(values)
        """The index for a non-empty cell that matches no listed value."""
        self.listed = [(value, index) for index, value in enumerate(values)]
        """Each value that a cell can match, with the index that the cell then gets."""
        self.ranges: list[tuple[CodeRange, int]] = []
        """Each range of codes with its category's index, in the order that they are tried."""
        if isinstance(values, MergedCategories):
            self.listed, self.ranges = values.listed, values.ranges
            self.rest = self._empty_index if values.rest is None else values.rest
        readings = [[(key, i) for key in _lookup_keys(str(each), PLAIN)] for each, i in self.listed]
        self._lookups = [_unambiguous(pairs) for pairs in zip(*readings, strict=True)]

    def __call__(self, text: str) -> int:
        """Return the index of a cell's value, or `len(values)` if it is empty or undeclared."""
        keys = _lookup_keys(text, self._number_format)
        for lookup, key in zip(self._lookups, keys, strict=False):
            if key is not None and key in lookup:
                return lookup[key]
        return self._empty_index if is_missing(text) else self._index_by_range(text)

    def _index_by_range(self, text: str) -> int:
        """Return the index of the first range that has a cell's code, or else `rest`."""
        code = text.strip().lower().removeprefix("'")
        if not math.isnan(number(code, self._number_format)):  # As in 250,01 for the code 250.01.
            code = self._number_format.without_thousands(code).replace(",", ".")
        value = number(code, PLAIN) if code[:1].isdigit() and "e" not in code else math.nan
        return next((i for codes, i in self.ranges if codes.contains(code, value)), self.rest)


def _lookup_keys(text: str, number_format: NumberFormat) -> tuple[Hashable, ...]:
    """Return a cell's exact text, normalised text and number, in the order that they are tried."""
    value = number(text, number_format)
    # A leading apostrophe is how spreadsheets, and `predict`, mark a cell as text.
    loose = normalised_text(text).removeprefix("'").removesuffix(".")
    loose = _PRINTED_BYTES.sub(r"\1", loose).strip()
    loose = _PRINTED_DAYS.sub(lambda it: f"{24 * int(it[1]) + int(it[2])}:", loose)
    return text.strip(), loose, value if math.isfinite(value) else None


def _unambiguous(pairs: Sequence[tuple[Hashable, int]]) -> dict[Hashable, int]:
    """Build a lookup from (key, index) pairs, leaving out any key that has several indices."""
    counts = Counter(key for key, _ in set(pairs))
    return {key: index for key, index in pairs if counts[key] == 1}


def example_cells(values: Sequence[Value]) -> list[Value]:
    """Return, for each class or category, a cell that is parsed as that class or category.

    Args:
        values: The declared values, which may be bands or merged categories.
    """
    if isinstance(values, Bands):
        first, *others = values.starts
        if first == -math.inf:
            above = min(others, default=math.inf)
            first = above - max(1, abs(above) / 10) if math.isfinite(above) else 0.0
        return [int(start) if start.is_integer() else start for start in (first, *others)]
    if isinstance(values, MergedCategories):
        index_of, rules = Matcher(values), enumerate(values.rules.items())
        return [_example_of(name, rule, index, index_of) for index, (name, rule) in rules]
    return list(values)


def _example_of(name: str, rule: list[Value | CodeRange], index: int, index_of: Matcher) -> Value:
    """Return a cell that is parsed as the merged category `index`, or `name` if none is found."""
    candidates: list[Iterable[Value]] = []
    for entry in sorted(rule, key=lambda entry: (entry == REST, isinstance(entry, CodeRange))):
        if not isinstance(entry, CodeRange):
            others = (f"other {number}" for number in range(1, len(index_of.listed) + 2))
            candidates.append(chain([name], others) if entry == REST else [entry])
        elif isinstance(entry.min, int):  # Narrower ranges may have taken some of the codes.
            candidates.append(range(entry.min, int(entry.max) + 1)[:_TRIED_CODES])
        else:
            candidates.append(
                [f"{end}{more}" for more in ("", *"09z") for end in (entry.min, entry.max)]
            )
    return next((cell for cell in chain(*candidates) if index_of(str(cell)) == index), name)
