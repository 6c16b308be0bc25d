"""The base class of every query."""

from abc import abstractmethod

import pandas as pd

from flower_raco.analysis import Analysis
from flower_raco.job.job import Job
from flower_raco.privacy.plan import Plan, Stage


class Query(Analysis):
    """An analysis that turns the noisy totals of its own releases into a table.

    It costs the job's epsilon under the job's trust mode, and each site charges it like any plan.
    Its sums are over the job's columns and, where the job has constraints, their groups.
    """

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        self.plan, self.strata = plan, plan.strata_of(sites)

    @classmethod
    @abstractmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        """Divide the budget, a total mu^2, among the query's releases."""

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """The answer, once every round's total has been taken in."""
