"""A record on which a network fails adds nothing, stops nothing and moves no other record.

A failure of the machine is another matter: it stops the round, and drops no record.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from flower_raco.device import unless_failing, unless_record_is_bad
from flower_raco.gradients.clipping import Forward, Gradients
from flower_raco.gradients.path import Path

Found = TypeVar("Found")


@dataclass(frozen=True)
class KnownGood:
    """A synthetic record, and values of the trained parameters at which the network works on it.

    The round's own weights would not do. A coordinator could choose some at which the synthetic
    record fails along with one real record, and the round would then fail only if that is there.
    """

    record: Tensor
    """The record, as a batch of one."""
    weights: Sequence[Tensor]

    def run(self, path: Path, size: int) -> None:
        """Run a batch of `size` copies of the record, and backward too if gradients are on."""
        loaded = [parameter.data for parameter in path.trained]
        try:
            # Swapping the data leaves valid any pass that still waits for its backward pass.
            for parameter, weights in zip(path.trained, self.weights, strict=True):
                parameter.data = weights
            logits, backward = path.forward(torch.cat([self.record] * size), seed=0)
            if torch.is_grad_enabled():
                backward(logits.cos())
        finally:
            for parameter, weights in zip(path.trained, loaded, strict=True):
                parameter.data = weights


def forward_despite_failures(
    path: Path, inputs: Tensor, seed: int, known_good: KnownGood
) -> Forward:
    """The path's pass, with NaN for the logits or the norm of a record on which it fails.

    Args:
        path: The way to run the network.
        inputs: A full batch of records.
        seed: Decides any dropout.
        known_good: Tells a bad record from a broken machine, whose error is raised.
    """
    check = partial(known_good.run, path, len(inputs))

    def logits_of(rows: Tensor) -> Tensor:
        logits: Tensor = path.forward(inputs[rows], seed).logits
        return logits

    def gradients_of(rows: Tensor, logit_gradients: Tensor) -> Gradients:
        return path.forward(inputs[rows], seed).backward(logit_gradients[:, rows])

    def sifted(logit_gradients: Tensor) -> Gradients:
        found, failed = _sifted(lambda rows: gradients_of(rows, logit_gradients), check, inputs)
        return _Without(found, failed, sum(parameter.numel() for parameter in path.trained))

    if (whole := unless_failing(lambda: path.forward(inputs, seed))) is not None:
        return Forward(
            whole.logits, lambda g: unless_failing(lambda: whole.backward(g)) or sifted(g)
        )
    logits, failed = _sifted(logits_of, check, inputs)
    if logits is None:
        logits = inputs.new_zeros(path.outputs, len(inputs), dtype=torch.float64)
    return Forward(logits.masked_fill(failed, torch.nan), sifted)


def _sifted(
    work: Callable[[Tensor], Found], known_good: Callable[[], None], inputs: Tensor
) -> tuple[Found | None, Tensor]:
    """What `work` makes of all the rows but those on which it fails, and which those are.

    Halving finds them, and a sound row takes their places. Each try has as many rows as the
    batch, so the others round as they would have.
    """
    places = torch.arange(len(inputs), device=inputs.device)

    def failing(some: Tensor) -> Tensor:
        attempt = partial(work, some[places % len(some)])
        if len(some) == 1:
            return some if unless_record_is_bad(attempt, known_good) is None else some[:0]
        if unless_failing(attempt) is not None:
            return some[:0]
        return torch.cat([failing(half) for half in some.chunk(2)])

    failed = torch.isin(places, failing(places))
    return None if failed.all() else work(torch.where(failed, places[~failed][0], places)), failed


@dataclass(frozen=True)
class _Without:
    """A batch's gradients of so many entries, less those that stand in for failed records."""

    gradients: Gradients | None
    failed: Tensor
    entries: int

    @property
    def norms(self) -> Tensor:
        norms = self.gradients.norms if self.gradients else self.failed.double()
        return norms.masked_fill(self.failed, torch.nan)

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        if self.gradients:
            total: Tensor = self.gradients.sum(scales.masked_fill(self.failed, 0), onto)
            return total
        return scales.new_zeros(self.entries, dtype=torch.int64) if onto is None else onto
