"""Turning a table's cells into the features, labels and category indices that a site uses.

Nothing is fitted to the data: a row's encoding depends only on its own cells and on the schema.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints, Mask, as_array
from flower_raco.core.records.cells import parse_cells, stored_values, text_of_bytes
from flower_raco.core.records.clusters import nearest_clusters, rounded_rows
from flower_raco.core.records.embedding import Embedder
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.records.rows import CompactRows, build_rows
from flower_raco.core.spec import parsing, units
from flower_raco.core.spec.clusters import ClusterColumn
from flower_raco.core.spec.columns import ListColumn, NumberColumn, PretrainedColumn
from flower_raco.core.spec.inputs import Input, Inputs
from flower_raco.core.spec.parsing import NumberFormat
from flower_raco.core.spec.schema import SITE, Schema
from flower_raco.core.spec.values import Value

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MIN_PROBABILITY = 1e-15
"""How near to 0 or 1 an external model's score is taken to come, so that its logit is finite."""

CheckedArrays = list[NDArray[Any]] | str
"""One record's arrays for `data.input`, or the reason why they cannot be used."""


def _check_arrays(cells: Sequence[Any], inputs: Inputs) -> CheckedArrays:
    """Return a record's cells as arrays if all match `data.input`, or else why one does not."""
    arrays = []
    for cell, spec in zip(cells, inputs.arrays, strict=True):
        if isinstance(array := _check_array(cell, spec), str):
            return f"{repr(spec.column) if inputs.are_named else 'it'} {array}"
        arrays.append(array)
    return arrays


def _check_array(cell: Any, spec: Input) -> NDArray[Any] | str:
    """Return one cell as an array if it matches `spec`, or else a phrase that says why not."""
    try:
        array = as_array(cell)
    except Exception:  # A lazy cell, such as an image, loads here and can raise anything.
        return "is not an array"
    if array.dtype.kind not in "biuf":
        return "is not an array of numbers"
    if not _fits(array, spec):
        return f"has the shape {list(array.shape)}, not {list(spec.shape)}"
    low, high = float(array.min()), float(array.max())
    if spec.end is None:
        is_finite = -_MAX_FLOAT32 <= low <= high <= _MAX_FLOAT32
        return array if is_finite else "holds a number that is not finite"
    if not 0 <= low <= high < spec.end or (array.dtype.kind == "f" and (array % 1).any()):
        return f"holds something other than integers from 0 to {spec.end - 1}"
    return array


