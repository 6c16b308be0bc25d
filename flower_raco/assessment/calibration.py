"""Calibrate a model's probabilities, with increasing curves fitted to its noisy score histogram.

Here a class's *score* is the log-odds of its raw softmax or sigmoid probability. A binary model has
one score, that of its second (positive) class. A model is *penalised* if training has shifted its
scores to meet a constraint, through penalties on each stratum (combination of label and groups).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from flower_raco.assessment.costs import cost_offset
from flower_raco.assessment.evidence import Evidence, Outcomes, bin_centres, evidence_of, pooled
from flower_raco.assessment.ranking import released_auc
from flower_raco.assessment.results import Calibration, ClassScores, Estimated
from flower_raco.assessment.smoothing import (
    SLICES,
    ClusteredHistogram,
    SmoothedHistogram,
    heavy_tailed,
    slice_scores,
)
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.values import Value
from flower_raco.core.statistics.counts import BINS, row_weight


class _Prior(NamedTuple):
    """How far a calibration curve typically lies from the curve that its fit starts from."""

    intercept: float
    """The difference in the log-odds at a score of 0."""
    log_slope: float
    """The difference in the log of the slope at a score of 0."""
    bend: float
    """The change in log slope per unit of score. Cross-entropy leaves curves nearly straight."""


_USUAL = _Prior(0.5, 0.3, 0.2)
"""The default prior: centred on the raw probabilities, which stay if the counts say nothing."""
_LINEAR = _Prior(0.5, 0.2, 0.1)
"""The prior for a linear model, if the mean and standard deviation of its scores are known.

Such a model's calibration curve ends up with a slope nearer to 1.
"""
_PENALISED = _Prior(3.0, 0.5, 0.2)
"""The prior for a model whose scores have been shifted and stretched by a constraint."""
_AMONG_CLASSES = _Prior(0.3, 0.15, 0.1)
"""The prior on one class's calibration curve, around the curve fitted to all classes pooled.

It applies unless a constraint has shifted the model's scores. With a wider prior, the curves of
many small classes would follow the noise and do harm.
"""
_CLUSTERS_LOG_ODDS = 4.0
"""Scores are taken to form clusters if the log of the Bayes factor for that exceeds this.

Most tables' scores are smooth, and lose a little accuracy if they are fitted as clusters.
"""
_MIN_SLOPE = 0.01
"""A floor on the curve's slope, so that calibrated probabilities keep the order of the scores."""
_SLOPE_BEYOND = 0.001
"""The calibration curve's slope beyond the centres of the first and last bins.

It is enough to keep the scores' order, and too little to change a bin's mean probability.
"""
PREDICTION_LEAD = 0.001
"""Keeps the predicted class the most probable one after calibration.

Its log probability exceeds each other class's by at least this fraction of its lead in score. This
does not apply if a constraint has shifted the model's scores.
"""
_ERROR_BINS = 10
"""The number of equal-sized bins over which the calibration error is measured."""
_MIN_RANK = 1e-9
"""Keeps the normal quantiles of the first and the last row finite."""


def scores_of(logits: Floats) -> Floats:
    """Return each class's score: the log-odds of its uncalibrated softmax or sigmoid probability.

    A binary model gets only one score, for its second (positive) class.

    Args:
        logits: The model's outputs, as (outputs, rows).
    """
    if len(logits) <= 2:
        return logits if len(logits) == 1 else logits[1:] - logits[:1]
    none = np.full_like(logits[:1], -np.inf)
    before = np.logaddexp.accumulate(np.concatenate([none, logits[:-1]]))
    after = np.logaddexp.accumulate(np.concatenate([none, logits[:0:-1]]))[::-1]
    scores: Floats = logits - np.logaddexp(before, after)
    return scores


def positives_of(labels: Ints, scored: int) -> Mask:
    """Return whether each row's label is each class, as (classes, rows).

    For a binary model, only the second (positive) class is included.

    Args:
        labels: Each row's class index.
        scored: The number of classes to include: 1 for a binary model, and otherwise all.
    """
    is_positive: Mask = np.arange(max(scored, 2))[-scored:, None] == labels
    return is_positive


