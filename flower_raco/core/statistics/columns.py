"""What the statistics share that describe a table's own columns, and need no model.

A table's mixed moments of degree one and two, by label, to which another table can be fitted.

Each cell stands for a *block* of terms whose L2 norm is at most 1. A category's is one-hot. A
number's holds weighted Chebyshev polynomials of its feature, and last a term that is 1 in place of
them all if the cell is empty. Matching such moments is due to Wang et al. (2016) and Musco et al.
(2025).
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Ints, Placed, namespace
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.columns import EMPTY
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch


class OfColumns(Statistic):
    """A sum over a query's columns, each of which is a feature with one code in every row."""

    def require_fit(self, dimensions: Dimensions) -> None:
        schema = dimensions.strata.schema
        is_plain = list(schema.columns) == list(schema.coded) == list(schema.features)
        has_more = schema.additive or schema.with_indicators
        if not (schema.for_query and is_plain) or has_more or not dimensions.family.is_exact:
            raise ValueError(f"only a query of numbers, dates and categories has {self.title}")


def numbers_of(schema: Schema) -> list[int]:
    """The places of the numbers and dates among the columns."""
    return [at for at, column in enumerate(schema.columns.values()) if not column.categories]


def numbers_in(rows: MicroBatch) -> tuple[Placed, Placed]:
    """The numbers' features, and whether each cell is filled. Both are (numbers, rows)."""
    return rows.inputs.rows.numbers[:, :-1].T, rows.codes[numbers_of(rows.strata.schema)] != EMPTY


def end_to_end(widths: Iterable[int]) -> list[slice]:
    """Where blocks of these widths lie in one vector."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


class Counts(OfColumns):
    """A row adds its weight to its code in each column.

    With C columns, one person so moves the sum by at most sqrt(C) in L2 norm.
    """

    title = "counts of categories and empty cells"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (sum(dimensions.strata.schema.coded.values()),)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(len(dimensions.strata.schema.coded))

    def sum(self, rows: MicroBatch) -> Placed:
        portions = exact.portions(rows.weights)
        columns = zip(rows.codes, rows.strata.schema.coded.values(), strict=True)
        return rows.xp.concatenate([rows.xp.bincount(own, portions, n) for own, n in columns])


EDGES = 63
"""The edges of one number's bins. Four rounds of so many can close in on a millionth of a range."""


def even_edges(numbers: int) -> Placed:
    return np.tile(np.linspace(-1, 1, EDGES), (numbers, 1))


def _shape_of_edges(dimensions: Dimensions) -> tuple[int, ...] | None:
    schema = dimensions.strata.schema
    return (len(numbers_of(schema)), EDGES) if schema.for_query and numbers_of(schema) else None


BIN_EDGES = Argument("edges", is_positive=False, shape=_shape_of_edges)
"""For each numeric column, the features at which one of its bins ends and the next begins."""


