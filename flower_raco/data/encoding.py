"""From a table to encoded records, by the schema alone."""

import math
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.arrays import Floats, Ints
from flower_raco.data import parsing, tensors
from flower_raco.data.cells import meanings, stored
from flower_raco.data.records import Records
from flower_raco.data.schema import Column, Input, Schema, Value


def encode(table: pd.DataFrame, schema: Schema) -> Records:
    """The rows that have a usable label, and a person and an input if the job names those."""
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
    """Numbers scaled to [-1, 1] by their bounds, categories one-hot, and a constant 1."""
    if schema.input:
        return tensors.stacked(judged_inputs(table, schema.input), schema.input)
    inputs = np.zeros((len(table), schema.width))
    for name, slot in schema.slots.items():
        column = schema.columns[name]
        if column.categories:
            hot = slot.start + codes(table[name], column.categories, schema.decimal)
            inputs[np.arange(len(table)), hot] = 1
        else:
            inputs[:, slot.start] = _scaled(measured(table[name], column, schema), column)
    inputs[:, -1] = 1
    return inputs


def people_of(table: pd.DataFrame, schema: Schema) -> NDArray[Any]:
    if schema.person is None:
        return np.arange(len(table))
    return meanings(table[schema.person], parsing.person, schema.decimal)


def codes(cells: pd.Series, values: tuple[Value, ...], decimal: str) -> Ints:
    matchers = {mark: parsing.Matcher(values, mark) for mark in {".", decimal}}
    return meanings(cells, lambda text, mark: matchers[mark](text), decimal).astype(np.int64)


def measured(cells: pd.Series, column: Column, schema: Schema) -> Floats:
    return days(cells, schema.date_format) if column.is_date else numbers(cells, schema.decimal)


def days(cells: pd.Series, date_format: str | None) -> Floats:
    return meanings(cells, lambda text, _: parsing.day(text, date_format), ".").astype(np.float64)


def numbers(cells: pd.Series, decimal: str) -> Floats:
    if cells.dtype in (np.float64, np.int64):  # Their text would read back as the same numbers.
        return cells.to_numpy(np.float64)
    return meanings(cells, parsing.number, decimal).astype(np.float64)


def judged_inputs(table: pd.DataFrame, spec: Input) -> list[tensors.Judged]:
    return [tensors.judged(cell, spec) for cell in stored(table[spec.column])]


def _scaled(values: Floats, column: Column) -> Floats:
    ends = np.array(column.ends)
    clamped = np.clip(values, *ends)
    if column.scale == "log":
        clamped, ends = _signed_log(clamped), _signed_log(ends)
    with np.errstate(invalid="ignore"):
        unit = (clamped - ends[0]) / (ends[1] - ends[0])
    scaled: Floats = np.nan_to_num(2 * unit - 1, nan=0.0).clip(-1, 1)
    return scaled


def _signed_log(values: Floats) -> Floats:
    """A value at a time, since NumPy picks its code for a logarithm by the whole array."""
    return np.copysign(np.fromiter(map(math.log1p, np.abs(values)), np.float64), values)