def calibrated_probabilities(calibration: Calibration, scores: Floats) -> Floats:
    """Return every class's calibrated probability, as (classes, rows). They add up to 1 per row.

    Args:
        calibration: The run's calibration curves.
        scores: The rows' uncalibrated log-odds, from `scores_of`.
    """
    knots = calibration.scores
    beyond = calibration.slope_beyond * (scores - scores.clip(knots[0], knots[-1]))
    pairs = zip(scores, calibration.classes, strict=True)
    log_odds = beyond + [np.interp(each, knots, curve.log_odds) for each, curve in pairs]
    if len(scores) == 1:
        scores, log_odds = np.vstack([-scores, scores]), np.vstack([-log_odds, log_odds])
    logs = scipy.special.log_expit(log_odds)
    if calibration.prediction_leads:
        # If the predicted class is not the most probable, raise it to just above the one that is.
        least = (logs + PREDICTION_LEAD * (scores.max(axis=0) - scores)).max(axis=0)
        logs[scores.argmax(axis=0), np.arange(len(least))] = least
    probabilities: Floats = scipy.special.softmax(logs, axis=0)
    return probabilities


def scored_probabilities(calibration: Calibration, scores: Floats) -> Floats:
    """Return the calibrated probabilities of all classes, or only the positive class if binary.

    Args:
        calibration: The run's calibration curves.
        scores: The rows' uncalibrated log-odds, from `scores_of`.
    """
    return calibrated_probabilities(calibration, scores)[-len(scores) :]


def stated_at(calibration: Calibration | None, index: int, scores: Floats) -> Floats:
    """Return one class's probability at some of its scores, by that class's curve alone.

    With more than two classes, `calibrated_probabilities` then rescales the classes' probabilities,
    so that they add up to 1.

    Args:
        calibration: The run's calibration curves, or None for the model's raw probabilities.
        index: The class's index among those that have a score.
        scores: Uncalibrated log-odds, in any shape.
    """
    if calibration:
        scores = np.interp(scores, calibration.scores, calibration.classes[index].log_odds)
    return np.asarray(scipy.special.expit(scores))


def calibration_error(
    probabilities: Floats, is_positive: Mask, weights: Floats | None = None
) -> float:
    """Return the expected calibration error over ten equal-sized bins, averaged over the classes.

    Args:
        probabilities: The calibrated probabilities, as (classes, rows).
        is_positive: Whether each row has each class as its label, in the same shape.
        weights: Each row's weight within its bin. By default, all are equal.
    """
    gaps, relative = 0.0, 1.0 if weights is None else weights / weights.mean()
    for predicted, actual in zip(probabilities, is_positive, strict=True):
        errors = (relative * (predicted - actual))[np.argsort(predicted, kind="stable")]
        gaps += sum(abs(tenth.sum()) for tenth in np.array_split(errors, _ERROR_BINS))
    return gaps / probabilities.size


def calibrated(
    released: Floats,
    sigma: float,
    edges: Floats,
    schema: Schema,
    widening: float,
    is_penalised: bool,
    outcomes: Outcomes | None = None,
    moments: Floats | None = None,
) -> tuple[Calibration, Estimated]:
    """Fit the calibration curves and estimate the AUC, from a private evaluation's noisy counts.

    Args:
        released: The noisy histogram of the model's scores (log-odds) for negative and for positive
            rows, as (classes, 2, bins). A binary model has only its positive class.
        sigma: The standard deviation of the noise in a count.
        edges: The increasing scores between the bins. One of them is 0.
        schema: The job's schema.
        widening: The factor on the AUC's sampling error that allows for overfitting.
        is_penalised: Whether training has shifted the model's scores to meet a constraint.
        outcomes: The same evaluation's counts by label and prediction, which have less noise.
        moments: The scores' mean and standard deviation according to earlier releases, as
            (2, classes). With more than two classes, they only serve to place clusters of scores.

    Returns:
        The calibration, and the AUC on new rows.
    """
    unit = row_weight(schema.person)
    evidence = evidence_of(released, sigma, edges, outcomes)
    values, offset = schema.classes[-schema.outputs :], cost_offset(schema.costs)
    if schema.weight and outcomes and not sigma:
        # Without noise a weight stands for repeats of its row, as it does in training.
        repeated = evidence_of(released, sigma, edges, outcomes, 1 / schema.weight.repeats)
        effective = 1 / (schema.weight.repeats * outcomes.unit)
        fitted = _fit_curves(repeated, is_penalised, moments, offset)
        curves = [each._replace(rows=effective * each.rows) for each in fitted]
    else:
        curves = _fit_curves(evidence, is_penalised, moments, offset)
    classes = [
        curve.stored(value, own.counts, unit)
        for value, own, curve in zip(values, evidence, curves, strict=True)
    ]
    auc = released_auc(evidence, widening, [curve.clustered_counts(edges) for curve in curves])
    return _calibration(classes, edges, evidence[0].sigma / unit, is_penalised or bool(offset)), auc


