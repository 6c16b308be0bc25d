"""What every kind of column states about itself."""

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
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import NumberFormat, example_cells
from flower_raco.core.spec.values import Banding, Bands, End, Values, described_values

Parser = Callable[[str, NumberFormat], Any]
"""A function from one cell's text and its file's marks to what the cell means."""


class CellFormat(Protocol):
    """The part of a schema that says how numbers and dates are written."""

    @property
    def number_format(self) -> NumberFormat:
        """The decimal and thousands separators."""

    @property
    def date_format(self) -> str | None:
        """The `strptime` format of dates that are not in ISO 8601."""


class Column(Settings, ABC):
    """One entry of `[data.columns]`.

    The keys here stand in the plan of every kind, since stored plans must keep their digests. A
    kind declares the ones that it uses again, and any others of its own.
    """

    min: End | None = None
    max: End | None = None
    categories: Values = ()
    feature: bool = True
    scale: Literal["linear", "log"] = optional("linear")
    source: Name | None = optional(key="from")
    """The table's column that the entry reads, if that is not the one of its own name."""

    expected: ClassVar[str]
    """What the column's cells should be, as in "a number", for warnings."""
    parsed_type: ClassVar[type] = object
    """The type of the array that holds what `parser` gives. A plain number's is the fastest."""
    radius: ClassVar[float] = 1.0
    """The largest L2 norm of the features that encode one cell."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.categories and (self.min, self.max) != (None, None):
            raise ValueError("give either min and max, or categories, not both")
        if self.scale == "log" and (self.categories or not isinstance(self.min, float | None)):
            raise ValueError("only a number has a scale")
        return self

    def reads(self, name: str) -> str:
        """The table's column that the entry reads, if it stands under this name."""
        return name if self.source is None else self.source

    @classmethod
    @abstractmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        """Whether an entry of `[data.columns]` is meant to be of this kind."""

    @property
    def width(self) -> int:
        """How many features encode one cell."""
        return 1

    @property
    @abstractmethod
    def summary(self) -> str:
        """The column's public values, for an operator who is asked to approve a job."""

    @property
    @abstractmethod
    def extreme(self) -> object:
        """A cell whose features are as long as any, for the audit's made-up records."""

    @abstractmethod
    def parser(self, schema: CellFormat) -> Parser:
        """The function that parses one of the column's cells.

        It sees one cell at a time, which is what keeps one record from changing another.
        """

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        """Which of the parsed cells mean something. By default, the others are NaN."""
        return ~np.isnan(parsed.astype(np.float64))

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        """Fill in `features`, which are zeros with a row for each parsed cell.

        Each must lie within [-1, 1], and depend on its own cell alone, to the last bit. The exact
        sums rest on both. A column with categories is not asked: its rows keep only the index of
        the one feature that is 1.
        """
        raise NotImplementedError


WHOLE, FRACTION, EMPTY = FORMS = range(3)
"""What a number's cell can hold, which its feature does not tell. A query's records note it."""


class NumberColumn(Column):
    """A column of numbers, each clamped to the public bounds and scaled to [-1, 1].

    An empty cell is encoded as 0, the middle. The schema may give the column an indicator of that.
    """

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
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return True

    @property
    def ends(self) -> tuple[float, float]:
        """The bounds, as the numbers that `parser` gives."""
        return cast(tuple[float, float], (self.min, self.max))

    @property
    def summary(self) -> str:
        return f"{self.min} to {self.max}"

    @property
    def extreme(self) -> object:
        return self.max

    def parser(self, schema: CellFormat) -> Parser:
        return parsing.number

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        features[:, 0] = self.features_of(parsed.astype(np.float64))

    def features_of(self, values: Floats) -> Floats:
        ends = np.array(self.ends)
        clamped = np.clip(values, *ends)
        if self.scale == "log":
            clamped, ends = _signed_log(clamped), _signed_log(ends)
        with np.errstate(invalid="ignore"):
            unit = (clamped - ends[0]) / (ends[1] - ends[0])
        features: Floats = np.nan_to_num(2 * unit - 1, nan=0.0).clip(-1, 1)
        return features

    def values_at(self, features: Floats) -> Floats:
        """The numbers that encode to these features."""
        ends = _signed_log(np.array(self.ends)) if self.scale == "log" else self.ends
        values: Floats = np.interp(features, [-1, 1], ends)
        if self.scale == "log":
            values = np.copysign(np.expm1(np.abs(values)), values).clip(*self.ends)
        return values

    def cell_of(self, value: float) -> object:
        """What a cell holds if `parser` gives this number."""
        return value

    def decode(self, features: Floats) -> list[object]:
        """The cells that encode to these features."""
        return list(map(self.cell_of, self.values_at(features).tolist()))


def forms_of(values: Floats) -> Ints:
    """Each parsed number's place among the `FORMS`."""
    return np.select([np.isnan(values), values == np.floor(values)], [EMPTY, WHOLE], FRACTION)


