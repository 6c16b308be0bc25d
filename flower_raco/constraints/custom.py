"""Users' own constraints, written as arithmetic on rates and stored as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from flower_raco.constraints.algebra import Inequality, Rate, Scope
from flower_raco.constraints.named import Constraint, OneOrMore
from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Name, Number, Settings
from flower_raco.core.spec.strata import PREDICTION, SITE, Partition
from flower_raco.core.spec.values import Value

MAX_TERMS = 5_000

Event = dict[Name, Annotated[tuple[Value, ...], OneOrMore, Field(min_length=1)]]
"""The event that each named column has one of its listed values."""


class Term(Settings):
    weight: Number = 1.0
    of: Annotated[Event, Field(min_length=1)]
    among: Event = Field(default_factory=dict)

    def __str__(self) -> str:
        among = f" | {_words(self.among)}" if self.among else ""
        return f"P({_words(self.of)}{among})"


class Custom(Constraint):
    """A bound on a weighted sum of rates, or on its absolute value."""

    kind: Literal["custom"] = "custom"
    terms: Annotated[tuple[Term, ...], Field(min_length=1, max_length=MAX_TERMS)]
    offset: Number = 0.0
    absolute: bool = False
    floor: bool = False

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.absolute and self.floor:
            raise ValueError("an absolute value can have a ceiling, but not a floor")
        if not any(PREDICTION in {*t.of, *t.among} for t in self.terms if t.weight):
            raise ValueError(f"no rate depends on {PREDICTION!r}, so no model can change it")
        least, most = self.reach
        if not least <= self.bound <= most:
            raise ValueError(f"the bound must lie between {least:g} and {most:g}, as the sum does")
        return self

    def __bool__(self) -> bool:
        raise TypeError("write `low <= rate <= high` as two constraints")

    def named(self, name: str) -> Self:
        """The same constraint, with the name that reports will give it."""
        return self.model_copy(update={"name": name})

    def for_population(self) -> Self:
        """The same constraint, on new records from the same source as the training records."""
        return self.model_copy(update={"on": "population"})

    def for_records(self) -> Self:
        """The same constraint, on the training records alone."""
        return self.model_copy(update={"on": "records"})

    @property
    def columns(self) -> tuple[str, ...]:
        named = (column for term in self.terms for column in (*term.of, *term.among))
        return tuple(dict.fromkeys(column for column in named if column != PREDICTION))

    def reads(self, label: str) -> bool:
        return label in self.columns

    @property
    def is_floor(self) -> bool:
        return self.floor

    @property
    def title(self) -> str:
        parts = [f"{t.weight:+g} {t}" for t in self.terms] + [f"{self.offset:+g}"]
        text = " ".join(parts).removesuffix(" +0").replace("+1 P", "+ P").replace("-1 P", "- P")
        text = text.lstrip("+ ")
        return self.name or (f"abs({text})" if self.absolute else text)

    @property
    def reach(self) -> tuple[float, float]:
        least = self.offset + sum(min(term.weight, 0) for term in self.terms)
        most = self.offset + sum(max(term.weight, 0) for term in self.terms)
        return (0.0, max(-least, most)) if self.absolute else (least, most)

    def scope(self, partition: Partition) -> Scope:
        events = [event for term in self.terms for event in (term.of, term.among)]
        predicted = dict.fromkeys(value for event in events for value in event.get(PREDICTION, ()))
        return Scope(classes=tuple(predicted), is_by_site=SITE in self.columns)

    def lines(self, partition: Partition) -> Iterator[Inequality]:
        terms = [(term.weight, _rate(term, partition)) for term in self.terms]
        yield Inequality("sum", terms, self.offset)
        if self.absolute:
            yield Inequality("sum", [(-weight, rate) for weight, rate in terms], -self.offset)


@dataclass(frozen=True)
class Sum:
    """A weighted sum of rates. Comparing it with `<=` or `>=` makes a constraint."""

    terms: tuple[Term, ...] = ()
    offset: float = 0.0
    absolute: bool = False

    def __add__(self, other: "Sum | float") -> "Sum":
        other = other if isinstance(other, Sum) else Sum(offset=other)
        return Sum(self._plain() + other._plain(), self.offset + other.offset)

    def __mul__(self, factor: float) -> "Sum":
        if isinstance(factor, Sum):
            raise UserError("rates can be multiplied by numbers, not by each other")
        terms = (t.model_copy(update={"weight": t.weight * factor}) for t in self._plain())
        return Sum(tuple(terms), self.offset * factor)

    def __truediv__(self, divisor: float) -> "Sum":
        if isinstance(divisor, Sum):
            raise UserError("write `a / b >= 0.8` as `a >= 0.8 * b`")
        return self * (1 / divisor)

    def __neg__(self) -> "Sum":
        return self * -1.0

    def __sub__(self, other: "Sum | float") -> "Sum":
        return self + -other

    def __rsub__(self, other: float) -> "Sum":
        return -self + other

    def __abs__(self) -> "Sum":
        return replace(self, absolute=True)

    def __le__(self, other: "Sum | float") -> Custom:
        return self._bounded(other, floor=False)

    def __ge__(self, other: "Sum | float") -> Custom:
        return self._bounded(other, floor=True)

    __radd__ = __add__
    __rmul__ = __mul__

    def _bounded(self, other: "Sum | float", floor: bool) -> Custom:
        left, bound = (self - other, 0.0) if isinstance(other, Sum) else (self, other)
        return Custom.checked({**vars(left), "bound": bound, "floor": floor}, "the constraint")

    def _plain(self) -> tuple[Term, ...]:
        if self.absolute:
            raise UserError("abs() must stand alone on its side, as in `abs(a - b) <= 0.05`")
        return self.terms


Conditions = Mapping[str, Value | Sequence[Value]]


def rate(of: Value | Conditions, among: Conditions | None = None) -> Sum:
    """How often `of` holds among the records for which `among` holds.

    Each maps columns, the label, `"@prediction"` or `"@site"` to one value or several. A bare
    class stands for predicting it:

        women, men = (rate("hired", among={"sex": sex}) for sex in ("Female", "Male"))
        constraint = women >= 0.8 * men
    """
    event = of if isinstance(of, Mapping) else {PREDICTION: of}
    return Sum((Term.checked({"of": event, "among": among or {}}, "rate"),))


def _rate(term: Term, partition: Partition) -> Rate:
    def mask(event: Event) -> Mask:
        conditions = [partition.where(column, *values) for column, values in event.items()]
        return np.logical_and.reduce([partition.everyone, *conditions])  # type: ignore[no-any-return]

    group = _words(term.among) or "everyone"
    return Rate(mask(term.of), mask(term.among), f"rate of {_words(term.of)}", group)


def _words(event: Event) -> str:
    return ", ".join(f"{c.lstrip('@')} {' or '.join(map(str, v))}" for c, v in event.items())
