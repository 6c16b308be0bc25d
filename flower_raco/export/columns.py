"""Encode a table's raw columns in ONNX as `Run.predict` does, and apply a dense layer to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from typing import cast

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.interactions import MAX_GROUPS, NUMBER_BINS, Interactions
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    ListColumn,
    NumberColumn,
)
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.core.spec.values import Bands
from flower_raco.export.graph import Graph, Name
from flower_raco.export.texts import codes_of_texts, in_range

_EPOCH = float(date(1970, 1, 1).toordinal())
"""The ordinal of 1970-01-01. Date inputs count days from it, as in NumPy, Arrow and Parquet."""


def weighted_sums(
    graph: Graph,
    schema: Schema,
    inputs: Mapping[str, str],
    weight: Floats,
    bias: Floats,
    interactions: Interactions | None = None,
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
        interactions: A `pairs` model's interactions.

    Returns:
        The layer's result, as doubles of shape [n, outputs].

    Raises:
        UserError: If a column cannot be exported.
    """
    total: Name | Floats = bias
    slices, bins = schema.feature_slices, {}
    declared = {
        source: (graph.input(inputs[source], dtype), dtype)
        for source, dtype in _types_of_inputs(schema).items()
    }
    for name, column in schema.features.items():
        weights, (cells, dtype) = weight.T[slices[name]], declared[column.reads(name)]
        if isinstance(column, NumberColumn):
            feature, tests = (
                _feature(graph, cells, column),
                _indicators(graph, cells, column, schema),
            )
            term = _number_term(graph, feature, tests, weights, schema)
            bins[name] = partial(_bins_of_numbers, graph, feature, tests)
        elif isinstance(column, ListColumn):
            term = graph.node(
                "MatMul", _listed(graph, cells, column, schema.number_format), weights
            )
        else:
            if dtype is object:
                codes = codes_of_texts(graph, cells, column.categories, schema.number_format)
            else:
                codes = _codes_of_numbers(graph, cells, column)
            term = graph.node("Gather", weights, codes)
            bins[name] = partial(graph.node, "Identity", codes)
        total = graph.node("Add", total, term)
    for term in _pair_terms(graph, schema, weight, interactions, bins) if interactions else ():
        total = graph.node("Add", total, term)
    assert isinstance(total, Name)  # A schema has at least one feature.
    return total


def _types_of_inputs(schema: Schema) -> dict[str, type]:
    """Choose each column's ONNX input type: double if it is read as a number, or else string."""
    readings: dict[str, set[type]] = {source: set() for source in schema.read_by_model}
    units: dict[str, set[str | None]] = {source: set() for source in readings}
    for name, column in schema.features.items():
        # Types are compared exactly, since a subclass may encode in another way.
        if type(column) not in (CategoryColumn, ListColumn, NumberColumn, DateColumn):
            raise UserError(
                f"cannot export the column {name!r}, whose kind is {type(column).__name__}; "
                "only numbers, dates, categories and lists export, so use `Run.encode` and "
                "`Run.module`"
            )
        is_banded = isinstance(column.categories, Bands)
        readings[column.reads(name)].add(NumberColumn if is_banded else type(column))
        if is_banded or isinstance(column, NumberColumn):
            units[column.reads(name)].add(column.unit)
    for source, kinds in readings.items():
        if DateColumn in kinds and len(kinds) > 1:
            raise UserError(f"cannot export {source!r}: it is used as a date and as another type")
        if {ListColumn, NumberColumn} <= kinds or len(units[source]) > 1:
            raise UserError(
                f"cannot export {source!r}: it is read as a number, and as a list or in "
                "another unit"
            )
    return {name: np.float64 if units[name] else object for name in readings}


def _listed(graph: Graph, cells: Name, column: ListColumn, number_format: NumberFormat) -> Name:
    """Add nodes that give a list's features, with shape [n, values + 1]."""
    items = graph.split(cells, column.separator)
    codes = graph.node("Unsqueeze", codes_of_texts(graph, items, column.any_of, number_format), [2])
    matches = graph.cast(graph.node("Equal", codes, np.arange(len(column.any_of))), np.float64)
    listed = graph.node("Clip", graph.node("ReduceSum", matches, [1], keepdims=0), 0.0, 1.0)
    counts = graph.node("LessOrEqual", graph.node("CumSum", listed, 1), float(column.at_most))
    kept = graph.node("Where", counts, listed, 0.0)
    lists_none = graph.cast(
        graph.node("Equal", graph.node("ReduceSum", kept, [1]), 0.0), np.float64
    )
    return graph.node("Concat", kept, lists_none, axis=1)


