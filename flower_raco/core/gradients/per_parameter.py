"""A network's per-record gradients, stored for each parameter in whichever form is cheapest.

The coordinator chooses the parameters. A computed norm must therefore stay an upper bound even
where single precision rounds, underflows or cancels. Each record's scaled gradient is truncated to
fixed point before it is added, so that the sum is exact.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from flower_raco.core.base import exact
from flower_raco.core.gradients.alignment import (
    aligned_records,
    for_reducing,
    padded_rows,
    summed_outer_products,
)
from flower_raco.core.gradients.integer_products import LARGEST, summed_products

_BLOCK = 2**10
"""The most squares of a norm that are added in the network's precision. Blocks add up in double."""
_NORM_MARGIN = 1 + 2.0**-14
"""The factor by which a computed norm is raised, so that it stays an upper bound.

The excess over 1 is twice what a norm can lose when `_BLOCK` squares are added in single precision.
The other half of the excess covers the rounding when a gradient is scaled.
"""
_CHUNK_ENTRIES, _GPU_CHUNK_ENTRIES = 2**18, 2**26
"""How many gradient entries are processed at a time. On a CPU, this many stay in its cache."""
_UNITS_PER_PRODUCT = math.ceil(2**exact.BITS / LARGEST**2)
"""How many fixed-point units a product of 1 by 1 is worth, in the sum of an `OuterProduct`.

It is the least number at which no entry of a clipped gradient's factors exceeds `LARGEST`.
"""
_MAX_SINGLE_PRECISION_ERROR = 2.0**-6
"""If positions * widths * machine epsilon exceeds this, `_norms_by_products` uses double precision.

Below the limit, the allowance for rounding raises a norm by under 0.4%, if the gradients at a
sequence's positions are uncorrelated.
"""
_TERM_BITS = 26
"""The fractional bits that a scaled gradient entry keeps. Casting to int32 truncates fastest."""
_TERMS_IN_32_BITS = 2 ** (31 - _TERM_BITS)
"""How many truncated entries can be added in int32 without overflow, since each is below 1."""
_UNITS_PER_TERM = 2 ** (exact.BITS - _TERM_BITS)
"""The factor that converts a truncated entry to fixed-point units (`exact.UNIT`)."""

Arrange = Callable[[Tensor], Tensor]
"""A function that views a summed gradient with its axes in the order of the parameter's own."""


def _as_stored(sums: Tensor) -> Tensor:
    return sums


