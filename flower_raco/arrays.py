"""Array types, and the one way in which arrays become bytes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]


def pack(arrays: Mapping[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors copies an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata)


def unpack(packed: bytes) -> Arrays:
    return safetensors.numpy.load(packed)
