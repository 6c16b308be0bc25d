"""The sums that tell how many records, and how uneven, lie behind a job's weighted counts.

With `data.weight`, every other sum counts a row by its scaled weight v, which lies from 0 to 1. A
row adds the pair (v^2, 1 - v) here. The first gives a weighted count's sampling variance. The
second, added to the weighted count, gives the number of records.

The pair's norm is at most 1, since v^4 + (1 - v)^2 <= v + (1 - v). It is multiplied by the row's
portion of its person, and a person's portions add up to 1.
"""

import math

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.statistics.base import Dimensions, Statistic
from flower_raco.core.statistics.by_site import BySite
from flower_raco.core.statistics.micro_batch import MicroBatch, count_predictions
from flower_raco.core.statistics.regression import RegressionStatistic


class WeightSpread(Statistic):
    """The sums of v^2 and of 1 - v by stratum and predicted class, where v is a scaled weight.

    A row adds to one stratum (combination of label and groups) of each partition. The L2
    sensitivity is therefore sqrt(P), where P is the sum of the partitions' squared weights.
    """

    title = "squared weights and counts of records, by label, group and prediction"
    needs_features = False

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return 2, *dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights)

    def require_fit(self, dimensions: Dimensions) -> None:
        _require_weights(dimensions)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        terms = (exact.weights_in_units(rows.by_partition(each)) for each in _pair(rows))
        predictions, shape = rows.predictions, rows.strata.shape
        return rows.xp.stack(
            [count_predictions(rows.located, predictions, each, shape) for each in terms]
        )


class WeightSpreadBySite(BySite):
    """Each site's own `WeightSpread`."""

    title, inner = f"{WeightSpread.title}, for each site", WeightSpread()

    def require_fit(self, dimensions: Dimensions) -> None:
        _require_weights(dimensions)
        super().require_fit(dimensions)


class TotalWeightSpread(RegressionStatistic):
    """The sums of v^2 and of 1 - v over all of a regression's rows, where v is a scaled weight.

    The L2 sensitivity is 1.
    """

    title = "squared weights and count of records"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (2,)

    def require_fit(self, dimensions: Dimensions) -> None:
        _require_weights(dimensions)
        super().require_fit(dimensions)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        return rows.xp.stack([exact.weights_in_units(each).sum() for each in _pair(rows)])


def _pair(rows: MicroBatch) -> tuple[DeviceArray, DeviceArray]:
    """Return each row's v^2 and 1 - v, times its portion of its person."""
    return rows.weights * rows.scaled_weights, rows.portions * (1 - rows.scaled_weights)


def _require_weights(dimensions: Dimensions) -> None:
    """Refuse a plan whose records have no weights."""
    if not dimensions.strata.schema.weight:
        raise ValueError("sums of squared weights need data.weight")
