"""Where a model computes, and the settings of torch under which it does."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flower_raco.arrays import Placed
from flower_raco.errors import UserError

Found = TypeVar("Found")

_CPU_BYTES, _GPU_BYTES = 2**25, 2**31
_REUSED_BYTES = 2**25 - 2**14
"""Once it has freed a block of this size, glibc reuses smaller ones and does not map each anew.

Fresh pages can take a quarter of a small network's step.
"""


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
    """What some work on records gives, or None if it fails, since an error would tell of them.

    If memory ran out or a GPU broke down, the error is raised, since going on would drop sound
    records too. On a CPU, only the error's words tell that.
    """
    try:
        return work()
    except Exception as error:
        kinds = MemoryError, torch.OutOfMemoryError, torch.AcceleratorError
        # Errors of other kinds may quote a cell, whose words must decide nothing.
        words = str(error) if type(error) is RuntimeError else ""
        if isinstance(error, kinds) or "CPUAllocator" in words:
            raise
        return None
