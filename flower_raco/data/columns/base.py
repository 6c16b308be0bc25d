"""What every kind of column states about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from flower_raco.arrays import Floats, Mask
from flower_raco.data.marks import Marks
from flower_raco.data.values import End, Values
from flower_raco.settings import Name, Settings, optional

if TYPE_CHECKING:
    from flower_raco.data.profile import Profile
    from flower_raco.data.schema import Schema

FEW_VALUES = 20
"""A column of whole numbers with no more distinct values than this is taken for codes."""
RARE = 0.005
"""The share of a column that a draft may leave outside each bound, or in a rare category."""
Parser = Callable[[str, Marks], Any]
"""A function from one cell's text and its file's marks to what the cell means."""


class Unusable(Exception):
    """Why `init` leaves a column out, and any entry for it that the user may choose to put in."""

    def __init__(self, reason: str, proposal: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.proposal = proposal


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

    @classmethod
    @abstractmethod
    def draft(cls, profile: "Profile") -> dict[str, Any] | None:
        """The entry that `init` proposes for a column, or None if that is not of this kind."""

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
    def parser(self, schema: "Schema") -> Parser:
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
