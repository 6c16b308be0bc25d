"""Results as text. Users' words pass through `Text`, so they are never read as markup."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from flower_raco.assessment.results import NO_LOWER_LIMIT, Assessment, Estimated
from flower_raco.core.base.errors import printable
from flower_raco.core.spec.parsing import PLAIN, number
from flower_raco.report.guarantee import Guarantee
from flower_raco.report.report import Report, Tried

OUTSIDE = "Exact figures, outside the privacy guarantee. The intervals allow for sampling."
CHECKED = "Private check on the training records"
UNCHECKED = (
    "No check measured this model. Any figures here come from the sums that it was fitted to, and "
    "flatter it; measure the model with `evaluate`."
)
STOPPED = "An unfinished training. Measure its model with `evaluate`."
ADAPTED = "Exact figures on the site's own records, to which the model was fitted"
_STYLES = {"met": "green", "missed": "bold red", "undecided": "yellow"}


def plain(words: object, style: str = "") -> Text:
    return Text(printable(words), style)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in titles:
        result.add_column(plain(title), overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return result


def figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3f}"


def short(value: object) -> str:
    """A number with its thousands marked and no needless zeros, or anything else as it is."""
    return f"{value:,.12g}" if isinstance(value, int | float) else str(value)


def interval(ends: Sequence[float] | None) -> str:
    if ends and ends[0] <= NO_LOWER_LIMIT:
        return f"at most {ends[1]:.3f}"
    return f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else ""


def assessment(heading: str, found: Assessment) -> Group:
    """A table of the verdicts and the model's measures, and then any advice and warnings."""

    def told(found: Estimated) -> tuple[str, str]:
        return figure(found.estimate), interval(found.interval)

    rows: list[Sequence[object]] = [
        (c.name, f"{c.limit} {c.bound:g}", *told(c), plain(c.verdict, _STYLES[c.verdict]), c.about)
        for c in found.constraints
    ]
    rows += [(name, "", *told(measure), "", "") for name, measure in found.measures.items()]
    remarks = [f"{each.name}: {each.remarks}" for each in found.constraints if each.remarks]
    notes = [line for note in (*remarks, *found.warnings) for line in ("", plain(note))]
    titles = ("", "Bound", "Estimate", "95% interval", "Verdict", "About" * bool(found.constraints))
    return Group(plain(heading, "bold"), *([table(titles, rows)] if rows else []), *notes)


def trials(report: Report) -> tuple[str, list[str], list[list[str]]] | None:
    """A frontier or a search, as a heading, titles and rows."""

    def told(found: Estimated) -> str:
        return f"{figure(found.estimate)} ({interval(found.interval)})"

    def verdicts(trial: Tried) -> str:
        return ", ".join(constraint_result.qualified for constraint_result in trial.constraints)

    if frontier := report.frontier:
        rows = [[p.label, told(at), at.qualified, told(p.accuracy)] for p, at in frontier.reached]
        heading = f"The frontier of {report.constraints[frontier.constraint - 1].name}"
        return heading, ["Bound", "Reached", "Verdict", "Accuracy"], rows
    if search := report.search:
        rows = [[t.label, figure(t.score), verdicts(t), "chosen" * t.chosen] for t in search.trials]
        return "The settings tried", ["Settings", f"Score: {search.score}", "Verdicts", ""], rows
    return None


def heading(report: Report) -> str:
    """Where a report's figures come from."""
    if report.stopped:
        return STOPPED
    if report.records_set_aside is not None:
        unit = "people" if report.person else "records"
        said = f"Private check on about {report.records_set_aside:,} {unit} set aside from training"
        is_mixed = any(
            constraint_result.on == "records" for constraint_result in report.constraints
        )
        return said + ("; “these records” are the rest" if is_mixed else "")
    return ADAPTED if report.adapted else CHECKED if report.has_rates else UNCHECKED


def summary(report: Report) -> Iterator[RenderableType]:
    """The report as the terminal shows it."""
    if tried := trials(report):
        yield from (plain(tried[0], "bold"), table(*tried[1:]), "")
    yield assessment(heading(report), report)
    if report.held_out:
        yield from ("", assessment("Private check on the held-out records", report.held_out))
    yield ""
    yield from (plain(sentence, "yellow") for sentence in report.departures)
    yield from spending(report)


def spending(found: Guarantee) -> Iterator[Text]:
    """What a run has cost, and on which assumptions."""
    yield plain(found.spent, "" if found.private else "bold red")
    yield from map(plain, found.assumptions)
    sites = f"{found.sites} sites, trust {found.trust}" if found.sites > 1 else "One site"
    yield plain(f"{sites}, {found.exchanges} exchanges." if found.releases else "")


def evaluation(found: Assessment, name: str) -> Group:
    return Group(assessment(f"{name} ({found.records:,} records)", found), "", OUTSIDE)


def as_string(renderable: RenderableType) -> str:
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def as_cell(value: object) -> str:
    """A value for a CSV file. Without an apostrophe, a spreadsheet would run text like `=1+1`."""
    text = str(value)
    is_formula = len(text.strip()) > 1 and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not math.isfinite(number(text, PLAIN)) else text
