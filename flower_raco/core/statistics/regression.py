"""Histograms of values whose scale is not known in advance, on knots that double in each octave.

The sums with which a regression is prepared and checked.

In each, the terms of one row add up, in size, to at most the row's weight. One person's weights add
up to at most 1, so that person moves the sum by at most 1 in L2 norm, whatever the broadcast is.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Placed, namespace
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch


@dataclass(frozen=True)
class GeometricGrid:
    """Knots from 0 to 1, or from -1 to 1, that crowd towards 0.

    A row splits its weight between the two knots beside its value, so that their weighted mean is
    that value. The knots times the counts then add up to the sum of the values, and the coordinator
    can leave out, after the release, the far knots that hold only noise.
    """

    octaves: int
    steps: int
    """The equal steps into which each octave is cut."""
    is_signed: bool

    @property
    def knots(self) -> Floats:
        octave, step = np.divmod(np.arange(self.octaves * self.steps + 1), self.steps)
        rising: Floats = (2.0**octave * (1 + step / self.steps) - 1) / (2.0**self.octaves - 1)
        return np.concatenate([-rising[:0:-1], rising]) if self.is_signed else rising

    def counts(self, values: Placed, weights: Placed) -> Placed:
        """The weight at each knot, in whole units. A row's two terms add up to its weight or less.

        Every operation is entry by entry, and takes the same work for any value.

        Args:
            values: Each row's value. One beyond the knots counts as the nearest of them.
            weights: Each row's weight.
        """
        xp, count = namespace(values), len(self.knots)
        values = xp.nan_to_num(values).clip(-1 if self.is_signed else 0, 1)
        mantissas, exponents = xp.frexp(abs(values) * (2.0**self.octaves - 1) + 1)
        from_zero = (exponents + 2 * mantissas - 2) * self.steps
        places = xp.sign(values) * from_zero + (count // 2 if self.is_signed else 0)
        below = xp.floor(places).clip(0, count - 2)
        whole, upper = exact.portions(weights), exact.portions(weights * (places - below))
        at = xp.asarray(below, dtype=xp.int64)
        return xp.bincount(at, whole - upper, count) + xp.bincount(at + 1, upper, count)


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


CENTRE = Argument("centre", 0.0, is_positive=False)
"""The constant prediction with which the model is compared."""
LARGEST_ERROR = Argument("largest_error", 1.0)
"""The error at which the histogram of squared errors ends."""
LARGEST_GAIN = Argument("largest_gain", 1.0)
"""The square root of the gain at which the histogram of gains ends."""
LARGEST_LOSS = Argument("largest_loss", 1.0)
"""The square root of the loss at the other end of that histogram."""


class SquaredErrors(_OnGrid):
    """A histogram of the prediction's squared error, over the square of `largest_error`.

    One person moves it by at most 1 in L2 norm.
    """

    title = "histogram of squared errors"
    arguments = (LARGEST_ERROR,)
    grid = GeometricGrid(octaves=48, steps=1, is_signed=False)

    def values(self, rows: MicroBatch) -> Placed:
        errors = (rows.targets - _predictions(rows)) / LARGEST_ERROR.value_in(rows)
        return errors * errors


class Gains(_OnGrid):
    """A histogram of how much smaller the prediction's squared error is than that of `centre`.

    A gain is over the square of `largest_gain`, and a loss over that of `largest_loss`. One person
    moves the histogram by at most 1 in L2 norm.
    """

    title = "histogram of gains over the mean"
    arguments = (CENTRE, LARGEST_GAIN, LARGEST_LOSS)
    grid = GeometricGrid(octaves=48, steps=1, is_signed=True)

    def values(self, rows: MicroBatch) -> Placed:
        centre, predictions = CENTRE.value_in(rows), _predictions(rows)
        gains = (predictions - centre) * (2 * rows.targets - centre - predictions)
        gain, loss = LARGEST_GAIN.value_in(rows), LARGEST_LOSS.value_in(rows)
        return gains.clip(min=0) / gain**2 + gains.clip(max=0) / loss**2


class Deviations(OfRegression):
    """The sum of the labels' deviations from `centre` that are within `clip`, and how many are not.

    A deviation is over `clip`. A row adds at most its weight, and to just one of the two, so one
    person moves the sum by at most 1 in L2 norm.
    """

    title = "deviations from the mean"
    arguments = (CENTRE,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (2,)

    def sum(self, rows: MicroBatch) -> Placed:
        deviations = (rows.targets - CENTRE.value_in(rows)) / rows.broadcast.clip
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
