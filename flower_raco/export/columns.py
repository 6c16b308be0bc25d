"""From a table's columns to weighted sums of their features, as `data/features.py` lays out."""

from collections.abc import Mapping
from datetime import date
from typing import cast

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.data import parsing
from flower_raco.data.columns.base import Column
from flower_raco.data.columns.category import Categorical
from flower_raco.data.columns.date import Dated
from flower_raco.data.columns.number import Numeric
from flower_raco.data.marks import PLAIN, Marks
from flower_raco.data.schema import PIECES, Schema
from flower_raco.data.values import Bands
from flower_raco.errors import UserError
from flower_raco.export.graph import ML, Graph, Name
from flower_raco.export.spellings import spellings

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
    slots, curves, indicators = schema.slots, set(schema.curves), schema.indicators
    declared = {
        source: (graph.input(inputs[source], dtype), dtype)
        for source, dtype in _types_of_inputs(schema).items()
    }
    for name, column in schema.features.items():
        weights, (cells, dtype) = weight.T[slots[name]], declared[column.reads(name)]
        if isinstance(column, Numeric):
            feature = _feature(graph, cells, column)
            features = _with_hats(graph, feature) if name in curves else feature
            if name in indicators:
                of_value = graph.node("MatMul", features, weights[:-1])
                is_known = graph.reshaped(_is_known(graph, cells), 1)
                term = graph.node("Where", is_known, of_value, weights[-1])
            else:
                term = graph.node("MatMul", features, weights)
        elif dtype is object:
            term = graph.node("Gather", weights, _codes(graph, cells, column, schema.marks))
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
        if type(column) not in (Categorical, Numeric, Dated):
            raise UserError(
                f"cannot export the column {name!r}, whose kind is {type(column).__name__}; "
                "only numbers, dates and categories can be, so use `Run.encode` and `Run.module`"
            )
        is_banded = isinstance(column.categories, Bands)
        readings[column.reads(name)].add(Numeric if is_banded else type(column))
    for source, kinds in readings.items():
        if Dated in kinds and len(kinds) > 1:
            raise UserError(
                f"cannot export {source!r}, which is read as a date and as another kind"
            )
    return {
        name: object if kinds == {Categorical} else np.float64 for name, kinds in readings.items()
    }


def _codes(graph: Graph, cells: Name, column: Column, marks: Marks) -> Name:
    """Each text's index among the categories, or the index after the last."""
    table, other = spellings(column.categories, marks)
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


def _feature(graph: Graph, cells: Name, column: Numeric) -> Name:
    """A number or a date, clamped and scaled to [-1, 1], as [n, 1]. NaN becomes 0."""
    low, high = ends = np.array(column.ends, np.float64)
    if isinstance(column, Dated):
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
