"""The limits on the size of a data owner's files.

A site does not enforce them, since one record could tip a file over a limit.
"""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import pandas as pd
import pyarrow.csv
import pyarrow.parquet

from flower_raco.core.base.errors import UserError
from flower_raco.core.records import workbooks
from flower_raco.core.records.archives import (
    OPENERS,
    ZIP,
    TooLarge,
    unpacking,
)
from flower_raco.core.records.reading import (
    ARFF,
    NUMPY,
    PARQUET,
    Table,
    naming_errors,
)
from flower_raco.core.spec.schema import FileLayout


def require_within_size_limit(source: Table) -> None:
    """Raise `TooLarge` for a file that unpacks past the limit. One record can tip a file over."""
    if isinstance(source, pd.DataFrame):
        return
    path = Path(source)
    with naming_errors(path, FileLayout().encoding):
        if path.suffix.lower() in SELF_DESCRIBED:
            require_table_within_limit(path)
        elif path.suffix.lower() in workbooks.SUFFIXES:
            require_parts_within_limit(path)
        else:
            require_text_within_limit(path)


SELF_DESCRIBED = *PARQUET, NUMPY, ARFF


def require_table_within_limit(path: Path) -> None:
    """Refuse a Parquet file or a NumPy archive that unpacks past the limit."""
    if path.suffix.lower() == NUMPY:
        require_parts_within_limit(path)
    elif path.suffix.lower() != ARFF and path.is_file():
        file = pyarrow.parquet.read_metadata(path)
        groups = [file.row_group(at) for at in range(file.num_row_groups)]
        cells = sum(g.column(at).num_values for g in groups for at in range(g.num_columns))
        size = max(cells, sum(group.total_byte_size for group in groups))
        require_unpacked_within_limit(path, size, "save it as CSV")


MAX_UNPACKED, MAX_RATIO = 2**28, 200
"""A file may unpack to so many bytes, or to so many times its size. Real tables reach about 30."""
_AT_ONCE = 2**24


def require_text_within_limit(path: Path) -> None:
    """Refuse a compressed text that is past the limit. Only unpacking it tells its size."""
    if path.suffix.lower() in (*OPENERS, ZIP):
        with unpacking(path) as file:
            size = 0
            while piece := file.read(_AT_ONCE):
                require_unpacked_within_limit(path, size := size + len(piece), "unpack it yourself")


def require_parts_within_limit(path: Path) -> None:
    """Refuse a workbook, or another zip archive of several parts, that is past the limit."""
    with ZipFile(path) as archive:  # It reads no more of a part than the size that is listed.
        size = sum(part.file_size for part in archive.infolist())
    require_unpacked_within_limit(path, size, "save it without compression, or as CSV")


def require_unpacked_within_limit(path: Path, unpacked: int, advice: str) -> None:
    if unpacked > max(MAX_UNPACKED, MAX_RATIO * path.stat().st_size):
        raise TooLarge(
            f"it unpacks to over {MAX_UNPACKED // 2**20} MiB and over {MAX_RATIO} times its size, "
            f"which is the limit; if it is a real table, {advice}"
        )


MAX_LINE = 2**26
"""The most characters in a line of a data owner's file, and in a quoted cell that spans lines."""


def limited_lines(file: IO[str]) -> Iterator[str]:
    """Return a data owner's lines, and limit the length of a line and of a cell to `MAX_LINE`.

    Args:
        file: An open text file.

    Returns:
        An iterator over the lines, which raises a `UserError` at one that is too long.
    """
    csv.field_size_limit(MAX_LINE)
    return _lines_within_limit(file)


def _lines_within_limit(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"line {number} is past the limit of {MAX_LINE:,} characters")
        yield line
