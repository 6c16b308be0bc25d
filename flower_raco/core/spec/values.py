"""The values that a job can declare: classes and categories, and the ends of a range."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, WrapValidator

REST = "*"
"""Among gathered values, this stands for every filled cell that matches no other."""

Rule = TypeVar("Rule")


def _text_or_number(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and not value.strip():
        raise ValueError("cannot be empty; empty cells have a slot of their own")
    if not isinstance(value, str | int | float) or value in (math.inf, -math.inf) or value != value:
        raise ValueError("must be text or a finite number")
    return value


Value = Annotated[str | int | float, BeforeValidator(_text_or_number)]


class Recoded(tuple[Value, ...], Generic[Rule]):
    """The names of some classes or categories, each with a rule that says which cells it takes.

    To all but the parsing of a cell, they are plain values.
    """

    rules: dict[str, Rule]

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


class MergedCategories(Recoded[list[Value]]):
    """Names, each of which takes the cells that have one of its listed values."""

    @classmethod
    def of(cls, given: Any) -> Self:
        if not isinstance(given := getattr(given, "rules", given), Mapping):
            raise ValueError('must be a table of lists, as in { yes = ["Y", "yes"], no = ["N"] }')
        rules = {}
        for name, listed in given.items():
            if not (values := listed if isinstance(listed, list | tuple) else [listed]):
                raise ValueError(f'{name!r} gathers no value; list some, or "{REST}" for the rest')
            rules[str(name)] = list(map(_text_or_number, values))
        _distinct(map(str, given))
        _distinct(value for values in rules.values() for value in values)
        return cls(rules)

    @property
    def listed(self) -> list[tuple[Value, int]]:
        """Each listed value, with the index of the name that takes it."""
        each = enumerate(self.rules.values())
        return [(value, at) for at, values in each for value in values if value != REST]

    @property
    def rest(self) -> int | None:
        """The index of the name that takes all the rest, if one does."""
        return next((at for at, values in enumerate(self.rules.values()) if REST in values), None)


class Bands(Recoded[float]):
    """Names, each of which takes the numbers from its own start to just below the next one's."""

    @classmethod
    def of(cls, given: Any) -> Self:
        """Bands from a table of their starts, or from a list of the cuts between them."""
        given = getattr(given, "rules", given)
        starts = list(given.values()) if isinstance(given, Mapping) else given
        if not (isinstance(starts, list | tuple) and starts and all(map(_is_a_start, starts))):
            raise ValueError(
                "must give the number at which each starts, as in { young = 0, old = 65 }, or "
                "list the cuts, as in [25, 65]"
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
        return list(self.rules.values())


def _is_a_start(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and (abs(value) < 1e308 or value in (math.inf, -math.inf))


def _distinct(given: Iterable[Any]) -> tuple[Any, ...]:
    values = tuple(given)
    for counts in (Counter(values), Counter(str(value).strip() for value in values)):
        for value, count in counts.items():
            if count > 1:
                raise ValueError(f"{value!r} is listed twice")
    return values


def _listed_or_gathered(given: Any, as_list: Callable[[Any], Any]) -> tuple[Value, ...]:
    if isinstance(given, Recoded):
        return given
    return MergedCategories.of(given) if isinstance(given, Mapping) else _distinct(as_list(given))


def _number_or_date(value: Any) -> float | date:
    if isinstance(value, str | date) and re.match(r"\d{4}-\d\d-\d\d", str(value)):
        return date.fromisoformat(str(value)[:10])
    if type(value) is not bool and isinstance(value, int | float) and abs(value) < 1e308:
        return float(value)
    raise ValueError("must be a finite number, or a date such as 2020-12-31")


def described_values(values: tuple[Value, ...]) -> list[str]:
    """Each class or category in words, with the cells that it takes if it is recoded."""
    if isinstance(values, Bands):
        return [f"{name!r} (from {start:.15g})" for name, start in values.rules.items()]
    if isinstance(values, MergedCategories):
        return [f"{name!r} ({', '.join(map(repr, own))})" for name, own in values.rules.items()]
    return list(map(repr, values))


_AS_WRITTEN = PlainSerializer(lambda values: getattr(values, "rules", values))
Values = Annotated[tuple[Value, ...], WrapValidator(_listed_or_gathered), _AS_WRITTEN]
"""Classes or categories: a list of values, or a table that gathers values under names."""
Banding = Annotated[tuple[Value, ...], PlainValidator(Bands.of), _AS_WRITTEN]
CategoryMerging = Annotated[tuple[Value, ...], PlainValidator(MergedCategories.of), _AS_WRITTEN]
End = Annotated[float | date, BeforeValidator(_number_or_date)]
