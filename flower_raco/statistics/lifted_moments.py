"""All that least squares needs, in one matrix."""

import math

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch


class LiftedMoments(Statistic):
    """A row adds z zT for z = (features, residual), each scaled and clipped to a norm of 1.

    So |z| is at most sqrt(2). Rows are not weighted: the sample holds one row for each person. Only
    the upper triangle is released, since the lower would repeat its noise.
    """

    title = "moments of features and residuals"
    is_outer_product = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (math.comb(dimensions.width + 2, 2),)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(2)

    def require_fit(self, dimensions: Dimensions) -> None:
        dimensions.require_moments()

    def sum(self, rows: MicroBatch) -> Placed:
        xp, bits = rows.xp, exact.BITS // 2
        residuals = ((rows.targets - rows.logits[0]) / rows.broadcast.clip).clip(-1, 1)
        lifted = rows.inputs.within(rows.strata.schema.radius).beside(residuals)
        # Without noise, cutting would be the only error in a baseline of plain least squares.
        moments = lifted.cut(bits).moments() if rows.is_noised else lifted.moments() * 4.0**bits
        places = xp.arange(lifted.width, device=moments.device)
        return moments[places[:, None] <= places].round()
