"""Per-record gradients of a linear model, and exact sums of records' rows of features.

A record's gradient is the outer product of its logit gradient and its row of features. So its norm
and the sum over records follow from those two factors, and no gradient is ever formed.

A *basis* is the space in which rows are clipped and summed: either that of the features themselves,
or that of the features times the whitening matrix, which the coordinator sends to decorrelate them.

Every matrix product that involves a record is exact here, so no record can change even the last bit
of another record's numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, Ints, add_to_total, namespace, take
from flower_raco.core.gradients.clipping import Forward
from flower_raco.core.records.rows import CompactRows

DIGIT_BITS = exact.BITS // 2
"""The fractional bits that a row's features keep when there is a whitening matrix.

Each row's fixed-point scale factor is split into a high and a low digit of this many bits too.

The product of a feature and a digit is then no larger than one record's term in any other exact
sum.
"""
_DIRECTION_BITS = 14
"""Without a whitening matrix, the fractional bits of a row's direction (the row over its norm)."""
_LENGTH_BITS = exact.BITS - _DIRECTION_BITS
"""The fractional bits of a scaled row's norm. It may be tiny, so gets more than the direction."""
_SHRINK = 1 - 2.0**-18
"""A factor just below 1, by which each scaled row is shrunk before it is added to a whitened sum.

It leaves room for rounding that sum, so that one person's effect stays within the sensitivity.
"""
_FLOOR_BITS = 14
"""Sets the floor on a whitened row's norm, relative to the size of the whitening matrix.

The floor is about 2**-_FLOOR_BITS times the largest L1 norm of a column of the matrix.

A row is scaled by at most 1 / its norm, so the floor bounds the scale factors. A whitening matrix
of width 2,000 for eigenvalues from 0.1 to 32 spans a factor of at most 320 * sqrt(2000), so it
never meets the floor.
"""
_ERROR_PER_FEATURE = 2.0**-50
"""Twice the error that each feature can add to a squared norm: eight roundings of a double."""
_CHUNK_VALUES = 2**18
"""How many stored feature values are processed at a time for norms, to keep temporaries small."""
_MIN_CHUNK_ROWS = 2**10
"""The fewest rows in a chunk for norms. With fewer, each chunk's work on the matrix dominates."""
MOST_KEPT = 0.6
"""The largest share of a table's dense features that are copied, to leave out those that are all 0.

Each number has an indicator of blanks, so without blanks nearly half of the features are 0. Up to
this share, the copy and its whitened form take about the memory that the whitened table would.
"""
_MANY_NUMBERS = 32
"""With fewer dense features, such a copy would not speed up the logits, and is not kept."""


@dataclass(frozen=True, eq=False)
class WhitenedRows:
    """Rows of features, rounded for exact summing, with their norms after any whitening.

    Indexing selects some of the rows.
    """

    basis: "Basis"
    """The space in which the rows are clipped: the features, or the whitened features."""
    rows: CompactRows
    """The rows, rounded as the basis needs. A whitening matrix is applied only to their sum."""
    norms: DeviceArray
    """An upper bound on each row's norm after any whitening. It depends on that row alone."""

    def __getitem__(self, indices: DeviceArray) -> "WhitenedRows":
        return WhitenedRows(self.basis, self.rows[indices], self.norms[indices])

    def sum(
        self, scales: DeviceArray, strata: DeviceArray | None = None, count: int = 1
    ) -> DeviceArray:
        """Compute exact sums of scale * row, separately for each stratum (a group of records).

        Args:
            scales: The factors, with shape (sums, rows). None may exceed 1 / its row's norm.
            strata: The index of each row's stratum, or None to sum all rows together.
            count: The number of strata.

        Returns:
            The result of `Basis.sum`. Pass the total of all micro-batches to `Basis.apply_matrix`.
        """
        return self.basis.sum(self, scales, strata, count)


