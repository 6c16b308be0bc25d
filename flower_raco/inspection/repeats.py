"""Finding records that are given twice.

Such a record would enter each sum twice, while the noise and the privacy budget cover it only once.

Rows that merely look alike are different records, and a data frame's index proves nothing. Three
things do show a repeat: a torch `Subset` or `ConcatDataset` that reaches one item twice, two tables
that are the same in every cell, and a rare class whose rows recur far more than chance explains.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence, Sized
from contextlib import suppress
from datetime import datetime
from functools import cache, partial

import numpy as np
import pandas as pd

from flower_raco.core.base.arrays import Ints, digest_of
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import Dataset, cells_of_item, item_origins, parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Source
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import DateFormats, NumberFormat
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.sources import read_whole_source

_SAVED_INDEX = re.compile(r"(unnamed: \d+)?")
"""Matches the normalised title of a data frame's index that was saved to a file as a column."""
_ODD_MIXER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. A product with it spreads each bit of a hash over the higher."""
_EXACT_IN_A_FLOAT = 2**53
_MIN_COPIED_ROWS, _MIN_COPIED_SHARE = 20, 0.25
"""How many of a class's different rows must recur, and what share, to suggest oversampling.

Drawing just half as many rows again, at random, already copies about 40% of them.
"""
_ABOVE_CHANCE = 10
"""How many times more often than chance, or than in other classes, those rows must recur."""


def find_overlapping_datasets(sources: Sequence[Source], schema: Schema) -> tuple[int, int] | None:
    """Find two data sets that take the same item from an underlying data set.

    The underlying data set may have been loaded separately for each, as Flower apps often do.

    Args:
        sources: The tables and data sets to compare.
        schema: The job's schema, by which items are compared.

    Returns:
        The indices of the two in `sources`, or None if no two overlap.
    """
    bases: dict[int, Dataset] = {}

    @cache
    def item(base: int, index: int) -> Hashable:
        try:
            row = cells_of_item(bases[base][index], schema)
        except Exception:  # Perhaps no Subset uses this item. Treat it as equal to no other.
            return base
        return digest_of((name, _comparable(row[name])) for name in sorted(row))

    @cache
    def are_copies(one: int, other: int) -> bool:
        indices = range(len(bases[one])) if one != other else ()
        return all(item(one, index) == item(other, index) for index in indices)

    users: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for position, source in enumerate(sources if len(sources) > 1 else ()):
        for _, base, index in item_origins(source):
            bases[id(base)] = base
            # Only data sets of one length and with one first item can be copies of each other.
            kind = (len(base), item(id(base), 0)) if isinstance(base, Sized) else id(base)
            earlier = users[kind, index]
            for other_position, other_base in earlier:
                if other_position != position and are_copies(other_base, id(base)):
                    return other_position, position
            earlier.append((position, id(base)))
    return None


def _comparable(cell: object) -> object:
    """Return a cell as an array that `digest_of` can hash."""
    return cell if isinstance(cell, np.ndarray) else np.array(repr(cell))


def find_identical_tables(
    sources: Sequence[Source], records: Sequence[Records], schema: Schema
) -> tuple[int, int] | None:
    """Find two tables with the same rows, in any order and in any file format.

    Columns that the job ignores are compared too, so an id column tells two small tables apart.

    Args:
        sources: The tables and data sets to compare. Those whose records look alike are read again.
        records: The encoded records of each source. An empty source matches no other.
        schema: The job's schema.

    Returns:
        The indices of the two in `sources`, or None if all differ.
    """
    alike: dict[bytes, list[int]] = defaultdict(list)
    for position, encoded in enumerate(records if len(records) > 1 else ()):
        if len(encoded):
            alike[_totals(encoded)].append(position)
    for positions in (positions for positions in alike.values() if len(positions) > 1):
        first_positions: dict[bytes, int] = {}
        for position in positions:
            first = first_positions.setdefault(_digest(sources[position], schema), position)
            if first != position:
                return first, position
    return None


def _totals(records: Records) -> bytes:
    """Hash the records' column sums, rounded to float32 so that row order does not matter."""
    inputs = records.inputs
    arrays = [inputs.numbers, inputs.places.T] if isinstance(inputs, CompactRows) else [inputs]
    sums = [np.abs(array).sum(axis=0, dtype=np.float64).astype(np.float32) for array in arrays]
    return digest_of(("sum", each) for each in [np.bincount(records.labels), *sums])


