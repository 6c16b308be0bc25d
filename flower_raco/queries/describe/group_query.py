"""The rounds of `describe --by`: those of `describe`, and then one for each group's numbers."""

import numpy as np

from flower_raco.analysis import Sums, saved
from flower_raco.budget import release
from flower_raco.constraints.named import PositiveRate
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.privacy.plan import Plan, Release, Role, Stage, placeholder_names
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import MAX_STRATA, SITE, Strata
from flower_raco.core.statistics.base import Dimensions
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.by_group import MAX_GROUPS, GroupBins, GroupCounts
from flower_raco.core.statistics.columns import EDGES, numeric_indices
from flower_raco.job.job import Job
from flower_raco.queries.columns import MIN_NOISE
from flower_raco.queries.describe.description import Description
from flower_raco.queries.describe.group_bins import Binning, choose_edges
from flower_raco.queries.describe.group_counts import GroupedCounts
from flower_raco.queries.describe.group_numbers import GroupedNumber
from flower_raco.queries.describe.group_table import GroupTable
from flower_raco.queries.describe.limits import choose_limits, without_lost
from flower_raco.queries.describe.quantiles import BinnedColumn
from flower_raco.queries.describe.query import BIN_SHARES, Describe
from flower_raco.queries.describe.revision import Revision
from flower_raco.report.report import QueryReport

_ZOOM_WEIGHT = 3.0
_LAST_ROUND_WEIGHTS = {"group_bins": 1.5, "group_moments": 1.5}
"""What one numeric column gets of the privacy budget, as multiples of what a column's counts get.

The first is for the four histograms of all the records together. With less, they often fail to find
the values of a small table whose bounds are far too wide.
"""


