"""From a description's findings to the job that they call for, with remarks on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_raco.constraints.algebra import Inequalities
from flower_raco.core.base.errors import listing
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.strata import START
from flower_raco.job.capacity import resolutions
from flower_raco.job.job import Described, Job
from flower_raco.job.planning import hypothetical_plan
from flower_raco.job.writing import commented_toml
from flower_raco.queries.columns import CLEAR, label_entry, readable
from flower_raco.queries.describe.findings import Findings
from flower_raco.queries.describe.quantiles import tightened
from flower_raco.report.report import QueryReport

_MANY_EMPTY = 0.2
"""The share of empty cells past which a column's declaration is more likely at fault."""
_HEAD = (
    "The bounds in this job come from a private description, which [[descriptions]] names.",
    "Keep that table, so that each report can state its cost.",
)
_NOT_PRIVATE = (
    "The bounds in this job come from a description that was NOT PRIVATE. Reports call epsilon",
    "conditional until a person has checked them against public facts, and taken out `drafted`.",
)


@dataclass(frozen=True, eq=False)
class Revision:
    given: Job
    found: Findings
    report: QueryReport

    @cached_property
    def numbers(self) -> dict[str, NumberColumn]:
        """The new entry of each number whose range was found, a regression's label included."""
        own, counted = readable(self.given.data), self.found.counted
        entries = {
            name: tightened(column, binned, counted[name].is_whole)
            for name, binned in self.found.binned.items()
            if isinstance(column := own[name], NumberColumn)
        }
        return {name: entry for name, entry in entries.items() if entry}

    @cached_property
    def job(self) -> Job:
        schema, report, records = self.given.data, self.report, self.found.records
        columns = {name: self.numbers.get(name, own) for name, own in schema.columns.items()}
        data = schema.as_table() | {"columns": columns}
        data["drafted"] = schema.drafted or not report.private
        if (label := self.numbers.get(label_entry(schema))) and np.ptp(label.ends) >= 1e-6:
            data["range"] = label.ends
        if not (schema.rows or schema.person) and records.people > max(CLEAR * records.noise, 1):
            data["rows"] = int(float(f"{records.people:.2g}"))
        epsilon = report.epsilon if report.private else None
        own = Described(
            id=report.training, epsilon=epsilon, delta=report.delta, person=schema.person
        )
        return self.given.replace(data=data, descriptions=(*self.given.descriptions, own))

    @cached_property
    def on_columns(self) -> dict[str, str]:
        remarks = {name: "; ".join(self._on_column(name)) for name in self.found.counted}
        return {name: remark for name, remark in remarks.items() if remark}

    @cached_property
    def on_constraints(self) -> dict[int, str]:
        """A remark on each bound that its groups are too small to resolve, by its index."""
        asked = {at: c for at, c in enumerate(self.job.constraints) if START not in c.columns}
        if not asked:
            return {}
        # A network's check has about the noise of a linear model's, and that needs no building.
        linear: dict[str, object] = (
            {} if self.job.model.family.has_coefficients else {"model": {}, "strategy": {}}
        )
        job, sites = (
            self.job.replace(constraints=[*asked.values()], **linear),
            self.found.strata.sites,
        )
        people = max(round(self.found.records.people), 1)
        needs = resolutions(job, hypothetical_plan(job, sites), people)
        remarks = {}
        for at, rows, (needed, counted) in zip(asked, job.inequalities(sites), needs, strict=True):
            size, group = self._smallest(rows)
            if size < needed:
                least = f"needs about {needed:,.0f}" if np.isfinite(needed) else "leaves no room"
                remarks[at] = (
                    f"too tight to resolve: {group} has about {size:,.0f} {counted}, and this "
                    f"bound {least}"
                )
        return remarks

    def to_toml(self) -> str:
        head = _HEAD if self.report.private else _NOT_PRIVATE
        return commented_toml(self.job, head, self.on_columns, self.on_constraints)

    def _on_column(self, name: str) -> list[str]:
        found, remarks = self.found, []
        categories, empty = found.categories(name), found.empty(name)
        if not categories and name not in self.numbers:
            why = "nearly constant" if name in found.binned else "too few cells to tell its range"
            remarks.append(f"{why}, so its bounds are as they were")
        if rare := [repr(each.value) for each in categories if each.people < CLEAR * each.noise]:
            remarks.append(f"too rare to tell from none: {listing(rare, 5)}")
        if (
            empty.people > CLEAR * empty.noise
            and (share := found.share(empty.people)) > _MANY_EMPTY
        ):
            remarks.append(f"{share:.0%} of its cells are empty, or not as declared")
        return remarks

    def _smallest(self, rows: Inequalities) -> tuple[float, str]:
        """The size and name of a constraint's smallest group, if predictions were the labels."""
        rows = rows.without(rows.is_undeclared)
        sizes = rows.sizes(self.found.sizes[rows.partition.span, None] * rows.partition.correct)
        return max(float(sizes.min()), 0), rows.rates[sizes.argmin()].group
