"""Reading individual cells from data frames, Arrow tables and PyTorch-style data sets.

Converting a whole column lets one record change the others: a null turns integers into floats, and
True is merged with 1. So each cell is converted alone, and one that fails counts as empty.
Likewise, each item of a data set is loaded alone, and one that fails is skipped.
"""

import codecs
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from os import PathLike
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from flower_raco.core.base.arrays import as_array
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.spec.parsing import PLAIN, NumberFormat
from flower_raco.core.spec.schema import Schema

ITEMS = "flower_raco.items"
"""The key in a data frame's `attrs` for the length of the data set that it was made from."""
MAX_CELL = 2**20
"""The most characters in a cell, about a long book's worth. A longer cell counts as empty."""
TEXT_TYPES = pa.string(), pa.large_string()
_COMMON_TYPES = *TEXT_TYPES, pa.int32(), pa.int64(), pa.float64(), pa.bool_()
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
"""Replacements for Arrow's view types, which polars uses and Arrow cannot select rows from."""
_NARROW_FLOATS = {pa.float16(): np.float16, pa.float32(): np.float32}
"""NumPy's types for Arrow's narrow floats. As a double, a stored 0.1 would not print as 0.1."""
_ARROW_PERIOD = type(pa.array(pd.PeriodIndex([], freq="M").array).type)
"""Arrow's type for pandas periods. Until one is made, Arrow reads a file's periods as integers."""
_WINDOWS_1252 = "".join(
    bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(256)
)
"""The character of each byte. The five that Windows-1252 leaves undefined get their own too."""


def parse_cells(
    column: pd.Series,
    parse: Callable[[str, NumberFormat], Any],
    number_format: NumberFormat,
    dtype: type = object,
) -> NDArray[Any]:
    """Parse every cell of a column independently.

    A cell that fails to parse counts as empty, so no record changes another or stops the reading.

    Args:
        column: The cells, of any dtype.
        parse: A function from a cell's text and number format to its value.
        number_format: The separators of cells that are stored as text. Other cells use `PLAIN`.
        dtype: The dtype of the result.

    Returns:
        The value of each cell.
    """
    cached = cache(parse)

    def parse_cell(cell: object) -> Any:
        try:
            return cached(*_text_and_format(cell, number_format))
        except Exception:  # An error would reveal that this record exists.
            return cached("", PLAIN)

    distinct, indices = distinct_values(column)
    return np.array([parse_cell(cell) for cell in distinct], dtype=dtype)[indices]


def frame_from_arrow(table: pa.Table, with_index: bool = False) -> pd.DataFrame:
    """Return an Arrow table as a data frame that keeps Arrow's types, so no cell is converted.

    Args:
        table: The Arrow table.
        with_index: Whether to restore a saved pandas index, which one odd row can cause to fail.
    """

    def without_views(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(kind.index_type, without_views(kind.value_type))
        return _VIEW_REPLACEMENTS.get(kind, kind)

    for index, field in enumerate(table.schema):
        if (kind := without_views(field.type)) != field.type:
            table = table.set_column(index, field.with_type(kind), table.column(index).cast(kind))
    frame = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=not with_index)
    return cast(pd.DataFrame, frame)


def stored_values(column: pd.Series) -> Iterator[object]:
    """Return an iterator over a column's cells as Python values, or as arrays for numeric lists.

    Args:
        column: The cells, of any dtype. One that cannot be converted becomes None.
    """
    if (array := arrow_array(column)) is not None:
        return map(_from_arrow, array)
    return entries_or_none(column.to_numpy() if column.dtype == object else column.array)


def entries_or_none(cells: Any) -> Iterator[object]:
    """Yield each entry of an array, or None for one that Python cannot represent.

    Args:
        cells: The array. The last day of the year 9999 is an example of an entry that can fail.
    """
    for index in range(len(cells)):
        try:
            yield cells[index]
        except Exception:
            yield None


