"""The rounds of `cluster`: a survey, the steps of a search, and a profile of each cluster."""

from numbers import Integral

import numpy as np
import pandas as pd

from flower_raco.analysis import Sums, saved
from flower_raco.budget import release
from flower_raco.core.base.arrays import Arrays, Floats, Mask
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.accounting import USUAL_DELTA
from flower_raco.core.privacy.plan import Plan, Release, Role, Stage
from flower_raco.core.spec.clusters import MAX_CLUSTERS, MAX_RANK, ClusterSearch, as_stored
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.clusters import distance_edges
from flower_raco.job.job import DescribeRun, Job
from flower_raco.queries.base import Query
from flower_raco.queries.cluster.clusters import Clusters, with_clusters
from flower_raco.queries.cluster.profiles import Profiles
from flower_raco.queries.cluster.searches import STEPS, KMeans, KSubspaces, LloydSearch, StepSums
from flower_raco.queries.columns import CLEAR_SIGMAS, MIN_NOISE, ONE_CLASS
from flower_raco.report.report import QueryReport
from flower_raco.strategies.monotone import without_order

_SURVEY_ROUNDS = 3
"""One finds the mean row, one the rows' distance from it, and the last refines both."""
_SURVEY = {"cluster_sizes": 0.005, "cluster_sums": 0.075, "cluster_distances": 0.04}
"""The shares of the budget for the survey, over all its rounds."""
_CENTRE_STEPS = {"cluster_sizes": 0.06, "cluster_sums": 0.56, "cluster_distances": 0.04}
_SUBSPACE_STEPS = {"cluster_sizes": 0.02, "cluster_moments": 0.7}
"""The shares for all the steps of each search."""
_PROFILE = {"cluster_sizes": 0.03, "cluster_labels": 0.07, "cluster_sums": 0.12}
"""The shares for the last round, which measures the clusters that were found."""
_PROFILE_RADIUS = 1.5
"""The least radius for measuring means, over the rows' typical distance."""
_NEGLIGIBLE_NOISE = 0.003
"""Noise in a cluster's mean that its profile hardly shows. A radius may grow until it has this."""


