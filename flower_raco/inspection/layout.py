"""Finding a file's header, and a job's columns in it."""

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

HEADER_WITHIN = 50


@dataclass(frozen=True)
class Candidate:
    """One of a file's first rows, as a layout would split it."""

    layout: FileLayout
    named: int
    """How many of the wanted names it has."""
    filled: int
    width: int
    """How many cells it has, up to the last that is filled."""
    cells: int
    """How many cells it has in all. A sheet's row has its sheet's width, unless it is a title."""
    is_hidden: bool


def layout_of(
    path: Path, names: Sequence[str], encoding: str, header: Sequence[str], widest: bool = False
) -> FileLayout:
    """The layout of the file's first header that has the most of these names.

    `header` names the columns of a file that turns out to have none. With `widest`, the row with
    the most filled cells wins a tie. A hidden sheet is taken only if no visible one will do.

    Never call this with a coordinator's names: whether a header is found would tell it whether
    some record holds those very words.
    """
    wanted = set(map(title_key, (*names, *header)))
    if not (candidates := list(_candidates(path, encoding, wanted, bool(header)))):
        raise UserError("the file is empty")
    best = max(candidates, key=lambda c: (c.named, not c.is_hidden, c.filled * widest))
    # A record may hold a column's name, as a label `spam` does, but is not made of names.
    if header and 2 * best.named <= best.filled and best.named < max(len(names), 2):
        return _chosen(path, _first_records(candidates, header))
    if not best.named:
        fullest = max(candidates, key=lambda each: each.filled).layout
        raise UserError(
            f"no header in the first {HEADER_WITHIN} rows has a column {names[0]!r}; "
            f"{suggestion(names[0], titles_of(path, fullest))} (for a file with no header, list "
            "its columns as `header` under [data], or give init --header)"
        )
    return _chosen(path, [best, *(each for each in candidates if each.named == best.named)])


def _chosen(path: Path, able: Sequence[Candidate]) -> FileLayout:
    """The first of these layouts. Its holder hears if it is hidden, or another sheet would do."""
    sheet = able[0].layout.sheet
    visible = dict.fromkeys(each.layout.sheet for each in able if not each.is_hidden)
    if able[0].is_hidden:
        warn_of_data(f"{path}: the hidden sheet {sheet!r} is read, since it has the columns")
    elif len(visible) > 1:
        sheets = listing(map(repr, visible), 4)
        warn_of_data(f"{path}: the sheets {sheets} all have the columns; only {sheet!r} is read")
    return able[0].layout


def titles_of(path: Path, layout: FileLayout) -> list[str]:
    """The names of all the columns of a CSV file or a sheet, under a layout that was found."""
    if layout.header:
        return list(layout.header)
    if layout.sheet is not None:
        with workbooks.sheets(path) as sheets:
            rows = sheets[layout.sheet].rows
            return workbooks.titles(next(row for at, row in rows if at == layout.header_row))
    with archives.opened(path, layout.encoding) as file:
        lines = from_header(
            islice(limited_lines(file), layout.header_row - 1, None), layout.separator
        )
        cells, _ = next_record(lines, layout.separator, layout.header_row)
        return cells


def _first_records(candidates: Sequence[Candidate], header: Sequence[str]) -> list[Candidate]:
    """For each separator or sheet whose rows mostly fit the listed columns, its first record.

    Sheets keep their order. Separators go by how many rows fit, and a comma loses a tie, since
    decimal commas can make as many cells as semicolons do.
    """
    kinds: dict[tuple[str, str | None], list[Candidate]] = defaultdict(list)
    for each in sorted(candidates, key=lambda each: each.layout.separator == ","):
        if each.filled:
            kinds[each.layout.separator, each.layout.sheet].append(each)
    able = []
    for rows in kinds.values():
        records = list(dropwhile(lambda row: row.cells == 1 < len(header), rows))
        if 2 * (fitting := sum(r.width <= len(header) <= r.cells for r in records)) > len(records):
            able.append((0 if rows[0].layout.sheet else fitting, rows[0], records[0]))
    if not able:
        width = max(each.width for each in candidates)
        raise UserError(f"`header` lists {len(header)} columns, and the rows have {width} cells")
    able.sort(key=lambda each: -each[0])
    if (first := able[0][2]) is not able[0][1]:
        warn_of_data(f"the rows above row {first.layout.header_row} are skipped")
    listed = {"header": tuple(header)}
    return [replace(row, layout=row.layout.model_copy(update=listed)) for *_, row in able]


def _candidates(path: Path, encoding: str, wanted: set[str], listed: bool) -> Iterator[Candidate]:
    """Judge a file's first rows. If its columns are `listed`, a cell's later lines are no rows."""

    def judged(layout: FileLayout, row: workbooks.Row, cells: int, is_hidden: bool) -> Candidate:
        named = len(wanted & {title_key(str(cell)) for cell in row.values()})
        return Candidate(layout, named, len(row), max(row, default=-1) + 1, cells, is_hidden)

    if path.suffix.lower() in workbooks.SUFFIXES:
        require_parts_within_limit(path)
        with workbooks.sheets(path) as sheets:
            for name, (rows, is_hidden) in sheets.items():
                firsts = dict(takewhile(lambda pair: pair[0] <= HEADER_WITHIN, rows))
                width = max((max(row) + 1 for row in firsts.values()), default=0)
                for at, row in firsts.items():
                    layout = FileLayout(sheet=name, header_row=at)
                    yield judged(layout, row, width if len(row) > 1 else 1, is_hidden)
        return
    with archives.opened(path, encoding) as file:
        (lines,) = tee(limited_lines(file), 1)
        following = dict.fromkeys(get_args(Separator), 1)
        for at, line in enumerate(islice(lines, HEADER_WITHIN), 1):
            for mark in get_args(Separator):
                if (at > 1 and line.count(mark) >= MAX_COLUMNS) or (
                    listed and at < following[mark]
                ):
                    continue
                record = from_header(chain([line], copy(lines)), mark)
                try:
                    cells, count = next_record(record, mark, at)
                except UserError:  # A title may have a stray quote.
                    cells, count = next(csv.reader([line], delimiter=mark)), 1
                following[mark] = at + count
                row = {place: cell for place, cell in enumerate(cells) if cell.strip()}
                layout = FileLayout(separator=mark, header_row=at, encoding=encoding)
                yield judged(layout, row, len(cells), is_hidden=False)