def distinct_values(column: pd.Series) -> tuple[Iterable[object], NDArray[Any] | slice]:
    """Deduplicate a column where that is safe, so that each value is parsed only once.

    Args:
        column: The cells, of any dtype. Two share a value only if they are stored identically.

    Returns:
        The values, with bytes as text, and an index into them that restores the column.
    """
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
        return np.unique(column.to_numpy(), return_inverse=True)
    if isinstance(column.dtype, pd.CategoricalDtype):  # An empty cell has the code -1.
        categories = map(_with_bytes_as_text, stored_values(pd.Series(column.cat.categories)))
        return [*categories, None], column.cat.codes.to_numpy()
    if (array := arrow_array(column)) is not None and len(array) and array.type in _COMMON_TYPES:
        coded = array.dictionary_encode().combine_chunks()
        return [*map(_from_arrow, coded.dictionary), None], coded.indices.fill_null(-1).to_numpy()
    return map(_with_bytes_as_text, stored_values(column)), slice(None)


def text_of_bytes(stored: bytes | bytearray) -> str:
    """Return the text of a cell that is stored as bytes. This never fails.

    Bytes that are not UTF-8 are read as Windows-1252, the default of SAS and of old Stata. Every
    byte has a character of its own there, so binary ids stay distinct.

    Args:
        stored: The cell. If it is not UTF-8, only its first `MAX_CELL` bytes are read, so that a
            large image does not count as empty.
    """
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return codecs.charmap_decode(stored[:MAX_CELL], "strict", cast(Any, _WINDOWS_1252))[0]


def _with_bytes_as_text(cell: object) -> object:
    """Decode a cell of bytes, unless it is past the limit for a text, as an image may well be."""
    is_text = isinstance(cell, bytes | bytearray) and len(cell) <= MAX_CELL
    return text_of_bytes(cast(bytes, cell)) if is_text else cell


def arrow_array(column: pd.Series) -> "pa.ChunkedArray | None":
    """Return the Arrow array behind a column, or None if Arrow does not store the column.

    Args:
        column: A data frame's column.
    """
    cells: Any = column.array
    return cells.__arrow_array__() if isinstance(cells, pd.arrays.ArrowExtensionArray) else None


def _from_arrow(cell: pa.Scalar) -> object:
    """Convert an Arrow scalar to a Python or NumPy value, or to None if that fails."""
    try:
        if isinstance(cell, pa.ListScalar) and pa.types.is_primitive(cell.values.type):
            return cell.values.to_numpy(zero_copy_only=False)
        value = cell.as_py()
        if isinstance(cell.type, _ARROW_PERIOD) and value is not None:
            return pd.Period(ordinal=value, freq=cell.type.freq)
        narrow = _NARROW_FLOATS.get(cell.type) if isinstance(value, float) else None
        return narrow(value) if narrow else value
    except Exception:  # Such as a date in the year 0, or text that is not UTF-8.
        return None


def _text_and_format(cell: object, number_format: NumberFormat) -> tuple[str, NumberFormat]:
    """Return a cell as text, and the number format of that text: `PLAIN` unless stored as text."""
    if isinstance(cell, bytes | bytearray):
        cell = text_of_bytes(cell)
    if isinstance(cell, str):
        return (cell if len(cell) <= MAX_CELL else ""), number_format
    if isinstance(cell, float | np.floating):
        return ("" if cell != cell else str(cell + 0)), PLAIN  # Adding 0 turns -0.0 into 0.0.
    is_no_time = isinstance(cell, np.datetime64 | np.timedelta64) and np.isnat(cell)
    is_empty = cell is None or cell is pd.NA or cell is pd.NaT or is_no_time
    if is_empty:
        return "", PLAIN
    if isinstance(cell, timedelta | np.timedelta64):
        return _duration_text(cell), PLAIN
    return str(cell), PLAIN


