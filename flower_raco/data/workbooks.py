"""An Excel workbook's rows, a cell at a time.

openpyxl's own iterators stop at a cell that they cannot convert, and pad every row to the longest,
so one record would decide how all are read. Its parser does neither, but is not public.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet._reader import ROW_TAG, WorkSheetParser
from openpyxl.xml.functions import iterparse

Row = dict[int, object]
"""A row's filled cells, by their column from 0."""


@contextmanager
def sheets(path: Path) -> Iterator[dict[str, Iterator[tuple[int, Row]]]]:
    """By each sheet's name, its rows that are not empty, with their numbers from 1."""
    book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        yield {sheet.title: _rows(book, sheet) for sheet in book.worksheets}


def titles(header: Row) -> list[object]:
    return [header.get(at, "") for at in range(max(header, default=-1) + 1)]


def _rows(book: Any, sheet: Any) -> Iterator[tuple[int, Row]]:
    formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as source:
        parser = _Parser(source, sheet._shared_strings, True, book.epoch, **formats)
        for _, element in iterparse(source):
            if element.tag == ROW_TAG:
                number, cells = parser.parse_row(element)
                element.clear()
                if row := {at: value for at, value in cells if value not in (None, "")}:
                    yield number, row


class _Parser(WorkSheetParser):  # type: ignore[misc]
    def parse_cell(self, element: Any) -> tuple[int, object]:
        try:
            cell = super().parse_cell(element)
        except Exception:  # Such as a number that another program wrote as NaN.
            return -1, None
        value = None if cell["data_type"] == "e" else cell["value"]
        is_whole = isinstance(value, float) and value.is_integer()
        return cell["column"] - 1, int(value or 0) if is_whole else value
