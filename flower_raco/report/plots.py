"""The base class of every plot of a report."""

import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

from flower_raco.report.report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


INK = "#1f5fa8"


@dataclass(frozen=True, eq=False)
class Plot(ABC):
    """A picture that is drawn from released values alone, and so costs no privacy."""

    report: Report
    history: pd.DataFrame

    title: ClassVar[str]
    """The heading of the plot's section of the page."""
    alt: ClassVar[str]
    """What the plot shows, for a reader who cannot see it."""
    note: ClassVar[str]

    @property
    @abstractmethod
    def applies(self) -> bool:
        """Whether the run has what this plot needs."""

    @abstractmethod
    def draw(self, figure: "Figure") -> None: ...


def legible(text: str) -> str:
    """A user's words without the control characters that would spoil an image's file."""
    return "".join(filter(str.isprintable, text))


_BOUND = "#b3261e"
_NAMED_CLASSES = 10


class TrainingCurves(Plot):
    """Plots by round of accuracy, the clipping norm, and each class, constraint and multiplier."""

    title = "Training, by round"
    alt = (
        "Accuracy, the clipping norm, each class's accuracy, each constraint's figure and its "
        "multiplier, by round"
    )
    note = (
        "Estimates from each round's noisy histogram, for the model as it was then. A multiplier "
        "shows how hard its constraint pulls on the model. The verdicts come from a separate check "
        "of the final model."
    )

    @property
    def applies(self) -> bool:
        return "accuracy" in self.history

    def draw(self, figure: "Figure") -> None:
        report, history = self.report, self.history
        constraints, by_class = report.constraints, history.filter(like="class_accuracy_")
        has_classes = bool(report.classes) and not by_class.empty
        above = 2 if has_classes else 1
        figure.set_size_inches(9, 2.3 * (above + len(constraints)))
        figure.set_layout_engine("constrained")
        grid = figure.add_gridspec(above + len(constraints), 2)

        def panel(row: int, columns: int | slice, title: str, curve: str | None = None) -> "Axes":
            axes = figure.add_subplot(grid[row, columns])
            if curve:
                axes.plot(history["round"], history[curve], color=INK)
            title = textwrap.fill(legible(title), 55, max_lines=2)
            axes.set_title(title, loc="left", size=10, parse_math=False)
            axes.set_xlabel("round", size=9)
            axes.tick_params(labelsize=9)
            axes.spines[["top", "right"]].set_visible(False)
            return axes

        is_clipped = "clip" in history and history["clip"].notna().any()
        panel(0, 0 if is_clipped else slice(None), "accuracy", "accuracy")
        for number, entry in enumerate(constraints, 1):
            axes = panel(above + number - 1, 0, entry.name, f"constraint_{number}")
            label = f"{entry.limit} {entry.bound:g}"
            axes.axhline(entry.bound, color=_BOUND, linestyle="--", lw=1, label=label)
            axes.legend(frameon=False, fontsize=9)
            panel(above + number - 1, 1, "its multiplier", f"multiplier_{number}")
        if is_clipped:
            axes = panel(0, 1, "clipping norm", "clip")
            if history["clip"].max() > 30 * history["clip"].min():
                axes.set_yscale("log")
            else:
                axes.set_ylim(0, 1.1 * history["clip"].max())
        if has_classes:
            axes = panel(1, slice(None), "accuracy of each class")
            _draw_classes(axes, history["round"], by_class, report)


def _draw_classes(axes: "Axes", rounds: pd.Series, curves: pd.DataFrame, report: Report) -> None:
    """Draw each class's accuracy. Those that end worst are named, and any others are grey."""
    worst = sorted(curves.iloc[-1].reset_index(drop=True).sort_values().index[:_NAMED_CLASSES])
    for _, curve in curves.drop(columns=curves.columns[worst]).items():
        axes.plot(rounds, curve, color="0.8", lw=0.8)
    lines = [axes.plot(rounds, curves.iloc[:, at], lw=1.2)[0] for at in worst]
    names = [legible(str(report.classes[at].value))[:20] for at in worst]
    legend = axes.legend(
        lines, names, frameon=False, fontsize=8, ncols=2, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


class FrontierPlot(Plot):
    """Each bound's accuracy against the figure that it reached, with both intervals."""

    @property
    def applies(self) -> bool:
        return self.report.frontier is not None

    def draw(self, figure: "Figure") -> None:
        assert self.report.frontier
        figure.set_size_inches(8, 4.5)
        figure.set_layout_engine("constrained")
        axes, line = figure.add_subplot(), []
        for point, reached in self.report.frontier.reached:
            x, y = reached.estimate, point.accuracy.estimate
            if x is not None and y is not None:
                line.append((x, y))
                axes.plot(reached.interval or [], [y, y], color=INK, lw=1, alpha=0.5)
                axes.plot([x, x], point.accuracy.interval or [], color=INK, lw=1, alpha=0.5)
                label = "no bound" if point.label == "none" else f"bound {point.label}"
                axes.annotate(label, (x, y), (5, -12), textcoords="offset points", size=9)
        axes.plot([x for x, _ in line], [y for _, y in line], "o-", color=INK)
        axes.set_xlabel(legible(reached.name)[:80], parse_math=False)
        axes.set_ylabel("accuracy")
        axes.set_title("What each bound costs, with 95% intervals", loc="left", size=11)
        axes.margins(0.1)
        axes.spines[["top", "right"]].set_visible(False)


PLOTS: dict[str, type[Plot]] = {
    "curves": TrainingCurves,
}
