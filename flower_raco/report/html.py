"""report.html: one page that needs nothing else, made from a run's own files alone."""

import base64
import io
import warnings

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_raco.assessment.results import Estimated
from flower_raco.job.job import Job
from flower_raco.report import charts, text
from flower_raco.report.brief import Brief
from flower_raco.report.effects import GetParameters, effects_of
from flower_raco.report.guarantee import Guarantee
from flower_raco.report.not_covered import NOT_COVERED
from flower_raco.report.plots import PLOTS, FrontierPlot, Plot
from flower_raco.report.report import Report

_MOST_EXPLAINED = 5
"""The most classes whose effects the page shows. Each takes about a sheet of paper."""


def page(job: Job, report: Report, history: pd.DataFrame, parameters: GetParameters) -> str:
    """The page of a run. `parameters` gives the model's, if its columns' effects need them."""
    plots = {name: kind(report, history) for name, kind in PLOTS.items()}
    shown = {name: plot for name, plot in plots.items() if plot.applies}
    return render(
        "report.html",
        report,
        brief=Brief(job, report),
        effects=_effects(job, parameters),
        plots=shown,
        frontier=FrontierPlot(report, history),
    )


def _effects(job: Job, parameters: GetParameters) -> dict[object, list[charts.Chart | charts.Bars]]:
    """The charts of the columns' effects, by the class whose score they add to."""
    schema = job.data
    effects = effects_of(job.model.family, schema, parameters)
    if effects is None:
        return {}
    scored = schema.classes[-schema.outputs :][:_MOST_EXPLAINED] or [schema.label]
    return {value: charts.effect_charts(effects, at) for at, value in enumerate(scored)}


def frontier_files(report: Report) -> dict[str, bytes | str]:
    """A frontier's table and its plot, which stand beside the report."""

    def told(found: Estimated) -> list[float | None]:
        return [found.estimate, *(found.interval or ())]

    reached = report.frontier.reached if report.frontier else []
    rows = [(at.bound, *told(at), at.verdict, *told(point.accuracy)) for point, at in reached]
    columns = "bound estimate low high verdict accuracy accuracy_low accuracy_high"
    table = pd.DataFrame(rows, columns=columns.split())
    return {
        "frontier.csv": table.to_csv(index=False, lineterminator="\n"),
        "frontier.png": _image(FrontierPlot(report, table), "png"),
    }


def notebook_summary(report: Report) -> str:
    return render("summary.html", report)


def render(template: str, report: Guarantee, **more: object) -> str:
    environment = Environment(
        loader=PackageLoader("flower_raco.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": text.figure, "interval": text.interval, "image": _embedded}
    environment.globals |= {"text": text, "charts": charts, "not_covered": NOT_COVERED}
    return environment.get_template(template).render(report=report, **more)


def _embedded(plot: Plot) -> str:
    """A plot as the address of an image, in which no user's text can become part of the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(_image(plot, "svg")).decode()


def _image(plot: Plot, kind: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    image = io.BytesIO()
    # The browser draws the text, so a glyph that Matplotlib's own font lacks does not matter.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        plot.draw(figure := Figure())
        figure.savefig(image, format=kind, dpi=130)
    return image.getvalue()
