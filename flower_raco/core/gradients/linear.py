"""Summing rows in the space in which they are clipped: the features' own, or that of a basis.

The closed form for linear models: a record's gradient is an outer product.

Every matrix product here is exact, so each record's numbers are its own to the last bit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Ints, Placed, added, namespace, take
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.records.rows import CompactRows

DIGIT_BITS = exact.BITS // 2
"""Under a basis, the bits of a summed row's features, and of each of a size's two digits.

Their product is then no larger than any other statistic's term.
"""
_DIRECTION_BITS = 14
_SIZE_BITS = exact.BITS - _DIRECTION_BITS
"""The bits of a term's norm. It gets more than the direction, since it may be far below 1."""
_ROOM = 1 - 2.0**-18
"""The factor on every term that leaves room within the sensitivity for the rounding of the sum."""
_FLOOR_BITS = 14
"""How many powers of two a norm may lie below the largest L1 norm of the basis's columns.

A size is at most one over a norm, so this bounds it. A basis of width 2,000 with eigenvalues from
0.1 to 32 spans a factor of at most 320 * sqrt(2000), which is less, so it never meets the floor.
"""
_DOUBT = 2.0**-50
"""Eight times the rounding of a double: twice what each feature can add to a norm's error."""
_KEPT_AT_ONCE = 2**18
"""How many of the rows' kept features have their norms taken at a time, to keep copies small."""
_LEAST_ROWS_AT_ONCE = 2**10
"""So many rows outweigh the work on the basis that each batch of them repeats."""


@dataclass(frozen=True, eq=False)
class WhitenedRows:
    """Rows in the form in which a basis sums them. Indexing picks some of them."""

    basis: "Basis"
    rows: CompactRows
    norms: Placed
    """A bound on each row's norm in the basis's space, which depends on that row alone."""

    def __getitem__(self, rows: Placed) -> "WhitenedRows":
        return WhitenedRows(self.basis, self.rows[rows], self.norms[rows])

    def sum(self, sizes: Placed, strata: Placed | None = None, count: int = 1) -> Placed:
        """For each row of sizes, the exact sum of size * row in each of `count` strata.

        No size may exceed 1 / norm. The total over all micro-batches is for `Basis.applied`.
        """
        return self.basis.sum(self, sizes, strata, count)


class Basis:
    """The space in which rows are clipped. This base class is the features' own space.

    Here each coordinate of a term is cut towards zero, and the exact sum needs nothing more.
    """

    def whitened(self, rows: CompactRows) -> WhitenedRows:
        """The rows' norms, with their directions in place of all features that are not just 1."""
        norms = _in_batches(CompactRows.lengths, rows)
        scales = 1 / (norms + (norms == 0))
        numbers = exact.cut(rows.numbers, _DIRECTION_BITS, scales[:, None])
        values = exact.cut(rows.values, _DIRECTION_BITS, scales)
        return WhitenedRows(self, replace(rows, numbers=numbers, values=values), norms)

    def sum(
        self, whitened: WhitenedRows, sizes: Placed, strata: Placed | None, count: int
    ) -> Placed:
        """`WhitenedRows.sum`, as (rows of sizes, count, width)."""
        rest, ones = whitened.rows.parted()
        total = rest.sum(exact.cut(sizes, _SIZE_BITS, whitened.norms), strata, count)
        if len(ones.places):
            total += ones.sum(exact.cut(sizes, exact.BITS), strata, count)
        return total

    def applied(self, total: Ints) -> Ints:
        """A total of `sum`s in this space, as (rows of sizes, count, width) in `exact.UNIT`s."""
        return total


