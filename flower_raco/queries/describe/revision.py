"""Revise a job with the results of `describe`: tighter bounds, and comments on likely problems."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flower_raco import wildcards
from flower_raco.constraints.algebra import Inequalities
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import Settings
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.strata import START
from flower_raco.job.capacity import resolutions
from flower_raco.job.job import SET_BY_THE_MODEL, Job
from flower_raco.job.planning import hypothetical_plan
from flower_raco.job.writing import COLUMNS, Comments, Location, job_toml
from flower_raco.queries.columns import CLEAR_SIGMAS, label_column_name, readable_columns
from flower_raco.queries.describe.findings import Findings
from flower_raco.queries.describe.quantiles import tightened
from flower_raco.report.report import QueryReport

_MANY_EMPTY = 0.2
"""If a larger share of a column's cells is empty, the job has probably declared it wrongly."""
_HEAD = (
    "The columns' bounds come from a private `describe` query, which [[descriptions]] names.",
    "Keep that table, so that every report can include the query's privacy cost.",
)
"""The comment at the top of a revised job file."""
_HEAD_NOT_PRIVATE = (
    "The columns' bounds come from a `describe` query that was NOT PRIVATE. Reports call epsilon",
    "conditional until you have checked the bounds against public facts, and removed `drafted`.",
)
"""The comment at the top if the query had no noise, or a known seed."""


@dataclass(frozen=True, eq=False)
class Revision:
    """A job, revised with what the `describe` query found out about its data.

    Attributes:
        given: The job that the user gave to the query.
        found: The query's noisy counts.
        report: The query's report, which says what it cost and whether it was private.
    """

    given: Job
    found: Findings
    report: QueryReport

    @cached_property
    def numbers(self) -> dict[str, NumberColumn]:
        """Each numeric column or label whose range was found, with its tighter bounds, by name."""
        own, counted = readable_columns(self.given.data), self.found.counted
        entries = {
            name: tightened(column, binned, counted[name].is_integer)
            for name, binned in self.found.binned.items()
            if isinstance(column := own[name], NumberColumn)
        }
        return {name: entry for name, entry in entries.items() if entry}

    @cached_property
    def job(self) -> Job:
        """The given job with tightened bounds, an estimate of `rows`, and a record of the query."""
        schema, report, records = self.given.data, self.report, self.found.records
        columns = {name: self.numbers.get(name, own) for name, own in schema.columns.items()}
        data = schema.as_table() | {"columns": columns}
        data["drafted"] = schema.drafted or not report.private
        label = self.numbers.get(label_column_name(schema))
        if label and np.ptp(label.ends) >= 1e-6:
            data["range"] = label.ends
        if not (schema.rows or schema.person) and records.people > max(
            CLEAR_SIGMAS * records.noise, 1
        ):
            data["rows"] = int(float(f"{records.people:.2g}"))
        run = report.as_description("description")
        return self.given.replace(data=data, descriptions=(*self.given.descriptions, run))

    @cached_property
    def on_columns(self) -> dict[str, str]:
        """A comment on each column that needs the user's attention, by the column's name."""
        remarks = {name: "; ".join(self._on_column(name)) for name in self.found.counted}
        return {name: remark for name, remark in remarks.items() if remark}

    @cached_property
    def on_constraints(self) -> dict[int, str]:
        """A comment on each constraint with groups too small to tell if it is met, by its index."""
        asked = {at: c for at, c in enumerate(self.job.constraints) if START not in c.columns}
        if not asked:
            return {}
        job, sites = self.job.replace(constraints=[*asked.values()]), self.found.strata.sites
        if job.crossings != self.found.strata.crossings:  # The query was split by other groups.
            return {}
        if not job.model.family.has_coefficients:
            # A network's evaluation has about the noise of a linear model's, so avoid building it.
            job = job.replace(model={}, strategy={})
        people = max(round(self.found.records.people), 1)
        needs = resolutions(job, hypothetical_plan(job, sites), people)
        remarks = {}
        for index, constraint, needed in zip(asked, job.inequalities(sites), needs, strict=True):
            size, group = self._smallest_group(constraint)
            if size < needed.size:
                is_possible = np.isfinite(needed.size)
                demand = f"needs about {needed.size:,.0f}" if is_possible else "allows no error"
                supply = f"{group} has about {size:,.0f} {needed.counted}"
                remarks[index] = f"too tight to verify: {supply}, and this bound {demand}"
        return remarks

    def to_toml(self) -> str:
        """Return the text of the revised job file, with comments and without default settings."""
        beside: dict[Location, str] = {(*COLUMNS, name): t for name, t in self.on_columns.items()}
        beside |= {("constraints", i, "bound"): text for i, text in self.on_constraints.items()}
        head = _HEAD if self.report.private else _HEAD_NOT_PRIVATE
        return job_toml(_without_defaults(self.job), Comments(head, beside))

    def _on_column(self, name: str) -> list[str]:
        """List what looks wrong in a column: no usable range, rare categories, or many blanks."""
        found, remarks = self.found, []
        categories, empty = found.categories(name), found.empty(name)
        if not categories and name not in self.numbers:
            why = "nearly constant" if name in found.binned else "too few cells to find its range"
            remarks.append(f"{why}, so its bounds are unchanged")
        rare = [repr(each.value) for each in categories if each.people < CLEAR_SIGMAS * each.noise]
        if rare:
            remarks.append(f"rare or absent in the data: {listing(rare, 5)}")
        if empty.people > CLEAR_SIGMAS * empty.noise and found.share(empty.people) > _MANY_EMPTY:
            remarks.append(f"{found.share(empty.people):.0%} of its cells are empty or undeclared")
        return remarks

    def _smallest_group(self, constraint: Inequalities) -> tuple[float, str]:
        """Return the size and name of a constraint's smallest group, among those the job declares.

        Where a size depends on the predictions, every prediction is assumed to be correct.
        """
        declared, partition = constraint.without(constraint.is_undeclared), constraint.partition
        sizes = declared.sizes(self.found.sizes[partition.span, None] * partition.correct)
        return max(float(sizes.min()), 0), declared.rates[sizes.argmin()].group


