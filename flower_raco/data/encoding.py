"""From a table to encoded records, by the schema alone."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.arrays import Floats, Ints
from flower_raco.data import parsing, tensors
from flower_raco.data.cells import meanings, stored
from flower_raco.data.columns.base import Column
from flower_raco.data.records import Records
from flower_raco.data.schema import Input, Schema
from flower_raco.data.values import Value


def encode(table: pd.DataFrame, schema: Schema) -> Records:
    """Encode the rows that have a usable label, and a person and an input if the job has those.

    Nothing is fitted: a row's features depend on its own cells and the schema alone. Unusable rows
    are left out without an error.
    """
    people, cells = people_of(table, schema), table[schema.label]
    if schema.range:
        targets, labels = numbers(cells, schema.decimal), np.zeros(len(table), np.int64)
        usable = np.isfinite(targets) & pd.notna(people)
    else:
        targets, labels = None, codes(cells, schema.classes, schema.decimal)
        usable = (labels < len(schema.classes)) & pd.notna(people)
    # No fault in reading a row may depend on the job's classes, so every row is read.
    if schema.input:
        arrays = judged_inputs(table, schema.input)
        usable &= np.array([not isinstance(array, str) for array in arrays], dtype=bool)
    kept = slice(None) if usable.all() else usable
    if schema.input:  # Only the site's own arrays take room, whatever shape the job declares.
        inputs = tensors.stacked(list(compress(arrays, usable)), schema.input)
    else:
        inputs = encode_inputs(table, schema)[kept]
    if schema.person:
        numbered: dict[str, int] = {}
        people = np.array([numbered.setdefault(name, len(numbered)) for name in people[kept]])
    return Records(
        inputs=inputs,
        labels=labels[kept],
        codes={
            name: codes(table[name], column.categories, schema.decimal)[kept]
            for name, column in schema.columns.items()
            if column.categories
        },
        people=people.astype(np.int64) if schema.person else np.arange(usable.sum()),
        targets=None if targets is None else targets[kept],
    )


def encode_inputs(table: pd.DataFrame, schema: Schema) -> NDArray[Any]:
    """The model's inputs: each row's encoded features and a constant 1, or its array."""
    if schema.input:
        return tensors.stacked(judged_inputs(table, schema.input), schema.input)
    inputs = np.zeros((len(table), schema.width))
    for name, slot in schema.slots.items():
        column = schema.columns[name]
        column.encode(parsed(table[name], column, schema), inputs[:, slot])
    inputs[:, -1] = 1
    return inputs


def people_of(table: pd.DataFrame, schema: Schema) -> NDArray[Any]:
    if schema.person is None:
        return np.arange(len(table))
    return meanings(table[schema.person], parsing.person, schema.decimal)


def codes(cells: pd.Series, values: tuple[Value, ...], decimal: str) -> Ints:
    """Each cell's index among the values, or the index after the last if it is none of them."""
    return meanings(cells, parsing.matching(values, decimal), decimal).astype(np.int64)


def parsed(cells: pd.Series, column: Column, schema: Schema) -> NDArray[Any]:
    """What each cell means to its kind of column."""
    if (parser := column.parser(schema)) is parsing.number:
        return numbers(cells, schema.decimal)
    return meanings(cells, parser, schema.decimal)


def days(cells: pd.Series, date_format: str | None) -> Floats:
    return meanings(cells, lambda text, _: parsing.day(text, date_format), ".").astype(np.float64)


def numbers(cells: pd.Series, decimal: str) -> Floats:
    if cells.dtype in (np.float64, np.int64):  # Their text would read back as the same numbers.
        return cells.to_numpy(np.float64)
    return meanings(cells, parsing.number, decimal).astype(np.float64)


def judged_inputs(table: pd.DataFrame, spec: Input) -> list[tensors.Judged]:
    return [tensors.judged(cell, spec) for cell in stored(table[spec.column])]
