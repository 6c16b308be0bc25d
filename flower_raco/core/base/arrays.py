"""Array types, operations that work on both NumPy and torch, and serialisation of arrays."""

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
DeviceArray = Any
"""A NumPy array, or a torch tensor on whichever device does the computing."""
Body = bytes | memoryview
"""The bytes of a message. A long one stays in a NumPy array, which is far faster to allocate."""

_ROWS_AT_ONCE = 256
"""The number of rows that `digest_of` converts at a time: 100 MB at the most features."""


def namespace(array: DeviceArray) -> Any:
    """Return the module that an array belongs to, so that one formula serves NumPy and torch.

    Args:
        array: A NumPy array or a tensor.
    """
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def on_host(array: DeviceArray) -> NDArray[Any]:
    """Return an array as a NumPy array, copying it from a GPU if necessary.

    Args:
        array: A NumPy array or a tensor.
    """
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def total_on_host(total: DeviceArray) -> NDArray[Any]:
    """Return a round's total as a NumPy array. A GPU writes it to page-locked memory.

    That spares the staging copy that `on_host` needs. But torch keeps such memory for reuse, so it
    suits only an array that comes again in every round.

    Args:
        total: A NumPy array or a tensor.
    """
    if isinstance(total, np.ndarray) or not total.is_cuda:
        return on_host(total)
    return on_host(namespace(total).empty_like(total, device="cpu", pin_memory=True).copy_(total))


def as_array(value: Any) -> NDArray[Any]:
    """Return a value as a NumPy array.

    Args:
        value: A tensor, or anything that NumPy can convert. NumPy has no bfloat16, so such a tensor
            becomes float32.
    """
    if not hasattr(value, "numpy"):
        return np.asarray(value)
    return on_host(value.float() if str(value.dtype) == "torch.bfloat16" else value)


def take(array: DeviceArray, indices: DeviceArray, axis: int) -> DeviceArray:
    """Return the entries at some indices. This is faster than indexing, and keeps C order.

    Args:
        array: A NumPy array or a tensor.
        indices: The indices to select, which may repeat.
        axis: The axis along which to select.
    """
    if isinstance(array, np.ndarray):
        return array.take(indices.astype(np.intp, copy=False), axis)
    return array[(slice(None),) * axis + (indices,)]


def add_at(totals: DeviceArray, indices: DeviceArray, terms: DeviceArray) -> None:
    """Add `terms[i, j]` to `totals[i, indices[j]]` in place, for every i and j.

    Args:
        totals: The matrix that is updated.
        indices: The column of `totals` for each column of `terms`. Indices may repeat.
        terms: A matrix with as many rows as `totals`.
    """
    if isinstance(totals, np.ndarray):
        indices = indices.astype(np.intp, copy=False)  # `at` converts them more slowly.
        for total, row in zip(totals, terms, strict=True):
            np.add.at(total, indices, row)
    else:
        totals.index_add_(1, indices, terms)


def sums_by_index(indices: DeviceArray, terms: DeviceArray, count: int) -> DeviceArray:
    """Return the sum of the terms that have each index. It is exact if the terms are integers.

    torch's `bincount` would wait for the GPU, and fails there if algorithms must be deterministic.

    Args:
        indices: A vector of indices from 0 to `count` - 1, which may repeat.
        terms: One term for each index.
        count: The length of the result.
    """
    if isinstance(indices, np.ndarray):
        return np.bincount(indices, terms, count)
    return terms.new_zeros(count).index_add_(0, indices, terms)


def add_to_total(total: DeviceArray | None, integers: DeviceArray) -> DeviceArray:
    """Add integer values to a running total.

    Args:
        total: The int64 total so far, which is updated in place, or None to start one.
        integers: Integer values, of any dtype.

    Returns:
        The new total, as int64.
    """
    xp = namespace(integers)
    integers = xp.asarray(integers, dtype=xp.int64, device=integers.device)
    return integers if total is None else xp.add(total, integers, out=total)


def pack(arrays: Mapping[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    """Return named arrays as bytes in the safetensors format.

    Args:
        arrays: The arrays by name.
        metadata: Text to store in the header.
    """
    # safetensors copies an array's memory in storage order and ignores its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    _require_memory(2 * sum(array.nbytes for array in contiguous.values()))
    return safetensors.numpy.save(contiguous, metadata)


def unpack(packed: bytes) -> Arrays:
    """Return the named arrays that `pack` serialised.

    Args:
        packed: Bytes in the safetensors format.
    """
    _require_memory(len(packed))
    return safetensors.numpy.load(packed)


def _require_memory(size: int) -> None:
    """Raise MemoryError if `size` bytes cannot be allocated.

    safetensors would abort the whole process instead.
    """
    np.empty(size, np.uint8)


def with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays with each name changed to "prefix.name".

    Args:
        prefix: The prefix, without its dot.
        arrays: The arrays by name.
    """
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def without_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with "prefix.", with that prefix removed.

    Args:
        arrays: The arrays by name.
        prefix: The prefix, without its dot.
    """
    start = f"{prefix}."
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}


def digest_of(named: Iterable[tuple[str, Any]]) -> bytes:
    """Return the SHA-256 of some arrays' names, dtypes, shapes and contents, in the order given.

    Args:
        named: Pairs of a name and an array. An array may be anything whose slices NumPy can
            convert, and is then converted a few rows at a time to save memory.
    """
    digest = hashlib.sha256()
    for name, array in named:
        is_numpy = isinstance(array, np.ndarray | np.generic)
        first = array if is_numpy else np.asarray(array[:0])
        shape = first.shape if is_numpy else (len(array), *first.shape[1:])
        digest.update(f"{name} {first.dtype} {shape}".encode())
        starts = () if is_numpy else range(0, len(array), _ROWS_AT_ONCE)
        for piece in chain([first], (array[start : start + _ROWS_AT_ONCE] for start in starts)):
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return digest.digest()
