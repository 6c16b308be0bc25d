"""The cells of `data.input`: one array for each record. Each is judged on its own."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flower_raco.arrays import Mask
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


def usable(cells: pd.Series, spec: Input) -> Mask:
    return np.array([flaw(cell, spec) is None for cell in cells], dtype=bool)


def stacked(cells: pd.Series, spec: Input) -> NDArray[Any]:
    """The usable cells of a column, as one array."""
    inputs = np.empty((len(cells), *spec.shape), spec.dtype)
    for row, cell in enumerate(cells):
        inputs[row] = np.asarray(cell).reshape(spec.shape)
    return inputs
