"""How many people are in each stratum."""

import math

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.constraints.histogram import count_sizes
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class Sizes(Statistic):
    """A row adds its weight to its stratum in each partition.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. One
    person so moves the sum by at most sqrt(P) in L2 norm.
    """

    title = "cell sizes"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.count,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights)

    def sum(self, rows: MicroBatch) -> Placed:
        portions = exact.portions(rows.by_partition(rows.weights))
        return count_sizes(rows.located, portions, rows.strata.count)
