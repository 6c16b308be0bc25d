"""The sums with which a query finds clusters.

The request holds the clusters' forms, by which each row picks one cluster, and a centre for each.
A row then adds a bounded term to its own cluster's block, and nothing to any other. So no
sensitivity depends on the number of clusters, or on anything in the request.

A row's *offset* is its features less its cluster's centre, clipped to the request's radius and
divided by it. Its norm is therefore at most 1.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, sums_by_index
from flower_raco.core.records.clusters import chunks_of, nearest_clusters
from flower_raco.core.spec.clusters import MAX_CLUSTERED_WIDTH, ClusterSearch
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch

MAX_CLUSTER_MOMENTS = 2**23
"""The most numbers in the second moments of all clusters together, which is 67 MB in a reply."""
DISTANCE_BINS = 24
"""The bins of distances from a centre. Each edge is sqrt(2) times the one before."""


def forms_shape(schema: Schema) -> tuple[int, int, int] | None:
    """Return the shape of the clusters in a request, or None unless the plan looks for clusters.

    Args:
        schema: The plan's schema.
    """
    search = schema.cluster_search
    return (search.candidates, 1 + search.rank, schema.width) if search else None


def _centres_shape(schema: Schema) -> tuple[int, int] | None:
    search = schema.cluster_search
    return (search.candidates, schema.width) if search else None


FORMS = Argument("cluster_forms", None, False, lambda each: forms_shape(each.strata.schema))
"""The clusters. By default, every row is in the first."""
CENTRES = Argument("cluster_centres", None, False, lambda each: _centres_shape(each.strata.schema))
"""The point from which the offsets of each cluster's rows are taken. By default, the origin."""
CLUSTER_RADIUS = Argument("cluster_radius", 1.0)
"""The norm to which offsets are clipped."""


def distance_edges(schema: Schema) -> list[float]:
    """Return the inner edges of the bins of distances. The last is the most that two rows differ.

    Args:
        schema: The query's schema.
    """
    return [2 * schema.radius * 2 ** (-step / 2) for step in reversed(range(DISTANCE_BINS - 1))]


