"""A record on which a network fails adds nothing, stops nothing and moves no other record."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from flower_raco.device import unless_failing
from flower_raco.gradients.clipping import Forward, Gradients
from flower_raco.gradients.path import Path

Found = TypeVar("Found")


def forward_despite_failures(path: Path, inputs: Tensor, seed: int) -> Forward:
    """The path's pass, with NaN for the logits or the norm of a record on which it fails."""

    def gradients_of(rows: Tensor, logit_gradients: Tensor) -> Gradients:
        return path.forward(inputs[rows], seed).backward(logit_gradients[:, rows])

    def sifted(logit_gradients: Tensor) -> Gradients:
        found, failed = _sifted(lambda rows: gradients_of(rows, logit_gradients), inputs)
        return _Without(found, failed, sum(parameter.numel() for parameter in path.trained))

    if (whole := unless_failing(lambda: path.forward(inputs, seed))) is not None:
        return Forward(
            whole.logits, lambda g: unless_failing(lambda: whole.backward(g)) or sifted(g)
        )
    logits, failed = _sifted(lambda rows: path.forward(inputs[rows], seed).logits, inputs)
    if logits is None:
        logits = inputs.new_zeros(path.outputs, len(inputs), dtype=torch.float64)
    return Forward(logits.masked_fill(failed, torch.nan), sifted)


def _sifted(work: Callable[[Tensor], Found], inputs: Tensor) -> tuple[Found | None, Tensor]:
    """What `work` makes of all the rows but those on which it fails, and which those are.

    Halving finds them, and a sound row takes their places. Each try has as many rows as the
    batch, so the others round as they would have.
    """
    places = torch.arange(len(inputs), device=inputs.device)

    def failing(some: Tensor) -> Tensor:
        if unless_failing(lambda: work(some[places % len(some)])) is not None:
            return some[:0]
        return some if len(some) == 1 else torch.cat([failing(half) for half in some.chunk(2)])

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
