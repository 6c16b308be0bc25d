"""Finding records that are given more than once, and so would count twice but be charged once.

Rows that merely look alike are different records, and a data frame's index says nothing. Two things
do show a repeat: a torch `Subset` or `ConcatDataset` that reaches one item twice, and two tables
that are the same in every cell.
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
from flower_raco.core.records.cells import (
    Dataset,
    item_origins,
    meanings,
    row_of,
)
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.records.reading import Source
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec import parsing
from flower_raco.core.spec.parsing import NumberFormat
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.reading import as_owners_table, read_whole

_SAVED_INDEX = re.compile(r"(unnamed: \d+)?")
"""The folded title of a data frame's index that was saved to a file, and perhaps read back."""
_EXACT_IN_A_FLOAT = 2**53


def overlapping(sources: Sequence[Source], schema: Schema) -> tuple[int, int] | None:
    """Find two data sets that take the same item of an underlying one.

    The underlying data set may have been loaded once for each, as Flower's apps often do.

    Args:
        sources: The tables and data sets to compare.
        schema: The job's schema, by which items are compared.

    Returns:
        The places of the two among `sources`, or None.
    """
    bases: dict[int, Dataset] = {}

    @cache
    def item(base: int, index: int) -> Hashable:
        try:
            row = row_of(bases[base][index], schema)
        except Exception:  # No Subset need include this item, which then equals no other.
            return base
        return digest_of((name, _comparable(row[name])) for name in sorted(row))

    @cache
    def are_same(one: int, other: int) -> bool:
        return one == other or all(
            item(one, at) == item(other, at) for at in range(len(bases[one]))
        )

    takers: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for at, source in enumerate(sources if len(sources) > 1 else ()):
        for _, base, index in item_origins(source):
            bases[id(base)] = base
            # Only data sets of one length and with one first item can be copies of each other.
            kind = (len(base), item(id(base), 0)) if isinstance(base, Sized) else id(base)
            earlier = takers[kind, index]
            for other_at, other_base in earlier:
                if other_at != at and are_same(other_base, id(base)):
                    return other_at, at
            earlier.append((at, id(base)))
    return None


def _comparable(cell: object) -> object:
    return cell if isinstance(cell, np.ndarray) else np.array(repr(cell))


def identical(
    sources: Sequence[Source], records: Sequence[Records], schema: Schema
) -> tuple[int, int] | None:
    """Find two tables with the same rows, in any order and in any format.

    Columns that the job ignores count too, so an id tells two small tables apart.

    Args:
        sources: The tables and data sets to compare. Those that encode alike are read again.
        records: The encoded records of each. One that has none is identical to no other.
        schema: The job's schema.

    Returns:
        The places of the two among `sources`, or None.
    """
    alike: dict[bytes, list[int]] = defaultdict(list)
    for at, own in enumerate(records if len(records) > 1 else ()):
        if len(own):
            alike[_totals(own)].append(at)
    for places in (places for places in alike.values() if len(places) > 1):
        first_places: dict[bytes, int] = {}
        for at in places:
            first = first_places.setdefault(_digest(sources[at], schema), at)
            if first != at:
                return first, at
    return None


def _totals(records: Records) -> bytes:
    """Sums that a copy shares, in single precision so that the order of the rows cannot matter."""
    inputs = records.inputs
    arrays = [inputs.numbers, inputs.places.T] if isinstance(inputs, CompactRows) else [inputs]
    sums = [np.abs(array).sum(axis=0, dtype=np.float64).astype(np.float32) for array in arrays]
    return digest_of(("sum", each) for each in [np.bincount(records.labels), *sums])


def _digest(source: Source, schema: Schema) -> bytes:
    """A digest of all of a table's cells but not of their order, to compare within this process."""
    with warnings.catch_warnings(action="ignore"):  # The first reading gave them.
        table = read_whole(
            as_owners_table(source, schema), schema.names, schema.encoding, schema.header
        )
    columns = {}
    if schema.inputs:
        arrays = encoding.stacked(Parsed(table, schema).arrays, schema.inputs)
        columns[""] = np.array([hash(row.tobytes()) for row in arrays])
        table = table.drop(columns=schema.inputs.columns)
    for title, cells in table.items():
        if not _SAVED_INDEX.fullmatch(parsing.folded(str(title))):
            columns[parsing.folded(str(title))] = meanings(
                cells, _hash, schema.number_format, np.int64
            )
    order = np.lexsort([columns[title] for title in sorted(columns)])
    return digest_of((title, columns[title][order]) for title in sorted(columns))


def _hash(text: str, number_format: NumberFormat) -> int:
    """Hash a cell without what saving it in another format changes, such as its last digits."""
    value = parsing.number(text, number_format)
    if math.isfinite(value) and abs(value) < _EXACT_IN_A_FLOAT:
        return hash(f"{round(value)} {np.float32(value) + 0}")
    with suppress(ValueError):
        text = datetime.fromisoformat(text.strip()).isoformat()
    return hash("" if parsing.is_missing(text) else text.strip())
