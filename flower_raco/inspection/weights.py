"""Checks on a table's column of weights, for the data's owner."""

from collections.abc import Iterator

import numpy as np

from flower_raco.core.records.encoding import ParsedTable
from flower_raco.inspection.findings import MANY, Finding, example_texts, rows_in_words
from flower_raco.inspection.numbers import NumberChecks

_LOOSE = 2.0
"""A `max` is called loose if it exceeds the largest weight by more than this factor."""
_MIN_MEAN_SHARE = 0.05
"""A mean weight below this share of `max` gets a warning: the noise then weighs 20 times more."""


def check_weights(parsed: ParsedTable) -> Iterator[Finding]:
    """Yield problems with weights that are unusable, are clamped, or lie far below their `max`.

    Args:
        parsed: The table and its schema. A table without the weights' column is not checked.
    """
    weight = parsed.schema.weight
    if not (weight and weight.column in parsed.table and len(parsed.table)):
        return
    name, cells, values = weight.column, parsed.table[weight.column], parsed.weights
    yield from NumberChecks(parsed, cells, values).of_weights(weight.max)
    if (blank := np.isnan(values)).any():
        yield Finding(f"{rows_in_words(blank)} have no weight in {name!r} and are left out")
    if (invalid := np.isinf(values) | (values < 0)).any():
        yield Finding(
            f"in {rows_in_words(invalid)}, the weight {name!r} is negative or infinite, "
            f"such as {example_texts(cells[invalid])}; such rows are left out"
        )
    scaled = weight.scaled(values)
    if not scaled.any():
        yield Finding(f"no row has a weight above 0 in {name!r}", blocks=True)
        return
    largest, mean = values[scaled > 0].max(), scaled[scaled > 0].mean()
    if (above := (scaled > 0) & (values > weight.max)).any():
        advice = "; check max in data.weight" if above.mean() > MANY else ""
        yield Finding(
            f"in {rows_in_words(above)}, the weight {name!r} is above its max of {weight.max:g}, "
            f"and counts as {weight.max:g}{advice}"
        )
    elif _LOOSE * largest < weight.max or mean < _MIN_MEAN_SHARE:
        yield Finding(
            f"the weights in {name!r} average {mean * weight.max:.3g} and reach {largest:.3g}, but "
            f"their max is {weight.max:g}. The noise grows in proportion to max, so declare a "
            "lower one if public knowledge allows"
        )
