"""How well a table fits its schema. The findings are exact, and only for the data's holder."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from flower_raco.arrays import Floats, Mask
from flower_raco.data import encoding, parsing, tensors
from flower_raco.data.datasets import as_table
from flower_raco.data.reading import Source, describe, read_table
from flower_raco.data.schema import Column, Input, Schema
from flower_raco.errors import DataWarning, UserError, listing

# Shares of a column: a few odd cells are normal, and many mean a mistake.
_MANY = 0.2
_MOST = 0.5


@dataclass(frozen=True)
class Finding:
    text: str
    blocks: bool = False
    """Whether a result from this table would be worthless, so that nothing should be spent."""


def read_checked(
    source: Source, schema: Schema, names: Sequence[str] | None = None
) -> pd.DataFrame:
    """Read a table for its holder: warn of what is odd, and refuse what is clearly wrong."""
    table = read_table(as_table(source, schema), names or schema.names, schema.encoding)
    findings = list(inspect(table, schema))
    for finding in findings:
        if finding.blocks:
            raise UserError(f"{describe(source)}: {finding.text}")
    for finding in findings:
        warnings.warn(f"{describe(source)}: {finding.text}", DataWarning, stacklevel=3)
    return table


def inspect(table: pd.DataFrame, schema: Schema) -> Iterator[Finding]:
    featureless = np.ones(len(table), dtype=bool)
    for name, column in schema.columns.items():
        if name not in table:
            continue
        cells = table[name]
        if column.categories:
            known = encoding.codes(cells, column.categories, schema.decimal) < len(
                column.categories
            )
            yield from _categories(cells, known)
        else:
            values = encoding.numbers(cells, schema.decimal)
            known = ~np.isnan(values)
            yield from _numbers(cells, values, column, schema.decimal)
        featureless &= ~(known & column.feature)
        if len(cells) and not known.any() and not _filled(cells).any():
            yield Finding(f"{name!r} is empty in every row")
    if schema.input:
        yield from _inputs(table[schema.input.column], schema.input, schema.label in table)
    elif featureless.any():
        yield Finding(f"{_share(featureless)} have no usable feature")
    if schema.label in table:
        yield from (_targets if schema.range else _labels)(table[schema.label], schema)
    if schema.person in table and (nobody := pd.isna(encoding.people_of(table, schema))).any():
        text = f"{_share(nobody)} have no {schema.person!r} and are left out"
        yield Finding(text, blocks=bool(nobody.all()))


def _labels(cells: pd.Series, schema: Schema) -> Iterator[Finding]:
    labels = encoding.codes(cells, schema.classes, schema.decimal)
    unusable = labels == len(schema.classes)
    if unusable.any():
        misspelt = _filled(cells) & unusable
        lacks_a_class = len(np.unique(labels[~unusable])) < len(schema.classes)
        yield Finding(
            f"in {_share(unusable)}, {schema.label!r} is none of the classes "
            f"{listing(map(repr, schema.classes))} but {_examples(cells[unusable])}; "
            "such rows are left out",
            blocks=bool(unusable.all() or (lacks_a_class and _repeats(cells[misspelt]))),
        )


def _targets(cells: pd.Series, schema: Schema) -> Iterator[Finding]:
    values, (low, high) = encoding.numbers(cells, schema.decimal), schema.span
    yield from _numbers(cells, values, Column(min=low, max=high), schema.decimal)
    if (unusable := ~np.isfinite(values)).any():
        text = f"{_share(unusable)} have no number as {schema.label!r} and are left out"
        yield Finding(text, blocks=bool(unusable.all()))


def _inputs(cells: pd.Series, spec: Input, labelled: bool) -> Iterator[Finding]:
    """A labelled row can be left out, but every row needs its prediction."""
    flaws = pd.Series([tensors.flaw(cell, spec) for cell in cells], dtype=object)
    if (flawed := flaws.notna().to_numpy()).any():
        blocks = not labelled or flawed.mean() > _MANY
        yield Finding(
            f"in {_share(flawed)}, the input does not fit data.input; in row "
            f"{flawed.argmax() + 1} it {flaws[flawed].iloc[0]}"
            + ("" if blocks else "; such rows are left out"),
            blocks=bool(blocks),
        )


def _categories(cells: pd.Series, known: Mask) -> Iterator[Finding]:
    undeclared = ~known & _filled(cells)
    if undeclared.sum() > _MANY * len(cells):
        yield Finding(
            f"in {_share(undeclared)}, {cells.name!r} is not a declared category but "
            f"{_examples(cells[undeclared])}; such cells count as empty"
        )


def _numbers(cells: pd.Series, values: Floats, column: Column, decimal: str) -> Iterator[Finding]:
    filled = _filled(cells)
    unreadable = np.isnan(values) & filled
    if unreadable.any():
        other = "," if decimal == "." else "."
        otherwise = np.isfinite(encoding.numbers(cells[unreadable], other)).sum()
        advice = f'if "{other}" is the decimal mark, set decimal = "{other}"; if it separates '
        yield Finding(
            f"in {_share(unreadable)}, {cells.name!r} is not a number but "
            f"{_examples(cells[unreadable])}; "
            + (advice + "thousands, remove it" if otherwise else "such cells count as empty"),
            blocks=bool(otherwise > 1 or unreadable.sum() > max(1, _MOST * filled.sum())),
        )
    outside = (values < column.min) | (values > column.max)  # type: ignore[operator]
    if outside.sum() > _MANY * len(cells):
        yield Finding(
            f"in {_share(outside)}, {cells.name!r} lies outside its bounds "
            f"{column.min:g} to {column.max:g}; such values are clamped"
        )


def _filled(cells: pd.Series) -> Mask:
    return encoding.each(cells, lambda text, _: not parsing.is_missing(text), ".").astype(bool)


def _repeats(cells: pd.Series) -> bool:
    return bool(cells.astype(str).duplicated().any())


def _share(rows: Mask) -> str:
    return f"{rows.sum():,} of {len(rows):,} rows"


def _examples(cells: pd.Series) -> str:
    commonest = cells.astype(str).fillna("").value_counts().index[:3]
    return " or ".join(repr(text[:40]) for text in commonest)