def find_oversampled_class(source: Source, records: Records, schema: Schema) -> str | None:
    """Look for a rare class whose rows were copied, as is done to balance the classes.

    Many of its rows must recur in every cell, including those that the job ignores. Rows with few
    possible values recur by chance. So the class must also have varied rows, and the rows of the
    other classes must hardly recur.

    Args:
        source: The table or data set. It is read again only if its records suggest oversampling.
        records: Its encoded records.
        schema: The job's schema.

    Returns:
        An error message that names the class, or None if no class looks oversampled.
    """
    if schema.range or not _recurring_classes(_encoded_hashes(records), records.labels):
        return None
    table, own_schema = read_whole_source(source, schema)
    cells = pd.DataFrame(_cell_hashes(table, own_schema))
    labels = ParsedTable(table, own_schema).labels
    rows = pd.util.hash_pandas_object(cells, index=False).to_numpy().view(np.int64)
    for label in _recurring_classes(rows, labels):
        own = cells[labels == label]
        different = own.drop_duplicates()
        copies = len(own) - len(different)
        by_chance = math.comb(len(own), 2) * _probability_of_match(different)
        if label < len(schema.classes) and copies > _ABOVE_CHANCE * by_chance:
            return (
                f"{copies:,} of the {len(own):,} rows of class {schema.classes[label]!r} are exact "
                "copies of others, as after oversampling, so the noise would be too small to "
                "protect those records (if they are different people, add a column of ids)"
            )
    return None


def _encoded_hashes(records: Records) -> Ints:
    """Return a hash of each record's inputs."""
    inputs = records.inputs
    if not isinstance(inputs, CompactRows):
        return np.array([hash(row.tobytes()) for row in inputs], np.int64)
    hashes = np.zeros(len(records), np.uint64)
    for column in (*inputs.numbers.T, *inputs.places):
        hashes ^= column.view(f"u{column.itemsize}")
        hashes *= _ODD_MIXER
        hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


def _recurring_classes(rows: Ints, labels: Ints) -> list[int]:
    """Return the classes whose rows, given as hashes, recur far more than the largest class's."""
    if not len(rows):
        return []
    classes = np.flatnonzero(np.bincount(labels))
    copies = [np.unique(rows[labels == label], return_counts=True)[1] for label in classes]
    different, recurring = np.array([(len(each), (each > 1).sum()) for each in copies]).T
    shares = recurring / different
    least_share = max(_MIN_COPIED_SHARE, _ABOVE_CHANCE * shares[different.argmax()])
    return list(classes[(recurring >= _MIN_COPIED_ROWS) & (shares >= least_share)])


def _probability_of_match(rows: pd.DataFrame) -> float:
    """Estimate the probability that two rows agree in every cell, if columns are independent."""
    counts = (cells.value_counts().to_numpy() for _, cells in rows.items())
    return math.prod(float(each @ (each - 1)) / math.perm(len(rows), 2) for each in counts)


def _digest(source: Source, schema: Schema) -> bytes:
    """Hash all of a table's cells, ignoring their order. The hash is valid only in this process."""
    columns = _cell_hashes(*read_whole_source(source, schema))
    order = np.lexsort([columns[title] for title in sorted(columns)])
    return digest_of((title, columns[title][order]) for title in sorted(columns))


def _cell_hashes(table: pd.DataFrame, schema: Schema) -> dict[str, Ints]:
    """Return a hash of each cell, by its column's normalised title. A saved index is left out."""
    columns = {}
    if schema.inputs:
        arrays = encoding.stack_arrays(ParsedTable(table, schema).arrays, schema.inputs)
        columns[""] = np.array([hash(row.tobytes()) for row in arrays])
        table = table.drop(columns=schema.inputs.columns)
    hash_cell = partial(_hash, date_format=schema.date_format)
    for title, cells in table.items():
        key = parsing.normalised_text(str(title))
        if not _SAVED_INDEX.fullmatch(key):
            columns[key] = parse_cells(cells, hash_cell, schema.number_format, np.int64)
    return columns


def _hash(text: str, number_format: NumberFormat, date_format: DateFormats) -> int:
    """Hash a cell, ignoring what a change of file format alters, such as a float's last digits."""
    for each in [date_format] if isinstance(date_format, str) else date_format or ():
        with suppress(ValueError):
            text = datetime.strptime(text.strip(), each).isoformat()
    value = parsing.number(text, number_format)
    if math.isfinite(value) and abs(value) < _EXACT_IN_A_FLOAT:
        return hash(f"{round(value)} {np.float32(value) + 0}")
    with suppress(ValueError):
        text = datetime.fromisoformat(text.strip()).isoformat()
    return hash("" if parsing.is_missing(text) else text.strip())
