"""The output of `flower-raco plan`: a job's noisy sums, and how much data it needs.

It is computed from the job alone, so it reads no data and spends no budget.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from rich.console import Group, RenderableType

from flower_raco.assessment.results import ReportModel, percentage
from flower_raco.core.privacy.plan import MAX_SITES, Plan
from flower_raco.core.spec.schema import SITE
from flower_raco.job import capacity
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.job.purity import Purity
from flower_raco.report.build import with_small_delta
from flower_raco.report.guarantee import (
    Guarantee,
    ReleaseTerms,
    conditional_guarantee,
    guarantee_of,
)
from flower_raco.report.pure import PureTerms
from flower_raco.report.text import plain, table
from flower_raco.run.anchor import anchor_fields, anchor_of
from flower_raco.strategies.adaptive_clipping import AdaptiveSettings
from flower_raco.strategies.qop.published import ConditionalPlan
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.strategies.raco.settings import FewRoundSettings

_MIN_RECORDS = 2
"""If the noise calls for fewer records of the rarest class than this, it counts as negligible."""


class ConstraintForecast(ReportModel):
    """How large a group must be for a report to be likely to say whether a constraint is met.

    With a smaller group, the noise often leaves the constraint's verdict "undecided".

    Attributes:
        name: The constraint's name in reports.
        bound: The constraint's bound.
        smallest_group: The size that a group needs, or None if no size is enough.
        of: Which records that size counts, such as "records with the label".
        on: Whether the bound applies to the training records or to new records ("population").
        expected: The expected number of such records in all groups together. It is known only for
            "records with the label", and only if the rows and the share of positives are given.
        groups: How many groups need that size. With `within`, a group counts once in each segment,
            such as each site.
    """

    name: str
    bound: float
    smallest_group: int | None
    of: str
    on: Literal["records", "population"]
    expected: int | None
    groups: int


class Forecast(Guarantee):
    """A job's privacy guarantee, with estimates of how much data the job needs.

    Attributes:
        rows: The user's public estimate of the number of rows, if given.
        positives: The user's estimate of the share of positives, if given.
        rows_needed: How many rows, or people, it takes to learn anything. It is 0 without noise,
            and None for the published variant of the regression strategy `qop`.
        learning: `rows_needed` in words, with its assumptions. None if the noise is negligible.
        constraints: For each constraint, the group size needed to tell whether it is met.
        warnings: Reasons why the job may not work well with this much data.
    """

    rows: int | None
    positives: float | None
    rows_needed: int | None
    learning: str | None
    constraints: list[ConstraintForecast]
    warnings: list[str]


def forecast(job: Job, sites: int, rows: int | None, positives: float | None = None) -> Forecast:
    """Return which noisy sums a job asks for, and how many records its model and constraints need.

    Args:
        job: The job to plan.
        sites: How many sites will take part.
        rows: A public estimate of the number of rows at all the sites together.
        positives: The expected share of rows in the positive class. With more than two classes, the
            share in the rarest class.

    Raises:
        UserError: If the job cannot be planned, or `positives` is not a possible share.
    """
    if job.data.person == SITE:  # Each site then counts as one row does otherwise.
        rows = sites if sites > 1 else None
    rarest = capacity.rarest_share(job.data, positives)
    fields = {"rows": rows, "positives": positives, **anchor_fields(job)}
    fields |= job.model_dump(include={"descriptions"})
    if isinstance(job.strategy, ConditionalSettings) and sites == 1:
        epsilon, delta = job.privacy.epsilon, job.privacy.delta
        conditional = ConditionalPlan(job.data, epsilon, delta, job.strategy, anchor_of(job)[0])
        terms = conditional_guarantee(conditional)
        fields |= {"rows_needed": None, "learning": None}
        return Forecast(**terms.given, **fields, constraints=[], warnings=[]).completed()
    plan = make_plan(job, sites)
    if not job.privacy.delta:
        fields["pure"] = PureTerms.of(Purity.of(job))
    needed = capacity.rows_needed(plan, rarest)
    fields |= {"rows_needed": needed, "learning": _learning_text(job, needed, positives)}
    warnings = list(_warnings(job, plan, rows))
    if rows and rows < needed:
        warnings.append(_too_few_rows_warning(job, plan, rows, needed))
    constraints = list(_constraint_forecasts(job, plan, rows, positives))
    if rows:
        warnings += _segment_warnings(job, constraints, rows)
    fields |= {"constraints": constraints}
    result = Forecast(**guarantee_of(plan).given, **fields, warnings=warnings)
    people = None if job.data.person else rows
    return with_small_delta(result.completed(), plan, people)


def _constraint_forecasts(
    job: Job, plan: Plan, rows: int | None, positives: float | None
) -> Iterator[ConstraintForecast]:
    """Yield, for each constraint, the group size needed to tell whether the constraint is met."""
    compiled = job.inequalities(plan.strata.sites, label_apart=plan.label_apart)
    sizes = capacity.resolutions(job, plan, rows)
    for constraint, inequalities, (size, of) in zip(job.constraints, compiled, sizes, strict=True):
        is_of_label = of == "records with the label"
        share = (
            capacity.share_with_label(inequalities, positives)
            if positives and is_of_label
            else None
        )
        yield ConstraintForecast(
            name=constraint.title,
            bound=constraint.bound,
            on=constraint.on,
            smallest_group=math.ceil(size) if math.isfinite(size) else None,
            of=of,
            expected=round(share * rows) if share and rows else None,
            groups=inequalities.scope.groups * inequalities.scope.segments,
        )


def _segment_warnings(
    job: Job, forecasts: Sequence[ConstraintForecast], rows: int
) -> Iterator[str]:
    """Warn of each constraint whose `within` splits the rows into groups too small to judge."""
    for constraint, entry in zip(job.constraints, forecasts, strict=True):
        size, available = entry.smallest_group, rows if entry.expected is None else entry.expected
        if constraint.within and size and entry.groups * size > available:
            yield (
                f"The verdict on {entry.name} is likely to be undecided. Its {entry.groups:,} "
                f"groups need {size:,} {entry.of} each, and there are at most {available:,} in all."
            )


def _learning_text(job: Job, needed: int, positives: float | None) -> str | None:
    """Say how many rows learning needs, and what that estimate assumes."""
    if needed * capacity.rarest_share(job.data, positives) < _MIN_RECORDS:
        return None
    text = (
        f"It takes roughly {needed:,} {_counted(job)} to learn half of what a model without "
        f"privacy would, and {capacity.AMPLE * needed:,} to learn most of it."
    )
    if positives:
        whose = "positive" if len(job.data.classes) == 2 else "in the rarest class"
        text += f" This assumes that {percentage(positives)} are {whose}."
    elif job.data.classes:
        text += " This assumes equally common classes; give --positives if one is rare."
    if job.model.family.is_flexible:
        text += " A network may need many more."
    elif isinstance(job.strategy, AdaptiveSettings):
        text += " Adaptive clipping may need many more."
    return text


def _too_few_rows_warning(job: Job, plan: Plan, rows: int, needed: int) -> str:
    """Say that the table is too small, and what would help this job apart from more rows."""
    remedies = ["a larger epsilon"]
    if not job.data.input:
        remedies.append("fewer columns")
    if len(job.data.classes) > 2:
        remedies.append("merging rare classes")
    if job.constraints:
        remedies.append("training without constraints")
    if plan.trust == "local" and plan.sites > 2:
        remedies.append('privacy.trust = "secure"')
    given = "sites" if job.data.person == SITE else "rows"
    return (
        f"{rows:,} {given} are too few to learn from at this budget, which needs roughly "
        f"{needed:,} {_counted(job)}. Besides more {given}, these help: {'; '.join(remedies)}."
    )


def _counted(job: Job) -> str:
    """Return the word for what the job's noise is spread over."""
    return {None: "rows", SITE: "sites"}.get(job.data.person, "people")


