"""Runs side by side. It reads their reports alone, and so costs no privacy."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from flower_raco.assessment.results import Estimated
from flower_raco.report import text
from flower_raco.report.report import Report


def side_by_side(names: Sequence[str], reports: Sequence[Report]) -> pd.DataFrame:
    """A table of text, with a column for each run and a row for all that any of them says."""
    columns = [dict(_facts(report)) for report in reports]
    facts = dict.fromkeys(fact for column in columns for fact in column)
    rows = [[column.get(fact, "") for column in columns] for fact in facts]
    return pd.DataFrame(rows, index=list(facts), columns=list(names))


def _facts(report: Report) -> Iterator[tuple[str, str]]:
    if report.title:
        yield "title", report.title
    yield "finished", report.finished[:10]
    yield "training", report.training[:12]
    yield "model", f"{report.model}, {'adapted' if report.adapted else report.strategy}"
    yield "privacy", report.cost if report.private else "NOT PRIVATE"
    if report.private and report.counted:
        yield "this run alone", report.own.figures
    if report.private and report.at_small_delta:
        yield "at a smaller delta", report.restated
    if origin := report.start or report.adapted:
        yield "started from", origin.run or origin.training[:12]
    yield "sites", f"{report.sites}, trust {report.trust}" if report.sites > 1 else "1"
    if report.records is not None:
        yield "records", f"{report.records:,}" + (" people" if report.person else "")
    for prefix, found in (("", report), ("held out: ", report.held_out)):
        for name, measure in found.measures.items() if found else ():
            yield prefix + name, _told(measure)
        seen = Counter[str]()
        for constraint_result in found.constraints if found else ():
            seen[constraint_result.name] += 1
            again = f" ({seen[constraint_result.name]})" if seen[constraint_result.name] > 1 else ""
            asked = f"{constraint_result.qualified}: {constraint_result.limit} {constraint_result.bound:g} on {constraint_result.about}"
            yield prefix + constraint_result.name + again, f"{_told(constraint_result)}; {asked}"


def _told(found: Estimated) -> str:
    interval = f" ({text.interval(found.interval)})" if found.interval else ""
    return text.figure(found.estimate) + interval
