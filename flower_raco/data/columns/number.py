"""A number with public bounds."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from flower_raco.arrays import Floats, Ints
from flower_raco.data import parsing
from flower_raco.data.columns.base import FEW_VALUES, RARE, Column, Parser, Unusable

if TYPE_CHECKING:
    from flower_raco.data.profile import Profile
    from flower_raco.data.schema import Schema

_SKEW = 8
"""An amount whose upper bound is so many times its median is drafted on a log scale."""
WHOLE, FRACTION, EMPTY = FORMS = range(3)
"""What a number's cell can hold, which its feature does not tell. A query's records note it."""


class Numeric(Column):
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

    @classmethod
    def draft(cls, profile: "Profile") -> dict[str, Any] | None:
        if (values := profile.numbers) is None:
            return None
        if _are_serial(values):
            raise Unusable("an identifier")
        if profile.mixes_marks:
            raise Unusable(profile.kind_of_figures())
        (low, high), (first, middle) = profile.bounds(), np.quantile(values, [0.1, 0.5])
        if first < 0 or high < 100 or high <= _SKEW * middle:
            return {"min": low, "max": high}
        least = np.quantile(values, RARE)
        low = 10.0 ** math.floor(math.log10(least)) if least >= 1 else 0.0
        return {"min": low, "max": high, "scale": "log"}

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

    def parser(self, schema: "Schema") -> Parser:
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


def _are_serial(values: Floats) -> bool:
    """Whether the values are distinct whole numbers with few gaps, or all of one great length."""
    if (values % 1).any() or not len(np.unique(values)) == len(values) > FEW_VALUES:
        return False
    least, most = int(values.min()), int(values.max())
    same_length = least >= 1e5 and len(str(least)) == len(str(most))
    return most - least < 3 * len(values) or (same_length and len(values) > 1000)
