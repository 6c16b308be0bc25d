"""Statistics that count people: by stratum, by prediction and by score.

A stratum is a combination of label and groups, and a partition is one way of dividing the records
into strata. A record is counted once in each partition, scaled by that partition's weight. In the
sensitivities below, P is the sum of the partitions' squared weights.
"""

import math

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray
from flower_raco.core.gradients import loss
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch, count_predictions, count_sizes


class Sizes(Statistic):
    """The number of people in each stratum (combination of label and groups).

    A row adds its weight to one stratum of each partition (way of dividing the rows into strata).
    The L2 sensitivity is therefore sqrt(P), where P is the sum of the partitions' squared weights.
    """

    title = "counts by label and group"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.count,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        weights = exact.weights_in_units(rows.by_partition(rows.weights))
        return count_sizes(rows.located, weights, rows.strata.count)


class PredictionCounts(Statistic):
    """The number of people predicted as each class in each stratum, centred over the classes.

    A stratum is a combination of label and groups, and a row is in one stratum of each partition.
    With K classes, a row adds its weight to its predicted class, and subtracts 1/K of its weight
    from every class. The L2 sensitivity is therefore sqrt(P (1 - 1/K)), where P is the sum of the
    partitions' squared weights. Without centring it would be sqrt(P). The coordinator undoes the
    centring with the strata's sizes.
    """

    title = "histogram of predictions"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights * (1 - 1 / dimensions.strata.shape[1]))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        shape, classes = rows.strata.shape, rows.strata.shape[1]
        portions = exact.weights_in_units(rows.by_partition(rows.predicted_weights), classes)
        counts = count_predictions(rows.located, loss.predictions(rows.logits), portions, shape)
        return classes * counts - counts.sum(1)[:, None]


class CorrectMinusWrong(Statistic):
    """Half the difference between the correct and the wrong predictions in each stratum.

    A stratum is a combination of label and groups, and a row is in one stratum of each partition. A
    row adds half its weight if its prediction is correct, and otherwise subtracts as much. A
    person's weights add up to at most 1, so the person changes each partition by at most 1/2 in L1
    norm. The L2 sensitivity is therefore sqrt(P) / 2, where P is the sum of the partitions' squared
    weights. With many classes, that is about half the sensitivity of `PredictionCounts`, which also
    tells which mistake was made.
    """

    title = "correct minus wrong predictions"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return (dimensions.strata.count,)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights) / 2

    def sum(self, rows: MicroBatch) -> DeviceArray:
        halves = exact.weights_in_units(rows.by_partition(rows.predicted_weights), 2)
        signed = rows.xp.where(loss.predictions(rows.logits) == rows.labels, halves, -halves)
        return count_sizes(rows.located, signed, rows.strata.count)


_POSITIVE_EDGES = np.array([0.5, 1.25, 2, 2.75, 3.5, 4.5, 6, 8])
STANDARD_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES])
"""The default bin edges of the histogram of scores.

A score is the log-odds of a predicted probability. The bins are wider where a model is confident.
"""
BINS = len(STANDARD_EDGES) + 1
"""The number of bins in the histogram of scores."""
MAX_FULL_ROWS = 5
"""How many of a person's rows with one label get full weight in the histogram of scores.

If the person has more, those rows share the weight of this many.

A higher limit reduces bias, since a calibrated probability refers to a row, and people with many
rows often differ from the others. But the noise, measured in rows, grows in proportion to the
limit.
"""

SCORE_EDGES = Argument(
    "score_edges",
    STANDARD_EDGES,
    is_positive=False,
    shape=lambda dimensions: STANDARD_EDGES.shape if dimensions.strata.schema.classes else None,
)
"""The bin edges of the histogram of scores, as log-odds."""


class Scores(Statistic):
    """Two histograms of each class's scores: for the rows with that label, and for the others.

    A score is the log-odds of a predicted probability. A person may have a rows with the label and
    b rows without it, which go to different histograms. Each of the person's rows weighs at most 1
    / sqrt(a^2 + b^2). With L logits, the L2 sensitivity is therefore sqrt(L).

    A row's bin is the number of edges that its score exceeds. That is exactly one bin whatever the
    edges are, even if they are equal or out of order.
    """

    title = "histogram of scores by label"
    arguments = (SCORE_EDGES,)

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.outputs, 2, BINS

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.outputs)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        schema, probabilities = rows.strata.schema, loss.probabilities(rows.logits)
        weights = rows.weights_by_label.clip(max=row_weight(schema.person))
        terms = exact.truncate(weights * (rows.predicted_weights > 0), exact.BITS)
        thresholds = loss.tempered_softmax(SCORE_EDGES.value_in(rows)[None])[0].tolist()
        counts = []
        for label in range(len(probabilities))[-schema.outputs :]:
            bins = sum(probabilities[label] > threshold for threshold in thresholds)
            counts.append(rows.xp.bincount(bins + BINS * (rows.labels == label), terms, 2 * BINS))
        return rows.xp.stack(counts).reshape(-1, 2, BINS)


def row_weight(person: str | None) -> float:
    """Return the full weight of a row in the histogram of scores (`Scores`).

    A row may weigh less if its person has over `MAX_FULL_ROWS` rows.

    Args:
        person: The column that identifies a person, or None if each row is one person.
    """
    return 1 / MAX_FULL_ROWS if person else 1.0
