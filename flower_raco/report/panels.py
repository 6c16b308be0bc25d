"""Small multiples: many small line, bar and heat map panels in one Matplotlib figure.

A page may have hundreds of panels. Matplotlib's `Axes` and automatic layout would take longer to
draw them than training takes, so panels put plain lines and text on the figure, in a fixed grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.report.plots import BLUE, ORANGE, Plot, legible
from flower_raco.report.text import short

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Ticks = Sequence[tuple[float, str]]
"""Each tick's position along its axis, from 0 to 1, and its label."""
_Segment = tuple[float, float, float, float]

QUARTERS: Ticks = tuple((share, f"{share:g}") for share in (0, 0.25, 0.5, 0.75, 1))
"""The ticks of an axis that runs from 0 to 1."""
FAINT = "#9aa4b1"
"""The colour of guides, and of what cannot be told from zero."""
_GREY, _SHADE, _TRACK = "#525d6b", "#d3e1f2", "#edf0f4"
_COLUMNS = 3
_PANEL_WIDTH, _TITLE_HEIGHT, _BAR_HEIGHT = 232, 26, 11
"""The grid's sizes, in points. Three panels fill the width of the page."""
_CELL_HEIGHT, _NUMBER_WIDTH, _CHARACTER_WIDTH = 13, 20, 4.2
"""A heat map's sizes, in points. A cell that is narrower than a number shows only its colour."""
_CELL_LABEL = 18
"""The most characters in the label of a heat map's row or column."""
_DEEPEST = 0.7
"""The share of the full colour in a heat map's darkest cell, on which a number is still legible."""
_WIDEST_TICKED = 1e300
"""The widest range that gets round ticks. Matplotlib's search for them overflows on a wider one."""


class _Canvas:
    """Draws on part of a figure. Coordinates are in points, right and down from (`left`, `top`)."""

    def __init__(self, figure: "Figure", left: float, top: float) -> None:
        from matplotlib.transforms import Affine2D

        self._figure = figure
        to_inches = Affine2D().scale(1, -1).translate(left, top).scale(1 / 72)
        self._transform = to_inches + figure.dpi_scale_trans

    def text(self, x: float, y: float, text: str, room: int = 60, **style: Any) -> None:
        """Write plain text, never mathtext. Beyond `room` characters, its middle becomes "…"."""
        text = legible(text)
        if len(text) > room:
            text = f"{text[: room // 2]}…{text[1 - room // 2 :]}"
        style = {"size": 8, "color": _GREY, **style}
        self._figure.text(x, y, text, transform=self._transform, parse_math=False, **style)

    def line(self, x: ArrayLike, y: ArrayLike, **style: Any) -> None:
        """Draw a line through the points."""
        from matplotlib.lines import Line2D

        self._figure.add_artist(Line2D(x, y, transform=self._transform, **style))

    def area(self, x: Floats, low: Floats, high: Floats) -> None:
        """Shade the area between two lines, behind everything else."""
        from matplotlib.patches import Polygon

        outline = np.column_stack([np.append(x, x[::-1]), np.append(low, high[::-1])])
        shape = Polygon(outline, transform=self._transform, color=_SHADE, lw=0, zorder=0)
        self._figure.add_artist(shape)

    def segments(self, ends: Sequence[_Segment], **style: Any) -> None:
        """Draw segments, each given as (x0, y0, x1, y1), as one line that NaNs interrupt."""
        points = np.reshape([(*each, np.nan, np.nan) for each in ends], (-1, 2))
        self.line(*points.T, solid_capstyle="butt", **style)


class Series(NamedTuple):
    """Points of one colour in a `LinePanel`."""

    colour: str
    """Any colour that Matplotlib accepts."""
    x: Floats
    """The horizontal positions, from 0 at the left to 1 at the right."""
    y: Floats
    """The vertical positions, from 0 at the bottom to 1 at the top."""


class Mark(NamedTuple):
    """A dot beside a `LinePanel`'s axes, for a value that has no place on the horizontal axis."""

    label: str
    """The short text below the dot."""
    colour: str
    """Any colour that Matplotlib accepts."""
    y: float
    """The dot's vertical position, from 0 at the bottom to 1 at the top."""
    band: tuple[float, float] | None
    """The ends of a thin line through the dot, if there is one."""


