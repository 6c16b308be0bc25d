"""A sparse matrix for a table's encoded rows, with the exact products and sums that sites need."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, Ints, Mask, add_at, namespace, take
from flower_raco.core.base.blocks import slices
from flower_raco.core.spec.schema import PIECES, Schema

_CPU_CACHE_ENTRIES = 2**16
"""About how many numbers stay in a processor's cache from one product to the next."""
_MAX_SPREAD_SUMS = 256
"""The most sums times strata that a GPU takes in one product over all the rows."""


@dataclass(frozen=True, eq=False)
class CompactRows:
    """A sparse matrix with a row for each record and a column for each feature.

    The dense features, called *numbers*, are stored for every row. Of the other features, each row
    stores a fixed count of *entries*, such as the one-hot feature of its category, and the rest are
    0. So memory and time grow with the table's columns, and not with the number of features.

    Indexing selects rows, and `np.asarray` gives the dense matrix.
    """

    width: int
    """The number of features, which is the number of columns in the dense matrix."""
    numbers: DeviceArray
    """The values of the dense features, as (rows, numbers)."""
    numbers_at: DeviceArray
    """The feature index of each column of `numbers`."""
    places: DeviceArray
    """The feature index of each entry, as (entries, rows). No index is repeated within a row."""
    values: DeviceArray
    """The values of the first `len(values)` entries, as (entries, rows). Later entries are 1."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: DeviceArray) -> Self:
        picked = self.places[:, rows], self.values[:, rows]
        return type(self)(self.width, _rows_of(self.numbers, rows), self.numbers_at, *picked)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.mapped(lambda kept: np.array(kept, dtype)).dense())

    def dense(self) -> DeviceArray:
        """Return the dense matrix, as (rows, width)."""
        if len(self.numbers_at) == self.width:
            return self.numbers
        xp, device = namespace(self.numbers), self.numbers.device
        matrix = xp.zeros((len(self), self.width), dtype=self.numbers.dtype, device=device)
        matrix[:, self.numbers_at] = self.numbers
        matrix[xp.arange(len(self), device=device), self.places] = self.all_values()
        return matrix

    def all_values(self) -> DeviceArray:
        """Return the values of all sparse entries, including implicit 1s, as (entries, rows)."""
        xp = namespace(self.numbers)
        ones = xp.ones_like(self.places[len(self.values) :], dtype=self.values.dtype)
        return xp.concatenate([self.values, ones])

    def placed(self, place: Callable[[NDArray[Any]], DeviceArray]) -> Self:
        """Return the same rows with each underlying array converted, for example to a GPU tensor.

        Args:
            place: The conversion, which is applied to values and indices alike.
        """
        arrays = self.numbers, self.numbers_at, self.places, self.values
        return type(self)(self.width, *map(place, arrays))

    def mapped(self, change: Callable[[DeviceArray], DeviceArray]) -> Self:
        """Return the rows after an elementwise change to their features.

        Args:
            change: The function to apply. It must leave 0 and 1 unchanged, because features with
                those values may not be stored, and so would miss the change.
        """
        return replace(self, numbers=change(self.numbers), values=change(self.values))

    def scaled(self, factors: DeviceArray) -> Self:
        """Return the rows, each multiplied by its own factor.

        Args:
            factors: One factor for each row.
        """
        numbers = self.numbers * factors[:, None]
        return replace(self, numbers=numbers, values=self.all_values() * factors)

    def within(self, radius: float) -> Self:
        """Return the rows clipped to a norm and then divided by it, so each has norm at most 1.

        Args:
            radius: The clipping norm.
        """
        return self.scaled(1 / self.lengths().clip(min=radius))

    def cut(self, bits: int) -> Self:
        """Return the rows truncated to integers in fixed point, as by `exact.truncate`.

        Args:
            bits: The number of fractional bits to keep.
        """
        values = exact.truncate(self.all_values(), bits)
        return replace(self, numbers=exact.truncate(self.numbers, bits), values=values)

    def beside(self, number: DeviceArray) -> Self:
        """Return the rows with one more dense feature appended.

        Args:
            number: The new feature's value for each row.
        """
        xp = namespace(number)
        numbers = xp.concatenate([self.numbers, number[:, None]], 1)
        index = xp.concatenate([self.numbers_at, xp.full_like(self.numbers_at[:1], self.width)])
        return replace(self, width=self.width + 1, numbers=numbers, numbers_at=index)

    def without_zero_columns(self, most_kept: float, *, by_feature: bool) -> Self:
        """Return the same matrix, without storing the dense features that are 0 in every row.

        Only the exact `times` and `sum` are sure to give the same bits. In anything that rounds,
        such as `lengths`, one record could then change another record's result.

        Args:
            most_kept: The largest share of the dense features that is worth a copy. If more remain,
                the rows are returned as they are.
            by_feature: Whether the copy stores each feature's values together. Products with whole
                slices of the rows are then faster, and picking a sample of the rows is slower.
        """
        xp = namespace(self.numbers)
        kept = xp.argwhere(self.numbers.any(0))[:, 0]
        if len(kept) > most_kept * len(self.numbers_at):
            return self
        if by_feature and xp is np:
            numbers = np.empty((len(self), len(kept)), self.numbers.dtype, order="F")
            for block in slices(slice(0, len(self)), _CPU_CACHE_ENTRIES // (len(kept) + 1) + 1):
                numbers[block] = self.numbers[block].take(kept, 1)
        else:
            numbers = take(self.numbers, kept, 1)
        return replace(self, numbers=numbers, numbers_at=self.numbers_at[kept])

    def split_off_ones(self) -> tuple[Self, Self]:
        """Return two matrices that add up to this one. The second has only the one-hot 1s."""
        count = len(self.values)
        none = self.numbers[:, :0], self.numbers_at[:0]
        ones = type(self)(self.width, *none, self.places[count:], self.values[:0])
        return replace(self, places=self.places[:count]), ones

    def lengths(self) -> DeviceArray:
        """Return the L2 norm of each row, with rounding that does not depend on the other rows."""
        kept = namespace(self.numbers).concatenate([self.numbers.T, self.all_values()])
        return exact.lengths(kept)

    def times(self, matrix: DeviceArray) -> DeviceArray:
        """Return `matrix @ dense().T`, as (outputs, rows).

        Args:
            matrix: Coefficients, as (outputs, width). The result is exact if they come from
                `exact.coefficients`.
        """
        return self.add_entries(matrix[:, self.numbers_at] @ self.numbers.T, matrix)

    def add_entries(self, products: DeviceArray, matrix: DeviceArray) -> DeviceArray:
        """Return the product `matrix @ dense().T`, by adding the sparse features' part.

        Args:
            products: That part, as (outputs, rows). The entries' part is added to it in place.
            matrix: Coefficients, as (outputs, width).
        """
        for places, values in self._entries():
            picked = take(matrix, places, 1)
            products += picked if values is None else picked * values
        return products

    def sum(
        self, factors: DeviceArray, strata: DeviceArray | None = None, count: int = 1
    ) -> DeviceArray:
        """Compute weighted sums of the rows in each stratum (combination of groups and label).

        The sums are exact if each factor times each feature is an integer of at most 2**exact.BITS.

        Args:
            factors: The weight of each row in each sum, as (sums, rows).
            strata: The index of each row's stratum, or None to put every row in the first.
            count: The number of strata.

        Returns:
            An array of shape (sums, count, width).
        """
        xp, shape = namespace(factors), (len(factors), count, self.width)
        total = xp.zeros(shape, dtype=factors.dtype, device=factors.device)
        if strata is None:
            total[:, 0, self.numbers_at] = _product(factors, self.numbers)
        elif xp is not np and len(factors) * count <= _MAX_SPREAD_SUMS:
            # Sorting the rows by stratum would wait for the GPU to count them.
            is_in = strata == xp.arange(count, device=strata.device)[:, None]
            total[:, :, self.numbers_at] = (factors[:, None] * is_in) @ self.numbers
        elif len(self.numbers_at):
            order, spans = _sorted_by_stratum(strata)
            in_order, numbers = take(factors, order, 1), _rows_of(self.numbers, order)
            for stratum, span in spans.items():
                total[:, stratum, self.numbers_at] = _product(in_order[:, span], numbers[span])
        flat = total.reshape(len(factors), count * self.width)
        starts = None if strata is None else strata * self.width
        entries = list(self._entries())
        if xp is np and count * self.width**2 <= len(self):
            # NumPy adds one term at a time. Pairs of one-hot features halve the number of terms.
            while len(entries) >= len(self.values) + 2:
                (first, _), (second, _) = entries.pop(), entries.pop()
                total += _sums_of_pair(factors, starts, first, second, total.shape)
        for places, values in entries:
            terms = factors if values is None else factors * values
            add_at(flat, places if starts is None else starts + places, terms)
        return total

    def moments(self) -> DeviceArray:
        """Return the sum of each row's outer product with itself, as (width, width).

        The sum is exact if the rows have been truncated to half of `exact.BITS`.
        """
        xp, values, width = namespace(self.numbers), self.all_values(), self.width
        half = xp.zeros((1, width * width), dtype=values.dtype, device=values.device)
        for index, places in enumerate(self.places):
            terms = values[: index + 1] * values[index]
            terms[index] /= 2  # Adding the transpose below doubles the diagonal.
            add_at(half, (places * width + self.places[: index + 1]).ravel(), terms.reshape(1, -1))
        total = half.reshape(width, width) + half.reshape(width, width).T
        of_numbers = self.sum(self.numbers.T)[:, 0]
        total[self.numbers_at], total[:, self.numbers_at] = of_numbers, of_numbers.T
        return total

    def _entries(self) -> Iterator[tuple[DeviceArray, DeviceArray | None]]:
        """Yield each sparse entry's feature index by row, and its values (None if all are 1)."""
        return zip_longest(self.places, self.values)


