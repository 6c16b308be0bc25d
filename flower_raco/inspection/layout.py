"""Detecting the separator, the sheet and the header row of a data owner's file."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice, takewhile, tee
from pathlib import Path
from typing import get_args

from flower_raco.core.base.errors import UserError, listing, suggestion, warn_of_data
from flower_raco.core.records import archives, workbooks
from flower_raco.core.records.delimited import from_header, next_record
from flower_raco.core.spec.parsing import title_key
from flower_raco.core.spec.schema import MAX_COLUMNS, FileLayout, Separator
from flower_raco.inspection.size_limits import limited_lines, require_parts_within_limit

MAX_HEADER_ROW = 50
"""The number of rows at the top of a file that are searched for the header."""


@dataclass(frozen=True)
class _Candidate:
    """One of a file's first rows, considered as the header under one separator or in one sheet."""

    layout: FileLayout
    """The separator or sheet, and the row number, that make this row the header."""
    named: int
    """How many of the wanted column names the row has."""
    filled: int
    """How many of its cells are not empty."""
    width: int
    """How many cells it has, up to the last one that is not empty."""
    cells: int
    """The row's total number of cells. In a sheet, the sheet's width, or 1 for a one-cell row."""
    is_hidden: bool
    """Whether the row is in a hidden sheet."""


def detect_layout(
    path: Path, names: Sequence[str], encoding: str, header: Sequence[str], widest: bool = False
) -> FileLayout:
    """Return a file's separator or sheet, and its header: the row with the most of `names`.

    In a tie, a visible sheet is preferred to a hidden one, and then the first row wins.

    Never call this with names that a coordinator chose. Whether a header is found would reveal
    whether some record holds those words.

    Args:
        path: The file.
        names: The columns to look for.
        encoding: The text encoding of a CSV file.
        header: The names of all columns, to use if the file turns out to have no header row.
        widest: Whether to prefer the row with the most non-empty cells to the first, in a tie.

    Raises:
        UserError: If the file is empty, no row has any of the names, or `header` does not fit.
    """
    wanted = set(map(title_key, (*names, *header)))
    if not (candidates := list(_candidates(path, encoding, wanted, bool(header)))):
        raise UserError("the file is empty")
    best = max(candidates, key=lambda c: (c.named, not c.is_hidden, c.filled * widest))
    # A record may contain a column's name (the label "spam"), but a header is mostly names.
    if header and 2 * best.named <= best.filled and best.named < max(len(names), 2):
        return _first_layout(path, _first_records(candidates, header))
    if not best.named:
        fullest = max(candidates, key=lambda each: each.filled).layout
        raise UserError(
            f"no header in the first {MAX_HEADER_ROW} rows has a column {names[0]!r}; "
            f"{suggestion(names[0], column_titles(path, fullest))} (for a file with no header, "
            "list its columns as `header` under [data], or give init --header)"
        )
    return _first_layout(path, [best, *(each for each in candidates if each.named == best.named)])


def _first_layout(path: Path, suitable: Sequence[_Candidate]) -> FileLayout:
    """Return the separator, sheet and header row of the first candidate in `suitable`.

    Warn if its sheet is hidden, or if several visible sheets have the wanted columns.
    """
    sheet = suitable[0].layout.sheet
    visible = dict.fromkeys(each.layout.sheet for each in suitable if not each.is_hidden)
    if suitable[0].is_hidden:
        warn_of_data(f"{path}: the hidden sheet {sheet!r} is read, as it has the job's columns")
    elif len(visible) > 1:
        sheets = listing(map(repr, visible), 4)
        warn_of_data(f"{path}: the sheets {sheets} all have the columns; only {sheet!r} is read")
    return suitable[0].layout