@dataclass(frozen=True)
class ParameterGradient(ABC):
    """One parameter's gradient for each record of a batch. Each subclass is a way to store it."""

    tensors: Sequence[Tensor]
    """The floating-point tensors that hold the gradients. Each has a row for every record."""
    arrange: Arrange = _as_stored
    """Reorders the entries of a sum, if they are not stored in the parameter's own order."""

    @property
    def entries(self) -> int:
        """The number of entries in one record's gradient."""
        return math.prod(tensor.shape[-1] for tensor in self.tensors)

    @property
    @abstractmethod
    def norms(self) -> Tensor:
        """An upper bound on the L2 norm of each record's gradient, in double precision."""

    @abstractmethod
    def add(self, scales: Tensor, total: Tensor) -> None:
        """Scale each record's gradient, truncate it to fixed point, and add it to a total.

        Args:
            scales: The factor for each record. It must not exceed 1 / that record's norm.
            total: This parameter's flat total in fixed-point units, which is changed in place.
        """

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy in which a function has been applied to each of `tensors`.

        Args:
            function: Makes each new tensor from the old one.
        """
        return replace(self, tensors=[function(tensor) for tensor in self.tensors])


class Full(ParameterGradient):
    """Gradients that are stored in full, as one tensor of shape (records, entries)."""

    @property
    def norms(self) -> Tensor:
        return _norms(*self.tensors)

    def add(self, scales: Tensor, total: Tensor) -> None:
        (values,) = self.tensors
        factors = _term_scales(scales, values)[:, None]
        _add_terms(lambda rows: values[rows] * factors[rows], self, total)


@dataclass(frozen=True, kw_only=True)
class TableRows(ParameterGradient):
    """Gradients of an embedding table, stored as the few rows that each record looks up.

    `tensors` holds one tensor, of shape (records, positions, width). If a record looks up the same
    row at several positions, all but one of those positions must hold zeros.
    """

    indices: Tensor
    """The table row that each position looks up, with shape (records, positions)."""
    table_rows: int
    """The number of rows in the whole table."""

    @property
    def entries(self) -> int:
        return self.table_rows * super().entries

    @property
    def norms(self) -> Tensor:
        return _norms(self.tensors[0].flatten(1))

    def add(self, scales: Tensor, total: Tensor) -> None:
        (values,) = self.tensors
        terms = _truncated(values * _term_scales(scales, values)[:, None, None])
        units = terms.flatten(0, 1).long().mul_(_UNITS_PER_TERM)
        total.view(self.table_rows, -1).index_add_(0, self.indices.flatten(), units)


@dataclass(frozen=True)
class OuterProduct(ParameterGradient):
    """Gradients of a dense layer's weight that are each one outer product.

    `tensors` holds the left and the right factor, with shape (records, width). In `add`, each
    factor is scaled to the square root of the scaled gradient's norm and truncated to 16-bit
    integers. A matrix product then gives the exact sum, and no record's gradient is ever formed.
    """

    has_bias: bool = False
    """Whether the layer's bias is included, as the weight of an extra input that is always 1."""

    @property
    def entries(self) -> int:
        return super().entries + self.has_bias * self.tensors[0].shape[1]

    @cached_property
    def norms(self) -> Tensor:
        return torch.mul(*self._factor_norms.unbind())

    def add(self, scales: Tensor, total: Tensor) -> None:
        (left, right), first_bias = self.tensors, super().entries
        roots = (scales * self.norms).mul_(2.0**exact.BITS / _UNITS_PER_PRODUCT).sqrt_()
        left_stretch, right_stretch = (roots / self._factor_norms).to(right.dtype).unsqueeze(2)
        columns = right.shape[1]
        left, right = (left * left_stretch).short(), (right * right_stretch).short()
        if self.has_bias:
            right = torch.cat([right, right_stretch.short()], 1)
        for sums, multiplier in summed_products(left, right):
            units = multiplier * _UNITS_PER_PRODUCT
            _add(total[:first_bias], self.arrange(sums[:, :columns]), units)
            if self.has_bias:
                _add(total[first_bias:], sums[:, columns:], units)

    @cached_property
    def _factor_norms(self) -> Tensor:
        left, right = map(_norms, self.tensors)
        right = (right * right).add_(_NORM_MARGIN**2).sqrt_() if self.has_bias else right
        return torch.stack([left, right])


class OuterProductSum(ParameterGradient):
    """Gradients that are each a sum of outer products, one for every position in a sequence.

    `tensors` holds the left and the right factors, with shape (records, positions, width).
    """

    @property
    def norms(self) -> Tensor:
        return _norms_by_products(*self.tensors)

    def add(self, scales: Tensor, total: Tensor) -> None:
        left, right = self.tensors
        factors = _term_scales(scales, right)[:, None, None]

        def terms(rows: slice) -> Tensor:
            if left.shape[2] < right.shape[2]:  # Scale whichever factor is smaller.
                return summed_outer_products(left[rows] * factors[rows], right[rows])
            return summed_outer_products(left[rows], right[rows] * factors[rows])

        _add_terms(terms, self, total)


