"""The base class `Plot`, and the plots of training progress and of accuracy against a bound.

Matplotlib is imported only when something is drawn, since the import is slow.
"""

import io
import textwrap
import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import pandas as pd

from flower_raco.report.report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, RED = "#1f5fa8", "#c25e00", "#b3261e"
_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",  # Keep text as text, which is far smaller than outlines.
    "font.sans-serif": "DejaVu Sans",  # An SVG repeats the list of fonts for every label.
    "text.usetex": False,  # Users' text must never reach TeX.
    "svg.hashsalt": "flower-raco",  # Otherwise the ids in an SVG are random.
}
_NAMED_CLASSES = 10
"""The most classes that the legend of the per-class accuracy names."""


class Plot(ABC):
    """A Matplotlib picture. It shows only values that were already released, so costs no privacy.

    To add a section to every training report, subclass this class and add it to `PLOTS`.

    Args:
        report: The run's report.
        history: The run's history, with one row per round.
    """

    title: str
    """The heading of the plot's section, for a plot in `PLOTS`."""
    note: str
    """The caption below the plot, for a plot in `PLOTS`."""
    alt: str
    """The alternative text, for a reader who cannot see the image."""

    def __init__(self, report: Report, history: pd.DataFrame) -> None:
        self.report, self.history = report, history

    @property
    @abstractmethod
    def applies(self) -> bool:
        """Whether there is anything to draw. If not, the page leaves the plot out."""

    @abstractmethod
    def draw(self, figure: "Figure") -> None:
        """Draw the plot.

        Args:
            figure: An empty figure, whose size this method may set.
        """

    def image(self, file_format: str) -> bytes:
        """Return the plot as the content of an image file. The same plot gives the same bytes.

        Args:
            file_format: "svg" or "png".
        """
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        file = io.BytesIO()
        with rc_context(_SETTINGS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The browser has other fonts to try.
            figure = Figure()
            self.draw(figure)
            figure.savefig(file, format=file_format, dpi=130, metadata={"Date": None})
        return file.getvalue()


def legible(text: str) -> str:
    """Return text without control characters, which would make an SVG file invalid.

    Args:
        text: A user's text, such as the name of a column or a class.
    """
    return "".join(filter(str.isprintable, text))


class TrainingCurves(Plot):
    """Accuracy, clipping norm, and each constraint's metric and Lagrange multiplier, by round."""

    title = "Training, by round"
    alt = (
        "Accuracy, the clipping norm, each class's accuracy, and each constraint's metric and "
        "multiplier, by round"
    )
    note = (
        "These are estimates from each round's noisy counts, for the model as it was in that "
        "round. A constraint's Lagrange multiplier shows how strongly it affects training. The "
        "constraints' verdicts come from a separate private evaluation of the final model."
    )

    @property
    def applies(self) -> bool:
        return "accuracy" in self.history

    def draw(self, figure: "Figure") -> None:
        report, history = self.report, self.history
        constraints, by_class = report.constraints, history.filter(like="class_accuracy_")
        has_classes = bool(report.classes) and not by_class.empty
        top_rows = 2 if has_classes else 1
        height = 2.5 * (top_rows + len(constraints))
        figure.set_size_inches(9, height)
        # Margins are fixed, because a layout engine would draw the whole figure twice.
        margins = {"left": 0.07, "right": 0.98, "bottom": 0.55 / height, "top": 1 - 0.5 / height}
        grid = figure.add_gridspec(top_rows + len(constraints), 2, hspace=0.65, **margins)

        def panel(row: int, columns: int | slice, title: str, curve: str | None = None) -> "Axes":
            axes = figure.add_subplot(grid[row, columns])
            if curve:
                axes.plot(history["round"], history[curve], color=BLUE)
            title = textwrap.fill(legible(title), 55, max_lines=2)
            axes.set_title(title, loc="left", size=10, y=1, parse_math=False)
            axes.set_xlabel("round", size=9)
            axes.tick_params(labelsize=9)
            axes.spines[["top", "right"]].set_visible(False)
            return axes

        is_clipped = "clip" in history and history["clip"].notna().any()
        panel(0, 0 if is_clipped else slice(None), "accuracy", "accuracy")
        for number, result in enumerate(constraints, 1):
            axes = panel(top_rows + number - 1, 0, result.name, f"constraint_{number}")
            label = f"{result.limit} {result.bound:g}"
            axes.axhline(result.bound, color=RED, linestyle="--", lw=1, label=label)
            axes.legend(frameon=False, fontsize=9)
            panel(top_rows + number - 1, 1, "its Lagrange multiplier", f"multiplier_{number}")
        if is_clipped:
            axes = panel(0, 1, "clipping norm", "clip")
            if history["clip"].max() > 30 * history["clip"].min():
                axes.set_yscale("log")
            else:
                axes.set_ylim(0, 1.1 * history["clip"].max())
        if has_classes:
            self._draw_classes(panel(1, slice(None), "accuracy of each class"), by_class)

    def _draw_classes(self, axes: "Axes", curves: pd.DataFrame) -> None:
        """Draw each class's accuracy by round. Name those that end worst, and grey out the rest."""
        rounds = self.history["round"]
        worst = sorted(curves.iloc[-1].reset_index(drop=True).sort_values().index[:_NAMED_CLASSES])
        for _, curve in curves.drop(columns=curves.columns[worst]).items():
            axes.plot(rounds, curve, color="0.8", lw=0.8)
        lines = [axes.plot(rounds, curves.iloc[:, index], lw=1.2)[0] for index in worst]
        names = [legible(str(self.report.classes[index].value))[:20] for index in worst]
        axes.set_position(axes.get_position().shrunk(0.68, 1))  # Leave room for the legend.
        legend = axes.legend(
            lines,
            names,
            frameon=False,
            fontsize=8,
            ncols=2,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
        for text in legend.get_texts():
            text.set_parse_math(False)


class FrontierPlot(Plot):
    """Accuracy or cost against the constrained metric, with 95% intervals, for a `frontier` run.

    Such a run trains one model for each of several bounds on a constraint. Each model is one point.
    """

    alt = "Accuracy or cost against the constrained metric, for each bound"

    @property
    def applies(self) -> bool:
        return self.report.frontier is not None

    def draw(self, figure: "Figure") -> None:
        assert self.report.frontier
        figure.set_size_inches(8, 4.5)
        figure.set_layout_engine("constrained")
        axes, line = figure.add_subplot(), []
        for point, result in self.report.frontier.results:
            x, y = result.estimate, point.quality.estimate
            if x is not None and y is not None:
                line.append((x, y))
                axes.plot(result.interval or [], [y, y], color=BLUE, lw=1, alpha=0.5)
                axes.plot([x, x], point.quality.interval or [], color=BLUE, lw=1, alpha=0.5)
                label = "no bound" if point.label == "none" else f"bound {point.label}"
                axes.annotate(label, (x, y), (5, -12), textcoords="offset points", size=9)
        axes.plot([x for x, _ in line], [y for _, y in line], "o-", color=BLUE)
        axes.set_xlabel(legible(result.name)[:80], parse_math=False)
        name = self.report.frontier.measure
        axes.set_ylabel(name)
        axes.set_title(
            f"{name.capitalize()} at each bound, with 95% intervals", loc="left", size=11
        )
        axes.margins(0.1)
        axes.spines[["top", "right"]].set_visible(False)


PLOTS: dict[str, type[Plot]] = {"curves": TrainingCurves}
"""The plots that have a section of their own in a training report, keyed by the section's id."""
