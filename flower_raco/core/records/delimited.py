"""Splitting a CSV file into records of text, for data owners and sites alike.

The grammar is that of Python's strict reader. It follows RFC 4180, except that CR or LF alone also
ends a line, spaces before a cell are skipped, and a quote within an unquoted cell is text. One
malformed record makes the whole file an error, whichever column has the flaw, so a refusal never
depends on the job.

For speed, Arrow splits the *plain* lines: whole records that every parser splits alike. Python's
reader splits the others. Which of the two reads a record depends on that record alone.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import UserError
from flower_raco.core.spec.schema import MAX_COLUMNS

_NO_LIMIT = int(np.iinfo("l").max)
"""The highest limit on a cell's length that the csv module accepts: the largest C long."""
BLOCK_SIZE = 2**20
"""The approximate number of characters to read at a time, and the most bytes in a plain line."""
_COLUMNS_PER_BLOCK = 256
"""A file with more columns is read in proportionally larger blocks, so each has many rows."""
_TEXT = pa.large_string()


def unlimited_lines(file: IO[str]) -> Iterator[str]:
    """Return an iterator over a file's lines, and lift the csv module's limit on a cell's length.

    Args:
        file: An open text file.
    """
    csv.field_size_limit(_NO_LIMIT)
    return file


def next_record(lines: Iterable[str], separator: str, line: int) -> tuple[list[str], int]:
    """Parse the next record, which spans several lines if a quoted cell has line breaks.

    Args:
        lines: The lines from the record's start. Only the record's own are consumed.
        separator: The character between cells.
        line: The number of the record's first line, for the error message.

    Returns:
        The record's cells, and the number of lines that it spans.

    Raises:
        UserError: If a quote is misplaced or never closed.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        limit = csv.field_size_limit()
        within = f" within {limit:,} characters" if limit < _NO_LIMIT else ""
        raise UserError(
            f"a stray or unclosed quote in the row at line {line}; close each quoted cell{within}, "
            'just before a separator or the end of a line, and write a quote inside it as ""'
        ) from None


def from_header(lines: Iterator[str], separator: str) -> Iterator[str]:
    """Return the same lines, without any byte-order mark at the start of the header.

    Args:
        lines: The file's lines, from its header on.
        separator: The character between cells.

    Raises:
        UserError: If the header has more than `MAX_COLUMNS` cells.
    """
    first = next(lines, "").removeprefix("\ufeff")
    if first.count(separator) >= MAX_COLUMNS:
        raise UserError(f"it is past the limit of {MAX_COLUMNS:,} columns; save only those needed")
    return chain([first], lines)


class Flaws(NamedTuple):
    """The lines at which a valid CSV file may not be read as its owner expects, or 0 for none."""

    skipped_line: int = 0
    """The line of the first all-empty row, if a record follows it. Such rows are skipped."""
    quoted_rows_line: int = 0
    """The line of the first quoted cell that looks like several rows. It is read as one cell."""


@dataclass
class CsvBody:
    """A reader for the records that follow a CSV file's header."""

    lines: Iterator[str]
    """The lines that have not been read yet."""
    next_line: int
    """The number in the file of the next unread line."""
    header: Sequence[str]
    """The names of all the file's columns."""
    separator: str
    """The character between cells."""
    block_size: int
    """The approximate number of characters to read at a time. It does not affect the result."""

    def __post_init__(self) -> None:
        self._min_cells = max(index for index, name in enumerate(self.header) if name.strip()) + 1
        """The fewest cells that a row may have. It can omit trailing columns that have no name."""
        self._first_empty = self._first_quoted_rows = self._last_kept = 0

    def columns(self, positions: Sequence[int]) -> pa.Table:
        """Read all remaining records, skipping blank rows.

        Args:
            positions: The indices of the columns to keep.

        Returns:
            A table of text with those columns.
        """
        size = max(self.block_size, self.block_size * len(self.header) // _COLUMNS_PER_BLOCK)
        blocks = [_table([], positions)]
        for lines in iter(partial(self._next_lines, size), []):
            blocks.append(self._block(lines, positions))
        return pa.concat_tables(blocks)

    @property
    def flaws(self) -> Flaws:
        """The lines so far with empty rows or suspect quotes. Neither changes how it is read."""
        # A skipped row matters only before a record: it shifts the predictions against the rows.
        is_followed = self._first_empty < self._last_kept
        return Flaws(self._first_empty if is_followed else 0, self._first_quoted_rows)

    def _next_lines(self, size: int) -> list[str]:
        """Read whole lines until they total at least `size` characters, or the file ends."""
        lines = []
        for line in self.lines:
            lines.append(line)
            size -= len(line)
            if size <= 0:
                break
        return lines

    def _block(self, lines: list[str], positions: Sequence[int]) -> pa.Table:
        """Parse the records that start in `lines`. The last may read on into the file."""
        first, next_start = self.next_line, 0
        plain, is_plain = self._plain_rows(lines, positions)
        is_record = is_plain.copy()
        others, other_starts = [], []
        for index in np.flatnonzero(~is_plain).tolist():
            if index < next_start:  # The line lies within a quoted cell.
                continue
            rest = chain(map(lines.__getitem__, range(index, len(lines))), self.lines)
            cells, count = next_record(rest, self.separator, first + index)
            next_start = index + count
            is_record[index:next_start] = False
            if self._is_kept(cells, first + index):
                others.append([cells[each] if each < len(cells) else "" for each in positions])
                other_starts.append(index)
                if count > 1 and _could_be_rows(cells, self.separator):
                    self._first_quoted_rows = self._first_quoted_rows or first + index
        self.next_line += max(len(lines), next_start)
        starts = np.concatenate([np.flatnonzero(is_record), np.array(other_starts, np.int64)])
        if len(starts):
            self._last_kept = first + int(starts.max())
        if is_plain.all():
            return plain
        both = pa.concat_tables([plain.filter(is_record[is_plain]), _table(others, positions)])
        return both.take(np.argsort(starts))

    def _plain_rows(self, lines: list[str], positions: Sequence[int]) -> tuple[pa.Table, Mask]:
        """Parse the simple one-line records with Arrow. Return their cells and a mask of the lines.

        A line is plain if it passes `_could_be_plain` and has as many cells as the header.
        """
        is_plain = _could_be_plain(lines, self.separator, self.block_size)
        if not is_plain.any():
            return _table([], positions), is_plain
        candidates, names = np.flatnonzero(is_plain), [str(index) for index in positions]
        text = "".join(lines if is_plain.all() else compress(lines, is_plain.tolist())).encode()

        def skip_ragged(ragged: pacsv.InvalidRow) -> str:
            is_plain[candidates[ragged.number - 1]] = False
            return "skip"

        all_names = [str(index) for index in range(len(self.header))]
        table = pacsv.read_csv(
            pa.BufferReader(text),
            pacsv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=all_names),
            pacsv.ParseOptions(delimiter=self.separator, invalid_row_handler=skip_ragged),
            pacsv.ConvertOptions(column_types=dict.fromkeys(names, _TEXT), include_columns=names),
        )
        if b" " in text:  # Match Python's reader, which skips a cell's leading spaces.
            table = pa.table([pc.ascii_ltrim(column, " ") for column in table.columns], names)
        return table, is_plain

    def _is_kept(self, cells: list[str], line: int) -> bool:
        """Return False for a blank record, and raise UserError if its cell count is wrong."""
        if not cells or (self._min_cells > 1 and not any(map(str.strip, cells))):
            self._first_empty = self._first_empty or (line if len(cells) >= self._min_cells else 0)
            return False
        if len(cells) < self._min_cells or any(map(str.strip, cells[len(self.header) :])):
            raise UserError(
                f"line {line} has {len(cells)} cells where the header has {len(self.header)}; fix "
                f"or remove it, and quote cells that hold {self.separator!r} or a line break"
            )
        return True


