"""The limits on the size of a data owner's files.

A site does not enforce them: one record could tip a file over a limit, and the refusal would then
reveal that record.
"""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import pandas as pd
import pyarrow.parquet

from flower_raco.core.base.errors import UserError
from flower_raco.core.records import workbooks
from flower_raco.core.records.archives import OPENERS, STATISTICAL, ZIP, TooLarge, open_unpacked
from flower_raco.core.records.reading import ARFF, NUMPY, PARQUET, Table, naming_errors

SELF_DESCRIBED = *PARQUET, NUMPY, ARFF, *STATISTICAL
"""The extensions of formats that name their own columns, so no header needs to be found."""


MAX_UNPACKED, MAX_RATIO = 2**28, 200
"""A file may unpack to `MAX_UNPACKED` bytes or `MAX_RATIO` times its size, whichever is more.

Real tables reach a ratio of about 30.
"""
_CHUNK_BYTES = 2**24


MAX_LINE = 2**26
"""The most characters in a line of a data owner's file, and in a quoted cell that spans lines."""


def require_within_size_limit(source: Table) -> None:
    """Check that a file of any supported format does not unpack to more than the limit.

    Args:
        source: The path of a file. A data frame always passes.

    Raises:
        TooLarge: If the file exceeds the limit.
    """
    if isinstance(source, pd.DataFrame):
        return
    path = Path(source)
    with naming_errors(path, "utf-8"):
        if path.suffix.lower() in SELF_DESCRIBED:
            require_table_within_limit(path)
        elif path.suffix.lower() in workbooks.SUFFIXES:
            require_parts_within_limit(path)
        else:
            _require_text_within_limit(path)


def require_table_within_limit(path: Path) -> None:
    """Check the unpacked size of a Parquet file or a NumPy archive, from its metadata.

    Args:
        path: A file in a `SELF_DESCRIBED` format. ARFF is not compressed, so it always passes. So
            does a SAS, Stata or SPSS file, whose reader enforces the limit itself.

    Raises:
        TooLarge: If the file exceeds the limit.
    """
    if path.suffix.lower() == NUMPY:
        require_parts_within_limit(path)
    elif path.suffix.lower() in PARQUET and path.is_file():
        file = pyarrow.parquet.read_metadata(path)
        groups = [file.row_group(i) for i in range(file.num_row_groups)]
        cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        size = max(cells, sum(group.total_byte_size for group in groups))
        require_unpacked_within_limit(path, size, "save it as CSV")


def require_parts_within_limit(path: Path) -> None:
    """Check the total unpacked size of the files in a zip-based format.

    Args:
        path: A workbook or a NumPy archive.

    Raises:
        TooLarge: If the file exceeds the limit.
    """
    with ZipFile(path) as archive:  # ZipFile never reads past a part's listed size.
        size = sum(part.file_size for part in archive.infolist())
    require_unpacked_within_limit(path, size, "save it without compression, or as CSV")


def _require_text_within_limit(path: Path) -> None:
    """Check a compressed text file by unpacking it, which is the only way to learn its size."""
    if path.suffix.lower() in (*OPENERS, ZIP):
        with open_unpacked(path) as file:
            size = 0
            while chunk := file.read(_CHUNK_BYTES):
                size += len(chunk)
                require_unpacked_within_limit(path, size, "unpack it yourself")


def unpacked_limit(path: Path) -> int:
    """Return the most bytes that a file may unpack to.

    Args:
        path: The file.
    """
    return max(MAX_UNPACKED, MAX_RATIO * path.stat().st_size)


def require_unpacked_within_limit(path: Path, unpacked: int, advice: str) -> None:
    """Check a file's unpacked size against its limit.

    Args:
        path: The file.
        unpacked: The number of bytes that it unpacks to.
        advice: What to do instead, for the message.

    Raises:
        TooLarge: If the file exceeds the limit.
    """
    if unpacked > unpacked_limit(path):
        raise TooLarge(
            f"it unpacks to over {MAX_UNPACKED // 2**20} MiB and over {MAX_RATIO} times its size, "
            f"which is the limit; if it is a real table, {advice}"
        )


def limited_lines(file: IO[str]) -> Iterator[str]:
    """Return the lines of a data owner's file, limiting each line and cell to `MAX_LINE`.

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
