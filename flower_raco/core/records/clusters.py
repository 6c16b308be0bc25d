"""Finds each row's cluster, in arithmetic by which no row can change another's result."""

from collections.abc import Iterator

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, Floats, namespace
from flower_raco.core.base.blocks import slices
from flower_raco.core.records.rows import CompactRows

_NUMBERS_AT_ONCE = 2**20
"""About how many intermediate numbers are held at a time."""


def chunks_of(rows: int, numbers_each: int) -> Iterator[slice]:
    """Yield slices of some rows, each small enough to work on at once.

    Args:
        rows: The number of rows.
        numbers_each: How many intermediate numbers a row needs.
    """
    return iter(slices(slice(0, rows), max(_NUMBERS_AT_ONCE // numbers_each, 1)))


def nearest_clusters(rows: CompactRows, forms: Floats) -> DeviceArray:
    """Return the index of each row's cluster. Of equal scores, the first wins.

    Args:
        rows: Encoded rows, whose features lie within [-1, 1] and have `exact.FEATURE_BITS`.
        forms: The clusters, as `core.spec.clusters` describes them.
    """
    xp, device = namespace(rows.numbers), rows.numbers.device
    count, forms_each, width = forms.shape
    matrix = xp.asarray(exact.coefficients(forms.reshape(-1, width)), device=device)
    nearest = xp.zeros(len(rows), dtype=xp.int64, device=device)
    for chunk in chunks_of(len(rows), count * forms_each):
        values = rows[chunk].times(matrix).reshape(count, forms_each, -1)
        scores = values[:, 0]
        for index in range(1, forms_each):
            scores = scores + values[:, index] * values[:, index]
        nearest[chunk] = scores.argmax(0)
    return nearest


def rounded_rows(rows: CompactRows) -> CompactRows:
    """Return a copy of encoded rows, rounded as a linear model rounds them.

    Args:
        rows: Encoded rows on the CPU.
    """

    def rounded(features: Floats) -> Floats:
        copy = np.array(features, np.float64)
        exact.round_features(copy)
        return copy

    return rows.mapped(rounded)
