"""Runs a path at one batch size only, so that no record changes how another's numbers round.

Kernels round by a batch's shape, and some by a row's place in it. A server could choose weights at
which that rounding decides other records' predictions, and so multiply what one record moves.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flower_raco.gradients.clipping import Forward, Gradients
from flower_raco.gradients.failures import KnownGood, forward_despite_failures
from flower_raco.gradients.path import Path
from flower_raco.gradients.pieces import Pieces


@dataclass(frozen=True)
class Padded:
    """A path that always runs at `size` rows, so that rounding cannot depend on their number."""

    path: Path
    size: int
    known_good: KnownGood

    @classmethod
    def evenly(cls, path: Path, size: int, probes: Tensor, known_good: KnownGood) -> "Padded":
        """Pad a path to the largest power of two within `size` at which it rounds evenly.

        That is, copies of each probe agree to the last bit in every place of the batch.
        """
        size = 2 ** size.bit_length() // 2
        while size > 1 and not all(
            _is_even(path, one.expand(size, *one.shape), sums_too=at == 0)
            for at, one in enumerate(probes)
        ):
            size //= 2
        return cls(path, size, known_good)

    def forward(self, inputs: Tensor, seed: int) -> Forward:
        count = len(inputs)
        assert count <= self.size
        # Always a new tensor, since where one starts in memory can change its rounding too.
        spare = inputs[:1].expand(self.size - count, *inputs.shape[1:])
        filled = torch.cat([inputs, spare]).contiguous()
        logits, backward = whole = forward_despite_failures(
            self.path, filled, seed, self.known_good
        )
        if count == self.size:
            return whole
        return Forward(
            logits[:, :count], lambda each: _First(backward(_filled(each, self.size)), count)
        )


class _First:
    """The gradients of a padded batch's real records. The padding adds zero."""

    def __init__(self, gradients: Gradients, count: int) -> None:
        self._gradients, self.norms = gradients, gradients.norms[:count]

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        total: Tensor = self._gradients.sum(_filled(scales, len(self._gradients.norms)), onto)
        return total


def _filled(values: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, size - values.shape[-1]))


def _is_even(path: Path, copies: Tensor, sums_too: bool) -> bool:
    """Whether the copies agree in their logits and their gradients' factors, to the last bit."""
    logits, backward = path.forward(copies.contiguous(), seed=0)
    if not torch.is_grad_enabled():
        return _are_alike(logits.T)
    gradients = backward(logits[:, :1].cos().expand_as(logits).contiguous())
    assert isinstance(gradients, Pieces)
    tensors = [tensor for piece in gradients.pieces for tensor in piece.tensors]
    if not all(map(_are_alike, (logits.T, gradients.norms, *tensors))):
        return False
    if not sums_too:
        return True
    scales = 1 / (1 + gradients.norms)
    first = gradients.sum(_filled(scales[:1], len(scales)))
    return torch.equal(gradients.sum(scales), len(scales) * first)


def _are_alike(rows: Tensor) -> bool:
    return bool(((rows == rows[:1]) | (rows.isnan() & rows[:1].isnan())).all())
