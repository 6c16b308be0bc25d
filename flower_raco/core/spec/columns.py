"""The kinds of column in `[data.columns]`: numbers, categories, lists, dates, text and images.

Each kind says how one cell is parsed and encoded, and how large its features can be. All of that
follows from public settings, and never from the data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sized
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import Count, Name, Settings, optional
from flower_raco.core.spec import parsing, units
from flower_raco.core.spec.parsing import DateFormats, NumberFormat, example_cells
from flower_raco.core.spec.values import (
    Banding,
    Bands,
    NumberOrDate,
    Value,
    Values,
    described_values,
)

Parser = Callable[[str, NumberFormat], Any]
"""A function from one cell's text and its number format to the cell's parsed value."""
Symbol = Annotated[str, Field(strict=True, min_length=1, max_length=20)]
"""A unit, such as "%", or the separator of a list."""
MAX_LISTED, MAX_LIST_LENGTH = 500, 20_000
"""The most different values, and the most characters, in a cell of a list.

A longer list counts as empty, so that no record takes long to read.
"""
MAX_SPECIAL = 20
"""The most special values of one column. Each row stores an indicator for every one."""


class CellFormat(Protocol):
    """The settings of a job's `[data]` section that say how numbers and dates are written."""

    @property
    def number_format(self) -> NumberFormat:
        """The decimal and thousands separators."""

    @property
    def date_format(self) -> DateFormats:
        """The `strptime` formats of dates that are not in ISO 8601."""


class Column(Settings, ABC):
    """The base class for a column's settings: one entry of a job's `[data.columns]`.

    The fields here are serialised for every kind, since stored plans must keep their digests. A
    subclass may redeclare them, and adds its own.
    """

    min: NumberOrDate | None = None
    """The public lower bound of a number or a date."""
    max: NumberOrDate | None = None
    """The public upper bound of a number or a date."""
    categories: Values = ()
    """The declared categories. It is empty for other kinds of column."""
    feature: bool = True
    """Whether the model sees the column. If not, the column can still define groups."""
    scale: Literal["linear", "log"] = optional("linear")
    """Whether a number is scaled linearly, or by sign(x) * log(1 + abs(x))."""
    source: Name | None = optional(key="from")
    """The table column to read, if it differs from the entry's name. Job files call it `from`."""
    unit: Symbol | None = optional()
    """The unit that a number's cells may carry, such as "%", or a unit of time such as "days"."""
    model_output: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether an external model computed the cells. The guarantee then depends on that model."""
    monotone: Literal["increasing", "decreasing"] | None = optional()
    """The only way that the score may move as a number, a date or the declared categories go up."""

    expected: ClassVar[str]
    """What the column's cells should be, such as "a number", for use in warnings."""
    parsed_type: ClassVar[type] = object
    """The dtype of the array of parsed cells. A numeric dtype is faster than `object`."""

    @model_validator(mode="after")
    def _has_compatible_keys(self) -> Self:
        if self.categories and (self.min, self.max) != (None, None):
            raise ValueError("give either min and max, or categories, not both")
        if self.scale == "log" and (self.categories or not isinstance(self.min, float | None)):
            raise ValueError("only a number has a scale")
        if self.unit and not (isinstance(self.min, float) or getattr(self, "bands", None)):
            raise ValueError("only a number, or its bands, has a unit")
        if self.monotone and not isinstance(self, NumberColumn | CategoryColumn):
            raise ValueError("only a number, a date or categories in order can be monotone")
        return self

    def reads(self, name: str) -> str:
        """Return the name of the table column that this entry reads.

        Args:
            name: The entry's own name in `[data.columns]`.
        """
        return name if self.source is None else self.source

    @classmethod
    @abstractmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        """Return whether a column's settings have the keys that select this subclass.

        Args:
            given: One entry of `[data.columns]`, before validation.
        """

    @property
    def width(self) -> int:
        """The number of features that encode one cell."""
        return 1

    @property
    def radius(self) -> float:
        """The largest L2 norm of the features that encode one cell."""
        return 1.0

    @property
    def declared(self) -> tuple[Value, ...]:
        """The values that each have a feature of 0 or 1: the categories, or those of a list."""
        return self.categories

    @property
    @abstractmethod
    def summary(self) -> str:
        """The column's bounds, categories or encoder, for an operator who approves a job."""

    @property
    @abstractmethod
    def extreme(self) -> object:
        """A cell value whose features have the largest norm, for a privacy audit's test records."""

    @abstractmethod
    def parser(self, schema: CellFormat) -> Parser:
        """Return the function that parses one of the column's cells.

        The function sees one cell at a time, so that no record can change how another is read.

        Args:
            schema: How the table writes numbers and dates.
        """

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        """Return a mask of the cells that were parsed successfully.

        Args:
            parsed: The results of `parser`. By default, NaN marks an empty or unreadable cell.
        """
        return ~np.isnan(parsed.astype(np.float64))

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        """Write the features of parsed cells.

        Each feature must lie within [-1, 1] and depend only on its own cell, to the last bit. The
        exact sums rely on both. This is never called for a column with categories, whose rows store
        only the index of their one-hot feature.

        Args:
            parsed: The results of `parser`, one for each row.
            features: Zeros of shape (rows, `width`), to fill in place.
        """
        raise NotImplementedError


