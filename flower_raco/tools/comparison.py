"""Compare runs in one table. This reads only their reports, so it has no privacy cost."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from flower_raco.assessment.results import Assessment, Estimated
from flower_raco.report import text
from flower_raco.report.report import Report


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


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    """Yield (row heading, text) pairs for one run's model, privacy cost, sites and results."""
    if report.title:
        yield "title", report.title
    yield "finished", report.finished[:10]
    yield "training", report.training[:12]
    yield "model", f"{report.model}, {'adapted' if report.adapted else report.strategy}"
    yield "privacy", report.cost if report.private else "NOT PRIVATE"
    if report.private and report.counted:
        yield "this run alone", report.own.figures
    if report.private and report.at_small_delta:
        yield "at a smaller delta", report.small_delta_phrase
    if earlier := report.start or report.adapted:
        yield "started from", earlier.run or earlier.training[:12]
    yield "sites", f"{report.sites}, trust {report.trust}" if report.sites > 1 else "1"
    if report.records is not None:
        yield "records", f"{report.records:,}" + (" people" if report.person else "")
    yield from _results(report)
    if report.held_out:
        yield from ((f"held out: {name}", value) for name, value in _results(report.held_out))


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
