"""From a PyTorch data set of (input, label, groups) to a table with one row for each item."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from flower_raco.arrays import on_host
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError


@runtime_checkable
class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_dataset(source: object) -> bool:
    return not isinstance(source, pd.DataFrame | str | PathLike)


def as_table(
    source: Any, schema: Schema, at_site: bool = False
) -> "pd.DataFrame | str | PathLike[str]":
    """Turn a data set into a table. Data frames and paths pass through.

    A site skips an item that fails to load, since an error would reveal that item.
    """
    if isinstance(source, pd.DataFrame | str | PathLike):
        return source
    if not (schema.input and isinstance(source, Dataset)):
        raise UserError(
            f"data must be data frames or paths, not {type(source).__name__}; a data set needs a "
            "length, items by index, and a job with data.input"
        )
    rows = []
    for index in range(len(source)):
        try:
            rows.append(_row(source[index], schema))
        except Exception as error:
            if not at_site:
                raise UserError(f"cannot read item {index} of the data set: {error}") from error
    columns = {
        n: np.fromiter((row.get(n) for row in rows), object, len(rows)) for n in schema.names
    }
    return pd.DataFrame(columns, dtype=object)


def _row(item: Any, schema: Schema) -> dict[str, Any]:
    """One item's cells, by column.

    Its groups are a mapping by column, or values in the order of the job's columns.
    """
    assert schema.input
    given, *rest = item if isinstance(item, tuple | list) else (item,)
    cells = dict(zip([schema.label], rest, strict=False))
    if len(rest) == 2 and isinstance(rest[1], Mapping):
        cells = {**rest[1], **cells}
    elif groups := [each for value in rest[1:] for each in _values(value)]:
        names = schema.names[1:-1]
        if names and len(groups) != len(names):
            raise ValueError(f"it has {len(groups)} groups, and the job has {names}")
        cells |= dict(zip(names, groups, strict=False))
    # Copied at once: an image may load lazily, and a data set may reuse one buffer for all items.
    array = np.asarray(on_host(given) if hasattr(given, "numpy") else given).copy()
    return {name: _single(cell) for name, cell in cells.items()} | {schema.input.column: array}


def _single(given: Any) -> Any:
    """A label or a group as one cell.

    Several values, such as a one-hot label, stay together and so match no class.
    """
    values = _values(given)
    return values[0] if len(values) == 1 else str(values)


def _values(given: Any) -> list[Any]:
    plain = given.tolist() if hasattr(given, "tolist") else given
    return list(plain) if isinstance(plain, tuple | list) else [plain]
