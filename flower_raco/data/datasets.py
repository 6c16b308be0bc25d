"""From another library's table, or a PyTorch data set of tuples or dicts, to a data frame."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa

from flower_raco.arrays import as_array
from flower_raco.data.cells import frame_of
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError, suggestion, warn_of_data

_MASK = "attention_mask"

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


def as_table(
    source: Any, schema: Schema, needed: Sequence[str] = (), at_site: bool = False
) -> "pd.DataFrame | str | PathLike[str]":
    """Turn a data set or an Arrow table into a data frame. Data frames and paths pass through.

    An item that is a dict must have the `needed` columns. A site skips an item that fails to load,
    since an error would reveal that item.
    """
    if not is_dataset(source):
        return cast("pd.DataFrame | str | PathLike[str]", as_frame(source))
    if not (schema.input and isinstance(source, Dataset)):
        raise UserError(
            f"data must be data frames or paths, not {type(source).__name__}; make a data frame of "
            "it. A data set needs a length, items by index, and a job with data.input"
        )
    rows = []
    for index in range(len(source)):
        try:
            rows.append(row_of(item := source[index], schema, needed))
        except Exception as error:
            if not at_site:
                raise UserError(f"cannot read item {index} of the data set: {error}") from error
    if rows and not at_site:
        _warn_of_unused_mask(item, schema)
    columns = {
        n: np.fromiter((row.get(n) for row in rows), object, len(rows)) for n in schema.names
    }
    table = pd.DataFrame(columns, dtype=object)
    table.attrs[ITEMS] = len(source)
    return table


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


def _warn_of_unused_mask(item: Any, schema: Schema) -> None:
    """A model that is not given its padding mask reads the padding as text, and trains worse."""
    given = item[0] if isinstance(item, tuple | list) else item
    if isinstance(given, Mapping) and _MASK in given and _MASK not in schema.read_by_model:
        warn_of_data(f"the items have an {_MASK!r} that the model never gets; add it to data.input")


def _single(given: Any) -> Any:
    """A label or a group as one cell.

    Several values, such as a one-hot label, stay together and so match no class.
    """
    values = _values(given)
    return values[0] if len(values) == 1 else str(values)


def _values(given: Any) -> list[Any]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    return list(plain) if isinstance(plain, tuple | list) else [plain]
