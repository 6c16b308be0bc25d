"""From a file to a table of the job's columns, with every cell left as it was written.

The separator and the header row are found from the job's own column names. Nothing is inferred
from the records, since then one record could change how another is read.
"""

import csv
import gzip
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd

from flower_raco.data.parsing import folded
from flower_raco.errors import UserError, listing, suggestion

Source = pd.DataFrame | str | PathLike[str]

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
_CHUNK_ROWS = 50_000


def read_table(
    source: Source, names: Sequence[str], encoding: str = "utf-8", *, strict: bool = True
) -> pd.DataFrame:
    """The named columns of a data frame, or of a CSV, Parquet or Excel file.

    Unless `strict`, a ragged row is left out and an undecodable byte is replaced, so that a
    deployed site does not reveal such a row by failing.
    """
    try:
        if isinstance(source, pd.DataFrame):
            return _select(source, names)
        path = Path(source)
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _select(pd.read_parquet(path, dtype_backend="pyarrow"), names)
            case ".xlsx" | ".xlsm":
                return _read_excel(path, names)
            case _:
                return _read_csv(path, names, encoding, strict)
    except UserError as error:
        raise UserError(f"{describe(source)}: {error}") from None
    except UnicodeError:
        raise UserError(
            f"{source} is not {encoding} text; save it as UTF-8, or set the `encoding` "
            '("cp1252" and "utf-16" are common) under [data] or in the site file'
        ) from None
    except (OSError, EOFError, ValueError, KeyError, BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {describe(source)}: {cause}") from None


def sources_in(given: Source | Sequence[Source]) -> list[Source]:
    sources = list(given) if isinstance(given, list | tuple) else [given]
    for source in sources:
        if not isinstance(source, pd.DataFrame | str | PathLike):
            raise UserError(f"data must be data frames or paths, not {type(source).__name__}")
    return sources  # type: ignore[return-value]


def describe(source: Source) -> str:
    return "the data frame" if isinstance(source, pd.DataFrame) else str(source)


def _select(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    return frame.iloc[:, _positions(list(frame.columns), names)].set_axis(list(names), axis=1)


def _read_excel(path: Path, names: Sequence[str]) -> pd.DataFrame:
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    candidates = [
        (sheet, row) for sheet in sheets.values() for row in range(min(len(sheet), HEADER_WITHIN))
    ]
    sheet, row = candidates[_best_header([list(s.iloc[r]) for s, r in candidates], names)]
    body = sheet.iloc[row + 1 :].set_axis(list(sheet.iloc[row]), axis=1)
    return _select(body[(body != "").any(axis=1)], names)


def _read_csv(path: Path, names: Sequence[str], encoding: str, strict: bool) -> pd.DataFrame:
    csv.field_size_limit(2**31 - 1)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    errors = "strict" if strict else "replace"
    with opener(path, "rt", encoding=encoding, errors=errors, newline="") as file:
        head = [line.removeprefix("\ufeff") for line in islice(file, HEADER_WITHIN)]
        candidates = [(row, mark) for row in range(len(head)) for mark in SEPARATORS]
        headers = [next(_split([head[row]], mark, strict=False)) for row, mark in candidates]
        best = _best_header(headers, names)
        (row, separator), header = candidates[best], headers[best]
        positions = _positions(header, names)
        rows = _rows(chain(head[row + 1 :], file), separator, header, row + 1, strict)
        picked = ([cells[position] for position in positions] for cells in rows)
        chunks = iter(lambda: list(islice(picked, _CHUNK_ROWS)), [])
        frames = [pd.DataFrame(c, columns=list(names), dtype="str") for c in chain([[]], chunks)]
    return pd.concat(frames, ignore_index=True)


def _split(lines: Iterable[str], separator: str, *, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows(
    lines: Iterable[str], separator: str, header: list[str], header_line: int, strict: bool
) -> Iterator[list[str]]:
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    reader = _split(lines, separator, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            blank = len(cells) < width if width == 1 else not any(map(str.strip, cells))
            if blank:
                pass
            elif len(cells) >= width and not any(map(str.strip, cells[len(header) :])):
                yield cells
            elif strict:
                raise UserError(
                    f"line {line} has {len(cells)} cells where the header has {len(header)}; "
                    f"mend or remove it, and quote cells that hold {separator!r}"
                )
            line = header_line + reader.line_num + 1
    except csv.Error:
        raise UserError(f"a stray or unclosed quote in the row at line {line}") from None


def _best_header(candidates: Sequence[Sequence[object]], names: Sequence[str]) -> int:
    """The first of the candidate rows that hold the most of the job's columns."""
    if not candidates:
        raise UserError("the file is empty")
    wanted = set(map(folded, names))
    found = [len(wanted & {folded(str(cell)) for cell in cells}) for cells in candidates]
    if max(found) == 0:
        raise UserError(
            f"no header in the first {HEADER_WITHIN} rows names the job's columns "
            f"({listing(map(repr, names), 4)}); check the header and the `encoding` setting"
        )
    return found.index(max(found))


def _positions(header: Sequence[object], names: Sequence[str]) -> list[int]:
    titles = [str(cell) for cell in header]
    positions = []
    for name in names:
        matches = [at for at, title in enumerate(titles) if title == name] or [
            at for at, title in enumerate(titles) if folded(title) == folded(name)
        ]
        if not matches:
            spare = [title for title in titles if title not in names] or titles
            raise UserError(f"there is no column {name!r}; {suggestion(name, spare)}")
        if len(matches) > 1:
            raise UserError(f"{len(matches)} columns are named {name!r}; keep one")
        positions += matches
    return positions