@dataclass(frozen=True, eq=False)
class LinePanel:
    """A panel of lines and dots between two axes.

    Attributes:
        title: The heading above the panel.
        x_label: The text below the horizontal axis.
        y_label: The text beside the vertical axis.
        lines: The series to draw as lines.
        dots: The series to draw as dots.
        guide: The heights of a dashed reference line at the left and the right, if there is one.
        x_ticks: The ticks of the horizontal axis.
        y_ticks: The ticks of the vertical axis.
        height: The height below the heading, in points.
        band: The horizontal positions and the lower and upper edges of an area to shade.
        mark: A dot to the right of the axes, which are then narrower.
    """

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Series]
    dots: Sequence[Series] = ()
    guide: tuple[float, float] | None = None
    x_ticks: Ticks = QUARTERS
    y_ticks: Ticks = QUARTERS
    height: float = 104
    band: tuple[Floats, Floats, Floats] | None = None
    mark: Mark | None = None

    @property
    def alt(self) -> str:
        """A sentence on this panel, for the image's alt text."""
        return f"{self.title}: {self.y_label} against {self.x_label}."

    def _draw(self, canvas: _Canvas) -> None:
        left, width, bottom = 42, 142 if self.mark else 162, self.height - 28
        axes: list[_Segment] = [(left, 0, left, bottom), (left, bottom, left + width, bottom)]
        for position, label in self.x_ticks:
            x = left + width * position
            axes.append((x, bottom, x, bottom + 3))
            canvas.text(x, bottom + 12, label, ha="center")
        for position, label in self.y_ticks:
            y = bottom * (1 - position)
            axes.append((left - 3, y, left, y))
            canvas.text(left - 5, y + 3, label, ha="right")
        canvas.segments(axes, color=_GREY, lw=0.6)
        canvas.text(left + width / 2, bottom + 24, self.x_label, ha="center")
        canvas.text(8, bottom / 2, self.y_label, ha="center", rotation=90, rotation_mode="anchor")
        if self.guide:
            heights = bottom * (1 - np.array(self.guide))
            canvas.line([left, left + width], heights, color=FAINT, lw=0.8, ls="--")
        if self.band:
            xs, lows, highs = self.band
            canvas.area(left + width * xs, bottom * (1 - lows), bottom * (1 - highs))
        if self.mark:
            label, colour, y, ends = self.mark
            x = left + width + 24
            canvas.text(x, bottom + 12, label, ha="center", size=7)
            if ends:
                canvas.line([x, x], bottom * (1 - np.array(ends)), color=colour, lw=0.8)
            canvas.line([x], [bottom * (1 - y)], color=colour, marker=".", ms=7)
        for colour, xs, ys in self.lines:
            canvas.line(left + width * xs, bottom * (1 - ys), color=colour, lw=1.4)
        for colour, xs, ys in self.dots:
            canvas.line(left + width * xs, bottom * (1 - ys), color=colour, ls="", marker=".", ms=8)


class Bar(NamedTuple):
    """One row of a `BarPanel`."""

    label: str
    """The text to the left of the bar."""
    value: str
    """The formatted number to the right of the bar."""
    length: float
    """The bar's length as a fraction of the width available for bars. Negative bars point left."""
    band: tuple[float, float] | None = None
    """The ends of a thin line across the bar, like `length`. If it spans 0, the bar is grey."""


@dataclass(frozen=True, eq=False)
class BarPanel:
    """A panel of labelled horizontal bars.

    Attributes:
        title: The heading above the panel.
        bars: The rows, from top to bottom.
        note: A line below the bars, such as the number of rows left out. It may be empty.
        zero: Where the bars start, from 0 at the left to 1 at the right.
    """

    title: str
    bars: Sequence[Bar]
    note: str
    zero: float = 0.0

    @property
    def height(self) -> float:
        """The height below the heading, in points."""
        return _BAR_HEIGHT * (len(self.bars) + bool(self.note))

    @property
    def alt(self) -> str:
        """A sentence on this panel, with every label in full, for the image's alt text."""
        rows = [f"{bar.label} {bar.value}" for bar in self.bars]
        return f"{self.title}: {', '.join(filter(None, [*rows, self.note]))}."

    def _draw(self, canvas: _Canvas) -> None:
        left, width = 116, 68
        zero = left + width * self.zero
        tracks, positive, negative = list[_Segment](), list[_Segment](), list[_Segment]()
        unclear, bands = list[_Segment](), list[_Segment]()
        for row, bar in enumerate(self.bars):
            y = _BAR_HEIGHT * row + 3
            canvas.text(0, y + 3, bar.label, room=24)
            canvas.text(left + width + 32, y + 3, bar.value, ha="right")
            tracks.append((left, y, left + width, y))
            kind = positive if bar.length > 0 else negative
            if bar.band:
                low, high = bar.band
                bands.append((zero + width * low, y, zero + width * high, y))
                kind = unclear if low <= 0 <= high else kind
            kind.append((zero, y, zero + width * bar.length, y))
        colours = _TRACK, BLUE, ORANGE, FAINT
        for colour, ends in zip(colours, (tracks, positive, negative, unclear), strict=True):
            canvas.segments(ends, color=colour, lw=8)
        canvas.segments(bands, color="#1c2430", lw=0.8)
        canvas.text(0, self.height - 5, self.note, style="italic")


