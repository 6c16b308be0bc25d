"""The kind of column whose cells are each one of some public categories."""

import re
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from flower_raco.arrays import Floats, Mask
from flower_raco.data import parsing
from flower_raco.data.columns.base import FEW_VALUES, RARE, Column, Parser, Unusable
from flower_raco.errors import listing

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

    expected: ClassVar[str] = "a declared category"
    parsed_type: ClassVar[type] = np.int64

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return not isinstance(listed := given.get("categories", ()), Sized) or len(listed) > 0

    @classmethod
    def draft(cls, profile: "Profile") -> dict[str, Any] | None:
        values = profile.numbers
        if not (values is None or _NAMES_A_PLACE.search(profile.name) or _are_codes(values)):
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
        return listing(map(repr, self.categories), _MOST_SHOWN)

    @property
    def extreme(self) -> object:
        return self.categories[0]

    def parser(self, schema: "Schema") -> Parser:
        return parsing.matching(self.categories, schema.decimal)

    def is_known(self, parsed: NDArray[Any]) -> Mask:
        return parsed < len(self.categories)


def _are_codes(values: Floats) -> bool:
    """Whether numbers are so few and so often repeated that they name categories."""
    count = len(np.unique(values))
    return count == 1 or (not (values % 1).any() and count <= min(FEW_VALUES, len(values) / 5))
