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

from flower_raco.core.base import exact

_BLOCK = 2**10
"""The most squares that are added in a network's own precision."""
_ROOM = 1 + 2.0**-14
"""The factor by which a norm is raised, so that it stays an upper bound.

It is twice what a sum of `_BLOCK` squares can lose of a norm in single precision. The rest covers
the scaling.
"""
_ENTRIES_AT_ONCE = 2**18
"""How many terms are worked on at a time, so that they stay in the processor's cache."""
_ENTRIES_AT_ONCE_ON_A_GPU = 2**26
_MOST_DOUBT = 2.0**-6
"""The limit on positions times widths times the precision, past which norms take double precision.

Below it, allowing for rounding raises the norm of unrelated positions by under 0.4%.
"""
_TERM_BITS = 26
"""The bits to which a term is cut. Casting to 32-bit integers is the fastest way to cut."""
_TERMS_IN_32_BITS = 2 ** (31 - _TERM_BITS)
"""How many terms add up in 32 bits with no overflow, since each is below 1."""
_UNITS_OF_A_TERM = 2 ** (exact.BITS - _TERM_BITS)

Arrange = Callable[[Tensor], Tensor]
"""Views a flat sum in the order of its parameter's own axes."""


@dataclass(frozen=True)
class Whole:
    """One parameter's per-record gradients in full, as (records, entries)."""

    values: Tensor
    arrange: Arrange = torch.flatten

    @property
    def entries(self) -> int:
        return self.values.shape[1]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    @property
    def norms(self) -> Tensor:
        return _norms(self.values)

    def add(self, scales: Tensor, total: Tensor) -> None:
        stretches = _stretches(scales, self.values)[:, None]
        _add_terms(lambda some: self.values[some] * stretches[some], len(scales), self, total)

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, values=change(self.values))


@dataclass(frozen=True)
class Looked:
    """The per-record gradients of an embedding's table, as the few rows that are not zero."""

    values: Tensor
    """The rows, as (records, positions, width). Of a record's that share a place, one counts."""
    places: Tensor
    """Where each row lies in the table, as (records, positions)."""
    table_rows: int

    @property
    def entries(self) -> int:
        return self.table_rows * self.values.shape[2]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    @property
    def norms(self) -> Tensor:
        return _norms(self.values.flatten(1))

    def add(self, scales: Tensor, total: Tensor) -> None:
        terms = (self.values * _stretches(scales, self.values)[:, None, None]).int()
        units = terms.flatten(0, 1).long().mul_(_UNITS_OF_A_TERM)
        total.view(self.table_rows, -1).index_add_(0, self.places.flatten(), units)

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, values=change(self.values))


@dataclass(frozen=True)
class Outer:
    """The per-record gradients of a dense layer's weight, each one outer product.

    Both factors are laid out as (records, width).
    """

    outputs: Tensor
    inputs: Tensor
    arrange: Arrange = torch.flatten
    has_bias: bool = False
    """Whether the layer's bias follows in the same piece, as the weight of one more input of 1."""

    @property
    def entries(self) -> int:
        return self.outputs.shape[1] * (self.inputs.shape[1] + self.has_bias)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.outputs, self.inputs

    @property
    def norms(self) -> Tensor:
        return self._lengths[0] * self._lengths[1]

    def add(self, scales: Tensor, total: Tensor) -> None:
        """Each factor gets the root of its term's length and half of the bits, and is then cut."""
        roots = (scales * self.norms * 2.0**exact.BITS).sqrt()
        stretches = [(roots / each).to(self.inputs.dtype) for each in self._lengths]
        left, right = (
            (factor * stretch[:, None]).int().double()
            for factor, stretch in zip(self.tensors, stretches, strict=True)
        )
        # Two products of half the records each are faster than one.
        halves = math.gcd(len(left), 2), len(left) // math.gcd(len(left), 2), -1
        products = (left.reshape(halves).mT @ right.reshape(halves)).sum(0)
        _add(total[: products.numel()], self.arrange(products).long())
        if self.has_bias:
            _add(total[products.numel() :], (stretches[1].trunc().double() @ left).long())

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, outputs=change(self.outputs), inputs=change(self.inputs))

    @cached_property
    def _lengths(self) -> tuple[Tensor, Tensor]:
        lengths = _norms(self.inputs)
        return _norms(self.outputs), (
            lengths * lengths + _ROOM**2
        ).sqrt() if self.has_bias else lengths


@dataclass(frozen=True)
class Factored:
    """One parameter's per-record gradients, each a sum of outer products over positions.

    Both factors are laid out as (records, positions, width).
    """

    outputs: Tensor
    inputs: Tensor
    arrange: Arrange = torch.flatten

    @property
    def entries(self) -> int:
        return self.outputs.shape[2] * self.inputs.shape[2]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.outputs, self.inputs

    @property
    def norms(self) -> Tensor:
        return _norms_by_products(self.outputs, self.inputs)

    def add(self, scales: Tensor, total: Tensor) -> None:
        stretches = _stretches(scales, self.inputs)[:, None, None]

        def terms(some: slice) -> Tensor:
            outputs, inputs = self.outputs[some], self.inputs[some]
            if outputs.shape[2] < inputs.shape[2]:
                return ((outputs * stretches[some]).mT @ inputs).flatten(1)
            return (outputs.mT @ (inputs * stretches[some])).flatten(1)

        _add_terms(terms, len(scales), self, total)

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, outputs=change(self.outputs), inputs=change(self.inputs))


