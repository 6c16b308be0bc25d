"""Find each text's category in ONNX, by its usual spellings or by a range of codes."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.values import CODE_CHARACTERS, CodeRange, Value
from flower_raco.export.graph import ML, Graph, Name

_CASES = (str, str.lower, str.upper, str.title, str.capitalize)
_PADDINGS = ("{}", " {}", "{} ", " {} ")
"""Formats for a text with or without a space on each side, as in a file delimited by ", "."""
_DECIMALS = (0, 1, 2)
"""The numbers of decimal places with which a numeric category may be written.

It can appear as 1, as 1.0 in a column with empty cells, or as 1.00 from SQL.
"""
_TRUTH = {0.0: "false", 1.0: "true"}
_NOT_LISTED = -1
"""The index of a text that is not the spelling of any single value, until the ranges are tried."""


def codes_of_texts(
    graph: Graph, cells: Name, values: Sequence[Value], number_format: NumberFormat
) -> Name:
    """Add nodes that map each text to its category's index, or to the index for other values.

    Args:
        graph: The graph to add to.
        cells: A tensor of strings, of any shape.
        values: The declared categories.
        number_format: The decimal and thousands separators of numeric categories.

    Returns:
        A tensor of integers, of the same shape.
    """
    ranges, (table, other) = parsing.Matcher(values).ranges, spellings(values, number_format)
    lookup = {"keys_strings": list(table), "values_int64s": list(table.values())}
    default = _NOT_LISTED if ranges else other
    listed = graph.node("LabelEncoder", cells, domain=ML, default_int64=default, **lookup)
    if not ranges:
        return listed
    codes: Name | np.int64 = np.int64(other)
    for wanted, index in reversed(ranges):  # The last test that passes wins.
        matches = graph.node(
            "RegexFullMatch", cells, pattern=_pattern(wanted, number_format.decimal)
        )
        codes = graph.node("Where", matches, np.int64(index), codes)
    return graph.node("Where", graph.node("Equal", listed, _NOT_LISTED), codes, listed)


def in_range(graph: Graph, numbers: Name, codes: CodeRange) -> Name:
    """Return a tensor that tells whether each number is in a range of integers.

    Args:
        graph: The graph to add to.
        numbers: A tensor of doubles.
        codes: The range, whose ends must be integers.
    """
    above = graph.node("GreaterOrEqual", numbers, float(codes.min))
    return graph.node("And", above, graph.node("Less", numbers, float(codes.max) + 1))


def _pattern(codes: CodeRange, decimal: str) -> str:
    """Return a regular expression for the texts in a range of codes."""
    low, high = codes.ends
    if isinstance(low, str):
        heads = _between(low, high, CODE_CHARACTERS) if low != high else re.escape(low)
        if decimal == ",":  # A code that is a number has the file's decimal separator.
            heads = heads.replace(r"\.", r"\.\x2c" if low != high else "[.,]")
        return rf"(?is)\s*'?{heads}.*"
    by_length = (
        _between(str(max(low, 10 ** (n - 1) * (n > 1))), str(min(high, 10**n - 1)), "0123456789")
        for n in range(len(str(low)), len(str(high)) + 1)
    )
    return rf"\s*0*(?:{'|'.join(by_length)})(?:[.{decimal}]\d*)?\s*"


def _between(low: str, high: str, alphabet: str) -> str:
    """Return a regular expression for the texts of one length, from `low` to `high`."""

    def one_of(characters: str) -> str:
        return f"[{re.escape(characters)}]"

    first, last = (end * (len(low) - 1) for end in (alphabet[0], alphabet[-1]))
    start, stop = alphabet.index(low[0]), alphabet.index(high[0])
    if (low[1:], high[1:]) == (first, last):
        return one_of(alphabet[start : stop + 1]) + one_of(alphabet) * len(first)
    if start == stop:
        return one_of(low[0]) + _between(low[1:], high[1:], alphabet)
    parts = [(low, low[0] + last), (high[0] + first, high)]
    if stop - start > 1:
        parts.append((alphabet[start + 1] + first, alphabet[stop - 1] + last))
    return "(?:" + "|".join(_between(*ends, alphabet) for ends in parts) + ")"


def spellings(
    categories: Sequence[Value], number_format: NumberFormat
) -> tuple[dict[str, int], int]:
    """List the usual spellings of some categories, for an exported model to look up.

    ONNX cannot trim a string, and its operator for letter case depends on the host's locales. So
    each spelling is listed with the category that `Run.predict` gives it.

    Args:
        categories: The column's declared categories.
        number_format: The decimal and thousands separators of numeric categories.

    Returns:
        The category index of each spelling, and the index for all other texts.
    """
    index_of = parsing.Matcher(categories, number_format)
    values = *parsing.MISSING, *(str(value) for value, _ in index_of.listed)
    forms = {form for value in values for form in _variants(value, number_format)}
    cased = {case(form) for form in forms for case in _CASES} | {"NaN"}
    found = {text: index_of(text) for text in sorted(cased)}
    if not index_of.ranges:  # Otherwise a range could take a text that the job lists.
        found = {text: index for text, index in found.items() if index != index_of.rest}
    padded = {padding.format(text): index for text, index in found.items() for padding in _PADDINGS}
    return padded, index_of.rest


def _variants(declared: str, number_format: NumberFormat) -> Iterator[str]:
    """Yield a category's variants in spacing, Unicode form and number format."""
    text = declared.strip()
    yield from (declared, text, text.replace("_", " "), text.replace(" ", "_"))
    yield from (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    if math.isfinite(number := parsing.number(text, PLAIN)):
        written = (f"{number:{comma}.{decimals}f}" for decimals in _DECIMALS for comma in ("", ","))
        separators = str.maketrans({".": number_format.decimal, ",": number_format.thousands})
        yield from (each.translate(separators) for each in (repr(number), *written))
        if number in _TRUTH:
            yield _TRUTH[number]
