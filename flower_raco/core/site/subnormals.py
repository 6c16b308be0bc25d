"""A thread in which subnormal numbers count as zero.

Many processors are far slower on subnormal numbers, and a coordinator can send weights that give
them to the records of its choice. Those records would then make a round overrun its deadline.

Flushing them to zero is a setting of each thread. If only some of a library's threads had it, a
record's result would depend on its position in a batch. So all the threads that compute have it:

- The work runs in a new thread, which takes the setting before it does anything else. PyTorch's
  OpenMP starts new threads for it, which inherit the setting on most systems. Where a probe shows
  that they do not, PyTorch gets one thread.
- NumPy's BLAS starts its threads when it is imported, which is too early, so it gets one thread.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import UserError

Result = TypeVar("Result")

_SMALL = 2.0**-70
"""A normal number in single precision. Its square is subnormal, as is a sum of 2**13 squares."""
_ENTRIES_PER_THREAD = 2**16
"""Twice the fewest entries that PyTorch hands to a thread, so that a probe reaches every thread."""
_MATRIX_WIDTH = 512
"""The width of a matrix whose product is large enough for a BLAS to share among threads."""


class Runner(Protocol):
    """Calls a function of no arguments, possibly in another thread, and returns its result."""

    def __call__(self, work: Callable[[], Result], /) -> Result: ...


@contextmanager
def flushing_thread() -> Iterator[Runner]:
    """Start a thread that flushes subnormal numbers to zero, as do all that compute for it.

    The caller's own thread never flushes, and the libraries get their threads back after the block.

    Yields:
        A function that runs some work in the thread, and waits for its result.

    Raises:
        UserError: If this machine does not flush, or does so in only a part of a matrix product.
    """
    import torch

    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, user_api="blas"))
        thread = stack.enter_context(ThreadPoolExecutor(1))

        def run(work: Callable[[], Result], /) -> Result:
            return thread.submit(work).result()

        run(lambda: torch.set_flush_denormal(True))
        if not all(each.all() for each in run(lambda: _probe(torch))):
            threads = run(torch.get_num_threads)
            stack.callback(run, lambda: _restore(threads))
            run(lambda: torch.set_num_threads(1))
        _require_flushed(*run(lambda: _probe(torch)))
        _require_flushed(*run(lambda: _probe(np)))
        yield run


def _probe(library: Any) -> tuple[Mask, Mask]:
    """Find which entries are flushed, in an elementwise product and in a matrix product.

    Args:
        library: `numpy` or `torch`.
    """
    threads = 1 if library is np else library.get_num_threads()
    kind = {"dtype": library.float32, "device": "cpu"}
    vector = library.full((threads * _ENTRIES_PER_THREAD,), _SMALL, **kind)
    matrix = library.full((_MATRIX_WIDTH, _MATRIX_WIDTH), _SMALL, **kind)
    # The bits are compared, since to a thread that flushes, any subnormal number equals zero.
    squares = np.asarray(vector * vector).view(np.int32)
    products = np.asarray(matrix @ matrix).view(np.int32)
    return squares == 0, products == 0


def _require_flushed(squares: Mask, products: Mask) -> None:
    """Refuse a machine that does not flush, or does so unevenly.

    A matrix product that flushes nowhere is even. A coprocessor with its own settings may give one.
    """
    if not squares.all():
        raise UserError("this processor cannot flush subnormal numbers, so it cannot serve a site")
    if products.any() and not products.all():
        raise UserError(
            "only some threads of this machine's BLAS flush subnormal numbers; limit it to one "
            "thread, as VECLIB_MAXIMUM_THREADS=1 does on macOS"
        )


def _restore(threads: int) -> None:
    """Give PyTorch its threads back. It may start some now, which must not inherit the flushing."""
    import torch

    torch.set_flush_denormal(False)
    torch.set_num_threads(threads)
