"""Exact sums of the outer products of records' rows of 16-bit integers.

Double precision holds such a sum exactly on any device. Some CPUs multiply bytes many times as
fast. There, each integer is split into two one-byte digits, and the digits are multiplied. Both
ways give the same sum.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

LARGEST = 30_000
"""The largest magnitude of an integer. Its high digit is then at most 117."""

_BASE = 256
_MOST_IN_BYTES = 512
"""The most records in one product of digits. The sums in `_in_bytes` then fit in 32 bits."""
_FEWEST_IN_BYTES, _NARROWEST_IN_BYTES = 256, 64
"""With fewer records or narrower rows, joining the digits' products costs more than they save."""
_CHUNK_ENTRIES = 2**16
"""About how many integers a CPU holds in double precision at a time."""
_FEWEST_IN_CHUNK = 256
"""The fewest records in such a chunk. A matrix product over fewer would wait for memory."""

Summands = Iterator[tuple[Tensor, int]]
"""Integer matrices, each with a multiplier. The sum of their multiples is the result."""


def summed_products(left: Tensor, right: Tensor) -> Summands:
    """Compute `left.T @ right` exactly. The way depends on the shapes, and not on the values.

    Args:
        left: An int16 tensor of shape (records, rows), with no magnitude above `LARGEST`.
        right: Likewise, with shape (records, columns).

    Returns:
        Matrices of shape (rows, columns), with their multipliers.
    """
    if not (left.is_cpu and _has_fast_bytes() and _suits_bytes(left, right)):
        yield from _in_double_precision(left, right)
        return
    for pair in _chunks(left, right, _MOST_IN_BYTES):
        is_exact = _bytes_are_exact(*pair[0].shape, pair[1].shape[1])
        yield from (_in_bytes if is_exact else _in_double_precision)(*pair)


def _chunks(left: Tensor, right: Tensor, records: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(torch.split(left, records), torch.split(right, records), strict=True)


def _suits_bytes(left: Tensor, right: Tensor) -> bool:
    narrowest = min(left.shape[1], right.shape[1])
    return len(left) >= _FEWEST_IN_BYTES and narrowest >= _NARROWEST_IN_BYTES


def _has_fast_bytes() -> bool:
    """Return whether torch multiplies bytes with oneDNN here. Otherwise it uses a slow loop."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni") and torch.backends.mkldnn.enabled)


@cache
def _bytes_are_exact(records: int, rows: int, columns: int) -> bool:
    """Test the product of digits at one shape, on synthetic integers whose digits are extreme.

    If oneDNN is held to older instructions, it adds pairs of products in 16 bits, which saturate.
    Half of the columns are constant, so that their sums are nearly as large as any can be.
    """
    digits = [(-116, -128), (-116, 127), (115, 127), (116, 127), (117, -128), (0, 1)]
    extremes = torch.tensor([_BASE * high + low for high, low in digits], dtype=torch.int16)
    generator = torch.Generator().manual_seed(0)

    def integers(width: int) -> Tensor:
        choices = torch.randint(len(extremes), (records, width), generator=generator, device="cpu")
        choices[:, ::2] = choices[0, ::2].clone()
        return extremes[choices]

    left, right = integers(rows), integers(columns)
    ((errors, _),) = _in_double_precision(left, right)
    for summand, multiplier in _in_bytes(left, right):
        errors.sub_(summand, alpha=multiplier)
    return not errors.any()


def _in_double_precision(left: Tensor, right: Tensor) -> Summands:
    rows, columns = left.shape[1], right.shape[1]
    step = max(_CHUNK_ENTRIES // (rows + columns), _FEWEST_IN_CHUNK)
    step = 2 ** (step - 1).bit_length() if left.is_cpu else len(left)
    sums = left.new_zeros(rows, columns, dtype=torch.float64)
    for some_left, some_right in _chunks(left, right, step):
        sums.addmm_(some_left.double().T, some_right.double())
    sums = sums.long()
    yield sums, 1


def _in_bytes(left: Tensor, right: Tensor) -> Summands:
    (left_high, left_low), (right_high, right_low) = _digits(left), _digits(right)
    upper = torch._int_mm(left_high.T, right_low)
    upper.add_(torch._int_mm(left_low.T, right_high))
    upper.add_(torch._int_mm(left_high.T, right_high), alpha=_BASE)
    lower = torch._int_mm(left_low.T, right_low)
    del left_high, left_low, right_high, right_low
    yield upper, _BASE
    yield lower, 1


def _digits(integers: Tensor) -> tuple[Tensor, Tensor]:
    """Write each integer as 256 * high + low, with both digits from -128 to 127.

    Casting an integer to int8 keeps its lowest byte, which is the low digit.
    """
    high = integers.add(_BASE // 2).bitwise_right_shift_(8)
    return high.to(torch.int8), integers.to(torch.int8)
