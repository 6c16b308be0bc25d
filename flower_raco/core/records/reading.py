"""From a file to a table of the job's columns, with every cell left as it was written.

Nothing is inferred from the records, since then one record could change how another is read.
"""

import codecs
import csv
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile, islice
from lzma import LZMAError
from os import PathLike
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow.parquet

from flower_raco.core.base.errors import UserError, listing, suggestion
from flower_raco.core.records import archives, workbooks
from flower_raco.core.records.cells import Dataset, frame_of, is_dataset, one_by_one
from flower_raco.core.records.delimited import Body, from_header, lines_of, next_record
from flower_raco.core.spec.parsing import folded
from flower_raco.core.spec.schema import FileLayout

Table = pd.DataFrame | str | PathLike[str]
Source = Table | Dataset

READ_FROM = "flower_raco.read_from"
"""The key among a data frame's `attrs` under which messages find the file that it came from."""
FLAWS = "flower_raco.flaws"
"""The key among its `attrs` for the `Flaws` of the CSV file that it came from."""
_ESCAPING_ENCODINGS = re.compile("iso2022|hz|euc_kr|utf-7|unicode-escape|idna|punycode")
"""The encodings in which one cell's text can garble the next line, or fail to be read back."""
_UNREADABLE = (
    *(OSError, EOFError, ValueError, LookupError, SyntaxError, RuntimeError),
    *(BadZipFile, LZMAError, csv.Error, zlib.error),
)
"""What the libraries raise for a damaged file, or for one that needs a password."""
_NOT_READ = re.compile(r"\.(xlsb?|ods|numbers|jsonl?|sav|dta|sas7bdat|rds|feather|pkl|7z|rar|tgz)")
"""The endings of other kinds of table. Such a file is tried as CSV, which it sometimes is."""


