"""A table's encoded rows, kept without their zeros, and the products that they take part in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Ints, Mask, Placed, add_at, namespace, take
from flower_raco.core.spec.schema import PIECES, Schema

_CACHED = 2**16
"""How many numbers stay in a processor's own cache from one product to the next."""


@dataclass(frozen=True, eq=False)
class CompactRows:
    """A matrix with a row for each record and a column for each feature.

    A *number* is a feature that every row keeps. Of the other features, each row keeps equally
    many *entries*, such as the one that stands for its category. So memory and time follow the
    table's columns, however many features those encode to.

    Indexing picks some rows, and `np.asarray` gives the whole matrix.
    """

    width: int
    numbers: Placed
    """The numbers, as (rows, numbers)."""
    numbers_at: Placed
    """Which feature each number is."""
    places: Placed
    """Which feature each entry is, as (entries, rows). A row has no feature twice."""
    values: Placed
    """The values of the first so many entries, as (entries, rows). The other entries are 1."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Placed) -> Self:
        picked = self.places[:, rows], self.values[:, rows]
        return type(self)(self.width, self.numbers[rows], self.numbers_at, *picked)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.mapped(lambda kept: np.array(kept, dtype)).dense())

    def dense(self) -> Placed:
        """The whole matrix, zeros included."""
        if len(self.numbers_at) == self.width:
            return self.numbers
        xp, device = namespace(self.numbers), self.numbers.device
        matrix = xp.zeros((len(self), self.width), dtype=self.numbers.dtype, device=device)
        matrix[:, self.numbers_at] = self.numbers
        matrix[xp.arange(len(self), device=device), self.places] = self.all_values()
        return matrix

    def all_values(self) -> Placed:
        """The values of all the entries, as (entries, rows)."""
        xp = namespace(self.numbers)
        ones = xp.ones_like(self.places[len(self.values) :], dtype=self.values.dtype)
        return xp.concatenate([self.values, ones])

    def placed(self, place: Callable[[NDArray[Any]], Placed]) -> Self:
        """The rows, with each of their arrays moved by `place`."""
        arrays = self.numbers, self.numbers_at, self.places, self.values
        return type(self)(self.width, *map(place, arrays))

    def mapped(self, change: Callable[[Placed], Placed]) -> Self:
        """The rows after a change to each feature, which must leave 0 and 1 as they are."""
        return replace(self, numbers=change(self.numbers), values=change(self.values))

    def scaled(self, factors: Placed) -> Self:
        """Each row times its own factor."""
        numbers = self.numbers * factors[:, None]
        return replace(self, numbers=numbers, values=self.all_values() * factors)

    def within(self, radius: float) -> Self:
        """Each row clipped to norm `radius` and divided by it, to bound what it adds to a sum."""
        return self.scaled(1 / self.lengths().clip(min=radius))

    def cut(self, bits: int) -> Self:
        """The rows in whole units of 2**-bits, as by `exact.cut`."""
        values = exact.cut(self.all_values(), bits)
        return replace(self, numbers=exact.cut(self.numbers, bits), values=values)

    def beside(self, number: Placed) -> Self:
        """The rows with one more number, which is their last feature."""
        xp = namespace(number)
        numbers = xp.concatenate([self.numbers, number[:, None]], 1)
        at = xp.concatenate([self.numbers_at, xp.full_like(self.numbers_at[:1], self.width)])
        return replace(self, width=self.width + 1, numbers=numbers, numbers_at=at)

    def parted(self) -> tuple[Self, Self]:
        """Two matrices that add up to this one. The second holds the entries that are all 1."""
        count = len(self.values)
        none = self.numbers[:, :0], self.numbers_at[:0]
        ones = type(self)(self.width, *none, self.places[count:], self.values[:0])
        return replace(self, places=self.places[:count]), ones

    def lengths(self) -> Placed:
        """The L2 norm of each row, rounded alike however many rows there are."""
        kept = namespace(self.numbers).concatenate([self.numbers.T, self.all_values()])
        return exact.lengths(kept)

    def times(self, matrix: Placed) -> Placed:
        """The dot product of each of the matrix's rows with each row, as (its rows, these rows).

        It is exact if the matrix has been through `exact.coefficients`.
        """
        return self.add_entries(matrix[:, self.numbers_at] @ self.numbers.T, matrix)

    def add_entries(self, products: Placed, matrix: Placed) -> Placed:
        """Complete the numbers' part of `times` with that of the entries, in place."""
        for places, values in self._entries():
            picked = take(matrix, places, 1)
            products += picked if values is None else picked * values
        return products

    def sum(self, factors: Placed, strata: Placed | None = None, count: int = 1) -> Placed:
        """For each row of factors, the sum of factor * row in each of `count` strata.

        The result is (rows of factors, count, width). It is exact if each product is a whole number
        of at most 2**exact.BITS.
        """
        xp, shape = namespace(factors), (len(factors), count, self.width)
        total = xp.zeros(shape, dtype=factors.dtype, device=factors.device)
        if strata is None:
            total[:, 0, self.numbers_at] = _product(factors, self.numbers)
        elif len(self.numbers_at):
            for stratum, rows in _members(strata):
                own = take(factors, rows, 1), take(self.numbers, rows, 0)
                total[:, stratum, self.numbers_at] = _product(*own)
        flat = total.reshape(len(factors), count * self.width)
        starts = None if strata is None else strata * self.width
        for places, values in self._entries():
            terms = factors if values is None else factors * values
            add_at(flat, places if starts is None else starts + places, terms)
        return total

    def moments(self) -> Placed:
        """The sum of x xT over the rows. It is exact if they are cut to half of `exact.BITS`."""
        xp, values, width = namespace(self.numbers), self.all_values(), self.width
        half = xp.zeros((1, width * width), dtype=values.dtype, device=values.device)
        for at, places in enumerate(self.places):
            terms = values[: at + 1] * values[at]
            terms[at] /= 2  # The transpose brings the other half of a square.
            add_at(half, (places * width + self.places[: at + 1]).ravel(), terms.reshape(1, -1))
        total = half.reshape(width, width) + half.reshape(width, width).T
        of_numbers = self.sum(self.numbers.T)[:, 0]
        total[self.numbers_at], total[:, self.numbers_at] = of_numbers, of_numbers.T
        return total

    def _entries(self) -> Iterator[tuple[Placed, Placed | None]]:
        """Each entry's places, and its values unless they are all 1."""
        return zip_longest(self.places, self.values)


