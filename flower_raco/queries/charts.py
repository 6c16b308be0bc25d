"""The charts of a column's distribution, as plain data that a page's template draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.report.charts import Chart, ChartLine, ticks_of
from flower_raco.report.plots import INK

MOST_COLUMNS, _MOST_BARS, _BINS = 200, 12, 20


class Shares(NamedTuple):
    title: str
    shares: list[tuple[object, float]]
    omitted: int


def shares(title: str, values: Sequence[object], found: Sequence[float]) -> Shares:
    """The commonest values' shares. One share more than values is that of the other cells."""
    commonest = np.sort(np.argsort(np.negative(found[: len(values)]), kind="stable")[:_MOST_BARS])
    bars = [(values[at], found[at]) for at in commonest]
    others = [("(empty or other)", each) for each in found[len(values) :] if each >= 0.005]
    return Shares(title, bars + others, len(values) - len(bars))


def inner_edges(column: NumberColumn, are_whole: bool) -> Floats:
    """The values between a histogram's bins. Those of whole numbers lie halfway between two."""
    low, high = column.ends
    if are_whole and column.scale == "linear":
        step = np.ceil((high - low + 1) / _BINS)
        return np.arange(np.ceil(low) + step - 0.5, high, step)
    return column.values_at(np.linspace(-1, 1, _BINS + 1)[1:-1])


def histogram(title: str, column: NumberColumn, edges: Floats, shares_below: Floats) -> Chart:
    """The share of the cells in each bin. The outer bins hold all that is clamped to the bounds."""
    heights = np.diff(shares_below, prepend=0, append=1)
    top = np.ceil(heights.max() * 20) / 20
    across = np.concatenate([[0], (column.features_of(edges) + 1) / 2, [1]])
    outline = ChartLine(INK, across.repeat(2), np.pad(heights.repeat(2) / top, 1))
    scale = "on a log scale" if column.scale == "log" else ""
    up = [(0.0, "0"), (1.0, f"{top:.0%}")]
    return Chart(title, scale, "share", [outline], x_ticks=ticks_of(column), y_ticks=up)
