"""The gradient of the loss, summed over rows after each row's gradient is clipped."""

from flower_raco.arrays import Ints, Placed
from flower_raco.gradients import clipping
from flower_raco.models.model import Model
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class Gradient(Statistic):
    """A row adds its weight times its gradient, clipped to a norm and divided by that norm.

    One person so moves the sum by at most 1 in L2 norm, whatever the broadcast, provided that the
    model keeps records apart.
    """

    title = "clipped gradient"
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.parameters

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def sum(self, rows: MicroBatch) -> Placed:
        return self.added_to(None, rows)

    def added_to(self, total: Placed | None, rows: MicroBatch) -> Placed:
        """Add straight to the total, since a network's may have millions of entries."""
        clip, stability = rows.broadcast.clip, rows.broadcast.stability or 0
        return clipping.clipped_sum(rows.gradients, rows.weights, clip, stability, total)

    def finished(self, total: Ints, model: Model) -> Ints:
        return model.finished(total)
