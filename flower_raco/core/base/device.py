"""Where a model computes, under which settings of torch, and whether that machine still works."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flower_raco.core.base.arrays import Placed
from flower_raco.core.base.errors import UserError

Found = TypeVar("Found")

_CPU_BYTES, _GPU_BYTES = 2**25, 2**31
_REUSED_BYTES = 2**25 - 2**14
"""Once it has freed a block of this size, glibc reuses smaller ones and does not map each anew.

Fresh pages can take a quarter of a small network's step.
"""
_TRIES = 2
"""How often a record must fail to count as bad. Its first failure may be a fault that passes."""


class Device:
    def __init__(self, name: str) -> None:
        gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
        self.torch = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
        if self.torch.type == "cuda" and (self.torch.index or 0) >= gpus:
            raise UserError(f'there is no device {name!r}: torch sees {gpus} GPUs; use "cpu"')
        self.is_host = self.torch.type == "cpu"
        if self.is_host:
            torch.empty(_REUSED_BYTES, dtype=torch.uint8, device="cpu")

    @property
    def room(self) -> int:
        """About how many bytes a micro-batch may take."""
        return _CPU_BYTES if self.is_host else _GPU_BYTES

    def tensor(self, array: Placed) -> Tensor:
        return torch.as_tensor(array, device=self.torch)

    def place(self, array: NDArray[Any] | Tensor) -> Placed:
        """Move one of the small arrays around a network to the GPU, or to NumPy on a CPU.

        NumPy is faster than torch on them there.
        """
        if not self.is_host:
            return self.tensor(array)
        return array.numpy() if isinstance(array, Tensor) else array

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Run torch with full-precision matrix products, and no warning to tell of a record.

        A GPU's fused attention adds in no fixed order, so it is not used. The caller's random
        generator is restored afterwards.
        """
        backends: Any = torch.backends
        matmul = (backends.mkldnn if self.is_host else backends.cuda).matmul
        precision, gpus = matmul.fp32_precision, 0 if self.is_host else torch.cuda.device_count()
        with (
            torch.random.fork_rng(range(gpus)),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.torch.type, enabled=False),
            nullcontext() if self.is_host else sdpa_kernel(SDPBackend.MATH),
            warnings.catch_warnings(action="ignore"),
        ):
            matmul.fp32_precision = "ieee"
            try:
                yield
            finally:
                matmul.fp32_precision = precision


def unless_failing(work: Callable[[], Found]) -> Found | None:
    """Return what `work` gives, or None if it fails for any reason.

    This does not say what failed. Only `unless_record_is_bad` may put the blame on a record.
    """
    with suppress(Exception):
        return work()
    return None


def unless_record_is_bad(
    work: Callable[[], Found], known_good: Callable[[], object]
) -> Found | None:
    """Return what some work on one record gives, or None if the record makes it fail.

    A record is bad if it fails on every try, while the machine works after each. The error's type
    and text decide nothing, since a record can cause any of them.

    Args:
        work: The work on the record.
        known_good: The same work on a synthetic record, which has succeeded before. If it fails,
            the machine is broken and its error is raised, since going on would drop good records.
            Neither a record nor a coordinator may be able to make it fail.
    """
    for _ in range(_TRIES):
        with suppress(Exception):
            return work()
        try:
            known_good()
        except Exception as error:
            error.add_note("The machine failed on a synthetic record that it had handled before.")
            raise
    return None
