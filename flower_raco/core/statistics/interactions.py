"""The sums from which the coordinator chooses a `pairs` model's interactions, and whitens them."""

import math

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, sums_by_index
from flower_raco.core.models.interactions import MAX_GROUPS, column_pairs, picked_count
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch, count_sizes

RESIDUAL_NORM = Argument("residual_norm", 1)
"""The norm to which `PairResiduals` clips a row's residual."""
INTERACTION_NORM = Argument("interaction_norm", 1)
"""The norm to which `InteractionMoments` clips a row's interactions."""
CONSTANT_SHARE = 0.1
"""The constant's share of the squared norm of the vector in `InteractionMoments`."""


class InteractionStatistic(Statistic):
    """A sum that only a `pairs` model has."""

    def require_fit(self, dimensions: Dimensions) -> None:
        if not (dimensions.strata.schema.interactions and dimensions.family.has_coefficients):
            raise ValueError(f"only a pairs model has {self.title}")
        self.require_small(math.prod(self.shape(dimensions)))


class PickedGroupSizes(InteractionStatistic):
    """The number of rows in each group of each picked column.

    A row adds its weight to one group of each of the C picked columns, so the L2 sensitivity is
    sqrt(C). C follows from the schema, whichever columns and groups the coordinator picks.
    """

    title = "sizes of the picked columns' groups"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return picked_count(dimensions.strata.schema), MAX_GROUPS

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(picked_count(dimensions.strata.schema))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        weights = exact.weights_in_units(rows.weights)
        return rows.xp.stack([sums_by_index(own, weights, MAX_GROUPS) for own in _groups_of(rows)])


def _groups_of(rows: MicroBatch) -> DeviceArray:
    """Return each row's group in each picked column, as (picked columns, rows)."""
    return rows.inputs.features.groups[:, rows.inputs.indices]


class PairResiduals(InteractionStatistic):
    """The sum of the residuals in each combination of two groups, for each pair of picked columns.

    A row's residual is the gradient of its loss at the logits, with any penalties of constraints.
    It is clipped to `residual_norm` and divided by that norm. The row adds its weight times the
    result to one cell of each of the T pairs' tables, so the L2 sensitivity is sqrt(T). T follows
    from the schema, whichever columns and groups the coordinator picks.
    """

    title = "residuals by pairs of columns"
    arguments = (RESIDUAL_NORM,)
    needs_gradients = True

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        pairs = len(column_pairs(dimensions.strata.schema))
        return dimensions.outputs, pairs, MAX_GROUPS, MAX_GROUPS

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(len(column_pairs(dimensions.strata.schema)))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        residuals = rows.xp.nan_to_num(rows.logit_gradients, nan=0.0, posinf=0.0, neginf=0.0)
        divisors = exact.lengths(residuals).clip(min=RESIDUAL_NORM.value_in(rows))
        terms = exact.truncate(residuals, exact.BITS, rows.weights / divisors)
        groups, pairs = _groups_of(rows), enumerate(column_pairs(rows.strata.schema).tolist())
        cells = rows.xp.stack(
            [(pair * MAX_GROUPS + groups[a]) * MAX_GROUPS + groups[b] for pair, (a, b) in pairs]
        )
        sums = [count_sizes(cells, each, len(cells) * MAX_GROUPS**2) for each in terms]
        return rows.xp.stack(sums).reshape(len(terms), len(cells), MAX_GROUPS, MAX_GROUPS)


class InteractionMoments(InteractionStatistic):
    """The sum of z z^T, where z joins a row's interactions and a constant.

    The interactions are clipped to `interaction_norm`, and scaled so that their squared norm is at
    most 1 - `CONSTANT_SHARE`. So the norm of z is at most 1, and the L2 sensitivity is 1.
    """

    title = "second moments of the interactions"
    arguments = (INTERACTION_NORM,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.schema.interactions + 1,) * 2

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def sum(self, rows: MicroBatch) -> DeviceArray:
        xp, count = rows.xp, rows.strata.schema.interactions
        own = rows.features.numbers[:, -1 - count : -1].T
        divisors = exact.lengths(own).clip(min=INTERACTION_NORM.value_in(rows))
        constant = xp.full_like(own[:1], math.sqrt(CONSTANT_SHARE))
        joined = xp.concatenate([own * (math.sqrt(1 - CONSTANT_SHARE) / divisors), constant])
        terms = exact.truncate(joined, exact.BITS // 2, xp.sqrt(rows.weights))
        return terms @ terms.T
