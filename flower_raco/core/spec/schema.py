"""The public description of a table. Encoding needs nothing else, so it learns nothing."""

import encodings
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from encodings.aliases import aliases
from functools import cached_property
from pkgutil import iter_modules
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from flower_raco.core.base.settings import Count, Name, Number, Settings, optional
from flower_raco.core.spec.columns import FORMS, Column, NumberColumn, as_column
from flower_raco.core.spec.inputs import Inputs, OneOrSeveral
from flower_raco.core.spec.parsing import DecimalMark, NumberFormat, Thousands
from flower_raco.core.spec.values import Banding, Bands, Values

MAX_FEATURES = 50_000
MAX_COLUMNS = 2 * MAX_FEATURES
"""The most columns in a file, those that the job ignores included."""
MAX_CLASSES = 1_000
PIECES = 8
"""The equal pieces of a number's range, on each of which its curve is straight.

More would follow a curve more closely, but each is one more parameter with noise of its own.
"""


_CODECS = {m.name for m in iter_modules(encodings.__path__) if not m.name.endswith("_codec")}


def _text_encoding(name: str) -> str:
    """Validate the name of a text encoding.

    Python keeps every name that it is asked for, so a peer's is not looked up unless listed.
    """
    spelt = encodings.normalize_encoding(name).lower()
    if (codec := aliases.get(spelt, spelt)) in _CODECS:
        with suppress(LookupError):
            "a".encode(codec)
            return name
    raise ValueError(f'{name!r} is unknown; try "utf-8", "cp1252" or "utf-16"')


def _date_format(text: str) -> str:
    day = date(2001, 2, 1)
    try:
        readable = datetime.strptime(day.strftime(text), text).year == day.year
    except (ValueError, re.error):
        readable = False
    if not readable:
        raise ValueError('must be a format such as "%d/%m/%Y"')
    return text


Encoding = Annotated[str, AfterValidator(_text_encoding)]
Bound = Annotated[Number, Field(ge=-1e9, le=1e9)]
DateFormat = Annotated[str, Field(max_length=50), AfterValidator(_date_format)]
Header = Annotated[tuple[Name, ...], Field(max_length=MAX_COLUMNS)]
"""The names of a file's columns in order, where the file itself has none."""
AnyColumn = Annotated[SerializeAsAny[Column], BeforeValidator(as_column)]