def _sums_of_pair(
    factors: Floats, starts: Ints | None, first: Ints, second: Ints, shape: tuple[int, int, int]
) -> Floats:
    """Return two one-hot entries' part of `CompactRows.sum`, from the margins of their cross table.

    `starts` holds each row's stratum times the width, and `shape` is (sums, strata, width).
    """
    width = shape[2]
    cells = (first if starts is None else starts + first) * width
    cells += second
    table = np.zeros((*shape, width))
    add_at(table.reshape(len(factors), -1), cells, factors)
    return np.asarray(table.sum(2) + table.sum(3))


def _rows_of(numbers: DeviceArray, rows: DeviceArray) -> DeviceArray:
    """Return `numbers[rows]`, in the way that is fastest for the order in which it is stored."""
    if isinstance(rows, np.ndarray) and isinstance(numbers, np.ndarray) and rows.dtype != bool:
        is_by_feature = numbers.strides[0] < numbers.strides[1]
        return numbers.T.take(rows, 1).T if is_by_feature else numbers.take(rows, 0)
    return numbers[rows]


def _sorted_by_stratum(strata: DeviceArray) -> tuple[DeviceArray, dict[int, slice]]:
    """Return the order that sorts the rows by stratum, and each non-empty stratum's slice of it."""
    xp = namespace(strata)
    # NumPy sorts 16-bit integers in linear time, and there are always fewer than 2**15 strata.
    order = xp.argsort(xp.asarray(strata, dtype=xp.int16, device=strata.device), stable=True)
    ends = pairwise(accumulate(xp.bincount(strata).tolist(), initial=0))
    return order, {at: slice(start, end) for at, (start, end) in enumerate(ends) if start < end}


