"""A network's per-record gradients, as one piece for each parameter.

The server chooses the parameters, so a norm must stay an upper bound even where single precision
underflows or cancels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

_CANCELLED = 1e-2
"""A gradient counts as at least this share of its terms' total length, far above its rounding."""


@dataclass(frozen=True)
class Whole:
    """The gradients themselves, as (records, entries)."""

    values: Tensor
    arrange: Callable[[Tensor], Tensor] = torch.flatten
    """Puts a sum's entries into the parameter's own order."""

    def norms(self) -> Tensor:
        return _norms(self.values)

    def sum(self, scales: Tensor) -> Tensor:
        return self.arrange(scales @ self.values)

    def of(self, records: Tensor) -> Self:
        return replace(self, values=self.values[records])


@dataclass(frozen=True)
class Factored:
    """Sums over positions of outer products, with both factors as (records, positions, width)."""

    outputs: Tensor
    inputs: Tensor
    arrange: Callable[[Tensor], Tensor] = torch.flatten

    def norms(self) -> Tensor:
        terms = _norms(self.outputs) * _norms(self.inputs)
        if self.inputs.shape[1] == 1:
            return terms[:, 0]
        outputs, inputs = self.outputs.double(), self.inputs.double()
        squares = ((outputs @ outputs.mT) * (inputs @ inputs.mT)).sum((1, 2))
        return torch.maximum(squares.abs().sqrt(), _CANCELLED * terms.sum(1)).to(terms.dtype)

    def sum(self, scales: Tensor) -> Tensor:
        total = self.outputs.new_zeros(self.outputs.shape[2], self.inputs.shape[2])
        factors = self.outputs, self.inputs, scales[:, None, None]
        # The narrower factor is scaled, and half of it at a time, so that its copy stays small.
        for outputs, inputs, each in zip(*(factor.chunk(2) for factor in factors), strict=True):
            if outputs.shape[2] <= inputs.shape[2]:
                total.addmm_((outputs * each).flatten(0, 1).T, inputs.flatten(0, 1))
            else:
                total.addmm_(outputs.flatten(0, 1).T, (inputs * each).flatten(0, 1))
        return self.arrange(total)

    def of(self, records: Tensor) -> Self:
        return replace(self, outputs=self.outputs[records], inputs=self.inputs[records])


Piece = Whole | Factored


def outer_products(
    outputs: Tensor, inputs: Tensor, arrange: Callable[[Tensor], Tensor] = torch.flatten
) -> Piece:
    """Left as factors where those are much smaller than the gradients."""
    (positions, rows), columns = outputs.shape[1:], inputs.shape[2]
    if positions == 1 or 4 * positions * (rows + columns) <= rows * columns:
        return Factored(outputs, inputs, arrange)
    return Whole((outputs.mT @ inputs).flatten(1), arrange)


class Pieces:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        each = torch.stack([piece.norms() for piece in pieces])
        self.pieces, self._dtype = pieces, each.dtype
        # A square that overflows leaves its record out, so that no scale is too small to be exact.
        self.norms = each.square().sum(0).sqrt().double().nan_to_num(torch.nan, torch.nan)

    def sum(self, scales: Tensor) -> Tensor:
        pieces = self.pieces
        if not (finite := self.norms.isfinite()).all():  # A scale of zero would leave NaN as it is.
            pieces, scales = [piece.of(finite) for piece in pieces], scales[finite]
        scales = scales.to(self._dtype)
        return torch.cat([piece.sum(scales).flatten() for piece in pieces])


def _norms(rows: Tensor) -> Tensor:
    """Along the last axis, with room for the squares that are too small to be represented."""
    lost = math.sqrt(rows.shape[-1] * torch.finfo(rows.dtype).tiny)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1).add_(lost)
    return norms
