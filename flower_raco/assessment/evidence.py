"""The score histogram of a private evaluation: where to put its bins, and how to read its counts.

For each class, the histogram counts the positive rows (those with that label) and the negative rows
in each bin of the class's score (the model's log-odds for it). Before the counts are released,
`edges_for` moves the bins to where positives and negatives overlap. All classes share the edges,
since their counts are pooled to fit a first calibration curve.

The evaluation also releases a confusion matrix, which has a larger share of the budget and only a
few entries where the histogram has dozens. On a small table, only that matrix shows how common a
class is. `Evidence` therefore treats both releases as noisy linear measurements of one histogram.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.gradients.decisions import decides_by_costs
from flower_raco.core.spec.strata import Partition, Strata
from flower_raco.core.statistics.counts import BINS, STANDARD_EDGES

_STANDARD_WIDTH = 0.75
"""The width of most of the bins between the `STANDARD_EDGES`."""
_WIDTH_AT_NOISE_LEVEL = 3.0
"""The bin width, in standard deviations of the scores, for a class no larger than a count's noise.

The width shrinks with the cube root of class size over noise, as in the usual histogram rules.
"""
_NARROWEST, _WIDEST = 0.4, 1.2
"""Limits on a bin's width, in standard deviations of the scores.

Narrower bins miss the tails, and wider ones hide how the class's probability changes with score.
"""
_USUAL_STD = 2.0
"""Above this standard deviation of the scores, the classes overlap in ever fewer of the rows."""
_BINS_AMONG_CLASSES = 8
"""The most bins between the centres of two classes. The other bins cover the scores beyond."""
_MIN_STRETCH = 0.1
"""A floor on the factor that scales the standard bin edges.

It lets the bins still cover a near-constant model whose estimated mean score is off.
"""
_MAX_STRETCH, _MAX_CENTRE = 2.75, 12.0
"""Limits on scaling and shifting the standard bin edges.

They keep every edge below a score (log-odds) of 36, at which a probability rounds to 1.
"""
_STANDARD_REACH = 5.0
"""The standard edges are stretched if a class's share has log-odds beyond plus or minus this."""
_MIN_SIZE_IN_SIGMAS = 3.0
"""When placing bins, a class's size is taken to be at least this multiple of a count's noise."""
_QUANTILES = scipy.special.ndtr(np.linspace(-2, 2, BINS - 1))
"""The ranks at which `edges_from_histogram` cuts. Bins hold 2% of the rows at the ends, to 10%."""
_SHARE_EVERYWHERE = 0.02
"""The share of the rows that is spread evenly over a rough histogram, in case noise hid them."""
_MIN_NOISE = 0.5
"""A floor on a count's standard deviation, which keeps empty bins usable when the noise is off."""
_DETECTION_SIGMAS = 2.0
"""A number of rows is distinguishable from zero if it exceeds this many standard deviations."""
_PEOPLE_AGAINST_ROWS = 0.5
"""The typical difference in log-odds between a class's share of rows and its share of people.

The two can differ when a person has several rows.
"""


def edges_for(sizes: Floats, sigma: float, moments: tuple[Floats, Floats] | None) -> Floats:
    """Choose the bin edges for a noisy histogram of a model's scores (log-odds).

    Args:
        sizes: The approximate number of rows in each class. The numbers may be noisy.
        sigma: The standard deviation of the noise in a count.
        moments: The mean and the standard deviation of each class's score. If they are None, the
            standard edges are used, and stretched if a class is too rare for them.

    Returns:
        Increasing edges. One of them is 0, the decision threshold.
    """
    sizes = sizes.clip(min=max(_MIN_SIZE_IN_SIGMAS * sigma, 1.0))
    positives = sizes[1:] if len(sizes) == 2 else sizes
    shares = positives / sizes.sum()
    if moments is None or not np.isfinite(moments).all():
        return _moved_edges(
            0.0, max(np.abs(scipy.special.logit(shares)).max() / _STANDARD_REACH, 1.0)
        )
    means, stds = moments
    # If scores are normal and calibrated, the positives' mean is one variance above the negatives'.
    gaps = stds * np.minimum(stds, _USUAL_STD)
    centres = means + (0.5 - shares) * gaps
    minority = np.median(np.minimum(positives, sizes.sum() - positives))
    in_stds = np.clip(_WIDTH_AT_NOISE_LEVEL * np.cbrt(sigma / minority), _NARROWEST, _WIDEST)
    width = max(in_stds * np.sqrt(gaps.mean()), np.ptp(centres) / _BINS_AMONG_CLASSES)
    return _moved_edges(centres.mean(), width / _STANDARD_WIDTH)


