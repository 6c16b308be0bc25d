"""Gives the slots that no row uses their column's average effect."""

import numpy as np

from flower_raco.arrays import Floats, Mask
from flower_raco.data.schema import Schema


def with_unused_at_average(
    parameters: Floats, schema: Schema, sums: Floats, is_unused: Mask
) -> Floats:
    """Set each unused category and indicator to the mean effect of its column over the rows.

    A column's effects share their mean with the bias, so a weight that no row has moved could
    otherwise stand far from all the others.

    Args:
        parameters: A linear model's parameters or a change to them, with the features last.
        schema: The table's description.
        sums: Each feature's sum over the rows, which may be noisy. The last is the number of rows.
        is_unused: Which features no row uses. Only categories and indicators are looked at.
    """
    averaged, indicators = parameters.copy(), schema.indicators
    for name, slot in schema.slots.items():
        weights, counts = parameters[..., slot], sums[slot].clip(min=0)
        if schema.features[name].categories:
            unused = slot.start + np.flatnonzero(is_unused[slot])
            averaged[..., unused] = _average(weights, counts)[..., None]
        elif name in indicators and is_unused[indicators[name]]:
            mean = np.clip(sums[slot.start] / sums[-1], -1, 1)
            of_curve = _average(weights[..., 1:-1], counts[1:-1]) if schema.additive else 0
            averaged[..., indicators[name]] = mean * weights[..., 0] + of_curve
    return averaged


def _average(weights: Floats, counts: Floats) -> Floats:
    """The mean of features' weights by their counts, or the plain mean if all counts are 0."""
    return np.asarray(np.average(weights, axis=-1, weights=counts if counts.any() else None))
