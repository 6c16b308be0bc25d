"""The two searches for clusters, k-means and k-subspaces, as steps on noisy sums.

In each step, the sites assign every row to a cluster and send noisy sums for each cluster. The
search then moves the clusters, as Lloyd's algorithm does. Everything here is post-processing.
"""

import warnings
from abc import ABC, abstractmethod
from itertools import combinations
from typing import ClassVar, NamedTuple

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.spec.clusters import ClusterSearch

STEPS = 15
"""The steps of a search. With four other rounds and the enrolment, that makes 20 exchanges."""
_SPARE_CENTRE_STEPS, _SPARE_SUBSPACE_STEPS = 7, 11
"""The steps for which each search has spare candidates. The rest refine the merged clusters."""
_LINE_STEPS = 6
"""The steps in which subspaces have rank 1."""
_SETTLING_STEPS = 3
"""The last steps, in which no cluster is started anew."""
_SPLIT_STEP = 0.05
"""How far apart two centres start, as a share of the radius. Only their direction matters."""
_MOST_CENTRE_NOISE = 0.8
"""The most noise, as a share of the radius, at which a spare centre is still worth having."""
_MOST_SUBSPACE_NOISE = 1.3
"""The same for a spare subspace, as the noise's share of the variance in each direction."""
_MOST_SIZE_MEMORY = 0.7
"""The most weight of a centre's earlier sizes against its latest, where noise swamps any change."""
_LEAST_SHARE = 0.1
"""A cluster with less than this share of the average size is started anew."""
_MOMENTS_MEMORY = 0.5
"""The weight of the earlier steps' moments against the latest, which averages out some noise."""
_UNUSED = -1e6
"""The score of a candidate that is not in use, which is below that of any other."""


class StepSums(NamedTuple):
    """What one step released."""

    sizes: Floats
    """Each candidate's noisy number of people."""
    size_sigma: float
    """The standard deviation of the noise in each of `sizes`."""
    blocks: Floats
    """Each candidate's sum of offsets, or of their outer products, over the features in use."""
    sigma: float
    """The standard deviation of the noise in each number of `blocks`."""
    radius: float
    """The norm to which the offsets were clipped."""


class LloydSearch(Stateful, ABC):
    """A search for clusters in the space of the features, without the constant.

    Args:
        shape: The size of the plan's sums.
        features: The number of features.
    """

    sizes: Floats = saved("sizes")
    """The noisy size of each candidate."""
    is_used: Mask = saved("is_used")
    """Which features some rows have. The others, such as unused indicators, hold only noise."""
    centres: Floats = saved("centres")
    """Each candidate's centre, as (candidates, features)."""

    in_use: int = saved("in_use", 1)
    """How many of the candidates, from the first, are in use."""

    quantile: ClassVar[float]
    """The share of the rows whose offsets are not clipped."""
    candidates_each: ClassVar[int]
    """How many candidates the search may try for each cluster that it must find."""

    def __init__(self, shape: ClusterSearch, features: int) -> None:
        self.count, self.shape = shape.candidates // self.candidates_each, shape
        self.sizes, self.is_used = np.zeros(shape.candidates), np.ones(features, bool)
        self.centres = np.zeros((shape.candidates, features))

    @abstractmethod
    def begin(self, mean: Floats, radius: float, people_over_noise: float) -> None:
        """Place the clusters for the first step.

        Args:
            mean: The noisy mean row.
            radius: The typical distance of a row from it.
            people_over_noise: The number of people, over the noise in each number of a step's sums.
        """

    @abstractmethod
    def step(self, number: int, sums: StepSums) -> None:
        """Move the clusters. After the last step, the first `count` are in order of size.

        Args:
            number: The step's number, counting from 1.
            sums: What the step released.
        """

    @property
    def forms(self) -> Floats:
        """The candidates as the sites take them, with the constant feature last."""
        forms = self._all_forms()
        forms[self.in_use :] = 0
        forms[self.in_use :, 0, -1] = _UNUSED
        return forms

    @abstractmethod
    def _all_forms(self) -> Floats:
        """Return the forms that the candidates would have if all were in use."""

    def _use_as_many_as(self, affordable: float) -> None:
        """Choose the number of candidates, given how many the noise allows with one feature."""
        most = affordable / np.sqrt(self.is_used.sum())
        self.in_use = int(np.clip(most, self.count, self.shape.candidates))

    @property
    def _order_of_size(self) -> Ints:
        """The indices of the final clusters, from the largest to the smallest."""
        return np.argsort(-self.sizes[: self.count], kind="stable")

    def _directions(self, number: int, *shape: int) -> Floats:
        """Return unit vectors that are random, but public and the same on resuming."""
        drawn = (
            np.random.default_rng(number).normal(size=(*shape, len(self.is_used))) * self.is_used
        )
        return np.asarray(drawn / np.linalg.norm(drawn, axis=-1, keepdims=True))


