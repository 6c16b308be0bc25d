"""A classifier's mean misclassification cost, and how it compares with a constant prediction's."""

import math

import numpy as np

from flower_raco.assessment.results import MeanCost
from flower_raco.constraints.algebra import Rates
from flower_raco.constraints.estimate import rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.core.base.arrays import Mask
from flower_raco.core.gradients.decisions import CostMatrix, regrets_of
from flower_raco.core.spec.strata import Partition


def cost_offset(costs: CostMatrix) -> float:
    """Return what costs add to the logit of a model of two classes. For other models it is 0.

    It is the log of a false negative's cost over a false positive's.

    Args:
        costs: The costs that the model is trained for, if any.
    """
    if len(costs) != 2:
        return 0.0
    (_, false_positive), (false_negative, _) = regrets_of(costs)
    return math.log(false_negative / false_positive)


def mean_cost(
    costs: CostMatrix, counts: Histogram, partition: Partition, members: Mask
) -> MeanCost:
    """Return the mean cost of a model's predictions, with its 95% interval.

    The mean is a ratio of two weighted sums of the counts, and gets Fieller's interval under the
    histogram's own model of error. That is too short if few of the costliest mistakes were counted.
    So its upper end is raised by as much as the interval of their rate leans upwards.

    Args:
        costs: The cost of each prediction (column) for each label (row).
        counts: The counts of the model's predictions in the strata of `partition`.
        partition: A partition of the records that is split by label.
        members: The counts to average over, as (strata, predictions).
    """
    labels, z = partition.codes(partition.label), z_score(1)
    table, regrets = np.array(costs)[labels], regrets_of(costs)[labels]
    least, most = float(table.min()), float(table.max())
    costliest = rate_intervals(Rates([(members & (regrets == regrets.max()), members)]), counts, z)
    size, of_size = costliest.sizes[0], counts.errors(members[None].astype(np.float64))[0]
    if not costliest.known[0] or size <= z * np.linalg.norm(of_size):
        return MeanCost(estimate=None, interval=[least, most])

    mean = counts.total(table * members) / size
    of_residual = counts.errors(((table - mean) * members)[None])[0]
    square, cross = size**2 - z**2 * (of_size @ of_size), -(z**2) * (of_residual @ of_size)
    half = math.sqrt(cross**2 + square * z**2 * (of_residual @ of_residual))
    lean = max(costliest.high[0] + costliest.low[0] - 2 * costliest.values[0], 0)
    distances = [(cross - half) / square, 0, (cross + half) / square + lean * regrets.max()]
    low, estimate, high = np.clip(mean + np.array(distances), least, most).tolist()

    of_constants = ((counts.mass * members).sum(axis=1) @ table / size).clip(least, most)
    return MeanCost(
        estimate=estimate,
        interval=[low, high],
        constant_class=partition.classes[of_constants.argmin()],
        constant_cost=float(of_constants.min()),
    )