def edges_from_histogram(counts: Floats, sigma: float, edges: Floats) -> Floats:
    """Choose new bin edges at the quantiles of a first, rough histogram of the same scores.

    The positive and the negative rows weigh the same, so that a rare class gets its share of bins.

    Args:
        counts: The rough histogram's noisy counts, as (classes, 2, bins).
        sigma: The standard deviation of the noise in a count.
        edges: The rough histogram's edges.

    Returns:
        Increasing edges. One of them is 0, the decision threshold.
    """
    rows = np.where(counts > _DETECTION_SIGMAS * sigma, counts, 0).reshape(-1, BINS)
    rows = rows[rows.any(axis=1)]
    if not len(rows):
        return edges
    shares = np.mean(rows / rows.sum(axis=1, keepdims=True), axis=0)
    ends = _bin_ends(edges)
    everywhere = np.diff(ends) / np.ptp(ends)
    mixed = (1 - _SHARE_EVERYWHERE) * shares + _SHARE_EVERYWHERE * everywhere
    chosen: Floats = np.interp(_QUANTILES, np.append(0, mixed.cumsum()), ends)
    chosen[np.abs(chosen).argmin()] = 0.0
    return chosen


def _moved_edges(centre: float, stretch: float) -> Floats:
    """Stretch and shift the standard edges, and then move the edge nearest to 0 onto 0."""
    edges: Floats = STANDARD_EDGES * np.clip(stretch, _MIN_STRETCH, _MAX_STRETCH)
    edges += np.clip(centre, -_MAX_CENTRE, _MAX_CENTRE)
    edges[np.abs(edges).argmin()] = 0.0
    return edges


def bin_centres(edges: Floats) -> Floats:
    """Return each bin's centre. The two unbounded end bins are given their neighbours' widths.

    Args:
        edges: The increasing scores between the bins.
    """
    ends = _bin_ends(edges)
    centres: Floats = (ends[1:] + ends[:-1]) / 2
    return centres


def _bin_ends(edges: Floats) -> Floats:
    """Return the edges, with an end for each of the two unbounded bins."""
    return np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])


class Outcomes(NamedTuple):
    """A private evaluation's counts by label and prediction, which give its confusion matrix."""

    histogram: NoisyHistogram
    """The noisy counts of predictions in each stratum."""
    strata: Strata
    """The combinations of label and groups that `histogram` counts."""
    group: tuple[str, int] | None = None
    """A group column and the index of one category, if only that group's records are meant."""

    def own_counts(self) -> tuple[Partition, Ints, NoisyHistogram]:
        """Return a partition by label, the indices in it of the strata meant, and their counts."""
        columns = self.group[:1] if self.group else ()
        partition = self.strata.partition_for([self.strata.schema.label, *columns])
        strata = np.arange(partition.span.stop - partition.span.start)
        if self.group:
            strata = strata[partition.codes(self.group[0]) == self.group[1]]
        return partition, strata, self.histogram.within(partition.span.start + strata)

    @property
    def unit(self) -> float:
        """The weighted count that stands for one row in a histogram of scores. 1 without weights.

        Each label's rows have their own effective number, so this is the largest of their units.
        """
        partition, strata, counts = self.own_counts()
        if not counts.weighting:
            return 1.0
        labels = partition.codes(partition.label)[strata]
        of_label = np.unique(labels)[:, None, None] == labels[:, None] + np.zeros_like(counts.mass)
        return float(counts.weighting.units_of(of_label.astype(np.float64)).max()) or 1.0


