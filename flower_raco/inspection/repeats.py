"""Finding records that are given twice.

Such a record would enter each sum twice, while the noise and the privacy budget cover it only once.

Rows that merely look alike are different records, and a data frame's index proves nothing. Two
things do show a repeat: a torch `Subset` or `ConcatDataset` that reaches one item twice, and two
tables that are the same in every cell.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence, Sized
from contextlib import suppress
from datetime import datetime
from functools import cache

import numpy as np

from flower_raco.core.base.arrays import digest_of
from flower_raco.core.records import encoding
from flower_raco.core.records.cells import Dataset, cells_of_item, item_origins, parse_cells
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import Source
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import NumberFormat
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.reading import as_owners_table, read_whole

_SAVED_INDEX = re.compile(r"(unnamed: \d+)?")
"""Matches the normalised title of a data frame's index that was saved to a file as a column."""
_EXACT_IN_A_FLOAT = 2**53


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


def _digest(source: Source, schema: Schema) -> bytes:
    """Hash all of a table's cells, ignoring their order. The hash is valid only in this process."""
    with warnings.catch_warnings(action="ignore"):  # The first read has already warned.
        given = as_owners_table(source, schema)
        table = read_whole(given, schema.names, schema.encoding, schema.header)
    columns = {}
    if schema.inputs:
        arrays = encoding.stack_arrays(ParsedTable(table, schema).arrays, schema.inputs)
        columns[""] = np.array([hash(row.tobytes()) for row in arrays])
        table = table.drop(columns=schema.inputs.columns)
    for title, cells in table.items():
        key = parsing.normalised_text(str(title))
        if not _SAVED_INDEX.fullmatch(key):
            columns[key] = parse_cells(cells, _hash, schema.number_format, np.int64)
    order = np.lexsort([columns[title] for title in sorted(columns)])
    return digest_of((title, columns[title][order]) for title in sorted(columns))


def _hash(text: str, number_format: NumberFormat) -> int:
    """Hash a cell, ignoring what a change of file format alters, such as a float's last digits."""
    value = parsing.number(text, number_format)
    if math.isfinite(value) and abs(value) < _EXACT_IN_A_FLOAT:
        return hash(f"{round(value)} {np.float32(value) + 0}")
    with suppress(ValueError):
        text = datetime.fromisoformat(text.strip()).isoformat()
    return hash("" if parsing.is_missing(text) else text.strip())