class Bins(OfColumns):
    """For each number that it has, a row adds its weight to the bin of how many edges lie below.

    That is one bin whatever the edges are, and takes the same work. With N numbers, one person so
    moves the sum by at most sqrt(N) in L2 norm.
    """

    title = "histograms of the numbers"
    arguments = (BIN_EDGES,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return len(numbers_of(dimensions.strata.schema)), EDGES + 1

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(self.shape(dimensions)[0])

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        if not self.shape(dimensions)[0]:
            raise ValueError("a table without numbers has no bins")

    def sum(self, rows: MicroBatch) -> Placed:
        xp, (features, are_filled), edges = rows.xp, numbers_in(rows), BIN_EDGES.value_in(rows)
        edges = even_edges(len(features)) if edges is None else edges
        portions = exact.portions(rows.weights)

        def counts(at: int) -> Placed:
            own = xp.asarray(edges[at].copy(), device=features.device)
            below = (features[at] > own[:, None]).sum(0)
            return xp.bincount(below, portions * are_filled[at], EDGES + 1)

        return xp.stack([counts(at) for at in range(len(features))])


MAX_PRODUCTS = 8_000_000
"""The limit on the classes times the square of a row's terms. A fit to more takes many minutes."""
_TERMS_AT_ONCE = 2**20
"""How many numbers' terms are formed at a time. A row has many more than it has features."""


def _unit(squares: Floats) -> tuple[float, ...]:
    return tuple(math.sqrt(each / squares.sum()) for each in squares)


class OfBlocks(OfColumns):
    """A sum for each label, over the blocks of its rows."""

    weights: ClassVar[tuple[float, ...]]
    """The factor on each polynomial, from degree 1. Their squares add up to 1."""

    def spans(self, schema: Schema) -> list[slice]:
        """Where each column's block lies among a row's terms."""
        columns = schema.columns.values()
        return end_to_end(c.width if c.categories else len(self.weights) + 1 for c in columns)

    def blocks(self, features: Placed, are_filled: Placed) -> Placed:
        """Numbers' blocks, along a new last axis. Each is worked out from its own feature alone."""
        xp = namespace(features)
        lower, polynomial, terms = xp.ones_like(features), features, []
        for weight in self.weights:
            terms.append(weight * polynomial.clip(-1, 1) * are_filled)
            lower, polynomial = polynomial, 2 * features * polynomial - lower
        return xp.stack([*terms, xp.ones_like(features) * ~are_filled], -1)

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        schema = dimensions.strata.schema
        terms, classes = Pairs().spans(schema)[-1].stop, len(schema.classes)
        if terms > (most := math.isqrt(MAX_PRODUCTS // max(classes, 2))):
            raise ValueError(
                f"the columns make {terms:,} terms, and with {classes:,} classes the limit is "
                f"{most:,}; gather categories, or declare fewer columns"
            )
        if not math.prod(self.shape(dimensions)):
            raise ValueError("one column makes no pair")

    def sum(self, rows: MicroBatch) -> Placed:
        xp, schema, (features, are_filled) = rows.xp, rows.strata.schema, numbers_in(rows)
        shape = self.shape(Dimensions(rows.strata, None))
        total = xp.zeros(shape, dtype=rows.weights.dtype, device=rows.weights.device)
        step = _TERMS_AT_ONCE // (len(features) * len(self.weights) + len(rows.codes))
        for label in range(len(total)):
            (own,) = xp.where(rows.labels == label)
            for some in (own[at : at + step] for at in range(0, len(own), step)):
                terms = self._terms(
                    schema, features[:, some], are_filled[:, some], rows.codes[:, some]
                )
                total[label] += self._of_label(terms, rows.weights[some], schema)
        return total

    @abstractmethod
    def _of_label(self, terms: CompactRows, weights: Placed, schema: Schema) -> Placed:
        """The exact sum over some rows that have one label."""

    def _terms(
        self, schema: Schema, features: Placed, are_filled: Placed, codes: Placed
    ) -> CompactRows:
        """Some rows' blocks, end to end."""
        xp, device = namespace(features), features.device
        spans, numbers = self.spans(schema), numbers_of(schema)
        blocks = self.blocks(features.T, are_filled.T)
        blocks_at = [at for number in numbers for at in range(spans[-1].stop)[spans[number]]]
        one_hot = sorted(set(range(len(spans))) - set(numbers))
        starts = xp.asarray([spans[at].start for at in one_hot], dtype=xp.int64, device=device)
        return CompactRows(
            width=spans[-1].stop,
            numbers=blocks.reshape(codes.shape[1], len(blocks_at)),
            numbers_at=xp.asarray(blocks_at, dtype=xp.int64, device=device),
            places=codes[one_hot] + starts[:, None],
            values=features[:0],
        )


class Singles(OfBlocks):
    """A row adds its weight times each of its blocks to its label's sums.

    With C columns, one person so moves the sum by at most sqrt(C) in L2 norm.
    """

    title = "moments of single columns"
    weights = _unit(1 / np.arange(1, 25))
    """The higher degrees place a number's lumps. They move it less far, and weigh less."""

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        schema = dimensions.strata.schema
        return len(schema.classes), max((span.stop for span in self.spans(schema)), default=0)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(len(dimensions.strata.schema.columns))

    def _of_label(self, terms: CompactRows, weights: Placed, schema: Schema) -> Placed:
        ones = namespace(weights).ones_like(weights)
        return terms.scaled(weights).cut(exact.BITS).sum(ones[None])[0, 0]


class Pairs(OfBlocks):
    """For each two columns, a row adds its weight times their blocks' outer product.

    With P pairs of columns, one person so moves the sum by at most sqrt(P) in L2 norm.
    """

    title = "moments of pairs of columns"
    weights = _unit(np.array([6.0, 2.0, 1.0]))
    """Degree 1 gives the covariance, on which a linear model rests, so it weighs the most."""

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        schema = dimensions.strata.schema
        widths = [span.stop - span.start for span in self.spans(schema)]
        return len(schema.classes), (sum(widths) ** 2 - sum(each**2 for each in widths)) // 2

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(math.comb(len(dimensions.strata.schema.columns), 2))

    def places(self, schema: Schema) -> Ints:
        """Where each of a label's sums lies in the flat matrix of all products of two terms."""
        return _across(tuple(span.stop - span.start for span in self.spans(schema)))

    def _of_label(self, terms: CompactRows, weights: Placed, schema: Schema) -> Placed:
        xp = namespace(weights)
        products = terms.scaled(xp.sqrt(weights)).cut(exact.BITS // 2).moments()
        return products.ravel()[xp.asarray(self.places(schema), device=weights.device)]


@lru_cache(maxsize=1)
def _across(widths: tuple[int, ...]) -> Ints:
    columns = np.repeat(np.arange(len(widths)), widths)
    return np.flatnonzero(columns[:, None] < columns)