@dataclass(frozen=True, eq=False)
class HeatPanel:
    """A panel of coloured cells, each with its number: blue above 0, and orange below.

    Attributes:
        title: The heading above the panel.
        rows: The label of each row of cells, from top to bottom.
        columns: The label of each column of cells, from left to right.
        amounts: The number in each cell, as (rows, columns).
        limit: The size of an amount that gets the full colour.
        is_clear: Which cells can be told from zero. The others are grey.
    """

    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    amounts: Floats
    limit: float
    is_clear: Mask

    @property
    def height(self) -> float:
        """The height below the heading, in points."""
        longest = min(max(map(len, self.columns)), _CELL_LABEL)
        return _CELL_HEIGHT * len(self.rows) + 8 + _CHARACTER_WIDTH * longest

    @property
    def alt(self) -> str:
        """A sentence on this panel's largest cell, with its labels in full, for the alt text."""
        row, column = divmod(int(np.abs(self.amounts).argmax()), len(self.columns))
        where = f"{self.rows[row]} with {self.columns[column]}"
        return f"{self.title}: largest for {where}, at {self.amounts[row, column]:+z.2f}."

    def _draw(self, canvas: _Canvas) -> None:
        from matplotlib.colors import to_rgb

        left, bottom = 78, _CELL_HEIGHT * len(self.rows)
        width = min(146 / len(self.columns), 36)
        for (row, column), amount in np.ndenumerate(self.amounts):
            x, y = left + width * column, _CELL_HEIGHT * (row + 0.5)
            depth = _DEEPEST * abs(amount) / self.limit
            tint = 1 - depth * (1 - np.array(to_rgb(BLUE if amount > 0 else ORANGE)))
            is_clear = self.is_clear[row, column]
            fill = {"color": tint if is_clear else _TRACK, "lw": _CELL_HEIGHT - 1}
            canvas.segments([(x, y, x + width - 1, y)], **fill)
            if width >= _NUMBER_WIDTH:
                ink, number = "#1c2430" if is_clear else _GREY, f"{amount:+z.2f}"
                canvas.text(x + width / 2, y + 2.5, number, ha="center", color=ink, size=6.5)
        style: dict[str, Any] = {"room": _CELL_LABEL, "size": 7, "ha": "right"}
        for row, label in enumerate(self.rows):
            canvas.text(left - 3, _CELL_HEIGHT * (row + 0.5) + 2.5, label, **style)
        for column, label in enumerate(self.columns):
            x = left + width * (column + 0.5) + 2
            canvas.text(x, bottom + 3, label, rotation=90, rotation_mode="anchor", **style)


Panel = LinePanel | BarPanel | HeatPanel


class SmallMultiples(Plot):
    """A grid of small line and bar charts (panels), three to a row.

    The panels hold the data, so unlike other plots this one needs no report or training history.

    Args:
        panels: The panels, in reading order.
    """

    def __init__(self, panels: Sequence[Panel]) -> None:
        self._rows = [panels[i : i + _COLUMNS] for i in range(0, len(panels), _COLUMNS)]
        self.alt = legible(" ".join(panel.alt for panel in panels))

    @property
    def applies(self) -> bool:
        return bool(self._rows)

    def draw(self, figure: "Figure") -> None:
        heights = [_TITLE_HEIGHT + max(panel.height for panel in row) for row in self._rows]
        top = sum(heights)
        figure.set_size_inches(_COLUMNS * _PANEL_WIDTH / 72, top / 72)
        for row, height in zip(self._rows, heights, strict=True):
            for column, panel in enumerate(row):
                canvas = _Canvas(figure, column * _PANEL_WIDTH, top - _TITLE_HEIGHT)
                canvas.text(0, -8, panel.title, room=36, size=9, weight="bold", color="#1c2430")
                panel._draw(canvas)
            top -= height


def column_ticks(column: NumberColumn) -> Ticks:
    """Return ticks for a column's range: round numbers, or else its two ends and its middle.

    Args:
        column: A column of numbers or dates. Dates and log scales always get the ends and the
            middle.
    """
    from matplotlib.ticker import MaxNLocator

    low, high = column.ends
    if isinstance(column, DateColumn) or column.scale == "log" or high - low > _WIDEST_TICKED:
        return [(x, tick_label(column.decode(np.array([2 * x - 1]))[0])) for x in (0, 0.5, 1)]
    numbers = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [((x - low) / (high - low), f"{x:,.10g}") for x in numbers if low <= x <= high]


def tick_label(value: object) -> str:
    """Return a tick's label: a number to three significant digits, or a date in full.

    Args:
        value: The number or date at the tick.
    """
    return short(float(f"{value:.3g}") if isinstance(value, float) else value)
