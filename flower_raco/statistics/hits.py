"""By how much the right predictions outnumber the wrong ones in each stratum."""

import math

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.constraints.histogram import count_sizes
from flower_raco.gradients import loss
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class Hits(Statistic):
    """A row adds half its weight to its stratum if its prediction is right, or else takes it off.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. A
    person's weights add up to at most 1, so they move each partition by at most 1/2 in L1 norm, and
    the sum by at most sqrt(P) / 2 in L2 norm. With many classes, that is about half the sensitivity
    of the histogram of predictions, which also tells which mistake was made.
    """

    title = "right less wrong predictions"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.count,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights) / 2

    def sum(self, rows: MicroBatch) -> Placed:
        halves = exact.portions(rows.by_partition(rows.predicted_weights), 2)
        is_right = loss.predictions(rows.logits) == rows.labels
        signed = rows.xp.where(is_right, halves, -halves)
        return count_sizes(rows.located, signed, rows.strata.count)
