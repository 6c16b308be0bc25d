"""Recognises errors that mean memory or disk ran out, whichever library raised them."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

_MEMORY = (
    "memory ran out. Free some memory, or lower model.micro_batch for a network. Otherwise, start "
    "a new run with fewer rows, columns, categories or parameters."
)
_DISK = "the disk is full. Free some space, or start a new run on another disk."
_TORCH_PHRASES = "CPUAllocator", "std::bad_alloc", "CUDA out of memory", "_ALLOC_FAILED"
"""Phrases in torch's out-of-memory errors. On a CPU, torch raises only a plain `RuntimeError`."""


def shortage(error: BaseException | None) -> str | None:
    """Find out whether an error was caused by running out of memory or disk.

    Args:
        error: The error to examine, together with the chain of errors that led to it.

    Returns:
        A message that says what ran out and what to do, or None if nothing ran out.
    """
    while error:
        number = error.errno if isinstance(error, OSError) else None
        if isinstance(error, MemoryError) or number == errno.ENOMEM:
            return _MEMORY
        if isinstance(error, RuntimeError) and any(each in str(error) for each in _TORCH_PHRASES):
            return _MEMORY
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _DISK
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return _DISK
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def advising_on_shortage() -> Iterator[None]:
    """If the `with` block runs out of memory or disk, add advice to the exception as a note."""
    try:
        yield
    except Exception as error:
        if advice := shortage(error):
            error.add_note(advice)
        raise