def _duration_text(duration: timedelta | np.timedelta64) -> str:
    """Write a duration as `[-]H:MM:SS[.ffffff]`, such as "49:05:00", dropping any nanoseconds.

    NumPy's months and years have no fixed length, and raise a ValueError.
    """
    signed = duration if isinstance(duration, timedelta) else pd.Timedelta(duration)
    length = abs(signed)
    minutes, seconds = divmod(length.seconds, 60)
    text = f"{24 * length.days + minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if length.microseconds:
        text += f".{length.microseconds:06}"
    return f"-{text}" if signed.days < 0 and text != "0:00:00" else text


@runtime_checkable
class Dataset(Protocol):
    """A PyTorch-style data set, which has a length and gives items by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_dataset(source: object) -> bool:
    """Return whether data is neither a table nor a path, and so is read as a PyTorch data set.

    Args:
        source: The data that a user or a loader gave.
    """
    return not (isinstance(source, pd.DataFrame | str | PathLike) or _is_arrow_table(source))


def as_frame(source: Any) -> Any:
    """Return a polars frame or an Arrow table as a pandas frame, and anything else unchanged.

    Args:
        source: The data that a user or a loader gave.
    """
    return frame_from_arrow(pa.table(source)) if _is_arrow_table(source) else source


def _is_arrow_table(source: object) -> bool:
    """Return whether an object exports a whole table, and not one column, in Arrow's format."""
    is_table = hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema")
    return is_table and not isinstance(source, pd.DataFrame | pd.Series)


def as_table(source: Any, schema: Schema) -> "pd.DataFrame | str | PathLike[str]":
    """Turn a data set or an Arrow table into a data frame, as a site does.

    An item that fails to load is skipped, since an error would reveal that item.

    Args:
        source: A data set, an Arrow table, a data frame or a path.
        schema: The job's schema.

    Returns:
        A data frame. A data frame or a path is returned as it is.

    Raises:
        UserError: If the source is of no known type, or a data set for a job without `data.input`.
    """
    if not is_dataset(source):
        return cast("pd.DataFrame | str | PathLike[str]", as_frame(source))
    rows = []
    for index in range(len(require_dataset(source, schema))):
        with suppress(Exception):
            rows.append(cells_of_item(source[index], schema))
    table = table_of_items(rows, schema)
    table.attrs[ITEMS] = len(source)
    return table


def require_dataset(source: Any, schema: Schema) -> Dataset:
    """Return a source unchanged, after checking that the job can use it as a data set.

    Args:
        source: The data that a user or a loader gave.
        schema: The job's schema.

    Raises:
        UserError: If the source lacks a length or indexing, or the job has no `data.input`.
    """
    if not (schema.input and isinstance(source, Dataset)):
        raise UserError(
            f"data must be data frames or paths, not {type(source).__name__}; make a data frame of "
            "it. A data set needs a length, items by index, and a job with data.input"
        )
    return source


def table_of_items(rows: Sequence[Mapping[str, Any]], schema: Schema) -> pd.DataFrame:
    """Return a data frame with a row for each item, and None where an item lacks a column.

    Args:
        rows: The result of `cells_of_item` for each item.
        schema: The job's schema, which names the columns.
    """
    columns = {n: np.fromiter((r.get(n) for r in rows), object, len(rows)) for n in schema.names}
    return pd.DataFrame(columns, dtype=object)


def cells_of_item(item: Any, schema: Schema) -> dict[str, Any]:
    """Return the cells of one item of a data set, by column name.

    Args:
        item: A dict of cells by column name, or a tuple of the inputs, the label and any groups.
        schema: The job's schema.

    Raises:
        ValueError: If the item's inputs or groups do not match the job's.
    """
    columns = schema.read_by_model
    if isinstance(item, Mapping):
        given, cells = item, {name: item[name] for name in schema.names if name in item}
    else:
        given, *rest = item if isinstance(item, tuple | list) else (item,)
        cells = _label_and_groups(rest, schema)
    if not isinstance(given, Mapping):
        given = given if len(columns) > 1 else [given]
        if not isinstance(given, tuple | list) or len(given) != len(columns):
            raise ValueError(f"its input must be a dict or a tuple of the job's {columns}")
        given = dict(zip(columns, given, strict=True))
    require_keys(given, columns)
    # Copy now: an image may load lazily, and a data set may reuse one buffer for all items.
    arrays = {name: as_array(given[name]).copy() for name in columns}
    return {name: _as_one_cell(cell) for name, cell in cells.items() if name not in arrays} | arrays


