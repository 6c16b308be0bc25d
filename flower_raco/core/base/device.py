"""Choosing torch's device, and telling whether a record or the machine caused an error."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.base.errors import UserError

Result = TypeVar("Result")

_CPU_BYTES, _GPU_BYTES = 2**25, 2**31
"""The approximate memory for one micro-batch, on a CPU and on a GPU."""
_REUSED_BYTES = 2**25 - 2**14
"""The size of a block that is allocated and freed once, to speed up later allocations.

After freeing such a block, glibc reuses memory for smaller ones instead of mapping fresh pages.
Fresh pages can take a quarter of a small network's step.
"""
_TRIES = 2
"""How often work on a record must fail before the record is dropped.

One failure may be transient.
"""


class Device:
    """The CPU or GPU on which a model computes.

    Attributes:
        torch: The torch device.
        is_host: Whether the device is the CPU.

    Args:
        name: A torch device such as "cpu" or "cuda:1", or "auto" for a GPU if there is one.

    Raises:
        UserError: If the named GPU does not exist.
    """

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
        """The approximate number of bytes that a micro-batch may use."""
        return _CPU_BYTES if self.is_host else _GPU_BYTES

    def tensor(self, array: DeviceArray) -> Tensor:
        """Return an array as a tensor on this device.

        Args:
            array: A NumPy array or a tensor.
        """
        return torch.as_tensor(array, device=self.torch)

    def place(self, array: NDArray[Any] | Tensor) -> DeviceArray:
        """Convert a small array, such as the logits, to the array type that is fastest here.

        Args:
            array: A NumPy array or a tensor.

        Returns:
            A tensor on a GPU, or a NumPy array on a CPU.
        """
        if not self.is_host:
            return self.tensor(array)
        return array.numpy() if isinstance(array, Tensor) else array

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Run a block under the torch settings that computing on records needs.

        Matrix products use full precision, and gradients are enabled. Warnings are silenced, since
        one could reveal a record. A GPU's fused attention is disabled, since it adds in no fixed
        order. The caller's random generator is restored afterwards.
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


def unless_failing(work: Callable[[], Result]) -> Result | None:
    """Call a function, and hide any exception that it raises.

    This does not establish what caused the failure. To drop a record that fails, use
    `unless_record_is_bad`.

    Args:
        work: The function to call.

    Returns:
        The function's result, or None if it raised.
    """
    with suppress(Exception):
        return work()
    return None


def unless_record_is_bad(
    work: Callable[[], Result], known_good: Callable[[], object]
) -> Result | None:
    """Run some work on one record, and give up on the record only if it causes the failure.

    A record is bad if the work fails on every try, while the machine still works after each try.
    The error's type and text are ignored, since a record can cause any error.

    Args:
        work: The work on the record.
        known_good: The same work on a synthetic record, which has succeeded before. If it fails,
            the machine is broken and its error is raised, since going on would drop good records.
            Neither a record nor a coordinator may be able to make it fail.

    Returns:
        The result of `work`, or None if the record is bad.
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
