"""Reading a data owner's files: detecting separators and headers, in more formats than a site.

What these functions raise and warn of depends on individual records, so no coordinator may see it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from flower_raco.core.base.errors import UserError, warn_of_data
from flower_raco.core.records import archives, cells, reading, workbooks
from flower_raco.core.records.archives import STATISTICAL
from flower_raco.core.records.delimited import Flaws
from flower_raco.core.records.reading import ARFF, FLAWS, NUMPY, Source, Table, naming_errors
from flower_raco.core.spec.parsing import normalised_text, title_key
from flower_raco.core.spec.schema import FileLayout, Schema
from flower_raco.inspection import size_limits, value_labels
from flower_raco.inspection.layout import column_titles, detect_layout
from flower_raco.inspection.size_limits import SELF_DESCRIBED, limited_lines
from flower_raco.inspection.statistical import read_variables

_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""", re.IGNORECASE)
_MASK = "attention_mask"


def sources_in(given: Source | Sequence[Source]) -> list[Source]:
    """Return one or several sources as a list.

    Args:
        given: One source, or a list with one for each site. A list of tuples or dicts is taken as a
            single data set of those items.
    """
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], tuple | Mapping)):
        return list(given)
    return [given]


def read_table(
    source: Table, names: Sequence[str], encoding: str = "utf-8", header: Sequence[str] = ()
) -> pd.DataFrame:
    """Return a table's named columns, after detecting its file's separator, sheet and header row.

    Args:
        source: A data frame, or the path of a file.
        names: The columns to read.
        encoding: The text encoding of a file that does not state its own.
        header: The names of all columns, for a file without a header row.
    """
    return read_owners_columns(source, names, find_layout(source, names, encoding, header))


def read_whole(
    source: Table, names: Sequence[str], encoding: str, header: Sequence[str]
) -> pd.DataFrame:
    """Return the named columns as `read_table` does, followed by the table's other named columns.

    Args:
        source: A data frame, or the path of a file.
        names: The columns that must be present, and come first.
        encoding: The text encoding of a file that does not state its own.
        header: The names of all columns, for a file without a header row.
    """
    table = read_table(source, names, encoding, header)
    if isinstance(source, pd.DataFrame):
        whole = source
    elif Path(source).suffix.lower() == NUMPY:
        whole = read_table(source, _arrays_of_length(Path(source), len(table)))
    else:
        whole = read_all(source, names, encoding, header)[0]
    named = set(map(title_key, names))
    others = whole.loc[:, [title_key(str(title)) not in named for title in whole.columns]]
    return pd.concat([table.reset_index(drop=True), others.reset_index(drop=True)], axis=1)


