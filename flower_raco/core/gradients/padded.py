"""Computes a network's per-record gradients so that no record can affect another's result.

Rounding: a kernel's rounding depends on the shape of the batch, and sometimes on a row's position
in it. A coordinator could choose weights at which that rounding decides many records' predictions,
so that one more record would change them all. Every batch is therefore padded to the same size.

Failures: a record on which the network fails contributes zero. It does not stop the round, and it
does not change the other records' results. A failure of the machine is different: it stops the
round, so that no good record is dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from flower_raco.core.base.device import unless_failing, unless_record_is_bad
from flower_raco.core.gradients.backend import GradientBackend
from flower_raco.core.gradients.clipping import Forward, Gradients

_Result = TypeVar("_Result")

_ALIGNMENT = 64
"""The bytes to which torch aligns a new tensor on a CPU. On a GPU it aligns every one further."""


@dataclass(frozen=True)
class KnownGood:
    """A synthetic record and weights on which the network is known to work.

    After a failure, running them shows whether a real record or the machine was at fault.

    The test cannot use the weights that the coordinator sent for the round. A coordinator could
    choose weights at which the synthetic record fails along with one real record. The round would
    then fail only if that real record is present, which reveals it.
    """

    record: Tensor
    """The synthetic record, as a batch of one."""
    weights: Sequence[Tensor]
    """A value for each trained parameter."""

    def run(self, backend: GradientBackend, size: int) -> None:
        """Run the forward pass on copies of the record, and the backward pass if gradients are on.

        Args:
            backend: The backend to run. Its current weights are restored afterwards.
            size: The number of copies in the batch.
        """
        current = [parameter.data for parameter in backend.trained]
        try:
            # Swapping `data` does not invalidate a pass that still waits for its backward pass.
            for parameter, weights in zip(backend.trained, self.weights, strict=True):
                parameter.data = weights
            logits, backward = backend.forward(torch.cat([self.record] * size), seed=0)
            if torch.is_grad_enabled():
                backward(logits.cos())
        finally:
            for parameter, weights in zip(backend.trained, current, strict=True):
                parameter.data = weights


@dataclass(frozen=True)
class PaddedBackend:
    """Runs a backend at one fixed batch size, and leaves out records on which the network fails."""

    backend: GradientBackend
    """The gradient backend, which runs the network and gives its per-record gradients."""
    size: int
    """The number of rows in every batch that the backend sees."""
    known_good: KnownGood
    """A synthetic case that is run after a failure. If it fails too, the machine is at fault."""
    slowdown: str | None = None
    """If `size` is far below what would fit, a message that says why, and what that costs."""

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        """Run the forward pass. An error is raised only if the machine itself is failing.

        Args:
            inputs: The stored inputs of at most `size` records.
            seed: The seed for dropout and any other random numbers in the network.

        Returns:
            The logits, and a function that runs the backward pass. A record on which the network
            fails gets NaN as its logits or as its gradient's norm.
        """
        count = len(inputs)
        assert count <= self.size

        def run(rows: Tensor | slice = slice(None)) -> Forward:
            return self.backend.forward(_filled(inputs, self.size)[rows].contiguous(), seed=seed)

        whole = unless_failing(run)

        def backward(logit_gradients: Tensor) -> Gradients:
            upstream = _zero_padded(logit_gradients, self.size)
            gradients = unless_failing(lambda: whole.backward(upstream)) if whole else None
            if gradients is not None and count == self.size:
                return gradients
            failed = inputs.new_zeros(self.size, dtype=torch.bool)
            if gradients is None:
                gradients, failed = self._without_failures(
                    lambda rows: run(rows).backward(upstream[:, rows]), inputs.device
                )
            return _RealGradients(gradients, failed, count, self.backend)

        if whole:
            return Forward(whole.logits[:, :count], backward)
        logits, failed = self._without_failures(lambda rows: run(rows).logits, inputs.device)
        if logits is None:
            logits = inputs.new_zeros(self.backend.outputs, self.size, dtype=torch.float64)
        return Forward(logits.masked_fill(failed, torch.nan)[:, :count], backward)

    def _without_failures(
        self, work: Callable[[Tensor], _Result], device: torch.device
    ) -> tuple[_Result | None, Tensor]:
        """Find by bisection the batch's rows on which `work` fails, and run it without them.

        A good row takes the position of each failing one. Every attempt has the full batch size, so
        the good rows round exactly as they would have without a failure.

        Args:
            work: Runs a pass on the batch's rows with the given indices.
            device: Where the batch is.

        Returns:
            The result of the work, or None if every row fails; and a mask of the failing rows.
        """
        rows = torch.arange(self.size, device=device)
        check_machine = partial(self.known_good.run, self.backend, self.size)

        def failing(some: Tensor) -> Tensor:
            attempt = partial(work, some[rows % len(some)])
            if len(some) == 1:
                return some if unless_record_is_bad(attempt, check_machine) is None else some[:0]
            if unless_failing(attempt) is not None:
                return some[:0]
            return torch.cat([failing(half) for half in some.chunk(2)])

        failed = torch.isin(rows, failing(rows))
        return None if failed.all() else work(torch.where(failed, rows[~failed][0], rows)), failed


class _RealGradients:
    """The gradients of the first `count` rows of a padded batch, which are the real records.

    The padding and the rows that stand in for failed records add zero. `gradients` is None if every
    row failed.
    """

    def __init__(
        self, gradients: Gradients | None, failed: Tensor, count: int, backend: GradientBackend
    ) -> None:
        self._gradients, self._failed, self._backend = gradients, failed, backend
        norms = gradients.norms if gradients else failed.double()
        self.norms = norms.masked_fill(failed, torch.nan)[:count]

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        if self._gradients is None:
            entries = sum(parameter.numel() for parameter in self._backend.trained)
            return scales.new_zeros(entries, dtype=torch.int64) if onto is None else onto
        padded = _zero_padded(scales, len(self._failed)).masked_fill(self._failed, 0)
        total: Tensor = self._gradients.sum(padded, onto)
        return total


def _filled(inputs: Tensor, size: int) -> Tensor:
    """Append copies of the first record, up to `size` records.

    A full batch is copied too unless it has memory of its own, since alignment can change rounding.
    """
    if len(inputs) == size and not inputs._is_view() and inputs.data_ptr() % _ALIGNMENT == 0:
        return inputs
    return torch.cat([inputs, inputs[:1].expand(size - len(inputs), *inputs.shape[1:])])


def _zero_padded(values: Tensor, size: int) -> Tensor:
    """Append zeros along the last axis, up to a length of `size`."""
    missing = size - values.shape[-1]
    return torch.nn.functional.pad(values, (0, missing)) if missing else values
