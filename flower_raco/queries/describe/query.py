"""The rounds of `describe`: counts in the first round, and a finer histogram in each of four."""

import numpy as np
import pandas as pd

from flower_raco.analysis import Sums, saved
from flower_raco.budget import release
from flower_raco.core.base.arrays import Floats
from flower_raco.core.privacy.plan import Plan, Release, Role, Stage
from flower_raco.core.spec.columns import DateColumn, NumberColumn
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.columns import even_edges, numeric_indices
from flower_raco.job.job import Job
from flower_raco.queries.base import Query
from flower_raco.queries.columns import (
    MIN_NOISE,
    ColumnCounts,
    counts_by_column,
    readable_columns,
    with_columns,
)
from flower_raco.queries.describe.description import Description
from flower_raco.queries.describe.findings import Findings
from flower_raco.queries.describe.quantiles import BinnedColumn
from flower_raco.queries.describe.revision import Revision
from flower_raco.report.report import QueryReport

_COUNTS = {"sizes": 0.08, "counts": 0.22}
"""The first round's shares of the privacy budget: for class and group sizes, and column counts."""
BIN_SHARES = {"survey": 0.15, "closer": 0.15, "closest": 0.15, "quantiles": 0.25}
"""The share of the privacy budget for each round's histograms, by the round's name in the plan."""


class Describe(Query):
    """The query that estimates quantiles, shares and group sizes, and tightens column bounds.

    Args:
        plan: The privacy plan that was made from `stages`.
        sites: The names of the sites that take part.
    """

    sizes: Floats = saved("sizes")
    """The noisy number of people in each stratum, which is a combination of label and group."""
    counts: Floats = saved("counts")
    """The noisy counts of categories and of empty cells, for all columns."""
    edges: Floats = saved("edges")
    """The bin edges of each finished round and of the next, with shape (rounds, columns, edges)."""
    bins: Floats = saved("bins")
    """The noisy histograms of each finished round, with shape (rounds, columns, bins)."""

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        super().__init__(plan, sites)
        self._numbers = {n: c for n, c in plan.data.columns.items() if isinstance(c, NumberColumn)}
        self.sizes, self.counts = np.zeros(plan.shape("sizes")), np.zeros(plan.shape("counts"))
        self.edges = even_edges(len(self._numbers))[None]
        self.bins = np.zeros((0, *plan.shape("bins")))

    @classmethod
    def asked(cls, job: Job) -> Job:
        """Return the copy of the job to send to the sites, with numbers on a signed log scale.

        On that scale, column bounds that are far too wide do less harm.
        """
        columns = {
            name: column
            if column.declared or isinstance(column, DateColumn)
            else column.model_copy(update={"scale": "log"})
            for name, column in readable_columns(job.data).items()
        }
        return super().asked(with_columns(job, columns))

    @classmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        if not numeric_indices(job.data):
            shares = {name: share / sum(_COUNTS.values()) for name, share in _COUNTS.items()}
            return [Stage(releases=(release(Role.PRELIMINARY, shares, budget),))]
        rounds = {name: {"bins": share} for name, share in BIN_SHARES.items()}
        rounds["survey"] |= _COUNTS
        releases = (release(Role.PRELIMINARY, s, budget, name=name) for name, s in rounds.items())
        return [Stage(releases=tuple(releases))]

    def broadcast(self, release: Release) -> Broadcast:
        return Broadcast(edges=self.edges[-1])

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if "sizes" in sums:
            self.sizes, self.counts = sums["sizes"], sums["counts"]
        if "bins" in sums:
            self.bins = np.concatenate([self.bins, [sums["bins"]]])
            counts, latest = self._findings().counted, self._histograms(round_number).items()
            edges = [histogram.next_edges(counts[name].is_integer) for name, histogram in latest]
            self.edges = np.concatenate([self.edges, [edges]])

    def table(self) -> pd.DataFrame:
        return self._findings().table()

    def people(self) -> float:
        return self._findings().records.people

    def answer(self, job: Job, report: QueryReport) -> Description:
        found = self._findings()
        return Description(found.table(), report, Revision(job, found, report))

    def _findings(self) -> Findings:
        """Collect the noisy counts so far, and each column's latest usable histogram."""
        counts = counts_by_column(self.plan.data, self.counts, self._sigma(1, "counts"))
        binned = {name: each[-1] for name, each in self._usable(counts).items() if each}
        return Findings(self.strata, self.sizes, self._sigma(1, "sizes"), counts, binned)

    def _usable(self, counts: dict[str, ColumnCounts]) -> dict[str, list[BinnedColumn]]:
        """Return each numeric column's histograms that agree with its counts, by round."""
        rounds = [self._histograms(number) for number in range(1, len(self.bins) + 1)]
        return {
            name: [r[name] for r in rounds if counts[name].agrees_with_histogram(r[name].total)]
            for name in self._numbers
        }

    def _histograms(self, round_number: int) -> dict[str, BinnedColumn]:
        """Return one round's histogram of each numeric or date column, by the column's name."""
        sigma, index = self._sigma(round_number, "bins"), round_number - 1
        parts = zip(self._numbers.items(), self.edges[index], self.bins[index], strict=True)
        return {name: BinnedColumn(own, edges, bins, sigma) for (name, own), edges, bins in parts}

    def _sigma(self, round_number: int, statistic: str) -> float:
        """Return the standard deviation of a statistic's noise in a round, which is never 0."""
        return max(self.plan.sigma(self.plan.release_in(round_number), statistic), MIN_NOISE)
