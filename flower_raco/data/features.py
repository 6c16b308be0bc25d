"""Where each column's features lie in a table's encoded rows."""

from collections.abc import Callable, Mapping

import numpy as np

from flower_raco.arrays import Floats, Ints
from flower_raco.data.rows import Rows
from flower_raco.data.schema import PIECES, Schema


def rows_of(
    schema: Schema, count: int, codes: Mapping[str, Ints], fill: Callable[[str, Floats], None]
) -> Rows:
    """So many rows of features, each ending in a constant 1.

    `codes` are those of the columns with categories. `fill` is given each other column's name, and
    zeros in which to write its features.
    """
    columns, starts = schema.features, {name: slot.start for name, slot in schema.slots.items()}
    one_hot = [name for name, column in columns.items() if column.categories]
    others = {name: column for name, column in columns.items() if not column.categories}

    numbers = np.zeros((count, sum(column.width for column in others.values()) + 1))
    numbers_at: list[int] = []
    for name, column in others.items():
        fill(name, numbers[:, len(numbers_at) :][:, : column.width])
        numbers_at += range(starts[name], starts[name] + column.width)
    numbers[:, -1] = 1

    curves = schema.curves
    places = np.empty((2 * len(curves) + len(one_hot), count), np.int32)
    values = np.empty((2 * len(curves), count))
    for at, name in enumerate(curves):
        pair, start = slice(2 * at, 2 * at + 2), starts[name]
        piece, along = _piece_of(numbers[:, numbers_at.index(start)])
        places[pair], values[pair] = (start + 1 + piece, start + 2 + piece), (1 - along, along)
    for at, name in enumerate(one_hot, len(values)):
        places[at] = starts[name] + codes[name]
    return Rows(schema.width, numbers, np.array([*numbers_at, schema.width - 1]), places, values)


def _piece_of(features: Floats) -> tuple[Ints, Floats]:
    """The piece of [-1, 1] in which each feature lies, and how far along it, from 0 to 1."""
    position = (features + 1) * (PIECES / 2)
    piece = position.astype(np.int64).clip(max=PIECES - 1)
    return piece, position - piece
