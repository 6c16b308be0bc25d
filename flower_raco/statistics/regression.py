"""The sums with which a regression is prepared and checked.

In each, the terms of one row add up, in size, to at most the row's weight. One person's weights add
up to at most 1, so that person moves the sum by at most 1 in L2 norm, whatever the broadcast is.
"""

from abc import abstractmethod
from typing import ClassVar

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.geometric import GeometricGrid
from flower_raco.statistics.micro_batch import MicroBatch


class OfRegression(Statistic):
    """A sum in which a row shares out its weight, so that one person moves it by at most 1."""

    needs_range = True

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        dimensions.require_moments()


class _OnGrid(OfRegression):
    grid: ClassVar[GeometricGrid]

    @abstractmethod
    def values(self, rows: MicroBatch) -> Placed:
        """Each row's value, in the units in which the grid ends at 1."""

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return self.grid.knots.shape

    def sum(self, rows: MicroBatch) -> Placed:
        return self.grid.counts(self.values(rows), rows.weights)


class Residuals(_OnGrid):
    """A histogram of the label less the model's score, over the width of the label's range.

    One person moves it by at most 1 in L2 norm.
    """

    title = "histogram of residuals"
    grid = GeometricGrid(octaves=28, steps=2, is_signed=True)

    def values(self, rows: MicroBatch) -> Placed:
        low, high = rows.strata.schema.span
        return (rows.targets - rows.logits[0]) / (high - low)


class FineResiduals(Residuals):
    """The same on knots about 1% apart, for labels that lie close together far from zero.

    One person moves it by at most 1 in L2 norm.
    """

    title = "fine histogram of residuals"
    grid = GeometricGrid(octaves=16, steps=64, is_signed=True)


class SquaredErrors(_OnGrid):
    """A histogram of the prediction's squared error, over the square of `largest_error`.

    One person moves it by at most 1 in L2 norm.
    """

    title = "histogram of squared errors"
    grid = GeometricGrid(octaves=48, steps=1, is_signed=False)

    def values(self, rows: MicroBatch) -> Placed:
        errors = (rows.targets - _predictions(rows)) / (rows.broadcast.largest_error or 1.0)
        return errors * errors


class Gains(_OnGrid):
    """A histogram of how much smaller the prediction's squared error is than that of `centre`.

    A gain is over the square of `largest_gain`, and a loss over that of `largest_loss`. One person
    moves the histogram by at most 1 in L2 norm.
    """

    title = "histogram of gains over the mean"
    grid = GeometricGrid(octaves=48, steps=1, is_signed=True)

    def values(self, rows: MicroBatch) -> Placed:
        broadcast, predictions = rows.broadcast, _predictions(rows)
        centre = broadcast.centre or 0.0
        gains = (predictions - centre) * (2 * rows.targets - centre - predictions)
        gain, loss = broadcast.largest_gain or 1.0, broadcast.largest_loss or 1.0
        return gains.clip(min=0) / gain**2 + gains.clip(max=0) / loss**2


class Deviations(OfRegression):
    """The sum of the labels' deviations from `centre` that are within `clip`, and how many are not.

    A deviation is over `clip`. A row adds at most its weight, and to just one of the two, so one
    person moves the sum by at most 1 in L2 norm.
    """

    title = "deviations from the mean"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (2,)

    def sum(self, rows: MicroBatch) -> Placed:
        deviations = (rows.targets - (rows.broadcast.centre or 0.0)) / rows.broadcast.clip
        is_near = abs(deviations) <= 1
        near = exact.portions(rows.weights * deviations.clip(-1, 1)) * is_near
        return rows.xp.stack([near.sum(), (exact.portions(rows.weights) * ~is_near).sum()])


class RowLengths(OfRegression):
    """A row splits its weight in two: its features' share of the squared radius, and the rest.

    One person moves the sum by at most 1 in L2 norm.
    """

    title = "lengths of the rows"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (2,)

    def sum(self, rows: MicroBatch) -> Placed:
        lengths = (rows.inputs.rows.lengths() / rows.strata.schema.radius).clip(max=1)
        filled = exact.portions(rows.weights * (lengths * lengths))
        return rows.xp.stack([filled.sum(), (exact.portions(rows.weights) - filled).sum()])


def _predictions(rows: MicroBatch) -> Placed:
    """The model's scores, clamped to the range as its user gets them."""
    return rows.logits[0].clip(*rows.strata.schema.span)
