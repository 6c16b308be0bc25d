"""What a job will release and what it can resolve, worked out without any data."""

import math
from collections.abc import Iterator
from typing import Literal

from rich.console import Group, RenderableType

from flower_raco.assessment.results import Reported, percentage
from flower_raco.core.privacy.plan import Plan
from flower_raco.job.capacity import (
    AMPLE,
    rarest_share,
    resolutions,
    rows_for_curves,
    rows_needed,
    share_with_label,
)
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.report.build import with_small_delta
from flower_raco.report.guarantee import (
    Guarantee,
    ReleaseTerms,
    conditional_guarantee,
    guarantee_of,
)
from flower_raco.report.text import plain, table
from flower_raco.run.anchor import anchor_fields, anchor_of
from flower_raco.strategies.adaptive_clipping import AdaptiveSettings
from flower_raco.strategies.qop.published import ConditionalPlan
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.strategies.raco.settings import FewRoundSettings

_FEWEST_RECORDS = 2
"""Where the noise hides fewer records of the rarest class, it is not what limits learning."""


class Resolved(Reported):
    """The smallest group for which a constraint's verdict can be expected to be decided."""

    name: str
    bound: float
    smallest_group: int | None
    of: str
    on: Literal["records", "population"]
    expected: int | None
    """How many "records with the label" all groups together are expected to have, if known."""


class Forecast(Guarantee):
    rows: int | None
    positives: float | None
    rows_needed: int | None
    """The rows, or people, that learning needs: 0 without noise, and None for the published QOP."""
    learning: str | None
    """The same in words, with what it assumes. None where the noise is too small to matter."""
    constraints: list[Resolved]
    warnings: list[str]


def forecast(job: Job, sites: int, rows: int | None, positives: float | None = None) -> Forecast:
    """Work out what a job will release, how many rows it needs, and what its bounds resolve.

    Args:
        job: The job to plan.
        sites: How many sites will take part.
        rows: A public estimate of all the sites' rows.
        positives: The expected share of the second of two classes, or of the rarest of more.
    """
    rarest = rarest_share(job.data, positives)
    public = {"rows": rows, "positives": positives, **anchor_fields(job)}
    public |= job.model_dump(include={"descriptions"})
    if isinstance(job.strategy, ConditionalSettings) and sites == 1:
        terms = conditional_guarantee(
            ConditionalPlan(
                job.data, job.privacy.epsilon, job.privacy.delta, job.strategy, anchor_of(job)[0]
            )
        )
        public |= {"rows_needed": None, "learning": None}
        return Forecast(**terms.given, **public, constraints=[], warnings=[]).completed()
    plan = make_plan(job, sites)
    needed = rows_needed(plan, rarest)
    public |= {"rows_needed": needed, "learning": _learning(job, needed, positives)}
    resolved = list(_resolved(job, plan, rows, positives))
    warnings = list(_warnings(job, plan, rows))
    if rows and rows < needed:
        warnings.append(_too_few(job, plan, rows, needed))
    found = Forecast(**guarantee_of(plan).given, **public, constraints=resolved, warnings=warnings)
    people = None if job.data.person else rows
    return with_small_delta(found.completed(), plan, people)


def _resolved(
    job: Job, plan: Plan, rows: int | None, positives: float | None
) -> Iterator[Resolved]:
    rates = job.inequalities(plan.strata.sites, label_apart=plan.label_apart)
    sizes = resolutions(job, plan, rows)
    for asked, own, (size, of) in zip(job.constraints, rates, sizes, strict=True):
        is_of_label = of == "records with the label"
        share = share_with_label(own, positives) if positives and is_of_label else None
        yield Resolved(
            name=asked.title,
            bound=asked.bound,
            on=asked.on,
            smallest_group=math.ceil(size) if math.isfinite(size) else None,
            of=of,
            expected=round(share * rows) if share and rows else None,
        )


def _learning(job: Job, needed: int, positives: float | None) -> str | None:
    """Say how many rows learning needs, and what that figure assumes."""
    if needed * rarest_share(job.data, positives) < _FEWEST_RECORDS:
        return None
    unit = "people" if job.data.person else "rows"
    text = (
        f"It takes roughly {needed:,} {unit} to learn half of what a model without privacy would, "
        f"and {AMPLE * needed:,} to learn most of it."
    )
    if positives:
        whose = "positive" if len(job.data.classes) == 2 else "in the rarest class"
        text += f" That is if {percentage(positives)} are {whose}."
    elif job.data.classes:
        text += " That is if the classes are even; give --positives if one is rare."
    if job.model.family.is_flexible:
        text += " A network may need many more."
    elif isinstance(job.strategy, AdaptiveSettings):
        text += " Adaptive clipping may need many more."
    return text


def _too_few(job: Job, plan: Plan, rows: int, needed: int) -> str:
    """Say that the table is too small, and what would help in this job beside more rows."""
    helps = ["a larger epsilon"]
    if not job.data.input:
        helps.append("fewer columns")
    if len(job.data.classes) > 2:
        helps.append("merging rare classes")
    if job.constraints:
        helps.append("training without constraints")
    if plan.trust == "local" and plan.sites > 2:
        helps.append('privacy.trust = "secure"')
    unit = "people" if job.data.person else "rows"
    return (
        f"{rows:,} rows are too few to learn from at this budget, which needs roughly {needed:,} "
        f"{unit}. What else helps: {'; '.join(helps)}."
    )


def _warnings(job: Job, plan: Plan, rows: int | None) -> Iterator[str]:
    is_about_new = any(constraint.on == "population" for constraint in job.constraints)
    if is_about_new and not rows and not plan.set_aside:
        yield "With few rows and many features, new records need larger groups; give --rows."
    if not job.data.curves:
        return
    needed = rows_for_curves(job, plan.sites)
    keeps_curves_straight = isinstance(job.strategy, FewRoundSettings) and job.strategy.is_paced
    instead = 'model.kind = "linear" is likely to do better'
    if math.isinf(needed):
        yield f"The additive model has too many features to whiten here, so {instead}."
    elif needed > (rows or 1) and not keeps_curves_straight:
        least = f"The additive model needs about {float(f'{needed:.2g}'):,.0f} rows at this budget."
        yield f"{least} With {f'{rows:,}' if rows else 'fewer'}, {instead}."


def show_forecast(found: Forecast) -> Group:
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
    if found.learning:
        parts += ["", plain(found.learning)]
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
        total, unit = (
            (rows, "rows") if resolved.expected is None else (resolved.expected, "expected")
        )
        share = f"{size / total:.1%} of" if size <= total else "more than all"
        words += f" ({share} {total:,} {unit})"
    return resolved.name, f"{resolved.bound:g}", about, words
