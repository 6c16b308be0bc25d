"""What a query leaves: a table, and the report of what that cost."""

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
    table: pd.DataFrame
    guarantee: QueryReport

    @property
    def report(self) -> Json:
        """What report.json holds."""
        return self.guarantee.as_json()

    def files(self) -> dict[str, bytes | str]:
        """The folder's files, but for report.json."""
        return {ANSWER: as_csv(self.table)}

    def save(self, out: str | PathLike[str] | RunFolder) -> None:
        """Write the answer's folder. One that holds a run or an answer already is refused."""
        with RunFolder.claimed(out) as folder:
            folder.finish(self.files() | {REPORT: json.dumps(self.report, indent=2) + "\n"})

    def _shown(self) -> list[RenderableType]:
        return [text.table(list(self.table.columns), self.table.itertuples(index=False))]

    def __rich__(self) -> Group:
        return Group(*self._shown(), "", *text.spending(self.guarantee))

    def __repr__(self) -> str:
        return text.as_string(self)


def as_csv(table: pd.DataFrame, decimal: str = ".") -> str:
    """A table in which no text can become a spreadsheet's formula."""
    cells = table.copy()
    for name in table.select_dtypes(exclude="number"):
        cells[name] = table[name].map(text.as_cell, na_action="ignore")
    titles = [text.as_cell(" ".join(str(name).split())) for name in cells]  # Each on one line.
    return cells.set_axis(titles, axis=1).to_csv(
        index=False, lineterminator="\n", sep="," if decimal == "." else ";", decimal=decimal
    )


class Query(Analysis):
    """An analysis that turns the noisy totals of its own releases into a table.

    It costs the job's epsilon under the job's trust mode, and each site charges it like any plan.
    Its sums are over the job's columns and, where the job has constraints, their groups.
    """

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        self.plan, self.strata = plan, plan.strata_of(sites)

    @classmethod
    def asked(cls, job: Job) -> Job:
        """The job as the sites are asked it. They build no network, and hold out no records."""
        federation = job.federation.model_copy(update={"held_out": False})
        askable = [each for each in job.constraints if START not in each.columns]
        plain = {"indicators": False}  # So a number is one feature, whatever the job's model.
        return job.replace(model=plain, strategy={}, federation=federation, constraints=askable)

    @classmethod
    @abstractmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        """Divide the budget, a total mu^2, among the releases of the `asked` job."""

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """The answer, once every round's total has been taken in."""

    def people(self) -> float | None:
        """The released number of people, against which the report judges delta, if there is one."""
        return None

    def answer(self, job: Job, report: QueryReport) -> Answer:
        """What is written and shown, for the job as its user gave it."""
        return Answer(self.table(), report)
