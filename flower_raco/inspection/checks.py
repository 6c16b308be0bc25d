"""How well a table fits its schema. The findings are exact, and only for the data's holder."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Ints, Mask
from flower_raco.core.base.errors import DataWarning, UserError, listing
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import MAX_CELL, longest_text
from flower_raco.core.records.delimited import Flaws
from flower_raco.core.records.encoding import Judged, Parsed
from flower_raco.core.records.reading import FLAWS, Source, source_name
from flower_raco.core.spec.columns import ImageColumn, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands, MergedCategories, Value, described_values
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.findings import (
    MANY,
    Finding,
    examples,
    filled,
    filled_among,
    share,
    spellings,
)
from flower_raco.inspection.numbers import NumberChecks
from flower_raco.inspection.reading import as_owners_table, flaw_warnings, read_table
from flower_raco.inspection.totals import total_rows

MAX_KEPT = 2_000_000_000
"""The most features that a site's encoded rows may keep in all, which take up to 40 GB."""
_IN_THE_JOB = "under [data] in the job, or as --set data.KEY=VALUE"


def read_checked(
    source: Source,
    schema: Schema,
    names: Sequence[str] | None = None,
    embedder: OwnerEmbedder | None = None,
) -> Parsed:
    """Read a table for its holder: warn of what is odd, and refuse what is clearly wrong."""
    names, embedder = names or schema.names, (embedder or OwnerEmbedder()).beside(source)
    table = read_table(
        as_owners_table(source, schema, names), names, schema.encoding, schema.header
    )
    findings = dict.fromkeys(inspect(parsed := Parsed(table, schema, embedder)))
    for finding in findings:
        if finding.blocks:
            raise UserError(f"{source_name(source)}: {finding.told(_IN_THE_JOB)}")
    for finding in findings:
        text = f"{source_name(source)}: {finding.told(_IN_THE_JOB)}"
        warnings.warn(text, DataWarning, stacklevel=3)
    return parsed


def inspect(parsed: Parsed) -> Iterator[Finding]:
    table, schema = parsed.table, parsed.schema
    if schema.label in table and len(table) * schema.kept > MAX_KEPT:
        size = f"{len(table):,} rows of {schema.kept:,} numbers"
        yield Finding(f"{size} are past the limit of {MAX_KEPT:,} numbers at a site", blocks=True)
        return
    yield from map(Finding, flaw_warnings(table.attrs.get(FLAWS, Flaws())))
    for title, cells in table.items():
        if longest_text(cells) > MAX_CELL:
            text = f"a cell of {title!r} is past the limit of {MAX_CELL:,} characters; shorten it"
            yield Finding(text, blocks=True)
    featureless = np.ones(len(table), dtype=bool)
    for name, column in schema.columns.items():
        if (source := column.reads(name)) not in table:
            continue
        cells, values = table[source], parsed.column(name)
        known = column.is_known(values)
        if isinstance(column, NumberColumn):
            yield from NumberChecks(parsed, cells, values).within(column)
        elif isinstance(column.categories, Bands):
            yield from _banded(parsed, cells, column.categories)
        elif isinstance(column, ImageColumn):
            yield from _images(cells, known, parsed.embedder.images)
        elif (odd := filled_among(cells, ~known)).sum() > MANY * len(cells):
            yield Finding(
                f"in {share(odd)}, {source!r} is not {column.expected} but "
                f"{examples(cells[odd])}; such cells count as empty"
            )
        yield from _swallowed(source, values, column.categories)
        featureless &= ~(known & column.feature)
        if len(cells) and not known.any() and not filled(cells).any():
            yield Finding(f"{source!r} is empty in every row")
    if schema.input:
        yield from _inputs(parsed.arrays, schema.label in table)
    elif featureless.any():
        yield Finding(
            f"{share(featureless)} have no usable feature, as row {featureless.argmax() + 1}"
        )
    yield from total_rows(parsed)
    if schema.label in table:
        yield from (_targets if schema.range else _labels)(table[schema.label], parsed)
    if schema.person in table and (nobody := pd.isna(parsed.people)).any():
        text = f"{share(nobody)} have no {schema.person!r} and are left out"
        yield Finding(text, blocks=bool(nobody.all()))