def read_all(
    source: str | PathLike[str], names: Sequence[str], encoding: str, header: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Read every column of a file that a job could name, as `init` needs.

    Args:
        source: The path of the file.
        names: The columns that must be present.
        encoding: The text encoding of a file that does not state its own.
        header: The names of all columns, for a file without a header row.

    Returns:
        The table, `names` as the file spells them, and the titles of the columns that were left out
        because they are duplicated or start with "@".

    Raises:
        UserError: If the file is a NumPy archive, cannot be read, or lacks one of `names`.
    """
    path, whole = Path(source), None
    with naming_errors(path, encoding):
        if path.suffix.lower() == NUMPY:
            raise UserError("init reads only tables; for arrays, write data.input by hand")
        if path.suffix.lower() in SELF_DESCRIBED:
            size_limits.require_table_within_limit(path)
            whole, layout = _read_self_described(path, encoding), FileLayout()
            header = list(map(str, whole.columns))
        else:
            layout = detect_layout(path, names, encoding, header, widest=True)
            header = column_titles(path, layout)
        titles = [title for cell in header if (title := cell.strip())]
        named = [titles[index] for index in reading.column_indices(names, titles)]
    counts = Counter(map(normalised_text, titles))
    others = dict.fromkeys(t for t in titles if counts[normalised_text(t)] > 1 or t.startswith("@"))
    usable = [title for title in titles if title in named or title not in others]
    table = read_owners_columns(path if whole is None else whole, usable, layout)
    for warning in flaw_warnings(table.attrs.pop(FLAWS, Flaws())):
        warn_of_data(f"{path}: {warning}")
    return table, named, [title for title in others if title not in named]


def find_layout(
    source: Table, names: Sequence[str], encoding: str, header: Sequence[str] = ()
) -> FileLayout:
    """Return a file's detected separator, sheet and header row, or defaults if it needs none.

    Never call this with names that a coordinator chose; see `detect_layout`.

    Args:
        source: A data frame, or the path of a file.
        names: The columns to look for.
        encoding: The text encoding of a file that does not state its own.
        header: The names of all columns, for a file without a header row.
    """
    if isinstance(source, pd.DataFrame):
        return FileLayout()
    if Path(source).suffix.lower() in SELF_DESCRIBED:
        return FileLayout(encoding=encoding)
    with naming_errors(source, encoding):
        return detect_layout(Path(source), names, encoding, header)


def read_owners_columns(source: Table, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns for the data's owner, who alone will see any refusal.

    Unlike a site's `read_columns`, this enforces the limits on size, keeps a Parquet file's index,
    and accepts any text encoding, and files of ARFF, SAS, Stata and SPSS.

    Args:
        source: A data frame, or the path of a file.
        names: The columns to read.
        layout: The file's separator, header row, sheet and text encoding.

    Returns:
        A table of those columns, with each cell as it is stored.

    Raises:
        UserError: If the file is malformed, lacks a column, or is past a limit on size.
    """
    size_limits.require_within_size_limit(source)
    if isinstance(source, pd.DataFrame) or Path(source).suffix.lower() in workbooks.SUFFIXES:
        return reading.read_columns(source, names, layout)
    path = Path(source)
    with naming_errors(source, layout.encoding):
        if path.suffix.lower() == NUMPY:
            with reading.open_arrays(path) as arrays:  # Unlike a site, ignore the other arrays.
                titles = list(arrays)
                wanted = [titles[index] for index in reading.column_indices(names, titles)]
                return reading.table_of_arrays({title: arrays[title] for title in wanted}, names)
        if path.suffix.lower() in STATISTICAL:
            return value_labels.as_shown(read_variables(path, layout.encoding, names))
        if path.suffix.lower() in SELF_DESCRIBED:
            return reading.select_columns(_read_self_described(path, layout.encoding), names)
        with archives.opened(path, layout.encoding) as file:
            return reading.read_csv(limited_lines(file), names, layout)


def flaw_warnings(flaws: Flaws) -> Iterator[str]:
    """Describe a CSV file's skipped empty rows and suspect quoted cells, for its owner.

    Args:
        flaws: What the reader noticed.

    Yields:
        One sentence for each kind of flaw that the file has.
    """
    if flaws.skipped_line:
        yield f"rows whose cells are all empty are skipped, the first at line {flaws.skipped_line}"
    if flaws.quoted_rows_line:
        yield (
            f"a quoted cell at line {flaws.quoted_rows_line} is read as text, though it looks "
            "like rows; if those are records, take out the stray quotes around them"
        )


def as_owners_table(source: Any, schema: Schema, needed: Sequence[str] = ()) -> Table:
    """Turn a data set or an Arrow table into a data frame, and refuse an item that fails to load.

    A SAS, Stata or SPSS file is read here too, since the job decides between codes and labels.

    Args:
        source: A data set, an Arrow table, a data frame or a path.
        schema: The job's schema.
        needed: The columns that an item must have if it is a dict, and the only ones to read from a
            SAS, Stata or SPSS file. By default, all of such a file is read.

    Returns:
        A data frame. A data frame, or the path of any other file, is returned as it is.

    Raises:
        UserError: If the source does not suit the job, or an item cannot be read.
    """
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() in STATISTICAL:
        with naming_errors(source, schema.encoding):
            variables = read_variables(Path(source), schema.encoding, needed)
            return value_labels.as_declared(variables, schema)
    if not cells.is_dataset(source):
        return cells.as_table(source, schema)
    rows = []
    for index in range(len(cells.require_dataset(source, schema))):
        try:
            item = source[index]
            if isinstance(item, Mapping):
                cells.require_keys(item, needed)
            rows.append(cells.cells_of_item(item, schema))
        except Exception as error:
            raise UserError(f"cannot read item {index} of the data set: {error}") from error
    if rows:
        _warn_of_unused_mask(item, schema)
    return cells.table_of_items(rows, schema)


def _warn_of_unused_mask(item: Any, schema: Schema) -> None:
    """Warn of an attention mask that the model never gets, as it would read padding as text."""
    given = item[0] if isinstance(item, tuple | list) else item
    if isinstance(given, Mapping) and _MASK in given and _MASK not in schema.read_by_model:
        warn_of_data(f"the items have an {_MASK!r} that the model never gets; add it to data.input")


def _arrays_of_length(path: Path, length: int) -> list[str]:
    """Return the names of the arrays in a NumPy archive that could be columns of `length` rows."""
    names = []
    with np.load(path) as archive:
        for name in archive.files:
            with suppress(ValueError):  # An array of objects would have to be unpickled.
                if archive[name].shape[:1] == (length,) and archive[name].nbytes:
                    names.append(name)
    return names


def _read_self_described(path: Path, encoding: str) -> pd.DataFrame:
    """Read all the columns of a Parquet, ARFF, SAS, Stata or SPSS file."""
    if path.suffix.lower() in STATISTICAL:
        variables = read_variables(path, encoding)
        if warning := value_labels.partly_labelled_warning(variables):
            warn_of_data(f"{path}: {warning}")
        return value_labels.as_shown(variables)
    if path.suffix.lower() == ARFF:
        return _read_arff(path, encoding)
    return cells.frame_from_arrow(pyarrow.parquet.read_table(path), with_index=True)


def _read_arff(path: Path, encoding: str) -> pd.DataFrame:
    """Read a file in Weka's ARFF format, with every cell as text.

    The libraries for ARFF convert cells by their declared types, and so silently truncate or drop
    some. One odd row makes the whole file an error, so no site may read this format.
    """
    with archives.opened(path, encoding) as file:
        lines = enumerate((line.lstrip("\ufeff").strip() for line in limited_lines(file)), 1)
        header = takewhile(lambda pair: not pair[1].lower().startswith("@data"), lines)
        matches = (_ATTRIBUTE.match(line) for _, line in header)
        names = ["".join(match.groups("")) for match in matches if match]
        rows = [
            _arff_row(line, len(names), number) for number, line in lines if line and line[0] != "%"
        ]
    if not names:
        raise UserError("it has no @attribute line, so it is not ARFF; correct its extension")
    return pd.DataFrame(rows, columns=names, dtype="str")


def _arff_row(line: str, count: int, number: int) -> list[str]:
    """Split line `number` of an ARFF file into `count` cells. Either kind of quote is accepted."""
    quote = min("'\"", key=lambda char: (line + "'\"").index(char))  # Whichever comes first.
    row = next(csv.reader([line], quotechar=quote, escapechar="\\", skipinitialspace=True))
    if len(row) != count or line[0] == "{":
        raise UserError(
            f"line {number} is not {count} cells between commas; fix it, or save the file as CSV "
            "if its rows are sparse or have weights"
        )
    return row
