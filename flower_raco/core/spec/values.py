"""The values that a job can declare: classes, categories, bands (named intervals) and bounds."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Generic, Self, TypeVar, cast

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, WrapValidator

REST = "*"
"""In merged categories, the wildcard for every non-empty cell that matches no listed value."""

CODE_CHARACTERS = ".0123456789abcdefghijklmnopqrstuvwxyz"
"""The characters of a code in a range such as C00 to D49, in rising order."""

Rule = TypeVar("Rule")


def _text_or_number(value: Any) -> Any:
    """Validate one class or category. A boolean becomes the text "True" or "False"."""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and not value.strip():
        raise ValueError("cannot be empty; empty cells get a feature of their own")
    if isinstance(value, Mapping):
        raise ValueError("a range needs a name, as in { heart = [{ min = 390, max = 459 }] }")
    if not isinstance(value, str | int | float) or value in (math.inf, -math.inf) or value != value:
        raise ValueError("must be text or a finite number")
    return value


Value = Annotated[str | int | float, BeforeValidator(_text_or_number)]


@dataclass(frozen=True)
class CodeRange:
    """The codes from `min` to `max`, with all their subdivisions. Equal texts make a prefix.

    Integers are compared with a cell's number, so 390 to 459 includes 459.9. Texts are compared
    with a cell's first characters, ignoring case, so "I00" to "I99" includes I25.1 and I251.
    """

    min: int | str
    """The first code."""
    max: int | str
    """The last code."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Return a validated range.

        Args:
            given: The range as a job writes it, such as `{ min = 390, max = 459 }`.

        Raises:
            ValueError: If the ends are not two rising integers, or codes of one length.
        """
        low, high = given.get("min"), given.get("max")
        is_valid = type(low) is type(high) is int and 0 <= low <= high < 2**53
        if isinstance(low, str) and isinstance(high, str):
            first, last = low.lower(), high.lower()
            are_codes = first == last or not (first + last).strip(CODE_CHARACTERS)
            is_valid = are_codes and 0 < len(first) == len(last) <= 100 and first <= last
        if not is_valid or len(given) != 2:
            raise ValueError(
                "a range of codes needs a min and a max in rising order: two integers, as in "
                '{ min = 390, max = 459 }, or two codes of one length, as in { min = "C00", max = '
                '"D49" }'
            )
        return cls(given["min"], given["max"])

    @cached_property
    def ends(self) -> tuple[Any, Any]:
        """The first and the last code, in lower case if they are texts."""
        low, high = self.min, self.max
        return (low.lower(), str(high).lower()) if isinstance(low, str) else (low, high)

    def contains(self, text: str, number: float) -> bool:
        """Return whether a cell's code is in the range.

        Args:
            text: The cell's text, trimmed and in lower case.
            number: The cell's number, or NaN.
        """
        low, high = self.ends
        if isinstance(low, int):
            return bool(low <= number < high + 1)
        head = text[: len(low)]
        is_code = len(head) == len(low) and not head.strip(CODE_CHARACTERS)
        return bool(head == low or (is_code and low <= head <= high))

    def __repr__(self) -> str:
        is_prefix = isinstance(self.min, str) and self.min == self.max
        return (
            f"codes that start with {self.min!r}" if is_prefix else f"{self.min!r} to {self.max!r}"
        )


def _value_or_range(given: Any) -> Value | CodeRange:
    """Validate one entry in the list of a merged category."""
    if isinstance(given, Mapping):
        return CodeRange.of(given)
    return given if isinstance(given, CodeRange) else cast(Value, _text_or_number(given))


class Recoded(tuple[Value, ...], Generic[Rule]):
    """A tuple of class or category names, each with a rule for which cells belong to it.

    Only the parsing of cells uses the rules. All other code sees an ordinary tuple of names.
    """

    rules: dict[str, Rule]
    """The rule for each name."""

    def __new__(cls, rules: Mapping[str, Rule]) -> Self:
        names = super().__new__(cls, _distinct(map(_text_or_number, rules)))
        names.rules = dict(rules)
        return names

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.rules,)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.rules == getattr(other, "rules", None)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return repr(self.rules)


class MergedCategories(Recoded[list[Value | CodeRange]]):
    """Categories that each merge cell values or ranges of codes, as in `{ yes = ["Y", "yes"] }`."""

    @classmethod
    def of(cls, given: Any) -> Self:
        """Return validated merged categories.

        Args:
            given: A mapping from each name to its value or list of values, or an existing instance.

        Raises:
            ValueError: If `given` is not a mapping, a list is empty, a range is invalid, or a name
                or value is repeated.
        """
        given = getattr(given, "rules", given)
        if not isinstance(given, Mapping):
            raise ValueError('must be a table of lists, as in { yes = ["Y", "yes"], no = ["N"] }')
        rules = {}
        for name, listed in given.items():
            if not (values := listed if isinstance(listed, list | tuple) else [listed]):
                raise ValueError(f'{name!r} has no values; list some, or "{REST}" for the rest')
            rules[str(name)] = list(map(_value_or_range, values))
        _distinct(map(str, given))
        _distinct(value for values in rules.values() for value in values)
        return cls(rules)

    @property
    def listed(self) -> list[tuple[Value, int]]:
        """Each listed value except the wildcard and the ranges, with the index of its category."""
        entries = ((v, index) for index, values in enumerate(self.rules.values()) for v in values)
        return [(v, index) for v, index in entries if v != REST and not isinstance(v, CodeRange)]

    @property
    def ranges(self) -> list[tuple[CodeRange, int]]:
        """Each range of codes with the index of its category, in the order that they are tried.

        Ranges of texts come before ranges of integers, and a range before any that encloses it.
        """
        entries = ((v, index) for index, values in enumerate(self.rules.values()) for v in values)
        found = [(v, index) for v, index in entries if isinstance(v, CodeRange)]
        found.sort(key=lambda pair: (isinstance(pair[0].min, str), pair[0].ends[1]))
        found.sort(key=lambda pair: (isinstance(pair[0].min, str), pair[0].ends[0]), reverse=True)
        return found

    @property
    def rest(self) -> int | None:
        """The index of the category that has the wildcard `REST`, or None if none has."""
        return next((i for i, values in enumerate(self.rules.values()) if REST in values), None)


class Bands(Recoded[float]):
    """Named intervals of numbers. Each runs from its own start to just below the next start."""

    @classmethod
    def of(cls, given: Any) -> Self:
        """Return validated bands.

        Args:
            given: A mapping from each name to its start, an existing instance, or a list of the cut
                points between bands, which are then named automatically.

        Raises:
            ValueError: If the starts are not numbers in rising order.
        """
        given = getattr(given, "rules", given)
        starts = list(given.values()) if isinstance(given, Mapping) else given
        if not (isinstance(starts, list | tuple) and starts and all(map(_is_band_start, starts))):
            raise ValueError(
                "must give the number at which each band starts, as in { young = 0, old = 65 }, "
                "or list the cuts, as in [25, 65]"
            )
        if not isinstance(given, Mapping):
            cuts = [f"{cut:.15g}" for cut in starts]
            between = [f"{low} to under {high}" for low, high in pairwise(cuts)]
            given = [f"under {cuts[0]}", *between, f"{cuts[-1]} or more"]
            starts = [-math.inf, *starts]
        if any(low >= high for low, high in pairwise(starts)):
            raise ValueError("must be in rising order")
        return cls(dict(zip(_distinct(map(str, given)), map(float, starts), strict=True)))

    @property
    def starts(self) -> list[float]:
        """The lowest number of each band, in rising order."""
        return list(self.rules.values())


def _is_band_start(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and (abs(value) < 1e308 or value in (math.inf, -math.inf))


def _distinct(given: Iterable[Any]) -> tuple[Any, ...]:
    """Return values as a tuple, or raise ValueError if two are equal or have the same text."""
    values = tuple(given)
    for counts in (Counter(values), Counter(str(value).strip() for value in values)):
        for value, count in counts.items():
            if count > 1:
                raise ValueError(f"{value!r} is listed twice")
    return values


def _listed_or_merged(given: Any, as_list: Callable[[Any], Any]) -> tuple[Value, ...]:
    """Validate classes or categories, given as a list or as a mapping from names to values."""
    if isinstance(given, Recoded):
        return given
    return MergedCategories.of(given) if isinstance(given, Mapping) else _distinct(as_list(given))


def _number_or_date(value: Any) -> float | date:
    """Validate a column's bound. Text that starts with an ISO date becomes a date."""
    if isinstance(value, str | date) and re.match(r"\d{4}-\d\d-\d\d", str(value)):
        return date.fromisoformat(str(value)[:10])
    if type(value) is not bool and isinstance(value, int | float) and abs(value) < 1e308:
        return float(value)
    raise ValueError("must be a finite number, or a date such as 2020-12-31")


def described_values(values: tuple[Value, ...]) -> list[str]:
    """Return each class or category as text: its name, then any band's start or merged values.

    Args:
        values: The declared classes or categories.
    """
    if isinstance(values, Bands):
        return [f"{name!r} (from {start:.15g})" for name, start in values.rules.items()]
    if isinstance(values, MergedCategories):
        return [f"{name!r} ({', '.join(map(repr, rule))})" for name, rule in values.rules.items()]
    return list(map(repr, values))


_AS_WRITTEN = PlainSerializer(lambda values: getattr(values, "rules", values))
"""Serialises bands (named intervals) and merged categories as the mapping that a job gives."""
Values = Annotated[tuple[Value, ...], WrapValidator(_listed_or_merged), _AS_WRITTEN]
"""Classes or categories: a list of values, or a mapping from each name to its cell values."""
Banding = Annotated[tuple[Value, ...], PlainValidator(Bands.of), _AS_WRITTEN]
CategoryMerging = Annotated[tuple[Value, ...], PlainValidator(MergedCategories.of), _AS_WRITTEN]
NumberOrDate = Annotated[float | date, BeforeValidator(_number_or_date)]
