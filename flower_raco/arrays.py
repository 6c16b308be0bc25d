"""Array types, and the one way in which arrays become bytes."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]
Placed = Any
"""An array where the computing is done: NumPy's, or a torch tensor on some device."""


def namespace(array: Placed) -> Any:
    """`numpy` or `torch`, so that one formula serves both."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def on_host(array: Placed) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def pack(arrays: Mapping[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors copies an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata)


def unpack(packed: bytes) -> Arrays:
    return safetensors.numpy.load(packed)
