"""report.html: one page that needs nothing else, made from the report and the history alone."""

import base64
import io
import warnings

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_raco.report import statement, text
from flower_raco.report.assessment import Json
from flower_raco.report.plots import draw_curves


def page(report: Json, history: pd.DataFrame) -> str:
    return _render(
        "report.html", report, curves=_curves(report, history) if "accuracy" in history else ""
    )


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
    environment.globals |= {"text": text}
    return environment.get_template(template).render(report=report, statement=statement, **more)


def _curves(report: Json, history: pd.DataFrame) -> str:
    """As an image, where no text can become part of the page."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    image = io.BytesIO()
    # The browser draws the text, so a glyph that Matplotlib's own font lacks does not matter.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        draw_curves(Figure(), history, report).savefig(image, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
