"""The tables of a report's figures by site, by group and over time, as text for any output."""

from collections.abc import Iterator
from typing import NamedTuple

from flower_raco.assessment.results import Estimated
from flower_raco.report.report import Report


class Breakdown(NamedTuple):
    """One table of a report, with every cell as text.

    Attributes:
        key: The table's key in report.json, and the id of its section on the page.
        heading: The line above the table.
        titles: The heading of each column.
        rows: The cells of each row.
        note: Sentences on how to read the table.
    """

    key: str
    heading: str
    titles: list[str]
    rows: list[list[str]]
    note: str


def breakdowns(report: Report) -> Iterator[Breakdown]:
    """Yield the tables of drift, of each site's figures and of each group's, where there are any.

    Args:
        report: The report of a training run or a validation.
    """
    tables = _drift(report), _by_site(report), _by_group(report)
    return (table for table in tables if table.rows)


def _with_interval(metric: Estimated, sign: str = "", space: str = " ") -> str:
    """Format an estimate and, after `space`, its interval. A `sign` of "+" shows all signs."""
    if metric.estimate is None or metric.interval is None:
        return "unknown"
    low, high = metric.interval
    return f"{metric.estimate:{sign}.3f}{space}({low:{sign}.3f} to {high:{sign}.3f})"


def _drift(report: Report) -> Breakdown:
    shares = report.drift.shares if report.drift else []
    rows = [
        [
            each.title,
            *(f"{share:.3f}" for share in (each.before, each.after)),
            _with_interval(each, "+"),
            "shifted" * each.shifted,
        ]
        for each in shares
    ]
    shifted = sum(each.shifted for each in shares)
    found = f"{shifted} of {len(shares)} shares shifted" if shifted else "no shift was found"
    note = (
        "A share has shifted if the interval of its change leaves out zero. The intervals allow "
        "for the noise and the sampling error of both runs, and hold together with probability at "
        "least 95%. A change that lies within its interval may have gone unnoticed."
    )
    titles = ["Share of the records", "In training", "Now", "Change", ""]
    return Breakdown("drift", f"Drift since the training: {found}", titles, rows, note)


def _by_site(report: Report) -> Breakdown:
    rows = []
    for site, own in report.by_site.items():
        lines = [[report.units, f"about {own.records:,}", ""]]
        lines += [[each.name, _with_interval(each), each.qualified] for each in own.constraints]
        lines += [[name, _with_interval(each), ""] for name, each in own.measures.items()]
        rows += [[site * (not index), *line] for index, line in enumerate(lines)]
    note = (
        "Each site's figures carry the noise of a total over all sites, so a small site's are "
        "rough. The 95% level applies to each site separately. A constraint that compares sites "
        "has no figure here."
    )
    if report.records_set_aside is not None:
        note += " All the figures are from the evaluation split."
    return Breakdown("by_site", "By site", ["Site", "", "Estimate", "Verdict"], rows, note)


def _by_group(report: Report) -> Breakdown:
    # Most tables have no row outside the declared groups, and its figures would all be unknown.
    groups = [each for each in report.groups if each.group is not None or each.accuracy.estimate]
    names = list(groups[0].measures) if groups else []
    rows = [
        [
            each.title,
            f"{each.records:,}",
            *(_with_interval(m, space="\n") for m in each.measures.values()),
        ]
        for each in (groups if names else ())
    ]
    note = "The 95% level applies to each interval on its own."
    if "calibration gap" in names:
        note += " A positive calibration gap means that the model's probabilities are too high."
    return Breakdown("groups", "By group", ["Group", report.units.capitalize(), *names], rows, note)
