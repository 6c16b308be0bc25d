"""The base classes of a private query and of its answer."""

import json
from abc import abstractmethod
from dataclasses import dataclass
from os import PathLike

import pandas as pd
from rich.console import Group, RenderableType

from flower_raco.analysis import Analysis
from flower_raco.assessment.results import Json
from flower_raco.core.privacy.plan import Plan, Stage
from flower_raco.core.spec.strata import START
from flower_raco.job.job import Job
from flower_raco.report import text
from flower_raco.report.report import QueryReport
from flower_raco.run.folder import ANSWER, REPORT, RunFolder


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """A query's result, with the report of its privacy cost.

    Attributes:
        table: The result. Using or publishing it costs no further privacy.
        guarantee: The report of the privacy guarantee, as an object. `report` has it as a dict.
    """

    table: pd.DataFrame
    guarantee: QueryReport

    @property
    def report(self) -> Json:
        """The contents of report.json, as a dict."""
        return self.guarantee.as_json()

    def files(self) -> dict[str, bytes | str]:
        """Return the contents of each file that `save` writes, other than report.json."""
        return {ANSWER: as_csv(self.table)}

    def save(self, out: str | PathLike[str] | RunFolder) -> None:
        """Write the answer's files and its report to a folder.

        Args:
            out: The folder, which is created if it does not exist.

        Raises:
            UserError: If the folder already holds a run or an answer.
        """
        with RunFolder.claimed(out) as folder:
            folder.finish(self.files() | {REPORT: json.dumps(self.report, indent=2) + "\n"})

    def _shown(self) -> list[RenderableType]:
        """Return what the terminal shows above the privacy cost."""
        return [text.table(list(self.table.columns), self.table.itertuples(index=False))]

    def __rich__(self) -> Group:
        return Group(*self._shown(), "", *text.privacy_lines(self.guarantee))

    def __repr__(self) -> str:
        return text.as_string(self)


def as_csv(table: pd.DataFrame, decimal: str = ".") -> str:
    """Return a table as CSV, with its text escaped so that no spreadsheet runs it as a formula.

    Args:
        table: The table to write, without its index.
        decimal: The decimal separator. With a comma, the columns are separated by semicolons.
    """
    cells = table.copy()
    for name in table.select_dtypes(exclude="number"):
        cells[name] = table[name].map(text.as_cell, na_action="ignore")
    titles = [text.as_cell(" ".join(str(name).split())) for name in cells]  # No line breaks.
    return cells.set_axis(titles, axis=1).to_csv(
        index=False, lineterminator="\n", sep="," if decimal == "." else ";", decimal=decimal
    )


class Query(Analysis):
    """The base class of a private query, which turns noisy sums over the records into a table.

    A query spends the job's epsilon under the job's `privacy.trust` setting, and each site charges
    it to its privacy ledger like a training run. The sums are over the job's columns and the groups
    of any constraints.

    Args:
        plan: The privacy plan that was made from `stages`.
        sites: The names of the sites that take part.
    """

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        self.plan, self.strata = plan, plan.strata_of(sites)

    @classmethod
    def asked(cls, job: Job) -> Job:
        """Return the copy of the job to send to the sites, without neural network or test files.

        Constraints that compare with a warm-start model are dropped, as a query has no such model.
        So is `data.weight`, as a query counts every record once.

        Args:
            job: The job as the user wrote it.
        """
        federation = job.federation.model_copy(update={"held_out": False})
        constraints = [each for each in job.constraints if START not in each.columns]
        model = {"indicators": False}  # Each number is one feature, whatever the job's own model.
        tables = {
            "model": model,
            "strategy": {},
            "federation": federation,
            "constraints": constraints,
        }
        return job.replace(data=job.data.model_copy(update={"weight": None}), **tables)

    @classmethod
    @abstractmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        """Divide the privacy budget among the query's releases (the noisy sums it asks for).

        Args:
            job: The job that `asked` returned.
            budget: The total budget, as mu^2 in Gaussian differential privacy.

        Returns:
            The stages of the privacy plan, each a group of releases, in the order in which they
            run.
        """

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """Return the result. This is called after `update` has received every round's sums."""

    def people(self) -> float | None:
        """Return the noisy number of people in the data, or None if the query does not count them.

        The report uses the number to check that delta is small enough.
        """
        return None

    def answer(self, job: Job, report: QueryReport) -> Answer:
        """Return the answer to show and save. Override this to write more files.

        Args:
            job: The job as the user wrote it.
            report: The report of the query's privacy cost.
        """
        return Answer(self.table(), report)
