"""The kinds of file that name their own columns, and so need no layout: Parquet, NumPy and ARFF."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.records import archives
from flower_raco.core.records.cells import frame_of, one_by_one
from flower_raco.core.records.delimited import lines_of
from flower_raco.core.records.headers import positions_of

NUMPY, _ARFF = ".npz", ".arff"
SUFFIXES = ".parquet", ".pq", NUMPY, _ARFF
_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""", re.IGNORECASE)


def read(path: Path, names: Sequence[str], encoding: str, for_owner: bool) -> pd.DataFrame:
    """A table that has at least the named columns, if the file has them."""
    if path.suffix.lower() == NUMPY:
        return _read_arrays(path, names, for_owner)
    if path.suffix.lower() != _ARFF:  # A site builds no index, which one row could fail.
        return frame_of(pyarrow.parquet.read_table(path), with_index=for_owner)
    if not for_owner:
        raise UserError("in ARFF, one row can stop all others from being read; save it as CSV")
    return _read_arff(path, encoding)


def require_modest(path: Path) -> None:
    """Refuse a Parquet file or a NumPy archive that unpacks past the limit."""
    if path.suffix.lower() == NUMPY:
        archives.require_modest_parts(path)
    elif path.suffix.lower() != _ARFF and path.is_file():
        file = pyarrow.parquet.read_metadata(path)
        groups = [file.row_group(at) for at in range(file.num_row_groups)]
        cells = sum(g.column(at).num_values for g in groups for at in range(g.num_columns))
        size = max(cells, sum(group.total_byte_size for group in groups))
        archives.require_modest(path, size, "save it as CSV")


def arrays_of_length(path: Path, length: int) -> list[str]:
    """The names of a NumPy archive's arrays that can be columns of so many records."""
    names = []
    with np.load(path) as archive:
        for name in archive.files:
            with suppress(ValueError):  # An array of objects would have to be unpickled.
                if archive[name].shape[:1] == (length,) and archive[name].nbytes:
                    names.append(name)
    return names


def _read_arrays(path: Path, names: Sequence[str], for_owner: bool) -> pd.DataFrame:
    """Read a NumPy archive. Each array is a column, whose first axis counts the records."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        wanted = [archive.files[at] for at in positions_of(names, archive.files)]
        # By naming an array of another length, a coordinator could test a site's number of rows.
        checked = wanted if for_owner else archive.files
        loaded = {name: np.atleast_1d(archive[name]) for name in checked}
    if len(set(map(len, loaded.values()))) > 1:
        raise UserError(f"the arrays {listing(map(repr, loaded))} differ in length")
    for name, array in loaded.items():
        if 0 in (*array.shape[1:], array.itemsize):  # It can have any length, and take no room.
            raise UserError(f"the rows of the array {name!r} hold nothing; leave it out")
    arrays = [loaded[name] for name in wanted]
    # As objects, since pandas would fail on one odd text or date.
    cells = [list(one_by_one(a.ravel() if a.size == len(a) else a)) for a in arrays]
    columns = [pd.Series(each, dtype=object) for each in cells]
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


def _read_arff(path: Path, encoding: str) -> pd.DataFrame:
    """Read Weka's format: its attributes' names, and its rows as CSV with single quotes.

    The libraries for it convert cells by their declared types, and so cut or drop some without a
    word. One odd row fails the whole file, so no site may read it.
    """
    with archives.opened(path, encoding) as file:
        lines = enumerate((line.lstrip("\ufeff").strip() for line in lines_of(file)), 1)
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