def _members(strata: Placed) -> Iterator[tuple[int, Placed]]:
    """Each stratum that has rows, and which they are."""
    xp, start = namespace(strata), 0
    # NumPy sorts 16-bit numbers in linear time, and there are never 2**15 strata.
    order = xp.argsort(xp.asarray(strata, dtype=xp.int16, device=strata.device), stable=True)
    for stratum, count in enumerate(xp.bincount(strata).tolist()):
        if count:
            yield stratum, order[start : start + count]
        start += count


def _product(left: Placed, right: Placed) -> Placed:
    """left @ right.

    BLAS is slow on a matrix of two rows. Two vectors, on blocks that stay in the processor's cache,
    cost little more than one.
    """
    if len(left) != 2 or not isinstance(left, np.ndarray):
        return left @ right
    step = max(_CACHED // max(right.shape[1], 1), 1)
    blocks = (slice(at, at + step) for at in range(0, len(right), step))
    return sum((left[:, None, block] @ right[block])[:, 0] for block in blocks)


def rows_of(
    schema: Schema,
    count: int,
    codes: Mapping[str, Ints],
    fill: Callable[[str, Floats], None],
    blanks: Mapping[str, Mask],
) -> CompactRows:
    """So many rows of features, each ending in a constant 1.

    Args:
        schema: The table's description.
        count: The number of rows.
        codes: Each row's code in each column with categories.
        fill: Is given each other column's name, and zeros in which to write its features.
        blanks: Which cells are blank, in each column that has an indicator.
    """
    columns, starts = (
        schema.features,
        {name: slot.start for name, slot in schema.feature_slices.items()},
    )
    one_hot = [name for name, column in columns.items() if column.categories]
    others = {name: column for name, column in columns.items() if not column.categories}
    indicators = schema.indicators

    own = sum(column.width for column in others.values())
    numbers = np.zeros((count, own + len(indicators) + 1))
    numbers_at: list[int] = []
    for name, column in others.items():
        features = numbers[:, len(numbers_at) :][:, : column.width]
        fill(name, features)
        numbers_at += range(starts[name], starts[name] + column.width)
        if name in indicators:
            features[blanks[name]] = 0
            numbers[blanks[name], len(numbers_at)] = 1
            numbers_at.append(indicators[name])
    numbers[:, -1] = 1

    curves = schema.curves
    places = np.empty((2 * len(curves) + len(one_hot), count), np.int32)
    values = np.empty((2 * len(curves), count))
    for at, name in enumerate(curves):
        pair, start = slice(2 * at, 2 * at + 2), starts[name]
        piece, along = _piece_of(numbers[:, numbers_at.index(start)])
        places[pair], values[pair] = (start + 1 + piece, start + 2 + piece), (1 - along, along)
        if name in indicators:
            values[pair, blanks[name]] = 0
    for at, name in enumerate(one_hot, len(values)):
        places[at] = starts[name] + codes[name]
    return CompactRows(
        schema.width, numbers, np.array([*numbers_at, schema.width - 1]), places, values
    )


def _piece_of(features: Floats) -> tuple[Ints, Floats]:
    """The piece of [-1, 1] in which each feature lies, and how far along it, from 0 to 1."""
    position = (features + 1) * (PIECES / 2)
    piece = position.astype(np.int64).clip(max=PIECES - 1)
    return piece, position - piece
