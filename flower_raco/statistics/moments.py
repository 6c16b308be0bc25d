"""The features' second moments, from which the server whitens them."""

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class Moments(Statistic):
    """A row adds its weight times x xT, with x clipped to the schema's radius and divided by it.

    One person so moves the sum by at most 1 in L2 norm.
    """

    title = "feature moments"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.width, dimensions.width

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        dimensions.require_moments()

    def sum(self, rows: MicroBatch) -> Placed:
        within = rows.features.within(rows.strata.schema.radius)
        return within.scaled(rows.xp.sqrt(rows.weights)).cut(exact.BITS // 2).moments()
