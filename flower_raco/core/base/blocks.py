"""Passes over long vectors, in blocks that stay in the processor's cache and on several cores.

A network may have millions of parameters. NumPy takes each operation through the whole of such a
vector, on one core and into fresh memory. The functions here give the same results, to the last
bit, whatever the number of cores.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats

_Result = TypeVar("_Result")

BLOCK = 2**17
"""How many entries are worked on at a time, so that they stay in the processor's cache."""
STRETCH = 4 * BLOCK
"""How many entries a thread takes at a time. A shorter vector is not worth starting a thread."""
_MAX_THREADS = 8
"""More threads than this would only wait for the memory, and for Python's global lock."""
_REUSED_BYTES = 2**25 - 2**14
"""Just under the largest size from which glibc learns to reuse the memory of smaller arrays."""


def slices(span: slice, size: int) -> list[slice]:
    """Return the consecutive slices, of at most `size` entries, that make up a span.

    Args:
        span: A slice with a start and a stop.
        size: The length of every slice but the last.
    """
    starts = range(span.start, span.stop, size)
    return [slice(start, min(start + size, span.stop)) for start in starts]


def reuse_freed_memory() -> None:
    """Make glibc reuse the memory of freed arrays, by freeing a large one that was never touched.

    Otherwise each temporary array may get fresh pages, which can double the time of a pass.
    """
    np.empty(_REUSED_BYTES, np.uint8)


@contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    """Provide a pool of threads, none of which outlives the block, even if the block fails."""
    reuse_freed_memory()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_blocks(work: Callable[[slice], _Result], length: int) -> list[_Result]:
    """Call a function on each block of a vector, in several threads if the vector is long.

    Args:
        work: Takes a block's slice. It must write to no other block.
        length: The vector's number of entries.

    Returns:
        The function's result for each block, in order.
    """

    def work_through(stretch: slice) -> list[_Result]:
        return [work(block) for block in slices(stretch, BLOCK)]

    if 0 < length <= BLOCK:
        return [work(slice(0, length))]
    if length <= STRETCH:
        return work_through(slice(0, length))
    with threads() as pool:
        # The context carries NumPy's handling of floating-point errors into the threads.
        stretches = slices(slice(0, length), STRETCH)
        started = [pool.submit(copy_context().run, work_through, each) for each in stretches]
        return [result for future in started for result in future.result()]


def elementwise(formula: Callable[..., Floats], *arrays: Floats) -> Floats:
    """Return `formula(*arrays)`, without any temporary array of their full size.

    Args:
        formula: A function whose result at each index depends only on the entries at that index.
        *arrays: Arrays whose shapes can be broadcast together.
    """
    if max(array.size for array in arrays) <= BLOCK:
        return formula(*arrays)
    alike = np.broadcast_arrays(*arrays)
    vectors, result = [array.reshape(-1) for array in alike], np.empty(alike[0].size)

    def fill(block: slice) -> None:
        result[block] = formula(*(vector[block] for vector in vectors))

    in_blocks(fill, len(result))
    return result.reshape(alike[0].shape)


def is_within(array: NDArray[Any], least: float, most: float) -> bool:
    """Return whether every entry of an array is within some bounds. A NaN is not.

    Args:
        array: The array to check.
        least: The lowest value allowed.
        most: The highest value allowed.
    """
    vector = array.reshape(-1)

    def check(block: slice) -> bool:
        return bool(least <= vector[block].min() and vector[block].max() <= most)

    return all(in_blocks(check, len(vector)))


def joined(vectors: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return `np.concatenate(vectors)`.

    Args:
        vectors: One or more vectors of one dtype.
    """
    if sum(map(len, vectors)) <= STRETCH:
        return np.concatenate(vectors)
    starts = list(accumulate(map(len, vectors), initial=0))
    result = np.empty(starts[-1], vectors[0].dtype)

    def fill(stretch: slice) -> None:
        first = stretch.start
        while first < stretch.stop:
            index = bisect_right(starts, first) - 1
            start, last = starts[index], min(starts[index + 1], stretch.stop)
            result[first:last] = vectors[index][first - start : last - start]
            first = last

    with threads() as pool:
        list(pool.map(fill, slices(slice(0, len(result)), STRETCH * 8 // result.itemsize)))
    return result
