"""The records of a CSV file, as text, for data owners and sites alike.

The grammar is that of Python's strict reader. It is RFC 4180's, except that CR or LF alone ends a
line too, spaces before a cell are skipped, and a quote within an unquoted cell is text. A malformed
record refuses the whole file, in whichever column the flaw is, so every job gets the same answer.

For speed, Arrow splits the records that are one *plain* line, which any parser splits alike. Which
of the two parsers reads a record depends on that record alone.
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
import pyarrow.csv

from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import UserError
from flower_raco.core.spec.schema import MAX_COLUMNS

_NO_LIMIT = int(np.iinfo("l").max)
"""The highest limit on a cell that the csv module takes, which is the largest C long."""
_BLOCK = 2**20
"""About how many characters are read at a time, and the most bytes in a plain line."""
_BLOCK_PER_COLUMN = 2**12
"""The least characters in a block for each column, so that a wide file's blocks have many rows."""
_TEXT = pa.large_string()


def lines_of(file: IO[str]) -> Iterator[str]:
    """Return a file's lines, and lift the csv module's limit on the length of a cell.

    Args:
        file: An open text file.

    Returns:
        An iterator over the lines.
    """
    csv.field_size_limit(_NO_LIMIT)
    return file


def next_record(lines: Iterable[str], separator: str, line: int) -> tuple[list[str], int]:
    """Take the record that starts at line number `line`. Return its cells and count of lines."""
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
    """Return the lines from a header on, without a byte-order mark. Refuse too wide a header."""
    first = next(lines, "").removeprefix("\ufeff")
    if first.count(separator) >= MAX_COLUMNS:
        raise UserError(f"it is past the limit of {MAX_COLUMNS:,} columns; save only those needed")
    return chain([first], lines)


class Flaws(NamedTuple):
    """Where a well-formed CSV file may not be read as its owner expects. 0 stands for nowhere."""

    skipped_line: int = 0
    """The first row of empty cells that is followed by a record. Such rows are skipped."""
    quoted_rows_line: int = 0
    """The first quoted cell that looks like several rows. It is read as one cell."""


@dataclass
class Body:
    """The lines of a file that follow its header."""

    lines: Iterator[str]
    next_line: int
    """The number in the file of the next of the lines."""
    header: Sequence[str]
    separator: str

    def __post_init__(self) -> None:
        self._width = max(at for at, name in enumerate(self.header) if name.strip()) + 1
        """The cells that a row must have. The last columns may have no name, and be left out."""
        self._first_empty = self._first_doubtful = self._last_kept = 0

    def columns(self, positions: Sequence[int]) -> pa.Table:
        """The cells at these positions of each record that is not blank."""
        size = max(_BLOCK, _BLOCK_PER_COLUMN * len(self.header))
        blocks = [_table([], positions)]
        for lines in iter(partial(self._next_lines, size), []):
            blocks.append(self._block(lines, positions))
        return pa.concat_tables(blocks)

    @property
    def flaws(self) -> Flaws:
        """The flaws in the lines that have been read. None of them changes how a file is read."""
        # Predictions do not line up with the file's rows after one that is skipped.
        is_followed = self._first_empty < self._last_kept
        return Flaws(self._first_empty if is_followed else 0, self._first_doubtful)

    def _next_lines(self, size: int) -> list[str]:
        """The next lines, up to the one with which they reach so many characters."""
        lines = []
        for line in self.lines:
            lines.append(line)
            size -= len(line)
            if size <= 0:
                break
        return lines

    def _block(self, lines: list[str], positions: Sequence[int]) -> pa.Table:
        """The records that start in these lines. The last may take more lines from the file."""
        first, following = self.next_line, 0
        plain, is_plain = _plain_rows(lines, self.separator, len(self.header), positions)
        is_record = is_plain.copy()
        others, others_at = [], []
        for at in np.flatnonzero(~is_plain).tolist():
            if at < following:  # The line lies within a quoted cell.
                continue
            rest = chain(map(lines.__getitem__, range(at, len(lines))), self.lines)
            cells, count = next_record(rest, self.separator, first + at)
            following = at + count
            is_record[at:following] = False
            if self._is_kept(cells, first + at):
                others.append([cells[each] if each < len(cells) else "" for each in positions])
                others_at.append(at)
                if count > 1 and _could_be_rows(cells, self.separator):
                    self._first_doubtful = self._first_doubtful or first + at
        self.next_line += max(len(lines), following)
        starts = np.concatenate([np.flatnonzero(is_record), np.array(others_at, np.int64)])
        if len(starts):
            self._last_kept = first + int(starts.max())
        if is_plain.all():
            return plain
        both = pa.concat_tables([plain.filter(is_record[is_plain]), _table(others, positions)])
        return both.take(np.argsort(starts))

    def _is_kept(self, cells: list[str], line: int) -> bool:
        """Whether a record counts, which a blank one does not. A ragged one is an error."""
        if not cells or (self._width > 1 and not any(map(str.strip, cells))):
            self._first_empty = self._first_empty or (line if len(cells) >= self._width else 0)
            return False
        if len(cells) < self._width or any(map(str.strip, cells[len(self.header) :])):
            raise UserError(
                f"line {line} has {len(cells)} cells where the header has {len(self.header)}; mend "
                f"or remove it, and quote cells that hold {self.separator!r} or a line break"
            )
        return True


