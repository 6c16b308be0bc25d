"""How many people are in each stratum."""

import math

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Placed
from flower_raco.core.gradients import loss
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch, count_predictions, count_sizes


class Sizes(Statistic):
    """A row adds its weight to its stratum in each partition.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. One
    person so moves the sum by at most sqrt(P) in L2 norm.
    """

    title = "cell sizes"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.count,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights)

    def sum(self, rows: MicroBatch) -> Placed:
        portions = exact.portions(rows.by_partition(rows.weights))
        return count_sizes(rows.located, portions, rows.strata.count)


class PredictionCounts(Statistic):
    """A row adds its weight to its predicted class, less an equal portion of it to every class.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. With K
    classes, one person so moves the sum by at most sqrt(P (1 - 1/K)) in L2 norm. Centring lowers
    that sensitivity. The server gets the portions back from the strata's sizes.
    """

    title = "histogram of predictions"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights * (1 - 1 / dimensions.strata.shape[1]))

    def sum(self, rows: MicroBatch) -> Placed:
        _, classes = shape = rows.strata.shape
        portions = exact.portions(rows.by_partition(rows.predicted_weights), classes)
        counts = count_predictions(rows.located, loss.predictions(rows.logits), portions, shape)
        return classes * counts - counts.sum(1)[:, None]


class Hits(Statistic):
    """A row adds half its weight to its stratum if its prediction is right, or else takes it off.

    That is scaled by each partition's weight, and P is the sum of those weights' squares. A
    person's weights add up to at most 1, so they move each partition by at most 1/2 in L1 norm, and
    the sum by at most sqrt(P) / 2 in L2 norm. With many classes, that is about half the sensitivity
    of the histogram of predictions, which also tells which mistake was made.
    """

    title = "right less wrong predictions"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.count,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights) / 2

    def sum(self, rows: MicroBatch) -> Placed:
        halves = exact.portions(rows.by_partition(rows.predicted_weights), 2)
        is_right = loss.predictions(rows.logits) == rows.labels
        signed = rows.xp.where(is_right, halves, -halves)
        return count_sizes(rows.located, signed, rows.strata.count)


_ABOVE_ZERO = np.array([0.5, 1.25, 2, 2.75, 3.5, 4.5, 6, 8])
STANDARD_EDGES = np.concatenate([-_ABOVE_ZERO[::-1], [0], _ABOVE_ZERO])
"""The scores at which one bin ends and the next begins, unless a broadcast has its own.

A score is a probability's log-odds. The bins widen where a model is sure.
"""
BINS = len(STANDARD_EDGES) + 1
ROWS_OF_A_PERSON = 5
"""How many of one person's rows with the same label count in full. Any more share their weight.

A risk is that of a row, and people with many rows are seldom like the others. But the noise,
counted in rows, grows in line with this number.
"""


SCORE_EDGES = Argument(
    "score_edges",
    STANDARD_EDGES,
    is_positive=False,
    shape=lambda dimensions: STANDARD_EDGES.shape if dimensions.strata.schema.classes else None,
)
"""The scores at which one bin ends and the next begins."""


class Scores(Statistic):
    """For each class that has a logit, a row adds to one bin, by whether that class is its label.

    A person has some rows with the label and some without, which never share a bin. Each row weighs
    at most 1 over the L2 norm of those two counts. With L logits, the person so moves the sum by at
    most sqrt(L) in L2 norm.

    A row's bin is the number of edges that its score exceeds. That is one of the bins whatever the
    edges are, also if they are out of order or equal.
    """

    title = "histogram of scores by label"
    arguments = (SCORE_EDGES,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.outputs, 2, BINS

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.outputs)

    def sum(self, rows: MicroBatch) -> Placed:
        schema, probabilities = rows.strata.schema, loss.probabilities(rows.logits)
        weights = rows.weights_by_label.clip(max=row_weight(schema.person))
        terms = exact.cut(weights * (rows.predicted_weights > 0), exact.BITS)
        edges = SCORE_EDGES.value_in(rows)
        thresholds = loss.shares(edges[None])[0].tolist()

        def counts_for(label: int) -> Placed:
            bins = sum(probabilities[label] > threshold for threshold in thresholds)
            return rows.xp.bincount(bins + BINS * (rows.labels == label), terms, 2 * BINS)

        scored = range(len(probabilities))[-schema.outputs :]
        return rows.xp.stack([counts_for(label).reshape(2, BINS) for label in scored])


def row_weight(person: str | None) -> float:
    """What a row counts for, unless its person has more than `ROWS_OF_A_PERSON`."""
    return 1 / ROWS_OF_A_PERSON if person else 1.0
