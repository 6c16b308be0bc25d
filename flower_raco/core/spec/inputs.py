"""`data.input`: the arrays that a network takes in place of a table's features."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from flower_raco.core.base.arrays import Placed
from flower_raco.core.base.settings import Count, Name, Settings, optional

MAX_INPUT = 2**22
MAX_ARRAYS = 16
_WHOLE_IN_SINGLE = 2**24
"""Single precision holds every whole number up to this one."""


class Input(Settings):
    """One array for each record, such as an image or a sequence."""

    shape: Annotated[tuple[Count, ...], Field(min_length=1, max_length=4)]
    column: Name = "input"
    pixels: bool = False
    """Whether the entries are whole numbers from 0 to 255, which the model sees divided by 255."""
    vocabulary: Annotated[Count, Field(le=2**31)] | None = None
    """For an embedding, the number of tokens. Entries are whole numbers from 0 and below it."""
    pad: Annotated[int, Field(strict=True, ge=0, lt=_WHOLE_IN_SINGLE)] | None = optional()
    """What fills up an array that is too short along its first axis."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.pixels and self.vocabulary:
            raise ValueError("give either pixels or a vocabulary, not both")
        if self.pad and self.end and self.pad >= self.end:
            raise ValueError(f"pad must be below {self.end}, as every entry is")
        return self

    @property
    def end(self) -> int | None:
        """If the entries are whole numbers, the first that is too large."""
        return 256 if self.pixels else self.vocabulary

    @property
    def dtype(self) -> str:
        return "uint8" if self.pixels else "int64" if self.vocabulary else "float32"

    def synthetic(self, random: np.random.Generator, count: int) -> NDArray[Any]:
        """So many arrays that fit. Entries that need not be whole lie between 0 and 1."""
        shape = count, *self.shape
        if self.end:
            return random.integers(self.end, size=shape, dtype=self.dtype)
        return random.random(shape, np.float32)


_Several = Annotated[tuple[Input, ...], Field(min_length=1, max_length=MAX_ARRAYS)]


def _one_or_several(given: Any) -> Any:
    is_list = isinstance(given, list | tuple)
    return TypeAdapter(_Several).validate_python(given) if is_list else Input.model_validate(given)


OneOrSeveral = Annotated[Input | _Several, BeforeValidator(_one_or_several)]


@dataclass(frozen=True)
class Inputs:
    """How a record's arrays are stored as one: as it is, or several flat and end to end."""

    arrays: tuple[Input, ...]
    are_named: bool = False
    """Whether the network takes each by its column's name, as it does those of a list."""

    @classmethod
    def of(cls, given: Input | tuple[Input, ...]) -> Self:
        return cls((given,)) if isinstance(given, Input) else cls(given, are_named=True)

    def require_usable(self) -> None:
        if math.prod(self.shape) > MAX_INPUT:
            raise ValueError(f"one input may hold at most {MAX_INPUT:,} numbers")
        if twice := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise ValueError(f"input lists the column {twice[0]!r} twice; give each its own")
        if self.dtype == "float32" and any((a.end or 0) > _WHOLE_IN_SINGLE for a in self.arrays):
            raise ValueError(f"beside other inputs, a vocabulary is at most {_WHOLE_IN_SINGLE:,}")

    @property
    def columns(self) -> list[str]:
        return [array.column for array in self.arrays]

    @property
    def shape(self) -> tuple[int, ...]:
        first, *others = self.arrays
        return (sum(math.prod(each.shape) for each in self.arrays),) if others else first.shape

    @property
    def dtype(self) -> str:
        types = {array.dtype for array in self.arrays}
        return types.pop() if len(types) == 1 else "float32" if "float32" in types else "int64"

    def apart(self, stored: Placed) -> list[Placed]:
        """Some records' stored arrays as one for each input, which is a view if it can be."""
        if len(self.arrays) == 1:
            return [stored]
        ends = pairwise(accumulate((math.prod(each.shape) for each in self.arrays), initial=0))
        pairs = zip(self.arrays, ends, strict=True)
        return [stored[:, at:end].reshape(len(stored), *each.shape) for each, (at, end) in pairs]

    def synthetic(self, random: np.random.Generator, count: int) -> NDArray[Any]:
        """The stored arrays of so many records that fit."""
        stored = np.empty((count, *self.shape), self.dtype)
        for array, place in zip(self.arrays, self.apart(stored), strict=True):
            place[:] = array.synthetic(random, count)
        return stored
