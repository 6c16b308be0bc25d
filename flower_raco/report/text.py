"""Render results for the terminal. Users' text is wrapped in `Text`, so it is never markup."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from flower_raco.assessment.results import NO_LOWER_LIMIT, Assessment, Estimated
from flower_raco.core.base.errors import printable
from flower_raco.core.spec.parsing import PLAIN, number
from flower_raco.report.breakdowns import breakdowns
from flower_raco.report.guarantee import Guarantee
from flower_raco.report.report import Report, TrialResult

OUTSIDE = "Exact results, outside the privacy guarantee. The intervals allow for sampling error."
CHECKED = "Private evaluation on the training records"
VALIDATED = "Private validation, on records that the model is taken not to have been fitted on"
HELD_OUT = "Private evaluation on the held-out records"
UNCHECKED = (
    "This model had no private evaluation. Any metrics here reuse the noisy statistics it was "
    "fitted to, and so are optimistic; measure the model with `evaluate`."
)
STOPPED = "This training run did not finish. Measure its model with `evaluate`."
ADAPTED = "Exact results on the site's own records, to which the model was fitted"
_STYLES = {"met": "green", "missed": "bold red", "undecided": "yellow"}
_MAX_BREAKDOWN_ROWS = 80
"""The most rows of a table by site, by group or of drift that the terminal shows."""


def plain(words: object, style: str = "") -> Text:
    """Return text that Rich prints literally, with its control characters escaped.

    Args:
        words: Any value, which may come from a user.
        style: A Rich style, such as "bold".
    """
    return Text(printable(words), style)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a Rich table whose titles and entries are printed literally.

    Args:
        titles: The heading of each column.
        rows: The entries of each row. An entry that is a `Text` keeps its style.
    """
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in titles:
        result.add_column(plain(title), overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return result


def format_estimate(value: float | None) -> str:
    """Return an estimate to three decimals.

    Args:
        value: The estimate. None is shown as "unknown".
    """
    return "unknown" if value is None else f"{value:.3f}"


def short(value: object) -> str:
    """Return a number with thousands separators and without trailing zeros.

    Args:
        value: The number. Anything else, such as a date, is converted with `str`.
    """
    return f"{value:,.12g}" if isinstance(value, int | float) else str(value)


def interval(ends: Sequence[float] | None) -> str:
    """Return an interval as "low to high", or as "at most high" if it has no lower limit.

    Args:
        ends: The lower and upper end. None gives an empty string.
    """
    if ends and ends[0] <= NO_LOWER_LIMIT:
        return f"at most {ends[1]:.3f}"
    return f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else ""


def assessment(heading: str, results: Assessment) -> Group:
    """Return a table of a model's metrics and whether it meets each constraint.

    Any advice and warnings follow the table.

    Args:
        heading: The line above the table, which says where the results come from.
        results: The assessment to show.
    """

    def cells(metric: Estimated) -> tuple[str, str]:
        return format_estimate(metric.estimate), interval(metric.interval)

    constraints = results.constraints
    rows: list[Sequence[object]] = [
        (c.name, f"{c.limit} {c.bound:g}", *cells(c), plain(c.verdict, _STYLES[c.verdict]), c.about)
        for c in constraints
    ]
    rows += [(name, "", *cells(metric), "", "") for name, metric in results.measures.items()]
    remarks = [f"{each.name}: {each.remarks}" for each in constraints if each.remarks]
    notes = [line for note in (*remarks, *results.warnings) for line in ("", plain(note))]
    titles = ("", "Bound", "Estimate", "95% interval", "Verdict", "About" if constraints else "")
    return Group(plain(heading, "bold"), *([table(titles, rows)] if rows else []), *notes)


def trials(report: Report) -> tuple[str, list[str], list[list[str]]] | None:
    """Tabulate the models tried by a sweep of a constraint's bound or by a search over settings.

    Args:
        report: A run's report.

    Returns:
        The table's heading, column titles and rows, or None if the run had no trials.
    """

    def cell(metric: Estimated) -> str:
        return f"{format_estimate(metric.estimate)} ({interval(metric.interval)})"

    def verdicts(trial: TrialResult) -> str:
        return ", ".join(result.qualified for result in trial.constraints)

    if frontier := report.frontier:
        rows = [[p.label, cell(r), r.qualified, cell(p.quality)] for p, r in frontier.results]
        heading = f"The frontier of {report.constraints[frontier.constraint - 1].name}"
        return heading, ["Bound", "Reached", "Verdict", frontier.measure.capitalize()], rows
    if search := report.search:
        rows = [
            [t.label, format_estimate(t.score), verdicts(t), "chosen" * t.chosen]
            for t in search.trials
        ]
        return "The settings tried", ["Settings", f"Score: {search.score}", "Verdicts", ""], rows
    return None


def heading(report: Report) -> str:
    """Return a line that says how, and on which records, a run's metrics were measured.

    Args:
        report: The run's report.
    """
    if report.stopped:
        return STOPPED
    if report.is_pure:
        return "The verdicts of the private evaluation. A pure folder holds no figures"
    if report.validated:
        return VALIDATED
    if report.records_set_aside is not None:
        count = f"{report.records_set_aside:,} {report.units}"
        line = f"Private evaluation on about {count} set aside from training"
        is_mixed = any(result.on == "records" for result in report.constraints)
        return line + ("; “these records” means those used for training" if is_mixed else "")
    return ADAPTED if report.adapted else CHECKED if report.has_rates else UNCHECKED


def summary(report: Report) -> Iterator[RenderableType]:
    """Yield the tables and lines that the terminal shows for a training run or a validation.

    Args:
        report: The run's report.
    """
    if tried := trials(report):
        yield from (plain(tried[0], "bold"), table(*tried[1:]), "")
    yield assessment(heading(report), report)
    if report.held_out:
        yield from ("", assessment(HELD_OUT, report.held_out))
    for each in breakdowns(report):
        yield from ("", plain(each.heading, "bold"))
        # Only the first two cells can hold a user's text. The others may have two lines.
        shown = ([*row[:2], *map(Text, row[2:])] for row in each.rows[:_MAX_BREAKDOWN_ROWS])
        yield table(each.titles, shown)
        if len(each.rows) > _MAX_BREAKDOWN_ROWS:
            yield f"The report has {len(each.rows) - _MAX_BREAKDOWN_ROWS:,} more rows."
    yield ""
    yield from (plain(sentence, "yellow") for sentence in report.dropout_notes)
    yield from privacy_lines(report)


def privacy_lines(guarantee: Guarantee) -> Iterator[Text]:
    """Yield lines that state a run's privacy cost, its assumptions and the number of sites.

    Args:
        guarantee: The report of a training run or a query.
    """
    yield plain(guarantee.spent, "" if guarantee.private else "bold red")
    yield from map(plain, guarantee.assumptions)
    sites = (
        f"{guarantee.sites} sites, trust {guarantee.trust}" if guarantee.sites > 1 else "One site"
    )
    yield plain(f"{sites}, {guarantee.exchanges} exchanges." if guarantee.releases else "")


def evaluation(results: Assessment, name: str) -> Group:
    """Return a table of a model's exact metrics, with a reminder that they are not private.

    Args:
        results: The model's metrics and constraint results, computed without noise.
        name: The data set's name, for the heading.
    """
    size = f"{results.records:,} records"
    if results.weights:
        size += f", weighted; effectively {results.weights.effective_records:,}"
    return Group(assessment(f"{name} ({size})", results), "", OUTSIDE)


def as_string(renderable: RenderableType) -> str:
    """Return what Rich would print, 100 columns wide and without colour.

    Args:
        renderable: Anything that Rich can print.
    """
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def as_cell(value: object) -> str:
    """Return a value as CSV text, with an apostrophe in front if a spreadsheet would execute it.

    Args:
        value: Any value. Text such as `=1+1` gets the apostrophe, and a number such as -1 does not.
    """
    text = str(value)
    is_formula = len(text.strip()) > 1 and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not math.isfinite(number(text, PLAIN)) else text
