"""The features' means, which tell the server the average row and the slots that no row uses."""

import math

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Placed
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch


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


RADIUS = Argument("radius")
"""The norm to which the lifted moments clip a row. By default it is the schema's radius."""
FEATURE_SHARE = Argument("feature_share")
"""The features' share of a lifted row's squared norm. By default it is a half."""


class LiftedMoments(Statistic):
    """A row adds z zT for z = (features, residual), each clipped and scaled.

    The features' squared norm is at most twice the broadcast's `feature_share`, and the residual's
    square at most the rest of 2. So |z| is at most sqrt(2). Where the features are clipped, the
    residual is scaled down with them: a long row counts for less, and tells of the same line.

    Rows are not weighted by person: the sample holds one row for each. Only the upper triangle is
    released, since the lower would repeat its noise.
    """

    title = "moments of features and residuals"
    arguments = (RADIUS, FEATURE_SHARE)
    is_outer_product = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (math.comb(dimensions.width + 2, 2),)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(2)

    def require_fit(self, dimensions: Dimensions) -> None:
        dimensions.require_moments()

    def sum(self, rows: MicroBatch) -> Placed:
        xp, bits, broadcast = rows.xp, exact.BITS // 2, rows.broadcast
        of_features, of_residual = lengths_in_z(FEATURE_SHARE.value_in(rows))
        # No feature is above 1, so this floor keeps each coordinate of z within 1 too.
        radius = max(RADIUS.value_in(rows) or rows.strata.schema.radius, of_features)
        factors = radius / rows.inputs.rows.lengths().clip(min=radius)
        residuals = ((rows.targets - rows.logits[0]) / broadcast.clip).clip(-1, 1)
        features = rows.inputs.rows.scaled(factors * (of_features / radius))
        lifted = features.beside(residuals * factors * of_residual)
        # Without noise, cutting would be the only error in a baseline of plain least squares.
        moments = lifted.cut(bits).moments() if rows.is_noised else lifted.moments() * 4.0**bits
        places = xp.arange(lifted.width, device=moments.device)
        return moments[places[:, None] <= places].round()


def lengths_in_z(feature_share: float | None) -> tuple[float, float]:
    """The largest norms of z's features and of its residual. Their squares add up to 2.

    Args:
        feature_share: The features' share of that. It counts as at least a half, and at most all.
    """
    share = min(max(feature_share or 0.5, 0.5), 1.0)
    return math.sqrt(2 * share), math.sqrt(2 - 2 * share)
