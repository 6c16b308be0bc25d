"""The kind of column whose cells are each one of some public categories."""

import re
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from flower_raco.arrays import Floats, Mask
from flower_raco.data import parsing
from flower_raco.data.columns.base import FEW_VALUES, RARE, Column, Parser, Unusable
from flower_raco.data.specimens import specimens
from flower_raco.data.values import Banding, Bands, Values, told
from flower_raco.errors import listing
from flower_raco.settings import optional

if TYPE_CHECKING:
    from flower_raco.data.profile import Profile
    from flower_raco.data.schema import Schema

_NAMES_A_PLACE = re.compile(r"\b(zip|zipcode|postcode|postal)\b")
_MOST_SHOWN = 100
"""The most categories that an operator is shown. The job file has them all."""


class Categorical(Column):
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

    @classmethod
    def draft(cls, profile: "Profile") -> dict[str, Any] | None:
        values = profile.numbers
        is_named_so = _NAMES_A_PLACE.search(profile.name) or profile.is_named_as_codes
        if not (values is None or is_named_so or _are_codes(values)):
            return None
        if profile.is_mostly_rare:
            raise Unusable(profile.kind_of_text())
        categories = profile.categories()
        if profile.share_of(categories).max() > 1 - RARE:
            raise Unusable("constant, or nearly")
        return {"categories": categories}

    @property
    def width(self) -> int:
        return len(self.categories) + 1

    @property
    def summary(self) -> str:
        return listing(told(self.categories), _MOST_SHOWN)

    @property
    def extreme(self) -> object:
        return specimens(self.categories)[0]

    def parser(self, schema: "Schema") -> Parser:
        return parsing.matching(self.categories, schema.marks)

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return parsed < len(self.categories)


def _are_codes(values: Floats) -> bool:
    """Whether numbers are so few and so often repeated that they name categories."""
    count = len(np.unique(values))
    return count == 1 or (not (values % 1).any() and count <= min(FEW_VALUES, len(values) / 5))
