"""Statistics that describe a table's columns and need no model. Queries release them.

`Counts` and `Bins` give each column's distribution. `Singles` and `Pairs` give the moments of
single columns and of pairs of columns, by label, to which a synthetic table can be fitted.

For the moments, each cell is encoded as a *block*: a vector whose L2 norm is at most 1. A
category's block is one-hot. A number's block holds weighted Chebyshev polynomials of its value
scaled to [-1, 1], followed by an indicator of each special value and one of an empty cell. If an
indicator is 1, the rest are 0. A list's block is its features, divided by their largest norm.
Matching such moments is due to Wang et al. (2016) and Musco et al. (2025).
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, Ints, namespace, sums_by_index
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.columns import FIRST_SPECIAL, ListColumn, NumberColumn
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
    return [at for at, each in enumerate(schema.columns.values()) if isinstance(each, NumberColumn)]


def count_widths(schema: Schema) -> dict[str, int]:
    """Return the number of counts that `Counts` has for each column.

    Args:
        schema: The query's schema.
    """
    lists = {n: each.width for n, each in schema.columns.items() if isinstance(each, ListColumn)}
    return schema.coded | lists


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


def dense_slices(schema: Schema) -> dict[str, slice]:
    """Return the slice of a row's dense features that each number and each list occupies.

    Args:
        schema: The query's schema.
    """
    widths = {name: each.width for name, each in schema.columns.items() if not each.categories}
    return dict(zip(widths, consecutive_slices(widths.values()), strict=True))


def numeric_cells(rows: MicroBatch) -> tuple[DeviceArray, DeviceArray]:
    """Return the numeric features, and which of their cells hold amounts, as (columns, rows).

    Args:
        rows: One micro-batch of a query's records.
    """
    schema = rows.strata.schema
    slices = dense_slices(schema).items()
    starts = [at.start for name, at in slices if isinstance(schema.columns[name], NumberColumn)]
    return rows.inputs.rows.numbers.T[starts], rows.codes[numeric_indices(schema)] < FIRST_SPECIAL


class ColumnStatistic(Statistic):
    """A sum that describes a table's columns for a query, and needs no model.

    Each column must be a feature, and must have one integer code, such as a category, in every row.
    """

    def require_fit(self, dimensions: Dimensions) -> None:
        schema = dimensions.strata.schema
        is_plain = list(schema.columns) == list(schema.coded) == list(schema.features)
        has_extra = schema.additive or schema.with_indicators
        if not (schema.for_query and is_plain) or has_extra or not dimensions.family.is_exact:
            raise ValueError(
                f"the {self.title} need a query of numbers, dates, categories and lists"
            )


class Counts(ColumnStatistic):
    """The number of people with each category, special value or empty cell, in each column.

    A row adds its weight to one count in each column, or to up to `at_most` counts of a list. The
    L2 sensitivity is the square root of that number of counts.
    """

    title = "counts of categories and empty cells"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (sum(count_widths(dimensions.strata.schema).values()),)

    def sensitivity(self, dimensions: Dimensions) -> float:
        columns = dimensions.strata.schema.columns.values()
        return math.sqrt(sum(c.at_most if isinstance(c, ListColumn) else 1 for c in columns))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        schema, weights = rows.strata.schema, exact.weights_in_units(rows.weights)
        counts, dense = [], dense_slices(schema)
        for codes, (name, count) in zip(rows.codes, schema.coded.items(), strict=True):
            if isinstance(schema.columns[name], ListColumn):
                counts.append(weights @ rows.inputs.rows.numbers[:, dense[name]])
            else:
                counts.append(sums_by_index(codes, weights, count))
        return rows.xp.concatenate(counts)


def for_each_number(length: int, dimensions: Dimensions) -> tuple[int, ...] | None:
    """Return the shape of a query's argument with a row for each numeric column, if there are any.

    Args:
        length: The length of a row.
        dimensions: The plan's strata, and the sizes of its data and model.
    """
    schema = dimensions.strata.schema
    numbers = len(numeric_indices(schema))
    return (numbers, length) if schema.for_query and numbers else None


BIN_EDGES = Argument("edges", is_positive=False, shape=partial(for_each_number, EDGES))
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
        return math.sqrt(len(numeric_indices(dimensions.strata.schema)))

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        if not numeric_indices(dimensions.strata.schema):
            raise ValueError(f"the {self.title} need at least one numeric column")

    def sum(self, rows: MicroBatch) -> DeviceArray:
        return rows.xp.stack([sums_by_index(*each, EDGES + 1) for each in binned_cells(rows)])


def binned_cells(rows: MicroBatch) -> Iterator[tuple[DeviceArray, DeviceArray]]:
    """Yield each numeric column's bin for every row, and the row's weight in fixed-point units.

    The weight is 0 if the cell holds no amount.

    Args:
        rows: One micro-batch of a query's records.
    """
    features, are_filled = numeric_cells(rows)
    edges, weights = BIN_EDGES.value_in(rows), exact.weights_in_units(rows.weights)
    edges = even_edges(len(features)) if edges is None else edges
    for column, values in enumerate(features):
        column_edges = rows.xp.asarray(edges[column].copy(), device=features.device)
        yield (values > column_edges[:, None]).sum(0), weights * are_filled[column]


def _unit_vector(squares: Floats) -> tuple[float, ...]:
    """Return the vector of norm 1 whose squared entries are in proportion to `squares`."""
    return tuple(math.sqrt(each / squares.sum()) for each in squares)


class BlockStatistic(ColumnStatistic):
    """The base class of the columns' moments, which are summed separately for each label.

    Each cell is encoded as a *block*, a vector of norm at most 1: one-hot for a category,
    Chebyshev polynomials for a number, and scaled features for a list. The entries of a row's
    blocks are its *terms*.
    """

    weights: ClassVar[tuple[float, ...]]
    """The factor on each Chebyshev polynomial, from degree 1. Their squares add up to 1."""

    def spans(self, schema: Schema) -> list[slice]:
        """Return the slice of an encoded row that holds each column's block (its encoded cell).

        Args:
            schema: The query's schema.
        """
        return consecutive_slices(
            len(self.weights) + len(c.special) + 1 if isinstance(c, NumberColumn) else c.width
            for c in schema.columns.values()
        )

    def polynomials(self, features: DeviceArray) -> DeviceArray:
        """Return the weighted Chebyshev polynomials of each feature, along a new last axis.

        Each is computed from its own feature alone, so no row affects another's.

        Args:
            features: The cells' features, from -1 to 1, in any shape.
        """
        xp = namespace(features)
        previous, polynomial, terms = xp.ones_like(features), features, []
        for weight in self.weights:
            terms.append(weight * polynomial.clip(-1, 1))
            previous, polynomial = polynomial, 2 * features * polynomial - previous
        return xp.stack(terms, -1)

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
        features, are_filled = numeric_cells(rows)
        shape = self.shape(Dimensions(rows.strata, None))
        total = xp.zeros(shape, dtype=rows.weights.dtype, device=rows.weights.device)
        step = _TERMS_AT_ONCE // (len(features) * len(self.weights) + schema.kept)
        for label in range(len(total)):
            (indices,) = xp.where(rows.labels == label)
            for chunk in (indices[at : at + step] for at in range(0, len(indices), step)):
                polynomials = self.polynomials(features[:, chunk]) * are_filled[:, chunk, None]
                numbers, codes = rows.inputs.rows.numbers[chunk], rows.codes[:, chunk]
                terms = self._terms(schema, polynomials, numbers, codes)
                total[label] += self._label_sum(terms, rows.weights[chunk], schema)
        return total

    @abstractmethod
    def _label_sum(self, terms: CompactRows, weights: DeviceArray, schema: Schema) -> DeviceArray:
        """Return the exact sum over some rows that all have the same label."""

    def _terms(
        self, schema: Schema, polynomials: DeviceArray, numbers: DeviceArray, codes: DeviceArray
    ) -> CompactRows:
        """Join each row's blocks, given its numbers' polynomials, dense features and codes."""
        xp, device = namespace(codes), codes.device
        spans, slices, of_numbers = self.spans(schema), dense_slices(schema), iter(polynomials)
        blocks, blocks_at, one_hot = [numbers[:, :0]], list[int](), []
        for at, (name, column) in enumerate(schema.columns.items()):
            if column.categories:
                one_hot.append(at)
                continue
            if isinstance(column, NumberColumn):
                others = xp.arange(len(column.special) + 1, device=device) + FIRST_SPECIAL
                blocks += (
                    next(of_numbers),
                    xp.ones_like(numbers[:, :1]) * (codes[at, :, None] == others),
                )
            else:
                blocks.append(numbers[:, slices[name]] / column.radius)
            blocks_at += range(spans[at].start, spans[at].stop)
        starts = xp.asarray([spans[at].start for at in one_hot], dtype=xp.int64, device=device)
        dense, dense_at = (
            xp.concatenate(blocks, 1),
            xp.asarray(blocks_at, dtype=xp.int64, device=device),
        )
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
