"""From a table to encoded records, by the schema alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.arrays import Floats, Ints
from flower_raco.data import parsing, tensors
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
    if schema.input:
        usable &= np.array([f is None for f in flaws(table, schema.input)], dtype=bool)
    # Rows are dropped last, so that no fault in reading one can depend on the job's classes.
    kept = slice(None) if usable.all() else usable
    if schema.person:
        numbered: dict[str, int] = {}
        people = np.array([numbered.setdefault(name, len(numbered)) for name in people[kept]])
    return Records(
        inputs=encode_inputs(table, schema)[kept],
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
        return tensors.stacked(readable(table[schema.input.column]), schema.input)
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
    return each(table[schema.person], parsing.person, schema.decimal)


def codes(cells: pd.Series, values: tuple[Value, ...], decimal: str) -> Ints:
    matchers = {mark: parsing.Matcher(values, mark) for mark in {".", decimal}}
    return each(cells, lambda text, mark: matchers[mark](text), decimal).astype(np.int64)


def measured(cells: pd.Series, column: Column, schema: Schema) -> Floats:
    return days(cells, schema.date_format) if column.is_date else numbers(cells, schema.decimal)


def days(cells: pd.Series, date_format: str | None) -> Floats:
    return each(cells, lambda text, _: parsing.day(text, date_format), ".").astype(np.float64)


def numbers(cells: pd.Series, decimal: str) -> Floats:
    if cells.dtype in (np.float64, np.int64):  # Their text would read back as the same numbers.
        return cells.to_numpy(np.float64)
    return each(cells, parsing.number, decimal).astype(np.float64)


def each(cells: pd.Series, meaning: Callable[[str, str], Any], decimal: str) -> NDArray[Any]:
    """Apply `meaning(text, decimal mark)` to every cell, once for each distinct one."""
    if cells.dtype.kind == "O" and not isinstance(
        cells.dtype, pd.StringDtype | pd.CategoricalDtype
    ):
        # Python holds 1 and True equal, so whichever came first would speak for both.
        return np.array(
            [meaning(*_spelled(cell, decimal)) for cell in readable(cells)], dtype=object
        )
    index, distinct = pd.factorize(cells)  # Missing cells get the index -1.
    meanings = [meaning(*_spelled(cell, decimal)) for cell in (*readable(distinct), None)]
    return np.array(meanings, dtype=object)[index]


def flaws(table: pd.DataFrame, spec: Input) -> list[str | None]:
    return [tensors.flaw(cell, spec) for cell in readable(table[spec.column])]


def readable(cells: pd.Series | pd.Index) -> Sequence[object]:
    """As Python's values. One that has none, such as a date in the year 0, is missing."""
    try:
        return list(cells.to_numpy())
    except Exception:
        if len(cells) <= 1:
            return [None] * len(cells)
    halves = np.array_split(np.arange(len(cells)), 2)
    return [cell for half in halves for cell in readable(cells.take(half))]


def _spelled(cell: object, decimal: str) -> tuple[str, str]:
    """A cell's text and its decimal mark. The job's mark is for cells that arrive as text."""
    if isinstance(cell, str):
        return cell, decimal
    if isinstance(cell, float | np.floating):
        return ("" if np.isnan(cell) else str(cell + 0)), "."  # Adding 0 turns -0.0 into 0.0.
    return ("" if cell is None or cell is pd.NA or cell is pd.NaT else str(cell)), "."


def _scaled(values: Floats, column: Column) -> Floats:
    ends = np.array(column.ends)
    clamped = np.clip(values, *ends)
    if column.scale == "log":
        clamped, ends = (np.sign(each) * np.log1p(np.abs(each)) for each in (clamped, ends))
    with np.errstate(invalid="ignore"):
        unit = (clamped - ends[0]) / (ends[1] - ends[0])
    scaled: Floats = np.nan_to_num(2 * unit - 1, nan=0.0).clip(-1, 1)
    return scaled