class NetworkGradients:
    """The per-record gradients of all trained parameters. This implements `clipping.Gradients`.

    A record whose norm is not finite gets a norm of NaN, and adds zero to a sum.

    Args:
        parts: Each parameter's gradients, in the order of the flat parameter vector.
    """

    def __init__(self, parts: Sequence[ParameterGradient]) -> None:
        # Leaving a record out copies the tensors. If the copy had another memory layout, the other
        # records' numbers would round differently.
        self.parts = [part.mapped(Tensor.contiguous) for part in parts]
        norms = exact.lengths(torch.stack([part.norms for part in self.parts]))
        # A gradient with a larger norm could overflow while it is formed, so it is left out.
        largest = math.sqrt(torch.finfo(parts[0].tensors[0].dtype).max)
        self.norms = torch.where(norms < largest, norms, torch.nan)

    def sum(self, scales: Tensor, onto: Tensor | None = None) -> Tensor:
        """Return the exact sum of the scaled gradients, as a flat vector in fixed-point units.

        Args:
            scales: The factor for each record. It must not exceed 1 / that record's norm.
            onto: The result of an earlier call, to which this sum is added in place.
        """
        parts, is_bad = self.parts, self.norms.isnan()

        def zeroed(rows: Tensor) -> Tensor:
            return rows.clone().masked_fill_(is_bad.view(-1, *[1] * (rows.ndim - 1)), 0)

        if is_bad.any():  # A scale of zero is not enough, because zero times NaN is NaN.
            parts, scales = [part.mapped(zeroed) for part in parts], zeroed(scales)
        sizes = [part.entries for part in parts]
        total = _zeros(sum(sizes), scales) if onto is None else onto
        for part, span in zip(parts, total.split_with_sizes(sizes), strict=True):
            part.add(scales, span)
        return total


def outer_products(left: Tensor, right: Tensor, arrange: Arrange = _as_stored) -> ParameterGradient:
    """Store gradients that are each a sum of outer products over positions.

    Args:
        left: The left factors, with shape (records, positions, rows).
        right: The right factors, with shape (records, positions, columns).
        arrange: Reorders a sum's entries, if the parameter is not simply (rows, columns).

    Returns:
        The gradients, stored as their factors if there is one position, or if the factors take at
        most half as much memory as the full gradients. Otherwise they are stored in full.
    """
    (positions, rows), columns = left.shape[1:], right.shape[2]
    if positions == 1:
        return OuterProduct([left[:, 0], right[:, 0]], arrange)
    if 2 * positions * (rows + columns) <= rows * columns:
        return OuterProductSum([left, right], arrange)
    return Full([summed_outer_products(left, right)], arrange)


def join_biases(parts: Sequence[ParameterGradient]) -> list[ParameterGradient]:
    """Fold each dense layer's bias into the `OuterProduct` of its weight, which is cheaper.

    A bias is recognised because its gradient is the very tensor that is the weight's left factor.

    Args:
        parts: Each parameter's gradients, in the order of the flat parameter vector.

    Returns:
        The same gradients, in the same order, in fewer parts.
    """
    joined = [parts[0]]
    for part in parts[1:]:
        last = joined[-1]
        is_bias = isinstance(part, Full) and last.tensors[0].is_set_to(part.tensors[0])
        if is_bias and isinstance(last, OuterProduct) and not last.has_bias:
            joined[-1] = replace(last, has_bias=True)
        else:
            joined.append(part)
    return joined


def _term_scales(scales: Tensor, like: Tensor) -> Tensor:
    """Return the factors that apply `scales` and express the result in units of 2**-_TERM_BITS."""
    return (scales * 2.0**_TERM_BITS).to(like.dtype)


