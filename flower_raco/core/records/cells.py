"""From a column to its cells' own stored values.

Converting a whole column lets one record change the others: a null turns integers into floats, and
True stands in for 1. So each cell is converted alone, and one that cannot be is empty.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from os import PathLike
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flower_raco.core.base.arrays import as_array
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.spec.parsing import (
    PLAIN,
    NumberFormat,
)
from flower_raco.core.spec.schema import Schema

MAX_CELL = 2**20
"""The most characters in a cell, which is a long book's. A longer one counts as empty."""
_TEXT_TYPES = pa.string(), pa.large_string()
_COMMON_TYPES = *_TEXT_TYPES, pa.int32(), pa.int64(), pa.float64(), pa.bool_()
_IN_PLACE_OF_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
"""Polars keeps text as views, from which Arrow cannot pick rows."""
_NARROW_FLOATS = {pa.float16(): np.float16, pa.float32(): np.float32}
"""NumPy's types for Arrow's narrow floats. Widened, a stored 0.1 would not be written as 0.1."""


def meanings(
    column: pd.Series,
    meaning: Callable[[str, NumberFormat], Any],
    number_format: NumberFormat,
    dtype: type = object,
) -> NDArray[Any]:
    """Apply `meaning(text, marks)` to every cell, for an array of type `dtype`.

    Each cell is converted alone, and one that fails counts as empty, so no record changes another
    or stops the reading.
    """
    known = cache(meaning)

    def of(cell: object) -> Any:
        try:
            return known(*_spelled(cell, number_format))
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


def _spelled(cell: object, number_format: NumberFormat) -> tuple[str, NumberFormat]:
    """A cell's text and its marks. The job's marks are for cells that arrive as text."""
    if isinstance(cell, str):
        return (cell if len(cell) <= MAX_CELL else ""), number_format
    if isinstance(cell, float | np.floating):
        return ("" if cell != cell else str(cell + 0)), PLAIN  # Adding 0 turns -0.0 into 0.0.
    is_no_time = isinstance(cell, np.datetime64 | np.timedelta64) and np.isnat(cell)
    is_empty = cell is None or cell is pd.NA or cell is pd.NaT or is_no_time
    return ("" if is_empty else str(cell)), PLAIN


ITEMS = "flower_raco.items"
"""The key among a data frame's `attrs` for the length of the data set that it was made from."""


@runtime_checkable
class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_dataset(source: object) -> bool:
    return not (isinstance(source, pd.DataFrame | str | PathLike) or _is_in_arrow(source))


def as_frame(source: Any) -> Any:
    """A polars frame or an Arrow table as a pandas frame of the same cells. All else passes."""
    return frame_of(pa.table(source)) if _is_in_arrow(source) else source


def _is_in_arrow(source: object) -> bool:
    """Whether something is a table, and not one column, that offers its cells as Arrow's."""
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
            rows.append(row_of(source[index], schema))
    table = table_of_items(rows, schema)
    table.attrs[ITEMS] = len(source)
    return table


def require_dataset(source: Any, schema: Schema) -> Dataset:
    """Return the source, or raise a `UserError` unless it is a data set that the schema can use."""
    if not (schema.input and isinstance(source, Dataset)):
        raise UserError(
            f"data must be data frames or paths, not {type(source).__name__}; make a data frame of "
            "it. A data set needs a length, items by index, and a job with data.input"
        )
    return source


def table_of_items(rows: Sequence[Mapping[str, Any]], schema: Schema) -> pd.DataFrame:
    """Gather the results of `row_of` in a data frame with the schema's columns."""
    columns = {
        name: np.fromiter((row.get(name) for row in rows), object, len(rows))
        for name in schema.names
    }
    return pd.DataFrame(columns, dtype=object)


def row_of(item: Any, schema: Schema, needed: Sequence[str] = ()) -> dict[str, Any]:
    """One item's cells, by column.

    A dict has them all by name. A tuple has its inputs, its label and then its groups.
    """
    columns = schema.read_by_model
    if isinstance(item, Mapping):
        _require(item, needed)
        given, cells = item, {name: item[name] for name in schema.names if name in item}
    else:
        given, *rest = item if isinstance(item, tuple | list) else (item,)
        cells = _label_and_groups(rest, schema)
    if not isinstance(given, Mapping):
        if len(columns) > 1 and not (
            isinstance(given, tuple | list) and len(given) == len(columns)
        ):
            raise ValueError(f"its input must be a dict or a tuple of the job's {columns}")
        given = dict(zip(columns, given if len(columns) > 1 else [given], strict=True))
    _require(given, columns)
    # Copied at once: an image may load lazily, and a data set may reuse one buffer for all items.
    arrays = {name: as_array(given[name]).copy() for name in columns}
    return {name: _single(cell) for name, cell in cells.items() if name not in arrays} | arrays


def _label_and_groups(given: Sequence[Any], schema: Schema) -> dict[str, Any]:
    """The groups are a mapping by column, or values in the order of the job's columns."""
    cells = dict(zip([schema.label], given, strict=False))
    if len(given) == 2 and isinstance(given[1], Mapping):
        return {**given[1], **cells}
    groups = [each for value in given[1:] for each in _values(value)]
    names = schema.names[1 : -len(schema.read_by_model)]
    if groups and names and len(groups) != len(names):
        raise ValueError(f"it has {len(groups)} groups, and the job has {names}")
    return cells | dict(zip(names, groups, strict=False))


def _require(item: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in item]:
        raise ValueError(f"it has no {missing[0]!r}; {suggestion(missing[0], list(item))}")


def _single(given: Any) -> Any:
    """A label or a group as one cell.

    Several values, such as a one-hot label, stay together and so match no class.
    """
    values = _values(given)
    return values[0] if len(values) == 1 else str(values)


def _values(given: Any) -> list[Any]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    return list(plain) if isinstance(plain, tuple | list) else [plain]


def repeated_item(source: Any) -> str | None:
    """Say which two items of a data set are one record, if any are. No item is loaded."""
    first_places: dict[tuple[int, Hashable], int] = {}
    for place, base, index in item_origins(source):
        first = first_places.setdefault((id(base), index), place)
        if first != place:
            return (
                f"items {first} and {place} of the data set are one record, which would count "
                "twice and be charged once; give each index of a Subset or ConcatDataset only once"
            )
    return None


def item_origins(source: Any) -> Iterator[tuple[int, Dataset, Hashable]]:
    """Yield each item's place in a data set, the innermost data set that has it, and its index."""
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

    for place in range(len(source)):
        try:
            yield place, *origin(source, place)
        except Exception:  # Such as an index out of range. That item does not load either.
            continue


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