def _could_be_rows(cells: Sequence[str], separator: str) -> bool:
    """Return whether a record would be several complete rows without the quotes around a cell."""
    lines = [line for line in re.split("[\r\n]", separator.join(cells)) if line.strip()]
    return len(lines) > 1 and all(line.count(separator) >= len(cells) - 1 for line in lines)


def _could_be_plain(lines: list[str], separator: str, max_bytes: int) -> Mask:
    """Return a mask of the lines that Arrow and Python's reader are sure to split alike.

    Such a line is not blank, and has at most `max_bytes` bytes. Each of its cells has no quotes, or
    is wholly within two quotes and starts with no space. The line also has nothing that Arrow reads
    differently depending on the neighbouring lines: no leading byte-order mark, which Arrow drops
    from a block's first line, and no NUL, at which Arrow's scan of long cells may stop.
    """
    texts, sep = pa.array(lines, _TEXT), rf"\x{ord(separator):02x}"
    cell = rf'([^"{sep}\x00\r\n]*|"([^" \x00\r\n][^"\x00\r\n]*)?")'
    tests = (
        pc.match_substring_regex(texts, rf"^{cell}({sep}{cell})*\r?\n?$"),
        pc.match_substring_regex(texts, rf'[^\x00- "{sep}\x7f-\x{{10ffff}}]'),
        pc.invert(pc.starts_with(texts, "\ufeff")),
        pc.less_equal(pc.binary_length(texts), max_bytes),
    )
    return np.asarray(np.logical_and.reduce([t.to_numpy(zero_copy_only=False) for t in tests]))


def _table(rows: list[list[str]], positions: Sequence[int]) -> pa.Table:
    """Build an Arrow table of text from rows, naming each column by its position in the file."""
    columns = [pa.array([row[index] for row in rows], _TEXT) for index in range(len(positions))]
    return pa.table(columns, [str(index) for index in positions])
