"""The cells of `data.input`: one array for each record. Each is judged on its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.data.schema import Input

_LARGEST = float(np.finfo(np.float32).max)


def flaw(cell: object, spec: Input) -> str | None:
    """Why the cell cannot be used, if it cannot."""
    try:
        array = np.asarray(cell)
    except (ValueError, TypeError):
        return "is not an array"
    if array.dtype.kind not in "biuf":
        return "is not an array of numbers"
    # An axis of length 1, such as a grey image's channel, may be left out.
    if array.squeeze().shape != tuple(length for length in spec.shape if length > 1):
        return f"has the shape {list(array.shape)}, not {list(spec.shape)}"
    end = 256 if spec.pixels else spec.vocabulary
    if end is None:
        finite = -_LARGEST <= float(array.min()) <= float(array.max()) <= _LARGEST
        return None if finite else "holds a number that is not finite"
    if not 0 <= array.min() <= array.max() < end or (array.dtype.kind == "f" and (array % 1).any()):
        return f"holds something other than whole numbers from 0 to {end - 1}"
    return None


def stacked(cells: Sequence[object], spec: Input) -> NDArray[Any]:
    """As one array, in which a flawed cell is zeros."""
    inputs = np.zeros((len(cells), *spec.shape), spec.dtype)
    for row, cell in enumerate(cells):
        if flaw(cell, spec) is None:
            inputs[row] = np.asarray(cell).reshape(spec.shape)
    return inputs
