"""A thread in which subnormal numbers, the tiniest floating-point values, count as zero.

The threat is that many processors are far slower on subnormal numbers. A coordinator can send
weights that produce such numbers only for the records of its choice. Those records would then make
a round overrun its deadline, which the coordinator can see.

Flushing subnormal numbers to zero is a setting of each thread. If only some of a library's threads
had it, a record's result would depend on its position in a batch. So every thread that computes
must have it:

- The work runs in a new thread, which takes the setting before it does anything else. PyTorch's
  OpenMP starts new threads for that thread, and on most systems they inherit the setting. Where a
  test shows that they do not, PyTorch is limited to one thread.
- NumPy's BLAS starts its threads on import, which is too early, so it is limited to one thread.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import UserError

_Result = TypeVar("_Result")

_SMALL = 2.0**-70
"""A normal number in single precision. Its square is subnormal, as is a sum of 2**13 squares."""
_ENTRIES_PER_THREAD = 2**16
"""The length of `_probe`'s test vector per thread: twice the least that PyTorch gives a thread."""
_MATRIX_WIDTH = 512
"""The width of a matrix whose product is large enough for a BLAS to share among threads."""


class Runner(Protocol):
    """Calls a function of no arguments, possibly in another thread, and returns its result."""

    def __call__(self, work: Callable[[], _Result], /) -> _Result: ...


@contextmanager
def flushing_thread() -> Iterator[Runner]:
    """Start a thread that flushes subnormal numbers to zero, as do the threads that work for it.

    The caller's own thread never flushes. Any limits put on PyTorch's and NumPy's numbers of
    threads are lifted after the block.

    Yields:
        A function that runs some work in the thread, and waits for its result.

    Raises:
        UserError: If this machine does not flush subnormal numbers, or does so in only a part of a
            matrix product.
    """
    import torch

    with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(1) as pool, ExitStack() as stack:

        def run(work: Callable[[], _Result], /) -> _Result:
            return pool.submit(work).result()

        run(lambda: torch.set_flush_denormal(True))
        if not all(flushed.all() for flushed in run(lambda: _probe(torch))):
            threads = run(torch.get_num_threads)
            # On exit, flushing ends first. PyTorch may then start threads, which must not flush.
            stack.callback(run, lambda: torch.set_num_threads(threads))
            stack.callback(run, lambda: torch.set_flush_denormal(False))
            run(lambda: torch.set_num_threads(1))
        _require_flushed(*run(lambda: _probe(torch)))
        _require_flushed(*run(lambda: _probe(np)))
        yield run


def _probe(library: Any) -> tuple[Mask, Mask]:
    """Find which subnormal results `numpy` or `torch` zeroes in elementwise and matrix products."""
    threads = 1 if library is np else library.get_num_threads()
    options = {"dtype": library.float32, "device": "cpu"}
    vector = library.full((threads * _ENTRIES_PER_THREAD,), _SMALL, **options)
    matrix = library.full((_MATRIX_WIDTH, _MATRIX_WIDTH), _SMALL, **options)
    # Compare the bits, because in a thread that flushes, any subnormal number equals zero.
    squares = np.asarray(vector * vector).view(np.int32)
    products = np.asarray(matrix @ matrix).view(np.int32)
    return squares == 0, products == 0


def _require_flushed(squares: Mask, products: Mask) -> None:
    """Refuse a machine that does not flush subnormal numbers to zero, or does so only in places.

    A matrix product that flushes nowhere is accepted, since it treats all positions alike. That can
    happen on a coprocessor with its own settings.
    """
    if not squares.all():
        raise UserError("this CPU cannot flush subnormals, a timing leak; serve on another machine")
    if products.any() and not products.all():
        raise UserError(
            "only some threads of this machine's BLAS flush subnormal numbers to zero, so results "
            "would depend on row order; limit BLAS to one thread (macOS: VECLIB_MAXIMUM_THREADS=1)"
        )
