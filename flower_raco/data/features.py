"""Where each column's features lie in a table's encoded rows."""

from collections.abc import Callable, Mapping

import numpy as np

from flower_raco.arrays import Floats, Ints, Mask
from flower_raco.data.rows import Rows
from flower_raco.data.schema import PIECES, Schema


def rows_of(
    schema: Schema,
    count: int,
    codes: Mapping[str, Ints],
    fill: Callable[[str, Floats], None],
    blanks: Mapping[str, Mask],
) -> Rows:
    """So many rows of features, each ending in a constant 1.

    Args:
        schema: The table's description.
        count: The number of rows.
        codes: Each row's code in each column with categories.
        fill: Is given each other column's name, and zeros in which to write its features.
        blanks: Which cells are blank, in each column that has an indicator.
    """
    columns, starts = schema.features, {name: slot.start for name, slot in schema.slots.items()}
    one_hot = [name for name, column in columns.items() if column.categories]
    others = {name: column for name, column in columns.items() if not column.categories}
    indicators = schema.indicators

    own = sum(column.width for column in others.values())
    numbers = np.zeros((count, own + len(indicators) + 1))
    numbers_at: list[int] = []
    for name, column in others.items():
        features = numbers[:, len(numbers_at) :][:, : column.width]
        fill(name, features)
        numbers_at += range(starts[name], starts[name] + column.width)
        if name in indicators:
            features[blanks[name]] = 0
            numbers[blanks[name], len(numbers_at)] = 1
            numbers_at.append(indicators[name])
    numbers[:, -1] = 1

    curves = schema.curves
    places = np.empty((2 * len(curves) + len(one_hot), count), np.int32)
    values = np.empty((2 * len(curves), count))
    for at, name in enumerate(curves):
        pair, start = slice(2 * at, 2 * at + 2), starts[name]
        piece, along = _piece_of(numbers[:, numbers_at.index(start)])
        places[pair], values[pair] = (start + 1 + piece, start + 2 + piece), (1 - along, along)
        if name in indicators:
            values[pair, blanks[name]] = 0
    for at, name in enumerate(one_hot, len(values)):
        places[at] = starts[name] + codes[name]
    return Rows(schema.width, numbers, np.array([*numbers_at, schema.width - 1]), places, values)


def _piece_of(features: Floats) -> tuple[Ints, Floats]:
    """The piece of [-1, 1] in which each feature lies, and how far along it, from 0 to 1."""
    position = (features + 1) * (PIECES / 2)
    piece = position.astype(np.int64).clip(max=PIECES - 1)
    return piece, position - piece
