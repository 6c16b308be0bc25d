"""The area under the ROC curve (AUC) and its interval, from exact scores or a noisy histogram."""

from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

import numpy as np
import scipy

from flower_raco.assessment.evidence import Evidence
from flower_raco.assessment.results import Estimated
from flower_raco.assessment.smoothing import SmoothedHistogram, heavy_tailed
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats, Mask


class _Prior(NamedTuple):
    """A prior on a class's log-odds, as a function of the normal quantile of a row's score rank."""

    slope: float
    """The expected slope."""
    slope_scale: float
    """The typical error of that slope."""
    bend_scale: float
    """The typical change of slope at a knot."""


class _Auc(NamedTuple):
    """One class's AUC, and the ends of its interval."""

    value: float
    low: float
    high: float


_KNOTS = np.arange(-2.0, 4.0)
"""Where the log-odds curve may bend, as standard normal quantiles of a row's rank by score.

More knots are above 0 than below, since a rare class's rows lie there.
"""
_USUAL = _Prior(1.0, 1.25, 0.4)
"""The prior for an AUC of about 0.75, which allows anything from well below 0.5 to nearly 1."""
_SHARP = _Prior(8.0, 4.0, 0.4)
"""The prior for an AUC of about 0.99.

Noisy counts can hardly tell 0.99 from 0.95, so the upper end of the AUC's interval is found under
both this prior and `_USUAL`.
"""
_INTERCEPT_STD = 5.0
"""The prior's standard deviation of the log-odds at the median score.

The prior is centred on the log-odds of the class's overall share.
"""
_OVERFITTING_FACTOR = 2.0
"""The factor by which an AUC's allowance for overfitting exceeds that of a single rate.

An AUC depends on two rates: those of true and of false positives.
"""
_NEARLY_ZERO = 1e-6


def exact_auc(scores: Floats, is_positive: Mask, weights: Floats | None = None) -> Estimated:
    """Return the mean one-against-the-rest AUC over the classes with both positives and negatives.

    Args:
        scores: Each row's score for each class, as (classes, rows).
        is_positive: Whether each row has each class as its label, in the same shape.
        weights: Each row's positive weight. By default, all are equal.
    """
    aucs, weights = [], np.ones(scores.shape[1]) if weights is None else weights
    for class_scores, positive in zip(scores, is_positive, strict=True):
        if positive.all() or not positive.any():
            continue
        values, ranks = np.unique(class_scores, return_inverse=True)
        counts, squares = (
            np.array(
                [np.bincount(ranks, m * each, len(values)) for m in (~positive, positive)], float
            )
            for each in (weights, weights**2)
        )
        value, margin = float(_auc(counts)), z_score(1) * _sampling_error(counts, squares)
        aucs.append(_Auc(value, value - margin, value + margin))
    return _mean(aucs)


def released_auc(
    classes: Sequence[Evidence], widening: float, clustered: Sequence[Floats | None] = ()
) -> Estimated:
    """Return the mean AUC over the classes on new rows, estimated from noisy score histograms.

    A class whose rows are lost in the noise is left out of the estimate. In the interval, its AUC
    may be anything from 0 to 1.

    Args:
        classes: Each class's noisy histogram. A binary model has only its positive class's.
        widening: The factor on the sampling error that allows for overfitting.
        clustered: For each class whose scores form clusters, the fitted counts of negatives and
            positives as (2, bins), and otherwise None.
    """
    pairs = zip_longest(classes, clustered)
    aucs = [_class_auc(each, widening, counts) for each, counts in pairs if each.is_detectable]
    if not aucs:
        return Estimated(estimate=None, interval=[0.0, 1.0])
    unknown = _Auc(fmean(auc.value for auc in aucs), 0, 1)
    return _mean(aucs + [unknown] * (len(classes) - len(aucs)))


class _CurvesOfRank:
    """Log-odds curves that are piecewise linear in the normal quantile of a row's score rank.

    This is a `CurveFamily` whose curves need not be increasing. They do not depend on the scale of
    the scores. So where the scores fall into few bins, the order of the rows within those bins
    stays as uncertain as it really is.
    """

    def __init__(self, evidence: Evidence, prior: _Prior) -> None:
        self._prior = prior
        negatives, positives = evidence.reconciled.sum(axis=1).clip(min=1)
        self.start = np.array([np.log(positives / negatives), prior.slope, *np.zeros(len(_KNOTS))])

    def log_odds(self, parameters: Floats, scores: Floats, normal_scores: Floats) -> Floats:
        log_odds: Floats = parameters[:, :1] + parameters[:, 1:2] * normal_scores
        for knot, bend in zip(_KNOTS, parameters[:, 2:].T, strict=True):
            outwards = np.maximum if knot > 0 else np.minimum
            log_odds += bend[:, None] * outwards(normal_scores - knot, 0)
        return log_odds

    def prior_residuals(self, parameters: Floats) -> Floats:
        intercept, slope, bends = np.split(parameters - self.start, [1, 2], axis=1)
        slope = heavy_tailed(slope, self._prior.slope_scale)
        bends = heavy_tailed(bends, self._prior.bend_scale)
        return np.hstack([intercept / _INTERCEPT_STD, slope, bends])