def _indicators(graph: Graph, cells: Name, column: NumberColumn, schema: Schema) -> list[Name]:
    """Add nodes that tell whether a cell is each special value, and last whether it is blank."""
    tests = []
    for value in column.parsed_special:
        if isinstance(column, DateColumn):  # Any time on that day matches.
            since = graph.node("Sub", cells, value - _EPOCH)
            ends = graph.node("GreaterOrEqual", since, 0.0), graph.node("Less", since, 1.0)
            tests.append(graph.node("And", *ends))
        else:
            tests.append(graph.node("Equal", cells, value))
    return [*tests, graph.node("Not", _is_known(graph, cells))] if schema.with_indicators else tests


def _number_term(
    graph: Graph, feature: Name, indicators: Sequence[Name], weights: Floats, schema: Schema
) -> Name:
    """Add nodes that give what a number or a date adds to each output, with shape [n, outputs]."""
    features = _with_hats(graph, feature) if schema.additive else feature
    of_amount, of_indicators = np.split(weights, [schema.hats_in(slice(0, None)).stop])
    term = graph.node("MatMul", features, of_amount)
    for test, weight in zip(indicators, of_indicators, strict=True):
        term = graph.node("Where", graph.reshaped(test, 1), weight, term)
    return term


def _bins_of_numbers(graph: Graph, feature: Name, indicators: Sequence[Name]) -> Name:
    """Add nodes that give each number's bin, as `bins_of` does, with shape [n]."""
    # Adding half a unit in the last place stands for a site's rounding of the feature.
    shifted = graph.node("Add", graph.reshaped(feature), 1 + 2.0 ** -(exact.FEATURE_BITS + 1))
    position = graph.node("Mul", shifted, NUMBER_BINS / 2)
    bins = graph.cast(graph.node("Clip", position, 0.0, NUMBER_BINS - 1.0), np.int64)
    for number, test in enumerate(indicators, NUMBER_BINS):
        bins = graph.node("Where", test, np.int64(number), bins)
    return bins


def _pair_terms(
    graph: Graph,
    schema: Schema,
    weight: Floats,
    interactions: Interactions,
    bins: Mapping[str, Callable[[], Name]],
) -> Iterator[Name]:
    """Add nodes that look up what each pair of columns adds, each with shape [n, outputs].

    `bins` has a function for each column, which adds the nodes that give its cells' bins.
    """
    names, is_used = list(schema.pairable), interactions.is_used
    groups = {
        at: graph.node("Gather", interactions.groups[at], bins[names[interactions.columns[at]]]())
        for at in np.unique(interactions.pairs[is_used])
    }
    for first, second in np.unique(interactions.pairs[is_used], axis=0):
        slots = np.flatnonzero((interactions.pairs == (first, second)).all(axis=1))
        left, right = interactions.factors[slots].swapaxes(0, 1)
        table = np.einsum(
            "of,fi,fj->ijo", weight[:, schema.interaction_slots][:, slots], left, right
        )
        cells = graph.node("Add", graph.node("Mul", groups[first], MAX_GROUPS), groups[second])
        yield graph.node("Gather", table.reshape(MAX_GROUPS**2, -1), cells)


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
        if not np.isfinite(numbers).all() or any(
            isinstance(r.min, str) for r, _ in index_of.ranges
        ):
            raise UserError(
                f"cannot export the categories {column.summary}, since the job also reads their "
                "column as a number, which makes its input numeric, and they are not all numbers"
            )
        codes = graph.node(
            "Where", graph.node("GreaterOrEqual", cells, -np.inf), np.int64(index_of.rest), codes
        )
        for wanted, index in reversed(index_of.ranges):
            codes = graph.node("Where", in_range(graph, cells, wanted), np.int64(index), codes)
        tests = [("Equal", number, index_of(repr(number))) for number in numbers]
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
