"""The job's `data.input`: arrays that a network takes instead of a table's encoded features."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.base.settings import Count, Name, Settings, optional

MAX_INPUT = 2**22
"""The most numbers in all of one record's arrays."""
MAX_ARRAYS = 16
"""The most arrays in one record."""
_FLOAT32_EXACT = 2**24
"""float32 represents every integer up to this one exactly."""


class Input(Settings):
    """The description of one array that every record has, such as an image or a token sequence."""

    shape: Annotated[tuple[Count, ...], Field(min_length=1, max_length=4)]
    """The shape of one record's array."""
    column: Name = "input"
    """The table column, or the key of a data set's item, that holds the array."""
    pixels: bool = False
    """Whether the entries are integers from 0 to 255, which the model sees divided by 255."""
    vocabulary: Annotated[Count, Field(le=2**31)] | None = None
    """The number of distinct tokens, if the entries are token ids that count from 0."""
    pad: Annotated[int, Field(strict=True, ge=0, lt=_FLOAT32_EXACT)] | None = optional()
    """The value that pads an array whose first axis is too short.

    If it is None, such an array is invalid.
    """

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.pixels and self.vocabulary:
            raise ValueError("give either pixels or a vocabulary, not both")
        if self.pad and self.end and self.pad >= self.end:
            raise ValueError(f"pad must be below {self.end}, like every other entry")
        return self

    @property
    def end(self) -> int | None:
        """The exclusive upper bound on integer entries, or None if the entries are floats."""
        return 256 if self.pixels else self.vocabulary

    @property
    def dtype(self) -> str:
        """The name of the NumPy dtype in which the array is stored."""
        return "uint8" if self.pixels else "int64" if self.vocabulary else "float32"

    def synthetic(self, random: np.random.Generator, count: int) -> NDArray[Any]:
        """Return random valid arrays, stacked along a new first axis. Floats lie within [0, 1).

        Args:
            random: The random generator.
            count: The number of arrays.
        """
        shape = count, *self.shape
        if self.end:
            return random.integers(self.end, size=shape, dtype=self.dtype)
        return random.random(shape, np.float32)


_Several = Annotated[tuple[Input, ...], Field(min_length=1, max_length=MAX_ARRAYS)]


def _one_or_several(given: Any) -> Any:
    """Validate `data.input` as one TOML table or a list of them, whichever was given.

    An error then describes only the form that the user wrote.
    """
    is_list = isinstance(given, list | tuple)
    return TypeAdapter(_Several).validate_python(given) if is_list else Input.model_validate(given)


OneOrSeveral = Annotated[Input | _Several, BeforeValidator(_one_or_several)]


@dataclass(frozen=True)
class Inputs:
    """All of a record's input arrays, and how they are stored as a single array.

    One array is stored as it is. Several are flattened and concatenated.
    """

    arrays: tuple[Input, ...]
    """The description of each array."""
    are_named: bool = False
    """Whether the network takes the arrays as keyword arguments, named after their columns."""

    @classmethod
    def of(cls, given: Input | tuple[Input, ...]) -> Self:
        """Return the inputs that a job declares.

        Args:
            given: The value of `data.input`. The arrays of a list are passed to the network by
                name.
        """
        return cls((given,)) if isinstance(given, Input) else cls(given, are_named=True)

    def require_usable(self) -> None:
        """Check that the arrays can be stored together.

        Raises:
            ValueError: If they are too large, share a column, or mix floats with token ids that
                float32 cannot hold exactly.
        """
        if math.prod(self.shape) > MAX_INPUT:
            raise ValueError(f"one input may hold at most {MAX_INPUT:,} numbers")
        for name in self.columns:
            if self.columns.count(name) > 1:
                raise ValueError(f"input lists the column {name!r} twice; use one for each array")
        if self.dtype == "float32" and any((a.end or 0) > _FLOAT32_EXACT for a in self.arrays):
            raise ValueError(f"beside other inputs, a vocabulary is at most {_FLOAT32_EXACT:,}")

    @property
    def columns(self) -> list[str]:
        """The column of each array."""
        return [array.column for array in self.arrays]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one record's stored array."""
        first, *others = self.arrays
        return (sum(math.prod(each.shape) for each in self.arrays),) if others else first.shape

    @property
    def dtype(self) -> str:
        """The name of the stored array's dtype, which can hold the entries of every input."""
        types = {array.dtype for array in self.arrays}
        return types.pop() if len(types) == 1 else "float32" if "float32" in types else "int64"

    def split_arrays(self, stored: DeviceArray) -> list[DeviceArray]:
        """Split stored arrays into the separate inputs.

        Args:
            stored: The stored arrays of some records, stacked along the first axis.

        Returns:
            One array of shape (records, ...) for each input, as a view where possible.
        """
        if len(self.arrays) == 1:
            return [stored]
        ends = pairwise(accumulate((math.prod(each.shape) for each in self.arrays), initial=0))
        pairs = zip(self.arrays, ends, strict=True)
        return [stored[:, slice(*span)].reshape(len(stored), *each.shape) for each, span in pairs]

    def synthetic(self, random: np.random.Generator, count: int) -> NDArray[Any]:
        """Return the stored arrays of random valid records.

        Args:
            random: The random generator.
            count: The number of records.
        """
        stored = np.empty((count, *self.shape), self.dtype)
        for array, view in zip(self.arrays, self.split_arrays(stored), strict=True):
            view[:] = array.synthetic(random, count)
        return stored
