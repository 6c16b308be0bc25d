"""How many gradients are long, which steers an adaptive clipping norm."""

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class ClipCount(Statistic):
    """A row adds half its weight if its gradient is longer than the threshold, or minus half.

    One person so moves the count by at most 1/2.
    """

    title = "count of large gradients"
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (1,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 0.5

    def sum(self, rows: MicroBatch) -> Placed:
        norms, threshold = rows.gradients.norms, rows.broadcast.threshold or rows.broadcast.clip
        halves = exact.portions(rows.weights, 2)
        # A norm of NaN is on neither side.
        return (halves * (norms > threshold) - halves * (norms <= threshold)).sum().reshape(1)
