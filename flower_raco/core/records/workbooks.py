"""Reading an Excel workbook one cell at a time.

`openpyxl.load_workbook` fails on one cell's odd font or number, and pads every row to the longest,
so one record could decide how all are read. This module uses only the parts of openpyxl that do
neither.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.worksheet._reader import ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import fromstring, iterparse

from flower_raco.core.records.archives import TooLarge
from flower_raco.core.spec.units import Percentage

SUFFIXES = ".xlsx", ".xlsm"
MAX_SHEETS = 1_000

Row = dict[int, object]
"""A row's non-empty cells, by column index from 0."""
Rows = Iterator[tuple[int, Row]]
"""A sheet's non-empty rows, each with its row number from 1."""

_NAMESPACES = {"": SHEET_MAIN_NS}


class Sheet(NamedTuple):
    """One worksheet of an open workbook."""

    rows: Rows
    """The non-empty rows, which are read on demand and only once."""
    is_hidden: bool
    """Whether Excel hides the sheet."""


@contextmanager
def sheets(path: Path) -> Iterator[dict[str, Sheet]]:
    """Open a workbook for the duration of a block.

    Args:
        path: The .xlsx or .xlsm file.

    Yields:
        The worksheets by name, with the visible ones first.

    Raises:
        TooLarge: If the workbook has more than `MAX_SHEETS` sheets.
    """
    book = ExcelReader(path, read_only=True, keep_links=False)
    with closing(book.archive):
        book.read_manifest()
        book.read_workbook()
        if len(book.parser.sheets) > MAX_SHEETS:
            raise TooLarge(f"it has over {MAX_SHEETS:,} sheets; save the one that you need alone")
        strings, formats = _shared_strings(book), _number_formats(book)

        def rows(part: str) -> Rows:
            with book.archive.open(part) as source:
                yield from _Parser(source, strings, formats, book.wb.epoch).rows()

        found = [
            (sheet.name, Sheet(rows(link.target), sheet.state != "visible"))
            for sheet, link in book.parser.find_sheets()
            if "worksheet" in link.Type and link.target in book.valid_files
        ]
        yield dict(sorted(found, key=lambda pair: pair[1].is_hidden))


def titles(header: Row) -> list[str]:
    """Return the cells of a header row as a list of texts, with "" for each gap.

    Args:
        header: The row's non-empty cells.
    """
    return [str(header.get(index, "")) for index in range(max(header, default=-1) + 1)]


def _shared_strings(book: ExcelReader) -> list[str]:
    """Read the workbook's shared strings, ignoring their fonts."""
    if (part := book.package.find(SHARED_STRINGS)) is None:
        return []
    items = fromstring(book.archive.read(part.PartName[1:])).iterfind("si", _NAMESPACES)
    runs = ([*item.findall("t", _NAMESPACES), *item.findall("r/t", _NAMESPACES)] for item in items)
    # Excel escapes an underscore that would otherwise start an escape.
    return ["".join(run.text or "" for run in each).replace("x005F_", "") for each in runs]


def _number_formats(book: ExcelReader) -> list[str | None]:
    """Read each cell style's number format, which is all that tells a date from a number."""
    if ARC_STYLE not in book.valid_files:
        return []
    styles = fromstring(book.archive.read(ARC_STYLE))
    codes = {str(number): code for number, code in BUILTIN_FORMATS.items()}
    for custom in styles.iterfind("numFmts/numFmt", _NAMESPACES):
        codes[custom.get("numFmtId")] = custom.get("formatCode")
    return [codes.get(each.get("numFmtId")) for each in styles.iterfind("cellXfs/xf", _NAMESPACES)]


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's sheet parser, changed so that a cell which fails counts as empty."""

    def __init__(
        self, source: IO[bytes], strings: list[str], formats: list[str | None], epoch: object
    ) -> None:
        dates = {index for index, code in enumerate(formats) if is_date_format(code)}
        spans = {index for index, code in enumerate(formats) if is_timedelta_format(code)}
        super().__init__(source, strings, True, epoch, date_formats=dates, timedelta_formats=spans)
        # A percent sign in quotes or after a backslash is only text, and scales nothing.
        codes = (re.sub(r'"[^"]*"|\\.', "", code or "") for code in formats)
        self._percent_styles = {index for index, code in enumerate(codes) if "%" in code}

    def rows(self) -> Rows:
        """Yield each non-empty row with its number."""
        for _, element in iterparse(self.source):
            if element.tag == ROW_TAG:
                number, cells = self.parse_row(element)
                element.clear()
                if row := {index: value for index, value in cells if value not in (None, "")}:
                    yield number, row

    def parse_cell(self, element: Any) -> tuple[int, object]:
        """Return a cell's column index and value. The value is None if the cell fails to parse."""
        try:
            cell = super().parse_cell(element)
        except Exception:  # Such as a number that another program wrote as NaN.
            return -1, None
        value: Any = None if cell["data_type"] == "e" else cell["value"]
        if (
            type(value) in (int, float)
            and cell["style_id"] in self._percent_styles
            and abs(value) < 1e300
        ):
            return cell["column"] - 1, Percentage(value)
        is_integer = isinstance(value, float) and value.is_integer()
        return cell["column"] - 1, int(value or 0) if is_integer else value
