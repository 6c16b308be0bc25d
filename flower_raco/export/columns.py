"""Encode a table's raw columns in ONNX as `Run.predict` does, and apply a dense layer to them."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import cast

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import CategoryColumn, Column, DateColumn, NumberColumn
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.core.spec.values import Bands, Value
from flower_raco.export.graph import ML, Graph, Name

_CASES = (str, str.lower, str.upper, str.title, str.capitalize)
_PADDINGS = ("{}", " {}", "{} ", " {} ")
"""Formats for a text with or without a space on each side, as in a file delimited by ", "."""
_DECIMALS = (0, 1, 2)
"""The numbers of decimal places with which a numeric category may be written.

It can appear as 1, as 1.0 in a column with empty cells, or as 1.00 from SQL.
"""
_TRUTH = {0.0: "false", 1.0: "true"}
_EPOCH = float(date(1970, 1, 1).toordinal())
"""The ordinal of 1970-01-01. Date inputs count days from it, as in NumPy, Arrow and Parquet."""


def weighted_sums(
    graph: Graph, schema: Schema, inputs: Mapping[str, str], weight: Floats, bias: Floats
) -> Name:
    """Declare an input for each column, and apply a dense layer to the columns' features.

    A categorical column's weights are looked up by the category's index, so the graph never holds a
    one-hot encoding.

    Args:
        graph: The graph to add to.
        schema: The job's description of the data.
        inputs: The name of the graph's input for each column.
        weight: The layer's weights, with shape (outputs, features).
        bias: The layer's bias for each output.

    Returns:
        The layer's result, as doubles of shape [n, outputs].

    Raises:
        UserError: If a column cannot be exported.
    """
    total: Name | Floats = bias
    slices, curves, indicators = schema.feature_slices, set(schema.curves), schema.indicators
    declared = {
        source: (graph.input(inputs[source], dtype), dtype)
        for source, dtype in _types_of_inputs(schema).items()
    }
    for name, column in schema.features.items():
        weights, (cells, dtype) = weight.T[slices[name]], declared[column.reads(name)]
        if isinstance(column, NumberColumn):
            feature = _feature(graph, cells, column)
            features = _with_hats(graph, feature) if name in curves else feature
            if name in indicators:
                of_value = graph.node("MatMul", features, weights[:-1])
                is_known = graph.reshaped(_is_known(graph, cells), 1)
                term = graph.node("Where", is_known, of_value, weights[-1])
            else:
                term = graph.node("MatMul", features, weights)
        elif dtype is object:
            term = graph.node(
                "Gather", weights, _codes_of_texts(graph, cells, column, schema.number_format)
            )
        else:
            term = graph.node("Gather", weights, _codes_of_numbers(graph, cells, column))
        total = graph.node("Add", total, term)
    assert isinstance(total, Name)  # A schema has at least one feature.
    return total


def _types_of_inputs(schema: Schema) -> dict[str, type]:
    """Choose each column's ONNX input type: string if it is only categorical, or else double."""
    readings: dict[str, set[type]] = {source: set() for source in schema.read_by_model}
    for name, column in schema.features.items():
        # Types are compared exactly, since a subclass may encode in another way.
        if type(column) not in (CategoryColumn, NumberColumn, DateColumn):
            raise UserError(
                f"cannot export the column {name!r}, whose kind is {type(column).__name__}; "
                "only numbers, dates and categories export, so use `Run.encode` and `Run.module`"
            )
        is_banded = isinstance(column.categories, Bands)
        readings[column.reads(name)].add(NumberColumn if is_banded else type(column))
    for source, kinds in readings.items():
        if DateColumn in kinds and len(kinds) > 1:
            raise UserError(f"cannot export {source!r}: it is used as a date and as another type")
    return {n: object if kinds == {CategoryColumn} else np.float64 for n, kinds in readings.items()}


def _codes_of_texts(graph: Graph, cells: Name, column: Column, number_format: NumberFormat) -> Name:
    """Add nodes that map each text to its category's index, or to the index for other values."""
    table, other = spellings(column.categories, number_format)
    lookup = {"keys_strings": list(table), "values_int64s": list(table.values())}
    return graph.node("LabelEncoder", cells, domain=ML, default_int64=other, **lookup)


def _codes_of_numbers(graph: Graph, cells: Name, column: Column) -> Name:
    """Add nodes that map each number to the index of its band (an interval) or its category.

    A number that has neither gets the index after the last one.
    """
    values = column.categories
    codes: Name | np.int64 = np.int64(len(values))
    if isinstance(values, Bands):
        tests = [("GreaterOrEqual", start, index) for index, start in enumerate(values.starts)]
    else:
        index_of = parsing.Matcher(values)
        numbers = [parsing.number(str(value), PLAIN) for value, _ in index_of.listed]
        if not np.isfinite(numbers).all():
            raise UserError(
                f"cannot export the categories {column.summary}, since the job also reads their "
                "column as a number, which makes its input numeric, and they are not all numbers"
            )
        tests = [("GreaterOrEqual", -np.inf, index_of.rest)]
        tests += [("Equal", number, index_of(repr(number))) for number in numbers]
    for test, number, index in tests:  # NaN passes no test. The last test that passes wins.
        codes = graph.node("Where", graph.node(test, cells, number), np.int64(index), codes)
    return cast(Name, codes)


def _feature(graph: Graph, cells: Name, column: NumberColumn) -> Name:
    """Add nodes that clip a number or date to its column's range, and scale it to [-1, 1].

    The result has shape [n, 1]. NaN becomes 0.
    """
    low, high = ends = np.array(column.ends, np.float64)
    if isinstance(column, DateColumn):
        days = graph.node("Clip", graph.node("Add", cells, _EPOCH), low, high)
        # The cast drops the time of day. Older runtimes have no Floor for doubles.
        values = graph.cast(graph.cast(days, np.int64), np.float64)
    else:
        values = graph.node("Clip", cells, low, high)
    if column.scale == "log":
        size = graph.node("Log", graph.node("Add", graph.node("Abs", values), 1.0))
        values = graph.node("Mul", graph.node("Sign", values), size)
        low, high = np.copysign(np.log1p(np.abs(ends)), ends)
    doubled = graph.node("Div", graph.node("Sub", values, low), (high - low) / 2)
    feature = graph.node("Where", _is_known(graph, cells), graph.node("Sub", doubled, 1.0), 0.0)
    return graph.reshaped(feature, 1)


def _is_known(graph: Graph, cells: Name) -> Name:
    """Add a node that is true for each value that is not NaN."""
    return graph.node("Equal", cells, cells)  # Older runtimes have no IsNaN for doubles.


def _with_hats(graph: Graph, feature: Name) -> Name:
    """Append the piecewise-linear (hat) functions of a feature that an additive model uses.

    The knots are evenly spaced in [-1, 1]. Each function is 1 at its own knot and 0 at the others.
    """
    away = graph.node("Abs", graph.node("Sub", feature, np.linspace(-1, 1, PIECES + 1)))
    heights = graph.node("Sub", 1.0, graph.node("Mul", away, PIECES / 2))
    return graph.node("Concat", feature, graph.node("Clip", heights, 0.0), axis=1)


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
    found = {text: index for text in sorted(cased) if (index := index_of(text)) != index_of.rest}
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