Piece = Whole | Looked | Outer | Factored


def outer_products(outputs: Tensor, inputs: Tensor, arrange: Arrange = torch.flatten) -> Piece:
    """Each record's sum of outer products, left as factors where those are much smaller."""
    (positions, rows), columns = outputs.shape[1:], inputs.shape[2]
    if positions == 1:
        return Outer(outputs[:, 0], inputs[:, 0], arrange)
    if 2 * positions * (rows + columns) <= rows * columns:
        return Factored(outputs, inputs, arrange)
    return Whole((outputs.mT @ inputs).flatten(1), arrange)


def with_biases(pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces, with each bias joined to the `Outer` before it, whose very outputs it is."""
    joined: list[Piece] = []
    for piece in pieces:
        last = joined[-1] if joined else None
        is_open = isinstance(last, Outer) and not last.has_bias and isinstance(piece, Whole)
        if is_open and isinstance(last, Outer) and last.outputs.is_set_to(piece.tensors[0]):
            joined[-1] = replace(last, has_bias=True)
        else:
            joined.append(piece)
    return joined


class ParameterGradients:
    """A network's per-record gradients. A record whose norm is not finite adds zero."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        # Leaving a record out copies a piece. Another layout would then round the others anew.
        self.pieces = pieces = [piece.changed(Tensor.contiguous) for piece in pieces]
        norms = exact.lengths(torch.stack([piece.norms for piece in pieces]))
        # A gradient this long could overflow as it is formed, so its record is left out.
        longest = math.sqrt(torch.finfo(pieces[0].tensors[0].dtype).max)
        self.norms = torch.where(norms < longest, norms, torch.nan)

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        pieces, sizes = self.pieces, [piece.entries for piece in self.pieces]
        if not (finite := self.norms.isfinite()).all():  # A scale of zero would leave NaN as it is.

            def zeroed(rows: Tensor) -> Tensor:
                return rows.clone().masked_fill_(~finite.view(-1, *[1] * (rows.ndim - 1)), 0)

            pieces, scales = [piece.changed(zeroed) for piece in pieces], zeroed(scales)
        total = scales.new_zeros(sum(sizes), dtype=torch.int64) if onto is None else onto
        for piece, span in zip(pieces, total.split_with_sizes(sizes), strict=True):
            piece.add(scales, span)
        return total


def _stretches(scales: Tensor, like: Tensor) -> Tensor:
    """The factors that scale each record's gradient, and count it in terms of `_TERM_BITS`."""
    return (scales * 2.0**_TERM_BITS).to(like.dtype)


def _add_terms(
    terms: Callable[[slice], Tensor], records: int, piece: Whole | Factored, total: Tensor
) -> None:
    """Cut each record's terms towards zero, and add them to the total exactly.

    `terms` gives those of some records, stretched, as (records, entries).
    """
    room = _ENTRIES_AT_ONCE if total.is_cpu else _ENTRIES_AT_ONCE_ON_A_GPU
    step = 2 ** max(room // piece.entries, 2).bit_length() // 2
    for start in range(0, records, max(step, _TERMS_IN_32_BITS)):
        whole = terms(slice(start, start + step)).int()
        for at in range(start + step, min(start + _TERMS_IN_32_BITS, records), step):
            more = terms(slice(at, at + step)).int()
            whole[: len(more)] += more
        few = math.gcd(len(whole), _TERMS_IN_32_BITS)
        sums = whole.reshape(-1, few, piece.entries).sum(1, dtype=torch.int32) if few > 1 else whole
        _add(total, piece.arrange(sums.sum(0) if len(sums) > 1 else sums[0]), _UNITS_OF_A_TERM)


def _add(total: Tensor, arranged: Tensor, units: int = 1) -> None:
    total.view(arranged.shape).add_(arranged, alpha=units)


def _norms_by_products(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Upper bounds on the norms of sums of outer products, which are never formed.

    A squared norm is the sum, over pairs of positions, of their outputs' dot product times their
    inputs'. Where the positions cancel, what is left is rounding. So the most that rounding could
    have lost is added: of those dot products, and of the gradient itself once it is formed.
    """
    positions, widths = inputs.shape[1], outputs.shape[2] + inputs.shape[2]
    own = torch.finfo(inputs.dtype)
    if positions * widths * own.eps > _MOST_DOUBT:
        outputs, inputs = outputs.double(), inputs.double()
    products = [(factor @ factor.mT).double() for factor in (outputs, inputs)]
    doubt = (widths + 2) * torch.finfo(inputs.dtype).eps / 2 * _ROOM + positions**2 * 2.0**-52
    # With the floor, `doubt` also covers products that are too small to be represented. And since
    # no factor counts as shorter, the other cannot overflow when it is scaled by 1 / norm.
    floor = math.sqrt(2 * own.tiny / own.eps)
    lengths = [each.diagonal(dim1=1, dim2=2).sqrt() + floor for each in products]
    terms = (1 + 2 * doubt) * (lengths[0] * lengths[1]).sum(1)
    squares = (products[0] * products[1]).sum((1, 2)).abs() + doubt * terms**2
    in_forming = positions * torch.finfo(torch.float32).eps * terms
    return _ROOM * squares.sqrt() + in_forming + math.sqrt(own.tiny)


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
