"""The page's small charts as plain data, which its template draws.

A page may have dozens, and Matplotlib would take longer over them than the training does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flower_raco.assessment.calibration import spread
from flower_raco.assessment.results import Calibration, ClassRates, ClassScores
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.report.effects import POINTS, Effect
from flower_raco.report.text import short

_INKS = "#1f5fa8", "#c25e00", "#2a7f45", "#8a4fb0", "#b3261e", "#0b7f8a", "#7a6a00", "#555"
"""The colours of the classes' lines. Any further classes are left out of the charts."""
_QUARTERS = [(share, f"{share:g}") for share in (0, 0.25, 0.5, 0.75, 1)]
_TOPS = 0.04, 0.2, 0.4, 0.6, 1.0
"""Where an axis of risks may end, so that its quarters are round."""
_CLEAR = 4.0
"""How many deviations of the noise a count must exceed before a share of it is drawn."""
_WIDEST_TICKED = 1e300
"""Matplotlib's search for round ticks overflows on a wider range."""
MOST_COLUMNS, MOST_BARS = 24, 10
"""How many columns' effects the page shows, and how many categories of each."""


class ChartLine(NamedTuple):
    """Points whose coordinates run from 0 to 1 across a chart."""

    ink: str
    x: Floats
    y: Floats


@dataclass(frozen=True, eq=False)
class Chart:
    title: str
    x_title: str
    y_title: str
    lines: Sequence[ChartLine]
    dots: Sequence[ChartLine] = ()
    guide: tuple[float, float] | None = None
    """The heights of a dashed line at the left and the right."""
    x_ticks: Sequence[tuple[float, str]] = field(default_factory=_QUARTERS.copy)
    y_ticks: Sequence[tuple[float, str]] = field(default_factory=_QUARTERS.copy)


class Bar(NamedTuple):
    category: object
    amount: float
    length: float
    """The amount as a share of the page's scale, from -1 to 1."""


class Bars(NamedTuple):
    title: str
    bars: list[Bar]
    omitted: int


def inked(calibration: Calibration) -> list[tuple[str, ClassScores]]:
    return list(zip(_INKS, calibration.classes, strict=False))


def score_charts(calibration: Calibration, rates: Sequence[ClassRates]) -> list[Chart]:
    """The ROC and precision-recall curves, with a dot at the prediction, and the calibration."""
    roc, precision, outcomes = list[ChartLine](), list[ChartLine](), list[ChartLine]()
    for ink, scores in inked(calibration):
        slices = spread(calibration, scores)
        others, own = slices.reshape(2, -1)[:, ::-1].cumsum(axis=1)
        if min(others[-1], own[-1]) <= 0:
            continue
        roc.append(ChartLine(ink, np.append(0, others / others[-1]), np.append(0, own / own[-1])))
        is_clear = others + own > _CLEAR * calibration.noise
        precision.append(
            ChartLine(ink, own[is_clear] / own[-1], own[is_clear] / (others + own)[is_clear])
        )
        sizes = np.sum(scores.released, axis=0)
        fitted = slices.sum(axis=2)
        is_clear = (sizes > _CLEAR * calibration.noise) & fitted.any(axis=0)
        risks = fitted[1, is_clear] / fitted[:, is_clear].sum(axis=0)
        shares = np.array(scores.released[1])[is_clear] / sizes[is_clear]
        outcomes.append(ChartLine(ink, risks, shares.clip(0, 1)))
    recall = rates[-1].recall.estimate if len(rates) == 2 else None
    at_roc, at_precision = (
        _at_recall(lines, recall, axis) for lines, axis in ((roc, 1), (precision, 0))
    )
    return [
        Chart("ROC curve", "false positive rate", "recall", roc, at_roc, (0, 1)),
        Chart("Precision against recall", "recall", "precision", precision, at_precision),
        _calibration(outcomes),
    ]


def _calibration(outcomes: Sequence[ChartLine]) -> Chart:
    """The outcomes against the risks, on axes that end where those do."""
    highest = max((np.max([dots.x, dots.y], initial=0) for dots in outcomes), default=1)
    top = next(end for end in _TOPS if highest <= end)
    dots = [ChartLine(each.ink, each.x / top, each.y / top) for each in outcomes]
    ticks = [(share, f"{share * top:g}") for share, _ in _QUARTERS]
    return Chart("Calibration", "risk", "share with the label", (), dots, (0, 1), ticks, ticks)


def _at_recall(lines: Iterable[ChartLine], recall: float | None, axis: int) -> list[ChartLine]:
    """The point of each line at which its recall, on this axis, is that of the predictions."""
    found = ((line, (line.x, line.y)[axis]) for line in lines if recall and len(line.x))
    return [
        ChartLine(line.ink, *(np.interp([recall or 0], along, each) for each in (line.x, line.y)))
        for line, along in found
    ]


def effect_charts(effects: Sequence[Effect], output: int) -> list[Chart | Bars]:
    """The widest effects on one output, all on one scale: curves for numbers, and else bars."""

    def declared(effect: Effect) -> Floats:
        amounts: Floats = effect.amounts[output, : len(effect.column.categories) or len(POINTS)]
        return amounts

    def extent(effect: Effect) -> float:
        return float(np.ptp(effect.amounts[output, : len(effect.column.categories) or None]))

    shown = sorted(effects, key=extent, reverse=True)[:MOST_COLUMNS]
    reach = max((float(np.abs(declared(effect)).max()) for effect in shown), default=0) or 1.0
    return [
        _curve(effect.name, effect.column, effect.amounts[output], reach)
        if isinstance(effect.column, NumberColumn)
        else _bars(effect, declared(effect), reach)
        for effect in shown
    ]


def _curve(name: str, column: NumberColumn, amounts: Floats, reach: float) -> Chart:
    """A number's effect at the `POINTS`. That of a blank follows those, and is given as text."""
    line = ChartLine(_INKS[0], (POINTS + 1) / 2, (amounts[: len(POINTS)] / reach + 1) / 2)
    up = [(0.0, _short(-reach)), (0.5, "0"), (1.0, _short(reach))]
    notes = ["on a log scale"] if column.scale == "log" else []
    notes += [f"if blank: {blank:+,.2f}" for blank in amounts[len(POINTS) :]]
    x_title = "; ".join(notes)
    return Chart(
        name, x_title, "effect", [line], guide=(0.5, 0.5), x_ticks=ticks_of(column), y_ticks=up
    )


def ticks_of(column: NumberColumn) -> list[tuple[float, str]]:
    """Round numbers along a plain scale, or else the values at its ends and its middle."""
    from matplotlib.ticker import MaxNLocator

    low, high = column.ends
    if isinstance(column, DateColumn) or column.scale == "log" or high - low > _WIDEST_TICKED:
        return list(
            zip((0, 0.5, 1), map(_short, column.decode(np.array([-1.0, 0, 1]))), strict=True)
        )
    numbers = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [
        ((each - low) / (high - low), f"{each:,.10g}") for each in numbers if low <= each <= high
    ]


def _bars(effect: Effect, amounts: Floats, reach: float) -> Bars:
    widest = np.sort(np.argsort(-np.abs(amounts), kind="stable")[:MOST_BARS])
    bars = [Bar(effect.values[at], amounts[at], amounts[at] / reach) for at in widest]
    return Bars(effect.name, bars, len(amounts) - len(bars))


def _short(value: object) -> str:
    """A date as it is, or a number to three digits."""
    return short(float(f"{value:.3g}") if isinstance(value, float) else value)