class Basis:
    """The space in which rows of features are clipped and summed.

    This base class uses the features as they are, with no whitening.

    Each coordinate of a scaled row is truncated towards zero, so the exact sum needs no further
    step.
    """

    def whitened(self, rows: CompactRows, lean: CompactRows | None = None) -> WhitenedRows:
        """Round rows of features for exact summing, and compute their norms after any whitening.

        Args:
            rows: Encoded rows, already rounded by `exact.round_features`.
            lean: The same rows from `without_zero_columns`, to round in their place. The norms are
                always those of `rows`, since which columns are left out depends on every record.

        Returns:
            The rows with their norms. This class divides each row by its norm and truncates it,
            except for its one-hot features, which stay 1.
        """
        norms = _norms_in_chunks(CompactRows.lengths, rows)
        scales = 1 / (norms + (norms == 0))
        lean = rows if lean is None else lean
        numbers = exact.truncate(lean.numbers, _DIRECTION_BITS, scales[:, None])
        values = exact.truncate(lean.values, _DIRECTION_BITS, scales)
        return WhitenedRows(self, replace(lean, numbers=numbers, values=values), norms)

    def sum(
        self, rows: WhitenedRows, scales: DeviceArray, strata: DeviceArray | None, count: int
    ) -> DeviceArray:
        """Compute exact sums of scale * row. Call this through `WhitenedRows.sum`.

        Args:
            rows: The result of `whitened`.
            scales: The factors, with shape (sums, rows). None may exceed 1 / its row's norm.
            strata: The index of each row's stratum, or None to sum all rows together.
            count: The number of strata.

        Returns:
            Integers with shape (sums, count, features). A subclass may add axes in front.
        """
        lengths = exact.truncate(scales, _LENGTH_BITS, rows.norms)
        if len(rows.rows.places) == len(rows.rows.values):
            return rows.rows.sum(lengths, strata, count)
        rest, one_hot = rows.rows.split_off_ones()
        total = rest.sum(lengths, strata, count)
        total += one_hot.sum(exact.truncate(scales, exact.BITS), strata, count)
        return total

    def apply_matrix(self, total: Ints) -> Ints:
        """Convert a total over all micro-batches to its final form, applying any whitening matrix.

        Args:
            total: The sum of the results of `sum`.

        Returns:
            The sums, with shape (sums, strata, features), in units of `exact.UNIT`.
        """
        return total