class MatrixBasis(Basis):
    """The space of the rows times a matrix.

    A row times a matrix has no zeros. So a site takes only its norm, sums the rows as they are, and
    applies the matrix to the sum. Whatever the matrix, one person moves the result by no more than
    their terms' |size| * norm add up to:

    1. A term is size * x, for a row x and a size that is cut towards zero. Times the matrix, its
       norm is at most |size| * norm, since a norm errs only upwards.
    2. The terms are whole numbers, kept as two digits, and their sum is exact below 2**31 rows.
    3. `applied` multiplies that sum's digits exactly, and rounds only in adding up the products.
       With fewer than 2**30 people, that moves the result by under 2**-21 of a sensitivity. Its cut
       to whole units moves it by under 2**-20, as no sum has 2**23 coordinates.
    4. `_ROOM` shortens the terms by more than those can come to on two neighbouring data sets.
    """

    def __init__(self, matrix: Floats, place: Callable[[Floats], Placed]) -> None:
        rounded = exact.coefficients(matrix.T).T
        _, exponent = math.frexp(np.abs(rounded).sum(axis=0).max())
        self.floor = math.ldexp(0.5, exponent - _FLOOR_BITS)
        """The least norm that a row is taken to have, which is a power of two."""
        # In units of the floor, a huge or a tiny matrix is like any other.
        self._matrix, self._place = rounded / self.floor, place

    def whitened(self, rows: CompactRows) -> WhitenedRows:
        """The rows rounded to whole multiples of 2**-DIGIT_BITS, with the norms of just those."""
        coarse = rows.mapped(lambda kept: exact.rounded(kept, DIGIT_BITS))
        return WhitenedRows(self, coarse, _in_batches(self._norms, coarse).clip(min=1) * self.floor)

    def sum(
        self, whitened: WhitenedRows, sizes: Placed, strata: Placed | None, count: int
    ) -> Placed:
        """`WhitenedRows.sum`, as a high and a low digit: (2, rows of sizes, count, width)."""
        xp, (rest, ones), base = namespace(sizes), whitened.rows.parted(), 2.0**DIGIT_BITS
        whole = exact.cut(sizes, exact.BITS, _ROOM * self.floor)
        high = xp.trunc(whole * (1 / base)) * base
        total = rest.sum(xp.concatenate([high, (whole - high) * base]), strata, count)
        if len(ones.places):  # Their terms are whole already, and need no low digit.
            total[: len(sizes)] += ones.sum(whole, strata, count)
        return total.reshape(2, len(sizes), count, -1)

    def applied(self, total: Ints) -> Ints:
        (high, low), bits = total, exact.FEATURE_BITS
        whole, fraction = high + (low >> DIGIT_BITS), low % 2**DIGIT_BITS

        def times(digit: Ints) -> Floats:
            return digit.reshape(-1, len(self._matrix)).astype(np.float64) @ self._matrix

        # From the top down, each partial sum is close to the result, so no rounding is amplified.
        result = times(whole >> 2 * bits)
        for digit in (whole >> bits) % 2**bits, whole % 2**bits:
            result = result * 2.0**bits + times(digit)
        result += times(fraction) * 2.0**-DIGIT_BITS
        return result.astype(np.int64).reshape(whole.shape)

    def _norms(self, rows: CompactRows) -> Placed:
        if len(rows.places):
            return namespace(rows.numbers).sqrt(self._squares(rows))
        return exact.lengths(self._placed.T @ rows.dense().T)

    def _squares(self, rows: CompactRows) -> Placed:
        """A bound on x G xT for each row x, where G is the matrix times its transpose.

        This takes a time that follows the features which a row keeps. Its terms may cancel, so it
        adds all that their rounding could have lost.
        """
        xp, gram, values = namespace(rows.numbers), self._gram, rows.all_values()
        numbers_at = rows.numbers_at.tolist()
        of_numbers = 2 * self._gram_on_host[numbers_at]  # A number meets each entry twice.
        of_numbers[:, numbers_at] /= 2
        # In two pieces, G's products are exact. `_DOUBT` covers what the pieces leave out.
        first = exact.coefficients(of_numbers, DIGIT_BITS)
        second = exact.coefficients(of_numbers - first, DIGIT_BITS)
        products = rows.times(self._place(first)) + rows.times(self._place(second))
        squares = exact.ordered_sum(products * rows.numbers.T)
        # A message holds no basis so wide that these 32-bit places could overflow.
        for at, places in enumerate(rows.places):
            terms = (
                take(gram.reshape(-1), places * rows.width + rows.places[: at + 1], 0)
                * values[: at + 1]
            )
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


def _in_batches(norms_of: Callable[[CompactRows], Placed], rows: CompactRows) -> Placed:
    norms = namespace(rows.numbers).empty_like(rows.numbers[:, 0])
    step = max(_KEPT_AT_ONCE // (len(rows.numbers_at) + len(rows.places)), _LEAST_ROWS_AT_ONCE)
    for at in range(0, len(rows), step):
        norms[at : at + step] = norms_of(rows[at : at + step])
    return norms


class Features:
    """A site's rows, after `exact.round_features`. Indexing picks some of them."""

    def __init__(self, rows: CompactRows) -> None:
        self.rows = rows
        self._known: WhitenedRows | None = None

    def __getitem__(self, chosen: Placed) -> "LinearBatch":
        return LinearBatch(self, chosen)

    def whitened(self, basis: Basis) -> WhitenedRows:
        """The rows as they are summed, with their norms under the basis.

        The last result is cached, since a training keeps one basis throughout.
        """
        if self._known is None or self._known.basis is not basis:
            self._known = None  # The old copy of the rows goes before the new one is made.
            self._known = basis.whitened(self.rows)
        return self._known


@dataclass(frozen=True, eq=False)
class LinearBatch:
    """Some of a site's rows."""

    features: Features
    chosen: Placed

    @cached_property
    def rows(self) -> CompactRows:
        return self.features.rows[self.chosen]

    def whitened(self, basis: Basis) -> WhitenedRows:
        return self.features.whitened(basis)[self.chosen]

    def forward(self, parameters: Placed, basis: Basis) -> Forward:
        """The rows' pass through the linear model. The gradients are in the basis's space.

        The parameters must have been through `exact.coefficients`.
        """
        return Forward(self.rows.times(parameters), lambda each: _Outer(each, self.whitened(basis)))


class _Outer:
    """Per-record gradients, each the outer product of a logit gradient and a row."""

    def __init__(self, logit_gradients: Placed, rows: WhitenedRows) -> None:
        self._logit_gradients, self._rows = logit_gradients, rows
        self.norms = exact.lengths(logit_gradients) * rows.norms

    def sum(self, scales: Placed, onto: Placed | None = None) -> Placed:
        return added(onto, self._rows.sum(self._logit_gradients * scales))