def exact_counts(
    logits: Floats, labels: Ints, edges: Floats, weights: Floats | None = None
) -> Floats:
    """Return the counts of negative and positive rows per bin of score, as (classes, 2, bins).

    The counts have no noise, and so are not private.

    Args:
        logits: The model's outputs, as (outputs, rows).
        labels: Each row's class index.
        edges: The scores between the bins.
        weights: How many rows each row counts as. By default, one.
    """
    scores = scores_of(logits)
    bins = np.searchsorted(edges, scores) + BINS * positives_of(labels, len(scores))
    counts = [np.bincount(each, weights, 2 * BINS) for each in bins]
    return np.array(counts, float).reshape(len(scores), 2, -1)


def exact_calibration(
    counts: Floats, edges: Floats, schema: Schema, kept: Calibration | None
) -> Calibration:
    """Return a calibration that contains exact counts, and so is for the data owner only.

    Args:
        counts: The histogram from `exact_counts`.
        edges: The scores between the bins. They must be the edges of `kept`, if that is given.
        schema: The job's schema.
        kept: A calibration whose curves to reuse. If None, new curves are fitted to `counts`,
            assuming that no constraint has shifted the model's scores.
    """
    if kept:
        calibration = kept
    else:
        curves = _fit_curves(evidence_of(counts, 0.0, edges, None), is_penalised=False)
        fitted = zip(schema.classes[-len(counts) :], counts, curves, strict=True)
        stored = [curve.stored(value, each) for value, each, curve in fitted]
        calibration = _calibration(stored, edges, 0.0, is_penalised=False)
    classes = [
        own.model_copy(update={"rows": each.sum(0).tolist(), "released": each.tolist()})
        for own, each in zip(calibration.classes, counts, strict=True)
    ]
    return calibration.model_copy(update={"noise": 0.0, "classes": classes})


def sliced_counts(calibration: Calibration, curve: ClassScores) -> Floats:
    """Split a class's fitted counts into narrow slices of score, for drawing smooth curves.

    Within a bin, the rows are spread as in a normal distribution, unless they form a cluster. The
    share of positives follows the calibration curve.

    Args:
        calibration: The run's calibration.
        curve: One of `calibration.classes`.

    Returns:
        The counts of negative and of positive rows by increasing score, as (2, bins, slices).
    """
    rows = np.array(curve.rows)
    ranks = np.append(0, rows.cumsum()) / max(rows.sum(), np.finfo(float).tiny)
    normal_scores = scipy.special.ndtri(ranks.clip(_MIN_RANK, 1 - _MIN_RANK))
    cuts = np.linspace(normal_scores[:-1], normal_scores[1:], SLICES + 1, axis=1)
    edges = np.array(calibration.edges)
    scores = np.array(curve.clusters)[:, None] if curve.clusters else slice_scores(edges)
    positive = scipy.special.expit(np.interp(scores, calibration.scores, curve.log_odds))
    counts: Floats = (
        np.stack([1 - positive, positive]) * rows.sum() * np.diff(scipy.special.ndtr(cuts))
    )
    return counts


def _calibration(
    classes: list[ClassScores], edges: Floats, noise: float, is_penalised: bool
) -> Calibration:
    """Build a `Calibration` around fitted curves."""
    return Calibration(
        scores=bin_centres(edges).tolist(),
        edges=edges.tolist(),
        noise=noise,
        classes=classes,
        slope_beyond=_SLOPE_BEYOND,
        prediction_leads=not is_penalised,
    )


class _CurvesOfScore:
    """Calibration curves that increase with the score, and are linear between the bins' centres.

    This is a `CurveFamily`. Its parameters are the log-odds at a score of 0, and the log of each
    segment's slope. The prior is centred on `start`.
    """

    def __init__(self, edges: Floats, prior: _Prior, start: Floats) -> None:
        self._prior, self.start = prior, start
        self._centres = bin_centres(edges)

    def log_odds(self, parameters: Floats, scores: Floats, normal_scores: Floats) -> Floats:
        return self.at_scores(parameters, scores)

    def prior_residuals(self, parameters: Floats) -> Floats:
        offsets, spacing = parameters - self.start, (self._centres[2:] - self._centres[:-2]) / 2
        at_zero = offsets[:, [0, int(np.searchsorted(self._centres, 0))]]
        bends = self._bend_residuals(np.diff(offsets[:, 1:]) / np.sqrt(spacing))
        return np.hstack([heavy_tailed(at_zero, np.array(self._prior[:2])), bends])

    def at_scores(self, parameters: Floats, scores: Floats) -> Floats:
        """Evaluate one curve, or a stack of curves, at shared scores or at a row of scores each."""
        starts, ends = self._centres[:-1, None], self._centres[1:, None]
        lengths = scores[..., None, :].clip(starts, ends) - np.clip(0, starts, ends)
        slopes = _MIN_SLOPE + (1 - _MIN_SLOPE) * np.exp(parameters[..., 1:])
        log_odds: Floats = parameters[..., :1] + (slopes[..., None, :] @ lengths)[..., 0, :]
        return log_odds

    def _bend_residuals(self, bends: Floats) -> Floats:
        """Return the prior's residuals for the changes in log slope per unit of score."""
        return bends / self._prior.bend


