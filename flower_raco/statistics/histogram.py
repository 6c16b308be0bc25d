"""How many people in each stratum are predicted as each class."""

import math

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.constraints.histogram import count_predictions
from flower_raco.gradients import loss
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class Histogram(Statistic):
    """A row adds its weight to its predicted class, less an equal portion of it to every class.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. With K
    classes, one person so moves the sum by at most sqrt(P (1 - 1/K)) in L2 norm. Centring lowers
    that sensitivity. The server gets the portions back from the strata's sizes.
    """

    title = "histogram of predictions"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights * (1 - 1 / dimensions.strata.shape[1]))

    def sum(self, rows: MicroBatch) -> Placed:
        _, classes = shape = rows.strata.shape
        portions = exact.portions(rows.by_partition(rows.predicted_weights), classes)
        counts = count_predictions(rows.located, loss.predictions(rows.logits), portions, shape)
        return classes * counts - counts.sum(1)[:, None]
