"""The texts that an exported model takes for a column's categories.

ONNX can look a string up, but cannot trim it, and its operator for letter case depends on the
host's locales. So the usual spellings are listed, each with the category that `predict` gives it.
"""

import math
import unicodedata
from collections.abc import Iterator, Sequence

from flower_raco.data import parsing
from flower_raco.data.marks import PLAIN, Marks
from flower_raco.data.values import Value

_CASES = (str, str.lower, str.upper, str.title, str.capitalize)
_PADDINGS = ("{}", " {}", "{} ", " {} ")
"""A space on either side, as a file with ", " between its cells leaves."""
_DECIMALS = (0, 1, 2)
"""A code is written as 1, as 1.0 once its column has an empty cell, and as 1.00 by a database."""
_TRUTH = {0.0: "false", 1.0: "true"}


def spellings(categories: Sequence[Value], marks: Marks) -> tuple[dict[str, int], int]:
    """The index that `predict` gives each listed text, and the index for all other texts."""
    index_of = parsing.Matcher(categories, marks)
    values = *parsing.MISSING, *(str(value) for value, _ in index_of.listed)
    forms = {form for value in values for form in _forms(value, marks)}
    cased = {case(form) for form in forms for case in _CASES} | {"NaN"}
    found = {text: at for text in sorted(cased) if (at := index_of(text)) != index_of.rest}
    padded = {padding.format(text): at for text, at in found.items() for padding in _PADDINGS}
    return padded, index_of.rest


def _forms(declared: str, marks: Marks) -> Iterator[str]:
    text = declared.strip()
    yield from (declared, text, text.replace("_", " "), text.replace(" ", "_"))
    yield from (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    if math.isfinite(number := parsing.number(text, PLAIN)):
        written = (f"{number:{comma}.{places}f}" for places in _DECIMALS for comma in ("", ","))
        as_marked = str.maketrans({".": marks.decimal, ",": marks.thousands})
        yield from (each.translate(as_marked) for each in (repr(number), *written))
        if number in _TRUTH:
            yield _TRUTH[number]
