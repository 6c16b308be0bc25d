"""From a file to a table of the job's columns, with every cell left as it was written.

Nothing is inferred from the records, since then one record could change how another is read.
"""

import codecs
import csv
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import dropwhile, islice
from lzma import LZMAError
from os import PathLike
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd

from flower_raco.core.base.errors import UserError, suggestion, warn_of_data
from flower_raco.core.records import archives, self_described, workbooks
from flower_raco.core.records.cells import Dataset, is_dataset
from flower_raco.core.records.delimited import Body, from_header, lines_of, next_record
from flower_raco.core.records.headers import layout_of, positions_of, titles_of
from flower_raco.core.spec.parsing import folded, title_key
from flower_raco.core.spec.schema import FileLayout

Table = pd.DataFrame | str | PathLike[str]
Source = Table | Dataset

READ_FROM = "flower_raco.read_from"
"""The key among a data frame's `attrs` under which messages find the file that it came from."""
DOUBTS = "flower_raco.doubts"
"""The key among its `attrs` for warnings about how it was read, which only inspection shows."""
_ESCAPING_ENCODINGS = re.compile("iso2022|hz|euc_kr|utf-7|unicode-escape|idna|punycode")
"""The encodings in which one cell's text can garble the next line, or fail to be read back."""
_UNREADABLE = (
    *(OSError, EOFError, ValueError, LookupError, SyntaxError, RuntimeError),
    *(BadZipFile, LZMAError, csv.Error, zlib.error),
)
"""What the libraries raise for a damaged file, or for one that needs a password."""
_NOT_READ = re.compile(r"\.(xlsb?|ods|numbers|jsonl?|sav|dta|sas7bdat|rds|feather|pkl|7z|rar|tgz)")
"""The endings of other kinds of table. Such a file is tried as CSV, which it sometimes is."""


def read_table(
    source: Table, names: Sequence[str], encoding: str = "utf-8", header: Sequence[str] = ()
) -> pd.DataFrame:
    """The named columns of a data frame or a file. `header` is for a file that has none."""
    layout = find_layout(source, names, encoding, header)
    return read_laid_out(source, names, layout, for_owner=True)


def read_whole(
    source: Table, names: Sequence[str], encoding: str, header: Sequence[str]
) -> pd.DataFrame:
    """The named columns as `read_table` gives them, followed by all the others that have a name."""
    table = read_table(source, names, encoding, header)
    if isinstance(source, pd.DataFrame):
        whole = source
    elif Path(source).suffix.lower() == self_described.NUMPY:
        whole = read_table(source, self_described.arrays_of_length(Path(source), len(table)))
    else:
        whole = read_all(source, names, encoding, header)[0]
    named = set(map(title_key, names))
    others = whole.loc[:, [title_key(str(title)) not in named for title in whole.columns]]
    return pd.concat([table.reset_index(drop=True), others.reset_index(drop=True)], axis=1)


