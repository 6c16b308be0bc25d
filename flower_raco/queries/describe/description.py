"""A description with its revised job, and the files and the page that show them."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType

from flower_raco.core.spec.columns import NumberColumn
from flower_raco.job.job import Job
from flower_raco.queries import charts
from flower_raco.queries.base import Answer
from flower_raco.queries.describe.findings import LEVELS, Size
from flower_raco.queries.describe.revision import Revision
from flower_raco.report import html, text
from flower_raco.report.charts import Chart
from flower_raco.run.folder import JOB, PAGE


@dataclass(frozen=True, eq=False, repr=False)
class Description(Answer):
    """What `describe` returns. `table` has each figure with its noise; `report` is report.json."""

    _revision: Revision

    @property
    def job(self) -> Job:
        """The same job with tight bounds, which names this description."""
        return self._revision.job

    def files(self) -> dict[str, bytes | str]:
        revision, found = self._revision, self._revision.found
        page = html.render(
            "description.html",
            self.guarantee,
            found=found,
            levels=LEVELS,
            bounds=dict(self._bounds()),
            warnings=self._warnings,
            remarks=revision.on_columns,
            columns=list(self._charts()),
        )
        return super().files() | {JOB: revision.to_toml(), PAGE: page}

    def _shown(self) -> list[RenderableType]:
        found, bounds = self._revision.found, dict(self._bounds())
        rows = [
            (
                name,
                bounds.get(name, ""),
                text.short(found.quantiles(name)[LEVELS.index(0.5)])
                if name in found.binned
                else "",
                f"{found.share(found.empty(name).people):.1%}",
            )
            for name in found.counted
        ]
        unit = "people" if self.guarantee.person else "records"
        return [
            text.plain(f"About {found.records.people:,.0f} {unit}", "bold"),
            text.table(("Column", "New bounds", "Median", "Empty"), rows),
            "",
            *(text.plain(f"{name}: {each}.") for name, each in self._revision.on_columns.items()),
            *(text.plain(each, "yellow") for each in self._warnings),
        ]

    def _bounds(self) -> Iterator[tuple[str, str]]:
        for name, column in self._revision.numbers.items():
            is_log = column.scale == "log" and name in self.job.data.columns
            yield name, f"{text.short(column.min)} to {text.short(column.max)}" + ", log" * is_log

    @property
    def _warnings(self) -> list[str]:
        remarks = self._revision.on_constraints.items()
        return [f"The bound on {self.job.constraints[at].title} is {each}." for at, each in remarks]

    def _charts(self) -> Iterator[Chart | charts.Shares]:
        found = self._revision.found

        def shares(title: str, sizes: list[Size], *others: Size) -> charts.Shares:
            each = [found.share(size.people) for size in (*sizes, *others)]
            return charts.shares(title, [size.value for size in sizes], each)

        if found.classes:
            yield shares(self.job.data.label, found.classes)
        for name in list(found.counted)[: charts.MOST_COLUMNS]:
            if isinstance(column := self._revision.numbers.get(name), NumberColumn):
                edges = charts.inner_edges(column, found.counted[name].is_whole)
                yield charts.histogram(name, column, edges, found.binned[name].shares_below(edges))
            elif categories := found.categories(name):
                yield shares(name, categories, found.empty(name))
