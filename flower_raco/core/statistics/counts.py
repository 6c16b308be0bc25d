"""Statistics that count people: by stratum, by prediction and by score.

A stratum is a combination of label and groups, and a partition is one way of dividing the records
into strata. A record is counted once in each partition, scaled by that partition's weight. In the
sensitivities below, P is the sum of the partitions' squared weights.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, sums_by_index
from flower_raco.core.gradients import loss
from flower_raco.core.statistics.base import Argument, Dimensions, Statistic
from flower_raco.core.statistics.micro_batch import MicroBatch, count_predictions, count_sizes


class Sizes(Statistic):
    """The number of people in each stratum (combination of label and groups).

    A row adds its weight to one stratum of each partition (way of dividing the rows into strata).
    The L2 sensitivity is therefore sqrt(P), where P is the sum of the partitions' squared weights.
    """

    title = "counts by label and group"
    needs_features = False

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
    needs_features = False

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.strata.shape

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.squared_weights * (1 - 1 / dimensions.strata.shape[1]))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        shape, classes = rows.strata.shape, rows.strata.shape[1]
        portions = exact.weights_in_units(rows.by_partition(rows.predicted_weights), classes)
        counts = count_predictions(rows.located, rows.predictions, portions, shape)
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
        signed = rows.xp.where(rows.predictions == rows.labels, halves, -halves)
        return count_sizes(rows.located, signed, rows.strata.count)


_POSITIVE_EDGES = np.array([0.5, 1.25, 2, 2.75, 3.5, 4.5, 6, 8])
STANDARD_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES])
"""The default bin edges of the histogram of scores.

A score is the log-odds of a predicted probability. The bins are wider where a model is confident.
"""
BINS = len(STANDARD_EDGES) + 1
"""The number of bins in the histogram of scores."""
MAX_FULL_ROWS = 5
"""How many of a person's rows get full weight in the histogram of scores.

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

    A score is the log-odds of a predicted probability. A person's rows weigh at most 1 in all, so
    with L logits the L2 sensitivity is sqrt(L). A weight that depended on the person's labels could
    be larger, but would bias the probabilities and the AUC.

    A row's bin is the number of edges that its score exceeds. That is exactly one bin whatever the
    edges are, even if they are equal or out of order.
    """

    title = "histogram of scores by label"
    arguments = (SCORE_EDGES,)
    needs_features = False

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        return dimensions.outputs, 2, BINS

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(dimensions.outputs)

    def sum(self, rows: MicroBatch) -> DeviceArray:
        terms = exact.truncate(_score_weights(rows), exact.BITS)
        counts = [sums_by_index(each.indices, terms, 2 * BINS) for each in _binned(rows)]
        return rows.xp.stack(counts).reshape(-1, 2, BINS)


class GroupScores(Scores):
    """The histograms of `Scores` for each category of each of the table's group columns.

    Each column has one more category, for empty and undeclared cells. A row is in one category of
    each column, so with G columns and L logits, the L2 sensitivity is sqrt(G L).
    """

    title = "histogram of scores by label and group"

    def shape(self, dimensions: Dimensions) -> tuple[int, ...]:
        groups = sum(len(each) + 1 for each in dimensions.strata.group_columns.values())
        return groups, *super().shape(dimensions)

    def sensitivity(self, dimensions: Dimensions) -> float:
        return math.sqrt(len(dimensions.strata.group_columns) * dimensions.outputs)

    def require_fit(self, dimensions: Dimensions) -> None:
        if not dimensions.strata.group_columns:
            raise ValueError("scores by group need a constraint with a group column")
        self.require_small(math.prod(self.shape(dimensions)))

    def sum(self, rows: MicroBatch) -> DeviceArray:
        terms, binned = exact.truncate(_score_weights(rows), exact.BITS), list(_binned(rows))
        blocks = []
        for codes, categories in zip(rows.groups, rows.strata.group_columns.values(), strict=True):
            starts, size = 2 * BINS * codes, 2 * BINS * (len(categories) + 1)
            counts = [sums_by_index(starts + each.indices, terms, size) for each in binned]
            blocks.append(rows.xp.stack([each.reshape(-1, 2, BINS) for each in counts], 1))
        return rows.xp.concatenate(blocks)


class ScorePositions(Scores):
    """For each count of `Scores`, the sum of where its rows' probabilities lie within their bin.

    A position runs from -1/2 at the bin's lower edge to 1/2 at its upper edge, and is clamped to
    that range whatever the edges are. A row adds its position times its weight in `Scores`, so the
    L2 sensitivity is half of that of `Scores`. The two sums give each bin's mean probability.
    """

    title = "positions of the scores within their bins"

    def sensitivity(self, dimensions: Dimensions) -> float:
        return super().sensitivity(dimensions) / 2

    def sum(self, rows: MicroBatch) -> DeviceArray:
        xp, weights, sums = rows.xp, _score_weights(rows), []
        ends = xp.asarray([0.0, *_thresholds(rows), 1.0], dtype=xp.float64, device=weights.device)
        for probabilities, indices in _binned(rows):
            low, high = ends[indices % BINS], ends[indices % BINS + 1]
            positions = xp.nan_to_num((probabilities - low) / (high - low)).clip(0, 1) - 0.5
            sums.append(
                sums_by_index(indices, exact.truncate(positions * weights, exact.BITS), 2 * BINS)
            )
        return xp.stack(sums).reshape(-1, 2, BINS)


class _Binned(NamedTuple):
    """One class's probability for each row, and the row's index in that class's two histograms."""

    probabilities: DeviceArray
    indices: DeviceArray


def _binned(rows: MicroBatch) -> Iterator[_Binned]:
    """Place the rows in the histograms of each class that has a score."""
    probabilities, thresholds = loss.probabilities(rows.logits), _thresholds(rows)
    for label in range(len(probabilities))[-rows.strata.schema.outputs :]:
        bins = sum(probabilities[label] > threshold for threshold in thresholds)
        yield _Binned(probabilities[label], bins + BINS * (rows.labels == label))


def _thresholds(rows: MicroBatch) -> list[float]:
    """Return the request's bin edges as probabilities."""
    thresholds: list[float] = loss.tempered_softmax(SCORE_EDGES.value_in(rows)[None])[0].tolist()
    return thresholds


def _score_weights(rows: MicroBatch) -> DeviceArray:
    """Return each row's weight in a histogram of scores, or 0 if its logits are not finite."""
    full = row_weight(rows.strata.schema.person) * rows.scaled_weights
    return rows.xp.minimum(rows.predicted_weights, full)


def row_weight(person: str | None) -> float:
    """Return the full weight of a row in the histogram of scores (`Scores`).

    A row may weigh less if its person has over `MAX_FULL_ROWS` rows.

    Args:
        person: The column that identifies a person, or None if each row is one person.
    """
    return 1 / MAX_FULL_ROWS if person else 1.0
