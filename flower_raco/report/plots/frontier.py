"""The plot of a frontier, which stands with its table of trials and in a file of its own."""

from typing import TYPE_CHECKING

from flower_raco.report.plots.base import INK, Plot, legible

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
