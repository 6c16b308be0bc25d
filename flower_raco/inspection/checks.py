"""Checking how well a data table matches the columns and classes that the job declares.

The findings quote cells and exact counts, so they are only for the data's owner.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Ints, Mask
from flower_raco.core.base.errors import DataWarning, UserError, listing
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import MAX_CELL
from flower_raco.core.records.delimited import Flaws
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.encoding import CheckedArrays, ParsedTable
from flower_raco.core.records.reading import FLAWS, Source, source_name
from flower_raco.core.spec.columns import ImageColumn, ListColumn, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Bands, MergedCategories, Value, described_values
from flower_raco.inspection.codes import check_list, check_stars
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.inspection.findings import (
    MANY,
    Finding,
    count_texts,
    example_texts,
    filled_among,
    is_filled,
    longest_text,
    rows_in_words,
)
from flower_raco.inspection.numbers import NumberChecks
from flower_raco.inspection.outputs import check_outputs
from flower_raco.inspection.reading import as_owners_table, flaw_warnings, read_table
from flower_raco.inspection.totals import total_rows
from flower_raco.inspection.weights import check_weights

MAX_KEPT = 2_000_000_000
"""The most features that a site may store over all its encoded rows. They take up to 40 GB."""
_IN_THE_JOB = "under [data] in the job, or as --set data.KEY=VALUE"


def read_checked(
    source: Source,
    schema: Schema,
    names: Sequence[str] | None = None,
    embedder: OwnerEmbedder | None = None,
) -> ParsedTable:
    """Read a table for its owner, with a `DataWarning` for anything that looks unintended.

    Args:
        source: A path, a table or a data set.
        schema: The job's schema.
        names: The columns to read. By default, all that training needs.
        embedder: What embeds text and images. By default, an `OwnerEmbedder`.

    Returns:
        The parsed table.

    Raises:
        UserError: If the table cannot be read, or fits so badly that a result would be worthless.
    """
    names, embedder = names or schema.names, (embedder or OwnerEmbedder()).beside(source)
    given = as_owners_table(source, schema, names)
    parsed = ParsedTable(read_table(given, names, schema.encoding, schema.header), schema, embedder)
    report_findings(inspect(parsed), source_name(source), _IN_THE_JOB)
    return parsed


def report_findings(findings: Iterable[Finding], name: str, where: str) -> None:
    """Give a `DataWarning` for each problem in a table, unless one of them is an error.

    Args:
        findings: The problems, as from `inspect`.
        name: How messages refer to the table.
        where: The place for any setting that a message proposes, such as "in the site file".

    Raises:
        UserError: If the table fits so badly that a result would be worthless.
    """
    # Blocking findings come first, so that no warning precedes the error.
    for finding in sorted(dict.fromkeys(findings), key=lambda each: not each.blocks):
        text = f"{name}: {finding.told(where)}"
        if finding.blocks:
            raise UserError(text)
        warnings.warn(text, DataWarning, stacklevel=4)


def inspect(parsed: ParsedTable) -> Iterator[Finding]:
    """Yield a problem for each way in which a table differs from what the job declares.

    Args:
        parsed: The table and its schema. Columns that the table lacks are not checked.
    """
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
    for name, column in schema.stored_columns.items():
        if (source := column.reads(name)) not in table:
            continue
        cells, values = table[source], parsed.column(name)
        known = column.is_known(values)
        if isinstance(column, NumberColumn):
            yield from NumberChecks(parsed, cells, values, column.unit).within(column)
        elif isinstance(column.categories, Bands):
            yield from _check_bands(parsed, cells, column.categories, column.unit)
        elif isinstance(column, ImageColumn):
            yield from _check_images(cells, known, parsed.embedder.images)
        elif isinstance(column, ListColumn):
            yield from check_list(cells, values, column, schema.number_format)
        elif (unknown := filled_among(cells, ~known)).sum() > MANY * len(cells):
            yield Finding(
                f"in {rows_in_words(unknown)}, {source!r} is not {column.expected} but "
                f"{example_texts(cells[unknown])}; such cells count as empty"
            )
        yield from _check_merged_categories(source, values, column.categories)
        if not isinstance(column, ListColumn):
            yield from check_stars(cells, column.categories)
        featureless &= ~(known & column.feature)
        if len(cells) and not known.any() and not is_filled(cells).any():
            yield Finding(f"{source!r} is empty in every row")
    # An empty list is an answer, and is suspect only beside other features that are unusable.
    has_only_lists = all(isinstance(each, ListColumn) for each in schema.features.values())
    if schema.input:
        yield from _check_inputs(parsed.arrays, schema.label in table)
    elif featureless.any() and not has_only_lists:
        first = featureless.argmax() + 1
        yield Finding(f"{rows_in_words(featureless)} have no usable feature, such as row {first}")
    yield from check_outputs(parsed)
    yield from check_weights(parsed)
    yield from total_rows(parsed)
    if schema.label in table:
        yield from (_check_targets if schema.range else _check_classes)(table[schema.label], parsed)
    if schema.person in table and (lacks_person := pd.isna(parsed.people)).any():
        text = f"{rows_in_words(lacks_person)} have no {schema.person!r} and are left out"
        yield Finding(text, blocks=bool(lacks_person.all()))


def _check_classes(cells: pd.Series, parsed: ParsedTable) -> Iterator[Finding]:
    """Report labels that match no class.

    This is an error if no row is usable, or if a class never occurs while an unknown label
    repeats, which suggests that the class is misspelt.
    """
    labels, schema = parsed.labels, parsed.schema
    unusable = labels == len(schema.classes)
    if isinstance(schema.classes, Bands):
        yield from _check_bands(parsed, cells, schema.classes, schema.unit)
    yield from _check_merged_categories(schema.label, labels, schema.classes)
    yield from check_stars(cells, schema.classes)
    if unusable.any():
        misspelt = filled_among(cells, unusable)
        lacks_a_class = len(np.unique(labels[~unusable])) < len(schema.classes)
        classes, found = listing(described_values(schema.classes)), example_texts(cells[unusable])
        what = f"none of the classes {classes} but {found}" if misspelt.any() else "empty"
        outcome = "such rows are left out"
        if unusable.all() and not misspelt.any():
            outcome += ", and only `validate --no-labels` needs none"
        yield Finding(
            f"in {rows_in_words(unusable)}, {schema.label!r} is {what}; {outcome}",
            blocks=bool(unusable.all() or (lacks_a_class and _has_repeated_text(cells[misspelt]))),
        )


def _check_merged_categories(title: str, codes: Ints, values: Sequence[Value]) -> Iterator[Finding]:
    """Report merged categories that never occur, when a wildcard category has cells.

    The wildcard would absorb the cells of a misspelt value, so no other check would notice.
    """
    if not isinstance(values, MergedCategories) or values.rest is None:
        return
    counts = np.bincount(codes, minlength=len(values))
    absent = [name for index, name in enumerate(described_values(values)) if not counts[index]]
    if absent and counts[values.rest]:
        yield Finding(
            f"no cell of {title!r} is {listing(absent, 4)}; check the spelling, since "
            f"{values[values.rest]!r} takes all the rest"
        )


def _check_bands(
    parsed: ParsedTable, cells: pd.Series, bands: Bands, unit: str | None
) -> Iterator[Finding]:
    """Report problems with the numbers in a column that is binned into named intervals."""
    values = encoding.numbers(cells, parsed.schema.number_format, unit)
    return NumberChecks(parsed, cells, values, unit).in_bands(bands)


def _check_targets(cells: pd.Series, parsed: ParsedTable) -> Iterator[Finding]:
    """Report a regression's labels that are not numbers, or do not suit the job's range."""
    schema = parsed.schema
    values, (low, high) = parsed.targets, schema.span
    yield from NumberChecks(parsed, cells, values, schema.unit).within(
        NumberColumn(min=low, max=high)
    )
    if (unusable := ~np.isfinite(values)).any():
        text = f"{rows_in_words(unusable)} have no number as {schema.label!r} and are left out"
        yield Finding(text, blocks=bool(unusable.all()))


def _check_inputs(arrays: Sequence[CheckedArrays], labelled: bool) -> Iterator[Finding]:
    """Report arrays that do not match `data.input`.

    A few rows of a labelled table can be left out. In an unlabelled table every row needs a
    prediction, so one bad row is an error.
    """
    flaws = pd.Series([a if isinstance(a, str) else None for a in arrays], dtype=object)
    if (flawed := flaws.notna().to_numpy()).any():
        blocks = not labelled or flawed.mean() > MANY
        yield Finding(
            f"in {rows_in_words(flawed)}, the input does not fit data.input; in row "
            f"{flawed.argmax() + 1} {flaws[flawed].iloc[0]}"
            + ("" if blocks else "; such rows are left out"),
            blocks=bool(blocks),
        )


def _check_images(cells: pd.Series, known: Mask, folder: Folder) -> Iterator[Finding]:
    """Report images that cannot be read. If most cannot, the folder is probably wrong."""
    if (unread := filled_among(cells, ~known)).any():
        blocks = bool(unread.sum() > max(known.sum(), 1))
        advice = "such cells count as empty"
        if blocks:
            where = f"paths start at {Path(folder).absolute()}" if folder else "no folder is named"
            advice = f"{where}; name the right one as `images`"
        text = f"in {rows_in_words(unread)}, {cells.name!r} is not a readable image"
        yield Finding(f"{text}, for example {example_texts(cells[unread])}; {advice}", blocks)


def _has_repeated_text(cells: pd.Series) -> bool:
    """Return whether any two cells have the same text."""
    return len(count_texts(cells)) < len(cells)
