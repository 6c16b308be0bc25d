"""Takes a query through its rounds."""

from functools import partial
from typing import Any

from flower_raco.analysis import Analysis
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.job.job import Job
from flower_raco.queries.base import Answer
from flower_raco.queries.registry import QUERIES
from flower_raco.report.build import build_query_report


class Asking(Coordinator[Answer]):
    """The coordinator of the query with this name. It runs on any grid, in process or not.

    `settings` go to the query's `answer`, and change no plan.
    """

    def __init__(self, name: str, job: Job, **settings: Any) -> None:
        if name not in QUERIES:
            raise UserError(f"unknown query {name!r}; {suggestion(name, QUERIES)}")
        self._kind, self._trials = QUERIES[name], (name,)
        self._given, self._settings = job, settings
        self.job = self._kind.asked(job)
        self.stages = partial(self._kind.stages, self.job)

    def _use_job(self, job: Job) -> None:
        """Refuse a stored job that says more than the given one, from which the answer is made."""
        if (job.data, job.privacy) != (self.job.data, self.job.privacy):
            raise UserError("the query began with another job; use that")
        self.job = job

    def _analysis(self, schedule: RoundSchedule) -> Analysis:
        self._query = self._kind(schedule.plan, schedule.sites)
        return self._query

    def _outcome(self) -> Answer:
        name, run_summary = self._trials[0], self._rounds.run_summary
        report = build_query_report(self._given, name, run_summary, self._query.people())
        return self._query.answer(self._given, report, **self._settings)
