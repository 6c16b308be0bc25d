"""Array types, and the one way in which arrays become bytes."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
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

_ROWS_AT_ONCE = 256
"""How many rows `digest_of` converts at a time. So many of the widest table take 100 MB."""


def namespace(array: Placed) -> Any:
    """The module that the array belongs to, `numpy` or `torch`, so that one formula serves both."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def on_host(array: Placed) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def as_array(given: Any) -> NDArray[Any]:
    """Anything that NumPy converts, or a tensor. NumPy has no bfloat16, so that is widened."""
    if not hasattr(given, "numpy"):
        return np.asarray(given)
    return on_host(given.float() if str(given.dtype) == "torch.bfloat16" else given)


def take(array: Placed, places: Placed, axis: int) -> Placed:
    """The entries at these places along an axis. It is faster than indexing, and keeps C order."""
    if isinstance(array, np.ndarray):
        return array.take(places.astype(np.intp, copy=False), axis)
    return array[(slice(None),) * axis + (places,)]


def add_at(totals: Placed, places: Placed, terms: Placed) -> None:
    """Add each row of terms to that row of totals, at places that may repeat."""
    if isinstance(totals, np.ndarray):
        for total, each in zip(totals, terms, strict=True):
            np.add.at(total, places, each)
    else:
        totals.index_add_(1, places, terms)


def added(total: Placed | None, whole: Placed) -> Placed:
    """These whole numbers as 64-bit integers, added in place to any earlier total."""
    xp = namespace(whole)
    whole = xp.asarray(whole, dtype=xp.int64, device=whole.device)
    return whole if total is None else xp.add(total, whole, out=total)


def pack(arrays: Mapping[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors copies an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    _require_room(2 * sum(array.nbytes for array in contiguous.values()))
    return safetensors.numpy.save(contiguous, metadata)


def unpack(packed: bytes) -> Arrays:
    _require_room(len(packed))
    return safetensors.numpy.load(packed)


def _require_room(size: int) -> None:
    """Raise MemoryError unless so many bytes are to be had. safetensors would end the process."""
    np.empty(size, np.uint8)


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays with a prefix and a dot before each name."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def within(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays that `under` gave this prefix, by their own names."""
    start = f"{prefix}."
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}


def digest_of(named: Iterable[tuple[str, Any]]) -> bytes:
    """The SHA-256 of these arrays' names, types, shapes and contents, in the order given.

    An array may be anything whose slices NumPy can convert. It is never converted whole.
    """
    digest = hashlib.sha256()
    for name, array in named:
        is_plain = isinstance(array, np.ndarray | np.generic)
        first = array if is_plain else np.asarray(array[:0])
        shape = first.shape if is_plain else (len(array), *first.shape[1:])
        digest.update(f"{name} {first.dtype} {shape}".encode())
        starts = () if is_plain else range(0, len(array), _ROWS_AT_ONCE)
        for piece in chain([first], (array[at : at + _ROWS_AT_ONCE] for at in starts)):
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return digest.digest()