class _CurvesOfClusters(_CurvesOfScore):
    """The same curves, with a prior that allows a few sharp bends.

    A fit of clusters would otherwise straighten a bent curve by moving the clusters in their bins.
    """

    def _bend_residuals(self, bends: Floats) -> Floats:
        return heavy_tailed(bends, self._prior.bend)


class _Curve(NamedTuple):
    """One class's fitted calibration curve. Each array has one entry per bin."""

    log_odds: Floats
    """The calibrated log-odds at the bin's centre."""
    rows: Floats
    """The fitted number of rows."""
    clusters: Floats | None
    """The score that the bin's rows share, or None if the scores are spread smoothly."""

    def clustered_counts(self, edges: Floats) -> Floats | None:
        """Return each cluster's negatives and positives as (2, bins), or None without clusters."""
        if self.clusters is None:
            return None
        positive = scipy.special.expit(np.interp(self.clusters, bin_centres(edges), self.log_odds))
        return np.asarray(np.stack([1 - positive, positive]) * self.rows)

    def stored(self, value: Value, counts: Floats, unit: float = 1.0) -> ClassScores:
        """Return the report's entry for the class `value`, given that a row counts as `unit`."""
        arrays = {"log_odds": self.log_odds, "rows": self.rows / unit, "released": counts / unit}
        if self.clusters is not None:
            arrays["clusters"] = self.clusters
        return ClassScores(value=value, **{name: each.tolist() for name, each in arrays.items()})


def _both_fits(
    evidence: Evidence, prior: _Prior, start: Floats, moments: Floats | None = None
) -> tuple[SmoothedHistogram, ClusteredHistogram]:
    """Fit one curve as if the scores were smooth, and one as if they formed clusters."""
    smooth = SmoothedHistogram(evidence, _CurvesOfScore(evidence.edges, prior, start), moments)
    return smooth, ClusteredHistogram(smooth, _CurvesOfClusters(evidence.edges, prior, start))


def _likelier(smooth: SmoothedHistogram, clustered: ClusteredHistogram) -> SmoothedHistogram:
    """Return the fit of clusters if the counts clearly favour it, and otherwise the smooth fit."""
    are_clusters = clustered.log_evidence > smooth.log_evidence + _CLUSTERS_LOG_ODDS
    return clustered if are_clusters else smooth


def _fit_curves(
    classes: Sequence[Evidence],
    is_penalised: bool,
    moments: Floats | None = None,
    offset: float = 0.0,
) -> list[_Curve]:
    """Fit each class's calibration curve.

    With several classes, each fit starts from the curve of the pooled counts, which has less noise.
    Unless `is_penalised` (a constraint has shifted the scores), a class whose rows are lost in the
    noise keeps that pooled curve.

    If half of the classes have clusters of scores, so do the others, even if their clusters lie too
    close to show. Pooling would mix up the classes' clusters, so each class is then fitted alone.

    `offset` is what costs have added to a binary model's score. The fit starts by subtracting it.
    """
    edges, identity = classes[0].edges, np.zeros(BINS)
    identity[0] -= offset
    usual = _CurvesOfScore(edges, _USUAL, identity)

    def curve_of(fit: SmoothedHistogram, pooled_classes: int = 1) -> _Curve:
        rows = fit.slices.sum(axis=(0, 2)) / pooled_classes
        return _Curve(usual.at_scores(fit.curve, bin_centres(edges)), rows, fit.clusters)

    def fits_alone(index: int) -> tuple[SmoothedHistogram, ClusteredHistogram]:
        own, prior = (None, _USUAL) if moments is None else (moments[:, index], _LINEAR)
        return _both_fits(classes[index], _PENALISED if is_penalised else prior, identity, own)

    if len(classes) == 1:
        return [curve_of(_likelier(*fits_alone(0)))]
    shared = SmoothedHistogram(pooled(classes), usual)
    prior = _PENALISED if is_penalised else _AMONG_CLASSES
    fits = {
        index: _likelier(*_both_fits(each, prior, shared.curve))
        for index, each in enumerate(classes)
        if is_penalised or each.is_detectable
    }
    if 2 * sum(fit.clusters is not None for fit in fits.values()) >= len(fits):
        fits = {index: fits_alone(index)[1] for index in fits}
    return [
        curve_of(fits[index]) if index in fits else curve_of(shared, len(classes))
        for index in range(len(classes))
    ]
