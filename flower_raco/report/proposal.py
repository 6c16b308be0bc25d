"""A plan as a site's operator sees it before approving: all that it asks of the site's data."""

from collections.abc import Iterable, Iterator, Mapping

from rich.console import Group

from flower_raco.data.schema import Schema
from flower_raco.data.values import told
from flower_raco.job.job import Job
from flower_raco.models.choice import ModelChoice
from flower_raco.privacy.plan import Plan
from flower_raco.report.guarantee import guarantee_of
from flower_raco.report.text import plain, table


def describe(job: Job, plan: Plan, model: ModelChoice, pins: Mapping[str, str], own: str) -> Group:
    """Tables of a plan's columns and terms. `pins` are the keys that the site `own` has pinned."""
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
    for spec in schema.inputs.arrays if schema.inputs else ():
        yield spec.column, "input", f"arrays of shape {list(spec.shape)}"
    groups = {name for crossing in plan.crossings for name in crossing}
    curves = set(schema.curves)
    for name, column in schema.columns.items():
        uses = (
            ["feature"] * column.feature
            + ["curve"] * (name in curves)
            + ["groups"] * (name in groups)
        )
        source = "" if column.source is None else f", from {column.source}"
        yield name + source, ", ".join(uses) or "unused", column.summary


def _labels(schema: Schema) -> str:
    if schema.classes:
        return ", ".join(told(schema.classes))
    return "{:g} to {:g}".format(*schema.span)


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
    guarantee = guarantee_of(plan)
    yield "Trust", guarantee.trusted
    if plan.min_sites:
        yield "Leaving", guarantee.leaving
    yield "Cost", f"{guarantee.cost}; {plan.rounds:,} rounds"


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(repr, values))
