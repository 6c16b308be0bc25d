"""Peak memory. On a CPU this needs Linux and glibc."""

import ctypes
import gc
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def peak_bytes(work: Callable[[], object], on_gpu: bool = False) -> int:
    """How far the work raises the memory in use, at its peak."""
    gc.collect()
    if on_gpu:
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # Or else the work would reuse free pages unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def without_spare_pages(work: Callable[[], T]) -> T:
    """In a new process that hands freed arrays back at once, so that a peak is of live ones."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**15)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return fresh.submit(work).result()
    finally:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]


def bytes_in(status: str, key: str) -> int:
    """An amount of memory in the text of a process's `/proc/self/status`."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", status)[0])


def _status(key: str) -> int:
    return bytes_in(Path("/proc/self/status").read_text(), key)