class MatrixBasis(Basis):
    """Clips and sums rows of features in the whitened space: each row times a whitening matrix.

    A sparse row becomes dense when it is multiplied by the matrix. So a site computes only the norm
    of that product, sums the rows as they are, and applies the matrix to the sum. For any matrix,
    one person changes the result by at most the sum of |scale| * norm over their rows:

    1. A term is scale * x, for a row x and a scale that is truncated towards zero. Times the
       matrix, its norm is at most |scale| * norm, because a computed norm is an upper bound.
    2. The terms are integers, stored as two digits. Their sum is exact below 2**31 rows.
    3. `apply_matrix` multiplies the digits of that sum by the matrix exactly, and rounds only when
       it adds up the products. With fewer than 2**30 people, this changes the result by under
       2**-21 of the sensitivity. The final truncation to fixed point changes it by under 2**-20,
       because no sum has 2**23 coordinates.
    4. `_SHRINK` shortens the terms by more than these errors can add up to on two neighbouring
       data sets.

    Args:
        matrix: The whitening matrix, with a row for each feature.
        place: Moves an array to the device that holds the rows.
    """

    def __init__(self, matrix: Floats, place: Callable[[Floats], DeviceArray]) -> None:
        rounded = exact.coefficients(matrix.T).T
        _, exponent = math.frexp(np.abs(rounded).sum(axis=0).max())
        self.floor = math.ldexp(0.5, exponent - _FLOOR_BITS)
        """The smallest norm that a row is taken to have. It is a power of two."""
        # Dividing by the floor gives a huge or a tiny matrix the same magnitude as any other.
        self._matrix, self._place = rounded / self.floor, place

    def whitened(self, rows: CompactRows, lean: CompactRows | None = None) -> WhitenedRows:
        """Round the rows to multiples of 2**-DIGIT_BITS, and compute the rounded rows' norms."""

        def coarse(some: CompactRows) -> CompactRows:
            return some.mapped(lambda values: exact.rounded(values, DIGIT_BITS))

        norms = _norms_in_chunks(lambda chunk: self._norms(coarse(chunk)), rows)
        norms = norms.clip(min=1) * self.floor
        return WhitenedRows(self, coarse(rows if lean is None else lean), norms)

    def sum(
        self, rows: WhitenedRows, scales: DeviceArray, strata: DeviceArray | None, count: int
    ) -> DeviceArray:
        """Compute exact sums of scale * row, before whitening, each as a high and a low digit.

        The result has shape (2, sums, count, features), with the high digits first.
        """
        xp, base = namespace(scales), 2.0**DIGIT_BITS
        rest, one_hot = rows.rows.split_off_ones()
        integers = exact.truncate(scales, exact.BITS, _SHRINK * self.floor)
        high = xp.trunc(integers * (1 / base)) * base
        total = rest.sum(xp.concatenate([high, (integers - high) * base]), strata, count)
        if len(one_hot.places):  # These terms are integers already, and need no low digit.
            total[: len(scales)] += one_hot.sum(integers, strata, count)
        return total.reshape(2, len(scales), count, -1)

    def apply_matrix(self, total: Ints) -> Ints:
        (high, low), bits = total, exact.FEATURE_BITS
        integer, fraction = high + (low >> DIGIT_BITS), low % 2**DIGIT_BITS

        def times_matrix(digit: Ints) -> Floats:
            return digit.reshape(-1, len(self._matrix)).astype(np.float64) @ self._matrix

        # Start at the highest digit. Each partial sum is then close to the result, so no rounding
        # error is amplified.
        result = times_matrix(integer >> 2 * bits)
        for digit in (integer >> bits) % 2**bits, integer % 2**bits:
            result = result * 2.0**bits + times_matrix(digit)
        result += times_matrix(fraction) * 2.0**-DIGIT_BITS
        return result.astype(np.int64).reshape(integer.shape)

    def _norms(self, rows: CompactRows) -> DeviceArray:
        """Compute the norm of each row times the whitening matrix, divided by `self.floor`."""
        if len(rows.places):
            return namespace(rows.numbers).sqrt(self._squared_norms(rows))
        return exact.lengths(self._placed_matrix.T @ rows.dense().T)

    def _squared_norms(self, rows: CompactRows) -> DeviceArray:
        """Return an upper bound on each sparse row's squared norm after whitening.

        For a row x this is x G x^T, where G is matrix @ matrix.T.

        The time depends on how many features a row stores, and not on its full width. The terms may
        cancel, so the result includes the most that their rounding could have lost.
        """
        xp, values = namespace(rows.numbers), rows.all_values()
        numbers_at = rows.numbers_at.tolist()
        # G is symmetric, so each pair of a dense and a sparse feature counts twice.
        of_numbers = 2 * self._gram[numbers_at]
        of_numbers[:, numbers_at] /= 2
        # Split G in two parts whose products are exact. `_ERROR_PER_FEATURE` covers the remainder.
        first = exact.coefficients(of_numbers, DIGIT_BITS)
        second = exact.coefficients(of_numbers - first, DIGIT_BITS)
        products = rows.times(self._place(first)) + rows.times(self._place(second))
        squares = exact.ordered_sum(products * rows.numbers.T)
        for entry, features in enumerate(rows.places):
            # No message can hold a matrix so wide that these 32-bit indices would overflow.
            pairs = features * rows.width + rows.places[: entry + 1]
            terms = take(self._placed_gram.reshape(-1), pairs, 0) * values[: entry + 1]
            terms[entry] /= 2
            squares += 2 * values[entry] * exact.ordered_sum(terms)
        l1_norms = xp.abs(rows.numbers).sum(1) + xp.abs(values).sum(0)
        largest = float(self._gram.diagonal().max())
        return squares + _ERROR_PER_FEATURE * (rows.width + 3) * largest * l1_norms * l1_norms

    @cached_property
    def _placed_matrix(self) -> DeviceArray:
        return self._place(self._matrix)

    @cached_property
    def _gram(self) -> Floats:
        return self._matrix @ self._matrix.T

    @cached_property
    def _placed_gram(self) -> DeviceArray:
        return self._place(self._gram)


