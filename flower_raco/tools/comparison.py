"""Compare runs in one table. This reads only their reports, so it has no privacy cost."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import pandas as pd

from flower_raco.assessment.drift import shares_differ
from flower_raco.assessment.results import Assessment, Estimated
from flower_raco.core.spec.strata import LABEL_WEIGHT
from flower_raco.job.writing import inline
from flower_raco.report import text
from flower_raco.report.report import Report

_SIGMAS = 3.0
"""Two numbers of records differ if they are further apart than this many standard deviations."""


def side_by_side(names: Sequence[str], reports: Sequence[Report]) -> pd.DataFrame:
    """Return a table of text that compares runs' models, privacy costs and results.

    It has a column for each run, and a row for each item that any of the reports gives.

    Args:
        names: The heading of each run's column.
        reports: The runs' reports, in the same order.
    """
    columns = [dict(_facts(report)) for report in reports]
    facts = dict.fromkeys(fact for column in columns for fact in column)
    rows = [[column.get(fact, "") for column in columns] for fact in facts]
    return pd.DataFrame(rows, index=list(facts), columns=list(names))


def different_records(names: Sequence[str], reports: Sequence[Report]) -> str | None:
    """Return a warning if some runs are about different records, or None if nothing shows that.

    A report holds no digest of the records, since that would not be private. So the reports can
    show that the records differ, but never that they are the same.

    Args:
        names: The name of each run.
        reports: The runs' reports, in the same order.
    """
    pairs = combinations(zip(names, reports, strict=True), 2)
    for (name, report), (other_name, other) in pairs:
        if reason := _why_records_differ(report, other):
            return (
                f"these runs are about different records. {name} and {other_name} "
                f"{reason}. A difference in a figure may come from the records, and not the model."
            )
    return None


def _why_records_differ(one: Report, other: Report) -> str | None:
    """Return a phrase on what shows that two runs measured different records, or None."""
    if set(one.site_names) != set(other.site_names):
        return "have different sites"
    if one.person != other.person:
        return "count different units"
    if one.weight != other.weight:
        return "weight the records differently"
    if {one.training, other.training} & {_validated_run(one), _validated_run(other)}:
        return "are a training and its model's validation, which takes its records to be new"
    if one.records is not None and other.records is not None:
        noise = math.hypot(_noise_in_records(one), _noise_in_records(other))
        if abs(one.records - other.records) > _SIGMAS * noise + 1:
            return f"have about {one.records:,} and {other.records:,} {one.units}"
    if shares_differ(one, other):
        return "have different shares of labels or groups"
    model = _validated_model(one)
    if model and model == _validated_model(other):
        return "validate the same model, presumably in different periods"
    return None


def _validated_run(report: Report) -> str | None:
    """Return the id of the run whose model a validation measured, if it was a run."""
    return report.validated.run.training if report.validated and report.validated.run else None


def _validated_model(report: Report) -> object:
    """Return what identifies a validation's model, or None for a training run."""
    return report.validated and (_validated_run(report) or report.validated.outputs)


def _noise_in_records(report: Report) -> float:
    """Return an upper bound on the standard deviation of a report's number of records.

    A least-squares run estimates that number from its evaluation split, with sampling error too.
    """
    parts = [part for each in report.releases for part in each.parts]

    def noise_in(*names: str) -> float:
        own = (part for part in parts if part.statistic in names)
        return max(
            (part.total_noise * math.sqrt(math.prod(part.shape)) for part in own), default=0.0
        )

    noise = math.hypot(noise_in("sizes"), noise_in("weight_spread", "total_weight_spread"))
    noise /= LABEL_WEIGHT
    if report.strategy == "qop":
        return math.hypot(noise, math.sqrt(report.records or 0)) / (report.set_aside or 1)
    return noise


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    """Yield (row heading, text) pairs for one run's model, privacy cost, sites and results."""
    if report.title:
        yield "title", report.title
    yield "finished", report.finished[:10]
    yield "training", report.training[:12]
    yield "model", f"{report.model}, {'adapted' if report.adapted else report.strategy}"
    if report.validated:
        yield "validated", report.validated.title
    yield "privacy", report.cost if report.private else "NOT PRIVATE"
    if report.private and report.counted:
        yield "this run alone", report.own.figures
    if report.private and report.at_small_delta:
        yield "at a smaller delta", report.small_delta_phrase
    if earlier := report.start or report.adapted:
        yield "started from", earlier.run or earlier.training[:12]
    yield "sites", f"{report.sites}, trust {report.trust}" if report.sites > 1 else "1"
    if report.records is not None:
        yield "records", f"{report.records:,}" + (f" {report.units}" if report.person else "")
    if report.weight:
        yield "weighted by", f"{report.weight.column}, up to {report.weight.max:g}"
    if report.cost_matrix:
        yield "costs of mistakes", inline(report.cost_matrix)
    yield from _results(report)
    if report.held_out:
        yield from ((f"held out: {name}", value) for name, value in _results(report.held_out))
    for site, own in report.by_site.items():
        yield from ((f"{site}: {name}", value) for name, value in _results(own))
    for each in report.drift.shares if report.drift else ():
        moved = f", shifted from {each.before:.3f}" if each.shifted else ""
        yield f"share: {each.title}", f"{each.after:.3f}{moved}"


def _results(assessment: Assessment) -> Iterator[tuple[str, str]]:
    """Yield (row heading, text) for each metric, and for whether each constraint was met.

    Constraints that share a name are numbered.
    """
    for name, measure in assessment.measures.items():
        yield name, _with_interval(measure)
    seen = Counter[str]()
    for each in assessment.constraints:
        seen[each.name] += 1
        number = f" ({seen[each.name]})" if seen[each.name] > 1 else ""
        verdict = f"{each.qualified}: {each.limit} {each.bound:g} on {each.about}"
        yield each.name + number, f"{_with_interval(each)}; {verdict}"


def _with_interval(metric: Estimated) -> str:
    """Format an estimate, followed by its uncertainty interval if it has one."""
    interval = f" ({text.interval(metric.interval)})" if metric.interval else ""
    return text.format_estimate(metric.estimate) + interval
