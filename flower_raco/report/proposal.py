"""A plan as a site's operator sees it before approving: all that it asks of the site's data."""

from collections.abc import Iterable, Iterator, Mapping

from rich.console import Group

from flower_raco.data.schema import Column, Schema
from flower_raco.job.job import Job
from flower_raco.models.choice import ModelChoice
from flower_raco.privacy.plan import Plan
from flower_raco.report import statement
from flower_raco.report.text import plain, table

_MOST_SHOWN = 100
"""Of a column's categories. The job file has them all."""


def describe(job: Job, plan: Plan, model: ModelChoice, pins: Mapping[str, str], own: str) -> Group:
    """`pins` are the peers' keys that the site called `own` has pinned."""
    return Group(
        plain(f"Plan {plan.label}", "bold"),
        table(("Column", "Used as", "Values"), _columns(plan)),
        "",
        table(("Term", "In this plan"), _terms(job, plan, model, pins, own)),
        "",
    )


def _columns(plan: Plan) -> Iterator[tuple[str, str, str]]:
    schema = plan.data
    yield schema.label, "label", _labels(schema)
    if schema.person:
        yield schema.person, "person", "ties a person's rows, and never leaves the site"
    if spec := schema.input:
        yield spec.column, "input", f"arrays of shape {list(spec.shape)}"
    groups = {name for crossing in plan.crossings for name in crossing}
    for name, column in schema.columns.items():
        uses = ["feature"] * column.feature + ["groups"] * (name in groups)
        yield name, ", ".join(uses) or "unused", _values(column)


def _labels(schema: Schema) -> str:
    if schema.classes:
        return ", ".join(map(repr, schema.classes))
    return "{:g} to {:g}".format(*schema.span)


def _values(column: Column) -> str:
    if not column.categories:
        return f"{column.min} to {column.max}"
    more = len(column.categories) - _MOST_SHOWN
    return _listed(column.categories[:_MOST_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _terms(
    job: Job, plan: Plan, model: ModelChoice, pins: Mapping[str, str], own: str
) -> Iterator[tuple[str, str]]:
    size = f", {plan.network.size:,} trained parameters" if plan.network else ""
    yield "Model", f"{model.factory or model.kind}{size}; strategy {job.strategy.name}"
    for constraint in job.constraints:
        limit = "at least" if constraint.is_floor else "at most"
        yield "Requirement", f"{constraint.title}, {limit} {constraint.bound:g}"
    if plan.invited:
        peers = [name for name in plan.invited if name != own]
        known = (f"{name} ({'key pinned' if name in pins else 'no key'})" for name in peers)
        yield "Peers", ", ".join(known) or "none"
    else:
        yield "Peers", f"{plan.sites - 1}, unnamed; keys are pinned for {_listed(pins) or 'none'}"
    yield "Trust", statement.trusted(plan.trust, plan.sites, plan.colluders)
    if plan.min_sites:
        yield "Leaving", statement.leaving(plan.min_sites)
    unit = "person" if plan.data.person else "record"
    cost = f"epsilon {plan.epsilon:g}, delta {plan.delta:g} for each {unit}" if plan.epsilon else ""
    yield "Cost", f"{cost or 'NOT PRIVATE: the noise is off'}; {plan.rounds:,} rounds"


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(repr, values))
