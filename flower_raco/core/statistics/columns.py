"""Statistics that describe a table's columns and need no model. Queries release them.

`Counts` and `Bins` give each column's distribution. `Singles` and `Pairs` give the moments of
single columns and of pairs of columns, by label, to which a synthetic table can be fitted.

For the moments, each cell is encoded as a *block*: a vector whose L2 norm is at most 1. A
category's block is one-hot. A number's block holds weighted Chebyshev polynomials of its value
scaled to [-1, 1], followed by an indicator of an empty cell. If the cell is empty, the indicator is
1 and the rest are 0. Matching such moments is due to Wang et al. (2016) and Musco et al. (2025).
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, Ints, namespace
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.columns import EMPTY
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch

EDGES = 63
"""The number of bin edges per column. Four rounds can zoom in on a millionth of its range."""
MAX_PRODUCTS = 8_000_000
"""The limit on classes * (length of a row's joined blocks) ** 2.

Beyond it, fitting a synthetic table takes many minutes.
"""
_TERMS_AT_ONCE = 2**20
"""How many polynomial terms are held in memory at a time. Each numeric cell gives several."""


def numeric_indices(schema: Schema) -> list[int]:
    """Return the indices of the numeric and date columns.

    Args:
        schema: The schema whose `columns` are indexed.
    """
    return [at for at, column in enumerate(schema.columns.values()) if not column.categories]


def consecutive_slices(widths: Iterable[int]) -> list[slice]:
    """Return the slice that each block takes when blocks are joined into one vector.

    Args:
        widths: The blocks' lengths, in order.
    """
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def even_edges(numbers: int) -> DeviceArray:
    """Return bin edges that are evenly spaced from -1 to 1, as (columns, `EDGES`).

    Args:
        numbers: The number of numeric columns.
    """
    return np.tile(np.linspace(-1, 1, EDGES), (numbers, 1))


def _numeric_cells(rows: MicroBatch) -> tuple[DeviceArray, DeviceArray]:
    """Return the numeric features, and which of their cells are filled, as (columns, rows)."""
    return rows.inputs.rows.numbers[:, :-1].T, rows.codes[
        numeric_indices(rows.strata.schema)
    ] != EMPTY


class ColumnStatistic(Statistic):
    """A sum that describes a table's columns for a query, and needs no model.

    Each column must be a feature, and must have one integer code, such as a category, in every row.
    """

    def require_fit(self, dimensions: Dimensions) -> None:
        schema = dimensions.strata.schema
        is_plain = list(schema.columns) == list(schema.coded) == list(schema.features)
        has_extra = schema.additive or schema.with_indicators
        if not (schema.for_query and is_plain) or has_extra or not dimensions.family.is_exact:
            raise ValueError(f"the {self.title} need a query of numbers, dates and categories")


class Counts(ColumnStatistic):
    """The number of people with each category, or with an empty cell, in each column.

    A row adds its weight to one count in each of C columns, so the L2 sensitivity is sqrt(C).
    """

    title = "counts of categories and empty cells"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (sum(dimensions.strata.schema.coded.values()),)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(len(dimensions.strata.schema.coded))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        weights = exact.weights_in_units(rows.weights)
        columns = zip(rows.codes, rows.strata.schema.coded.values(), strict=True)
        return rows.xp.concatenate([rows.xp.bincount(codes, weights, n) for codes, n in columns])


def _shape_of_edges(dimensions: Dimensions) -> tuple[int, ...] | None:
    schema = dimensions.strata.schema
    return (
        (len(numeric_indices(schema)), EDGES)
        if schema.for_query and numeric_indices(schema)
        else None
    )


BIN_EDGES = Argument("edges", is_positive=False, shape=_shape_of_edges)
"""The bin edges of each numeric column, on its feature's scale. The default is `even_edges`."""


class Bins(ColumnStatistic):
    """A histogram of each numeric column, with bin edges that the coordinator chooses.

    A filled cell adds its row's weight to the bin whose index is the number of edges below its
    value. Whatever the edges are, that is exactly one bin and takes the same work. With N numeric
    columns, the L2 sensitivity is therefore sqrt(N).
    """

    title = "histograms of the numeric columns"
    arguments = (BIN_EDGES,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return len(numeric_indices(dimensions.strata.schema)), EDGES + 1

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(self.shape(dimensions)[0])

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        if not self.shape(dimensions)[0]:
            raise ValueError("histograms need at least one numeric column")

    def sum(self, rows: MicroBatch) -> DeviceArray:
        features, are_filled = _numeric_cells(rows)
        edges = BIN_EDGES.value_in(rows)
        edges = even_edges(len(features)) if edges is None else edges
        weights, counts = exact.weights_in_units(rows.weights), []
        for column, values in enumerate(features):
            column_edges = rows.xp.asarray(edges[column].copy(), device=features.device)
            bins = (values > column_edges[:, None]).sum(0)
            counts.append(rows.xp.bincount(bins, weights * are_filled[column], EDGES + 1))
        return rows.xp.stack(counts)


def _unit_vector(squares: Floats) -> tuple[float, ...]:
    """Return the vector of norm 1 whose squared entries are in proportion to `squares`."""
    return tuple(math.sqrt(each / squares.sum()) for each in squares)


class BlockStatistic(ColumnStatistic):
    """The base class of the columns' moments, which are summed separately for each label.

    Each cell is encoded as a *block*, a vector of norm at most 1: one-hot for a category, and
    Chebyshev polynomials for a number. The entries of a row's blocks are its *terms*.
    """

    weights: ClassVar[tuple[float, ...]]
    """The factor on each Chebyshev polynomial, from degree 1. Their squares add up to 1."""

    def spans(self, schema: Schema) -> list[slice]:
        """Return the slice of an encoded row that holds each column's block (its encoded cell).

        Args:
            schema: The query's schema.
        """
        columns = schema.columns.values()
        return consecutive_slices(
            c.width if c.categories else len(self.weights) + 1 for c in columns
        )

    def blocks(self, features: DeviceArray, are_filled: DeviceArray) -> DeviceArray:
        """Return each numeric cell encoded as a vector (its block), along a new last axis.

        A block holds weighted Chebyshev polynomials of the value, and then an indicator of an empty
        cell. Each block is computed from its own feature alone, so no row affects another's.

        Args:
            features: The cells' features, from -1 to 1, in any shape.
            are_filled: Whether each cell has a value, in the same shape.
        """
        xp = namespace(features)
        previous, polynomial, terms = xp.ones_like(features), features, []
        for weight in self.weights:
            terms.append(weight * polynomial.clip(-1, 1) * are_filled)
            previous, polynomial = polynomial, 2 * features * polynomial - previous
        return xp.stack([*terms, xp.ones_like(features) * ~are_filled], -1)

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        schema = dimensions.strata.schema
        terms, classes = Pairs().spans(schema)[-1].stop, len(schema.classes)
        limit = math.isqrt(MAX_PRODUCTS // max(classes, 2))
        if terms > limit:
            raise ValueError(
                f"each row encodes to {terms:,} numbers, and with {classes:,} classes the limit is "
                f"{limit:,}; merge categories, or declare fewer columns"
            )
        if not math.prod(self.shape(dimensions)):
            raise ValueError("moments of pairs of columns need at least two columns")

    def sum(self, rows: MicroBatch) -> DeviceArray:
        xp, schema = rows.xp, rows.strata.schema
        features, are_filled = _numeric_cells(rows)
        shape = self.shape(Dimensions(rows.strata, None))
        total = xp.zeros(shape, dtype=rows.weights.dtype, device=rows.weights.device)
        step = _TERMS_AT_ONCE // (len(features) * len(self.weights) + len(rows.codes))
        for label in range(len(total)):
            (indices,) = xp.where(rows.labels == label)
            for chunk in (indices[at : at + step] for at in range(0, len(indices), step)):
                blocks = self.blocks(features[:, chunk].T, are_filled[:, chunk].T)
                terms = self._terms(schema, blocks, rows.codes[:, chunk])
                total[label] += self._label_sum(terms, rows.weights[chunk], schema)
        return total

    @abstractmethod
    def _label_sum(self, terms: CompactRows, weights: DeviceArray, schema: Schema) -> DeviceArray:
        """Return the exact sum over some rows that all have the same label."""

    def _terms(self, schema: Schema, blocks: DeviceArray, codes: DeviceArray) -> CompactRows:
        """Join the encoded numeric cells (`blocks`) and the one-hot categories, row by row."""
        xp, device = namespace(blocks), blocks.device
        spans, numbers = self.spans(schema), numeric_indices(schema)
        blocks_at = [at for number in numbers for at in range(spans[-1].stop)[spans[number]]]
        one_hot = sorted(set(range(len(spans))) - set(numbers))
        starts = xp.asarray([spans[at].start for at in one_hot], dtype=xp.int64, device=device)
        dense = blocks.reshape(codes.shape[1], len(blocks_at))
        dense_at = xp.asarray(blocks_at, dtype=xp.int64, device=device)
        one_hot_at = codes[one_hot] + starts[:, None]
        return CompactRows(spans[-1].stop, dense, dense_at, one_hot_at, values=dense.T[:0])


class Singles(BlockStatistic):
    """The moments of each single column, for each label.

    Each cell is encoded as a block, a vector of norm at most 1 (see `BlockStatistic`). A row adds
    its weight times each of its C blocks, so the L2 sensitivity is sqrt(C).
    """

    title = "moments of single columns"
    weights = _unit_vector(1 / np.arange(1, 25))
    """The factor on each Chebyshev polynomial, from degree 1.

    High degrees locate narrow peaks. They weigh less, since an error in them moves the fitted
    values less far.
    """

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        schema = dimensions.strata.schema
        return len(schema.classes), max((span.stop for span in self.spans(schema)), default=0)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(len(dimensions.strata.schema.columns))

    def _label_sum(self, terms: CompactRows, weights: DeviceArray, schema: Schema) -> DeviceArray:
        ones = namespace(weights).ones_like(weights)
        return terms.scaled(weights).cut(exact.BITS).sum(ones[None])[0, 0]


class Pairs(BlockStatistic):
    """The joint moments of every pair of columns, for each label.

    Each cell is encoded as a block, a vector of norm at most 1 (see `BlockStatistic`). For each
    pair of columns, a row adds its weight times the outer product of the two blocks. With Q pairs,
    the L2 sensitivity is sqrt(Q).
    """

    title = "moments of pairs of columns"
    weights = _unit_vector(np.array([6.0, 2.0, 1.0]))
    """The factor on each Chebyshev polynomial, from degree 1.

    Degree 1 weighs the most, since it gives the covariance, on which a linear model depends.
    """

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        schema = dimensions.strata.schema
        widths = [span.stop - span.start for span in self.spans(schema)]
        return len(schema.classes), (sum(widths) ** 2 - sum(each**2 for each in widths)) // 2

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(math.comb(len(dimensions.strata.schema.columns), 2))

    def indices(self, schema: Schema) -> Ints:
        """Return where each released sum lies in the flattened x x^T, for an encoded row x.

        Args:
            schema: The query's schema.
        """
        return _cross_column_indices(tuple(span.stop - span.start for span in self.spans(schema)))

    def _label_sum(self, terms: CompactRows, weights: DeviceArray, schema: Schema) -> DeviceArray:
        xp = namespace(weights)
        products = terms.scaled(xp.sqrt(weights)).cut(exact.BITS // 2).moments()
        return products.ravel()[xp.asarray(self.indices(schema), device=weights.device)]


@lru_cache(maxsize=1)
def _cross_column_indices(widths: tuple[int, ...]) -> Ints:
    """Return the flat indices of the products of two different columns, above the diagonal."""
    columns = np.repeat(np.arange(len(widths)), widths)
    return np.flatnonzero(columns[:, None] < columns)
