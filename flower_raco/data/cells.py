"""From a column to its cells' own stored values.

Converting a whole column lets one record change the others: a null turns integers into floats, and
True stands in for 1. So each cell is converted alone, and one that cannot be is empty.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_raco.data.marks import PLAIN, Marks

MAX_CELL = 2**20
"""The most characters in a cell, which is a long book's. A longer one counts as empty."""
_TEXT_TYPES = pa.string(), pa.large_string()
_COMMON_TYPES = *_TEXT_TYPES, pa.int32(), pa.int64(), pa.float64(), pa.bool_()
_IN_PLACE_OF_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
"""Polars keeps text as views, from which Arrow cannot pick rows."""
_NARROW_FLOATS = {pa.float16(): np.float16, pa.float32(): np.float32}
"""NumPy's types for Arrow's narrow floats. Widened, a stored 0.1 would not be written as 0.1."""


def meanings(
    column: pd.Series, meaning: Callable[[str, Marks], Any], marks: Marks, dtype: type = object
) -> NDArray[Any]:
    """Apply `meaning(text, marks)` to every cell, for an array of type `dtype`.

    Each cell is converted alone, and one that fails counts as empty, so no record changes another
    or stops the reading.
    """
    known = cache(meaning)

    def of(cell: object) -> Any:
        try:
            return known(*_spelled(cell, marks))
        except Exception:  # Failing would tell that this record is there.
            return known("", PLAIN)

    distinct, places = _distinct(column)
    return np.array([of(cell) for cell in distinct], dtype=dtype)[places]


def frame_of(table: pa.Table, with_index: bool = False) -> pd.DataFrame:
    """An Arrow table as a data frame whose columns stay as Arrow holds them."""

    def without_views(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(kind.index_type, without_views(kind.value_type))
        return _IN_PLACE_OF_VIEWS.get(kind, kind)

    for at, field in enumerate(table.schema):
        if (kind := without_views(field.type)) != field.type:
            table = table.set_column(at, field.with_type(kind), table.column(at).cast(kind))
    frame: pd.DataFrame = table.to_pandas(
        types_mapper=pd.ArrowDtype, ignore_metadata=not with_index
    )
    return frame


def texts_in(column: pd.Series) -> Iterator[str]:
    """The column's cells that are stored as text. One that repeats may be given only once."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return iter(())
    return (cell for cell in _distinct(column)[0] if isinstance(cell, str))


def longest_text(column: pd.Series) -> int:
    """How many characters the column's longest text has."""
    if (array := _in_arrow(column)) is not None and array.type in _TEXT_TYPES:
        return int(pc.max(pc.utf8_length(array)).as_py() or 0)
    return max(map(len, texts_in(column)), default=0)


def stored(column: pd.Series) -> Iterator[object]:
    """Each cell as a Python value, or as an array if it holds a list of numbers."""
    if (array := _in_arrow(column)) is not None:
        return map(_from_arrow, array)
    return one_by_one(column.to_numpy() if column.dtype == object else column.array)


def one_by_one(cells: Any) -> Iterator[object]:
    """An array's entries. One that Python cannot hold, such as the last day of 9999, is None."""
    for at in range(len(cells)):
        try:
            yield cells[at]
        except Exception:
            yield None


def _distinct(column: pd.Series) -> tuple[Iterable[object], NDArray[Any] | slice]:
    """A column's values, and each cell's index among them.

    Cells share a value only if they are stored alike.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        values, places = np.unique(column.to_numpy(), return_inverse=True)
        return values, places
    if isinstance(column.dtype, pd.CategoricalDtype):  # An empty cell has the code -1.
        return [*stored(pd.Series(column.cat.categories)), None], column.cat.codes.to_numpy()
    if (array := _in_arrow(column)) is not None and len(array) and array.type in _COMMON_TYPES:
        coded = array.dictionary_encode().combine_chunks()
        return [*map(_from_arrow, coded.dictionary), None], coded.indices.fill_null(-1).to_numpy()
    return stored(column), slice(None)


def _in_arrow(column: pd.Series) -> "pa.ChunkedArray | None":
    cells: Any = column.array
    return cells.__arrow_array__() if isinstance(cells, pd.arrays.ArrowExtensionArray) else None


def _from_arrow(cell: pa.Scalar) -> object:
    try:
        if isinstance(cell, pa.ListScalar) and pa.types.is_primitive(cell.values.type):
            return cell.values.to_numpy(zero_copy_only=False)
        value = cell.as_py()
        narrow = _NARROW_FLOATS.get(cell.type) if isinstance(value, float) else None
        return narrow(value) if narrow else value
    except Exception:  # Such as a date in the year 0, or text that is not UTF-8.
        return None


def _spelled(cell: object, marks: Marks) -> tuple[str, Marks]:
    """A cell's text and its marks. The job's marks are for cells that arrive as text."""
    if isinstance(cell, str):
        return (cell if len(cell) <= MAX_CELL else ""), marks
    if isinstance(cell, float | np.floating):
        return ("" if cell != cell else str(cell + 0)), PLAIN  # Adding 0 turns -0.0 into 0.0.
    is_no_time = isinstance(cell, np.datetime64 | np.timedelta64) and np.isnat(cell)
    is_empty = cell is None or cell is pd.NA or cell is pd.NaT or is_no_time
    return ("" if is_empty else str(cell)), PLAIN
