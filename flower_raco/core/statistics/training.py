"""The gradient of the loss, summed over rows after each row's gradient is clipped."""

import math

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Ints, Placed
from flower_raco.core.gradients import clipping, loss
from flower_raco.core.gradients.loss import MAX_SOFTMAX_SLOPE_NORM
from flower_raco.core.models.model import Model
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch

STABILITY = Argument("stability", 0)
"""A constant that is added to each gradient's norm before the gradient is clipped."""
THRESHOLD = Argument("threshold")
"""The norm above which a gradient counts as long. By default it is the clipping norm."""
ROW_NORM = Argument("row_norm", 1)
"""The norm to which the slopes clip a whitened row."""


class Gradient(Statistic):
    """A row adds its weight times its gradient, clipped to a norm and divided by that norm.

    One person so moves the sum by at most 1 in L2 norm, whatever the broadcast, provided that the
    model keeps records apart.
    """

    title = "clipped gradient"
    arguments = (STABILITY,)
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.parameters

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def sum(self, rows: MicroBatch) -> Placed:
        return self.added_to(None, rows)

    def added_to(self, total: Placed | None, rows: MicroBatch) -> Placed:
        """Add straight to the total, since a network's may have millions of entries."""
        clip, stability = rows.broadcast.clip, STABILITY.value_in(rows)
        return clipping.clipped_sum(rows.gradients, rows.weights, clip, stability, total)

    def finished(self, total: Ints, model: Model) -> Ints:
        return model.finished(total)


class ClipCount(Statistic):
    """A row adds half its weight if its gradient is longer than the threshold, or minus half.

    One person so moves the count by at most 1/2.
    """

    title = "count of large gradients"
    arguments = (THRESHOLD,)
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (1,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 0.5

    def sum(self, rows: MicroBatch) -> Placed:
        norms, threshold = rows.gradients.norms, THRESHOLD.value_in(rows) or rows.broadcast.clip
        halves = exact.portions(rows.weights, 2)
        # A norm of NaN is on neither side.
        return (halves * (norms > threshold) - halves * (norms <= threshold)).sum().reshape(1)


class BoundaryCount(Statistic):
    """A row adds its weight times its nearness to its stratum in each partition.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. With two
    classes the nearness is one number from 0 to 1, and is centred by taking 1/2 from it. One person
    so moves the sum by at most sqrt(P) / 2 in L2 norm. With more classes it is not centred, and
    they move the sum by at most sqrt(2 P).
    """

    title = "count near the boundary"
    needs_softmax_slope = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.count, dimensions.outputs

    def sensitivity(self, dimensions: Dimensions) -> float:
        longest = 0.5 if dimensions.outputs == 1 else MAX_SOFTMAX_SLOPE_NORM
        return longest * math.sqrt(dimensions.squared_weights)

    def sum(self, rows: MicroBatch) -> Placed:
        centred = rows.softmax_slope - 0.5 if len(rows.softmax_slope) == 1 else rows.softmax_slope
        return rows.by_stratum(centred)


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


MAX_SLOPES = 2**20
"""The most numbers in the slopes, which a site sums anew for each micro-batch and partition."""


class Slopes(Statistic):
    """A row adds weight * nearness zT / max(row_norm, |z|) to its stratum in each crossing.

    Here z is the row times the basis, if there is one. With Q crossings, one person so moves the
    sum by at most sqrt(Q) in L2 norm, or by sqrt(2 Q) with more than two classes. A label that
    stands apart serves no constraint, and has no slopes.
    """

    title = "slopes of the predictions"
    arguments = (ROW_NORM,)
    needs_softmax_slope = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        crossed = dimensions.strata.crossed
        return crossed.stop - crossed.start, dimensions.outputs, dimensions.width

    def sensitivity(self, dimensions: Dimensions) -> float:
        longest = 1.0 if dimensions.outputs == 1 else MAX_SOFTMAX_SLOPE_NORM
        return longest * math.sqrt(len(dimensions.strata.crossings))

    def require_fit(self, dimensions: Dimensions) -> None:
        if not dimensions.family.has_coefficients:
            raise ValueError("only a linear model has slopes")
        if (size := math.prod(self.shape(dimensions))) > MAX_SLOPES:
            raise ValueError(f"the slopes have {size:,} numbers and the limit is {MAX_SLOPES:,}")

    def sum(self, rows: MicroBatch) -> Placed:
        whitened = rows.whitened
        clipped = whitened.norms.clip(min=ROW_NORM.value_in(rows))
        sizes = rows.softmax_slope * (rows.predicted_weights / clipped)
        crossed = rows.strata.crossed
        located = rows.located[-len(rows.strata.crossings) :] - crossed.start
        return sum(whitened.sum(sizes, each, crossed.stop - crossed.start) for each in located)

    def finished(self, total: Ints, model: Model) -> Ints:
        return model.finished(total).swapaxes(0, 1)