WHOLE, FRACTION, FIRST_SPECIAL = range(3)
"""The codes for what a number's cell holds: an integer, a fraction, or the first special value.

The codes of any other special values follow, and the last code is that of an empty cell. The
encoded feature shows none of this, so the records of a query store it.
"""


class NumberColumn(Column):
    """A column of numbers, each clamped to the public bounds and scaled to [-1, 1].

    An empty cell or a special value is encoded as 0, the middle of the range. The schema adds an
    indicator feature for each special value, and may add one that marks empty cells.
    """

    special: Annotated[tuple[NumberOrDate, ...], Field(max_length=MAX_SPECIAL)] = optional(())
    """Values that are codes and not amounts, such as -9 for "not asked", or the date 9999-12-31."""

    expected: ClassVar[str] = "a number"
    parsed_type: ClassVar[type] = np.float64

    @model_validator(mode="after")
    def _has_bounds(self) -> Self:
        if self.min is None or self.max is None:
            raise ValueError("give both min and max, or a list of categories")
        if type(self.min) is not type(self.max):
            raise ValueError("min and max must both be numbers, or both dates")
        if not 0 < self.ends[1] - self.ends[0] < math.inf:
            raise ValueError("min must be below max")
        if any(type(value) is not type(self.min) for value in self.special):
            raise ValueError(f"each special value must be {self.expected}, as min and max are")
        if len(set(self.special)) < len(self.special):
            raise ValueError("a special value is listed twice")
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return True

    @property
    def ends(self) -> tuple[float, float]:
        """The lower and upper bound, in the units that `parser` returns."""
        return cast(tuple[float, float], (self.min, self.max))

    @property
    def parsed_special(self) -> Floats:
        """The special values, in the units that `parser` returns."""
        return np.array(self.special, np.float64)

    @property
    def special_cells(self) -> list[object]:
        """The special values as a table would hold them, so that -9.0 is the integer -9."""
        return [int(v) if isinstance(v, float) and v.is_integer() else v for v in self.special]

    @property
    def summary(self) -> str:
        special = (
            f"; special: {listing(map(str, self.special_cells), MAX_SPECIAL)}"
            if self.special
            else ""
        )
        return f"{self.min} to {self.max} {self.unit or ''}".strip() + special

    @property
    def extreme(self) -> object:
        return self.min if self.max in self.special else self.max

    def parser(self, schema: CellFormat) -> Parser:
        return units.number_parser(self.unit)

    def amounts(self, values: Floats) -> Floats:
        """Return parsed numbers with NaN in place of each special value.

        Args:
            values: Parsed numbers.
        """
        return np.where(np.isin(values, self.parsed_special), np.nan, values)

    def indicators(self, values: Floats) -> Mask:
        """Return whether each cell is each special value, and last whether it is empty.

        Args:
            values: Parsed numbers, with NaN for an empty cell.

        Returns:
            A mask of shape (rows, special values + 1), with at most one True in a row.
        """
        return np.column_stack([values[:, None] == self.parsed_special, np.isnan(values)])

    def codes(self, values: Floats) -> Ints:
        """Return what each cell holds: `WHOLE`, `FRACTION`, or a code from `FIRST_SPECIAL` on.

        Args:
            values: Parsed numbers, with NaN for an empty cell.
        """
        indicators, forms = (
            self.indicators(values),
            np.where(values == np.floor(values), WHOLE, FRACTION),
        )
        return np.where(indicators.any(axis=1), FIRST_SPECIAL + indicators.argmax(axis=1), forms)

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        features[:, 0] = self.features_of(self.amounts(parsed.astype(np.float64)))

    def features_of(self, values: Floats) -> Floats:
        """Return values clamped to the bounds and scaled to [-1, 1].

        Args:
            values: Parsed numbers. NaN becomes 0.
        """
        ends = np.array(self.ends)
        clamped = np.clip(values, *ends)
        if self.scale == "log":
            clamped, ends = _signed_log(clamped), _signed_log(ends)
        with np.errstate(invalid="ignore"):
            fraction = (clamped - ends[0]) / (ends[1] - ends[0])
        features: Floats = np.nan_to_num(2 * fraction - 1, nan=0.0).clip(-1, 1)
        return features

    def values_at(self, features: Floats) -> Floats:
        """Return the parsed numbers that encode to some features. This inverts `features_of`.

        Args:
            features: Values within [-1, 1].
        """
        ends = _signed_log(np.array(self.ends)) if self.scale == "log" else self.ends
        values: Floats = np.interp(features, [-1, 1], ends)
        if self.scale == "log":
            values = np.copysign(np.expm1(np.abs(values)), values).clip(*self.ends)
        return values

    def cell_of(self, value: float) -> object:
        """Return a parsed number as a cell's value again, such as a day's ordinal as a date.

        Args:
            value: A parsed number.
        """
        return value

    def decode(self, features: Floats) -> list[object]:
        """Return the cells, as numbers or dates, that encode to some features.

        Args:
            features: Values within [-1, 1].
        """
        return list(map(self.cell_of, self.values_at(features).tolist()))


