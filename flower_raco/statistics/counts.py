"""How many people have each category, and a whole number, a fraction or nothing in each number."""

import math

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions
from flower_raco.statistics.micro_batch import MicroBatch
from flower_raco.statistics.of_columns import OfColumns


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
