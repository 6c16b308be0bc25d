"""What one cell's text means. Each function sees one cell, so no record affects another."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence

from flower_raco.data.schema import Value

MISSING = frozenset({"", "?", "-", ".", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"})
_TRUTH = {"true": 1.0, "false": 0.0}


def folded(text: str) -> str:
    """Text without the differences that people do not mean: case, spacing, Unicode forms."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def is_missing(text: str) -> bool:
    return folded(text) in MISSING


def number(text: str, decimal: str) -> float:
    """The cell's number, or NaN."""
    if decimal == ",":
        if "." in text:  # It could separate thousands, so its meaning is unclear.
            return math.nan
        text = text.replace(",", ".")
    try:
        return float(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _TRUTH.get(folded(text), math.nan)


def person(text: str, decimal: str) -> str | None:
    """Who the row is about. `17` and `17.0` are one person; letter case tells people apart."""
    if is_missing(text):
        return None
    return re.sub(rf"^(\d+){re.escape(decimal)}0*$", r"\1", text.strip())


class Matcher:
    """Finds a cell among declared values: by exact text, else by folded text, else by number."""

    def __init__(self, values: Sequence[Value], decimal: str) -> None:
        self._decimal = decimal
        self._extra = len(values)
        readings = [_readings(str(value), ".") for value in values]
        self._lookups = [_unambiguous(keys) for keys in zip(*readings, strict=True)]

    def __call__(self, text: str) -> int:
        """The index of the cell's value, or the index after the last if it has none."""
        for lookup, key in zip(self._lookups, _readings(text, self._decimal), strict=True):
            if key is not None and key in lookup:
                return lookup[key]
        return self._extra


def _readings(text: str, decimal: str) -> tuple[Hashable, ...]:
    value = number(text, decimal)
    # A leading apostrophe is how spreadsheets, and `predict`, mark a cell as text.
    loose = folded(text).removeprefix("'").removesuffix(".")
    return text.strip(), loose, value if math.isfinite(value) else None


def _unambiguous(keys: Sequence[Hashable]) -> dict[Hashable, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}