class Schema(Settings):
    """The `[data]` table of a job."""

    label: Name
    classes: Values = Field((), exclude_if=lambda values: not values or isinstance(values, Bands))
    bands: Banding = optional(())
    """The bands into which the label's number is cut. They are then the `classes` too."""
    range: tuple[Bound, Bound] | None = optional()
    columns: dict[Name, AnyColumn] = Field(default_factory=dict)
    input: OneOrSeveral | None = optional()
    person: Name | None = None
    rows: Annotated[Count, Field(le=10**9)] | None = None
    decimal: DecimalMark = "."
    thousands: Thousands | None = optional()
    encoding: Encoding = "utf-8"
    header: Header = optional(())
    date_format: DateFormat | None = optional()
    drafted: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether the schema was read from private data and not yet compared with public facts."""
    additive: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether numbers and dates have `curves`. A job sets this from its model's kind."""
    with_indicators: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether numbers and dates have `indicators`. A job sets this from `model.indicators`."""
    for_query: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether the records note what each number's cell held, which the queries' sums need."""

    @field_validator("columns", mode="before")
    @classmethod
    def _are_not_too_many(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and len(given) > MAX_COLUMNS:
            raise ValueError(f"there are {len(given):,}, and the limit is {MAX_COLUMNS:,}")
        return given

    @model_validator(mode="after")
    def _takes_its_bands(self) -> Self:
        if self.bands and (self.range or self.classes not in ((), self.bands)):
            raise ValueError("the label's bands are its classes; take out `classes` or `range`")
        vars(self)["classes"] = self.bands or self.classes
        return self

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        NumberFormat.of(self.decimal, self.thousands)
        if self.range and self.classes:
            raise ValueError("give either classes, or a range for regression, not both")
        if self.range and self.range[1] - self.range[0] < 1e-6:
            raise ValueError("range must be [lowest, highest]")
        if not self.range and not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ValueError(
                f"classes must list between 2 and {MAX_CLASSES:,} values; regression takes a range"
            )
        for role, name in (("label", self.label), ("person", self.person)):
            if name in self.columns:
                raise ValueError(f"{name!r} is the {role}; take it out of [data.columns]")
            readers = (entry for entry, column in self.columns.items() if column.source == name)
            if name is not None and not (self.for_query and role == "label"):
                for entry in readers:
                    raise ValueError(f"{entry!r} cannot be from {name!r}, which is the {role}")
        if self.person == self.label:
            raise ValueError("person and label must be different columns")
        if reserved := [name for name in (*self.names, *self.columns) if name.startswith("@")]:
            raise ValueError(f"a column's name cannot start with @, as {reserved[0]!r} does")
        if self.inputs:
            self.inputs.require_usable()
        for name in self.inputs.columns if self.inputs else ():
            others = self.label, self.person, *self.columns, *self.sources.values()
            if name in others or self.read_by_model.count(name) > 1:
                raise ValueError(f"{name!r} is the input, and cannot be another column")
        if self.input and not all(column.categories for column in self.columns.values()):
            raise ValueError("beside an input, columns only define groups, and need categories")
        if not self.read_by_model:
            raise ValueError("columns must declare at least one feature")
        if self.width > MAX_FEATURES:
            raise ValueError(
                f"the columns encode to {self.width:,} features and the limit is "
                f"{MAX_FEATURES:,}; declare fewer categories"
                + (", or use the linear model" if self.curves else "")
            )
        return self

    def as_table(self) -> dict[str, Any]:
        """The keys that have a value, from which to make a changed schema."""
        given = {key: getattr(self, key) for key in type(self).model_fields}
        return {key: value for key, value in given.items() if value not in (None, ())}

    @property
    def number_format(self) -> NumberFormat:
        return NumberFormat.of(self.decimal, self.thousands)

    @property
    def sources(self) -> dict[str, str]:
        """For each entry of `columns`, the table's column that it reads."""
        return {name: column.reads(name) for name, column in self.columns.items()}

    @property
    def names(self) -> list[str]:
        """Every column of a table that training reads."""
        arrays = self.inputs.columns if self.inputs else []
        others = filter(None, [self.person, *arrays])
        return list(dict.fromkeys([self.label, *self.sources.values(), *others]))

    @property
    def inputs(self) -> Inputs | None:
        return Inputs.of(self.input) if self.input else None

    @property
    def read_by_model(self) -> list[str]:
        sources = (column.reads(name) for name, column in self.features.items())
        return self.inputs.columns if self.inputs else list(dict.fromkeys(sources))

    @property
    def features(self) -> dict[str, Column]:
        return {name: c for name, c in self.columns.items() if c.feature and not self.input}

    @property
    def coded(self) -> dict[str, int]:
        """The columns for which a record keeps a code, each with how many codes it has.

        A category's code is its index. For a query, a number's is one of the `FORMS`.
        """
        return {
            name: column.width if column.categories else len(FORMS)
            for name, column in self.columns.items()
            if column.categories or (self.for_query and isinstance(column, NumberColumn))
        }

    @property
    def curves(self) -> list[str]:
        """The columns whose one feature is followed by a hat function for each end of a piece.

        A hat is 1 at its end, and falls to 0 at the next on either side. So at most two are not 0,
        and they add up to 1, unless an indicator stands in for them.
        """
        features = self.features.items() if self.additive else ()
        return [name for name, column in features if isinstance(column, NumberColumn)]

    @property
    def feature_slices(self) -> dict[str, slice]:
        """Where each feature column lies in an encoded row.

        A number's slot holds its own feature, then any hats, and last any indicator.
        """
        slots, start = {}, 0
        for name, column in self.features.items():
            width = column.width
            if isinstance(column, NumberColumn):
                width += (PIECES + 1) * self.additive + self.with_indicators
            slots[name] = slice(start, start + width)
            start += width
        return slots

    def hats_in(self, slot: slice) -> slice:
        """Where the hats lie within a number's slot. A number without a curve has none."""
        return slice(slot.start + 1, slot.stop - self.with_indicators)

    @property
    def indicators(self) -> dict[str, int]:
        """For each number and date, the feature that is 1 if its cell is empty or unreadable.

        The indicator stands in for the value: where it is 1, the rest of the column's slot is 0.
        So it makes no row longer than `radius`.
        """
        slots = self.feature_slices.items() if self.with_indicators else ()
        return {
            name: s.stop - 1 for name, s in slots if isinstance(self.columns[name], NumberColumn)
        }

    @cached_property
    def width(self) -> int:
        """The length of an encoded row, whose last entry is a constant 1."""
        return sum(slot.stop - slot.start for slot in self.feature_slices.values()) + 1

    @cached_property
    def kept(self) -> int:
        """How many features a row keeps: one for a category, two hats of a curve, and the rest."""
        own = sum(1 if column.categories else column.width for column in self.features.values())
        return own + 2 * len(self.curves) + len(self.indicators) + 1

    @cached_property
    def radius(self) -> float:
        """The largest norm of an encoded row."""
        own = sum(column.radius**2 for column in self.features.values())
        return math.sqrt(own + len(self.curves) + 1)

    @property
    def outputs(self) -> int:
        """How many outputs a linear or built-in model has. Two classes need only one logit."""
        return 1 if len(self.classes) <= 2 else len(self.classes)

    @property
    def span(self) -> tuple[float, float]:
        """The range of least squares' targets.

        Two classes are its ends, which makes a score near a logit.
        """
        return self.range or (-2.0, 2.0)


Separator = Literal[",", ";", "\t", "|"]


class FileLayout(Settings):
    separator: Separator = ","
    header_row: Count = 1
    """The row of the header or, with `header`, of the first record."""
    header: Header = ()
    sheet: str | None = None
    encoding: Encoding = "utf-8"
