"""Plots each column's effect, with the range in which the privacy noise leaves it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.spec.columns import Column, ListColumn, NumberColumn
from flower_raco.core.spec.values import Bands
from flower_raco.report.effects import POINTS, Effect
from flower_raco.report.pair_effects import PairEffect
from flower_raco.report.panels import (
    FAINT,
    Bar,
    BarPanel,
    HeatPanel,
    LinePanel,
    Mark,
    Panel,
    Series,
    SmallMultiples,
    column_ticks,
    tick_label,
)
from flower_raco.report.plots import BLUE

MAX_COLUMNS = 24
"""The most columns whose effects are drawn."""
MAX_PAIRS = 12
"""The most pairs of columns whose heat maps are drawn."""
_MAX_BARS, _LARGEST_BARS = 20, 10
"""A column with more values than the first number shows only the second number of them."""
_MAX_ORDERED_BARS = 40
"""The most values that are shown of a column with an order. More are thinned out evenly."""
_HEADROOM = 1.2
"""The scale's end as a multiple of the largest effect, which leaves room for that effect's band."""


class _Drawn(NamedTuple):
    """A column's effects on one output, with an entry for each of `Effect.values`."""

    amounts: Floats
    low: Floats
    """The lower end of each band, or NaN if there is none to draw."""
    high: Floats

    @classmethod
    def of(cls, effect: Effect, output: int) -> "_Drawn":
        """Return the effects on the output at index `output`. Without noise they have no band."""
        has_noise = effect.sigmas is not None and effect.sigmas.any()
        low, high = (np.where(has_noise, end[output], np.nan) for end in effect.band)
        return cls(effect.amounts[output], low, high)

    def band(self, index: int, limit: float) -> tuple[float, float] | None:
        """Return one value's band as shares of an axis of ±`limit`, from -0.5 to 0.5."""
        low, high = np.clip([self.low[index], self.high[index]], -limit, limit) / limit / 2
        return None if np.isnan(low) else (low, high)


def effects_plot(effects: Sequence[Effect], output: int) -> SmallMultiples:
    """Return a plot of what the most influential columns add to one model output, on one scale.

    A numeric column gets a curve, and categories, lists and special values get bars. An effect
    whose band includes 0 is grey. A band that leaves the scale is cut off there.

    Args:
        effects: The effect of every column.
        output: The index of the model's output whose effects to draw.
    """

    def extent(effect: Effect) -> float:
        amounts = effect.amounts[output, : len(effect.column.declared) or None]
        return float(np.ptp(np.append(amounts, 0)))

    shown = sorted(effects, key=extent, reverse=True)[:MAX_COLUMNS]
    limit = max((float(np.abs(each.amounts[output]).max()) for each in shown), default=0) or 1.0
    limit *= _HEADROOM
    panels: list[Panel] = []
    for effect in shown:
        name, column, drawn = effect.name, effect.column, _Drawn.of(effect, output)
        labels = [_blank_label(column) if v is None else str(v) for v in effect.values]
        if not isinstance(column, NumberColumn):
            chosen, note = _chosen_values(column, drawn.amounts[:-1])
            panels.append(_bar_panel(name, labels, drawn, [*chosen, -1], limit, note))
            continue
        panels.append(_number_panel(name, column, drawn, effect.values[-1] is None, limit))
        if column.special:
            special = range(len(POINTS), len(POINTS) + len(column.special))
            panels.append(_bar_panel(f"{name}: special values", labels, drawn, special, limit))
    return SmallMultiples(panels)


def pairs_plot(effects: Sequence[PairEffect], output: int) -> SmallMultiples:
    """Return a heat map of each of the pairs that add most to one model output, on one scale.

    Args:
        effects: The effect of every pair of columns that interact.
        output: The index of the model's output whose effects to draw.
    """

    def extent(effect: PairEffect) -> float:
        return float((np.abs(effect.amounts) - np.nan_to_num(effect.reach))[output].max())

    shown = sorted(effects, key=extent, reverse=True)[:MAX_PAIRS]
    limit = max((float(np.abs(each.amounts[output]).max()) for each in shown), default=0) or 1.0
    panels = []
    for pair, amounts, reach in shown:
        rows, columns, own = pair.first, pair.second, amounts[output]
        is_clear = ~(np.abs(own) <= reach[output])  # An unknown reach is NaN.
        if len(columns.labels) > len(rows.labels):  # There is more room for rows.
            rows, columns, own, is_clear = columns, rows, own.T, is_clear.T
        title = f"{rows.name} by {columns.name}"
        panels.append(HeatPanel(title, rows.labels, columns.labels, own, limit, is_clear))
    return SmallMultiples(panels)


def _blank_label(column: Column) -> str:
    """Return the label of the cells that have none of a column's declared values."""
    return "(none of these)" if isinstance(column, ListColumn) else "(blank or other)"


def _chosen_values(column: Column, amounts: Floats) -> tuple[Ints, str]:
    """Return the indices of the values to draw, in the job's order, and a note on the rest."""
    count = len(amounts)
    if column.monotone or isinstance(column.categories, Bands):
        chosen = np.linspace(0, count - 1, min(count, _MAX_ORDERED_BARS)).round().astype(np.int64)
        rest = "in between"
    else:
        most = count if count <= _MAX_BARS else _LARGEST_BARS
        chosen = np.sort(np.argsort(-np.abs(amounts), kind="stable")[:most])
        rest = "with less effect"
    return chosen, f"and {count - len(chosen):,} {rest}" if len(chosen) < count else ""


def _bar_panel(
    title: str,
    labels: Sequence[str],
    drawn: _Drawn,
    chosen: Sequence[int],
    limit: float,
    note: str = "",
) -> BarPanel:
    """Plot the effects at the indices `chosen` as bars within ±`limit`."""
    amounts = drawn.amounts
    bars = [
        Bar(labels[at], f"{amounts[at]:+z.2f}", amounts[at] / limit / 2, drawn.band(at, limit))
        for at in chosen
    ]
    return BarPanel(title, bars, note, 0.5)


def _number_panel(
    name: str, column: NumberColumn, drawn: _Drawn, has_blank: bool, limit: float
) -> LinePanel:
    """Plot a numeric column's effect on an axis of ±`limit`, with a blank's effect beside it."""
    x, on_curve = (POINTS + 1) / 2, slice(len(POINTS))
    y, low, high = ((each / limit + 1).clip(0, 2) / 2 for each in drawn)
    is_unclear = (drawn.low <= 0) & (drawn.high >= 0)
    # A segment is clear if either of its ends is, since the middle of the range is always 0.
    is_clear = np.convolve(~is_unclear[on_curve], [1, 1, 1], "same") > 0
    lines = [
        Series(FAINT, x, y[on_curve]),
        Series(BLUE, x, np.where(is_clear, y[on_curve], np.nan)),
    ]
    notes, mark = [(column.unit or "value") + (" on a log scale" * (column.scale == "log"))], None
    if has_blank:
        notes.append(f"if blank: {drawn.amounts[-1]:+z,.2f}")
        ends = None if np.isnan(low[-1]) else (low[-1], high[-1])
        mark = Mark("blank", FAINT if is_unclear[-1] else BLUE, y[-1], ends)
    return LinePanel(
        name,
        "; ".join(notes),
        "effect",
        lines,
        guide=(0.5, 0.5),
        x_ticks=column_ticks(column),
        y_ticks=[(0.0, tick_label(-limit)), (0.5, "0"), (1.0, tick_label(limit))],
        band=None if np.isnan(low[0]) else (x, low[on_curve], high[on_curve]),
        mark=mark,
    )