class _ClusterStatistic(Statistic):
    """A sum to which a row adds its weight times a term whose norm is at most 1."""

    arguments: ClassVar[tuple[Argument, ...]] = (FORMS,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return 1.0

    def require_fit(self, dimensions: Dimensions) -> None:
        schema = dimensions.strata.schema
        if not schema.cluster_search or dimensions.network or schema.interactions or schema.input:
            raise ValueError(f"only a search for clusters can release the {self.title}")
        if schema.width > MAX_CLUSTERED_WIDTH:
            raise ValueError(
                f"the columns encode to {schema.width:,} features, and clusters can have at most "
                f"{MAX_CLUSTERED_WIDTH:,}; declare fewer categories"
            )


def _search(schema: Schema) -> ClusterSearch:
    assert schema.cluster_search
    return schema.cluster_search


def _clusters_of(rows: MicroBatch) -> DeviceArray:
    """Return the index of each row's cluster."""
    forms = FORMS.value_in(rows)
    zeros = np.zeros(forms_shape(rows.strata.schema) or ())
    return nearest_clusters(rows.features, zeros if forms is None else forms)


def _differences(rows: MicroBatch) -> Iterator[tuple[DeviceArray, DeviceArray, DeviceArray]]:
    """Yield some rows at a time: their clusters, weights, and features less their centres."""
    schema, clusters, centres = rows.strata.schema, _clusters_of(rows), CENTRES.value_in(rows)
    centres = np.zeros(_centres_shape(schema) or ()) if centres is None else np.array(centres)
    centres = rows.xp.asarray(centres, device=clusters.device)
    for chunk in chunks_of(len(clusters), schema.width):
        own = clusters[chunk]
        yield own, rows.weights[chunk], rows.features[chunk].dense() - centres[own]


def _blocks(rows: MicroBatch, *shape: int) -> DeviceArray:
    """Return zeros, with a block of the given shape for each cluster."""
    count, weights = _search(rows.strata.schema).candidates, rows.weights
    return rows.xp.zeros((count, *shape), dtype=weights.dtype, device=weights.device)


def _offsets_by_cluster(rows: MicroBatch, root: bool) -> Iterator[tuple[int, DeviceArray]]:
    """Yield a cluster with some of its rows' offsets, times their weights and in fixed point.

    With `root`, the weights' roots and half of the bits are used, as a product of two needs.
    """
    for clusters, weights, differences in _differences(rows):
        lengths = exact.lengths(differences.T).clip(min=CLUSTER_RADIUS.value_in(rows))
        factors = (rows.xp.sqrt(weights) if root else weights) / lengths
        terms = exact.truncate(differences, exact.BITS // (1 + root), factors[:, None])
        # Skipping the empty clusters would let the rows decide how long a round takes.
        for cluster in range(_search(rows.strata.schema).candidates):
            yield cluster, terms[clusters == cluster]


class ClusterSizes(_ClusterStatistic):
    """The weight of each cluster's rows. A row adds its weight to one number."""

    title = "sizes of the clusters"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (_search(dimensions.strata.schema).candidates,)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        count = _search(rows.strata.schema).candidates
        return sums_by_index(_clusters_of(rows), exact.weights_in_units(rows.weights), count)


class ClusterLabels(_ClusterStatistic):
    """The weight of each cluster's rows of each class. A row adds its weight to one number."""

    title = "classes within each cluster"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        schema = dimensions.strata.schema
        return _search(schema).candidates, len(schema.classes)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        schema, weights = rows.strata.schema, exact.weights_in_units(rows.weights)
        shape = _search(schema).candidates, len(schema.classes)
        cells = _clusters_of(rows) * shape[1] + rows.labels
        return sums_by_index(cells, weights, math.prod(shape)).reshape(shape)


class ClusterSums(_ClusterStatistic):
    """The sum of the offsets of each cluster's rows."""

    title = "mean of each cluster"
    arguments = FORMS, CENTRES, CLUSTER_RADIUS

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return _search(dimensions.strata.schema).candidates, dimensions.width

    def sum(self, rows: MicroBatch) -> DeviceArray:
        total = _blocks(rows, rows.strata.schema.width)
        for cluster, terms in _offsets_by_cluster(rows, root=False):
            total[cluster] += terms.sum(0)
        return total


class ClusterMoments(_ClusterStatistic):
    """The sum of z z^T over the offsets z of each cluster's rows. The norm of z z^T is |z|^2."""

    title = "second moments of each cluster"
    arguments = FORMS, CENTRES, CLUSTER_RADIUS

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return _search(dimensions.strata.schema).candidates, dimensions.width, dimensions.width

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        if (size := math.prod(self.shape(dimensions))) > MAX_CLUSTER_MOMENTS:
            raise ValueError(
                f"the clusters' subspaces need {size:,} numbers, and the limit is "
                f"{MAX_CLUSTER_MOMENTS:,}; ask for fewer clusters, or leave out the rank"
            )

    def sum(self, rows: MicroBatch) -> DeviceArray:
        width = rows.strata.schema.width
        total = _blocks(rows, width, width)
        for cluster, terms in _offsets_by_cluster(rows, root=True):
            total[cluster] += terms.T @ terms
        return total


class ClusterDistances(_ClusterStatistic):
    """A histogram of the rows' distances from their centres. A row adds its weight to one bin."""

    title = "distances from the clusters' centres"
    arguments = FORMS, CENTRES

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (DISTANCE_BINS,)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        edges, weights = distance_edges(rows.strata.schema), rows.weights
        total = rows.xp.zeros(DISTANCE_BINS, dtype=weights.dtype, device=weights.device)
        for clusters, own_weights, differences in _differences(rows):
            lengths = exact.lengths(differences.T)
            bins = sum(((lengths > edge) for edge in edges), 0 * clusters)
            total += sums_by_index(bins, exact.weights_in_units(own_weights), DISTANCE_BINS)
        return total
