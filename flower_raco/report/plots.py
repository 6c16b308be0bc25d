"""The curves of a training, drawn from its history."""

import textwrap
from typing import TYPE_CHECKING

import pandas as pd

from flower_raco.report.assessment import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INK, _BOUND = "#1f5fa8", "#b3261e"


def draw_curves(figure: "Figure", history: pd.DataFrame, report: Json) -> "Figure":
    """Accuracy above; then a row for each constraint, with its figure and its multiplier."""
    constraints = report["constraints"]
    figure.set_size_inches(9, 2.3 * (1 + len(constraints)))
    figure.set_layout_engine("constrained")
    grid = figure.add_gridspec(1 + len(constraints), 2)

    def panel(row: int, columns: int | slice, column: str, title: str) -> None:
        axes = figure.add_subplot(grid[row, columns])
        axes.plot(history["round"], history[column], color=_INK)
        printable = "".join(filter(str.isprintable, title))
        axes.set_title(
            textwrap.fill(printable, 55, max_lines=2), loc="left", size=10, parse_math=False
        )
        axes.set_xlabel("round", size=9)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)

    panel(0, slice(None), "accuracy", "accuracy")
    for row, entry in enumerate(constraints, 1):
        panel(row, 0, f"constraint_{row}", entry["name"])
        label = f"{entry['limit']} {entry['bound']:g}"
        figure.axes[-1].axhline(entry["bound"], color=_BOUND, linestyle="--", lw=1, label=label)
        figure.axes[-1].legend(frameon=False, fontsize=9)
        panel(row, 1, f"multiplier_{row}", "its multiplier")
    return figure
