"""Finding a file's header, and a job's columns in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import get_args

from flower_raco.data import archives, workbooks
from flower_raco.data.delimited import lines_of, split_header
from flower_raco.data.layout import Layout, Separator
from flower_raco.data.parsing import folded, title_key
from flower_raco.data.schema import MAX_COLUMNS
from flower_raco.errors import UserError, listing, suggestion, warn_of_data

HEADER_WITHIN = 50


@dataclass(frozen=True)
class Candidate:
    """One of a file's first rows, as a layout would split it."""

    layout: Layout
    width: int
    """How many cells it has, up to the last that is filled."""
    named: int
    """How many of the wanted names it has."""
    filled: int
    is_hidden: bool = False


def layout_of(
    path: Path, names: Sequence[str], encoding: str, header: Sequence[str], widest: bool = False
) -> Layout:
    """The layout of the file's first header that has the most of these names.

    `header` names the columns of a file that turns out to have none. With `widest`, the row with
    the most filled cells wins a tie. A hidden sheet is taken only if no visible one will do.

    Never call this with a coordinator's names: whether a header is found would tell it whether
    some record holds those very words.
    """
    wanted = set(map(title_key, names))
    if not (candidates := list(_candidates(path, encoding, wanted))):
        raise UserError("the file is empty")
    best = max(candidates, key=lambda c: (c.named, not c.is_hidden, c.filled * widest))
    if header and 2 * best.named <= len(wanted):
        return _without_header(candidates, header)
    if not best.named:
        fullest = max(candidates, key=lambda each: each.filled).layout
        raise UserError(
            f"no header in the first {HEADER_WITHIN} rows has a column {names[0]!r}; "
            f"{suggestion(names[0], titles_of(path, fullest))} (for a file with no header, list "
            "its columns as `header` under [data], or give init --header)"
        )
    sheet = best.layout.sheet
    shown = (each for each in candidates if each.named == best.named and not each.is_hidden)
    alike = dict.fromkeys(each.layout.sheet for each in shown)
    if best.is_hidden:
        warn_of_data(f"{path}: the hidden sheet {sheet!r} is read, since it has the columns")
    elif len(alike) > 1:
        sheets = listing(map(repr, alike), 4)
        warn_of_data(f"{path}: the sheets {sheets} all have the columns; only {sheet!r} is read")
    return best.layout


def titles_of(path: Path, layout: Layout) -> list[str]:
    """The names of all the columns of a CSV file or a sheet, under a layout that was found."""
    if layout.header:
        return list(layout.header)
    if layout.sheet is not None:
        with workbooks.sheets(path) as sheets:
            rows = sheets[layout.sheet].rows
            return workbooks.titles(next(row for at, row in rows if at == layout.header_row))
    with archives.opened(path, layout.encoding) as file:
        line = next(islice(lines_of(file), layout.header_row - 1, None))
        return split_header(line, layout.separator)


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


def _without_header(candidates: Sequence[Candidate], header: Sequence[str]) -> Layout:
    """The layout whose rows best fit the listed columns, from the first of those rows."""
    visible = [each for each in candidates if each.filled and not each.is_hidden]
    fullest = max(visible, key=lambda each: (each.width == len(header), each.filled), default=None)
    if fullest is None or fullest.width != len(header):
        width = fullest.width if fullest else 0
        raise UserError(f"`header` lists {len(header)} columns, and the rows have {width} cells")
    kind = fullest.layout.separator, fullest.layout.sheet
    alike = [each for each in visible if (each.layout.separator, each.layout.sheet) == kind]
    first = next(each for each in alike if each.width > 1 or len(header) == 1)
    if first is not alike[0]:
        warn_of_data(f"the rows above row {first.layout.header_row} are skipped as titles")
    return first.layout.model_copy(update={"header": tuple(header)})


def _candidates(path: Path, encoding: str, wanted: set[str]) -> Iterator[Candidate]:
    def judged(layout: Layout, cells: workbooks.Row, is_hidden: bool = False) -> Candidate:
        named = len(wanted & {title_key(str(cell)) for cell in cells.values()})
        return Candidate(layout, max(cells, default=-1) + 1, named, len(cells), is_hidden)

    if path.suffix.lower() in workbooks.SUFFIXES:
        archives.require_modest_parts(path)
        with workbooks.sheets(path) as sheets:
            for name, sheet in sheets.items():
                for row, cells in takewhile(lambda pair: pair[0] <= HEADER_WITHIN, sheet.rows):
                    yield judged(Layout(sheet=name, header_row=row), cells, sheet.is_hidden)
        return
    with archives.opened(path, encoding) as file:
        for row, line in enumerate(islice(lines_of(file), HEADER_WITHIN), 1):
            for mark in get_args(Separator):
                if row == 1 or line.count(mark) < MAX_COLUMNS:
                    cells = {at: c for at, c in enumerate(split_header(line, mark)) if c.strip()}
                    yield judged(Layout(separator=mark, header_row=row, encoding=encoding), cells)
