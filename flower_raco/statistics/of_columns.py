"""What the statistics share that describe a table's own columns, and need no model."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

from flower_raco.arrays import Placed
from flower_raco.data.columns.number import EMPTY
from flower_raco.data.schema import Schema
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class OfColumns(Statistic):
    """A sum over a query's columns, each of which is a feature with one code in every row."""

    def require_fit(self, dimensions: Dimensions) -> None:
        schema = dimensions.strata.schema
        is_plain = list(schema.columns) == list(schema.coded) == list(schema.features)
        has_more = schema.additive or schema.with_indicators
        if not (schema.for_query and is_plain) or has_more or dimensions.network:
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
