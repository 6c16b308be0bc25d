"""User-defined constraints, which are written as arithmetic on `rate` and stored as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from flower_raco.constraints.algebra import Inequality, Rate, Scope
from flower_raco.constraints.base import Constraint, OneOrMore
from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.settings import Name, Number, Settings
from flower_raco.core.spec.strata import PREDICTION, SITE, Partition
from flower_raco.core.spec.values import Value

MAX_TERMS = 5_000
"""The most rates that one custom constraint may add up."""

Event = dict[Name, Annotated[tuple[Value, ...], OneOrMore, Field(min_length=1)]]
"""A condition on a record: each named column must have one of the values listed for it."""


class Term(Settings):
    """One weighted rate in a custom constraint: weight * P(of | among).

    Attributes:
        weight: The factor on the rate.
        of: The condition that is counted in the numerator.
        among: The condition that selects the records of the denominator. If empty, all are counted.
    """

    weight: Number = 1.0
    of: Annotated[Event, Field(min_length=1)]
    among: Event = Field(default_factory=dict)

    def __str__(self) -> str:
        among = f" | {_describe(self.among)}" if self.among else ""
        return f"P({_describe(self.of)}{among})"


class Custom(Constraint):
    """A bound on a weighted sum of rates, or on its absolute value.

    Comparing the results of `rate` with `<=` or `>=` creates one of these.

    Attributes:
        terms: The weighted rates that are summed.
        offset: A constant that is added to the sum.
        absolute: Whether the bound applies to the absolute value of the sum.
        floor: Whether the bound is a minimum. Otherwise it is a maximum.
    """

    kind: Literal["custom"] = "custom"
    terms: Annotated[tuple[Term, ...], Field(min_length=1, max_length=MAX_TERMS)]
    offset: Number = 0.0
    absolute: bool = False
    floor: bool = False

    @model_validator(mode="after")
    def _check_satisfiable(self) -> Self:
        if self.absolute and self.floor:
            raise ValueError("an absolute value can have a maximum (<=), but not a minimum (>=)")
        if not any(PREDICTION in {*t.of, *t.among} for t in self.terms if t.weight):
            raise ValueError(f"no rate depends on {PREDICTION!r}, so no model can change it")
        least, most = self.reach
        if not least <= self.bound <= most:
            raise ValueError(f"the bound must be between {least:g} and {most:g}, the sum's range")
        return self

    def __bool__(self) -> bool:
        """Fail, because Python would silently drop one bound of `low <= rate <= high`."""
        raise TypeError(
            "a constraint has one bound; write `low <= rate <= high` as two constraints"
        )

    def named(self, name: str) -> Self:
        """Return a copy of the constraint with a name.

        Args:
            name: What reports will call the constraint.
        """
        return self.model_copy(update={"name": name})

    def for_population(self) -> Self:
        """Return a copy whose bound applies to new records from the same source, as by default."""
        return self.model_copy(update={"on": "population"})

    def for_records(self) -> Self:
        """Return a copy whose bound applies to the training records only."""
        return self.model_copy(update={"on": "records"})

    def for_each(self, *within: str) -> Self:
        """Return a copy whose bound must hold inside each site or category, by setting `within`.

        Args:
            *within: `"@site"`, a categorical column, or several of these.

        Raises:
            UserError: If one of the constraint's rates names such a column too.
        """
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self.checked({**given, "within": within}, "the constraint")

    @property
    def rate_columns(self) -> tuple[str, ...]:
        named = (column for term in self.terms for column in (*term.of, *term.among))
        return tuple(dict.fromkeys(column for column in named if column != PREDICTION))

    def reads(self, label: str) -> bool:
        return label in self.columns

    @property
    def is_floor(self) -> bool:
        return self.floor

    @property
    def metric_name(self) -> str:
        parts = [f"{t.weight:+g} {t}" for t in self.terms] + [f"{self.offset:+g}"]
        text = " ".join(parts).removesuffix(" +0").replace("+1 P", "+ P").replace("-1 P", "- P")
        text = text.lstrip("+ ")
        return f"abs({text})" if self.absolute else text

    @property
    def reach(self) -> tuple[float, float]:
        least = self.offset + sum(min(term.weight, 0) for term in self.terms)
        most = self.offset + sum(max(term.weight, 0) for term in self.terms)
        return (0.0, max(-least, most)) if self.absolute else (least, most)

    def scope(self, partition: Partition) -> Scope:
        events = [event for term in self.terms for event in (term.of, term.among)]
        predicted = dict.fromkeys(value for event in events for value in event.get(PREDICTION, ()))
        return Scope(
            classes=tuple(predicted),
            is_by_site=SITE in self.columns,
            undeclared=partition.undeclared(self.within),
        )

    def inequalities_in(self, partition: Partition) -> Iterator[Inequality]:
        terms = [(term.weight, _rate(term, partition)) for term in self.terms]
        yield Inequality("sum", terms, self.offset)
        if self.absolute:
            yield Inequality("sum", [(-weight, rate) for weight, rate in terms], -self.offset)


@dataclass(frozen=True)
class Sum:
    """A weighted sum of rates, as `rate` returns. Comparing it by `<=` or `>=` gives a constraint.

    Attributes:
        terms: The weighted rates that are summed.
        offset: A constant that is added to the sum.
        absolute: Whether `abs()` was applied, after which no more arithmetic is allowed.
    """

    terms: tuple[Term, ...] = ()
    offset: float = 0.0
    absolute: bool = False

    def __add__(self, other: "Sum | float") -> "Sum":
        other = other if isinstance(other, Sum) else Sum(offset=other)
        return Sum(self._open_terms() + other._open_terms(), self.offset + other.offset)

    def __mul__(self, factor: float) -> "Sum":
        if isinstance(factor, Sum):
            raise UserError("rates can be multiplied by numbers, not by each other")
        terms = (t.model_copy(update={"weight": t.weight * factor}) for t in self._open_terms())
        return Sum(tuple(terms), self.offset * factor)

    def __truediv__(self, divisor: float) -> "Sum":
        if isinstance(divisor, Sum):
            raise UserError("cannot divide by a rate; write `a / b >= 0.8` as `a >= 0.8 * b`")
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
        """Build the constraint for a comparison. Rates on the right side are moved to the left."""
        left, bound = (self - other, 0.0) if isinstance(other, Sum) else (self, other)
        return Custom.checked({**vars(left), "bound": bound, "floor": floor}, "the constraint")

    def _open_terms(self) -> tuple[Term, ...]:
        """Return the weighted rates, for more arithmetic. Raise `UserError` after `abs()`."""
        if self.absolute:
            raise UserError("abs() must stand alone on its side, as in `abs(a - b) <= 0.05`")
        return self.terms


Conditions = Mapping[str, Value | Sequence[Value]]
"""A condition as a user writes it: a dict from each column to one allowed value, or a list."""


def rate(of: Value | Conditions, among: Conditions | None = None) -> Sum:
    """Define the rate P(of | among), from which to build a constraint of your own.

    Rates can be added, subtracted, multiplied or divided by numbers, and passed to `abs()`.
    Comparing the result by `<=` or `>=` with a number or with other rates gives a constraint. Its
    methods `named(name)`, `for_records()` and `for_population()` return a copy that has a name,
    applies to the training records only, or applies to new records (the default).
    `for_each("@site")` returns a copy that must hold inside each site, and also takes columns.

    Args:
        of: The condition to count. It is a dict from a categorical column, the label,
            `"@prediction"` or `"@site"` to a value or a list of values. A class on its own means
            that the model predicts that class.
        among: The condition that selects the records, as a dict of the same form. The default is
            all the records.

    Returns:
        An expression that supports the arithmetic above.

    Raises:
        UserError: If a condition is malformed.

    Examples:
        Select women at least four fifths as often as men:

        >>> from flower_raco import rate
        >>> women = rate("hired", among={"sex": "F"})
        >>> men = rate("hired", among={"sex": "M"})
        >>> constraint = women >= 0.8 * men
        >>> constraint.title
        'P(prediction hired | sex F) -0.8 P(prediction hired | sex M)'

        Set a minimum for the precision among tenants, if the label is a column named `default` that
        says whether a loan went unpaid:

        >>> precision = rate({"default": "yes"}, among={"@prediction": "yes", "housing": "rent"})
        >>> (precision >= 0.7).named("precision for tenants").title
        'precision for tenants'
    """
    event = of if isinstance(of, Mapping) else {PREDICTION: of}
    return Sum((Term.checked({"of": event, "among": among or {}}, "rate"),))


def _rate(term: Term, partition: Partition) -> Rate:
    """Convert a term into a rate: the share of the records matching `among` that match `of`.

    Each condition becomes a mask over the table that counts records by group, label and prediction.
    """

    def mask(event: Event) -> Mask:
        conditions = [partition.where(column, *values) for column, values in event.items()]
        return np.logical_and.reduce([partition.everyone, *conditions])  # type: ignore[no-any-return]

    group = _describe(term.among) or "everyone"
    return Rate(mask(term.of), mask(term.among), f"rate of {_describe(term.of)}", group)


def _describe(event: Event) -> str:
    """Describe a condition for reports, as in "prediction yes, region north or west"."""
    return ", ".join(f"{c.lstrip('@')} {' or '.join(map(str, v))}" for c, v in event.items())
