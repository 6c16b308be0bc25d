"""How each stratum's predictions would answer a move of a linear model."""

import math

from flower_raco.arrays import Ints, Placed
from flower_raco.gradients.loss import LONGEST_NEARNESS
from flower_raco.models.model import Model
from flower_raco.statistics.base import Dimensions, Statistic
from flower_raco.statistics.micro_batch import MicroBatch

MAX_SLOPES = 2**20
"""The most numbers in the slopes, which a site sums anew for each micro-batch and partition."""


class Slopes(Statistic):
    """A row adds weight * nearness zT / max(row_norm, |z|) to its stratum in each crossing.

    Here z is the row times the basis, if there is one. With Q crossings, one person so moves the
    sum by at most sqrt(Q) in L2 norm, or by sqrt(2 Q) with more than two classes. A label that
    stands apart serves no constraint, and has no slopes.
    """

    title = "slopes of the predictions"
    needs_nearness = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        crossed = dimensions.strata.crossed
        return crossed.stop - crossed.start, dimensions.outputs, dimensions.width

    def sensitivity(self, dimensions: Dimensions) -> float:
        longest = 1.0 if dimensions.outputs == 1 else LONGEST_NEARNESS
        return longest * math.sqrt(len(dimensions.strata.crossings))

    def require_fit(self, dimensions: Dimensions) -> None:
        if dimensions.network:
            raise ValueError("only a linear model has slopes")
        if (size := math.prod(self.shape(dimensions))) > MAX_SLOPES:
            raise ValueError(f"the slopes have {size:,} numbers and the limit is {MAX_SLOPES:,}")

    def sum(self, rows: MicroBatch) -> Placed:
        whitened = rows.whitened
        clipped = whitened.norms.clip(min=rows.broadcast.row_norm or 1)
        sizes = rows.nearness * (rows.predicted_weights / clipped)
        crossed = rows.strata.crossed
        located = rows.located[-len(rows.strata.crossings) :] - crossed.start
        return sum(whitened.sum(sizes, each, crossed.stop - crossed.start) for each in located)

    def finished(self, total: Ints, model: Model) -> Ints:
        return model.finished(total).swapaxes(0, 1)
