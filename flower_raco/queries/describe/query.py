"""The rounds of `describe`."""

import numpy as np
import pandas as pd

from flower_raco.analysis import saved
from flower_raco.budget import release
from flower_raco.core.base.arrays import Floats
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Plan, Release, Role, Stage
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.columns import even_edges, numbers_of
from flower_raco.job.job import Job
from flower_raco.queries.base import Query
from flower_raco.queries.columns import LEAST_NOISE, Counted, counted, readable, with_columns
from flower_raco.queries.describe.description import Description
from flower_raco.queries.describe.findings import Findings
from flower_raco.queries.describe.quantiles import Binned
from flower_raco.queries.describe.revision import Revision
from flower_raco.report.report import QueryReport

_SURVEY = {"sizes": 0.08, "counts": 0.22}
_BINS = {"survey": 0.15, "closer": 0.15, "closest": 0.15, "quantiles": 0.25}
"""Each round's share of the budget for its histograms. The quantiles are read off the last."""


class Describe(Query):
    """Find quantiles, shares and groups' sizes privately, and write the job with tight bounds."""

    sizes: Floats = saved("sizes")
    counts: Floats = saved("counts")
    edges: Floats = saved("edges")
    """The edges of each round so far and of the next, as (rounds, numbers, edges)."""
    bins: Floats = saved("bins")

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        super().__init__(plan, sites)
        self._numbers = {n: c for n, c in plan.data.columns.items() if isinstance(c, NumberColumn)}
        self.sizes, self.counts = np.zeros(plan.shape("sizes")), np.zeros(plan.shape("counts"))
        self.edges = even_edges(len(self._numbers))[None]
        self.bins = np.zeros((0, *plan.shape("bins")))

    @classmethod
    def asked(cls, job: Job) -> Job:
        """Numbers are on a signed log scale, on which bounds may be far too wide."""
        columns = {
            name: column
            if column.categories or isinstance(column, DateColumn)
            else column.model_copy(update={"scale": "log"})
            for name, column in readable(job.data).items()
        }
        return super().asked(job.replace(**with_columns(job, columns)))

    @classmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        if not numbers_of(job.data):
            shares = {name: share / sum(_SURVEY.values()) for name, share in _SURVEY.items()}
            return [Stage(releases=(release(Role.PRELIMINARY, shares, budget),))]
        rounds = {name: {"bins": share} for name, share in _BINS.items()}
        rounds["survey"] |= _SURVEY
        releases = (
            release(Role.PRELIMINARY, each, budget, name=name) for name, each in rounds.items()
        )
        return [Stage(releases=tuple(releases))]

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(edges=self.edges[-1])

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if "sizes" in sums:
            self.sizes, self.counts = sums["sizes"], sums["counts"]
        if "bins" in sums:
            self.bins, counts = np.concatenate([self.bins, [sums["bins"]]]), self._counted()
            latest = self._binned(round_number).items()
            edges = [found.next_edges(counts[name].is_whole) for name, found in latest]
            self.edges = np.concatenate([self.edges, [edges]])

    def table(self) -> pd.DataFrame:
        return self._findings().table()

    def people(self) -> float:
        return self._findings().records.people

    def answer(self, job: Job, report: QueryReport) -> Description:
        found = self._findings()
        return Description(found.table(), report, Revision(job, found, report))

    def _findings(self) -> Findings:
        counts, binned = self._counted(), dict[str, Binned]()
        for number in range(1, len(self.bins) + 1):  # The latest round that found a number counts.
            found = self._binned(number).items()
            binned |= {name: each for name, each in found if counts[name].bears_out(each.total)}
        in_order = {name: binned[name] for name in counts if name in binned}
        return Findings(self.strata, self.sizes, self._sigma(1, "sizes"), counts, in_order)

    def _counted(self) -> dict[str, Counted]:
        return counted(self.plan.data, self.counts, self._sigma(1, "counts"))

    def _binned(self, round_number: int) -> dict[str, Binned]:
        sigma, at = self._sigma(round_number, "bins"), round_number - 1
        each = zip(self._numbers.items(), self.edges[at], self.bins[at], strict=True)
        return {name: Binned(column, edges, bins, sigma) for (name, column), edges, bins in each}

    def _sigma(self, round_number: int, statistic: str) -> float:
        return max(self.plan.sigma(self.plan.release_in(round_number), statistic), LEAST_NOISE)
