"""Summing rows in the space of a broadcast's basis, without ever multiplying a row by it.

A row times a basis has no zeros. So a site takes only each row's norm in that space, sums the rows
as they are, and applies the basis to the sum. Whatever the basis, one person moves the result by no
more than the norms of their terms add up to:

1. A term is size * x, for a row x and a size that is cut towards zero. Under the basis its norm is
   at most |size| * norm, since `Basis.norms` errs only upwards.
2. The terms are whole numbers, kept as two digits, and their sum over all the rows is exact.
3. `Basis.applied` multiplies that sum's digits exactly, and rounds only in adding up the products.
   With fewer than 2**30 people, that moves the result by under 2**-21 of a sensitivity. Its cut to
   whole units moves it by under 2**-20, as no sum has 2**23 coordinates.
4. `_ROOM` shortens every term by more than those can come to on two neighbouring data sets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_raco import exact
from flower_raco.arrays import Floats, Ints, Placed, namespace
from flower_raco.data.rows import Rows

DIGIT_BITS = exact.BITS // 2
"""The bits of a summed row's features, and of each of a size's two digits.

Their product is then no larger than any other statistic's term.
"""
_ROOM = 1 - 2.0**-18
"""The factor on every term that leaves room within the sensitivity for the rounding of the sum."""
_FLOOR_BITS = 14
"""How many powers of two a norm may lie below the largest L1 norm of the basis's columns.

A size is at most one over a norm, so this bounds it. A basis of width 2,000 with eigenvalues from
0.1 to 32 spans a factor of at most 320 * sqrt(2000), which is less, so it never meets the floor.
"""
_DOUBT = 2.0**-50
"""Eight times the rounding of a double: twice what each feature can add to a norm's error."""


class Basis:
    """The space in which rows are clipped. This base class is the features' own space."""

    floor = 1.0
    """The least norm that a row is taken to have, which is a power of two."""

    def norms(self, rows: Rows) -> Placed:
        """A bound on each row's norm in this space, which depends on that row alone.

        The rows' features must be whole multiples of 2**-DIGIT_BITS.
        """
        return rows.lengths().clip(min=self.floor)

    def applied(self, total: Ints) -> Ints:
        """A total of `Whitened.sum`s, taken into this space, in whole `exact.UNIT`s."""
        high, low = total
        whole: Ints = high + (low >> DIGIT_BITS)
        return whole


class MatrixBasis(Basis):
    """The space of the rows times a matrix."""

    def __init__(self, matrix: Floats, place: Callable[[Floats], Placed]) -> None:
        rounded = exact.coefficients(matrix.T).T
        _, exponent = math.frexp(np.abs(rounded).sum(axis=0).max())
        self.floor = math.ldexp(0.5, exponent - _FLOOR_BITS)
        # In units of the floor, a huge or a tiny matrix is like any other.
        self._matrix, self._place = rounded / self.floor, place

    def norms(self, rows: Rows) -> Placed:
        if len(rows.places):
            norms = namespace(rows.numbers).sqrt(self._squares(rows))
        else:
            norms = exact.lengths(self._placed.T @ rows.dense().T)
        return norms.clip(min=1) * self.floor

    def applied(self, total: Ints) -> Ints:
        whole, bits = super().applied(total), exact.FEATURE_BITS
        mask, fraction = (1 << bits) - 1, total[1] & ((1 << DIGIT_BITS) - 1)

        def times(digit: Ints) -> Floats:
            return digit.reshape(-1, len(self._matrix)).astype(np.float64) @ self._matrix

        # From the top down, each partial sum is close to the result, so no rounding is amplified.
        result = times(whole >> 2 * bits)
        for digit in (whole >> bits) & mask, whole & mask:
            result = result * 2.0**bits + times(digit)
        result += times(fraction) * 2.0**-DIGIT_BITS
        return result.astype(np.int64).reshape(whole.shape)

    def _squares(self, rows: Rows) -> Placed:
        """A bound on x G xT for each row x, where G is the matrix times its transpose.

        This takes a time that follows the features which a row keeps. Its terms may cancel, so it
        adds all that their rounding could have lost.
        """
        xp, gram, values = namespace(rows.numbers), self._gram, rows.all_values()
        # A number meets each entry twice. In two pieces, G's products are exact and lose nothing.
        of_numbers = 2 * self._gram_on_host[numbers_at := rows.numbers_at.tolist()]
        of_numbers[:, numbers_at] /= 2
        first = exact.coefficients(of_numbers, DIGIT_BITS)
        second = exact.coefficients(of_numbers - first, DIGIT_BITS)
        products = rows.times(self._place(first)) + rows.times(self._place(second))
        squares = exact.ordered_sum(products * rows.numbers.T)
        for at, places in enumerate(rows.places):
            terms = gram[places, rows.places[: at + 1]] * values[: at + 1]
            terms[at] /= 2
            squares += 2 * values[at] * exact.ordered_sum(terms)
        spans = xp.abs(rows.numbers).sum(1) + xp.abs(values).sum(0)
        largest = float(self._gram_on_host.diagonal().max())
        return squares + _DOUBT * (rows.width + 3) * largest * spans * spans

    @cached_property
    def _placed(self) -> Placed:
        return self._place(self._matrix)

    @cached_property
    def _gram_on_host(self) -> Floats:
        return self._matrix @ self._matrix.T

    @cached_property
    def _gram(self) -> Placed:
        return self._place(self._gram_on_host)


@dataclass(frozen=True, eq=False)
class Whitened:
    """Rows whose features are whole multiples of 2**-DIGIT_BITS, and their norms under a basis."""

    rows: Rows
    norms: Placed
    basis: Basis

    def __getitem__(self, rows: Placed) -> "Whitened":
        return Whitened(self.rows[rows], self.norms[rows], self.basis)

    def sum(self, sizes: Placed, strata: Placed | None = None, count: int = 1) -> Placed:
        """For each row of sizes, the exact sum of size * row in each of `count` strata.

        No size may exceed 1 / norm. The result is for `Basis.applied`, and is a high and a low
        digit, as (2, rows of sizes, count, width).
        """
        xp, (rest, ones), base = namespace(sizes), self.rows.parted(), 2.0**DIGIT_BITS
        whole = exact.cut(sizes * (_ROOM * self.basis.floor), exact.BITS)
        high = xp.trunc(whole / base) * base
        total = rest.sum(xp.concatenate([high, (whole - high) * base]), strata, count)
        if len(ones.places):  # Their terms are whole already, and need no low digit.
            total[: len(sizes)] += ones.sum(whole, strata, count)
        return total.reshape(2, len(sizes), count, -1)