def _label_and_groups(given: Sequence[Any], schema: Schema) -> dict[str, Any]:
    """Return the label and group values of a data set's item, by column name.

    `given` holds the label, then the groups as a mapping or as values in the job's order.
    """
    cells = dict(zip([schema.label], given, strict=False))
    if len(given) == 2 and isinstance(given[1], Mapping):
        return {**given[1], **cells}
    groups = [each for value in given[1:] for each in _as_list(value)]
    names = schema.names[schema.labelled : -len(schema.read_by_model)]
    if groups and names and len(groups) != len(names):
        raise ValueError(f"it has {len(groups)} groups, and the job has {names}")
    return cells | dict(zip(names, groups, strict=False))


def require_keys(item: Mapping[str, Any], names: Sequence[str]) -> None:
    """Check that an item of a data set has some keys.

    Args:
        item: The item, as a mapping.
        names: The keys that it must have.

    Raises:
        ValueError: If a key is missing.
    """
    if missing := [name for name in names if name not in item]:
        raise ValueError(f"it has no {missing[0]!r}; {suggestion(missing[0], list(item))}")


def _as_one_cell(given: Any) -> Any:
    """Convert a label or a group, which may be a tensor or a list, to one cell.

    Several values, such as a one-hot label, become one text and so match no class.
    """
    values = _as_list(given)
    return values[0] if len(values) == 1 else str(values)


def _as_list(given: Any) -> list[Any]:
    """Convert a tensor, an array, a sequence or a scalar to a list."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    return list(plain) if isinstance(plain, tuple | list) else [plain]


def repeated_item(source: Any) -> str | None:
    """Look for two items of a data set that are the same record, without loading any item.

    Args:
        source: The data that a user or a loader gave.

    Returns:
        An error message that names the two items, or None if no record is repeated.
    """
    first_positions: dict[tuple[int, Hashable], int] = {}
    for position, base, index in item_origins(source):
        first = first_positions.setdefault((id(base), index), position)
        if first != position:
            return (
                f"items {first} and {position} of the data set are one record, so the noise would "
                "be too small to protect it; give each index of a Subset or ConcatDataset only once"
            )
    return None


def item_origins(source: Any) -> Iterator[tuple[int, Dataset, Hashable]]:
    """Trace each item of a data set back through any torch `Subset` and `ConcatDataset`.

    Args:
        source: A data set. For a table or a path, nothing is yielded.

    Yields:
        The item's position in `source`, the underlying data set, and the item's index in that.
    """
    if not is_dataset(source):
        return
    from torch.utils.data import ConcatDataset, Subset

    def origin(dataset: Any, index: Any) -> tuple[Dataset, Hashable]:
        index = index.item() if hasattr(index, "item") else index
        if isinstance(index, int) and index < 0:
            index += len(dataset)
        if isinstance(dataset, Subset):
            return origin(dataset.dataset, dataset.indices[index])
        if isinstance(dataset, ConcatDataset):
            part = bisect_right(dataset.cumulative_sizes, index)
            return origin(dataset.datasets[part], index - dataset.cumulative_sizes[part])
        return dataset, index if isinstance(index, Hashable) else repr(index)

    for position in range(len(source)):
        try:
            yield position, *origin(source, position)
        except Exception:  # Such as an index out of range. Such an item cannot be loaded either.
            continue
