"""The marks with which a file writes its numbers, as in 1,234.5 or 1 234,5."""

import re
import unicodedata
from typing import Literal, NamedTuple, Self, get_args

DecimalMark = Literal[".", ","]
Thousands = Literal["", ",", ".", " ", "'"]
"""What separates thousands. The empty text says outright that nothing does."""

_GROUPED = {
    mark: re.compile(rf"([-+(]?[1-9]\d{{0,2}})((?:[{mark}]\d\d)*(?:[{mark}]\d{{3}})+)(\D.*)?")
    for mark in filter(None, get_args(Thousands))
}
"""A number's first digits, its groups, and its rest. Groups of two are Indian, as in 12,34,567."""
_TYPOGRAPHIC = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_LONGEST_GROUPED = 100
"""No number with more characters is looked at for groups, so that a long cell takes no time."""


class Marks(NamedTuple):
    decimal: str = "."
    thousands: str = ""

    @classmethod
    def of(cls, decimal: str, thousands: str | None) -> Self:
        """The marks that a job or a site file sets, which must differ."""
        if thousands == decimal:
            other = cls(decimal).swapped.decimal
            raise ValueError(f'with thousands = "{thousands}", set decimal = "{other}" too')
        return cls(decimal, thousands or "")

    @property
    def swapped(self) -> "Marks":
        """The marks under which this decimal mark separates thousands."""
        return Marks("," if self.decimal == "." else ".", self.decimal)

    def ungrouped(self, text: str) -> str:
        """A number's text without its thousands separators. One that is out of place stays."""
        if not self.thousands or len(text) > _LONGEST_GROUPED:
            return text
        if found := _GROUPED[self.thousands].fullmatch(in_ascii(text).strip()):
            return found[1] + found[2].replace(self.thousands, "") + (found[3] or "")
        return text


def in_ascii(text: str) -> str:
    """A number's text with plain digits, spaces and signs in place of typographic ones."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC)


PLAIN = Marks()
EVERY = [Marks(d, t) for t in get_args(Thousands) for d in get_args(DecimalMark) if d != t]
"""All the marks that a file can have, with the plainest first."""
