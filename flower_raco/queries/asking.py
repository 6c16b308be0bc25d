"""The registry of queries, and the coordinator that runs one on the sites."""

import warnings
from functools import partial
from typing import Any

from flower_raco.analysis import Analysis
from flower_raco.coordinator.checkpoint import read_checkpoint
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.job.job import Job
from flower_raco.queries.base import Answer, Query
from flower_raco.queries.cluster.query import Cluster
from flower_raco.queries.describe.group_query import DescribeByGroup
from flower_raco.queries.describe.query import Describe
from flower_raco.queries.synthesize.query import Synthesize
from flower_raco.report.build import build_query_report
from flower_raco.run.folder import RunFolder


class QueryCoordinator(Coordinator[Answer]):
    """Runs the rounds of one private query, on any Flower grid, simulated or deployed.

    Args:
        name: The query's key in `QUERIES`, such as "describe".
        job: The job as the user wrote it. The sites get the copy that `Query.asked` makes of it.
        by: For "describe", what to split the statistics by: the label, a column with categories or
            bands, or "@site". It changes the privacy plan.
        k: For "cluster", the number of clusters. It changes the privacy plan.
        rank: For "cluster", the dimensions of each subspace, or None for k-means. So does this.
        **settings: Options for the query's `answer` method. They do not change the privacy plan.

    Raises:
        UserError: If there is no such query, the query cannot run on this job, or it cannot be
            split by `by`.
    """

    def __init__(
        self,
        name: str,
        job: Job,
        *,
        by: str | None = None,
        k: int | None = None,
        rank: int | None = None,
        **settings: Any,
    ) -> None:
        if name not in QUERIES:
            raise UserError(f"unknown query {name!r}; {suggestion(name, QUERIES)}")
        if by is not None and name != "describe":
            raise UserError(f"only describe can be split into groups; leave out `by` for {name}")
        if (k, rank) != (None, None) and name != "cluster":
            raise UserError(f"only cluster takes `k` and `rank`; leave them out for {name}")
        self._query_class, self._trials = QUERIES[name], (name,)
        self._given_job, self._settings = job, settings
        self.job = (
            Cluster.sought(job, k, rank) if name == "cluster" else self._query_class.asked(job)
        )
        if by is not None:
            self._query_class, self._trials = DescribeByGroup, (name, by)
            self.job = DescribeByGroup.grouped(job, by)
        if weight := job.data.weight:
            message = f"{name} counts every record once, and not by its weight in {weight.column!r}"
            warnings.warn(message, stacklevel=2)
        self.stages = partial(self._query_class.stages, self.job)

    def continue_run(self, folder: RunFolder) -> None:
        if folder.checkpoint.exists():
            began = read_checkpoint(folder.checkpoint)[0].trials
            if began[:1] == self._trials[:1] and began != self._trials:
                how = f"by {began[1]!r}" if began[1:] else "without `by`"
                raise UserError(f"the query in {folder.path} began {how}; resume it in that way")
        super().continue_run(folder)

    def _use_job(self, job: Job) -> None:
        """Switch to the job that a stopped query stored, in order to resume that query.

        The answer is built from the job that the user gave, so a stored job with other data or
        privacy settings is refused.
        """
        if (job.data, job.privacy) != (self.job.data, self.job.privacy):
            raise UserError("the query began with another job or options; resume it with those")
        self.job = job

    def _analysis(self, schedule: RoundSchedule) -> Analysis:
        self._query = self._query_class(schedule.plan, schedule.sites)
        return self._query

    def _outcome(self) -> Answer:
        name, run_summary = self._trials[0], self._run_summary
        report = build_query_report(self._given_job, name, run_summary, self._query.people())
        return self._query.answer(self._given_job, report, **self._settings)


QUERIES: dict[str, type[Query]] = {
    "describe": Describe,
    "synthesize": Synthesize,
    "cluster": Cluster,
}
"""Each query, by the name of its command. Add a new query here."""
