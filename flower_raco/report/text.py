"""Results as text. Users' words pass through `Text`, so they are never read as markup."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from flower_raco.errors import printable
from flower_raco.report.assessment import Json
from flower_raco.report.statement import conditions, departures, spent

OUTSIDE = "Exact figures, outside the privacy guarantee. The intervals allow for sampling."
UNCHECKED = (
    "QOP spends nothing on a check of its model. Any figures here are rough ones from the released "
    "moments; measure the model with `evaluate`."
)
_REGRESSION = {"RMSE": "rmse", "R squared": "r_squared"}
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


def interval(ends: Sequence[float] | None) -> str:
    return f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else ""


def measures(found: Json) -> list[tuple[str, Json]]:
    """How good the model is, as far as that was measured."""
    if found.get("classes"):
        return [("accuracy", found["accuracy"])]
    return [(name, found[key]) for name, key in _REGRESSION.items() if key in found]


def assessment(heading: str, found: Json) -> Group:
    rows: list[Sequence[object]] = [
        (
            entry["name"],
            f"{entry['limit']} {entry['bound']:g}",
            figure(entry["estimate"]),
            interval(entry["interval"]),
            plain(entry["verdict"], _STYLES[entry["verdict"]]),
        )
        for entry in found["constraints"]
    ]
    rows += [
        (name, "", figure(e["estimate"]), interval(e["interval"]), "")
        for name, e in measures(found)
    ]
    advice = [f"{e['name']}: {e['advice']}" for e in found["constraints"] if e.get("advice")]
    notes = [part for note in (*advice, *found["warnings"]) for part in ("", plain(note))]
    titles = ("", "Bound", "Estimate", "95% interval", "Verdict")
    return Group(plain(heading, "bold"), *([table(titles, rows)] if rows else []), *notes)


def trials(report: Json) -> tuple[str, list[str], list[list[str]]] | None:
    """A frontier or a search, as a heading, titles and rows."""

    def told(entry: Json) -> str:
        return f"{figure(entry['estimate'])} ({interval(entry['interval'])})"

    if frontier := report.get("frontier"):
        at = frontier["constraint"] - 1
        rows = [
            [p["label"], told(entry := p["constraints"][at]), entry["verdict"], told(p["accuracy"])]
            for p in frontier["points"]
        ]
        heading = f"The frontier of {report['constraints'][at]['name']}"
        return heading, ["Bound", "Reached", "Verdict", "Accuracy"], rows
    if search := report.get("search"):
        rows = [
            [
                t["label"],
                figure(t["score"]),
                ", ".join(c["verdict"] for c in t["constraints"]),
                "chosen" * t["chosen"],
            ]
            for t in search["trials"]
        ]
        return "The settings tried", ["Settings", f"Score: {search['score']}", "Verdicts", ""], rows
    return None


def summary(report: Json) -> Group:
    def parts() -> Iterator[RenderableType]:
        if tried := trials(report):
            yield from (plain(tried[0], "bold"), table(*tried[1:]), "")
        yield assessment(
            "Private check on the training records" if report["classes"] else UNCHECKED, report
        )
        if "held_out" in report:
            yield ""
            yield assessment("Private check on the held-out records", report["held_out"])
        sites = (
            f"{report['sites']} sites, trust {report['trust']}"
            if report["sites"] > 1
            else "One site"
        )
        yield ""
        yield from (plain(sentence, "yellow") for sentence in departures(report))
        yield plain(spent(report), "" if report["private"] else "bold red")
        yield from map(plain, conditions(report))
        yield plain(f"{sites}, {report['exchanges']} exchanges.")

    return Group(*parts())


def evaluation(found: Json, name: str) -> Group:
    return Group(assessment(f"{name} ({found['records']:,} records)", found), "", OUTSIDE)


def as_string(renderable: RenderableType) -> str:
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