def read_all(
    source: str | PathLike[str], names: Sequence[str], encoding: str, header: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Read a file for `init`.

    Returns a table of every column that a job could name, `names` as the file spells them, and the
    titles of the columns that were left out.
    """
    path, whole = Path(source), None
    with _naming(path, encoding):
        if path.suffix.lower() == self_described.NUMPY:
            raise UserError("init reads only tables; for arrays, write data.input by hand")
        if path.suffix.lower() in self_described.SUFFIXES:
            self_described.require_modest(path)
            whole, layout = self_described.read(path, (), encoding, for_owner=True), FileLayout()
            header = list(map(str, whole.columns))
        else:
            layout = layout_of(path, names, encoding, header, widest=True)
            header = titles_of(path, layout)
        titles = [title for cell in header if (title := cell.strip())]
        named = [titles[at] for at in positions_of(names, titles)]
    counts = Counter(map(folded, titles))
    others = dict.fromkeys(t for t in titles if counts[folded(t)] > 1 or t.startswith("@"))
    usable = [title for title in titles if title in named or title not in others]
    table = read_laid_out(path if whole is None else whole, usable, layout, for_owner=True)
    for doubt in table.attrs.pop(DOUBTS, ()):
        warn_of_data(f"{path}: {doubt}")
    return table, named, [title for title in others if title not in named]


def find_layout(
    source: Table, names: Sequence[str], encoding: str, header: Sequence[str] = ()
) -> FileLayout:
    """How a holder's file is laid out. Never call this with a coordinator's names."""
    if isinstance(source, pd.DataFrame):
        return FileLayout()
    if Path(source).suffix.lower() in self_described.SUFFIXES:
        return FileLayout(encoding=encoding)
    with _naming(source, encoding):
        return layout_of(Path(source), names, encoding, header)


def read_laid_out(
    source: Table, names: Sequence[str], layout: FileLayout, for_owner: bool
) -> pd.DataFrame:
    """Read the named columns under a given layout, so that no record decides the layout.

    Limits on size hold only `for_owner`, when nobody else can hear of a refusal. A site refuses a
    malformed file whichever `names` it reads, and no file for what a well-formed record holds.
    """
    if for_owner:
        require_modest(source)
    with _naming(source, layout.encoding):
        if isinstance(source, pd.DataFrame):
            return _select(source, names)
        path = Path(source)
        if path.suffix.lower() in self_described.SUFFIXES:
            return _select(self_described.read(path, names, layout.encoding, for_owner), names)
        if path.suffix.lower() in workbooks.SUFFIXES:
            return _read_sheet(path, names, layout)
        return _read_csv(path, names, layout, for_owner)


def require_modest(source: Table) -> None:
    """Raise `TooLarge` for a file that unpacks past the limit. One record can tip a file over."""
    if isinstance(source, pd.DataFrame):
        return
    path = Path(source)
    with _naming(path, FileLayout().encoding):
        if path.suffix.lower() in self_described.SUFFIXES:
            self_described.require_modest(path)
        elif path.suffix.lower() in workbooks.SUFFIXES:
            archives.require_modest_parts(path)
        else:
            archives.require_modest_text(path)


def sources_in(given: Source | Sequence[Source]) -> list[Source]:
    """The sources as a list.

    A list is one source for each site, unless it holds a data set's own tuples or dicts.
    """
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], tuple | Mapping)):
        return list(given)
    return [given]


def source_name(source: Source) -> str:
    if is_dataset(source):
        return "the data set"
    if isinstance(source, str | PathLike):
        return str(source)
    return str(getattr(source, "attrs", {}).get(READ_FROM, "the data frame"))


@contextmanager
def _naming(source: Table, encoding: str) -> Iterator[None]:
    """Turn what goes wrong with a file into one message that names it."""
    try:
        yield
    except _UNREADABLE as error:
        name = source_name(source)
        if _NOT_READ.fullmatch(Path(name).suffix.lower()) and Path(name).is_file():
            text = f"{name} is of a kind that is not read; save it as CSV, Parquet or .xlsx"
        elif isinstance(error, UserError):
            raise type(error)(f"{name}: {error}") from None
        elif isinstance(error, UnicodeError):
            text = (
                f"{name} is not {encoding} text{_where_undecodable(Path(name), encoding)}; save it "
                'as UTF-8, or set the `encoding` ("cp1252" and "utf-16" are common) under [data], '
                "in the site file, or for init"
            )
        elif isinstance(error, IsADirectoryError):
            text = f"{name} is a folder; name the files in it"
        elif isinstance(error, OSError) and error.strerror:
            text = f"cannot read {name}: {error.strerror}"
        else:
            advice = "check that it is whole, and of the kind that its ending says"
            text = f"cannot read {name}: {str(error).rstrip('.')}; {advice}"
        raise UserError(text) from None


def _where_undecodable(path: Path, encoding: str) -> str:
    try:
        return f" at line {archives.first_undecodable_line(path, encoding)}"
    except _UNREADABLE:  # Such as UTF-16 with no byte-order mark, of which no line can be read.
        return ""


def _read_sheet(path: Path, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns of an Excel sheet.

    Only the header's own cells are columns, however far another row reaches.
    """
    with workbooks.sheets(path) as sheets:
        if (name := layout.sheet or next(iter(sheets), "")) not in sheets:
            raise UserError(f"there is no sheet {name!r}; {suggestion(name, sheets)}")
        rows = dropwhile(lambda pair: pair[0] < layout.header_row, sheets[name].rows)
        if not (header := list(layout.header)):
            number, first = next(rows, (0, {}))
            header = workbooks.titles(first if number == layout.header_row else {})
        positions = positions_of(names, header)
        cells = [[row.get(at, "") for at in positions] for _, row in rows]
    return pd.DataFrame(cells, columns=list(names), dtype=object)


def _read_csv(
    path: Path, names: Sequence[str], layout: FileLayout, for_owner: bool
) -> pd.DataFrame:
    """Read the named columns of a CSV file as text. The lines above `header_row` are not parsed.

    A site refuses an encoding in which one line can garble the next, whatever the file holds.
    """
    if not for_owner and _ESCAPING_ENCODINGS.search(codecs.lookup(layout.encoding).name):
        raise UserError(f"in {layout.encoding}, one line can garble the next; save it as UTF-8")
    with archives.opened(path, layout.encoding) as file:
        lines: Iterator[str] = islice(lines_of(file, for_owner), layout.header_row - 1, None)
        if layout.header:  # Any record could be the first, which may bear a byte-order mark.
            lines = (line.lstrip("\ufeff") for line in lines)
            header, count = list(layout.header), 0
        else:
            lines = from_header(lines, layout.separator)
            header, count = next_record(lines, layout.separator, layout.header_row)
        positions = positions_of(names, header)
        body = Body(lines, layout.header_row + count, header, layout.separator)
        columns = [pd.array(column, dtype="str") for column in body.columns(positions).columns]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    table.attrs[DOUBTS] = body.doubts
    return table


def _select(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return frame.iloc[:, positions_of(names, list(frame.columns))].set_axis(list(names), axis=1)
