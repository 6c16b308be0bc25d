"""The features' means, which tell the server the average row and the slots that no row uses."""

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class Means(Statistic):
    """A row adds its weight times x, with x clipped to the schema's radius and divided by it.

    One person so moves the sum by at most 1 in L2 norm.
    """

    title = "feature means"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.width,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        if dimensions.strata.schema.input:
            raise ValueError("only a table has feature means")

    def sum(self, rows: MicroBatch) -> Placed:
        within = rows.features.within(rows.strata.schema.radius)
        terms = within.scaled(rows.weights).cut(exact.BITS)
        return terms.sum(rows.xp.ones_like(rows.weights)[None])[0, 0]
