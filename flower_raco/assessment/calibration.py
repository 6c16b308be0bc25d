"""From scores to chances: a rising curve that is fitted to the released histogram of scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, ndtr, ndtri, softmax

from flower_raco.assessment.evidence import Evidence, Outcomes, evidence_of, middles_of, pooled
from flower_raco.assessment.ranking import released_auc
from flower_raco.assessment.results import Calibration, ClassScores, Estimated
from flower_raco.assessment.smoothing import SLICES, Smoothed, mostly_within
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.counts import BINS, row_weight

_WITHIN_BINS = (np.arange(SLICES) + 0.5) / SLICES - 0.5


class Doubt(NamedTuple):
    """How far a curve is expected to lie from the one that its fit starts from."""

    height: float
    """In the log-odds at a score of 0."""
    slope: float
    """In the log of the slope there."""
    bend: float
    """In how much that changes over a score of 1. Cross-entropy leaves a curve nearly straight."""


DOUBT = Doubt(0.5, 0.3, 0.2)
"""The doubt in a model's own probabilities. With no counts to speak of, they stand."""
DOUBT_IF_LINEAR = Doubt(0.5, 0.2, 0.1)
"""The same for a linear model with known moments, whose training leaves the slope nearer to 1."""
DOUBT_IF_PRICED = Doubt(3.0, 0.5, 0.2)
"""The same for a model whose scores a constraint's prices have shifted and stretched."""
DOUBT_AMONG_CLASSES = Doubt(0.3, 0.15, 0.1)
"""How far an unpriced class's curve may lie from that of all the classes together.

With more, the curves of many small classes would follow the noise, and be worse than none.
"""
_LEAST_SLOPE = 0.01
"""A floor on the curve's slope, so that risks keep the order of the scores."""
_SLOPE_BEYOND = 0.001
"""The slope beyond the outer bins. It keeps the scores' order, and leaves a bin's mean risk."""
LEAD = 0.001
"""The least lead of an unpriced prediction in log-odds, as a share of its lead in score."""
_TENTHS = 10
_LEAST_RANK = 1e-9
"""Keeps the normal quantiles of the first and the last row finite."""


def scores_of(logits: Floats) -> Floats:
    """The log-odds of each class's probability. Of two classes, only the second has a score."""
    if len(logits) <= 2:
        return logits if len(logits) == 1 else logits[1:] - logits[:1]
    none = np.full_like(logits[:1], -np.inf)
    before = np.logaddexp.accumulate(np.concatenate([none, logits[:-1]]))
    after = np.logaddexp.accumulate(np.concatenate([none, logits[:0:-1]]))[::-1]
    scores: Floats = logits - np.logaddexp(before, after)
    return scores


def own_labels(labels: Ints, scored: int) -> Mask:
    """For each of so many classes that have a score, which rows have it as their label."""
    is_own: Mask = np.arange(max(scored, 2))[-scored:, None] == labels
    return is_own


def calibrated_probabilities(calibration: Calibration, scores: Floats) -> Floats:
    """The calibrated chance of every class, as (classes, rows). A row's chances add up to 1."""
    knots = calibration.scores
    beyond = calibration.slope_beyond * (scores - scores.clip(knots[0], knots[-1]))
    pairs = zip(scores, calibration.classes, strict=True)
    log_odds = beyond + [np.interp(each, knots, own.log_odds) for each, own in pairs]
    if len(scores) == 1:
        scores, log_odds = np.vstack([-scores, scores]), np.vstack([-log_odds, log_odds])
    logs = log_expit(log_odds)
    if calibration.prediction_leads:
        # A prediction whose chance is not the highest is raised to just above the highest.
        least = (logs + LEAD * (scores.max(axis=0) - scores)).max(axis=0)
        logs[scores.argmax(axis=0), np.arange(len(least))] = least
    chances: Floats = softmax(logs, axis=0)
    return chances


