"""The first and second moments of the features.

The means give the coordinator the average row, and show which one-hot features no row uses. The
second moments serve whitening. The lifted moments, which are second moments of the features with
the residual appended, serve least squares.
"""

import math

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch


class Means(Statistic):
    """The sum of the rows' feature vectors.

    A row adds its weight times x, where x is its features, clipped to the schema's radius (the
    largest possible norm of a row) and divided by that radius. The L2 sensitivity is therefore 1.
    """

    title = "feature means"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.width,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        if dimensions.strata.schema.input:
            raise ValueError("feature means need a table's columns, not arrays such as images")

    def sum(self, rows: MicroBatch) -> DeviceArray:
        clipped = rows.features.within(rows.strata.schema.radius)
        terms = clipped.scaled(rows.weights).cut(exact.BITS)
        return terms.sum(rows.xp.ones_like(rows.weights)[None])[0, 0]


class Moments(Statistic):
    """The sum of the outer products of the rows' feature vectors.

    A row adds its weight times x x^T, where x is its features, clipped to the schema's radius (the
    largest possible norm of a row) and divided by that radius. The L2 sensitivity is therefore 1.
    """

    title = "second moments of the features"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.width, dimensions.width

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        dimensions.require_moments()

    def sum(self, rows: MicroBatch) -> DeviceArray:
        clipped = rows.features.within(rows.strata.schema.radius)
        roots, bits = rows.xp.sqrt(rows.weights), exact.BITS // 2
        if rows.strata.schema.weight and not rows.is_noised:
            # Truncating after weighting would set a weighted row apart from its repeats.
            return clipped.cut(bits).scaled(roots).moments().round()
        return clipped.scaled(roots).cut(bits).moments()


RADIUS = Argument("radius")
"""The norm to which `LiftedMoments` clips a row's features. By default, the largest possible."""
FEATURE_SHARE = Argument("feature_share")
"""The features' share of the squared norm of z in `LiftedMoments`. By default it is a half."""


class LiftedMoments(Statistic):
    """The sum of z z^T, where z joins a row's features and its residual, each clipped and scaled.

    The features' squared norm is at most 2 * `feature_share`, and the squared residual is at most
    2 - 2 * `feature_share`. So the norm of z is at most sqrt(2). If the features are clipped, the
    residual is scaled down by the same factor. A long row then has less weight, but still supports
    the same regression line.

    Rows are not weighted by person, since the sample holds one row of each person. With
    `data.weight`, z is multiplied by the root of the row's scaled weight, which only shortens it.
    Only the upper triangle is released, since the lower one would repeat the same noise.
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

    def sum(self, rows: MicroBatch) -> DeviceArray:
        bits = exact.BITS // 2
        feature_norm, residual_norm = lifted_norms(FEATURE_SHARE.value_in(rows))
        # No feature is above 1, so this floor keeps each coordinate of z within 1 too.
        radius = max(RADIUS.value_in(rows) or rows.strata.schema.radius, feature_norm)
        factors = radius / rows.inputs.rows.lengths().clip(min=radius)
        factors = factors * rows.xp.sqrt(rows.scaled_weights)
        residuals = ((rows.targets - rows.logits[0]) / rows.broadcast.clip).clip(-1, 1)
        features = rows.inputs.rows.scaled(factors * (feature_norm / radius))
        lifted = features.beside(residuals * factors * residual_norm)
        # A run without noise is a baseline of ordinary least squares, so do not truncate there.
        moments = lifted.cut(bits).moments() if rows.is_noised else lifted.moments() * 4.0**bits
        indices = rows.xp.arange(lifted.width, device=moments.device)
        return moments[indices[:, None] <= indices].round()


def lifted_norms(feature_share: float | None) -> tuple[float, float]:
    """Return the norms to which least squares scales a row's features and its residual.

    `LiftedMoments` joins the two into one vector, whose squared norm is at most 2.

    Args:
        feature_share: The features' share of that squared norm. It is clamped to between 0.5 and 1,
            and None means 0.5.

    Returns:
        The largest norm of the features, and the largest magnitude of the residual.
    """
    share = min(max(feature_share or 0.5, 0.5), 1.0)
    return math.sqrt(2 * share), math.sqrt(2 - 2 * share)