class KMeans(LloydSearch):
    """k-means that begins with up to three times as many centres as it needs, and merges them.

    The spare centres keep it out of most local minima, and let it see a small cluster.

    Args:
        shape: The size of the plan's sums.
        features: The number of features.
    """

    variances: Floats = saved("variances")
    """The variance of the noise in each coordinate of each centre."""

    quantile, candidates_each = 0.6, 3

    def __init__(self, shape: ClusterSearch, features: int) -> None:
        super().__init__(shape, features)
        self.variances = np.zeros(shape.candidates)

    def begin(self, mean: Floats, radius: float, people_over_noise: float) -> None:
        self._use_as_many_as(_MOST_CENTRE_NOISE * people_over_noise)
        self.centres = mean + _SPLIT_STEP * radius * self._directions(0, self.shape.candidates)
        self.variances[:] = radius**2

    def step(self, number: int, sums: StepSums) -> None:
        # The more noise the sizes have, the more of the earlier steps' is kept.
        noise, change = sums.size_sigma**2, ((sums.sizes - self.sizes)[: self.in_use] ** 2).mean()
        memory = min(noise / max(change, 1e-300), _MOST_SIZE_MEMORY) * (number > 1)
        self.sizes = (memory * self.sizes + (1 - memory) * sums.sizes).clip(min=0)
        self._move_centres(sums)
        if number == _SPARE_CENTRE_STEPS and self.in_use > self.count:
            self._merge()
        elif number <= STEPS - _SETTLING_STEPS:
            self._restart_small(number, sums)
        elif number == STEPS:
            self.centres[: self.count] = self.centres[self._order_of_size]

    def _all_forms(self) -> Floats:
        return np.column_stack([2 * self.centres, -(self.centres**2).sum(axis=1)])[:, None]

    def _move_centres(self, sums: StepSums) -> None:
        """Move each centre towards its rows' mean, by less where that move is mostly noise.

        This is a Kalman filter. The part of a move that noise cannot explain counts as a real
        drift of the cluster, so a cluster that has settled averages over its steps.
        """
        scale = sums.radius / np.maximum(self.sizes, max(sums.size_sigma, 1))
        moves, noise = scale[:, None] * sums.blocks * self.is_used, (scale * sums.sigma) ** 2
        drift = (moves**2).sum(axis=1) / self.is_used.sum() - noise
        prior = np.maximum(self.variances, drift)
        gain = prior / np.maximum(prior + noise, 1e-300)
        self.centres = (self.centres + gain[:, None] * moves).clip(-1, 1)
        self.variances = (1 - gain) * prior

    def _merge(self) -> None:
        """Replace the centres by `count` that stand for them, each weighted by its size."""
        from sklearn.cluster import KMeans as WeightedKMeans

        centres, weights = self.centres[: self.in_use], self.sizes[: self.in_use] + 1e-9
        with warnings.catch_warnings(action="ignore"):  # Too few of the centres may differ.
            merged = WeightedKMeans(self.count, n_init=30, random_state=0).fit(
                centres, None, weights
            )
        self.sizes[: self.count] = np.bincount(merged.labels_, weights, self.count)
        self.variances[: self.count] = self.variances[: self.in_use].max()
        self.centres[: self.count], self.in_use = merged.cluster_centers_, self.count

    def _restart_small(self, number: int, sums: StepSums) -> None:
        """Move each centre that has hardly any rows into the largest cluster, to split that."""
        sizes = self.sizes[: self.in_use]
        least = _LEAST_SHARE * sizes.mean()
        steps = _SPLIT_STEP * sums.radius * self._directions(number, self.in_use)
        for small in map(int, np.flatnonzero(sizes < least)):
            large = int(sizes.argmax())
            self.centres[small] = self.centres[large] + steps[small]
            self.centres[large] -= steps[small]
            self.variances[[small, large]] = sums.radius**2
            sizes[[small, large]] = sizes[large] / 2