def _fits(array: NDArray[Any], spec: Input) -> bool:
    """Compare an array's shape with `spec`, ignoring axes of length 1 and allowing for padding."""
    first, *others = spec.shape
    if spec.pad is not None:
        first = min(max(array.size // int(np.prod(others)), 1), first)
    return array.squeeze().shape == tuple(length for length in (first, *others) if length > 1)


def stack_arrays(records: Sequence[CheckedArrays], inputs: Inputs) -> NDArray[Any]:
    """Return the arrays of many records in their stored form, with one row for each record.

    Args:
        records: Each record's arrays. An unusable record gets only padding, or zeros.
        inputs: The description of the arrays.
    """
    stacked = np.zeros((len(records), *inputs.shape), inputs.dtype)
    for index, (spec, view) in enumerate(
        zip(inputs.arrays, inputs.split_arrays(stacked), strict=True)
    ):
        if spec.pad:
            view[:] = spec.pad
        for row, arrays in enumerate(records):
            if not isinstance(arrays, str):
                array = arrays[index].reshape(-1, *spec.shape[1:])
                view[row, : len(array)] = array
    return stacked


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """A table whose columns are parsed under a schema, each when it is first needed."""

    table: pd.DataFrame
    """The cells, as they were stored."""
    schema: Schema
    """The job's schema."""
    embedder: Embedder = field(default_factory=Embedder)
    """What embeds any columns of text or images."""
    _columns: dict[str, NDArray[Any]] = field(default_factory=dict, init=False)

    def column(self, name: str) -> NDArray[Any]:
        """Return the parsed cells of one column: numbers, category indices or embeddings.

        Args:
            name: An entry of `[data.columns]`, or of the schema's `stored_columns`.
        """
        if name not in self._columns:
            column = self.schema.columns.get(name) or self.schema.stored_columns[name]
            if isinstance(column, ClusterColumn):
                return self._columns.setdefault(name, self.clusters(column))
            number_format = self.schema.number_format
            cells = self.table[column.reads(name)]
            if isinstance(column, PretrainedColumn):
                self._columns[name] = self.embedder.embeddings(column, cells, self.schema)
            elif (parser := column.parser(self.schema)) is parsing.number:
                self._columns[name] = numbers(cells, number_format)
            else:
                is_list = isinstance(column, ListColumn)
                cells = with_plain_lists(cells) if is_list else _as_displayed(cells, column.unit)
                self._columns[name] = parse_cells(cells, parser, number_format, column.parsed_type)
        return self._columns[name]

    def clusters(self, column: ClusterColumn) -> Ints:
        """Return the index of each row's cluster.

        Args:
            column: The clusters. The table must have the columns that they were found in.
        """
        schema = self.schema.clustered_by(column)
        rows = cast(CompactRows, ParsedTable(self.table, schema, self.embedder).inputs())
        nearest: Ints = nearest_clusters(rounded_rows(rows), column.forms_for(schema.width))
        return nearest

    @cached_property
    def labels(self) -> Ints:
        """The index of each row's class, or the number of classes if the label matches none."""
        schema = self.schema
        if not schema.labelled:
            return np.zeros(len(self.table), np.int64)
        return codes(self.table[schema.label], schema.classes, schema.number_format, schema.unit)

    @cached_property
    def targets(self) -> Floats:
        """Each row's label as a number, or NaN if it is not one."""
        return numbers(self.table[self.schema.label], self.schema.number_format, self.schema.unit)

    @cached_property
    def people(self) -> NDArray[Any]:
        """Each row's person id, or None if it is missing. Without `person`, the row's index."""
        if self.schema.person is None:
            return np.arange(len(self.table))
        if self.schema.person == SITE:
            return np.full(len(self.table), SITE, object)
        return parse_cells(
            self.table[self.schema.person], parsing.person, self.schema.number_format
        )

    @cached_property
    def weights(self) -> Floats:
        """Each row's `data.weight` as it is written, or NaN if that is not a number."""
        assert self.schema.weight
        return numbers(self.table[self.schema.weight.column], self.schema.number_format)

    @cached_property
    def arrays(self) -> list[CheckedArrays]:
        """Each row's arrays for `data.input`, or the reason why they cannot be used."""
        inputs = self.schema.inputs
        assert inputs
        rows = zip(*(stored_values(self.table[name]) for name in inputs.columns), strict=True)
        return [_check_arrays(cells, inputs) for cells in rows]

    @cached_property
    def scores(self) -> Floats:
        """An external model's probabilities as (rows, columns), with NaN where a cell has none."""
        assert self.schema.external
        names = self.schema.external.scores
        scores = np.zeros((len(self.table), len(names)))
        for index, name in enumerate(names):
            scores[:, index] = numbers(self.table[name], self.schema.number_format)
        return np.where((scores >= 0) & (scores <= 1), scores, np.nan)

    @cached_property
    def predictions(self) -> Ints:
        """The index of the class that an external model predicts, or else the number of classes."""
        schema, external = self.schema, self.schema.external
        assert external
        if external.predictions is not None:
            return predicted_classes(self.table[external.predictions], schema)
        if schema.outputs == 1:
            return (self.scores[:, 0] >= external.cutoff).astype(np.int64)
        return np.asarray(self.scores.argmax(axis=1))

    def _external_outputs(self) -> Floats:
        """Return each row's logits, which are 0 without scores, and then its predicted class."""
        outputs = np.zeros((len(self.table), self.schema.outputs + 1))
        scores = np.nan_to_num(self.scores)
        # NumPy's logarithm chooses its code path, and so its rounding, by the whole array.
        log = np.vectorize(lambda each: math.log(max(each, _MIN_PROBABILITY)), [np.float64])
        if scores.shape[1] == 1:
            outputs[:, :-1] = log(scores) - log(1 - scores)
        elif scores.shape[1]:
            outputs[:, :-1] = log(scores)
        outputs[:, -1] = self.predictions
        return outputs

    def inputs(self, chosen: slice = slice(None)) -> Encoded:
        """Return the rows' encoded features, their `data.input` arrays, or their stored outputs.

        Args:
            chosen: The rows to encode. Unlike `records`, this drops none of them.
        """
        if self.schema.external:
            return self._external_outputs()[chosen]
        if self.schema.inputs:
            return stack_arrays(self.arrays[chosen], self.schema.inputs)
        columns = self.schema.features
        parsed = {name: self.column(name)[chosen] for name in columns}

        def fill(name: str, features: Floats) -> None:
            columns[name].encode(parsed[name], features)

        indicators = {
            name: cast(NumberColumn, columns[name]).indicators(parsed[name])[
                :, : at.stop - at.start
            ]
            for name, at in self.schema.indicator_slices.items()
        }
        return build_rows(self.schema, len(self.table.index[chosen]), parsed, fill, indicators)

    def _codes(self, name: str) -> Ints:
        """Return the code of each of a column's cells, as `Schema.coded` describes them."""
        column, parsed = self.schema.columns[name], self.column(name)
        if isinstance(column, NumberColumn):
            return column.codes(parsed)
        return parsed if column.categories else (~column.is_known(parsed)).astype(np.int64)

    @cached_property
    def usable(self) -> Mask:
        """Which rows become records.

        A row is usable if it has a valid label and, where the job has them, a person id, a positive
        weight, valid input arrays and an external model's outputs. Other rows are dropped without
        an error, which would reveal them.
        """
        schema = self.schema
        usable = np.isfinite(self.targets) if schema.range else self.labels < len(schema.classes)
        usable &= pd.notna(self.people)
        if schema.weight:
            usable &= schema.weight.scaled(self.weights) > 0
        # Read every row, so that no failure in reading one can depend on the job's classes.
        if schema.input:
            usable &= np.array([not isinstance(array, str) for array in self.arrays], dtype=bool)
        if schema.external:
            usable &= np.isfinite(self.scores).all(axis=1)
            usable &= self.predictions < len(schema.classes)
        return usable

    def records(self) -> Records:
        """Return the encoded records of the `usable` rows."""
        schema, people, usable = self.schema, self.people, self.usable
        labels = np.zeros(len(people), np.int64) if schema.range else self.labels
        scaled_weights = schema.weight.scaled(self.weights) if schema.weight else None
        inputs: Encoded
        if schema.inputs:  # Stack only usable rows, so a job's huge shape cannot exhaust memory.
            inputs = stack_arrays(list(compress(self.arrays, usable)), schema.inputs)
        else:
            inputs = self.inputs()[slice(None) if usable.all() else usable]
        if schema.person:
            numbered: dict[str, int] = {}
            people = np.array([numbered.setdefault(name, len(numbered)) for name in people[usable]])
        # Indexing by a mask copies, so nothing that later inspects this table can change a record.
        return Records(
            inputs=inputs,
            labels=labels[usable],
            codes={name: self._codes(name)[usable] for name in schema.coded},
            people=people.astype(np.int64) if schema.person else np.arange(usable.sum()),
            targets=self.targets[usable] if schema.range else None,
            scaled_weights=None if scaled_weights is None else scaled_weights[usable],
        )


def encode(table: pd.DataFrame, schema: Schema) -> Records:
    """Return the encoded records of a table's usable rows, as by `ParsedTable.records`.

    Args:
        table: The cells, as they were stored.
        schema: The job's schema, which must have no column of text or images.
    """
    return ParsedTable(table, schema).records()


def codes(
    cells: pd.Series, values: Sequence[Value], number_format: NumberFormat, unit: str | None = None
) -> Ints:
    """Return the index of each cell among declared values, or `len(values)` if it matches none.

    Args:
        cells: A table's column.
        values: The declared classes or categories.
        number_format: The separators of numbers that are stored as text.
        unit: The unit that the cells may carry, if `values` are bands.
    """
    parser = parsing.index_parser(values, number_format, units.number_parser(unit))
    return parse_cells(_as_displayed(cells, unit), parser, number_format, np.int64)


def predicted_classes(cells: pd.Series, schema: Schema) -> Ints:
    """Return the index of the class that each cell names, or the number of classes if none.

    Args:
        cells: A model's predictions. Each may be written as a label is, or be the name of a band or
            of merged classes.
        schema: The job's schema.
    """
    by_name = codes(cells, tuple(schema.classes), schema.number_format)
    as_label = codes(cells, schema.classes, schema.number_format, schema.unit)
    return np.where(by_name < len(schema.classes), by_name, as_label)


def numbers(cells: pd.Series, number_format: NumberFormat, unit: str | None = None) -> Floats:
    """Return the number in each cell, or NaN where there is none.

    Args:
        cells: A table's column.
        number_format: The separators of numbers that are stored as text.
        unit: The unit that the cells may carry.
    """
    if cells.dtype in (np.float64, np.int64):  # Parsing their text would give the same numbers.
        return cells.to_numpy(np.float64)
    parser = units.number_parser(unit)
    return parse_cells(_as_displayed(cells, unit), parser, number_format, np.float64)


def with_plain_lists(cells: pd.Series) -> pd.Series:
    """Return a column in which each cell that is stored as a collection is a list of texts.

    Args:
        cells: A table's column. NumPy would round or abridge the text of an array in it.
    """

    def plain(cell: Any) -> object:
        if not isinstance(cell, list | tuple | set | frozenset | np.ndarray):
            return cell
        try:
            return [text_of_bytes(each) if isinstance(each, bytes) else str(each) for each in cell]
        except Exception:  # An error would reveal that this record exists.
            return None

    if pd.api.types.is_string_dtype(cells.dtype) and not pd.api.types.is_object_dtype(cells.dtype):
        return cells  # Its equal texts are parsed only once.
    plains = np.fromiter(map(plain, stored_values(cells)), object, len(cells))
    return pd.Series(plains, cells.index, object)


def _as_displayed(cells: pd.Series, unit: str | None) -> pd.Series:
    """In a column of percentages, turn the 0.637 that Excel stores into the 63.7 that it shows."""
    if unit != units.PERCENT or cells.dtype != object:
        return cells
    shown = (float(f"{100 * c:.15g}") if isinstance(c, units.Percentage) else c for c in cells)
    return pd.Series(np.fromiter(shown, object, len(cells)), dtype=object)
