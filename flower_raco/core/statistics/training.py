"""The sums of a training step: the clipped gradient, and inputs to clipping and constraints."""

import math

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Ints
from flower_raco.core.gradients import clipping, loss
from flower_raco.core.models.model import Model
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch

STABILITY = Argument("stability", 0)
"""A constant that is added to each gradient's norm before the gradient is clipped."""
THRESHOLD = Argument("threshold")
"""The gradient norm with which `ClipCount` compares. By default it is the clipping norm."""
LABEL_WEIGHTS = Argument(
    "label_weights", shape=lambda dimensions: (2,) if dimensions.strata.shape[1] == 2 else None
)
"""With two classes, the factor on each label's clipped gradients. A site caps it at 1."""
ROW_NORM = Argument("row_norm", 1)
"""The norm to which `Slopes` clips a whitened row."""


class Gradient(Statistic):
    """The sum of the rows' clipped gradients.

    A row adds its weight times its gradient, clipped to the clipping norm and divided by that norm.
    The L2 sensitivity is therefore 1, whatever the coordinator sends, provided that the model lets
    no record affect another record's gradient. Label weights can only shorten a row's term.
    """

    title = "clipped gradient"
    arguments = (STABILITY, LABEL_WEIGHTS)
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.gradient

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def sum(self, rows: MicroBatch) -> DeviceArray:
        return self.added_to(None, rows)

    def added_to(self, total: DeviceArray | None, rows: MicroBatch) -> DeviceArray:
        """Add directly to the total, to avoid a copy of what may be millions of entries."""
        clip, stability = rows.broadcast.clip, STABILITY.value_in(rows)
        weights, by_label = rows.weights, LABEL_WEIGHTS.value_in(rows)
        if by_label is not None:
            first, second = by_label.clip(0, 1).tolist()
            weights = rows.xp.where(rows.labels == 0, first * weights, second * weights)
        return clipping.clipped_sum(rows.gradients, weights, clip, stability, total)

    def finished(self, total: Ints, model: Model) -> Ints:
        return model.finished(total)


class ClipCount(Statistic):
    """A centred count of the gradients whose norm exceeds a threshold.

    A row adds half its weight if its gradient's norm is above the threshold, and otherwise
    subtracts as much. The sensitivity is therefore 1/2.
    """

    title = "count of large gradients"
    arguments = (THRESHOLD,)
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (1,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 0.5

    def sum(self, rows: MicroBatch) -> DeviceArray:
        norms, threshold = rows.gradients.norms, THRESHOLD.value_in(rows) or rows.broadcast.clip
        halves = exact.weights_in_units(rows.weights, 2)
        # A norm of NaN fails both comparisons, and so adds nothing.
        return (halves * (norms > threshold) - halves * (norms <= threshold)).sum().reshape(1)


class BoundaryCount(Statistic):
    """A soft count of the rows near the decision boundary, in each stratum of label and group.

    It is the sum of the softmax slopes 4p(1-p), where p is a predicted probability.

    A row adds its weight times its softmax slope to one stratum of each partition (way of dividing
    the rows into strata). Let P be the sum of the partitions' squared weights. With two classes,
    the slope is one number from 0 to 1, and is centred by subtracting 1/2, so the L2 sensitivity is
    sqrt(P) / 2. With more classes the slope is not centred, and the L2 sensitivity is sqrt(2 P).
    """

    title = "count near the decision boundary"
    needs_softmax_slope = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.count, dimensions.outputs

    def sensitivity(self, dimensions: Dimensions) -> float:
        largest_norm = 0.5 if dimensions.outputs == 1 else loss.MAX_SOFTMAX_SLOPE_NORM
        return largest_norm * math.sqrt(dimensions.squared_weights)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        centred = rows.softmax_slope - 0.5 if len(rows.softmax_slope) == 1 else rows.softmax_slope
        return rows.by_stratum(centred)


class SoftHistogram(Statistic):
    """The sum of the predicted probabilities in each stratum (combination of label and groups).

    The logits are first multiplied by the request's `temperature`. A row spreads its weight over
    the classes in one stratum of each partition (way of dividing the rows into strata). The L2
    sensitivity is therefore the L2 norm of the partitions' weights, and the L1 sensitivity is their
    sum.
    """

    title = "histogram of probabilities"
    has_l1_sensitivity = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights)

    def l1_sensitivity(self, dimensions: Dimensions) -> float:
        return sum(dimensions.strata.weights)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        probabilities = loss.probabilities(rows.broadcast.temperature * rows.logits)
        return rows.by_stratum(rows.xp.nan_to_num(probabilities))


MAX_SLOPES = 2**20
"""The most numbers in `Slopes`, whose array a site fills for each micro-batch and partition."""


class Slopes(Statistic):
    """The sum in each stratum of the rows' features times their softmax slopes, for a linear model.

    It tells how the predicted rates in each stratum (combination of label and groups) change with
    the parameters. A row adds weight * s z^T / max(row_norm, |z|), where s is its softmax slope
    4p(1-p), and z is its features times the whitening matrix, if there is one. It does so once for
    each of the Q sets of group columns in the plan's `crossings`, each of which partitions the rows
    into strata. The L2 sensitivity is therefore sqrt(Q), or sqrt(2 Q) with more than two classes. A
    separate partition of the label serves no constraint, and so has no slopes.
    """

    title = "gradients of the predicted rates"
    arguments = (ROW_NORM,)
    needs_softmax_slope = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        crossed = dimensions.strata.crossed
        return crossed.stop - crossed.start, dimensions.outputs, dimensions.width

    def sensitivity(self, dimensions: Dimensions) -> float:
        largest_norm = 1.0 if dimensions.outputs == 1 else loss.MAX_SOFTMAX_SLOPE_NORM
        return largest_norm * math.sqrt(len(dimensions.strata.crossings))

    def require_fit(self, dimensions: Dimensions) -> None:
        if not dimensions.family.has_coefficients:
            raise ValueError("only a linear model has slopes (gradients of the predicted rates)")
        size = math.prod(self.shape(dimensions))
        if size > MAX_SLOPES:
            raise ValueError(f"rate gradients need {size:,} numbers; the limit is {MAX_SLOPES:,}")

    def sum(self, rows: MicroBatch) -> DeviceArray:
        whitened, crossed = rows.whitened, rows.strata.crossed
        divisors = whitened.norms.clip(min=ROW_NORM.value_in(rows))
        factors = rows.softmax_slope * (rows.predicted_weights / divisors)
        located = rows.located[-len(rows.strata.crossings) :] - crossed.start
        return sum(whitened.sum(factors, each, crossed.stop - crossed.start) for each in located)

    def finished(self, total: Ints, model: Model) -> Ints:
        return model.finished(total).swapaxes(0, 1)
