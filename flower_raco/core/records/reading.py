"""Reading a job's columns from a file as a site does, with every cell left as it was stored.

Nothing is inferred from the records, since one record could then change how another is read.
"""

import codecs
import csv
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import dropwhile, islice
from lzma import LZMAError
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow.parquet

from flower_raco.core.base.errors import UserError, listing, suggestion
from flower_raco.core.records import archives, cells, delimited, workbooks
from flower_raco.core.spec.parsing import normalised_text
from flower_raco.core.spec.schema import FileLayout

Table = pd.DataFrame | str | PathLike[str]
Source = Table | cells.Dataset

NUMPY, ARFF = ".npz", ".arff"
PARQUET = ".parquet", ".pq"

READ_FROM = "flower_raco.read_from"
"""The key in a data frame's `attrs` for the name of its file, which messages quote."""
FLAWS = "flower_raco.flaws"
"""The key in a data frame's `attrs` for its CSV file's `Flaws`: empty rows and suspect quotes."""
_ESCAPING_ENCODINGS = re.compile("iso2022|hz|euc_kr|utf-7|unicode-escape|idna|punycode")
"""Matches encodings in which one cell's text can garble the next line, or fail to decode."""
_READ_ERRORS = (
    *(OSError, EOFError, ValueError, LookupError, SyntaxError, RuntimeError),
    *(BadZipFile, LZMAError, csv.Error, zlib.error),
)
"""The exceptions that libraries raise for a damaged or password-protected file."""
_UNSUPPORTED_SUFFIXES = re.compile(r"\.(xlsb?|ods|numbers|jsonl?|por|rds|feather|pkl|7z|rar|tgz)")
"""Matches the extensions of other table formats. Such a file is tried as CSV, which it may be."""