def _add_terms(terms: Callable[[slice], Tensor], part: ParameterGradient, total: Tensor) -> None:
    """Truncate each record's scaled gradient towards zero, and add it to the total exactly.

    `terms` computes the gradients of a slice of the records, multiplied by `_term_scales`, with
    shape (records, entries), in a new tensor. It is called on chunks that are small enough for
    the processor's cache.
    """
    records, entries = len(part.tensors[0]), part.entries
    chunk = _CHUNK_ENTRIES if total.is_cpu else _GPU_CHUNK_ENTRIES
    step = 2 ** max(chunk // entries, 2).bit_length() // 2
    for start in range(0, records, max(step, _TERMS_IN_32_BITS)):
        integers = _truncated(terms(slice(start, start + step)))
        for first in range(start + step, min(start + _TERMS_IN_32_BITS, records), step):
            more = _truncated(terms(slice(first, first + step)))
            integers[: len(more)] += more
        group = math.gcd(len(integers), _TERMS_IN_32_BITS)
        if group > 1:
            integers = integers.reshape(-1, group, entries).sum(1, dtype=torch.int32)
        summed = integers.sum(0) if len(integers) > 1 else integers[0]
        _add(total, part.arrange(summed), _UNITS_PER_TERM)


def _truncated(values: Tensor) -> Tensor:
    """Truncate a temporary tensor to int32. A CPU overwrites it, which spares the cache."""
    if values.is_cpu and values.dtype == torch.float32 and values.is_contiguous():
        return values.view(torch.int32).copy_(values)
    return values.int()


def _zeros(entries: int, like: Tensor) -> Tensor:
    """Return an int64 total. On a CPU, NumPy gets a long one's pages several times as fast."""
    if like.is_cpu:
        return torch.from_numpy(np.zeros(entries, np.int64))
    return like.new_zeros(entries, dtype=torch.int64)


def _add(total: Tensor, integers: Tensor, factor: int = 1) -> None:
    """Add `factor` times a tensor of any shape to a flat total, in place."""
    total.view(integers.shape).add_(integers, alpha=factor)


def _norms_by_products(left: Tensor, right: Tensor) -> Tensor:
    """Return an upper bound on the norm of each record's sum of outer products, without forming it.

    The squared norm is a sum over pairs of positions: the dot product of their left factors times
    that of their right factors. If the positions' gradients cancel, only rounding error is left. So
    the result includes the most that rounding could have lost, both in those dot products and in
    the gradient itself when it is formed later.
    """
    positions, widths = right.shape[1], left.shape[2] + right.shape[2]
    original = torch.finfo(right.dtype)
    if positions * widths * original.eps > _MAX_SINGLE_PRECISION_ERROR:
        left, right = left.double(), right.double()
    products = [(factor @ factor.mT).double() for factor in map(aligned_records, (left, right))]
    error = (widths + 2) * torch.finfo(right.dtype).eps / 2 * _NORM_MARGIN + positions**2 * 2.0**-52
    # With this floor, `error` also covers products that underflow. And because neither factor's
    # norm counts as less than the floor, the other cannot overflow when it is scaled by 1 / norm.
    floor = math.sqrt(2 * original.tiny / original.eps)
    lengths = [product.diagonal(dim1=1, dim2=2).sqrt() + floor for product in products]
    uncancelled = (1 + 2 * error) * padded_rows(lengths[0] * lengths[1]).sum(1)
    by_pair = padded_rows((products[0] * products[1]).flatten(1))
    squares = by_pair.sum(1).abs() + error * uncancelled**2
    forming_error = positions * torch.finfo(torch.float32).eps * uncancelled
    return _NORM_MARGIN * squares.sqrt() + forming_error + math.sqrt(original.tiny)


def _norms(rows: Tensor) -> Tensor:
    """Return an upper bound on the L2 norm of each row of a matrix, in double precision."""
    width, rows = rows.shape[1], for_reducing(rows)
    in_blocks = (width - 1) // _BLOCK * _BLOCK
    last_block = rows[:, in_blocks:] if in_blocks else rows
    norms: Tensor = torch.linalg.vector_norm(last_block, dim=1).double()
    if in_blocks:
        blocks = torch.linalg.vector_norm(rows[:, :in_blocks].unfold(1, _BLOCK, _BLOCK), dim=2)
        norms = (norms.square() + padded_rows(blocks.double().square()).sum(1)).sqrt()
    # The last term covers squares that underflow to zero.
    return norms.mul_(_NORM_MARGIN).add_(math.sqrt(width * torch.finfo(rows.dtype).tiny))
