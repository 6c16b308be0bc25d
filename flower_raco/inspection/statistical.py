"""Reading the files of SAS, Stata and SPSS, for a data owner.

pyreadstat fails on one cell that it cannot decode, so no site may read these formats.
"""

import codecs
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from flower_raco.core.base.errors import UserError
from flower_raco.core.records.cells import text_of_bytes
from flower_raco.core.records.reading import column_indices
from flower_raco.inspection import size_limits
from flower_raco.inspection.statistical_dates import SAS, SPSS, STATA, Calendar

Code = float | str
"""A value as a file stores it. Stata's missing values are the texts ".a" to ".z"."""

_FORMATS: dict[str, tuple[str, Calendar]] = {
    ".sas7bdat": ("read_sas7bdat", SAS),
    ".xpt": ("read_xport", SAS),
    ".dta": ("read_dta", STATA),
    ".sav": ("read_sav", SPSS),
    ".zsav": ("read_sav", SPSS),
}
"""For each extension, the function of pyreadstat that reads it, and how it stores dates."""
_STATA_START, _STATA_END = b"<stata_dta>", b"</stata_dta>"
"""The tags around a file of Stata 13 or later."""
_UNICODE_STATA = [_STATA_START + b"<header><release>%d" % release for release in range(118, 122)]
"""How a file of Stata 14 or later begins. Earlier files do not state their text encoding."""
_BYTE_FOR_BYTE = "ISO-8859-1"
"""The encoding in which every byte is a character, so that the bytes can be recovered."""
_XPORT_RECORD = 80
"""The bytes in a record of a SAS transport file, which is padded to a whole number of them."""
_XPORT_TABLE = b"HEADER RECORD*******MEMB"
"""The start of each table in a SAS transport file."""
_MIN_CELL_BYTES = 8
"""What a cell takes in memory, however few bytes it has in the file."""
_MAX_ROWS = 2**31 - 1
"""The largest limit on rows that pyreadstat accepts."""


@dataclass(frozen=True, eq=False)
class Variable:
    """One column of a SAS, Stata or SPSS file."""

    cells: pd.Series
    """The stored values. Those that the file declares as missing are still among them."""
    labels: Mapping[Code, str]
    """The value label of each code that has one."""
    missing: frozenset[Code]
    """The codes that the file declares as missing, among those that occur or have a label."""


def read_variables(path: Path, encoding: str, names: Sequence[str] = ()) -> dict[str, Variable]:
    """Read columns of a SAS, Stata or SPSS file, with dates and durations converted.

    Args:
        path: The file. Its extension says which format it has.
        encoding: The text encoding, for a SAS transport file or a file of Stata 13 or earlier.
        names: The columns to read, or none for all.

    Returns:
        The columns, under the spelling that `names` gives them.

    Raises:
        UserError: If the file lacks a column, has several tables, or is past the limit on size.
        ValueError: If the file is damaged.
    """
    _, calendar = _FORMATS[path.suffix.lower()]
    is_recoded = not _states_its_encoding(path)
    decode = _decoder(encoding) if is_recoded else str
    options: dict[str, Any] = {"encoding": _BYTE_FOR_BYTE if is_recoded else None}
    _require_one_whole_table(path)
    _, header = _read(path, metadataonly=True, **options)
    titles = list(map(decode, header.column_names))
    wanted = [header.column_names[i] for i in column_indices(names or titles, titles)]
    if calendar is not SAS:  # SAS keeps labels in another file, so no job can name its .A to .Z.
        options["user_missing"] = True
    table, about = _read_within_limit(path, header, usecols=wanted, **options)

    variables = {}
    for name, title in zip(names or titles, wanted, strict=True):
        cells = table[title]
        labels = about.variable_value_labels.get(title, {})
        labels = {code: decode(text) for code, text in labels.items()}
        if about.readstat_variable_types[title] != "string":
            variables[name] = _numeric_variable(cells, labels, about, calendar)
            continue
        if is_recoded and about.variable_storage_width[title]:  # A strL, of width 0, is UTF-8.
            cells = cells.map(decode)
        variables[name] = Variable(cells, labels, _in_missing_ranges(cells, labels, about))
    return variables


def _read(path: Path, **options: Any) -> tuple[pd.DataFrame, Any]:
    """Return pyreadstat's table and metadata, or raise a ValueError if the file is damaged.

    Its own conversion of dates is off, since that leaves many formats as numbers, wraps durations
    around at 24 hours, and fails on one date that Python cannot represent.
    """
    import pyreadstat

    read = getattr(pyreadstat, _FORMATS[path.suffix.lower()][0])
    try:
        table, about = read(path.absolute(), disable_datetime_conversion=True, **options)
    except Exception as error:  # A damaged file can make it raise almost anything.
        raise ValueError(str(error)) from None
    return table, about


