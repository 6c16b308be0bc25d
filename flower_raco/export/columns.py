"""The texts that an exported model takes for a column's categories.

ONNX can look a string up, but cannot trim it, and its operator for letter case depends on the
host's locales. So the usual spellings are listed, each with the category that `predict` gives it.
"""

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
"""A space on either side, as a file with ", " between its cells leaves."""
_DECIMALS = (0, 1, 2)
"""A code is written as 1, as 1.0 once its column has an empty cell, and as 1.00 by a database."""
_TRUTH = {0.0: "false", 1.0: "true"}


def spellings(
    categories: Sequence[Value], number_format: NumberFormat
) -> tuple[dict[str, int], int]:
    """The index that `predict` gives each listed text, and the index for all other texts."""
    index_of = parsing.Matcher(categories, number_format)
    values = *parsing.MISSING, *(str(value) for value, _ in index_of.listed)
    forms = {form for value in values for form in _forms(value, number_format)}
    cased = {case(form) for form in forms for case in _CASES} | {"NaN"}
    found = {text: at for text in sorted(cased) if (at := index_of(text)) != index_of.rest}
    padded = {padding.format(text): at for text, at in found.items() for padding in _PADDINGS}
    return padded, index_of.rest


def _forms(declared: str, number_format: NumberFormat) -> Iterator[str]:
    text = declared.strip()
    yield from (declared, text, text.replace("_", " "), text.replace(" ", "_"))
    yield from (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    if math.isfinite(number := parsing.number(text, PLAIN)):
        written = (f"{number:{comma}.{places}f}" for places in _DECIMALS for comma in ("", ","))
        as_marked = str.maketrans({".": number_format.decimal, ",": number_format.thousands})
        yield from (each.translate(as_marked) for each in (repr(number), *written))
        if number in _TRUTH:
            yield _TRUTH[number]


_EPOCH = float(date(1970, 1, 1).toordinal())
"""The day from which a date's input counts, as in NumPy, Arrow and Parquet."""


def weighted_sums(
    graph: Graph, schema: Schema, inputs: Mapping[str, str], weight: Floats, bias: Floats
) -> Name:
    """Declare the columns' inputs, and apply a dense layer to their features, as [n, outputs].

    `inputs` has each column's name in the graph. A category picks its weights, so that nothing is
    ever one-hot.
    """
    total: Name | Floats = bias
    slots, curves, indicators = schema.feature_slices, set(schema.curves), schema.indicators
    declared = {
        source: (graph.input(inputs[source], dtype), dtype)
        for source, dtype in _types_of_inputs(schema).items()
    }
    for name, column in schema.features.items():
        weights, (cells, dtype) = weight.T[slots[name]], declared[column.reads(name)]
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
            term = graph.node("Gather", weights, _codes(graph, cells, column, schema.number_format))
        else:
            term = graph.node("Gather", weights, _codes_of_numbers(graph, cells, column))
        total = graph.node("Add", total, term)
    assert isinstance(total, Name)  # A schema has at least one feature.
    return total


def _types_of_inputs(schema: Schema) -> dict[str, type]:
    """The type of each column that the model reads: a double if any entry takes it for one."""
    readings: dict[str, set[type]] = {source: set() for source in schema.read_by_model}
    for name, column in schema.features.items():
        # Types are compared exactly, since a subclass may encode in another way.
        if type(column) not in (CategoryColumn, NumberColumn, DateColumn):
            raise UserError(
                f"cannot export the column {name!r}, whose kind is {type(column).__name__}; "
                "only numbers, dates and categories can be, so use `Run.encode` and `Run.module`"
            )
        is_banded = isinstance(column.categories, Bands)
        readings[column.reads(name)].add(NumberColumn if is_banded else type(column))
    for source, kinds in readings.items():
        if DateColumn in kinds and len(kinds) > 1:
            raise UserError(
                f"cannot export {source!r}, which is read as a date and as another kind"
            )
    return {
        name: object if kinds == {CategoryColumn} else np.float64
        for name, kinds in readings.items()
    }


def _codes(graph: Graph, cells: Name, column: Column, number_format: NumberFormat) -> Name:
    """Each text's index among the categories, or the index after the last."""
    table, other = spellings(column.categories, number_format)
    return graph.node(
        "LabelEncoder",
        cells,
        domain=ML,
        keys_strings=list(table),
        values_int64s=list(table.values()),
        default_int64=other,
    )


def _codes_of_numbers(graph: Graph, cells: Name, column: Column) -> Name:
    """Each number's index among the bands or the categories, or the index after the last."""
    values, extra = column.categories, np.int64(len(column.categories))
    codes: Name | np.int64 = extra
    if isinstance(values, Bands):
        tests = [("GreaterOrEqual", start, at) for at, start in enumerate(values.starts)]
    else:
        index_of = parsing.Matcher(values)
        numbers = [parsing.number(str(value), PLAIN) for value, _ in index_of.listed]
        if not np.isfinite(numbers).all():
            raise UserError(
                f"cannot export the categories {column.summary}, since their column is read as a "
                "number too, and they are not all numbers"
            )
        tests = [("GreaterOrEqual", -np.inf, index_of.rest)]
        tests += [("Equal", number, index_of(repr(number))) for number in numbers]
    for test, number, index in tests:  # NaN passes none, and a later one has the last word.
        codes = graph.node("Where", graph.node(test, cells, number), np.int64(index), codes)
    return cast(Name, codes)


def _feature(graph: Graph, cells: Name, column: NumberColumn) -> Name:
    """A number or a date, clamped and scaled to [-1, 1], as [n, 1]. NaN becomes 0."""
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
    return graph.node("Equal", cells, cells)  # Older runtimes have no IsNaN for doubles.


def _with_hats(graph: Graph, feature: Name) -> Name:
    """A feature and then its hats, which are 1 at an end of a piece and 0 at all other ends."""
    away = graph.node("Abs", graph.node("Sub", feature, np.linspace(-1, 1, PIECES + 1)))
    heights = graph.node("Sub", 1.0, graph.node("Mul", away, PIECES / 2))
    return graph.node("Concat", feature, graph.node("Clip", heights, 0.0), axis=1)
