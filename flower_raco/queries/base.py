"""The base class of every query."""

from abc import abstractmethod

import pandas as pd

from flower_raco.analysis import Analysis
from flower_raco.constraints.strata import START
from flower_raco.job.job import Job
from flower_raco.privacy.plan import Plan, Stage
from flower_raco.queries.answer import Answer
from flower_raco.report.model import QueryReport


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
