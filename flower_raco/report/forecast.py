"""What a job will release and what it can resolve, worked out without any data."""

import math

from rich.console import Group, RenderableType

from flower_raco.assessment.model import Reported
from flower_raco.constraints.resolution import smallest_group
from flower_raco.job.conditional import ConditionalPlan
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.privacy.budget import noise_of
from flower_raco.report.anchor import anchor_of
from flower_raco.report.guarantee import (
    Guarantee,
    ReleaseTerms,
    conditional_guarantee,
    guarantee_of,
)
from flower_raco.report.text import plain, table
from flower_raco.strategies.qop_settings import ConditionalSettings


class Resolved(Reported):
    """The smallest group for which a constraint's verdict can be expected to be decided."""

    name: str
    bound: float
    smallest_group: int | None
    of: str


class Forecast(Guarantee):
    rows: int | None
    constraints: list[Resolved]


def forecast(job: Job, sites: int, rows: int | None) -> Forecast:
    if isinstance(job.strategy, ConditionalSettings) and sites == 1:
        terms = conditional_guarantee(ConditionalPlan(job, job.strategy, anchor_of(job)[0]))
        return Forecast(**terms.given, rows=rows, constraints=[])
    plan, resolved = make_plan(job, sites), []
    for each in job.rows(plan.strata.sites):
        size, of = smallest_group(each, *noise_of(plan))
        whole = math.ceil(size) if math.isfinite(size) else None
        resolved.append(Resolved(name=each.name, bound=each.bound, smallest_group=whole, of=of))
    return Forecast(**guarantee_of(plan).given, rows=rows, constraints=resolved)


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
    if found.constraints:
        rows = (_resolution_row(resolved, found.rows) for resolved in found.constraints)
        parts += [
            "",
            table(("Constraint", "Bound", "Smallest group that it resolves"), rows),
            "",
            "A smaller group is still trained for, but its verdict will often be undecided.",
        ]
    return Group(*parts)


def _release_rows(release: ReleaseTerms) -> list[tuple[object, ...]]:
    head = release.name, release.count, release.mechanism, f"{release.sample_rate:g}", release.noise
    return [
        (*(("",) * len(head) if at else head), part.title, f"{part.total_noise:.4g}")
        for at, part in enumerate(release.parts)
    ] or [(*head, "the model", "")]


def _resolution_row(resolved: Resolved, rows: int | None) -> tuple[object, ...]:
    size = resolved.smallest_group
    words = "none: the bound leaves no room" if size is None else f"{size:,} {resolved.of}"
    if size and rows:
        share = f"{size / rows:.1%} of" if size <= rows else "more than all"
        words += f" ({share} {rows:,} rows)"
    return resolved.name, f"{resolved.bound:g}", words
