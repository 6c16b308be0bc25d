"""The curves of a training, drawn from its history."""

import textwrap
from typing import TYPE_CHECKING

import pandas as pd

from flower_raco.report.assessment import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INK, _BOUND = "#1f5fa8", "#b3261e"
_NAMED_CLASSES = 10


def draw_curves(figure: "Figure", history: pd.DataFrame, report: Json) -> "Figure":
    """Accuracy and the clipping norm; each class; and each constraint with its multiplier."""
    constraints, by_class = report["constraints"], history.filter(like="class_accuracy_")
    above = 1 if by_class.empty else 2
    figure.set_size_inches(9, 2.3 * (above + len(constraints)))
    figure.set_layout_engine("constrained")
    grid = figure.add_gridspec(above + len(constraints), 2)

    def panel(row: int, columns: int | slice, title: str, curve: str | None = None) -> "Axes":
        axes = figure.add_subplot(grid[row, columns])
        if curve:
            axes.plot(history["round"], history[curve], color=_INK)
        title = textwrap.fill(_printable(title), 55, max_lines=2)
        axes.set_title(title, loc="left", size=10, parse_math=False)
        axes.set_xlabel("round", size=9)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    is_clipped = "clip" in history and history["clip"].notna().any()
    panel(0, 0 if is_clipped else slice(None), "accuracy", "accuracy")
    for number, entry in enumerate(constraints, 1):
        axes = panel(above + number - 1, 0, entry["name"], f"constraint_{number}")
        label = f"{entry['limit']} {entry['bound']:g}"
        axes.axhline(entry["bound"], color=_BOUND, linestyle="--", lw=1, label=label)
        axes.legend(frameon=False, fontsize=9)
        panel(above + number - 1, 1, "its multiplier", f"multiplier_{number}")
    if is_clipped:
        axes = panel(0, 1, "clipping norm", "clip")
        if history["clip"].max() > 30 * history["clip"].min():
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * history["clip"].max())
    if not by_class.empty:
        _draw_classes(
            panel(1, slice(None), "accuracy of each class"), history["round"], by_class, report
        )
    return figure


def draw_frontier(figure: "Figure", report: Json) -> "Figure":
    """Each bound's accuracy against the figure that it reached, with both intervals."""
    figure.set_size_inches(8, 4.5)
    figure.set_layout_engine("constrained")
    axes, at = figure.add_subplot(), report["frontier"]["constraint"] - 1
    line = []
    for point in report["frontier"]["points"]:
        entry, accuracy = point["constraints"][at], point["accuracy"]
        if None not in (place := (entry["estimate"], accuracy["estimate"])):
            line.append(place)
            axes.plot(entry["interval"], [place[1]] * 2, color=_INK, lw=1, alpha=0.5)
            axes.plot([place[0]] * 2, accuracy["interval"], color=_INK, lw=1, alpha=0.5)
            label = "no bound" if point["label"] == "none" else f"bound {point['label']}"
            axes.annotate(label, place, (5, -12), textcoords="offset points", size=9)
    axes.plot([x for x, _ in line], [y for _, y in line], "o-", color=_INK)
    axes.set_xlabel(_printable(report["constraints"][at]["name"])[:80], parse_math=False)
    axes.set_ylabel("accuracy")
    axes.set_title("What each bound costs, with 95% intervals", loc="left", size=11)
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_classes(axes: "Axes", rounds: pd.Series, curves: pd.DataFrame, report: Json) -> None:
    """The classes that end worst are named, and any others are grey."""
    worst = sorted(curves.iloc[-1].reset_index(drop=True).sort_values().index[:_NAMED_CLASSES])
    for _, curve in curves.drop(columns=curves.columns[worst]).items():
        axes.plot(rounds, curve, color="0.8", lw=0.8)
    lines = [axes.plot(rounds, curves.iloc[:, at], lw=1.2)[0] for at in worst]
    names = [_printable(str(report["classes"][at]["class"]))[:20] for at in worst]
    legend = axes.legend(
        lines, names, frameon=False, fontsize=8, ncols=2, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
