"""The cells of `data.input`: one array for each record. Each is judged on its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints, as_array
from flower_raco.core.records.cells import meanings, stored
from flower_raco.core.records.embedding import Embedder
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.records.rows import rows_of
from flower_raco.core.spec import parsing
from flower_raco.core.spec.columns import Pretrained, forms_of
from flower_raco.core.spec.inputs import Input, Inputs
from flower_raco.core.spec.parsing import NumberFormat
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Value

_LARGEST = float(np.finfo(np.float32).max)

Judged = list[NDArray[Any]] | str
"""A record's arrays, or why they cannot be used."""


def judged(cells: Sequence[Any], inputs: Inputs) -> Judged:
    """A record's arrays if they fit `data.input`, or else the reason why one does not."""
    arrays = []
    for cell, spec in zip(cells, inputs.arrays, strict=True):
        if isinstance(array := _judged(cell, spec), str):
            return f"{repr(spec.column) if inputs.are_named else 'it'} {array}"
        arrays.append(array)
    return arrays


def _judged(cell: Any, spec: Input) -> NDArray[Any] | str:
    try:
        array = as_array(cell)
    except Exception:  # A cell may load itself only here, as an image does, and fail in any way.
        return "is not an array"
    if array.dtype.kind not in "biuf":
        return "is not an array of numbers"
    if not _fits(array, spec):
        return f"has the shape {list(array.shape)}, not {list(spec.shape)}"
    low, high = float(array.min()), float(array.max())
    if spec.end is None:
        is_finite = -_LARGEST <= low <= high <= _LARGEST
        return array if is_finite else "holds a number that is not finite"
    if not 0 <= low <= high < spec.end or (array.dtype.kind == "f" and (array % 1).any()):
        return f"holds something other than whole numbers from 0 to {spec.end - 1}"
    return array


def _fits(array: NDArray[Any], spec: Input) -> bool:
    """An axis of length 1, such as a grey image's channel, may be left out or added."""
    first, *others = spec.shape
    if spec.pad is not None:
        first = min(max(array.size // int(np.prod(others)), 1), first)
    return array.squeeze().shape == tuple(length for length in (first, *others) if length > 1)


def stacked(records: Sequence[Judged], inputs: Inputs) -> NDArray[Any]:
    """The records' arrays as they are stored. A flawed record has only padding, or zeros."""
    stored = np.zeros((len(records), *inputs.shape), inputs.dtype)
    for at, (spec, place) in enumerate(zip(inputs.arrays, inputs.apart(stored), strict=True)):
        if spec.pad:
            place[:] = spec.pad
        for row, arrays in enumerate(records):
            if not isinstance(arrays, str):
                array = arrays[at].reshape(-1, *spec.shape[1:])
                place[row, : len(array)] = array
    return stored


@dataclass(frozen=True, eq=False)
class Parsed:
    """A table, and what its cells mean under a schema. Each column is parsed when first asked for.

    Nothing is fitted: a row's features depend on its own cells and the schema alone.
    """

    table: pd.DataFrame
    schema: Schema
    embedder: Embedder = field(default_factory=Embedder)
    _columns: dict[str, NDArray[Any]] = field(default_factory=dict, init=False)

    def column(self, name: str) -> NDArray[Any]:
        """What each cell of one of `[data.columns]` means to its kind of column."""
        if name not in self._columns:
            column, number_format = self.schema.columns[name], self.schema.number_format
            cells = self.table[column.reads(name)]
            if isinstance(column, Pretrained):
                self._columns[name] = self.embedder.embeddings(column, cells, self.schema)
            elif (parser := column.parser(self.schema)) is parsing.number:
                self._columns[name] = numbers(cells, number_format)
            else:
                self._columns[name] = meanings(cells, parser, number_format, column.parsed_type)
        return self._columns[name]

    @cached_property
    def labels(self) -> Ints:
        """Each row's class, as by `codes`."""
        return codes(self.table[self.schema.label], self.schema.classes, self.schema.number_format)

    @cached_property
    def targets(self) -> Floats:
        """Each row's label as a number, or NaN."""
        return numbers(self.table[self.schema.label], self.schema.number_format)

    @cached_property
    def people(self) -> NDArray[Any]:
        """Whom each row is about, or None. Without `person`, each row is someone else."""
        if self.schema.person is None:
            return np.arange(len(self.table))
        return meanings(self.table[self.schema.person], parsing.person, self.schema.number_format)

    @cached_property
    def arrays(self) -> list[Judged]:
        """Each row's arrays of `data.input`, or why they cannot be used."""
        inputs = self.schema.inputs
        assert inputs
        rows = zip(*(stored(self.table[name]) for name in inputs.columns), strict=True)
        return [judged(cells, inputs) for cells in rows]

    def inputs(self, chosen: slice = slice(None)) -> Encoded:
        """The model's inputs: each row's encoded features and a constant 1, or its array."""
        if self.schema.inputs:
            return stacked(self.arrays[chosen], self.schema.inputs)
        columns = self.schema.features
        parsed = {name: self.column(name)[chosen] for name in columns}

        def fill(name: str, features: Floats) -> None:
            columns[name].encode(parsed[name], features)

        blanks = {name: ~columns[name].is_known(parsed[name]) for name in self.schema.indicators}
        return rows_of(self.schema, len(self.table.index[chosen]), parsed, fill, blanks)

    def _codes(self, name: str) -> Ints:
        parsed = self.column(name)
        return parsed if self.schema.columns[name].categories else forms_of(parsed)

    def records(self) -> Records:
        """Encode the rows that have a usable label, and a person and an input if the job has those.

        Unusable rows are left out without an error.
        """
        schema, people = self.schema, self.people
        if schema.range:
            labels, usable = np.zeros(len(people), np.int64), np.isfinite(self.targets)
        else:
            labels, usable = self.labels, self.labels < len(schema.classes)
        usable &= pd.notna(people)
        # No fault in reading a row may depend on the job's classes, so every row is read.
        if schema.input:
            usable &= np.array([not isinstance(array, str) for array in self.arrays], dtype=bool)
        kept = slice(None) if usable.all() else usable
        inputs: Encoded
        if schema.inputs:  # Only the site's own arrays take room, whatever shape the job declares.
            inputs = stacked(list(compress(self.arrays, usable)), schema.inputs)
        else:
            inputs = self.inputs()[kept]
        if schema.person:
            numbered: dict[str, int] = {}
            people = np.array([numbered.setdefault(name, len(numbered)) for name in people[kept]])
        return Records(
            inputs=inputs,
            labels=labels[kept],
            codes={name: self._codes(name)[kept] for name in schema.coded},
            people=people.astype(np.int64) if schema.person else np.arange(usable.sum()),
            targets=self.targets[kept] if schema.range else None,
        )


def encode(table: pd.DataFrame, schema: Schema) -> Records:
    return Parsed(table, schema).records()


def codes(cells: pd.Series, values: Sequence[Value], number_format: NumberFormat) -> Ints:
    """Each cell's index among the values, or the index after the last if it is none of them."""
    return meanings(cells, parsing.matching(values, number_format), number_format, np.int64)


def numbers(cells: pd.Series, number_format: NumberFormat) -> Floats:
    if cells.dtype in (np.float64, np.int64):  # Their text would read back as the same numbers.
        return cells.to_numpy(np.float64)
    return meanings(cells, parsing.number, number_format, np.float64)