def _signed_log(values: Floats) -> Floats:
    """sign(x) * log(1 + |x|), taken a value at a time so that no record changes another.

    NumPy picks its code for a logarithm by the whole array.
    """
    return np.copysign(np.fromiter(map(math.log1p, np.abs(values)), np.float64), values)


_MOST_SHOWN = 100
"""The most categories that an operator is shown. The job file has them all."""


class CategoryColumn(Column):
    """A column of categories, which can define groups.

    It is encoded one-hot, with an extra slot that empty and undeclared cells share.
    """

    categories: Values = Field((), exclude_if=lambda values: isinstance(values, Bands))
    bands: Banding = optional(())
    """The bands into which a number is cut. They are then the `categories` too."""

    expected: ClassVar[str] = "a declared category"
    parsed_type: ClassVar[type] = np.int64

    @model_validator(mode="after")
    def _takes_its_bands(self) -> Self:
        is_more = self.categories not in ((), self.bands) or (self.min, self.max) != (None, None)
        if self.bands and (is_more or self.scale == "log"):
            raise ValueError(
                "bands stand alone; to read the column twice, add an entry with `from`"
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
        return listing(described_values(self.categories), _MOST_SHOWN)

    @property
    def extreme(self) -> object:
        return example_cells(self.categories)[0]

    def parser(self, schema: CellFormat) -> Parser:
        return parsing.matching(self.categories, schema.number_format)

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return parsed < len(self.categories)


class DateColumn(NumberColumn):
    """A column of dates. Each is read as its day's number, then clamped and scaled as one."""

    expected: ClassVar[str] = "a date"

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return isinstance(given.get("min"), str | date)

    @property
    def ends(self) -> tuple[float, float]:
        return cast(date, self.min).toordinal(), cast(date, self.max).toordinal()

    def parser(self, schema: CellFormat) -> Parser:
        return lambda text, _: parsing.day(text, schema.date_format)

    def cell_of(self, value: float) -> object:
        return date.fromordinal(round(value))


EncoderName = Annotated[str, Field(strict=True, min_length=1, max_length=1_000)]
"""A model's name on the Hugging Face hub, or a folder."""


class Pretrained(Column):
    """A column that encodes to its cell's embedding, of a fixed length. An empty cell is zeros.

    A job may leave out `size` and `digest`, which it then takes from the encoder's files.
    """

    size: Annotated[Count, Field(le=8_192)]
    """How many numbers an embedding has."""
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The digest of the encoder's files. Nobody embeds with any others."""

    takes: ClassVar[str]
    """The key that names the encoder, and says what it takes."""
    radius: ClassVar[float] = 3.0
    """The length of an embedding. It is longer than the constant feature, which would else take
    half of what the survey can tell."""

    @model_validator(mode="after")
    def _is_only_an_encoder(self) -> Self:
        if self.categories or self.min is not None or self.max is not None or self.scale == "log":
            raise ValueError(f"a column with `{self.takes}` has no bounds, scale or categories")
        if not self.feature:
            raise ValueError(f"a column with `{self.takes}` can only be a feature; take it out")
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return cls.takes in given

    @property
    def encoder(self) -> str:
        return str(getattr(self, self.takes))

    @property
    def width(self) -> int:
        return self.size

    @property
    def summary(self) -> str:
        return f"{self.takes} through {self.encoder!r}, digest {self.digest[:12]}"

    def parser(self, schema: CellFormat) -> Parser:
        """A cell's text or path, or nothing. `Embedder` takes it from there."""
        return lambda text, _: "" if parsing.is_missing(text) else text.strip()

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return np.asarray(parsed.any(axis=1))

    def encode(self, parsed: NDArray[Any], features: Floats) -> None:
        np.clip(self.radius * parsed, -1, 1, out=features)


class TextColumn(Pretrained):
    """A column of free text."""

    text: EncoderName

    takes: ClassVar[str] = "text"
    expected: ClassVar[str] = "free text"

    @property
    def extreme(self) -> object:
        return "Every text's embedding is as long as any other's."


class ImageColumn(Pretrained):
    """A column of images, each a path or a file's bytes."""

    image: EncoderName

    takes: ClassVar[str] = "image"
    expected: ClassVar[str] = "an image"

    @property
    def extreme(self) -> object:
        return np.eye(32, dtype=np.uint8) * 255


COLUMNS: dict[str, type[Column]] = {
    "number": NumberColumn,
    "category": CategoryColumn,
    "date": DateColumn,
    "text": TextColumn,
    "image": ImageColumn,
}


def as_column(given: Any) -> Any:
    """The column that a table describes. Anything else is left for pydantic to judge."""
    if not isinstance(given, Mapping):
        return given
    return [kind for kind in COLUMNS.values() if kind.claims(given)][-1].model_validate(given)