def risks_of(calibration: Calibration, scores: Floats) -> Floats:
    """The chances of just the classes that have a score."""
    return calibrated_probabilities(calibration, scores)[-len(scores) :]


def calibration_error(risks: Floats, is_own: Mask) -> float:
    """The mean gap between risk and outcome over tenths of the rows by risk, and over classes."""
    gaps = 0.0
    for each, own in zip(risks, is_own, strict=True):
        errors = (each - own)[np.argsort(each, kind="stable")]
        gaps += sum(abs(tenth.sum()) for tenth in np.array_split(errors, _TENTHS))
    return gaps / risks.size


def calibrated(
    released: Floats,
    sigma: float,
    edges: Floats,
    schema: Schema,
    widening: float,
    is_priced: bool,
    outcomes: Outcomes | None = None,
    moments: Floats | None = None,
) -> tuple[Calibration, Estimated]:
    """The calibration, and the AUC on new rows, that follow from a check.

    Args:
        released: The noisy histogram of scores, as (scored classes, 2, bins).
        sigma: The deviation of its noise.
        edges: The scores between its bins. They rise, and one of them is 0.
        schema: The job's `data`.
        widening: The factor on the sampling error that allows for overfitting.
        is_priced: Whether a constraint has moved the model.
        outcomes: The same check's counts by label and prediction, which have less noise.
        moments: The mean and the deviation that earlier releases gave the scores, as (2, scored
            classes). Only the calibration of two classes uses them.
    """
    unit, classes = row_weight(schema.person), []
    evidence = evidence_of(released, sigma, edges, outcomes)
    values = schema.classes[-schema.outputs :]
    curves = _curves(evidence, is_priced, moments)
    for value, counts, (log_odds, rows) in zip(values, released, curves, strict=True):
        numbers = {"log_odds": log_odds, "rows": rows / unit, "released": counts / unit}
        classes.append(ClassScores(value=value, **{k: v.tolist() for k, v in numbers.items()}))
    return _calibration(classes, edges, sigma / unit, is_priced), released_auc(evidence, widening)


def exact_counts(logits: Floats, labels: Ints, edges: Floats) -> Floats:
    """The histogram of these rows' scores with no noise, for their holder."""
    scores = scores_of(logits)
    places = np.searchsorted(edges, scores) + BINS * own_labels(labels, len(scores))
    counts = [np.bincount(each, minlength=2 * BINS) for each in places]
    return np.array(counts, float).reshape(len(scores), 2, -1)


def own_calibration(
    counts: Floats, edges: Floats, schema: Schema, kept: Calibration | None
) -> Calibration:
    """A calibration with exact counts, for their holder.

    Args:
        counts: The histogram that `exact_counts` gives.
        edges: The scores between its bins, which are also those of `kept`.
        schema: The job's `data`.
        kept: The calibration whose curves to keep. Without one, they are fitted anew, as those of
            a model that no constraint has moved.
    """
    if kept:
        curves = [each.log_odds for each in kept.classes]
    else:
        fitted = _curves(evidence_of(counts, 0.0, edges, None), is_priced=False)
        curves = [log_odds.tolist() for log_odds, _ in fitted]
    classes = [
        ClassScores(value=value, log_odds=curve, rows=own.sum(0).tolist(), released=own.tolist())
        for value, curve, own in zip(schema.classes[-len(counts) :], curves, counts, strict=True)
    ]
    if kept:
        return kept.model_copy(update={"noise": 0.0, "classes": classes})
    return _calibration(classes, edges, 0.0, is_priced=False)


def spread(calibration: Calibration, own: ClassScores) -> Floats:
    """The fitted counts of other rows and of a class's own, as (2, bins, slices of rising scores).

    Within a bin the rows thin out as they would in a normal distribution, and the risk rises as the
    curve does.

    Args:
        calibration: The run's calibration.
        own: One of its classes.
    """
    rows = np.array(own.rows)
    ranks = np.append(0, rows.cumsum()) / max(rows.sum(), np.finfo(float).tiny)
    places = ndtri(ranks.clip(_LEAST_RANK, 1 - _LEAST_RANK))
    cuts = np.linspace(places[:-1], places[1:], SLICES + 1, axis=1)
    scores = _slices_of(np.array(calibration.edges))
    risks = expit(np.interp(scores, calibration.scores, own.log_odds))
    counts: Floats = np.stack([1 - risks, risks]) * rows.sum() * np.diff(ndtr(cuts))
    return counts


