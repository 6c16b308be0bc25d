"""Choosing torch's device, and telling whether a record or the machine caused an error."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.base.errors import UserError

Result = TypeVar("Result")

_CPU_BYTES = 2**27
"""The memory that one micro-batch may allocate on a CPU. Far less is held at any one time."""
_GPU_SHARE = 1 / 4
"""The share of a GPU's memory for one micro-batch. The rest is for records and other programs."""
_MAX_GPU_BYTES = 16 * 2**30
"""A micro-batch of this size keeps any GPU busy. A larger one would only add padding."""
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
        """The number of bytes that a micro-batch may allocate.

        On a GPU it is a share of what this process may allocate. The memory that happens to be
        free is not used, because records that are already on the GPU would change it. The batch
        size would then depend on a record, and so would every other record's rounding.
        """
        if self.is_host:
            return _CPU_BYTES
        index = torch.cuda.current_device() if self.torch.index is None else self.torch.index
        allowed = torch.cuda.get_per_process_memory_fraction(index)
        total = torch.cuda.get_device_properties(index).total_memory
        return min(int(_GPU_SHARE * allowed * total), _MAX_GPU_BYTES)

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

        Matrix products and convolutions use full precision, and gradients are enabled. Warnings are
        silenced, since one could reveal a record. A GPU's fused attention is disabled, since it
        adds in no fixed order. The caller's random generator is restored afterwards.
        """
        backends: Any = torch.backends
        mkldnn = backends.mkldnn
        scopes = [mkldnn.matmul, mkldnn.conv] if self.is_host else [backends.cuda.matmul]
        precisions = [scope.fp32_precision for scope in scopes]
        gpus = 0 if self.is_host else torch.cuda.device_count()
        with (
            torch.random.fork_rng(range(gpus)),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.torch.type, enabled=False),
            nullcontext() if self.is_host else sdpa_kernel(SDPBackend.MATH),
            _repeatable_cudnn(is_used=not self.is_host),
            warnings.catch_warnings(action="ignore"),
        ):
            for scope in scopes:
                scope.fp32_precision = "ieee"
            try:
                yield
            finally:
                _restore_precisions(scopes, precisions)


@contextmanager
def _repeatable_cudnn(is_used: bool) -> Iterator[None]:
    """Make a GPU's convolutions and recurrent layers deterministic, and keep them out of TF32.

    Torch has an older and a newer switch for TF32. Both are set, because `torch.export` fails while
    they disagree, and the network would then lose its fastest backend. That happens on a CPU too,
    so an unused cuDNN is left alone only if the user's program has not changed its precision.
    """
    cudnn: Any = torch.backends.cudnn
    scopes = cudnn, cudnn.conv, cudnn.rnn
    precisions = [scope.fp32_precision for scope in scopes]
    if not is_used and precisions[1:] == ["tf32", "tf32"]:
        yield
        return
    choice = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, False
    cudnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = choice
        cudnn.allow_tf32 = "tf32" in precisions[1:]
        _restore_precisions(scopes, precisions)


def _restore_precisions(scopes: Sequence[Any], precisions: Sequence[str]) -> None:
    for scope, precision in zip(scopes, precisions, strict=True):
        scope.fp32_precision = "none"  # It now inherits its precision, as it may have before.
        if scope.fp32_precision != precision:
            scope.fp32_precision = precision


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