class Totals(NamedTuple):
    """Separately released noisy sums that are linear in the counts of a class's score histogram.

    The entries of the confusion matrix are an example. The counts are flattened into one vector.
    """

    weights: Floats
    """The weight of each count in each sum, as (sums, counts)."""
    values: Floats
    """The noisy value of each sum."""
    covariance: Floats
    """The covariance of the noise in `values`."""
    weight_errors: Floats
    """The uncertainty in `weights`, as (independent errors, sums, counts)."""


_NO_TOTALS = Totals(
    np.zeros((0, 2 * BINS)), np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0, 2 * BINS))
)


@dataclass(frozen=True, eq=False)
class Evidence:
    """The noisy histogram of one class's scores (log-odds), and other noisy sums of the same rows.

    Attributes:
        counts: The noisy counts of negative and of positive rows, as (2, bins).
        sigma: The standard deviation of the noise in a count.
        edges: The increasing scores between the bins. One of them is 0.
        totals: Any other released sums over the same rows.
    """

    counts: Floats
    sigma: float
    edges: Floats
    totals: Totals = _NO_TOTALS

    @property
    def values(self) -> Floats:
        """All noisy measurements: the histogram's flattened counts, then the sums in `totals`."""
        return np.append(self.counts, self.totals.values)

    @cached_property
    def design(self) -> Floats:
        """The matrix that maps the true flattened counts to the noiseless `values`."""
        return np.vstack([np.eye(2 * BINS), self.totals.weights])

    def whitener(self, expected: Floats, slack: float = 0.0) -> Floats:
        """Return the matrix that makes the errors of `values` uncorrelated, with unit variance.

        Args:
            expected: The expected counts, which determine the sampling error.
            slack: An extra error in every count, as a share of all the rows with its label.
        """
        variances = expected + (slack * expected.sum(axis=1, keepdims=True)) ** 2
        sampling = (self.design * variances.ravel()) @ self.design.T
        root = np.linalg.cholesky(self._covariance(expected) + sampling)
        whitener: Floats = scipy.linalg.solve_triangular(root, np.eye(len(root)), lower=True)
        return whitener

    @cached_property
    def reconciled(self) -> Floats:
        """The histogram's counts, adjusted by least squares to agree with the other noisy sums.

        Some may be negative.
        """
        counts: Floats = self._reconciler @ self.values
        return counts.reshape(2, BINS)

    @property
    def reconciled_covariance(self) -> Floats:
        """The covariance of the noise in the flattened `reconciled` counts."""
        return self._reconciler @ self._covariance(self.counts.clip(min=0)) @ self._reconciler.T

    @property
    def is_detectable(self) -> bool:
        """Whether the numbers of positive and of negative rows both stand out from the noise."""
        variances = np.diag(self.reconciled_covariance.reshape(2, BINS, 2, BINS).sum(axis=(1, 3)))
        noise = np.sqrt(variances) if self.sigma else 0
        threshold = np.maximum(_DETECTION_SIGMAS * noise, _MIN_NOISE)
        return bool((self.reconciled.sum(axis=1) > threshold).all())

    @cached_property
    def _reconciler(self) -> Floats:
        """The generalised least-squares estimator, which maps `values` to counts."""
        weighted = np.linalg.solve(self._covariance(self.counts.clip(min=0)), self.design).T
        return np.linalg.solve(weighted @ self.design, weighted)

    def _covariance(self, expected: Floats) -> Floats:
        """Return the covariance of the errors in `values`, not counting sampling error."""
        errors = self.totals.weight_errors @ expected.ravel()
        of_totals = self.totals.covariance + errors.T @ errors
        covariance: Floats = scipy.linalg.block_diag(self.sigma**2 * np.eye(2 * BINS), of_totals)
        return covariance + _MIN_NOISE**2 * np.eye(len(covariance))


