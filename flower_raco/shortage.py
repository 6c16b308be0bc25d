"""Telling that memory or disk ran out, whichever library noticed, and what to lower."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

_MEMORY = (
    "memory ran out. Free some, or lower model.micro_batch for a network; or start anew with fewer "
    "rows, columns, categories or parameters."
)
_DISK = "the disk is full. Free some space, or start anew on another disk."
_OF_TORCH = "CPUAllocator", "std::bad_alloc", "CUDA out of memory"
"""The words by which torch's errors tell that memory ran out. On a CPU, nothing else does."""


def shortage(error: BaseException | None) -> str | None:
    """What ran out and what to do, if that caused this error or any behind it."""
    while error:
        if isinstance(error, MemoryError) or _number(error) == errno.ENOMEM:
            return _MEMORY
        if isinstance(error, RuntimeError) and any(words in str(error) for words in _OF_TORCH):
            return _MEMORY
        if _number(error) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _DISK
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return _DISK
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def advising() -> Iterator[None]:
    """If memory or disk runs out in the block, add what to do to the error's notes."""
    try:
        yield
    except Exception as error:
        if advice := shortage(error):
            error.add_note(advice)
        raise


def _number(error: BaseException) -> int | None:
    return error.errno if isinstance(error, OSError) else None
