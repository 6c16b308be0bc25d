"""A histogram of each number, between edges that the coordinator chooses."""

import math

import numpy as np

from flower_raco import exact
from flower_raco.arrays import Placed
from flower_raco.statistics.base import Dimensions
from flower_raco.statistics.micro_batch import MicroBatch
from flower_raco.statistics.of_columns import OfColumns, numbers_in, numbers_of

EDGES = 63
"""The edges of one number's bins. Four rounds of so many can close in on a millionth of a range."""


def even_edges(numbers: int) -> Placed:
    return np.tile(np.linspace(-1, 1, EDGES), (numbers, 1))


class Bins(OfColumns):
    """For each number that it has, a row adds its weight to the bin of how many edges lie below.

    That is one bin whatever the edges are, and takes the same work. With N numbers, one person so
    moves the sum by at most sqrt(N) in L2 norm.
    """

    title = "histograms of the numbers"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return len(numbers_of(dimensions.strata.schema)), EDGES + 1

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(self.shape(dimensions)[0])

    def require_fit(self, dimensions: Dimensions) -> None:
        super().require_fit(dimensions)
        if not self.shape(dimensions)[0]:
            raise ValueError("a table without numbers has no bins")

    def sum(self, rows: MicroBatch) -> Placed:
        xp, (features, are_filled), edges = rows.xp, numbers_in(rows), rows.broadcast.edges
        edges = even_edges(len(features)) if edges is None else edges
        portions = exact.portions(rows.weights)

        def counts(at: int) -> Placed:
            own = xp.asarray(edges[at].copy(), device=features.device)
            below = (features[at] > own[:, None]).sum(0)
            return xp.bincount(below, portions * are_filled[at], EDGES + 1)

        return xp.stack([counts(at) for at in range(len(features))])
