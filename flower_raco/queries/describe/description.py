"""The result of `describe`: a revised job, and the HTML report and terminal summary of the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from rich.console import RenderableType

from flower_raco.core.spec.columns import NumberColumn
from flower_raco.job.job import Job
from flower_raco.queries import distributions
from flower_raco.queries.base import Answer, as_csv
from flower_raco.queries.describe.distances import PROXY_DISTANCE
from flower_raco.queries.describe.findings import LEVELS, Size
from flower_raco.queries.describe.group_display import GroupDisplay
from flower_raco.queries.describe.group_table import GroupTable
from flower_raco.queries.describe.revision import Revision
from flower_raco.report import html, text
from flower_raco.report.panels import Panel
from flower_raco.run.folder import BY_GROUP, DISTANCES, JOB, PAGE


@dataclass(frozen=True, eq=False, repr=False)
class Description(Answer):
    """The result of `describe`: private summary statistics, and a job with bounds fitted to them.

    `table` has each estimate with the standard deviation of its noise. `report` is report.json.
    """

    _revision: Revision
    _groups: GroupTable | None = None

    @property
    def job(self) -> Job:
        """The job with tighter column bounds.

        The job records this query, so that reports of later runs include the query's privacy cost.
        """
        return self._revision.job

    @cached_property
    def by_group(self) -> pd.DataFrame | None:
        """Each statistic of each group, as in by_group.csv, or None if the query had no `by`."""
        return self._groups.by_group() if self._groups else None

    @cached_property
    def distances(self) -> pd.DataFrame | None:
        """Each column's distance between the groups, as in distances.csv, or None without `by`."""
        return self._groups.distances() if self._groups else None

    @property
    def proxies(self) -> list[str] | None:
        """The columns that clearly tell the groups apart, strongest first, or None without `by`."""
        return self._groups.proxies if self._groups else None

    @property
    def _display(self) -> GroupDisplay | None:
        return GroupDisplay(self._groups, self.guarantee.units) if self._groups else None

    def files(self) -> dict[str, bytes | str]:
        revision, found = self._revision, self._revision.found
        page = html.render(
            "description.html",
            self.guarantee,
            found=found,
            levels=LEVELS,
            bounds=self._bounds,
            warnings=self._warnings,
            remarks=revision.on_columns,
            plots=distributions.plots(list(self._panels())),
            groups=self._display,
            proxy_distance=PROXY_DISTANCE,
        )
        tables = {BY_GROUP: self.by_group, DISTANCES: self.distances}
        of_groups = {name: as_csv(table) for name, table in tables.items() if table is not None}
        return super().files() | of_groups | {JOB: revision.to_toml(), PAGE: page}

    def _shown(self) -> list[RenderableType]:
        found, bounds = self._revision.found, self._bounds
        medians = {name: found.quantiles(name)[LEVELS.index(0.5)] for name in found.binned}
        empty = {name: found.share(found.empty(name).people) for name in found.counted}
        rows = [
            (name, bounds.get(name, ""), text.short(medians.get(name, "")), f"{share:.1%}")
            for name, share in empty.items()
        ]
        overall = [
            text.plain(f"About {found.records.people:,.0f} {self.guarantee.units}", "bold"),
            text.table(("Column", "New bounds", "Median", "Empty"), rows),
        ]
        return [
            *(self._display.shown() if self._display else overall),
            "",
            *(text.plain(f"{name}: {each}.") for name, each in self._revision.on_columns.items()),
            *(text.plain(each, "yellow") for each in self._warnings),
        ]

    @property
    def _bounds(self) -> dict[str, str]:
        """The new bounds of each column of numbers or dates, as text."""
        bounds = {}
        for name, column in self._revision.numbers.items():
            scale = ", log" if column.scale == "log" and name in self.job.data.columns else ""
            bounds[name] = f"{text.short(column.min)} to {text.short(column.max)}{scale}"
        return bounds

    @property
    def _warnings(self) -> list[str]:
        """A warning for each constraint whose groups are too small to tell whether it is met."""
        remarks = self._revision.on_constraints.items()
        return [f"The bound on {self.job.constraints[i].title} is {each}." for i, each in remarks]

    def _panels(self) -> Iterator[Panel]:
        """Yield a chart of the noisy distribution of the label and of each column."""
        found = self._revision.found

        def shares(title: str, sizes: list[Size], *others: Size) -> Panel:
            each = [found.share(size.people) for size in (*sizes, *others)]
            return distributions.category_shares(title, [size.value for size in sizes], each)

        if found.classes:
            yield shares(self.job.data.label, found.classes)
        for name in list(found.counted)[: distributions.MAX_COLUMNS]:
            column = self._revision.numbers.get(name)
            if isinstance(column, NumberColumn):
                edges = distributions.inner_edges(column, found.counted[name].is_integer)
                below = found.binned[name].shares_below(edges)
                yield distributions.histogram(name, column, edges, below)
            elif categories := found.categories(name):
                yield shares(name, categories, found.empty(name))
            if special := found.special(name):
                yield shares(f"{name}: special values", special)
