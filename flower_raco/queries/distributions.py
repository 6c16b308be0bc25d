"""The bar charts and histograms that show each column's distribution in a query's HTML report."""

from collections.abc import Sequence

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.report.panels import (
    Bar,
    BarPanel,
    LinePanel,
    Panel,
    Series,
    SmallMultiples,
    column_ticks,
)
from flower_raco.report.plots import BLUE

MAX_COLUMNS = 200
"""The most columns that a query's HTML report plots."""
_MAX_BARS, _BINS = 12, 20
"""The most categories that one panel shows, and the most bins of a histogram."""
_PANELS_PER_PLOT = 15
"""Five rows of panels fit on a printed sheet, so that no page break cuts through a plot."""


def plots(panels: Sequence[Panel]) -> list[SmallMultiples]:
    """Return small charts (panels) grouped into figures that each fit on a printed page.

    Args:
        panels: One panel for each column, in reading order.
    """
    starts = range(0, len(panels), _PANELS_PER_PLOT)
    return [SmallMultiples(panels[start : start + _PANELS_PER_PLOT]) for start in starts]


def category_shares(title: str, values: Sequence[object], shares: Sequence[float]) -> BarPanel:
    """Return a bar chart of the shares of a column's most common categories.

    Args:
        title: The column's name.
        values: The categories.
        shares: Each category's share of the cells. An extra last entry is the share of cells that
            are empty or in no listed category, which gets a bar if it is at least 0.5%.
    """
    commonest = np.sort(np.argsort(np.negative(shares[: len(values)]), kind="stable")[:_MAX_BARS])
    rows = [(str(values[index]), shares[index]) for index in commonest]
    rows += [("(empty or other)", share) for share in shares[len(values) :] if share >= 0.005]
    bars = [Bar(label, f"{share:.1%}", share) for label, share in rows]
    omitted = len(values) - len(commonest)
    return BarPanel(title, bars, f"and {omitted:,} rarer" if omitted else "")


def inner_edges(column: NumberColumn, are_integers: bool) -> Floats:
    """Return the bin edges of a column's histogram, without the two outermost edges.

    Args:
        column: The column. The bins divide its range evenly on its scale (linear or log).
        are_integers: Whether all cells are integers. On a linear scale, each edge then lies halfway
            between two integers.
    """
    low, high = column.ends
    if are_integers and column.scale == "linear":
        step = np.ceil((high - low + 1) / _BINS)
        return np.arange(np.ceil(low) + step - 0.5, high, step)
    return column.values_at(np.linspace(-1, 1, _BINS + 1)[1:-1])


def histogram(title: str, column: NumberColumn, edges: Floats, shares_below: Floats) -> LinePanel:
    """Return a histogram of a column. The outer bins include the values beyond its bounds.

    Args:
        title: The column's name.
        column: The column, which gives the axis its bounds and scale.
        edges: The inner bin edges, from `inner_edges`.
        shares_below: The share of the non-empty cells that lies below each edge.
    """
    heights = np.diff(shares_below, prepend=0, append=1)
    top = np.ceil(heights.max() * 20) / 20
    positions = np.concatenate([[0], (column.features_of(edges) + 1) / 2, [1]])
    outline = Series(BLUE, positions.repeat(2), np.pad(heights.repeat(2) / top, 1))
    label = "value on a log scale" if column.scale == "log" else "value"
    y_ticks = [(0.0, "0"), (1.0, f"{top:.0%}")]
    return LinePanel(title, label, "share", [outline], (), None, column_ticks(column), y_ticks)