def _read_within_limit(path: Path, header: Any, **options: Any) -> tuple[pd.DataFrame, Any]:
    """Read a file's rows within the limit on size, whether or not `header` counts them."""
    widths = header.variable_storage_width.values()
    row_bytes = sum(max(width, _MIN_CELL_BYTES) for width in widths) or 1
    advice = "save it without compression, or as CSV"
    size_limits.require_unpacked_within_limit(path, (header.number_rows or 0) * row_bytes, advice)
    too_many = min(size_limits.unpacked_limit(path) // row_bytes + 1, _MAX_ROWS)
    table, about = _read(path, row_limit=0 if header.number_rows else too_many, **options)
    size_limits.require_unpacked_within_limit(path, len(table) * row_bytes, advice)
    return table, about


def _states_its_encoding(path: Path) -> bool:
    """Return whether a file's format says how its text is encoded."""
    if path.suffix.lower() == ".dta":
        with path.open("rb") as file:
            return file.read(len(_UNICODE_STATA[0])) in _UNICODE_STATA
    return path.suffix.lower() != ".xpt"


def _decoder(encoding: str) -> Callable[[str], str]:
    """Return a function that decodes a text which was read byte for byte."""
    is_default = codecs.lookup(encoding).name == "utf-8"

    def decode(text: str) -> str:
        stored = text.encode(_BYTE_FOR_BYTE)
        try:
            return text_of_bytes(stored) if is_default else stored.decode(encoding)
        except UnicodeError:
            raise UserError(f"its text is not {encoding}; correct the `encoding`") from None

    return decode


def _require_one_whole_table(path: Path) -> None:
    """Refuse the files that pyreadstat would misread without an error.

    It reads what is left of a truncated Stata or SAS transport file, and takes a transport file's
    second table for rows of the first.
    """
    if not path.stat().st_size:
        raise UserError("the file is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if path.suffix.lower() == ".xpt":
            if len(content) % _XPORT_RECORD:
                raise ValueError(f"its size is not a multiple of {_XPORT_RECORD} bytes")
            if content.find(_XPORT_TABLE) != content.rfind(_XPORT_TABLE):
                raise UserError("it holds several tables; save the one that you need alone")
        elif content[: len(_STATA_START)] == _STATA_START and content.rfind(_STATA_END) < 0:
            raise ValueError("its end is missing")


def _numeric_variable(
    cells: pd.Series, labels: Mapping[Code, str], about: Any, calendar: Calendar
) -> Variable:
    """Return a column of numbers, dates or durations. `about` is pyreadstat's metadata."""
    is_letter = cells.isin(about.missing_user_values.get(cells.name, ()))  # Stata's .a to .z.
    numbers = cells.mask(is_letter).astype(np.float64) if cells.dtype.kind == "O" else cells
    missing = _in_missing_ranges(numbers, labels, about)
    if convert := calendar.converter(about.original_variable_types[cells.name] or ""):
        counts = np.asarray(numbers.mask(numbers.isin(missing)), np.float64)
        return Variable(pd.Series(convert(counts)), {}, frozenset())
    if about.readstat_variable_types[cells.name] == "float":
        numbers = _as_printed(numbers)
    letters = "." + cells[is_letter].astype(str)
    labels = {f".{c}" if isinstance(c, str) else c: text for c, text in labels.items()}
    missing |= {*letters.unique(), *(code for code in labels if isinstance(code, str))}
    cells = numbers.astype(object).mask(is_letter, letters) if len(letters) else numbers
    return Variable(cells, labels, missing)


def _as_printed(numbers: pd.Series) -> pd.Series:
    """Return float32 values as the doubles that print alike, so that a stored 0.1 matches 0.1."""
    distinct, indices = np.unique(numbers.to_numpy(np.float32), return_inverse=True)
    return pd.Series(distinct.astype(str).astype(np.float64)[indices])


def _in_missing_ranges(cells: pd.Series, labels: Mapping[Code, str], about: Any) -> frozenset[Code]:
    """Return the codes, among a column's cells and labels, that an SPSS file declares missing."""
    ranges = about.missing_ranges.get(cells.name, ())
    codes = {*cells.dropna().unique().tolist(), *labels} if ranges else ()
    return frozenset(c for c in codes if any(each["lo"] <= c <= each["hi"] for each in ranges))