def _signed_log(values: Floats) -> Floats:
    """Return sign(x) * log(1 + |x|), one value at a time so that no record affects another.

    NumPy's logarithm chooses its code path, and so its rounding, by the whole array.
    """
    return np.copysign(np.fromiter(map(math.log1p, np.abs(values)), np.float64), values)


_MAX_CATEGORIES_SHOWN = 100
"""The most categories that `summary` lists. The job file has them all."""


class CategoryColumn(Column):
    """A column of categories, which can also define groups.

    It is one-hot encoded, with one extra feature that empty and undeclared cells share.
    """

    categories: Values = Field((), exclude_if=lambda values: isinstance(values, Bands))
    bands: Banding = optional(())
    """Intervals that turn a numeric column into categories. If set, they are the `categories`."""

    expected: ClassVar[str] = "a declared category"
    parsed_type: ClassVar[type] = np.int64

    @model_validator(mode="before")
    @classmethod
    def _has_no_keys_of_other_kinds(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and "special" in given:
            raise ValueError("`special` needs min and max; give the code a category or a band")
        if isinstance(given, Mapping) and "separator" in given:
            raise ValueError("a column of lists has `any_of` in place of `categories`")
        return given

    @model_validator(mode="after")
    def _copy_bands_to_categories(self) -> Self:
        has_other_keys = self.categories not in ((), self.bands) or (self.min, self.max) != (
            None,
            None,
        )
        if self.bands and (has_other_keys or self.scale == "log"):
            raise ValueError(
                "bands cannot be combined with categories, bounds or a scale; to read the column "
                "twice, add an entry with `from`"
            )
        vars(self)["categories"] = self.bands or self.categories
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        listed = given.get("categories", ())
        return "bands" in given or not isinstance(listed, Sized) or len(listed) > 0

    @property
    def width(self) -> int:
        return len(self.categories) + 1

    @property
    def summary(self) -> str:
        unit = f", in {self.unit}" if self.unit else ""
        return listing(described_values(self.categories), _MAX_CATEGORIES_SHOWN) + unit

    @property
    def extreme(self) -> object:
        return example_cells(self.categories)[0]

    def parser(self, schema: CellFormat) -> Parser:
        return parsing.index_parser(
            self.categories, schema.number_format, units.number_parser(self.unit)
        )

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return parsed < len(self.categories)


class ListColumn(Column):
    """A column whose cells each list any number of declared values, as in "aspirin;insulin".

    Each value has a feature that is 1 if the cell lists it. A last feature is 1 if the cell lists
    none of them. The order of a cell's values makes no difference, and nor does a repeat.
    """

    any_of: Values
    """The values that a cell may list. They may be merged, as categories may."""
    separator: Symbol
    """The text between two values in a cell."""
    at_most: Count
    """How many of a cell's values count: the first in the order of `any_of`. It bounds the norm."""

    expected: ClassVar[str] = "a list of declared values"

    @model_validator(mode="after")
    def _has_only_list_keys(self) -> Self:
        if self.categories or self.min is not None or self.max is not None or self.scale == "log":
            raise ValueError("a column with `any_of` has no bounds, scale or categories")
        if self.at_most > MAX_LISTED:
            raise ValueError(f"at_most cannot be more than {MAX_LISTED}")
        if self.at_most > len(self.any_of):
            raise ValueError(f"at_most cannot be more than the {len(self.any_of)} values in any_of")
        for value, _ in parsing.Matcher(self.any_of).listed:
            if parsing.list_items(str(value), self.separator) != [str(value).strip()]:
                raise ValueError(f"{value!r} has the separator in it, or is itself a list")
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return "any_of" in given

    @property
    def width(self) -> int:
        return len(self.any_of) + 1

    @property
    def radius(self) -> float:
        return math.sqrt(self.at_most)

    @property
    def declared(self) -> tuple[Value, ...]:
        return self.any_of

    @property
    def summary(self) -> str:
        values = listing(described_values(self.any_of), _MAX_CATEGORIES_SHOWN)
        return f"up to {self.at_most} of {values}, separated by {self.separator!r}"

    @property
    def extreme(self) -> object:
        return self.separator.join(map(str, example_cells(self.any_of)[:MAX_LISTED]))

    def items_in(self, text: str) -> set[str] | None:
        """Return the different values that a cell lists, or None if the list is too long.

        Args:
            text: The cell's text.
        """
        if len(text) > MAX_LIST_LENGTH:
            return None
        items = set(parsing.list_items(text, self.separator))
        return items if len(items) <= MAX_LISTED else None

    def parser(self, schema: CellFormat) -> Parser:
        """Return a parser that gives the indices of all the declared values that a cell lists.

        Args:
            schema: How the table writes numbers.
        """
        index_of = parsing.index_parser(self.any_of, schema.number_format)
        shared: dict[frozenset[int], frozenset[int]] = {}  # Equal sets take memory only once.

        def indices(text: str, number_format: NumberFormat) -> frozenset[int]:
            items = self.items_in(text) or ()
            found = frozenset(index_of(item, number_format) for item in items) - {len(self.any_of)}
            return shared.setdefault(found, found)

        return indices

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return parsed.astype(bool)

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        for row, indices in enumerate(parsed):
            features[row, sorted(indices)[: self.at_most] or -1] = 1


class DateColumn(NumberColumn):
    """A column of dates. Each is parsed to its day's ordinal, then encoded like a number."""

    expected: ClassVar[str] = "a date"

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return isinstance(given.get("min"), str | date)

    @property
    def ends(self) -> tuple[float, float]:
        return cast(date, self.min).toordinal(), cast(date, self.max).toordinal()

    @property
    def parsed_special(self) -> Floats:
        return np.array([cast(date, day).toordinal() for day in self.special], np.float64)

    def parser(self, schema: CellFormat) -> Parser:
        return lambda text, _: parsing.day(text, schema.date_format)

    def cell_of(self, value: float) -> object:
        return date.fromordinal(round(value))


EncoderName = Annotated[str, Field(strict=True, min_length=1, max_length=1_000)]
"""A model's name on the Hugging Face hub, or the path of its folder."""


class PretrainedColumn(Column):
    """A column whose features are each cell's embedding under a frozen, pretrained encoder.

    An empty cell is encoded as zeros. A job file may leave out `size` and `digest`, which are then
    taken from the encoder's files.
    """

    size: Annotated[Count, Field(le=8_192)]
    """The number of entries in an embedding."""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The digest of the encoder's files. An encoder with any other digest is refused."""

    takes: ClassVar[str]
    """The kind of input, "text" or "image". It is also the key that names the encoder."""

    @model_validator(mode="after")
    def _has_only_encoder_keys(self) -> Self:
        if self.categories or self.min is not None or self.max is not None or self.scale == "log":
            raise ValueError(f"a column with `{self.takes}` has no bounds, scale or categories")
        if not self.feature:
            raise ValueError(f"a column with `{self.takes}` must be a feature; remove the column")
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return cls.takes in given

    @property
    def encoder(self) -> str:
        """The encoder's name, as the job gives it."""
        return str(getattr(self, self.takes))

    @property
    def width(self) -> int:
        return self.size

    @property
    def radius(self) -> float:
        """The norm to which an embedding is scaled.

        At a norm of 1, the constant feature would use half of the preliminary statistics'
        sensitivity.
        """
        return 3.0

    @property
    def summary(self) -> str:
        return f"{self.takes} through {self.encoder!r}, digest {self.digest[:12]}"

    def parser(self, schema: CellFormat) -> Parser:
        """Return a parser that trims a cell's text, and gives "" for a missing value.

        Args:
            schema: Unused, since the text goes to an `Embedder` as it is.
        """
        return lambda text, _: "" if parsing.is_missing(text) else text.strip()

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return np.asarray(parsed.any(axis=1))

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        np.clip(self.radius * parsed, -1, 1, out=features)


class TextColumn(PretrainedColumn):
    """A column of free text."""

    text: EncoderName
    """The text encoder."""
    prefix: Annotated[str, Field(strict=True, max_length=1_000)] | None = optional()
    """The text that the encoder reads before each cell that is not empty, such as "query: ".

    It replaces the encoder's default prompt, if there is one. So "" means no prompt at all.
    """

    takes: ClassVar[str] = "text"
    expected: ClassVar[str] = "free text"

    @property
    def summary(self) -> str:
        prefix = "" if self.prefix is None else f", with the prefix {self.prefix!r}"
        return super().summary + prefix

    @property
    def extreme(self) -> object:
        return "Every text's embedding is as long as any other's."


class ImageColumn(PretrainedColumn):
    """A column of images, each given as a path or as an image file's bytes."""

    image: EncoderName
    """The image encoder."""

    takes: ClassVar[str] = "image"
    expected: ClassVar[str] = "an image"

    @property
    def extreme(self) -> object:
        return np.eye(32, dtype=np.uint8) * 255


COLUMNS: dict[str, type[Column]] = {
    "number": NumberColumn,
    "category": CategoryColumn,
    "list": ListColumn,
    "date": DateColumn,
    "text": TextColumn,
    "image": ImageColumn,
}
"""The class for each type of column. If `claims` is true for several, the last one is used."""


def as_column(given: Any) -> Any:
    """Return the `Column` that an entry of `[data.columns]` describes.

    Args:
        given: The entry. Anything but a mapping is returned unchanged, for pydantic to validate.
    """
    if not isinstance(given, Mapping):
        return given
    return [kind for kind in COLUMNS.values() if kind.claims(given)][-1].model_validate(given)