def evidence_of(
    released: Floats,
    sigma: float,
    edges: Floats,
    outcomes: Outcomes | None,
    unit: float | None = None,
) -> list[Evidence]:
    """Return each class's noisy score histogram, with its confusion counts if those are given.

    Weighted counts are converted to effective numbers of rows, whose variance equals their mean.

    Args:
        released: The noisy counts of negative and of positive rows, as (classes, 2, bins). A binary
            model has only its positive class.
        sigma: The standard deviation of the noise in a count.
        edges: The scores between the bins.
        outcomes: The same evaluation's counts by label and prediction, if it has them.
        unit: The weighted count that stands for one row, in place of `outcomes.unit`.
    """
    if outcomes is None:
        return [Evidence(counts, sigma, edges) for counts in released]
    schema, evidence = outcomes.strata.schema, []
    unit = unit or outcomes.unit
    released, sigma = released / unit, sigma / unit
    for index, counts in enumerate(released, len(schema.classes) - len(released)):
        totals = _confusion(outcomes, index, edges, unit)
        if schema.person:
            totals = _class_share_only(totals, rows=max(counts.sum(), sigma * counts.size**0.5))
        elif schema.external or decides_by_costs(schema.costs):
            totals = _class_sizes_only(totals)
        evidence.append(Evidence(counts, sigma, edges, totals))
    return evidence


def pooled(classes: Sequence[Evidence]) -> Evidence:
    """Return the sum of the classes' noisy score histograms.

    Their other noisy sums (`totals`) are added up too if all classes weight the counts in the same
    way, and are otherwise dropped.

    Args:
        classes: Each class's noisy histogram and other noisy sums.
    """
    first, totals = classes[0], _NO_TOTALS
    if all(np.array_equal(each.totals.weights, first.totals.weights) for each in classes):
        totals = first.totals._replace(
            values=np.sum([each.totals.values for each in classes], axis=0),
            covariance=np.sum([each.totals.covariance for each in classes], axis=0),
        )
    counts = np.sum([each.counts for each in classes], axis=0)
    return Evidence(counts, first.sigma * len(classes) ** 0.5, first.edges, totals)


def _confusion(outcomes: Outcomes, index: int, edges: Floats, unit: float) -> Totals:
    """Return a class's true negatives, false positives, false negatives and true positives."""
    partition, strata, counts = outcomes.own_counts()
    merged = counts.merged(partition.codes(partition.label)[strata] != index)
    is_class = np.arange(len(partition.classes)) == index
    tables = np.kron(np.eye(2), [~is_class, is_class]).reshape(4, 2, -1)
    tables = tables / (partition.weight * unit)
    errors = merged.errors(tables)
    predicted, std = _share_predicted(len(partition.classes), bin_centres(edges))
    return Totals(
        weights=np.kron(np.eye(2), [1 - predicted, predicted]),
        values=merged.total(tables),
        covariance=errors @ errors.T,
        weight_errors=np.array([np.kron(np.diag(label), [-std, std]) for label in np.eye(2)]),
    )


def _share_predicted(classes: int, centres: Floats) -> tuple[Floats, Floats]:
    """Return the share of each bin's rows that is predicted as the class, and its uncertainty.

    A class is always predicted at a probability above 1/2, and never at one below 1 / classes.
    Between the two, the share is a guess that rises from 0 to 1.
    """
    if classes == 2:
        return (centres > 0).astype(np.float64), np.zeros(BINS)
    along = np.interp(scipy.special.expit(centres), [1 / classes, 1 / 2], [0, 1])
    return along**1.5, np.sqrt(along * (1 - along))


def _class_sizes_only(confusion: Totals) -> Totals:
    """Add up confusion counts by label, since predictions may not follow the scores."""
    by_label = np.kron(np.eye(2), np.ones(2))
    weights, covariance = by_label @ confusion.weights, by_label @ confusion.covariance @ by_label.T
    return Totals(weights, by_label @ confusion.values, covariance, np.zeros((0, *weights.shape)))


def _class_share_only(of_people: Totals, rows: float) -> Totals:
    """Convert confusion counts of people to all that they say about rows: the class's rough share.

    The score histogram counts rows, and one person may have several.
    """
    is_positive = np.array([False, False, True, True])
    people = max(of_people.values.sum(), np.sqrt(of_people.covariance.sum()), 1.0)
    share = np.clip(of_people.values[is_positive].sum() / people, 0, 1)
    excess = is_positive - share
    noise = excess @ of_people.covariance @ excess / people**2
    variance = rows**2 * (noise + (_PEOPLE_AGAINST_ROWS * share * (1 - share)) ** 2)
    weights = excess[None] @ of_people.weights
    return Totals(weights, np.zeros(1), np.array([[variance]]), np.zeros((0, *weights.shape)))
