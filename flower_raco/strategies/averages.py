"""Gives the slots that no row uses their column's average effect."""

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.spec.schema import Schema


class ColumnAverages:
    """Sets some features' weights against the mean effect of their columns.

    A column's effects share their mean with the bias, so a weight that no row has moved could stand
    far from all the others.
    """

    def __init__(self, schema: Schema) -> None:
        self._starts = np.array([slot.start for slot in schema.feature_slices.values()], np.int64)

    def departures(self, weights: Floats, typical: Floats, features: Ints) -> Floats:
        """How far these features' weights lie from their columns' averages.

        Args:
            weights: Weights with the features last. Any beyond those of `typical` are ignored.
            typical: Each feature's mean over the filled cells of its column, without the constant.
            features: The features that are asked about.
        """
        averages = np.add.reduceat(weights[..., : len(typical)] * typical, self._starts, axis=-1)
        columns = np.searchsorted(self._starts, features, side="right") - 1
        departures: Floats = weights[..., features] - averages[..., columns]
        return departures


def with_unused_at_average(
    parameters: Floats, schema: Schema, sums: Floats, is_unused: Mask
) -> Floats:
    """Set each unused category and indicator to the mean effect of its column over the rows.

    Args:
        parameters: A linear model's parameters or a change to them, with the features last.
        schema: The table's description.
        sums: Each feature's sum over the rows, which may be noisy. The last is the number of rows.
        is_unused: Which features no row uses. Only categories and indicators are looked at.
    """
    typical, is_slot = np.zeros(schema.width - 1), np.zeros(schema.width, bool)
    indicators = schema.indicators
    for name, slot in schema.feature_slices.items():
        if schema.columns[name].categories:
            is_slot[slot], typical[slot] = True, _shares(sums[slot], ~is_unused[slot])
        elif name in indicators:
            is_slot[indicators[name]] = True
            typical[slot.start] = np.clip(sums[slot.start] / sums[-1], -1, 1)
            hats = schema.hats_in(slot)
            typical[hats] = _shares(sums[hats], np.ones(len(sums[hats]), bool))
    unused, averaged = np.flatnonzero(is_unused & is_slot), parameters.copy()
    averaged[..., unused] -= ColumnAverages(schema).departures(parameters, typical, unused)
    return averaged


def _shares(counts: Floats, is_used: Mask) -> Floats:
    """Noisy counts as shares of the used ones. If none of those is above 0, they are all equal."""
    kept = counts.clip(min=0) * is_used
    kept = kept if kept.any() else np.ones_like(kept)
    shares: Floats = kept / kept.sum()
    return shares