def _could_be_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether a record would be several whole rows, were it not for the quotes around a cell."""
    lines = [line for line in re.split("[\r\n]", separator.join(cells)) if line.strip()]
    return len(lines) > 1 and all(line.count(separator) >= len(cells) - 1 for line in lines)


def _plain_rows(
    lines: list[str], separator: str, count: int, positions: Sequence[int]
) -> tuple[pa.Table, Mask]:
    """These cells of the plain lines, and which lines those are.

    A plain line has `count` cells, and something besides blanks in one. A cell has no quotes, or is
    wholly within two and starts with no space. It has nothing that Arrow may read by what
    surrounds it: no byte-order mark at its start, which Arrow drops from a block's first line, and
    no NUL, at which its scan of long cells may stop.
    """
    texts, mark = pa.array(lines, _TEXT), rf"\x{ord(separator):02x}"
    cell = rf'([^"{mark}\x00\r\n]*|"([^" \x00\r\n][^"\x00\r\n]*)?")'
    tests = (
        pc.match_substring_regex(texts, rf"^{cell}({mark}{cell})*\r?\n?$"),
        pc.match_substring_regex(texts, rf'[^\x00- "{mark}\x7f-\x{{10ffff}}]'),
        pc.invert(pc.starts_with(texts, "\ufeff")),
        pc.less_equal(pc.binary_length(texts), _BLOCK),
    )
    is_plain: Mask = np.logical_and.reduce([test.to_numpy(zero_copy_only=False) for test in tests])
    if not is_plain.any():
        return _table([], positions), is_plain
    candidates, names = np.flatnonzero(is_plain), [str(at) for at in positions]
    text = "".join(lines if is_plain.all() else compress(lines, is_plain.tolist())).encode()

    def set_aside(ragged: pyarrow.csv.InvalidRow) -> str:
        is_plain[candidates[ragged.number - 1]] = False
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(text) + 1, column_names=list(map(str, range(count)))
        ),
        pyarrow.csv.ParseOptions(delimiter=separator, invalid_row_handler=set_aside),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, _TEXT), include_columns=names),
    )
    if b" " in text:  # Python's reader skips the spaces with which a cell starts.
        table = pa.table([pc.ascii_ltrim(column, " ") for column in table.columns], names)
    return table, is_plain


def _table(rows: list[list[str]], positions: Sequence[int]) -> pa.Table:
    columns = [pa.array([row[at] for row in rows], _TEXT) for at in range(len(positions))]
    return pa.table(columns, [str(at) for at in positions])
