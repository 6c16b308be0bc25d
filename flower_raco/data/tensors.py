"""The cells of `data.input`: one array for each record. Each is judged on its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.data.schema import Input

_LARGEST = float(np.finfo(np.float32).max)

Judged = NDArray[Any] | str
"""A cell's array, or why it cannot be used."""


def judged(cell: Any, spec: Input) -> Judged:
    """The cell's array if it fits `data.input`, or else the reason why it does not."""
    try:
        array = np.asarray(cell)
    except Exception:  # A cell may load itself only here, as an image does, and fail in any way.
        return "is not an array"
    if array.dtype.kind not in "biuf":
        return "is not an array of numbers"
    # An axis of length 1, such as a grey image's channel, may be left out.
    if array.squeeze().shape != tuple(length for length in spec.shape if length > 1):
        return f"has the shape {list(array.shape)}, not {list(spec.shape)}"
    low, high, end = float(array.min()), float(array.max()), 256 if spec.pixels else spec.vocabulary
    if end is None:
        return (
            array if -_LARGEST <= low <= high <= _LARGEST else "holds a number that is not finite"
        )
    if not 0 <= low <= high < end or (array.dtype.kind == "f" and (array % 1).any()):
        return f"holds something other than whole numbers from 0 to {end - 1}"
    return array


def stacked(cells: Sequence[Judged], spec: Input) -> NDArray[Any]:
    """The cells as one array, in which a flawed cell is zeros."""
    inputs = np.zeros((len(cells), *spec.shape), spec.dtype)
    for row, cell in enumerate(cells):
        if not isinstance(cell, str):
            inputs[row] = cell.reshape(spec.shape)
    return inputs
