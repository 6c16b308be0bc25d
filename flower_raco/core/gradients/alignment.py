"""Memory layouts in which a kernel rounds every record of a batch alike.

Some kernels add a row's first entries one by one, up to an aligned address, and the rest in vector
registers. MKL's narrow matrix products and CUDA's reductions do. If the length of a row is not a
multiple of the alignment, the order of the additions then changes from one record to the next.

So such rows are padded with zeros, and every record starts at an aligned address. `probe` checks
the result on the installed kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from flower_raco.core.gradients import kernels

_ENTRIES = 16
"""The multiple to which rows are padded. It fills the widest vector register with floats."""


def padded_rows(values: Tensor) -> Tensor:
    """Return a contiguous tensor whose rows are aligned, by appending zeros along the last axis.

    Args:
        values: Any tensor. It is returned as it is if it has that layout already.
    """
    missing = -values.shape[-1] % _ENTRIES
    return (functional.pad(values, (0, missing)) if missing else values).contiguous()


def aligned_records(values: Tensor) -> Tensor:
    """Return a tensor with the same shape and values, in which each record's start is aligned.

    Args:
        values: A tensor whose first axis runs over the records.
    """
    if values.stride(0) % _ENTRIES == 0:
        return values
    rows = values.reshape(len(values), -1)
    return padded_rows(rows)[:, : rows.shape[1]].view(values.shape)


def for_reducing(values: Tensor) -> Tensor:
    """Return a tensor whose sums and norms within each record round alike for all records.

    Args:
        values: A tensor whose first axis runs over the records. A CPU's reductions ignore the
            alignment, so only a tensor on a GPU may be copied.
    """
    return values if values.is_cpu else aligned_records(values)


def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` on aligned rows, in the forward and the backward pass.

    Args:
        input: The layer's inputs, with the features along the last axis.
        weight: The weights, with shape (outputs, features).
        bias: One bias for each output, or None.

    Returns:
        The layer's outputs. They may be a view of a wider tensor.
    """
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return functional.linear(input, weight, bias)
    outputs, features = weight.shape
    if outputs % _ENTRIES or features % _ENTRIES:
        weight = functional.pad(weight, (0, -features % _ENTRIES, 0, -outputs % _ENTRIES))
    bias = None if bias is None else padded_rows(bias)
    result = kernels.linear(padded_rows(input), weight, bias)
    return result[..., :outputs] if outputs % _ENTRIES else result


def product(input: Tensor, other: Tensor) -> Tensor:
    """Compute `torch.matmul` on aligned rows, if both arguments are matrices or stacks of them.

    Args:
        input: The left factor.
        other: The right factor.

    Returns:
        The product. It may be a view of a wider tensor.
    """
    if min(input.ndim, other.ndim) < 2 or not any(n % _ENTRIES for n in other.shape[-2:]):
        return torch.matmul(input, other)
    inner, columns = other.shape[-2:]
    padded = functional.pad(other, (0, -columns % _ENTRIES, 0, -inner % _ENTRIES))
    return torch.matmul(padded_rows(input), padded)[..., :columns]


def attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """Compute `torch.nn.functional.scaled_dot_product_attention` on aligned rows.

    Args:
        query: The queries, with each head's features along the last axis.
        key: The keys, likewise.
        value: The values, likewise.
        *more: The further positional arguments of torch's function.
        **options: Its keyword arguments.

    Returns:
        The result of torch's function, which zeros in the padding do not change.
    """
    if not (query.shape[-1] % _ENTRIES or value.shape[-1] % _ENTRIES):
        return functional.scaled_dot_product_attention(query, key, value, *more, **options)
    if options.get("scale") is None:
        options["scale"] = 1 / math.sqrt(query.shape[-1])
    padded = padded_rows(query), padded_rows(key), padded_rows(value)
    result = functional.scaled_dot_product_attention(*padded, *more, **options)
    return result[..., : value.shape[-1]]


def summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.mT @ right`, computed so that every record's matrices are aligned.

    Args:
        left: The left factors, with shape (records, positions, rows).
        right: The right factors, with shape (records, positions, columns).

    Returns:
        Each record's sum over the positions, with shape (records, rows * columns).
    """
    rows, columns = left.shape[2], right.shape[2]
    right = padded_rows(right) if rows * columns % _ENTRIES else aligned_records(right)
    return (aligned_records(left).mT @ right)[..., :columns].flatten(1)


REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys([torch.ops.aten.linear, functional.linear], dense),
    **dict.fromkeys([torch.ops.aten.matmul, torch.ops.aten.bmm, Tensor.matmul], product),
    torch.ops.aten.scaled_dot_product_attention: attention,
    functional.scaled_dot_product_attention: attention,
}
"""For some of torch's functions and traced operations, an equivalent that aligns its rows."""


class Aligned(TorchFunctionMode):
    """A context in which a network's own code calls the `REPLACEMENTS` of torch's functions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in REPLACEMENTS:
            return func(*args, **(kwargs or {}))
        return REPLACEMENTS[func](*args, **(kwargs or {})).contiguous()  # It may be viewed next.