def column_titles(path: Path, layout: FileLayout) -> list[str]:
    """Return the names of all the columns of a CSV file or a sheet.

    Args:
        path: The file.
        layout: The result of `detect_layout`.
    """
    if layout.header:
        return list(layout.header)
    if layout.sheet is not None:
        with workbooks.sheets(path) as sheets:
            rows = sheets[layout.sheet].rows
            return workbooks.titles(
                next(row for number, row in rows if number == layout.header_row)
            )
    with archives.opened(path, layout.encoding) as file:
        lines = islice(limited_lines(file), layout.header_row - 1, None)
        lines_from_header = from_header(lines, layout.separator)
        return next_record(lines_from_header, layout.separator, layout.header_row)[0]


def _first_records(candidates: Sequence[_Candidate], header: Sequence[str]) -> list[_Candidate]:
    """Find where the records start in a file whose column names the job lists as `header`.

    The result has the first record for each separator or sheet under which most rows have a cell
    for each name.

    Sheets keep their order. Separators are ordered by how many rows fit. The comma loses a tie,
    since decimal commas can split a row into as many cells as semicolons do.
    """
    by_split: dict[tuple[str, str | None], list[_Candidate]] = defaultdict(list)
    for each in sorted(candidates, key=lambda each: each.layout.separator == ","):
        if each.filled:
            by_split[each.layout.separator, each.layout.sheet].append(each)
    suitable = []
    for rows in by_split.values():
        records = list(dropwhile(lambda row: row.cells == 1 < len(header), rows))
        fitting = sum(row.width <= len(header) <= row.cells for row in records)
        if 2 * fitting > len(records):
            suitable.append((0 if rows[0].layout.sheet else fitting, rows[0], records[0]))
    if not suitable:
        width = max(each.width for each in candidates)
        raise UserError(f"`header` lists {len(header)} columns, and the rows have {width} cells")
    suitable.sort(key=lambda each: -each[0])
    _, first_row, first_record = suitable[0]
    if first_record is not first_row:
        warn_of_data(f"the rows above row {first_record.layout.header_row} are skipped")
    listed = {"header": tuple(header)}
    return [replace(row, layout=row.layout.model_copy(update=listed)) for *_, row in suitable]


def _candidates(path: Path, encoding: str, wanted: set[str], listed: bool) -> Iterator[_Candidate]:
    """Yield each of a file's first rows as a possible header, for each separator or sheet.

    If the job has `listed` the columns, lines that continue a quoted cell are not candidates.
    """

    def candidate(
        layout: FileLayout, row: workbooks.Row, cells: int, is_hidden: bool
    ) -> _Candidate:
        named = len(wanted & {title_key(str(cell)) for cell in row.values()})
        return _Candidate(layout, named, len(row), max(row, default=-1) + 1, cells, is_hidden)

    if path.suffix.lower() in workbooks.SUFFIXES:
        require_parts_within_limit(path)
        with workbooks.sheets(path) as sheets:
            for name, (rows, is_hidden) in sheets.items():
                first_rows = dict(takewhile(lambda pair: pair[0] <= MAX_HEADER_ROW, rows))
                width = max((max(row) + 1 for row in first_rows.values()), default=0)
                for number, row in first_rows.items():
                    layout = FileLayout(sheet=name, header_row=number)
                    yield candidate(layout, row, width if len(row) > 1 else 1, is_hidden)
        return
    with archives.opened(path, encoding) as file:
        (lines,) = tee(limited_lines(file), 1)
        next_start = dict.fromkeys(get_args(Separator), 1)
        for number, line in enumerate(islice(lines, MAX_HEADER_ROW), 1):
            for sep in get_args(Separator):
                is_too_wide = number > 1 and line.count(sep) >= MAX_COLUMNS
                if is_too_wide or (listed and number < next_start[sep]):
                    continue
                record = from_header(chain([line], copy(lines)), sep)
                try:
                    cells, count = next_record(record, sep, number)
                except UserError:  # A title above the header may have a stray quote.
                    cells, count = next(csv.reader([line], delimiter=sep)), 1
                next_start[sep] = number + count
                row = {index: cell for index, cell in enumerate(cells) if cell.strip()}
                layout = FileLayout(separator=sep, header_row=number, encoding=encoding)
                yield candidate(layout, row, len(cells), is_hidden=False)
