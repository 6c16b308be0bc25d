"""The commands that use a finished run: `predict`, `evaluate`, `compare`, `adapt` and `export`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco.cli.arguments import AsJson, Images, Out, argument, option
from flower_raco.cli.console import show, show_json, tell
from flower_raco.core.base.errors import UserError, listing

if TYPE_CHECKING:
    from flower_raco.core.records.reading import Source
    from flower_raco.run.run import Run

app = typer.Typer()
_PANEL = "Use a trained model"

_FORMATS = ("data.decimal", "data.thousands", "data.date_format", "data.encoding", "data.header")
"""The job keys that describe only a data file's format, and so may change after training."""
_SET = option("KEY=VALUE", f"Describe DATA's file format with {listing(_FORMATS)}.", "--set")
Formats = Annotated[list[str] | None, _SET]
RunDir = Annotated[Path, argument("DIR", "A finished run's folder.")]
Site = Annotated[Path | None, option("FILE", "Read DATA with this site's settings.", "--site")]
_RISK = "Add a column risk: the positive class's probability (risk_CLASS if multiclass)."
_SCORES = "Add the columns score_CLASS: the model's uncalibrated softmax or sigmoid outputs."
_REASONS = "Add reason_1 to reason_N: the columns that raise a row's score most above the average."


@app.command("predict", rich_help_panel=_PANEL)
def _predict(
    folder: RunDir,
    data: Annotated[Path, argument("DATA", "A table with the model's features.")],
    formats: Formats = None,
    images: Images = None,
    site: Site = None,
    risk: Annotated[bool, option(None, _RISK, "--risk")] = False,
    scores: Annotated[bool, option(None, _SCORES, "--scores")] = False,
    reasons: Annotated[int, option("N", _REASONS, "--reasons")] = 0,
) -> None:
    """Print each row's prediction and calibrated probabilities as CSV.

    The rows keep their order. Whether the report finds a constraint met refers to the `prediction`
    column, which under constraints need not be the most probable class.
    """
    from flower_raco.report.text import as_cell

    run = _load_run(folder, formats, site)
    source = _with_site(site, data)
    table = run.predict(source, risk=risk, scores=scores, reasons=reasons, images=images)
    for name in (f"reason_{number}" for number in range(1, reasons + 1)):
        table[name] = table[name].map({c: as_cell(c) for c in run.job.data.features})
    classes = run.job.data.classes
    if classes:
        table["prediction"] = table["prediction"].map({c: as_cell(c) for c in classes})
    digits = "%.6g" if classes else "%.10g"
    table.to_csv(sys.stdout.buffer, index=False, lineterminator="\n", float_format=digits)


@app.command("evaluate", rich_help_panel=_PANEL)
def _evaluate(
    folder: RunDir,
    data: Annotated[list[Path], argument("DATA...", "Labelled tables, or site files.")],
    formats: Formats = None,
    images: Images = None,
    site: Site = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's exact accuracy and constraint metrics on DATA, or a regression's RMSE.

    These metrics have no noise, so the privacy guarantee does not cover them.
    """
    from flower_raco.assessment.results import Assessment
    from flower_raco.report import text
    from flower_raco.simulation.site_tables import as_test_table

    run = _load_run(folder, formats, site)
    tables = [as_test_table(_with_site(site, each)) for each in data]
    metrics = run.evaluate(tables, images=images)
    if as_json:
        show_json(metrics)
    else:
        show(text.evaluation(Assessment(**metrics), ", ".join(map(str, tables))))


@app.command("compare", rich_help_panel=_PANEL)
def _compare(
    folders: Annotated[list[Path], argument("RUN...", "The folders of finished runs.")],
    as_json: AsJson = False,
) -> None:
    """Show the reports of several runs or validations side by side.

    This reads no data, and spends no privacy budget.
    """
    from flower_raco.report import text
    from flower_raco.report.report import Report
    from flower_raco.run.stored import is_abandoned, read_abandoned, read_report
    from flower_raco.tools.comparison import different_records, side_by_side

    names = list(map(str, folders))
    reports = [
        read_abandoned(folder).report.as_json() if is_abandoned(folder) else read_report(folder)
        for folder in folders
    ]
    typed = [Report.model_validate(report) for report in reports]
    warning = different_records(names, typed)
    if as_json:
        show_json([{"run": name, **report} for name, report in zip(names, reports, strict=True)])
    else:
        note = (
            "Each run was measured on its own records. Intervals are 95%. Comparing costs nothing."
        )
        show(text.table(["", *names], side_by_side(names, typed).itertuples()), "", note)
    if warning:
        tell(f"warning: {warning}")


@app.command("adapt", rich_help_panel=_PANEL)
def _adapt(
    folder: RunDir,
    data: Annotated[Path, argument("DATA", "The site's own labelled table.")],
    out: Out,
    formats: Formats = None,
    images: Images = None,
    site: Site = None,
) -> None:
    """Adapt a jointly trained model to one site's records, under the job's constraints.

    The privacy guarantee does not cover the adapted model. Its report gives each constraint's exact
    value on DATA.
    """
    from flower_raco.adaptation.adapt import adapt

    run = _load_run(folder, formats, site)
    show(adapt(run, _with_site(site, data), out, images=images))
    tell(f"The adapted run is in {out}; open {out / 'report.html'}")


@app.command("export", rich_help_panel=_PANEL)
def _export(folder: RunDir, onnx: Annotated[Path, option("FILE", "The file to write.")]) -> None:
    """Write the model as an ONNX file, for use without this package.

    The file includes the encoding of the columns and the calibration of the probabilities.
    """
    from flower_raco import Run, export_onnx

    export_onnx(Run.load(folder), onnx)
    tell(f"Wrote {onnx}.")


def _load_run(folder: Path, formats: list[str] | None, site: Path | None) -> "Run":
    """Load a finished run, and apply `--set` overrides of the data file's format to its job."""
    from flower_raco.run.run import Run

    if any(change.partition("=")[0].strip() not in _FORMATS for change in formats or ()):
        raise UserError(f"the model is already trained, so --set takes only {listing(_FORMATS)}")
    if formats and site:
        raise UserError("--set cannot be used with --site; set the format in the site file")
    run = Run.load(folder)
    if formats:
        run.job = run.job.with_changes(formats)
    return run


def _with_site(site: Path | None, data: Path) -> "Source":
    """Return a data file together with the site file that says how to read it, if there is one."""
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.inspection.sources import is_site_file
    from flower_raco.simulation.site_tables import SiteTable

    if site is None or is_site_file(data):
        return data
    # A loader reads only the site's own `data` and `held_out`, which need not be tables.
    file = SiteFile.load(site)
    if data.resolve() not in [own.resolve() for own in (file.data, file.held_out) if own]:
        file = file.model_copy(update={"loader": None})
    return SiteTable(data, site, file)
