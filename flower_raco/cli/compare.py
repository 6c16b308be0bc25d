"""`flower-raco compare`."""

from pathlib import Path
from typing import Annotated

import typer

from flower_raco.cli.console import AsJson, show, show_json

_NOTE = "Each figure is of its run's own records, with its 95% interval. Comparing costs nothing."


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished runs.")],
    as_json: AsJson = False,
) -> None:
    """Set runs side by side, from their reports. It reads no data and costs no privacy."""
    from flower_raco.report import text
    from flower_raco.report.report import Report
    from flower_raco.run.stored import is_abandoned, read_abandoned, report_in
    from flower_raco.tools.comparison import side_by_side

    names = list(map(str, folders))
    reports = [
        read_abandoned(folder).report.as_json() if is_abandoned(folder) else report_in(folder)
        for folder in folders
    ]
    if as_json:
        show_json([{"run": name, **report} for name, report in zip(names, reports, strict=True)])
        return
    table = side_by_side(names, [Report.model_validate(report) for report in reports])
    show(text.table(["", *names], table.itertuples()), "", _NOTE)
