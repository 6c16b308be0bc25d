"""`flower-raco predict`, `evaluate` and `adapt`, which read a holder's file with a finished run."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco.cli.console import AsJson, RunDir, option, show, show_json, tell
from flower_raco.cli.train import Out
from flower_raco.core.base.errors import UserError, listing
from flower_raco.options import OPTIONS

if TYPE_CHECKING:
    from flower_raco.core.records.reading import Table
    from flower_raco.run.run import Run

_FORMATS = ("data.decimal", "data.thousands", "data.date_format", "data.encoding", "data.header")
Formats = Annotated[
    list[str] | None, option("KEY=VALUE", f"How DATA is written: {listing(_FORMATS)}.", "--set")
]
Images = Annotated[Path | None, option("DIR", OPTIONS["images"].help)]
Site = Annotated[Path | None, option("FILE", "Read DATA as this site file says.", "--site")]
_RISK = typer.Option("--risk", help="Add the second class's probability as risk, or risk_CLASS.")
_SCORES = typer.Option("--scores", help="Add score_CLASS, the model's raw softmax or sigmoid.")


def predict(
    folder: RunDir,
    data: Annotated[Path, typer.Argument(help="Rows with the model's features.")],
    formats: Formats = None,
    images: Images = None,
    site: Site = None,
    risk: Annotated[bool, _RISK] = False,
    scores: Annotated[bool, _SCORES] = False,
) -> None:
    """Print CSV with a prediction, and each class's calibrated probability, for each row in order.

    The verdicts are about prediction, which under constraints need not be the likeliest class.
    """
    from flower_raco.report.text import as_cell

    run = _opened(folder, formats or [], site)
    (rows,), images = _as_at(site, run, [data], run.job.data.read_by_model, images)
    table = run.predict(rows, risk=risk, scores=scores, images=images)
    if classes := run.job.data.classes:
        table["prediction"] = table["prediction"].map({c: as_cell(c) for c in classes})
    digits = "%.6g" if classes else "%.10g"
    table.to_csv(sys.stdout.buffer, index=False, lineterminator="\n", float_format=digits)


def evaluate(
    folder: RunDir,
    data: Annotated[
        list[Path], typer.Argument(help="Labelled rows: a file, or one for each site.")
    ],
    formats: Formats = None,
    images: Images = None,
    site: Site = None,
    as_json: AsJson = False,
) -> None:
    """Print exact accuracy and constraint figures, or RMSE. They are outside the guarantee."""
    from flower_raco.assessment.results import Assessment
    from flower_raco.report import text

    run = _opened(folder, formats or [], site)
    tables, images = _as_at(site, run, data, run.job.data.names, images)
    found = run.evaluate(tables, images=images)
    if as_json:
        show_json(found)
    else:
        show(text.evaluation(Assessment(**found), ", ".join(map(str, data))))


def adapt(
    folder: RunDir,
    data: Annotated[Path, typer.Argument(help="The site's own labelled rows.")],
    out: Out,
    formats: Formats = None,
    images: Images = None,
    site: Site = None,
) -> None:
    """Fit a shared model to one site's own records, within the job's constraints there.

    The result is outside the guarantee. Its report gives each constraint's exact figure on DATA.
    """
    from flower_raco.adaptation import adapt

    run = _opened(folder, formats or [], site)
    (rows,), images = _as_at(site, run, [data], run.job.data.names, images)
    show(adapt.adapt(run, rows, out, images=images))
    tell(f"The site's own run is in {out}; open {out / 'report.html'}")


def _opened(folder: Path, formats: list[str], site: Path | None) -> "Run":
    from flower_raco.run.run import Run

    if any(change.partition("=")[0].strip() not in _FORMATS for change in formats):
        raise UserError(f"the model is trained, so --set takes only {listing(_FORMATS)}")
    if formats and site:
        raise UserError("the site file says how DATA is written; change that, in place of --set")
    run = Run.load(folder)
    if formats:
        run.job = run.job.with_changes(formats)
    return run


def _as_at(
    site: Path | None, run: "Run", data: list[Path], names: list[str], images: Path | None
) -> tuple["Sequence[Table]", Path | None]:
    """The tables and the folder of images. With a site file, the run reads them as that says."""
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools.site_review import read_site_table

    if site is None:
        return data, images
    file = SiteFile.load(site)
    run.job = run.job.replace(data=file.reading(run.job.data))
    try:
        return [read_site_table(file, path, names) for path in data], images or file.images
    except UserError as error:
        raise UserError(f"{error} (as {site} lays it out; `site check` proposes changes)") from None