def read_columns(source: Table, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns as a site does, under a layout that no record has decided.

    A malformed file is refused whichever `names` are read. No file is refused for what a
    well-formed record holds, so there is no limit on size.

    Args:
        source: A data frame, or the path of a file.
        names: The columns to read.
        layout: How the file is written.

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
            # All are checked, or a coordinator could test the number of rows by naming an array.
            return read_arrays(path, names)
        if suffix in PARQUET:  # No index is built, since one row could make that fail.
            table = frame_of(pyarrow.parquet.read_table(path), with_index=False)
            return select_columns(table, names)
        if suffix in workbooks.SUFFIXES:
            return _read_sheet(path, names, layout)
        if suffix == ARFF:
            raise UserError("in ARFF, one row can stop all others from being read; save it as CSV")
        if _ESCAPING_ENCODINGS.search(codecs.lookup(layout.encoding).name):
            encoding = layout.encoding
            raise UserError(f"in {encoding}, one line can garble the next; save it as UTF-8")
        with archives.opened(path, layout.encoding) as file:
            return read_csv(lines_of(file), names, layout)


def source_name(source: Source) -> str:
    if is_dataset(source):
        return "the data set"
    if isinstance(source, str | PathLike):
        return str(source)
    return str(getattr(source, "attrs", {}).get(READ_FROM, "the data frame"))


@contextmanager
def naming_errors(source: Table, encoding: str) -> Iterator[None]:
    """Turn what goes wrong with a file into one message that names it."""
    try:
        yield
    except _UNREADABLE as error:
        name = source_name(source)
        if _NOT_READ.fullmatch(Path(name).suffix.lower()) and Path(name).is_file():
            text = f"{name} is of a kind that is not read; save it as CSV, Parquet or .xlsx"
        elif isinstance(error, UserError):
            raise type(error)(f"{name}: {error}") from None
        elif isinstance(error, UnicodeError):
            text = (
                f"{name} is not {encoding} text{_where_undecodable(Path(name), encoding)}; save it "
                'as UTF-8, or set the `encoding` ("cp1252" and "utf-16" are common) under [data], '
                "in the site file, or for init"
            )
        elif isinstance(error, IsADirectoryError):
            text = f"{name} is a folder; name the files in it"
        elif isinstance(error, OSError) and error.strerror:
            text = f"cannot read {name}: {error.strerror}"
        else:
            advice = "check that it is whole, and of the kind that its ending says"
            text = f"cannot read {name}: {str(error).rstrip('.')}; {advice}"
        raise UserError(text) from None


def _where_undecodable(path: Path, encoding: str) -> str:
    try:
        return f" at line {archives.first_undecodable_line(path, encoding)}"
    except _UNREADABLE:  # Such as UTF-16 with no byte-order mark, of which no line can be read.
        return ""


def _read_sheet(path: Path, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns of an Excel sheet.

    Only the header's own cells are columns, however far another row reaches.
    """
    with workbooks.sheets(path) as sheets:
        if (name := layout.sheet or next(iter(sheets), "")) not in sheets:
            raise UserError(f"there is no sheet {name!r}; {suggestion(name, sheets)}")
        rows = dropwhile(lambda pair: pair[0] < layout.header_row, sheets[name].rows)
        if not (header := list(layout.header)):
            number, first = next(rows, (0, {}))
            header = workbooks.titles(first if number == layout.header_row else {})
        positions = positions_of(names, header)
        cells = [[row.get(at, "") for at in positions] for _, row in rows]
    return pd.DataFrame(cells, columns=list(names), dtype=object)


def read_csv(lines: Iterator[str], names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns of a CSV file as text.

    Args:
        lines: The file's lines. Those above the layout's `header_row` are not parsed.
        names: The columns to read.
        layout: How the file is written.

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
        lines = from_header(lines, layout.separator)
        header, count = next_record(lines, layout.separator, layout.header_row)
    positions = positions_of(names, header)
    body = Body(lines, layout.header_row + count, header, layout.separator)
    columns = [pd.array(column, dtype="str") for column in body.columns(positions).columns]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    table.attrs[FLAWS] = body.flaws
    return table


def select_columns(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return frame.iloc[:, positions_of(names, list(frame.columns))].set_axis(list(names), axis=1)


def positions_of(names: Sequence[str], header: Sequence[object]) -> list[int]:
    """Where each name stands in a header: exactly, or else but for case and spacing."""
    titles = [str(cell) for cell in header]
    exact, loose = defaultdict(list), defaultdict(list)
    for at, title in enumerate(titles):
        exact[title].append(at)
        loose[folded(title) if title else None].append(at)
    positions: dict[int, str] = {}
    for name in names:
        matches = exact[name] or loose[folded(name)] or loose["'" + folded(name)]
        if not matches:
            spare = set(titles) - set(names)
            choices = [title for title in titles if title in spare] or titles
            raise UserError(f"there is no column {name!r}; {suggestion(name, choices)}")
        if len(matches) > 1:
            raise UserError(f"{len(matches)} columns are named {name!r}; keep one")
        if matches[0] in positions:
            raise UserError(f"the column {titles[matches[0]]!r} is named twice")
        positions[matches[0]] = name
    return list(positions)


NUMPY, ARFF = ".npz", ".arff"
PARQUET = ".parquet", ".pq"


def read_arrays(
    path: Path, names: Sequence[str], compared: Sequence[str] | None = None
) -> pd.DataFrame:
    """Read a NumPy archive. Each array is a column, whose first axis counts the records.

    Args:
        path: The archive.
        names: The arrays to return.
        compared: The arrays that must be of one length, `names` among them. By default, all.

    Returns:
        A table with a column for each of `names`.

    Raises:
        UserError: If an array is missing or has empty rows, or the lengths differ.
    """
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        wanted = [archive.files[at] for at in positions_of(names, archive.files)]
        positions = positions_of(compared or (), archive.files)
        checked = [archive.files[at] for at in positions] or archive.files
        loaded = {name: np.atleast_1d(archive[name]) for name in checked}
    if len(set(map(len, loaded.values()))) > 1:
        raise UserError(f"the arrays {listing(map(repr, loaded))} differ in length")
    for name, array in loaded.items():
        if 0 in (*array.shape[1:], array.itemsize):  # It can have any length, and take no room.
            raise UserError(f"the rows of the array {name!r} hold nothing; leave it out")
    arrays = [loaded[name] for name in wanted]
    # As objects, since pandas would fail on one odd text or date.
    cells = [list(one_by_one(a.ravel() if a.size == len(a) else a)) for a in arrays]
    columns = [pd.Series(each, dtype=object) for each in cells]
    return pd.DataFrame(dict(zip(names, columns, strict=True)))
