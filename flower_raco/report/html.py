"""report.html: one page that needs nothing else, made from the report and the history alone."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_raco.report import statement, text
from flower_raco.report.assessment import Json
from flower_raco.report.not_covered import NOT_COVERED
from flower_raco.report.plots import draw_curves, draw_frontier

Draw = Callable[[Any], Any]
"""Draws on a Matplotlib figure, and returns it."""


def page(report: Json, history: pd.DataFrame) -> str:
    curves = _embedded(lambda f: draw_curves(f, history, report)) if "accuracy" in history else ""
    frontier = _embedded(lambda f: draw_frontier(f, report)) if "frontier" in report else ""
    return _render("report.html", report, curves=curves, frontier=frontier)


def frontier_files(report: Json) -> dict[str, bytes | str]:
    at, rows = report["frontier"]["constraint"] - 1, []
    for point in report["frontier"]["points"]:
        entry, accuracy = point["constraints"][at], point["accuracy"]
        figures = entry["estimate"], *entry["interval"], entry["verdict"]
        rows.append((entry["bound"], *figures, accuracy["estimate"], *accuracy["interval"]))
    columns = "bound estimate low high verdict accuracy accuracy_low accuracy_high"
    table = pd.DataFrame(rows, columns=columns.split()).to_csv(index=False, lineterminator="\n")
    return {
        "frontier.csv": table,
        "frontier.png": _image(lambda f: draw_frontier(f, report), "png"),
    }


def notebook_summary(report: Json) -> str:
    return _render("summary.html", report)


def _render(template: str, report: Json, **more: str) -> str:
    environment = Environment(
        loader=PackageLoader("flower_raco.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": text.figure, "interval": text.interval}
    environment.globals |= {"text": text, "not_covered": NOT_COVERED}
    return environment.get_template(template).render(report=report, statement=statement, **more)


def _embedded(draw: Draw) -> str:
    """As an image, where no text can become part of the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(_image(draw, "svg")).decode()


def _image(draw: Draw, kind: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    image = io.BytesIO()
    # The browser draws the text, so a glyph that Matplotlib's own font lacks does not matter.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        draw(Figure()).savefig(image, format=kind, dpi=130)
    return image.getvalue()
