"""What a job will release and what it can resolve, worked out without any data."""

import math

from rich.console import Group, RenderableType

from flower_raco.constraints.resolution import smallest_group
from flower_raco.job.conditional import ConditionalPlan
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan, noise_of
from flower_raco.job.qop import ConditionalSettings
from flower_raco.report import statement
from flower_raco.report.anchor import anchor_of
from flower_raco.report.assessment import Json
from flower_raco.report.text import plain, table


def forecast(job: Job, sites: int, rows: int | None) -> Json:
    if isinstance(job.strategy, ConditionalSettings) and sites == 1:
        terms = statement.conditional_terms(ConditionalPlan(job, job.strategy, anchor_of(job)[0]))
        return {**terms, "rows": rows, "constraints": []}
    plan = make_plan(job, sites)
    constraints = []
    for each in job.rows(plan.strata.sites):
        resolution = smallest_group(each, *noise_of(plan))
        size = math.ceil(resolution.size) if math.isfinite(resolution.size) else None
        constraints.append(
            {
                "name": each.name,
                "bound": each.bound,
                "smallest_group": size,
                "of": resolution.counted,
            }
        )
    return {
        "epsilon": plan.epsilon,
        "delta": plan.delta,
        **statement.schema_terms(plan.data),
        "trust": plan.trust,
        "colluders": plan.colluders,
        "person": job.data.person,
        "sites": sites,
        "rows": rows,
        "exchanges": plan.rounds + 1,
        **({"min_sites": plan.min_sites} if plan.min_sites else {}),
        "releases": statement.releases_of(plan),
        "constraints": constraints,
    }


def describe(found: Json) -> Group:
    cost = "NOT PRIVATE: the noise is off"
    if found["epsilon"]:
        cost = statement.cost(found)
        cost = cost[0].upper() + cost[1:]
    sites = f"{found['sites']} sites" if found["sites"] > 1 else "one site"
    most = "up to " if "min_sites" in found else ""
    parts: list[RenderableType] = [
        plain(
            f"{cost}; {sites}; {most}{found['exchanges']} exchanges, enrolment included.", "bold"
        ),
        plain(statement.trusted(found["trust"], found["sites"], found["colluders"])),
        *([plain(statement.leaving(found["min_sites"]))] if "min_sites" in found else []),
        *map(plain, statement.conditions(found)),
        "",
        table(
            ("Release", "Times", "Noise", "Sample rate", "Its size", "Sum", "Noise in the total"),
            (row for release in found["releases"] for row in _release_rows(release)),
        ),
    ]
    if found["constraints"]:
        rows = (_resolution_row(entry, found["rows"]) for entry in found["constraints"])
        parts += [
            "",
            table(("Constraint", "Bound", "Smallest group that it resolves"), rows),
            "",
            "A smaller group is still trained for, but its verdict will often be undecided.",
        ]
    return Group(*parts)


def _release_rows(release: Json) -> list[tuple[object, ...]]:
    head = (
        release["name"],
        release["count"],
        release["mechanism"],
        f"{release['sample_rate']:g}",
        statement.noise(release),
    )
    return [
        (
            *(("",) * 5 if at else head),
            statement.title_of(p),
            f"{p['total_noise']:.4g}",
        )
        for at, p in enumerate(release["parts"])
    ] or [(*head, "the model", "")]


def _resolution_row(entry: Json, rows: int | None) -> tuple[object, ...]:
    size = entry["smallest_group"]
    words = "none: the bound leaves no room" if size is None else f"{size:,} {entry['of']}"
    if size and rows:
        share = f"{size / rows:.1%} of" if size <= rows else "more than all"
        words += f" ({share} {rows:,} rows)"
    return entry["name"], f"{entry['bound']:g}", words