class KSubspaces(LloydSearch):
    """Finds subspaces through the mean row. Each is the top eigenvectors of its rows' moments.

    The rows are first assigned to lines, and then to up to twice as many subspaces as are needed,
    which are merged. Each of the two avoids local minima that the other does not.

    Args:
        shape: The size of the plan's sums.
        features: The number of features.
    """

    bases: Floats = saved("bases")
    """Each subspace's orthonormal basis, as (candidates, rank, features). Unused vectors are 0."""
    moments: Floats = saved("moments")
    """A running mean of each candidate's second moments."""

    quantile, candidates_each = 0.3, 2

    def __init__(self, shape: ClusterSearch, features: int) -> None:
        super().__init__(shape, features)
        self.bases = np.zeros((shape.candidates, shape.rank, features))
        self.moments = np.zeros((shape.candidates, features, features))

    def begin(self, mean: Floats, radius: float, people_over_noise: float) -> None:
        self._use_as_many_as(_MOST_SUBSPACE_NOISE * people_over_noise / self.shape.rank)
        self.centres[:] = mean
        self.bases[:, 0] = self._directions(0, self.shape.candidates)

    def step(self, number: int, sums: StepSums) -> None:
        self.sizes = sums.sizes.clip(min=0)
        latest = (sums.blocks + sums.blocks.mT) / 2 * np.outer(self.is_used, self.is_used)
        memory = _MOMENTS_MEMORY * (number > 1)
        self.moments = memory * self.moments + (1 - memory) * latest
        while number == _SPARE_SUBSPACE_STEPS and self.in_use > self.count:
            self._merge_most_alike()
        if number == STEPS:
            self.moments[: self.count] = self.moments[self._order_of_size]
        rank = 1 if number < _LINE_STEPS else self.shape.rank
        self.bases[:, :rank] = np.linalg.eigh(self.moments)[1].mT[:, ::-1][:, :rank]

    def _all_forms(self) -> Floats:
        offsets = -(self.bases * self.centres[:, None]).sum(axis=2, keepdims=True)
        return np.pad(np.concatenate([self.bases, offsets], 2), ((0, 0), (1, 0), (0, 0)))

    def _merge_most_alike(self) -> None:
        """Merge the two subspaces whose rows lose the least variance by sharing one."""
        rank = self.shape.rank
        values, vectors = np.linalg.eigh(self.moments[: self.in_use])
        scaled = vectors[:, :, -rank:] * np.sqrt(values[:, None, -rank:].clip(min=0))
        pairs = np.array(list(combinations(range(self.in_use), 2)))
        inner = np.einsum("afr,bfs->abrs", scaled, scaled, optimize=True)
        first, second = pairs.T
        grams = np.block([[inner[a, b] for b in (first, second)] for a in (first, second)])
        kept, gone = pairs[np.linalg.eigvalsh(grams)[:, :rank].sum(axis=1).argmin()]
        self.in_use -= 1
        self.moments[kept] += self.moments[gone]
        self.moments[gone] = self.moments[self.in_use]