def _without_defaults(job: Job) -> dict[str, Any]:
    """Return a job as a dict of TOML sections, without the keys that have default values."""
    data = wildcards.abbreviated(job.model_dump(include={"data"}, exclude_defaults=True)["data"])
    data = {key: value for key, value in data.items() if key not in SET_BY_THE_MODEL}
    data["columns"] = {name: _in_order(entry) for name, entry in data["columns"].items()}
    strategy = {key: value for key, value in job.strategy.given.items() if value is not None}
    return job.model_dump(include={"title", "purpose", "owner"}) | {
        "data": data,
        **{name: _changed_keys(getattr(job, name)) for name in ("privacy", "federation", "model")},
        "strategy": {} if strategy == {"name": "raco"} else strategy,
        "constraints": [_in_order({"kind": c.kind, **_changed_keys(c)}) for c in job.constraints],
        "costs": _changed_keys(job.costs) if job.costs else {},
        "descriptions": [_changed_keys(each) for each in job.descriptions],
    }


def _in_order(entry: dict[str, Any]) -> dict[str, Any]:
    """Reorder a column's or constraint's keys so that `feature`, `bound` and `on` come last."""
    return dict(sorted(entry.items(), key=lambda pair: pair[0] in ("feature", "bound", "on")))


def _changed_keys(settings: Settings) -> dict[str, Any]:
    """Return the settings that differ from their defaults. A nested value is kept whole."""
    changed = settings.model_dump(exclude_defaults=True)
    return {k: v for k, v in settings.model_dump(exclude_none=True).items() if k in changed}