def read_columns(source: Table, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns as a site does, with a separator and header fixed in advance.

    No record has influenced those settings.

    A malformed file is refused whichever `names` are read. No file is refused because of what a
    well-formed record holds, so there is no limit on size.

    Args:
        source: A data frame, or the path of a file.
        names: The columns to read.
        layout: The file's separator, header row, sheet and text encoding.

    Returns:
        A table of those columns, with each cell as it is stored.

    Raises:
        UserError: If the file is malformed, lacks a column, or is in a format in which one record
            can change how the others are read.
    """
    with naming_errors(source, layout.encoding):
        if isinstance(source, pd.DataFrame):
            return select_columns(source, names)
        path = Path(source)
        suffix = path.suffix.lower()
        if suffix == NUMPY:
            # Check every array, or a coordinator could test the number of rows by naming one.
            with open_arrays(path) as arrays:
                return table_of_arrays(arrays, names)
        if suffix in PARQUET:  # Build no index, since one row could make that fail.
            table = cells.frame_from_arrow(pyarrow.parquet.read_table(path), with_index=False)
            return select_columns(table, names)
        if suffix in workbooks.SUFFIXES:
            return _read_sheet(path, names, layout)
        if suffix == ARFF:
            raise UserError("in ARFF, one row can stop all others from being read; save it as CSV")
        if suffix in archives.STATISTICAL:  # Their reader fails on one cell that it cannot decode.
            raise UserError(
                "a real site reads no SAS, Stata or SPSS file, in which one cell can stop all "
                "others from being read; save it as CSV or Parquet"
            )
        if _ESCAPING_ENCODINGS.search(codecs.lookup(layout.encoding).name):
            raise UserError(f"in {layout.encoding}, one line can garble the next; save it as UTF-8")
        with archives.opened(path, layout.encoding) as file:
            return read_csv(delimited.unlimited_lines(file), names, layout)


def read_csv(
    lines: Iterator[str],
    names: Sequence[str],
    layout: FileLayout,
    block_size: int = delimited.BLOCK_SIZE,
) -> pd.DataFrame:
    """Read the named columns of a CSV file as text.

    Args:
        lines: The file's lines. Those above the layout's `header_row` are not parsed.
        names: The columns to read.
        layout: The file's separator, header row, sheet and text encoding.
        block_size: The approximate number of characters to parse at a time.

    Returns:
        A table of those columns. Its `attrs[FLAWS]` holds the file's `Flaws`.

    Raises:
        UserError: If a record is malformed, or a column is missing.
    """
    lines = islice(lines, layout.header_row - 1, None)
    if layout.header:  # Any record could be the first, which may bear a byte-order mark.
        lines = (line.lstrip("\ufeff") for line in lines)
        header, count = list(layout.header), 0
    else:
        lines = delimited.from_header(lines, layout.separator)
        header, count = delimited.next_record(lines, layout.separator, layout.header_row)
    positions = column_indices(names, header)
    body = delimited.CsvBody(lines, layout.header_row + count, header, layout.separator, block_size)
    columns = [pd.array(column, dtype="str") for column in body.columns(positions).columns]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    table.attrs[FLAWS] = body.flaws
    return table


def _read_sheet(path: Path, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns of an Excel sheet. Cells beyond the header's columns are ignored."""
    with workbooks.sheets(path) as sheets:
        if (name := layout.sheet or next(iter(sheets), "")) not in sheets:
            raise UserError(f"there is no sheet {name!r}; {suggestion(name, sheets)}")
        rows = dropwhile(lambda pair: pair[0] < layout.header_row, sheets[name].rows)
        if not (header := list(layout.header)):
            number, first = next(rows, (0, {}))
            header = workbooks.titles(first if number == layout.header_row else {})
        positions = column_indices(names, header)
        records = [[row.get(index, "") for index in positions] for _, row in rows]
    return pd.DataFrame(records, columns=list(names), dtype=object)


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """Open a NumPy archive as a mapping that loads arrays on demand, and never unpickles one.

    Args:
        path: The .npz file.
    """
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        yield archive


def table_of_arrays(arrays: Mapping[str, Any], names: Sequence[str]) -> pd.DataFrame:
    """Return a table in which each named array is a column, with a row for each of its entries.

    Args:
        arrays: The arrays by name. All are checked, including those that `names` leaves out.
        names: The arrays to make columns of.

    Raises:
        UserError: If an array is missing or has rows of size 0, or the arrays differ in length.
    """
    indices = column_indices(names, list(arrays))
    loaded = [np.atleast_1d(array) for array in arrays.values()]
    if len(set(map(len, loaded))) > 1:
        raise UserError(f"the arrays {listing(map(repr, arrays))} differ in length")
    for name, array in zip(arrays, loaded, strict=True):
        if 0 in (*array.shape[1:], array.itemsize):  # A tiny file could claim any number of rows.
            raise UserError(f"the rows of the array {name!r} hold nothing; leave it out")
    columns = {}
    for name, index in zip(names, indices, strict=True):
        array = loaded[index]
        entries = cells.entries_or_none(array.ravel() if array.size == len(array) else array)
        # Keep objects, since pandas would fail to convert one odd text or date.
        columns[name] = pd.Series(list(entries), dtype=object)
    return pd.DataFrame(columns)


def select_columns(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns of a data frame, retitled exactly as `names` spells them.

    Args:
        frame: The data frame.
        names: The columns to select, which are matched as by `column_indices`.
    """
    return frame.iloc[:, column_indices(names, list(frame.columns))].set_axis(list(names), axis=1)


def column_indices(names: Sequence[str], header: Sequence[object]) -> list[int]:
    """Return the index of each name in a header.

    Args:
        names: The columns to find. Without an exact match, case and spacing are ignored.
        header: The titles of all the table's columns.

    Raises:
        UserError: If a name matches no column or several, or two names match the same column.
    """
    titles = [str(cell) for cell in header]
    exact, loose = defaultdict(list), defaultdict(list)
    for index, title in enumerate(titles):
        exact[title].append(index)
        loose[normalised_text(title) if title else None].append(index)
    positions: dict[int, str] = {}
    for name in names:
        matches = exact[name] or loose[normalised_text(name)] or loose["'" + normalised_text(name)]
        if not matches:
            unused = set(titles) - set(names)
            choices = [title for title in titles if title in unused] or titles
            raise UserError(f"there is no column {name!r}; {suggestion(name, choices)}")
        if len(matches) > 1:
            raise UserError(f"{len(matches)} columns are named {name!r}; keep one")
        if matches[0] in positions:
            raise UserError(f"two of the job's names match the one column {titles[matches[0]]!r}")
        positions[matches[0]] = name
    return list(positions)


def source_name(source: Source) -> str:
    """Return how a message refers to a source: by its path, or as "the data frame" or similar.

    Args:
        source: A path, a table or a data set.
    """
    if cells.is_dataset(source):
        return "the data set"
    if isinstance(source, str | PathLike):
        return str(source)
    return str(getattr(source, "attrs", {}).get(READ_FROM, "the data frame"))


@contextmanager
def naming_errors(source: Table, encoding: str) -> Iterator[None]:
    """Turn any failure to read a table within the block into one message that names the table.

    Args:
        source: The data frame or the path that is being read.
        encoding: The text encoding in use, for the message about undecodable bytes.

    Raises:
        UserError: If reading fails.
    """
    try:
        yield
    except _READ_ERRORS as error:
        name = source_name(source)
        if _UNSUPPORTED_SUFFIXES.fullmatch(Path(name).suffix.lower()) and Path(name).is_file():
            text = f"{name} is in an unsupported format; save it as CSV, Parquet or .xlsx"
        elif isinstance(error, UserError):
            raise type(error)(f"{name}: {error}") from None
        elif isinstance(error, UnicodeError):
            text = (
                f"{name} is not {encoding} text{_where_undecodable(Path(name), encoding)}; save it "
                'as UTF-8, or set the `encoding` ("cp1252" and "utf-16" are common) under [data], '
                "in the site file, or as an option of `init`"
            )
        elif isinstance(error, IsADirectoryError):
            text = f"{name} is a folder; name the files in it"
        elif isinstance(error, OSError) and error.strerror:
            text = f"cannot read {name}: {error.strerror}"
        else:
            advice = "check that it is complete, and that its extension matches its format"
            text = f"cannot read {name}: {str(error).rstrip('.')}; {advice}"
        raise UserError(text) from None


def _where_undecodable(path: Path, encoding: str) -> str:
    """Return " at line N" for the first undecodable line, or "" if it cannot be found."""
    try:
        return f" at line {archives.first_undecodable_line(path, encoding)}"
    except _READ_ERRORS:  # Such as UTF-16 with no byte-order mark, of which no line can be read.
        return ""