def _product(left: DeviceArray, right: DeviceArray) -> DeviceArray:
    """Return `left @ right`, with a faster route for a NumPy matrix of two rows.

    BLAS is slow on such a matrix. Two vector products, on blocks that stay in the processor's
    cache, cost little more than one.
    """
    if len(left) != 2 or not isinstance(left, np.ndarray):
        return left @ right
    step = max(_CPU_CACHE_ENTRIES // max(right.shape[1], 1), 1)
    blocks = (slice(index, index + step) for index in range(0, len(right), step))
    return sum((left[:, None, block] @ right[block])[:, 0] for block in blocks)


def build_rows(
    schema: Schema,
    count: int,
    codes: Mapping[str, Ints],
    fill: Callable[[str, Floats], None],
    indicators: Mapping[str, Mask],
) -> CompactRows:
    """Return encoded rows, each of which ends in a constant 1.

    Args:
        schema: The job's schema.
        count: The number of rows.
        codes: Each row's category index, for each column with categories.
        fill: A function that is called with each other column's name and an array of zeros, and
            writes the column's features into the array.
        indicators: For each column that has indicators, their values, as (rows, indicators).
    """
    columns = schema.features
    starts = {name: span.start for name, span in schema.feature_slices.items()}
    one_hot = [name for name, column in columns.items() if column.categories]
    others = {name: column for name, column in columns.items() if not column.categories}
    indicators_at = schema.indicator_slices
    has_no_amount = {name: indicators[name].any(axis=1) for name in indicators_at}

    other_width = sum(column.width for column in others.values())
    numbers = np.zeros((count, other_width + len(schema.all_indicators) + 1))
    numbers_at: list[int] = []
    for name, column in others.items():
        features = numbers[:, len(numbers_at) :][:, : column.width]
        fill(name, features)
        numbers_at += range(starts[name], starts[name] + column.width)
        if name in indicators_at:
            features[has_no_amount[name]] = 0
            numbers[:, len(numbers_at) :][:, : indicators[name].shape[1]] = indicators[name]
            numbers_at += range(indicators_at[name].start, indicators_at[name].stop)
    numbers[:, -1] = 1

    curves = schema.curves
    places = np.empty((2 * len(curves) + len(one_hot), count), np.int32)
    values = np.empty((2 * len(curves), count))
    for index, name in enumerate(curves):
        pair, start = slice(2 * index, 2 * index + 2), starts[name]
        piece, along = _piece_of(numbers[:, numbers_at.index(start)])
        places[pair], values[pair] = (start + 1 + piece, start + 2 + piece), (1 - along, along)
        if name in indicators_at:
            values[pair, has_no_amount[name]] = 0
    for index, name in enumerate(one_hot, len(values)):
        places[index] = starts[name] + codes[name]
    numbers_at.append(schema.width - 1)
    return CompactRows(schema.width, numbers, np.array(numbers_at), places, values)


def _piece_of(features: Floats) -> tuple[Ints, Floats]:
    """Return which of `PIECES` equal intervals of [-1, 1] holds each feature, and how far along."""
    position = (features + 1) * (PIECES / 2)
    piece = position.astype(np.int64).clip(max=PIECES - 1)
    return piece, position - piece
