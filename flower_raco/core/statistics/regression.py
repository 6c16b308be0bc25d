"""The sums that find the scale of a regression's data, and those that evaluate the model.

Most are histograms of values whose scale is not known in advance, so their knots (the points at
which weight is counted) are spaced geometrically.

In every statistic here, the absolute values of one row's terms add up to at most the row's weight.
One person's weights add up to at most 1, so the L2 sensitivity is 1, whatever the coordinator
sends.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, namespace, sums_by_index
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch


@dataclass(frozen=True)
class GeometricGrid:
    """The knots of a histogram from 0 to 1, or from -1 to 1, which lie ever closer together near 0.

    A knot is a point at which weight is counted. A row splits its weight between the two knots on
    either side of its value, so that their weighted mean is the value. The dot product of the knots
    and the counts is then the sum of the values. After the release, the coordinator can drop the
    distant knots that hold only noise.
    """

    octaves: int
    """The number of intervals between 0 and 1, each twice as wide as the one before."""
    steps: int
    """The number of equal steps into which each of the `octaves` intervals is divided."""
    is_signed: bool
    """Whether the knots are mirrored to cover negative values too."""

    @property
    def knots(self) -> Floats:
        """The points at which the histogram counts weight, in increasing order."""
        octave, step = np.divmod(np.arange(self.octaves * self.steps + 1), self.steps)
        rising: Floats = (2.0**octave * (1 + step / self.steps) - 1) / (2.0**self.octaves - 1)
        return np.concatenate([-rising[:0:-1], rising]) if self.is_signed else rising

    def counts(self, values: DeviceArray, weights: DeviceArray) -> DeviceArray:
        """Return the rows' total weight at each point of the grid, in fixed-point `exact.UNIT`s.

        A row adds to the two points on either side of its value, and at most its weight in all.
        Every operation is elementwise, and takes the same work for any value.

        Args:
            values: Each row's value. A value outside the grid counts at the nearest end.
            weights: Each row's weight.
        """
        xp, count = namespace(values), len(self.knots)
        values = xp.nan_to_num(values).clip(-1 if self.is_signed else 0, 1)
        mantissas, exponents = xp.frexp(abs(values) * (2.0**self.octaves - 1) + 1)
        from_zero = (exponents + 2 * mantissas - 2) * self.steps
        positions = xp.sign(values) * from_zero + (count // 2 if self.is_signed else 0)
        below = xp.floor(positions).clip(0, count - 2)
        whole, upper = (
            exact.weights_in_units(weights),
            exact.weights_in_units(weights * (positions - below)),
        )
        at = xp.asarray(below, dtype=xp.int64)
        return sums_by_index(at, whole - upper, count) + sums_by_index(at + 1, upper, count)


class RegressionStatistic(Statistic):
    """A regression's sum, whose L2 sensitivity is 1 because a row adds at most its weight."""

    needs_range = True

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        dimensions.require_moments()


class _Histogram(RegressionStatistic):
    """A histogram of one value for each row, on a `GeometricGrid`."""

    grid: ClassVar[GeometricGrid]

    @abstractmethod
    def values(self, rows: MicroBatch) -> DeviceArray:
        """Return each row's value, scaled so that the grid ends at 1."""

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return self.grid.knots.shape

    def sum(self, rows: MicroBatch) -> DeviceArray:
        return self.grid.counts(self.values(rows), rows.weights)


class Residuals(_Histogram):
    """A histogram of the label minus the model's output, divided by the width of the label's range.

    The L2 sensitivity is 1.
    """

    title = "histogram of residuals"
    grid = GeometricGrid(octaves=28, steps=2, is_signed=True)

    def values(self, rows: MicroBatch) -> DeviceArray:
        low, high = rows.strata.schema.span
        return (rows.targets - rows.logits[0]) / (high - low)


class FineResiduals(Residuals):
    """A histogram of the residuals whose points are about 1% apart.

    It serves labels that lie close together and far from zero. The L2 sensitivity is 1.
    """

    title = "fine histogram of residuals"
    grid = GeometricGrid(octaves=16, steps=64, is_signed=True)


CENTRE = Argument("centre", 0.0, is_positive=False)
"""The constant prediction with which the model is compared."""
LARGEST_ERROR = Argument("largest_error", 1.0)
"""The error at which the histogram of squared errors ends."""
LARGEST_GAIN = Argument("largest_gain", 1.0)
"""The square root of the largest drop in squared error that the `Gains` histogram covers."""
LARGEST_LOSS = Argument("largest_loss", 1.0)
"""The square root of the largest rise in squared error that the `Gains` histogram covers."""


class SquaredErrors(_Histogram):
    """A histogram of the squared prediction error, divided by the square of `largest_error`.

    The L2 sensitivity is 1.
    """

    title = "histogram of squared errors"
    arguments = (LARGEST_ERROR,)
    grid = GeometricGrid(octaves=48, steps=1, is_signed=False)

    def values(self, rows: MicroBatch) -> DeviceArray:
        errors = (rows.targets - _predictions(rows)) / LARGEST_ERROR.value_in(rows)
        return errors * errors


class Gains(_Histogram):
    """A histogram of how much lower the model's squared error is than that of predicting `centre`.

    A positive difference is divided by the square of `largest_gain`, and a negative one by the
    square of `largest_loss`. The L2 sensitivity is 1.
    """

    title = "histogram of improvements over predicting the mean"
    arguments = (CENTRE, LARGEST_GAIN, LARGEST_LOSS)
    grid = GeometricGrid(octaves=48, steps=1, is_signed=True)

    def values(self, rows: MicroBatch) -> DeviceArray:
        centre, predictions = CENTRE.value_in(rows), _predictions(rows)
        gains = (predictions - centre) * (2 * rows.targets - centre - predictions)
        gain, loss = LARGEST_GAIN.value_in(rows), LARGEST_LOSS.value_in(rows)
        return gains.clip(min=0) / gain**2 + gains.clip(max=0) / loss**2


class Deviations(RegressionStatistic):
    """The sum of label - `centre` over rows within `clip` of `centre`, and a count of the rest.

    The coordinator sends `centre` and `clip`. Each difference is divided by `clip`. A row adds at
    most its weight, and to only one of the two numbers, so the L2 sensitivity is 1.
    """

    title = "deviations from the mean"
    arguments = (CENTRE,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (2,)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        deviations = (rows.targets - CENTRE.value_in(rows)) / rows.broadcast.clip
        is_inside = abs(deviations) <= 1
        inside = exact.weights_in_units(rows.weights * deviations.clip(-1, 1)) * is_inside
        return rows.xp.stack(
            [inside.sum(), (exact.weights_in_units(rows.weights) * ~is_inside).sum()]
        )


class RowLengths(RegressionStatistic):
    """The sums of f and of 1 - f, where f is a row's squared norm over the largest possible one.

    A row splits its weight between the two numbers, so the L2 sensitivity is 1.
    """

    title = "squared norms of the rows"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (2,)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        lengths = (rows.inputs.rows.lengths() / rows.strata.schema.radius).clip(max=1)
        used = exact.weights_in_units(rows.weights * (lengths * lengths))
        return rows.xp.stack([used.sum(), (exact.weights_in_units(rows.weights) - used).sum()])


def _predictions(rows: MicroBatch) -> DeviceArray:
    """Return the model's outputs, clamped to the label's range as a user's predictions are."""
    return rows.logits[0].clip(*rows.strata.schema.span)
