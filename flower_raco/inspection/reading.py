"""Reads a data owner's files: finds their layout, and accepts more formats than a site does."""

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
from flower_raco.core.records import archives, workbooks
from flower_raco.core.records.cells import (
    as_table,
    frame_of,
    is_dataset,
    require_dataset,
    row_of,
    table_of_items,
)
from flower_raco.core.records.delimited import Flaws
from flower_raco.core.records.reading import (
    ARFF,
    FLAWS,
    NUMPY,
    Source,
    Table,
    naming_errors,
    positions_of,
    read_arrays,
    read_columns,
    read_csv,
    select_columns,
)
from flower_raco.core.spec.parsing import folded, title_key
from flower_raco.core.spec.schema import FileLayout, Schema
from flower_raco.inspection.layout import layout_of, titles_of
from flower_raco.inspection.size_limits import (
    SELF_DESCRIBED,
    limited_lines,
    require_table_within_limit,
    require_within_size_limit,
)

_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""", re.IGNORECASE)


def arrays_of_length(path: Path, length: int) -> list[str]:
    """The names of a NumPy archive's arrays that can be columns of so many records."""
    names = []
    with np.load(path) as archive:
        for name in archive.files:
            with suppress(ValueError):  # An array of objects would have to be unpickled.
                if archive[name].shape[:1] == (length,) and archive[name].nbytes:
                    names.append(name)
    return names


def _read_arff(path: Path, encoding: str) -> pd.DataFrame:
    """Read Weka's format: its attributes' names, and its rows as CSV with single quotes.

    The libraries for it convert cells by their declared types, and so cut or drop some without a
    word. One odd row fails the whole file, so no site may read it.
    """
    with archives.opened(path, encoding) as file:
        lines = enumerate((line.lstrip("\ufeff").strip() for line in limited_lines(file)), 1)
        header = takewhile(lambda pair: not pair[1].lower().startswith("@data"), lines)
        names = [
            "".join(found.groups("")) for _, line in header if (found := _ATTRIBUTE.match(line))
        ]
        rows = [_arff_row(line, len(names), at) for at, line in lines if line and line[0] != "%"]
    if not names:
        raise UserError("it has no @attribute line, so it is not ARFF; give it its own ending")
    return pd.DataFrame(rows, columns=names, dtype="str")


def _arff_row(line: str, count: int, number: int) -> list[str]:
    quote = min("'\"", key=lambda mark: (line + "'\"").index(mark))  # Whichever comes first.
    cells = next(csv.reader([line], quotechar=quote, escapechar="\\", skipinitialspace=True))
    if len(cells) != count or line[0] == "{":
        raise UserError(
            f"line {number} is not {count} cells between commas; mend it, or save the file as CSV "
            "if its rows are sparse or have weights"
        )
    return cells


def read_table(
    source: Table, names: Sequence[str], encoding: str = "utf-8", header: Sequence[str] = ()
) -> pd.DataFrame:
    """The named columns of a data frame or a file. `header` is for a file that has none."""
    layout = find_layout(source, names, encoding, header)
    return read_owners_columns(source, names, layout)


def read_whole(
    source: Table, names: Sequence[str], encoding: str, header: Sequence[str]
) -> pd.DataFrame:
    """The named columns as `read_table` gives them, followed by all the others that have a name."""
    table = read_table(source, names, encoding, header)
    if isinstance(source, pd.DataFrame):
        whole = source
    elif Path(source).suffix.lower() == NUMPY:
        whole = read_table(source, arrays_of_length(Path(source), len(table)))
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
    with naming_errors(path, encoding):
        if path.suffix.lower() == NUMPY:
            raise UserError("init reads only tables; for arrays, write data.input by hand")
        if path.suffix.lower() in SELF_DESCRIBED:
            require_table_within_limit(path)
            whole, layout = _read_parquet_or_arff(path, encoding), FileLayout()
            header = list(map(str, whole.columns))
        else:
            layout = layout_of(path, names, encoding, header, widest=True)
            header = titles_of(path, layout)
        titles = [title for cell in header if (title := cell.strip())]
        named = [titles[at] for at in positions_of(names, titles)]
    counts = Counter(map(folded, titles))
    others = dict.fromkeys(t for t in titles if counts[folded(t)] > 1 or t.startswith("@"))
    usable = [title for title in titles if title in named or title not in others]
    table = read_owners_columns(path if whole is None else whole, usable, layout)
    for warning in flaw_warnings(table.attrs.pop(FLAWS, Flaws())):
        warn_of_data(f"{path}: {warning}")
    return table, named, [title for title in others if title not in named]