def _warnings(job: Job, plan: Plan, rows: int | None) -> Iterator[str]:
    """Yield warnings about weights, overfitting, and an additive model that is unlikely to help."""
    if job.data.person == SITE:
        yield (
            "Each site counts once, so every number of rows or records here is a number of sites. "
            f"A run can have at most {MAX_SITES:,}."
        )
    if weight := job.data.weight:
        yield (
            f"The numbers of rows and records above are for a weight of {weight.max:g}, the max. "
            "If the mean weight is a fifth of that, it takes up to five times as many."
        )
    is_on_population = any(constraint.on == "population" for constraint in job.constraints)
    if is_on_population and not rows and not plan.set_aside:
        few = "sites" if job.data.person == SITE else "rows"
        advice = f"which matters with few {few}; give --{few}"
        yield f"The needed group sizes ignore overfitting, {advice}."
    if not job.data.curves:
        return
    needed = capacity.rows_for_additive_model(job, plan.sites)
    stays_straight = isinstance(job.strategy, FewRoundSettings) and job.strategy.sets_step_sizes
    instead = 'model.kind = "linear" is likely to do better'
    if math.isinf(needed):
        yield f"The additive model has too many features to whiten (decorrelate), so {instead}."
    elif needed > (rows or 1) and not stays_straight:
        least = f"The additive model needs about {float(f'{needed:.2g}'):,.0f} rows at this budget."
        yield f"{least} With {f'{rows:,}' if rows else 'fewer'}, {instead}."


