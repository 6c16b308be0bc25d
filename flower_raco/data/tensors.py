"""The cells of `data.input`: one array for each record. Each is judged on its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.arrays import as_array
from flower_raco.data.inputs import Input, Inputs

_LARGEST = float(np.finfo(np.float32).max)

Judged = list[NDArray[Any]] | str
"""A record's arrays, or why they cannot be used."""


def judged(cells: Sequence[Any], inputs: Inputs) -> Judged:
    """A record's arrays if they fit `data.input`, or else the reason why one does not."""
    arrays = []
    for cell, spec in zip(cells, inputs.arrays, strict=True):
        if isinstance(array := _judged(cell, spec), str):
            return f"{repr(spec.column) if inputs.are_named else 'it'} {array}"
        arrays.append(array)
    return arrays


def _judged(cell: Any, spec: Input) -> NDArray[Any] | str:
    try:
        array = as_array(cell)
    except Exception:  # A cell may load itself only here, as an image does, and fail in any way.
        return "is not an array"
    if array.dtype.kind not in "biuf":
        return "is not an array of numbers"
    if not _fits(array, spec):
        return f"has the shape {list(array.shape)}, not {list(spec.shape)}"
    low, high = float(array.min()), float(array.max())
    if spec.end is None:
        is_finite = -_LARGEST <= low <= high <= _LARGEST
        return array if is_finite else "holds a number that is not finite"
    if not 0 <= low <= high < spec.end or (array.dtype.kind == "f" and (array % 1).any()):
        return f"holds something other than whole numbers from 0 to {spec.end - 1}"
    return array


def _fits(array: NDArray[Any], spec: Input) -> bool:
    """An axis of length 1, such as a grey image's channel, may be left out or added."""
    first, *others = spec.shape
    if spec.pad is not None:
        first = min(max(array.size // int(np.prod(others)), 1), first)
    return array.squeeze().shape == tuple(length for length in (first, *others) if length > 1)


def stacked(records: Sequence[Judged], inputs: Inputs) -> NDArray[Any]:
    """The records' arrays as they are stored. A flawed record has only padding, or zeros."""
    stored = np.zeros((len(records), *inputs.shape), inputs.dtype)
    for at, (spec, place) in enumerate(zip(inputs.arrays, inputs.apart(stored), strict=True)):
        if spec.pad:
            place[:] = spec.pad
        for row, arrays in enumerate(records):
            if not isinstance(arrays, str):
                array = arrays[at].reshape(-1, *spec.shape[1:])
                place[row, : len(array)] = array
    return stored
