"""From a file to a table of the job's columns, with every cell left as it was written.

Nothing is inferred from the records, since then one record could change how another is read.
"""

import codecs
import csv
import gzip
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import dropwhile, islice, takewhile
from os import PathLike
from pathlib import Path
from typing import IO, get_args
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow.parquet

from flower_raco.data import workbooks
from flower_raco.data.cells import one_by_one
from flower_raco.data.datasets import Dataset, is_dataset
from flower_raco.data.delimited import Body, Reader, split_header
from flower_raco.data.layout import Layout, Separator
from flower_raco.data.parsing import folded, title_key
from flower_raco.errors import UserError, listing, suggestion

Table = pd.DataFrame | str | PathLike[str]
Source = Table | Dataset

HEADER_WITHIN = 50
READ_FROM = "flower_raco.read_from"
"""The key among a data frame's `attrs` under which messages find the file that it came from."""
_ESCAPING_ENCODINGS = re.compile("iso2022|hz|euc_kr|utf-7|unicode-escape|idna|punycode")
"""The encodings in which a sequence of bytes can reach past the end of its line."""
_UNREADABLE = OSError, EOFError, ValueError, LookupError, SyntaxError, BadZipFile, zlib.error
"""What the libraries raise for a damaged file."""
_PARQUET, _EXCEL, _NUMPY = (".parquet", ".pq"), (".xlsx", ".xlsm"), (".npz",)


def read_table(source: Table, names: Sequence[str], encoding: str = "utf-8") -> pd.DataFrame:
    """The named columns of a data frame, or of a CSV, Parquet, Excel or NumPy file."""
    return read_laid_out(source, names, find_layout(source, names, encoding), "holder")