class Cluster(Query):
    """The query that finds clusters of the rows, around centres or along subspaces.

    Args:
        plan: The privacy plan that was made from `stages`.
        sites: The names of the sites that take part.
    """

    search: LloydSearch = saved("search")
    """The search, which holds the clusters so far."""
    mean: Floats = saved("mean")
    """The noisy mean of the features, without the constant."""
    distances: Floats = saved("distances")
    """The latest noisy histogram of the rows' distances from their centres, less its noise."""
    profile: Arrays = saved("profile")
    """The sums of the last round."""

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        super().__init__(plan, sites)
        shape, features = plan.data.cluster_search, plan.data.width - 1
        assert shape
        self.search = (KSubspaces if shape.rank else KMeans)(shape, features)
        self.mean, self.profile = np.zeros(features), {}
        self.distances = np.zeros(plan.shape("cluster_distances"))

    @classmethod
    def sought(cls, job: Job, k: object, rank: object) -> Job:
        """Return the job to send to the sites, which reads only the features and the label.

        Args:
            job: The job as the user wrote it.
            k: The number of clusters.
            rank: The dimensions of each cluster's subspace, or None for k-means.

        Raises:
            UserError: If `k` or `rank` is invalid, or the job has no table's features or no room
                for one more column of clusters.
        """
        count = _checked(k, "k, the number of clusters,", 2, MAX_CLUSTERS)
        dimensions = 0 if rank is None else _checked(rank, "rank", 1, MAX_RANK)
        if not job.data.features:
            raise UserError("cluster needs features in data.columns, and cannot take data.input")
        candidates = count * (KSubspaces if dimensions else KMeans).candidates_each
        data = job.data.as_table() | {
            "columns": {name: without_order(each) for name, each in job.data.features.items()},
            "cluster_search": ClusterSearch(candidates=candidates, rank=dimensions),
            "weight": None,
        }
        if job.data.range:
            data |= {"range": None, "bands": ONE_CLASS}
        asked = job.replace(
            data=data,
            model={"indicators": True},
            strategy={},
            constraints=(),
            costs=None,
            federation=job.federation.model_copy(update={"held_out": False, "by_site": False}),
        )
        amounts = asked.data.width - 1 - len(asked.data.all_indicators)
        if dimensions >= amounts:
            raise UserError(f"rank must be below the number of features, which is {amounts}")
        # The answer holds a job with the clusters. If that would be refused, spend nothing.
        forms = np.zeros((count, 1 + dimensions, asked.data.width))
        try:
            with_clusters(job, asked.data, forms, DescribeRun(id="0" * 32, delta=USUAL_DELTA))
        except UserError as error:
            raise UserError(f"the clusters could not be added to this job: {error}") from None
        return asked

    @classmethod
    def stages(cls, job: Job, budget: float) -> list[Stage]:
        search = job.data.cluster_search
        steps = _SUBSPACE_STEPS if search and search.rank else _CENTRE_STEPS
        survey = release(Role.PRELIMINARY, _SURVEY, budget, _SURVEY_ROUNDS)
        step = release(Role.PRELIMINARY, steps, budget, STEPS, name="search")
        return [
            Stage(releases=(survey,), count=_SURVEY_ROUNDS),
            Stage(releases=(step,), count=STEPS),
            Stage(releases=(release(Role.PRELIMINARY, _PROFILE, budget, name="profile"),)),
        ]

    def broadcast(self, release: Release) -> Broadcast:
        # A centre has the constant feature too, so that no offset has.
        centres = np.tile(self.mean, (self.search.shape.candidates, 1))
        is_survey = release.name == Role.PRELIMINARY.value
        centres = np.pad(
            centres if is_survey else self.search.centres, ((0, 0), (0, 1)), constant_values=1
        )
        return Broadcast(
            cluster_forms=None if is_survey else as_stored(self.search.forms),
            cluster_centres=centres,
            cluster_radius=self._radius(release),
        )

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        radius, sizes = self._radius(release), sums["cluster_sizes"]
        if release.name == "profile":
            self.profile = dict(sums)
            return
        # In the first round, the distances are from the origin.
        if "cluster_distances" in sums and round_number > 1:
            counts, sigma = sums["cluster_distances"], self._sigma(release, "cluster_distances")
            clear = np.where(counts > CLEAR_SIGMAS * sigma, counts, 0)
            self.distances = clear if clear.any() else self.distances
        size_sigma = self._sigma(release, "cluster_sizes")
        if round_number > _SURVEY_ROUNDS:
            name = "cluster_moments" if self.search.shape.rank else "cluster_sums"
            blocks = sums[name][:, :-1, :-1] if self.search.shape.rank else sums[name][:, :-1]
            step = StepSums(sizes, size_sigma, blocks, self._sigma(release, name), radius)
            self.search.step(round_number - _SURVEY_ROUNDS, step)
            return
        people = max(float(sizes[0]), CLEAR_SIGMAS * size_sigma, 1.0)
        move = radius * sums["cluster_sums"][0, :-1] / people
        # The second round has the same radius as the first, so the two are averaged.
        self.mean = (self.mean + move / (2 if round_number == 2 else 1)).clip(-1, 1)
        if round_number == _SURVEY_ROUNDS:
            self._begin_search(people, radius * self._sigma(release, "cluster_sums") / people)

    def _begin_search(self, people: float, mean_noise: float) -> None:
        """Leave out the indicators and categories that no row is seen to have, and start."""
        schema, step = self.plan.data, self.plan.release_in(_SURVEY_ROUNDS + 1)
        is_unused = _may_be_unused(schema) & (self.mean < CLEAR_SIGMAS * mean_noise)
        self.search.is_used = ~is_unused if not is_unused.all() else is_unused
        self.mean = self.mean * self.search.is_used
        sigma = self._sigma(step, step.parts[1].statistic)
        self.search.begin(self.mean, self._radius(step), people / sigma)

    def _radius(self, release: Release) -> float:
        """Return the norm to which a round clips the rows' offsets from their centres."""
        if not self.distances.any():
            return self.plan.data.radius
        is_search = release.name == "search"
        edges = np.array(distance_edges(self.plan.data))
        shares = self.distances.cumsum() / self.distances.sum()
        quantile = self.search.quantile if is_search else KMeans.quantile
        at = int(np.searchsorted(shares, quantile))
        within = (shares[at] - quantile) * self.distances.sum() / self.distances[at]
        typical = float(edges[min(at, len(edges) - 1)] * 2 ** (-within / 2))
        if release.name != "profile":
            return typical if is_search else _PROFILE_RADIUS * typical
        average = float(self.search.sizes[: self.search.count].mean())
        affordable = _NEGLIGIBLE_NOISE * average / self._sigma(release, "cluster_sums")
        # Clipping rows that the histogram shows, such as those with blanks, would bias the means.
        furthest = edges[min(np.flatnonzero(self.distances)[-1], len(edges) - 1)]
        return float(max(_PROFILE_RADIUS * typical, furthest, min(affordable, edges[-1])))

    def _sigma(self, release: Release, statistic: str) -> float:
        return max(self.plan.sigma(release, statistic), MIN_NOISE)

    def people(self) -> float:
        return float(self._profiles().sizes.sum())

    def table(self) -> pd.DataFrame:
        return self._profiles().table()

    def answer(self, job: Job, report: QueryReport) -> Clusters:
        forms = as_stored(self.search.forms)[: self.search.count]
        return Clusters.of(job, report, self._profiles(has_classes=not job.data.range), forms)

    def _profiles(self, has_classes: bool = True) -> Profiles:
        last, count = self.plan.release_in(self.plan.rounds), self.search.count
        sums = {name: values[:count] for name, values in self.profile.items()}
        sigmas = {name: self._sigma(last, name) for name in sums}
        spreads = None
        if isinstance(self.search, KSubspaces):
            sigma = self._sigma(self.plan.release_in(self.plan.rounds - 1), "cluster_moments")
            spreads = self.search.moments[:count].diagonal(axis1=1, axis2=2) / sigma
        centres, radius = self.search.centres[:count], self._radius(last)
        return Profiles.of(self.plan.data, sums, sigmas, centres, radius, spreads, has_classes)


def _checked(given: object, what: str, least: int, most: int) -> int:
    """Return a whole number that the user gave, after checking its range."""
    if (
        isinstance(given, bool)
        or not isinstance(given, Integral)
        or not least <= int(given) <= most
    ):
        raise UserError(f"{what} must be an integer from {least} to {most}, not {given!r}")
    return int(given)


def _may_be_unused(schema: Schema) -> Mask:
    """Return a mask of the features that are 0 or 1, and so are 0 in every row if their mean is."""
    mask = np.zeros(schema.width - 1, bool)
    mask[schema.all_indicators] = True
    for name, span in schema.feature_slices.items():
        mask[span] |= bool(schema.columns[name].categories)
    return mask
