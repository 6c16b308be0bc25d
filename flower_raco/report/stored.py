"""Reads a finished run's report from its folder."""

import json
from pathlib import Path

from flower_raco.assessment.model import Json
from flower_raco.errors import UserError
from flower_raco.report.folder import REPORT, RunFolder
from flower_raco.report.model import Report
from flower_raco.settings import require_format


def report_in(folder: Path) -> Json:
    """The folder's report.json, once it is found to be whole."""
    if not (file := folder / REPORT).is_file():
        stopped = RunFolder(folder).checkpoint.exists()
        elsewhere = f"it has no {REPORT}; give the folder that was a training's --out"
        advice = "resume its training first" if stopped else elsewhere
        raise UserError(f"{folder} holds no finished run; {advice}")
    try:
        report: Json = json.loads(file.read_bytes())
        require_format(report["format_version"], file)
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {error!r}") from None
    if "query" in report:
        raise UserError(f"{folder} holds the answer of a query, and no trained model")
    Report.checked(report, f"cannot read {file}")
    return report