def read_all(
    source: str | PathLike[str], names: Sequence[str], encoding: str
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Read a file for `init`.

    Returns a table of every column that a job could name, `names` as the file spells them, and the
    titles of the columns that were left out.
    """
    path = Path(source)
    with _naming(path, encoding):
        if path.suffix.lower() in _NUMPY:
            raise UserError("init reads only tables; for arrays, write data.input by hand")
        if path.suffix.lower() in _PARQUET:
            layout, header = Layout(), pyarrow.parquet.read_schema(path).names
        else:
            headers, wanted = list(_possible_headers(path, encoding)), set(map(title_key, names))
            if not headers:
                raise UserError("the file is empty")
            layout, header = max(
                headers, key=lambda h: (_named(h[1], wanted), sum(map(bool, h[1])))
            )
        titles = [title for cell in header if (title := str(cell).strip())]
        named = [titles[at] for at in _positions(titles, names)]
    counts = Counter(map(folded, titles))
    others = [title for title in titles if counts[folded(title)] > 1 or title.startswith("@")]
    usable = [title for title in titles if title in named or title not in others]
    table = read_laid_out(path, usable, layout, "holder")
    return table, named, [title for title in others if title not in named]


def find_layout(source: Table, names: Sequence[str], encoding: str) -> Layout:
    """The layout of the file's first header that has the most of these names.

    Never call this with a coordinator's names: whether a header is found would tell it whether
    some record holds those very words.
    """
    if isinstance(source, pd.DataFrame) or Path(source).suffix.lower() in _PARQUET + _NUMPY:
        return Layout()
    with _naming(source, encoding):
        candidates = list(_possible_headers(Path(source), encoding))
        if not candidates:
            raise UserError("the file is empty")
        wanted = set(map(title_key, names))
        found = [_named(cells, wanted) for _, cells in candidates]
        if max(found) == 0:
            raise UserError(
                f"no header in the first {HEADER_WITHIN} rows names the job's columns "
                f"({listing(map(repr, names), 4)}); check the header and the `encoding` setting"
            )
    return candidates[found.index(max(found))][0]


def read_laid_out(
    source: Table, names: Sequence[str], layout: Layout, reader: Reader
) -> pd.DataFrame:
    """Read the named columns under a given layout, so that no record decides the layout."""
    with _naming(source, layout.encoding):
        if isinstance(source, pd.DataFrame):
            return _select(source, names)
        path = Path(source)
        if path.suffix.lower() in _PARQUET:
            return _read_parquet(path, names, reader)
        if path.suffix.lower() in _NUMPY:
            return _read_arrays(path, names, reader)
        if path.suffix.lower() in _EXCEL:
            return _read_sheet(path, names, layout)
        return _read_csv(path, names, layout, reader)


def sources_in(given: Source | Sequence[Source]) -> list[Source]:
    """The sources as a list.

    A list is one source for each site, unless it holds a data set's own tuples or dicts.
    """
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], tuple | Mapping)):
        return list(given)
    return [given]


def describe(source: Source) -> str:
    if is_dataset(source):
        return "the data set"
    if isinstance(source, pd.DataFrame):
        return str(source.attrs.get(READ_FROM, "the data frame"))
    return str(source)


@contextmanager
def _naming(source: Table, encoding: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{describe(source)}: {error}") from None
    except UnicodeError:
        raise UserError(
            f"{source} is not {encoding} text; save it as UTF-8, or set the `encoding` "
            '("cp1252" and "utf-16" are common) under [data], in the site file, or for init'
        ) from None
    except _UNREADABLE as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {describe(source)}: {cause}") from None


def _possible_headers(path: Path, encoding: str) -> Iterator[tuple[Layout, Sequence[object]]]:
    if path.suffix.lower() in _EXCEL:
        with workbooks.sheets(path) as sheets:
            for name, rows in sheets.items():
                for row, cells in takewhile(lambda pair: pair[0] <= HEADER_WITHIN, rows):
                    yield Layout(sheet=name, header_row=row), workbooks.titles(cells)
        return
    with _open(path, encoding, "strict") as file:
        for row, line in enumerate(islice(file, HEADER_WITHIN), 1):
            for mark in get_args(Separator):
                layout = Layout(separator=mark, header_row=row, encoding=encoding)
                yield layout, split_header(line, mark)


def _named(header: Sequence[object], wanted: set[str]) -> int:
    return len(wanted & {title_key(str(cell)) for cell in header})


def _read_sheet(path: Path, names: Sequence[str], layout: Layout) -> pd.DataFrame:
    """Read the named columns of an Excel sheet.

    Only the header's own cells are columns, however far another row reaches.
    """
    with workbooks.sheets(path) as sheets:
        if (name := layout.sheet or next(iter(sheets), "")) not in sheets:
            raise UserError(f"there is no sheet {name!r}; {suggestion(name, sheets)}")
        rows = dropwhile(lambda pair: pair[0] < layout.header_row, sheets[name])
        number, header = next(rows, (0, {}))
        positions = _positions(
            workbooks.titles(header if number == layout.header_row else {}), names
        )
        cells = [[row.get(at, "") for at in positions] for _, row in rows]
    return pd.DataFrame(cells, columns=list(names), dtype=object)


def _read_parquet(path: Path, names: Sequence[str], reader: Reader) -> pd.DataFrame:
    """Read the named columns of a Parquet file.

    The columns stay as Arrow holds them. A site builds no index, which one row could fail.
    """
    table = pyarrow.parquet.read_table(path)
    frame = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=reader != "holder")
    return _select(frame, names)


def _read_arrays(path: Path, names: Sequence[str], reader: Reader) -> pd.DataFrame:
    """Read a NumPy archive. Each array is a column, whose first axis counts the records."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        wanted = [archive.files[at] for at in _positions(archive.files, names)]
        # By naming an array of another length, a coordinator could test a site's number of rows.
        checked = wanted if reader == "holder" else archive.files
        loaded = {name: np.atleast_1d(archive[name]) for name in checked}
    if len(set(map(len, loaded.values()))) > 1:
        raise UserError(f"the arrays {listing(map(repr, loaded))} differ in length")
    arrays = [loaded[name] for name in wanted]
    # As objects, since pandas would fail on one odd text or date.
    cells = [list(one_by_one(a.ravel() if a.size == len(a) else a)) for a in arrays]
    columns = [pd.Series(each, dtype=object) for each in cells]
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def _open(path: Path, encoding: str, errors: str) -> IO[str]:
    csv.field_size_limit(2**31 - 1)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding, errors=errors, newline="")


def _read_csv(path: Path, names: Sequence[str], layout: Layout, reader: Reader) -> pd.DataFrame:
    """Read the named columns of a CSV file as text.

    A site refuses an encoding in which one line can garble the next, whatever the file holds.
    """
    if reader != "holder" and _ESCAPING_ENCODINGS.search(codecs.lookup(layout.encoding).name):
        raise UserError(f"in {layout.encoding}, one line can garble the next; save it as UTF-8")
    # Undecodable bytes become escapes, so that different people's ids stay different.
    with _open(path, layout.encoding, "backslashreplace" if reader == "site" else "strict") as file:
        line = next(islice(file, layout.header_row - 1, None), "")
        positions = _positions(header := split_header(line, layout.separator), names)
        is_spaced = f"{layout.separator} " in line
        table = Body(file, header, layout, reader, is_spaced).columns(positions)
    columns = (pd.array(column, dtype="str") for column in table.columns)
    return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)


def _select(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return frame.iloc[:, _positions(list(frame.columns), names)].set_axis(list(names), axis=1)


def _positions(header: Sequence[object], names: Sequence[str]) -> list[int]:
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
