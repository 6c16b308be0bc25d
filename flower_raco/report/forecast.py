"""What a job will release and what it can resolve, worked out without any data."""

import math
from collections.abc import Iterator
from typing import Literal

from rich.console import Group, RenderableType

from flower_raco.assessment.model import Reported
from flower_raco.job.capacity import resolutions, rows_for_curves
from flower_raco.job.conditional import ConditionalPlan
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.privacy.plan import Plan
from flower_raco.report.anchor import anchor_fields, anchor_of
from flower_raco.report.guarantee import (
    Guarantee,
    ReleaseTerms,
    conditional_guarantee,
    guarantee_of,
)
from flower_raco.report.small_delta import with_small_delta
from flower_raco.report.text import plain, table
from flower_raco.strategies.qop_settings import ConditionalSettings


class Resolved(Reported):
    """The smallest group for which a constraint's verdict can be expected to be decided."""

    name: str
    bound: float
    smallest_group: int | None
    of: str
    on: Literal["records", "population"]


class Forecast(Guarantee):
    rows: int | None
    constraints: list[Resolved]
    warnings: list[str]


def forecast(job: Job, sites: int, rows: int | None) -> Forecast:
    public = {"rows": rows, **job.model_dump(include={"descriptions"}), **anchor_fields(job)}
    if isinstance(job.strategy, ConditionalSettings) and sites == 1:
        terms = conditional_guarantee(ConditionalPlan(job, job.strategy, anchor_of(job)[0]))
        return Forecast(**terms.given, **public, constraints=[], warnings=[]).completed()
    plan, resolved = make_plan(job, sites), []
    for asked, (size, of) in zip(job.constraints, resolutions(job, plan, rows), strict=True):
        whole = math.ceil(size) if math.isfinite(size) else None
        named = {"name": asked.title, "bound": asked.bound, "on": asked.on}
        resolved.append(Resolved(**named, smallest_group=whole, of=of))
    warnings = list(_warnings(job, plan, rows))
    found = Forecast(**guarantee_of(plan).given, **public, constraints=resolved, warnings=warnings)
    people = None if job.data.person else rows
    return with_small_delta(found.completed(), plan, people)


def _warnings(job: Job, plan: Plan, rows: int | None) -> Iterator[str]:
    is_about_new = any(constraint.on == "population" for constraint in job.constraints)
    if is_about_new and not rows and not plan.set_aside:
        yield "With few rows and many features, new records need larger groups; give --rows."
    if not job.data.curves:
        return
    needed = rows_for_curves(job, plan.sites)
    instead = 'model.kind = "linear" is likely to do better'
    if math.isinf(needed):
        yield f"The additive model has too many features to whiten here, so {instead}."
    elif needed > (rows or 1):
        least = f"The additive model needs about {float(f'{needed:.2g}'):,.0f} rows at this budget."
        yield f"{least} With {f'{rows:,}' if rows else 'fewer'}, {instead}."


def describe(found: Forecast) -> Group:
    cost = found.cost[0].upper() + found.cost[1:]
    sites = f"{found.sites} sites" if found.sites > 1 else "one site"
    most = "up to " if found.min_sites else ""
    parts: list[RenderableType] = [
        plain(f"{cost}; {sites}; {most}{found.exchanges} exchanges, enrolment included.", "bold"),
        *map(plain, [found.trusted, *[found.leaving] * bool(found.min_sites), *found.assumptions]),
        "",
        table(
            ("Release", "Times", "Noise", "Sample rate", "Its size", "Sum", "Noise in the total"),
            (row for release in found.releases for row in _release_rows(release)),
        ),
    ]
    if found.sides:
        parts += ["", plain(found.sides)]
    if found.constraints:
        rows = (_resolution_row(resolved, found.rows) for resolved in found.constraints)
        parts += [
            "",
            table(("Constraint", "Bound", "About", "Smallest group that it resolves"), rows),
            "",
            "A smaller group is still trained for, but its verdict will often be undecided."
            + " The sizes count those set aside and the rest together." * bool(found.set_aside),
        ]
    parts += [line for text in found.warnings for line in ("", plain(f"Warning: {text}", "yellow"))]
    return Group(*parts)


def _release_rows(release: ReleaseTerms) -> list[tuple[object, ...]]:
    head = release.name, release.count, release.mechanism, f"{release.sample_rate:g}", release.noise
    return [
        (*(("",) * len(head) if at else head), part.title, f"{part.total_noise:.4g}")
        for at, part in enumerate(release.parts)
    ] or [(*head, "the model", "")]


def _resolution_row(resolved: Resolved, rows: int | None) -> tuple[object, ...]:
    size = resolved.smallest_group
    about = "new records" if resolved.on == "population" else "training records"
    words = "none: the bound leaves no room" if size is None else f"{size:,} {resolved.of}"
    if size and rows:
        share = f"{size / rows:.1%} of" if size <= rows else "more than all"
        words += f" ({share} {rows:,} rows)"
    return resolved.name, f"{resolved.bound:g}", about, words