def _labels(cells: pd.Series, parsed: Parsed) -> Iterator[Finding]:
    labels, schema = parsed.labels, parsed.schema
    unusable = labels == len(schema.classes)
    if isinstance(schema.classes, Bands):
        yield from _banded(parsed, cells, schema.classes)
    yield from _swallowed(schema.label, labels, schema.classes)
    if unusable.any():
        misspelt = filled_among(cells, unusable)
        lacks_a_class = len(np.unique(labels[~unusable])) < len(schema.classes)
        yield Finding(
            f"in {share(unusable)}, {schema.label!r} is none of the classes "
            f"{listing(described_values(schema.classes))} but {examples(cells[unusable])}; "
            "such rows are left out",
            blocks=bool(unusable.all() or (lacks_a_class and _repeats(cells[misspelt]))),
        )


def _swallowed(name: str, codes: Ints, values: Sequence[Value]) -> Iterator[Finding]:
    """A misspelt value leaves no cell unknown if another name takes the rest, so it is told of."""
    if (
        isinstance(values, MergedCategories)
        and values.rest is not None
        and (codes == values.rest).any()
    ):
        counts = np.bincount(codes, minlength=len(values))
        if absent := [
            each for each, count in zip(described_values(values), counts, strict=False) if not count
        ]:
            yield Finding(
                f"no cell of {name!r} is {listing(absent, 4)}; check the spelling, since "
                f"{values[values.rest]!r} takes all the rest"
            )


def _banded(parsed: Parsed, cells: pd.Series, bands: Bands) -> Iterator[Finding]:
    values = encoding.numbers(cells, parsed.schema.number_format)
    return NumberChecks(parsed, cells, values).in_bands(bands)


def _targets(cells: pd.Series, parsed: Parsed) -> Iterator[Finding]:
    schema = parsed.schema
    values, (low, high) = parsed.targets, schema.span
    yield from NumberChecks(parsed, cells, values).within(NumberColumn(min=low, max=high))
    if (unusable := ~np.isfinite(values)).any():
        text = f"{share(unusable)} have no number as {schema.label!r} and are left out"
        yield Finding(text, blocks=bool(unusable.all()))


def _inputs(arrays: Sequence[Judged], labelled: bool) -> Iterator[Finding]:
    """Findings on arrays that do not fit `data.input`.

    A labelled row can be left out, but every row of an unlabelled table needs its prediction.
    """
    flaws = pd.Series([a if isinstance(a, str) else None for a in arrays], dtype=object)
    if (flawed := flaws.notna().to_numpy()).any():
        blocks = not labelled or flawed.mean() > MANY
        yield Finding(
            f"in {share(flawed)}, the input does not fit data.input; in row "
            f"{flawed.argmax() + 1} {flaws[flawed].iloc[0]}"
            + ("" if blocks else "; such rows are left out"),
            blocks=bool(blocks),
        )


def _images(cells: pd.Series, known: Mask, folder: object) -> Iterator[Finding]:
    if (unread := filled_among(cells, ~known)).any():
        blocks = bool(unread.sum() > max(known.sum(), 1))
        where = (
            f"paths lead from {Path(str(folder)).absolute()}" if folder else "no folder is named"
        )
        advice = (
            f"{where}; name the right one as `images`" if blocks else "such cells count as empty"
        )
        text = f"in {share(unread)}, {cells.name!r} is no image that can be read"
        yield Finding(f"{text}, as with {examples(cells[unread])}; {advice}", blocks)


def _repeats(cells: pd.Series) -> bool:
    return len(spellings(cells)) < len(cells)
