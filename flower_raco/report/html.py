"""Render report.html: one self-contained page, made from a run's own files only."""

from urllib.parse import quote

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from flower_raco.assessment.results import Estimated
from flower_raco.job.job import Job
from flower_raco.report import effect_plots, model_plots, text
from flower_raco.report.breakdowns import breakdowns
from flower_raco.report.brief import Brief
from flower_raco.report.effects import GetParameters, effects_of, with_noise
from flower_raco.report.guarantee import Guarantee
from flower_raco.report.not_covered import NOT_COVERED
from flower_raco.report.pair_effects import pair_effects
from flower_raco.report.plots import PLOTS, FrontierPlot, Plot
from flower_raco.report.report import Report
from flower_raco.report.validation_brief import ValidationBrief

_MAX_CLASSES = 5
"""The most classes whose effects the page shows. Each takes about a sheet of paper."""


def page(job: Job, report: Report, history: pd.DataFrame, parameters: GetParameters) -> str:
    """Return the HTML of a training run's report.

    Args:
        job: The run's job.
        report: The run's report.
        history: The run's history, with one row per round.
        parameters: Returns the model's parameters. Only called for a model whose columns have
            separate effects to plot, such as a linear or additive model.
    """
    if report.is_pure:
        return render("pure.html", report, brief=Brief(job, report))
    schema, plots = job.data, {name: kind(report, history) for name, kind in PLOTS.items()}
    effects = effects_of(job.model.family, schema, parameters) or []
    effects = with_noise(effects, report.effect_noise)
    pairs = pair_effects(schema, parameters, report.effect_noise)
    outputs = schema.classes[-schema.outputs :][:_MAX_CLASSES] or [schema.label]
    return render(
        "report.html",
        report,
        brief=Brief(job, report),
        effects={
            v: effect_plots.effects_plot(effects, i) for i, v in enumerate(outputs) if effects
        },
        pairs={v: effect_plots.pairs_plot(pairs, i) for i, v in enumerate(outputs) if pairs},
        plots={name: plot for name, plot in plots.items() if plot.applies},
        frontier=FrontierPlot(report, history),
    )


def validation_page(job: Job, report: Report) -> str:
    """Return the HTML of a validation's report.

    Args:
        job: The job against whose constraints the model was measured.
        report: The validation's report.
    """
    brief = ValidationBrief(job, report)
    return render("validation.html", report, brief=brief, effects={}, plots={})


def frontier_files(report: Report) -> dict[str, bytes | str]:
    """Return the contents of frontier.csv and frontier.png, keyed by file name.

    Args:
        report: The report of a `frontier` run, which trains a model for each of several bounds on
            one constraint.
    """

    def cells(metric: Estimated) -> list[float | None]:
        return [metric.estimate, *(metric.interval or ())]

    results = report.frontier.results if report.frontier else []
    rows = [(r.bound, *cells(r), r.verdict, *cells(point.accuracy)) for point, r in results]
    columns = "bound estimate low high verdict accuracy accuracy_low accuracy_high"
    table = pd.DataFrame(rows, columns=columns.split())
    if report.cost_matrix:
        table[["cost", "cost_low", "cost_high"]] = [cells(point.quality) for point, _ in results]
    return {
        "frontier.csv": table.to_csv(index=False, lineterminator="\n"),
        "frontier.png": FrontierPlot(report, table).image("png"),
    }


def notebook_summary(report: Report) -> str:
    """Return the HTML that a notebook shows for a run: which constraints are met, and the epsilon.

    Args:
        report: The run's report.
    """
    return render("summary.html", report)


def render(template: str, report: Guarantee, **variables: object) -> str:
    """Return a filled-in template. Every value is escaped, so users' text cannot become markup.

    Args:
        template: The name of a file in report/templates.
        report: The report of a training run or a query.
        **variables: The template's other variables.
    """
    environment = Environment(
        loader=PackageLoader("flower_raco.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": text.format_estimate,
        "interval": text.interval,
        "url": _data_url,
    }
    environment.globals |= {
        "text": text,
        "model_plots": model_plots,
        "effect_plots": effect_plots,
        "breakdowns": breakdowns,
        "not_covered": NOT_COVERED,
    }
    return environment.get_template(template).render(report=report, **variables)


def _data_url(plot: Plot) -> str:
    """Encode a plot as a data URL. Unlike inline SVG, an image cannot add elements to the page."""
    return "data:image/svg+xml," + quote(plot.image("svg"), safe=" /:;,=()")
