"""How many people in each stratum are near a decision boundary."""

import math

from flower_raco.arrays import Placed
from flower_raco.gradients.loss import LONGEST_NEARNESS
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class NearCount(Statistic):
    """A row adds its weight times its nearness to its stratum in each partition.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. With two
    classes the nearness is one number from 0 to 1, and is centred by taking 1/2 from it. One person
    so moves the sum by at most sqrt(P) / 2 in L2 norm. With more classes it is not centred, and
    they move the sum by at most sqrt(2 P).
    """

    title = "count near the boundary"
    needs_nearness = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.count, dimensions.outputs

    def sensitivity(self, dimensions: Dimensions) -> float:
        longest = 0.5 if dimensions.outputs == 1 else LONGEST_NEARNESS
        return longest * math.sqrt(dimensions.squared_weights)

    def sum(self, rows: MicroBatch) -> Placed:
        centred = rows.nearness - 0.5 if len(rows.nearness) == 1 else rows.nearness
        return rows.by_stratum(centred)
