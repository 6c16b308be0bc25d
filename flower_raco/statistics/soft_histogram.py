"""The probability of each class, added up in each stratum."""

import math

from flower_raco.arrays import Placed
from flower_raco.gradients import loss
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class SoftHistogram(Statistic):
    """A row spreads its weight over the classes, by their probabilities at a temperature.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. One
    person so moves the sum by at most sqrt(P) in L2 norm, and by the sum of the partitions' weights
    in L1.
    """

    title = "histogram of probabilities"
    has_l1_sensitivity = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights)

    def l1_sensitivity(self, dimensions: Dimensions) -> float:
        return sum(dimensions.strata.weights)

    def sum(self, rows: MicroBatch) -> Placed:
        shares = rows.xp.nan_to_num(loss.probabilities(rows.broadcast.temperature * rows.logits))
        return rows.by_stratum(shares)