def _slices_of(edges: Floats) -> Floats:
    """The score of each slice of each bin. All of an open bin stands at its middle."""
    return middles_of(edges)[:, None] + np.outer(np.pad(np.diff(edges), 1), _WITHIN_BINS)


def _calibration(
    classes: list[ClassScores], edges: Floats, noise: float, is_priced: bool
) -> Calibration:
    return Calibration(
        scores=middles_of(edges).tolist(),
        edges=edges.tolist(),
        noise=noise,
        classes=classes,
        slope_beyond=_SLOPE_BEYOND,
        prediction_leads=not is_priced,
    )


class _ByScore:
    """Log-odds that rise with the score, and are straight between the bins' middles.

    The numbers are the height at a score of 0, and the log of each piece's slope. The prior is
    around those of `start`.
    """

    def __init__(self, edges: Floats, doubt: Doubt, start: Floats) -> None:
        self._doubt, self.start = doubt, start
        self._middles, self._of_slices = middles_of(edges), _slices_of(edges).ravel()

    def log_odds(self, numbers: Floats, places: Floats) -> Floats:
        return self._heights(numbers, self._of_slices)

    def at_middles(self, numbers: Floats) -> Floats:
        return self._heights(numbers, self._middles)

    def surprises(self, numbers: Floats) -> Floats:
        away, apart = numbers - self.start, (self._middles[2:] - self._middles[:-2]) / 2
        at_zero = away[:, [0, int(np.searchsorted(self._middles, 0))]]
        bends = np.diff(away[:, 1:]) / np.sqrt(apart) / self._doubt.bend
        return np.hstack([mostly_within(at_zero, np.array(self._doubt[:2])), bends])

    def _heights(self, numbers: Floats, scores: Floats) -> Floats:
        """The log-odds at these scores, for one curve's numbers or for a stack of them."""
        starts, ends = self._middles[:-1, None], self._middles[1:, None]
        passed = scores.clip(starts, ends) - np.clip(0, starts, ends)
        slopes = _LEAST_SLOPE + (1 - _LEAST_SLOPE) * np.exp(numbers[..., 1:])
        log_odds: Floats = numbers[..., :1] + slopes @ passed
        return log_odds


def _curves(
    classes: Sequence[Evidence], is_priced: bool, moments: Floats | None = None
) -> list[Floats]:
    """Each scored class's log-odds at the bins' middles, above its fitted rows in each bin.

    Several classes start from the curve of them all, which has less noise. An unpriced class keeps
    that curve if its rows cannot be told from none.
    """
    edges, unchanged = classes[0].edges, np.zeros(BINS)
    usual = _ByScore(edges, DOUBT, unchanged)

    def curve_of(fit: Smoothed, classes: int = 1) -> Floats:
        return np.stack([usual.at_middles(fit.curve), fit.slices.sum(axis=(0, 2)) / classes])

    if len(classes) == 1:
        own = DOUBT if moments is None else DOUBT_IF_LINEAR
        family = _ByScore(edges, DOUBT_IF_PRICED if is_priced else own, unchanged)
        return [curve_of(Smoothed(classes[0], family, None if moments is None else moments[:, 0]))]
    shared = Smoothed(pooled(classes), usual)
    family = _ByScore(edges, DOUBT_IF_PRICED if is_priced else DOUBT_AMONG_CLASSES, shared.curve)
    return [
        curve_of(Smoothed(each, family))
        if is_priced or each.is_resolved
        else curve_of(shared, len(classes))
        for each in classes
    ]
