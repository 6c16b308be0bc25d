"""A network's per-record gradients, as one piece for each parameter.

The server chooses the parameters, so a norm must stay an upper bound even where single precision
rounds, underflows or cancels. Each record's terms are cut to whole units, so their sum is exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from flower_raco import exact

_BLOCK = 2**10
"""The most squares that are added in a network's own precision."""
_ROOM = 1 + 2.0**-14
"""The factor by which a norm is raised, so that it stays an upper bound.

It is twice what a sum of `_BLOCK` squares can lose of a norm in single precision. The rest covers
the scaling.
"""
_ENTRIES_AT_ONCE = 2**17
"""How many terms are worked on at a time, so that they stay in the processor's cache."""


@dataclass(frozen=True)
class Whole:
    """One parameter's per-record gradients in full, as (records, entries)."""

    values: Tensor
    arrange: Callable[[Tensor], Tensor] = torch.flatten
    """Puts a sum's entries into the parameter's own order."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    @property
    def norms(self) -> Tensor:
        return _norms(self.values)

    def sum(self, scales: Tensor) -> Tensor:
        entries = self.values.shape[1]
        return self.arrange(_sum_of_terms(lambda some: self.values[some], entries, scales))

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, values=change(self.values))


@dataclass(frozen=True)
class Factored:
    """One parameter's per-record gradients, each a sum of outer products over positions.

    Both factors are laid out as (records, positions, width).
    """

    outputs: Tensor
    inputs: Tensor
    arrange: Callable[[Tensor], Tensor] = torch.flatten

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.outputs, self.inputs

    @property
    def norms(self) -> Tensor:
        """An upper bound on each record's norm, which allows for rounding and cancelling."""
        terms = self._lengths[0] * self._lengths[1]
        if (positions := self.inputs.shape[1]) == 1:
            return terms[:, 0]
        outputs, inputs = self.outputs.double(), self.inputs.double()
        squares = ((outputs @ outputs.mT) * (inputs @ inputs.mT)).sum((1, 2))
        # Where the positions cancel, what is left is rounding: of the products, and of the squares.
        added = outputs.shape[2] + inputs.shape[2] + positions**2
        rounding = positions * torch.finfo(torch.float32).eps + math.sqrt(added * 2.0**-52)
        return _ROOM * squares.abs().sqrt() + rounding * terms.sum(1)

    def sum(self, scales: Tensor) -> Tensor:
        (_, positions, rows), columns = self.outputs.shape, self.inputs.shape[2]
        if positions == 1:
            return self.arrange(self._sum_of_products(scales))

        def gradients(some: slice) -> Tensor:
            return (self.outputs[some].mT @ self.inputs[some]).flatten(1)

        return self.arrange(_sum_of_terms(gradients, rows * columns, scales))

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, outputs=change(self.outputs), inputs=change(self.inputs))

    @cached_property
    def _lengths(self) -> tuple[Tensor, Tensor]:
        return _norms(self.outputs), _norms(self.inputs)

    def _sum_of_products(self, scales: Tensor) -> Tensor:
        """The exact sum of the scaled outer products, for a single position.

        Each factor gets the root of its term's length and half of the bits, and is cut towards
        zero.
        """
        roots = (scales[:, None] * self._lengths[0] * self._lengths[1] * 2.0**exact.BITS).sqrt()
        stretches = [(roots / each).to(self.inputs.dtype) for each in self._lengths]
        total = roots.new_zeros(self.outputs.shape[2], self.inputs.shape[2])
        for some in _blocks(len(roots), min(sum(total.shape), _ENTRIES_AT_ONCE // 256), roots):
            left, right = (
                (factor[some, 0] * stretch[some]).trunc_().double()
                for factor, stretch in zip(self.tensors, stretches, strict=True)
            )
            total.addmm_(left.T, right)
        return total


Piece = Whole | Factored


def outer_products(
    outputs: Tensor, inputs: Tensor, arrange: Callable[[Tensor], Tensor] = torch.flatten
) -> Piece:
    """Each record's sum of outer products, left as factors where those are much smaller."""
    (positions, rows), columns = outputs.shape[1:], inputs.shape[2]
    if positions == 1 or 4 * positions * (rows + columns) <= rows * columns:
        return Factored(outputs, inputs, arrange)
    return Whole((outputs.mT @ inputs).flatten(1), arrange)


class Pieces:
    """A network's per-record gradients. A record whose norm is not finite adds zero."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        norms = exact.lengths(torch.stack([piece.norms for piece in pieces]))
        # A gradient this long could overflow as it is formed, so its record is left out.
        longest = math.sqrt(torch.finfo(pieces[0].tensors[0].dtype).max)
        self.norms = torch.where(norms < longest, norms, torch.nan)

    def sum(self, scales: Tensor) -> Tensor:
        pieces = self.pieces
        if not (finite := self.norms.isfinite()).all():  # A scale of zero would leave NaN as it is.

            def zeroed(rows: Tensor) -> Tensor:
                return torch.where(finite.view(-1, *[1] * (rows.ndim - 1)), rows, 0)

            pieces, scales = [piece.changed(zeroed) for piece in pieces], zeroed(scales)
        return torch.cat([piece.sum(scales).flatten() for piece in pieces])


def _sum_of_terms(gradients: Callable[[slice], Tensor], entries: int, scales: Tensor) -> Tensor:
    """The exact sum of scale * gradient, with each record's terms cut to whole units.

    `gradients` gives those of some records, as (records, entries).
    """
    total, stretches = scales.new_zeros(entries), scales[:, None] * 2.0**exact.BITS
    for some in _blocks(len(scales), entries, scales):
        each = gradients(some)
        terms = (each * stretches[some].to(each.dtype)).trunc_()
        total += terms[0] if len(terms) == 1 else terms.sum(0, dtype=torch.float64)
    return total


def _blocks(records: int, entries: int, like: Tensor) -> list[slice]:
    """Slices that each take a power of two of the records. A GPU gains nothing from small ones."""
    room = _ENTRIES_AT_ONCE if like.is_cpu else _ENTRIES_AT_ONCE**2 // 2**8
    size = 2 ** max(room // entries, 1).bit_length() // 2
    return [slice(at, at + size) for at in range(0, records, size)]


def _norms(rows: Tensor) -> Tensor:
    """Upper bounds on the L2 norms along the last axis, in double precision."""
    width = rows.shape[-1]
    whole = (width - 1) // _BLOCK * _BLOCK
    norms: Tensor = torch.linalg.vector_norm(rows[..., whole:], dim=-1).double()
    if whole:
        blocks = torch.linalg.vector_norm(rows[..., :whole].unfold(-1, _BLOCK, _BLOCK), dim=-1)
        norms = (norms.square() + blocks.double().square().sum(-1)).sqrt()
    # Squares that are too small to be represented could add up to this much.
    return _ROOM * norms + math.sqrt(width * torch.finfo(rows.dtype).tiny)