def _class_auc(evidence: Evidence, widening: float, clustered: Floats | None) -> _Auc:
    """Estimate one class's AUC from its noisy histogram.

    The interval holds whether the rows within a bin are tied, or are ordered as the fitted curve
    says. It is computed on the probit scale. Its lower end then drops by the allowance for
    overfitting, and its upper end rises by what the bins may hide.

    No smooth curve fits clusters of scores, so for those the estimate comes from `clustered`.
    """

    def ordered(slices: Floats) -> Floats:
        return _probit(_auc(slices.reshape(*slices.shape[:-2], -1)))

    def tied(slices: Floats) -> Floats:
        return _probit(_auc(slices.sum(axis=-1)))

    fits = [SmoothedHistogram(evidence, _CurvesOfRank(evidence, p)) for p in (_USUAL, _SHARP)]
    usual, z = fits[0], z_score(1)
    slices = usual.slices
    counts = slices.sum(axis=-1)
    low = scipy.special.ndtr(
        min(metric(slices) - z * usual.posterior_std(metric) for metric in (ordered, tied))
    )
    low -= _OVERFITTING_FACTOR * (widening - 1) * z * _sampling_error(counts)
    if_tied = scipy.special.ndtr(tied(slices) + z * usual.posterior_std(tied))
    if_ordered = max(ordered(fit.slices) + z * fit.posterior_std(ordered) for fit in fits)
    high = max(scipy.special.ndtr(if_ordered), if_tied + _hidden_gain(counts))
    value = float(scipy.special.ndtr(ordered(slices)) if clustered is None else _auc(clustered))
    return _Auc(value, *np.clip([min(low, value), max(high, value)], 0, 1).tolist())


def _hidden_gain(counts: Floats) -> float:
    """Return how much the AUC may gain from an order within bins that no smooth curve predicts.

    A positive and a negative row in the same bin count as a tie, worth 1/2, and gain another 1/2 if
    the positive really scores higher. In the first and last bins, every such pair may gain. In the
    inner bins, the share of pairs that may gain grows as rows crowd into fewer bins, and reaches
    all of them if there is only one bin.
    """
    ties = _shares(counts).prod(axis=0)
    return float(ties[0] + ties[-1] + ties[1:-1].sum() ** 2) / 2


def _shares(counts: Floats) -> Floats:
    """Normalise counts so that they add up to 1 along the last axis."""
    shares: Floats = counts / counts.sum(axis=-1, keepdims=True).clip(min=np.finfo(float).tiny)
    return shares


def _auc(counts: Floats) -> Floats:
    """Compute the AUC from negative and positive counts, as (..., 2, bins). A tie counts 1/2."""
    negatives, positives = np.moveaxis(_shares(counts), -2, 0)
    auc: Floats = np.vecdot(positives, negatives.cumsum(axis=-1) - negatives / 2)
    return auc


def _sampling_error(counts: Floats, squares: Floats | None = None) -> float:
    """Compute DeLong's standard error of the AUC, from counts as (2, bins).

    If the counts are sums of weights, `squares` has the sums of their squares.
    """
    shares = _shares(counts)
    below = shares.cumsum(axis=1) - shares / 2
    influence = np.stack([1 - below[1], below[0]]) - _auc(counts)
    if squares is not None:
        return float(np.sqrt((np.vecdot(squares, influence**2) / counts.sum(axis=1) ** 2).sum()))
    return float(np.sqrt((np.vecdot(shares, influence**2) / counts.sum(axis=1).clip(min=1)).sum()))


def _probit(auc: Floats) -> Floats:
    """Return the standard normal quantile of an AUC, kept finite at 0 and 1."""
    quantile: Floats = scipy.special.ndtri(np.clip(auc, _NEARLY_ZERO, 1 - _NEARLY_ZERO))
    return quantile


def _mean(aucs: Sequence[_Auc]) -> Estimated:
    """Average the AUCs and their intervals, which is valid however their errors are correlated."""
    if not aucs:
        return Estimated(estimate=None, interval=None)
    value, low, high = np.clip([fmean(each) for each in zip(*aucs, strict=True)], 0, 1).tolist()
    return Estimated(estimate=value, interval=[low, high])
