"""Gives each one-hot feature that no training row has the average effect of its column.

A one-hot feature stands for a category, a blank or an undeclared value. The effects within a column
are determined only up to a constant, which the bias absorbs. So a weight that no row has moved
could lie far from the column's other weights, and distort the prediction for a new row.
"""

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.spec.columns import ListColumn
from flower_raco.core.spec.schema import Schema

_MIN_SHARE_OF_AMOUNTS = 0.01
"""A floor on the noisy share of a column's cells that are amounts, since that is a divisor."""


def one_hot_features(schema: Schema) -> Mask:
    """Return which features stand for a category, a listed or special value, or a blank.

    Args:
        schema: The description of the table.
    """
    is_one_hot = np.zeros(schema.width, bool)
    for name, span in schema.feature_slices.items():
        is_one_hot[span] = bool(schema.columns[name].declared)
    is_one_hot[schema.all_indicators] = True
    return is_one_hot


class ColumnAverages:
    """Compares the weights of features with the average effects of their columns.

    A column of the table is encoded as one or more features. Its average effect is what those
    features add to the model's output for a typical row. A list counts as having none: a value that
    no training row lists should add nothing to the other values in its cell.

    Args:
        schema: The description of the table.
    """

    def __init__(self, schema: Schema) -> None:
        self._starts = np.array([span.start for span in schema.feature_slices.values()], np.int64)
        self._has_average = np.array(
            [not isinstance(c, ListColumn) for c in schema.features.values()]
        )

    def differences(self, weights: Floats, typical: Floats, features: Ints) -> Floats:
        """Return each chosen feature's weight minus the average effect of its column.

        Args:
            weights: Weights, with the features as the last axis. Those past the length of
                `typical`, such as the bias, are ignored.
            typical: Each feature's mean over the non-blank cells of its column. The constant
                feature is left out.
            features: The indices of the chosen features.
        """
        averages = np.add.reduceat(weights[..., : len(typical)] * typical, self._starts, axis=-1)
        averages = averages * self._has_average
        columns = self._starts[1:].searchsorted(features, side="right")
        return np.asarray(weights.take(features, -1) - averages.take(columns, -1))


def with_unused_at_average(
    parameters: Floats, schema: Schema, sums: Floats, is_unused: Mask
) -> Floats:
    """Return the parameters with neutral weights for the one-hot features that no row has.

    Each such weight is set to the average effect of its column. `parameters` is not changed.

    Args:
        parameters: A linear model's parameters or a change to them, with the features last.
        schema: The description of the table.
        sums: Each feature's sum over the rows, which may be noisy. The last is the number of rows.
        is_unused: Which features no row has. It is ignored for features that are not one-hot.
    """
    typical, indicators = np.zeros(schema.width - 1), schema.indicator_slices
    for name, span in schema.feature_slices.items():
        if schema.columns[name].categories:
            typical[span] = _shares(sums[span] * ~is_unused[span])
        elif name in indicators:
            without_amount = (sums * ~is_unused)[indicators[name]].sum()
            amounts = max(sums[-1] - without_amount, _MIN_SHARE_OF_AMOUNTS * sums[-1])
            typical[span.start] = np.clip(sums[span.start] / amounts, -1, 1)
            hats = schema.hats_in(span)
            typical[hats] = _shares(sums[hats])
    unused, averaged = np.flatnonzero(is_unused & one_hot_features(schema)), parameters.copy()
    averaged[..., unused] -= ColumnAverages(schema).differences(parameters, typical, unused)
    return averaged


def _shares(counts: Floats) -> Floats:
    """Turn noisy counts into shares that add up to 1, or equal shares if no count is positive."""
    kept = counts.clip(min=0) if (counts > 0).any() else np.ones_like(counts)
    return np.asarray(kept / kept.sum())