def show_forecast(result: Forecast) -> Group:
    """Return a forecast as text and tables for the terminal.

    Args:
        result: The forecast to show.
    """
    cost = result.cost[0].upper() + result.cost[1:]
    sites = f"{result.sites} sites" if result.sites > 1 else "one site"
    most = "up to " if result.min_sites else ""
    parts: list[RenderableType] = [
        plain(f"{cost}; {sites}; {most}{result.exchanges} exchanges, enrolment included.", "bold"),
        *map(
            plain,
            [
                result.trust_note,
                *[result.dropout_rule_note] * bool(result.min_sites),
                *result.assumptions,
            ],
        ),
        "",
        table(
            ("Release", "Times", "Mechanism", "Sample rate", "Noise", "Sum", "Noise in the total"),
            (row for release in result.releases for row in _release_rows(release)),
        ),
    ]
    if result.split_note:
        parts += ["", plain(result.split_note)]
    if result.pure:
        factor = f"{result.pure.noise_factor:.1f} times as much noise as delta 1e-5 would"
        parts += ["", plain(f"A delta of 0 takes {factor}. Fewer weights would take less.")]
    if result.learning:
        parts += ["", plain(result.learning)]
    if result.constraints:
        rows = (_constraint_row(entry, result.rows) for entry in result.constraints)
        parts += [
            "",
            table(("Constraint", "Bound", "Applies to", "Smallest group for a verdict"), rows),
            "",
            "Smaller groups are still constrained, but noise often leaves their verdict undecided."
            + " The sizes include the people held out for evaluation." * bool(result.set_aside),
        ]
    parts += [
        line for text in result.warnings for line in ("", plain(f"Warning: {text}", "yellow"))
    ]
    return Group(*parts)


def _release_rows(release: ReleaseTerms) -> list[tuple[object, ...]]:
    """Return a table row for each noisy sum in a release (a set of sums over one sample).

    Only the first row gives the release's name, count, mechanism, sample rate and noise.
    """
    head = release.name, release.count, release.mechanism, f"{release.sample_rate:g}", release.noise
    return [
        (*(("",) * len(head) if at else head), part.title, f"{part.total_noise:.4g}")
        for at, part in enumerate(release.parts)
    ] or [(*head, "the model", "")]


def _constraint_row(entry: ConstraintForecast, rows: int | None) -> tuple[object, ...]:
    """Return a table row with the group size that a constraint needs, and its share of the data."""
    size = entry.smallest_group
    about = "new records" if entry.on == "population" else "training records"
    words = "none: the bound allows no error" if size is None else f"{size:,} {entry.of}"
    if size and rows:
        total, unit = (rows, "rows") if entry.expected is None else (entry.expected, "expected")
        share = f"{size / total:.1%} of" if size <= total else "more than all"
        words += f" ({share} {total:,} {unit})"
    return entry.name, f"{entry.bound:g}", about, words
