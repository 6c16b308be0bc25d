"""`Validation`, the result of measuring a fixed model privately."""

import json
from dataclasses import dataclass
from os import PathLike

from rich.console import Group

from flower_raco.assessment.results import Json
from flower_raco.job.job import Job
from flower_raco.report import html, text
from flower_raco.report.report import Report
from flower_raco.run.folder import JOB, PAGE, REPORT, RunFolder


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """The report on a fixed model, as `validate` returns it. Printing it shows a summary.

    Attributes:
        job: The job against whose constraints the model was measured.
        report: The content of report.json: the privacy guarantee, the metrics and the verdicts,
            under the same keys as in a training run's report.
    """

    job: Job
    report: Json

    @property
    def typed_report(self) -> Report:
        """`report` as a typed `Report`."""
        return Report.model_validate(self.report)

    def save(self, out: str | PathLike[str] | RunFolder) -> None:
        """Write job.toml, report.html and report.json to a folder.

        Args:
            out: The folder, which is created if needed.

        Raises:
            UserError: If the folder is not writable, or already holds a run or any of its files.
        """
        files = {
            JOB: self.job.to_toml(),
            PAGE: html.validation_page(self.job, self.typed_report),
            REPORT: json.dumps(self.report, indent=2, allow_nan=False) + "\n",
        }
        with RunFolder.claimed(out) as folder:
            folder.finish(files)

    def __repr__(self) -> str:
        return text.as_string(self)

    def __rich__(self) -> Group:
        return Group(*text.summary(self.typed_report))

    def _repr_html_(self) -> str:
        return html.notebook_summary(self.typed_report)