def _norms_in_chunks(
    norms_of: Callable[[CompactRows], DeviceArray], rows: CompactRows
) -> DeviceArray:
    """Apply `norms_of` to a few rows at a time, to save memory, and join the results."""
    norms = namespace(rows.numbers).empty_like(rows.numbers[:, 0])
    step = max(_CHUNK_VALUES // (len(rows.numbers_at) + len(rows.places)), _MIN_CHUNK_ROWS)
    for start in range(0, len(rows), step):
        norms[start : start + step] = norms_of(rows[start : start + step])
    return norms


class LinearInputs:
    """The encoded features of all of a site's records. Indexing gives a `LinearBatch`.

    Args:
        rows: The encoded rows, already rounded by `exact.round_features`.
    """

    def __init__(self, rows: CompactRows) -> None:
        self.rows = rows
        self._is_wide = len(rows.numbers_at) >= _MANY_NUMBERS
        self._lean: CompactRows | None = None
        self._cached: WhitenedRows | None = None

    def __getitem__(self, indices: DeviceArray) -> "LinearBatch":
        return LinearBatch(self, indices)

    def _lean_rows(self, indices: DeviceArray) -> CompactRows:
        """Return all rows for exact products, which need not read features that no record has.

        Args:
            indices: The rows that are about to be picked. The first call's choose how the result is
                stored, since the steps of a run either all take samples or all take slices.
        """
        if self._lean is not None:
            return self._lean
        lean = self.rows.without_zero_columns(MOST_KEPT, by_feature=isinstance(indices, slice))
        if self._is_wide:
            self._lean = lean
        return lean

    def times(self, matrix: DeviceArray, indices: DeviceArray) -> DeviceArray:
        """Return the exact product of a matrix with some rows, as (outputs, rows).

        Args:
            matrix: Coefficients from `exact.coefficients`, as (outputs, width).
            indices: The rows to multiply, as an array of indices or a slice.
        """
        return (self._lean_rows(indices) if self._is_wide else self.rows)[indices].times(matrix)

    def whitened(self, basis: Basis, indices: DeviceArray) -> WhitenedRows:
        """Return some rows, rounded for exact summing, with their norms after any whitening.

        Args:
            basis: The space in which the rows are to be clipped and summed. All rows are cached for
                the last one, since a run keeps one basis throughout.
            indices: The rows to return, as an array of indices or a slice.
        """
        if self._cached is None or self._cached.basis is not basis:
            self._cached = None  # Free the old copy of the rows before making the new one.
            self._cached = basis.whitened(self.rows, self._lean_rows(indices))
        return self._cached[indices]


@dataclass(frozen=True, eq=False)
class LinearBatch:
    """A micro-batch of a site's rows."""

    features: LinearInputs
    """All of the site's rows."""
    indices: DeviceArray
    """The rows that are in the batch, as an array of indices or a slice."""

    @cached_property
    def rows(self) -> CompactRows:
        """The batch's encoded rows."""
        return self.features.rows[self.indices]

    def whitened(self, basis: Basis) -> WhitenedRows:
        """Return the batch's rows, rounded for exact summing, with their norms after any whitening.

        Args:
            basis: The space in which the rows are to be clipped and summed.
        """
        return self.features.whitened(basis, self.indices)

    def forward(self, parameters: DeviceArray, basis: Basis) -> Forward:
        """Run the linear model on the batch.

        Args:
            parameters: The weights, with shape (outputs, width), rounded by `exact.coefficients`.
            basis: The space in which the gradients are clipped and summed.

        Returns:
            The logits, and a function that gives the per-record gradients.
        """
        logits = self.features.times(parameters, self.indices)
        return Forward(logits, lambda upstream: _LinearGradients(upstream, self.whitened(basis)))


class _LinearGradients:
    """Per-record gradients that are each the outer product of a logit gradient and a row."""

    def __init__(self, logit_gradients: DeviceArray, rows: WhitenedRows) -> None:
        self._logit_gradients, self._rows = logit_gradients, rows
        self.norms = exact.lengths(logit_gradients) * rows.norms

    def sum(self, scales: DeviceArray, onto: DeviceArray | None = None) -> DeviceArray:
        xp = namespace(scales)
        factors, is_finite = self._logit_gradients * scales, xp.isfinite(self.norms)
        if not (xp is np and is_finite.all()):  # On a GPU, asking would wait for all its work.
            factors = xp.where(is_finite, factors, 0.0)
        return add_to_total(onto, self._rows.sum(factors))