def find_layout(
    source: Table, names: Sequence[str], encoding: str, header: Sequence[str] = ()
) -> FileLayout:
    """How a holder's file is laid out. Never call this with a coordinator's names."""
    if isinstance(source, pd.DataFrame):
        return FileLayout()
    if Path(source).suffix.lower() in SELF_DESCRIBED:
        return FileLayout(encoding=encoding)
    with naming_errors(source, encoding):
        return layout_of(Path(source), names, encoding, header)


def read_owners_columns(source: Table, names: Sequence[str], layout: FileLayout) -> pd.DataFrame:
    """Read the named columns for the data's owner, who alone will see any refusal.

    Unlike a site's `read_columns`, this enforces the limits on size, keeps a Parquet file's index,
    and accepts ARFF and any text encoding.

    Args:
        source: A data frame, or the path of a file.
        names: The columns to read.
        layout: How the file is written.

    Returns:
        A table of those columns, with each cell as it is stored.

    Raises:
        UserError: If the file is malformed, lacks a column, or is past a limit on size.
    """
    require_within_size_limit(source)
    if isinstance(source, pd.DataFrame) or Path(source).suffix.lower() in workbooks.SUFFIXES:
        return read_columns(source, names, layout)
    path = Path(source)
    with naming_errors(source, layout.encoding):
        if path.suffix.lower() == NUMPY:
            return read_arrays(path, names, compared=names)
        if path.suffix.lower() in SELF_DESCRIBED:
            return select_columns(_read_parquet_or_arff(path, layout.encoding), names)
        with archives.opened(path, layout.encoding) as file:
            return read_csv(limited_lines(file), names, layout)


def _read_parquet_or_arff(path: Path, encoding: str) -> pd.DataFrame:
    if path.suffix.lower() == ARFF:
        return _read_arff(path, encoding)
    return frame_of(pyarrow.parquet.read_table(path), with_index=True)


def sources_in(given: Source | Sequence[Source]) -> list[Source]:
    """The sources as a list.

    A list is one source for each site, unless it holds a data set's own tuples or dicts.
    """
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], tuple | Mapping)):
        return list(given)
    return [given]


def flaw_warnings(flaws: Flaws) -> Iterator[str]:
    """Describe a CSV file's flaws for its owner.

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


_MASK = "attention_mask"


def as_owners_table(
    source: Any, schema: Schema, needed: Sequence[str] = ()
) -> "pd.DataFrame | str | PathLike[str]":
    """Turn a data set or an Arrow table into a data frame, and refuse an item that fails to load.

    Args:
        source: A data set, an Arrow table, a data frame or a path.
        schema: The job's schema.
        needed: The columns that an item must have if it is a dict.

    Returns:
        A data frame. A data frame or a path is returned as it is.

    Raises:
        UserError: If the source does not suit the job, or an item cannot be read.
    """
    if not is_dataset(source):
        return as_table(source, schema)
    rows = []
    for index in range(len(require_dataset(source, schema))):
        try:
            rows.append(row_of(item := source[index], schema, needed))
        except Exception as error:
            raise UserError(f"cannot read item {index} of the data set: {error}") from error
    if rows:
        _warn_of_unused_mask(item, schema)
    return table_of_items(rows, schema)


def _warn_of_unused_mask(item: Any, schema: Schema) -> None:
    """A model that is not given its padding mask reads the padding as text, and trains worse."""
    given = item[0] if isinstance(item, tuple | list) else item
    if isinstance(given, Mapping) and _MASK in given and _MASK not in schema.read_by_model:
        warn_of_data(f"the items have an {_MASK!r} that the model never gets; add it to data.input")
