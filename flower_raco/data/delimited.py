"""The rows of a CSV file, as text.

Left to itself, Arrow lets one unclosed quote swallow the rows that follow. So it gets only the
*plain* lines, each of which is a whole row that any parser splits alike. Python's reader takes the
others. Which of the two reads a line at a site depends on that line alone.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import IO, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flower_raco.arrays import Mask
from flower_raco.data.layout import Layout
from flower_raco.data.schema import MAX_COLUMNS
from flower_raco.errors import UserError, warn_of_data

Reader = Literal["holder", "site", "site check"]
"""Who reads a CSV file.

Its holder gets an error for any flaw. A deployed site would reveal a flawed row by failing, so it
takes each line on its own and skips the flawed ones. The command `site check` reports what the site
would skip.
"""

MAX_LINE = 2**26
"""The most characters in a line, and in a quoted cell that spans lines."""
_BLOCK = 2**20
"""About how many characters are read at a time, and the most bytes in a plain line."""
_BLOCK_PER_COLUMN = 2**12
"""The least characters in a block for each column, so that a wide file's blocks have many rows."""
_BLANK = frozenset(["\n", "\r\n", "\r"])
_TEXT = pa.large_string()


def lines_of(file: IO[str], reader: Reader = "holder") -> Iterator[str]:
    """A file's lines. One that is too long is an error, or at a site a blank line."""
    csv.field_size_limit(MAX_LINE)
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) <= MAX_LINE:
            yield line
            continue
        if reader != "site":
            raise UserError(f"line {number} is past the limit of {MAX_LINE:,} characters")
        while line and line[-1] not in "\r\n":
            line = file.readline(MAX_LINE)
        yield "\n"


def split_header(line: str, separator: str) -> list[str]:
    if line.count(separator) >= MAX_COLUMNS:
        raise UserError(f"it is past the limit of {MAX_COLUMNS:,} columns; save only those needed")
    lines = [line.removeprefix("\ufeff")]
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))


@dataclass
class Body:
    """The lines of a file that follow its header."""

    lines: Iterator[str]
    header: list[str]
    layout: Layout
    reader: Reader
    is_spaced: bool = False
    """Whether a space follows a separator in the header."""

    def __post_init__(self) -> None:
        self._width = max(at for at, name in enumerate(self.header) if name.strip()) + 1
        """The cells that a row must have. The last columns may have no name, and be left out."""
        self._lines_read = self.layout.header_row - bool(self.layout.header)
        self._first_empty = self._last_sound = 0
        """The lines of the first row whose cells are all empty, and of the last sound row."""
        self._first_doubtful = 0
        """The line of the first cell that was taken for sentences, and could be rows."""

    def columns(self, positions: Sequence[int]) -> pa.Table:
        """These cells of each sound row. A site skips a flawed row; other readers get an error."""
        size = max(_BLOCK, _BLOCK_PER_COLUMN * len(self.header))
        blocks = [_table([], positions)]
        while lines := self._next_lines(size):
            blocks.append(self._block(lines, positions))
        # Predictions no longer line up with the lines after one that is skipped.
        if self.reader == "holder" and 0 < (line := self._first_empty) < self._last_sound:
            warn_of_data(f"rows whose cells are all empty are skipped, the first at line {line}")
        if line := self._first_doubtful:
            warn_of_data(f"a quoted cell at line {line} is read as text, though it looks like rows")
        return pa.concat_tables(blocks)

    def _next_lines(self, size: int) -> list[str]:
        """The next lines, up to the one with which they reach so many characters."""
        lines = []
        for line in self.lines:
            lines.append(line)
            if (size := size - len(line)) <= 0:
                break
        return lines

    def _block(self, lines: list[str], positions: Sequence[int]) -> pa.Table:
        first, following = self._lines_read + 1, 0
        plain, is_plain = _plain_rows(lines, self.layout.separator, len(self.header), positions)
        is_used = is_plain.copy()
        others, others_at = [], []
        for at in np.flatnonzero(~is_plain).tolist():
            if at < following or lines[at] in _BLANK:  # The first lies within a quoted cell.
                continue
            rest = chain((lines[each] for each in range(at, len(lines))), self.lines)
            cells, count = self._split(rest if self.reader == "holder" else [lines[at]], first + at)
            following = at + count
            is_used[at:following] = False
            if self._is_sound(cells, first + at):
                assert cells
                others.append([cells[each] if each < len(cells) else "" for each in positions])
                others_at.append(at)
        self._lines_read += max(len(lines), following)
        starts = np.concatenate([np.flatnonzero(is_used), np.array(others_at, np.int64)])
        if len(starts):
            self._last_sound = first + int(starts.max())
        if is_plain.all():
            return plain
        both = pa.concat_tables([plain.filter(is_used[is_plain]), _table(others, positions)])
        return both.take(np.argsort(starts))

    def _split(self, lines: Iterable[str], line: int) -> tuple[list[str] | None, int]:
        """The first row's cells, or None if its quotes are wrong, and how many lines it takes.

        A quoted cell may span lines, unless it looks like rows that two stray quotes swallowed.
        """
        mark = self.layout.separator
        rows = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True)
        try:
            cells = next(rows)
        except csv.Error:
            return None, 1
        for place, cell in enumerate(cells if rows.line_num > 1 else ()):
            if self._looks_like_rows(place, cell, in_sentences=not self.is_spaced):
                return None, rows.line_num
            if self._looks_like_rows(place, cell, in_sentences=False):
                self._first_doubtful = self._first_doubtful or line
        return cells, rows.line_num

    def _looks_like_rows(self, place: int, cell: str, in_sentences: bool) -> bool:
        """Whether a cell's lines are just the rest of its row, whole rows, and the start of one.

        With `in_sentences`, a separator before white space does not count in the first or last.
        """
        mark, marks = self.layout.separator, len(self.header) - 1
        if len(lines := re.split(r"\r\n?|\n", cell)) == 1:
            return False
        first, *between, last = lines
        ends = [e.count(mark) - in_sentences * e.count(f"{mark} ") for e in (f"{first} ", last)]
        are_whole = all(line.count(mark) >= marks for line in between if line.strip())
        return are_whole and ends == [marks - place, place]

    def _is_sound(self, cells: list[str] | None, line: int) -> bool:
        """Whether a row counts. A flaw in it is an error for all but a site."""
        count = len(self.header)
        if cells is None:
            flaw = f"a stray or unclosed quote in the row at line {line}"
            if self.reader == "holder":
                flaw += "; mend it, or use Parquet or Excel if a cell's lines do look like rows"
            else:
                flaw += "; a site's CSV file must have one record a line"
        elif not cells or (self._width > 1 and not any(map(str.strip, cells))):
            self._first_empty = self._first_empty or (line if len(cells) >= self._width else 0)
            return False
        elif len(cells) >= self._width and not any(map(str.strip, cells[count:])):
            return True
        else:
            flaw = (
                f"line {line} has {len(cells)} cells where the header has {count}; "
                f"mend or remove it, and quote cells that hold {self.layout.separator!r}"
            )
        if self.reader != "site":
            raise UserError(flaw)
        return False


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