class DescribeByGroup(Describe):
    """The query that does what `Describe` does, and also describes each group of the records.

    Args:
        plan: The privacy plan that was made from `stages`, for a job that `grouped` returned.
        sites: The names of the sites that take part.
    """

    group_counts: Floats = saved("group_counts")
    """Each group's noisy counts of categories and of empty cells, for all columns."""
    group_bins: Floats = saved("group_bins")
    """Each group's noisy histograms, with shape (groups, columns, bins)."""
    group_moments: Floats = saved("group_moments")
    """Each group's noisy sums for means and variances, with shape (groups, columns, 2)."""
    limits: Floats = saved("limits")
    """The limits to which each numeric column is clamped for its means, in its own units."""
    group_edges: Floats = saved("group_edges")
    """The edges of `group_bins` in each column's own units, padded with infinity."""

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        super().__init__(plan, sites)
        self.group_counts = np.zeros(plan.shape("group_counts"))
        self.group_bins = np.zeros(plan.shape("group_bins"))
        self.group_moments = np.zeros(plan.shape("group_moments"))
        self.limits = np.zeros((len(self._numbers), 2))
        self.group_edges = np.zeros((len(self._numbers), EDGES))

    @classmethod
    def grouped(cls, job: Job, by: str) -> Job:
        """Return the copy of the job to send to the sites, whose only groups are those of `by`.

        A plan takes its groups from the job's constraints. So these are replaced by one that names
        the column and that every model meets, or by none if the groups are the label's classes.

        Args:
            job: The job as the user wrote it.
            by: The label, a column with categories or bands, or "@site".

        Raises:
            UserError: If `by` cannot define groups, or the groups and columns exceed a limit.
        """
        _require_groups(job.data, by)
        asked, is_label = cls.asked(job), by == job.data.label
        _require_within_limits(asked, by)
        named = {"by": by, "name": f"none (described by {by})", "bound": 1.0}
        naming = PositiveRate.model_validate(named | {"classes": asked.data.classes[0]})
        return asked.replace(constraints=[] if is_label else [naming])

    @classmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        numbers = len(numeric_indices(job.data))
        zoom = numbers * _ZOOM_WEIGHT / sum(BIN_SHARES.values())
        rounds = {name: {"bins": zoom * share} for name, share in BIN_SHARES.items()}
        rounds["survey"] |= {"sizes": 1.0, "group_counts": len(job.data.columns)}
        rounds["groups"] = {name: numbers * each for name, each in _LAST_ROUND_WEIGHTS.items()}
        per_weight = budget / sum(sum(weights.values()) for weights in rounds.values())
        return [
            Stage(releases=(release(Role.PRELIMINARY, weights, per_weight, name=name),))
            for name, weights in rounds.items()
            if any(weights.values())
        ]

    def broadcast(self, release: Release) -> Broadcast:
        if "group_bins" not in self.plan.spans(release):
            return super().broadcast(release)
        parts = list(zip(self._numbers.values(), self.group_edges, self.limits, strict=True))
        return Broadcast(
            edges=np.array([column.features_of(edges) for column, edges, _ in parts]),
            limits=np.array([column.features_of(limits) for column, _, limits in parts]),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if "group_bins" in sums:
            self.group_bins, self.group_moments = sums["group_bins"], sums["group_moments"]
            return
        if "group_counts" in sums:
            self.group_counts = sums["group_counts"]
            sums = {**sums, "counts": self.group_counts.sum(0)}
        super().update(release, sums, round_number)
        if len(self.bins) == len(BIN_SHARES):
            self._choose_bins()

    def answer(self, job: Job, report: QueryReport) -> Description:
        found, counts, last = self._findings(), self._grouped_counts(), self.plan.rounds
        overall = self._overall_histograms()
        numbers = {
            name: GroupedNumber(
                Binning(column, _last(overall[name][1]), self.limits[at], self.group_edges[at]),
                found.counted[name].is_integer,
                counts.filled(name),
                counts.by_group(self.group_bins[:, at], self._exact_sigma(last, "group_bins")),
                counts.by_group(
                    self.group_moments[:, at], self._exact_sigma(last, "group_moments")
                ),
            )
            for at, (name, column) in enumerate(self._numbers.items())
        }
        revision = Revision(job, found, report)
        return Description(found.table(), report, revision, GroupTable(counts, numbers))

    def _choose_bins(self) -> None:
        """Set each numeric column's limits and bin edges for the last round."""
        found, counts = self._findings(), self._grouped_counts()
        sigma = self._exact_sigma(self.plan.rounds, "group_bins")
        for at, (name, (rounds, usable)) in enumerate(self._overall_histograms().items()):
            filled, is_integer = counts.filled(name).values, found.counted[name].is_integer
            self.limits[at] = choose_limits(rounds, usable, filled[0], is_integer)
            typical = np.quantile(filled[counts.declared], 0.5, method="lower")
            self.group_edges[at] = choose_edges(
                self._numbers[name], _last(usable), self.limits[at], is_integer, typical / sigma
            )

    def _overall_histograms(self) -> dict[str, tuple[list[BinnedColumn], list[BinnedColumn]]]:
        """Return each numeric column's histogram of every round, and those that hold its values."""
        counts, found = self._grouped_counts(), {}
        by_round = [self._histograms(number) for number in range(1, len(self.bins) + 1)]
        for name, usable in self._usable(self._findings().counted).items():
            rounds = [each[name] for each in by_round]
            found[name] = rounds, without_lost(rounds, usable, counts.filled(name).values[0])
        return found

    def _grouped_counts(self) -> GroupedCounts:
        sigmas = self._exact_sigma(1, "sizes"), self._exact_sigma(1, "group_counts")
        return GroupedCounts(self.strata, self.sizes, self.group_counts, *sigmas)

    def _exact_sigma(self, round_number: int, statistic: str) -> float:
        """Return a statistic's noise, with a floor that is too small to show in any result."""
        return max(self.plan.sigma(self.plan.release_in(round_number), statistic), 1e-6)

    def _sigma(self, round_number: int, statistic: str) -> float:
        if statistic != "counts":
            return super()._sigma(round_number, statistic)
        of_all_groups = self._exact_sigma(1, "group_counts") * len(self.group_counts) ** 0.5
        return float(max(of_all_groups, MIN_NOISE))


def _last(histograms: list[BinnedColumn]) -> BinnedColumn | None:
    return histograms[-1] if histograms else None


def _require_groups(schema: Schema, by: str) -> None:
    """Refuse a `by` that is not the label's classes, a column with categories, or the site."""
    choices = [name for name, column in schema.columns.items() if column.categories]
    choices += [schema.label, SITE] if schema.classes else [SITE]
    if not isinstance(by, str):
        raise UserError("`by` must be one column's name; " + suggestion(by, choices))
    if by in choices:
        return
    if by == schema.label:
        why = "the label is a number; to group by it, give [data] `bands` in place of `range`"
    elif by not in schema.columns:
        why = f"it is not the label or in [data.columns]; {suggestion(by, choices)}"
    elif type(column := schema.columns[by]) is NumberColumn:
        entry = f'band = {{ from = "{column.reads(by)}", bands = [...], feature = false }}'
        why = f"it is a number; add an entry such as {entry}, and describe by that"
    else:
        why = f"it is {schema.columns[by].expected}, and groups need a column with categories"
    raise UserError(f"cannot describe by {by!r}: {why}")


def _require_within_limits(asked: Job, by: str) -> None:
    """Refuse too many groups or sums. Unknown sites count as one, until the plan is made."""
    schema, sites = asked.data, placeholder_names(asked.federation.count or 1)
    is_label = by == schema.label
    groups = schema.classes if is_label else sites if by == SITE else schema.columns[by].categories
    most = MAX_GROUPS if is_label else min(MAX_GROUPS, MAX_STRATA // len(schema.classes) - 1)
    try:
        if len(groups) > most:
            raise ValueError(f"there are {len(groups):,} groups, and the limit is {most}")
        dimensions = Dimensions(Strata(schema, (() if is_label else (by,),), sites), None)
        GroupCounts().require_fit(dimensions)
        if numeric_indices(schema):
            GroupBins().require_fit(dimensions)
    except ValueError as error:
        raise UserError(f"cannot describe by {by!r}: {error}") from None
