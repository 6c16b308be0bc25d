"""The gradient of the loss, with each row's clipped."""

from flower_raco.arrays import Placed
from flower_raco.gradients import clipping
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.rows import Rows


class Gradient(Statistic):
    """A row adds its weight times its gradient, clipped to the query's norm and divided by it."""

    name, title = "gradient", "clipped gradient"
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.parameters

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def sum(self, rows: Rows) -> Placed:
        query = rows.query
        return clipping.clipped_sum(rows.gradients, rows.weights, query.clip, query.stability or 0)
