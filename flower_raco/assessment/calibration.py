"""From scores to risks: a rising curve that is fitted to the released histogram of scores."""

from statistics import fmean

import numpy as np
from scipy.optimize import isotonic_regression, least_squares
from scipy.special import expit

from flower_raco.arrays import Floats, Ints, Mask
from flower_raco.assessment.model import Calibration, ClassScores, Estimated
from flower_raco.assessment.ranking import area_of, mean_area
from flower_raco.data.schema import Schema
from flower_raco.statistics.scores import EDGES, row_weight

_ENDS = np.concatenate([[2 * EDGES[0] - EDGES[1]], EDGES, [2 * EDGES[-1] - EDGES[-2]]])
MIDDLES = (_ENDS[1:] + _ENDS[:-1]) / 2
"""The score that stands for each bin. The open bins are taken to be as wide as their neighbours."""
BEND = 0.2
"""How much the curve's slope is expected to change over a score of 1, before the counts are seen.

A model that was fitted by cross-entropy has a curve that is close to straight.
"""
DOUBT = 0.5, 0.25
"""How far the curve's height and slope at a score of 0 are expected to lie from 0 and 1.

With no counts to speak of, a risk is so the model's own probability.
"""
DOUBT_IF_PRICED = 3.0, 0.4
"""The same for a model whose scores a constraint's prices have shifted and stretched."""
_MANY_CLASSES, _FEW_ROWS = 10, 10
"""So many classes share one curve, if each has fewer rows than so many deviations of the noise.

Curves of their own would follow the noise, and be worse than none. Fewer classes keep theirs, since
only those can undo what a price did to one class.
"""
_LEAST_SLOPE = 0.01
"""A floor on the curve's slope, so that risks keep the order of the scores."""
_LEAST_NOISE = 0.5
"""A floor on a count's deviation, which keeps an empty bin usable when the noise is off."""
_SLICES = 8
"""The slices into which a bin is cut, so that the ROC curve is smooth."""
_TENTHS = 10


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


def risks_of(calibration: Calibration, scores: Floats) -> Floats:
    """The risk of each class that has a score. With several, a row's risks add up to 1."""
    pairs = zip(scores, calibration.classes, strict=True)
    risks: Floats = expit([np.interp(s, calibration.scores, own.log_odds) for s, own in pairs])
    return risks if len(risks) == 1 else risks / risks.sum(axis=0)


def calibration_error(risks: Floats, is_own: Mask) -> float:
    """The mean gap between risk and outcome over tenths of the rows by risk, and over classes."""
    gaps = 0.0
    for each, own in zip(risks, is_own, strict=True):
        errors = (each - own)[np.argsort(each, kind="stable")]
        gaps += sum(abs(tenth.sum()) for tenth in np.array_split(errors, _TENTHS))
    return gaps / risks.size


def calibrated(
    released: Floats, sigma: float, schema: Schema, widening: float, is_priced: bool
) -> tuple[Calibration, Estimated]:
    """The calibration and the AUC that follow from a histogram of scores with noise `sigma`.

    The AUC is that of the fitted counts. Its interval is from the released ones alone, and is about
    new rows: `widening` is the factor on the sampling error that allows for overfitting.
    """
    unit, classes, fitted, rough = row_weight(schema.person), [], [], []
    curves = _curves(released, max(sigma, _LEAST_NOISE), is_priced)
    for value, counts, log_odds in zip(
        schema.classes[-schema.outputs :], released, curves, strict=True
    ):
        shares = np.stack([expit(-log_odds), expit(log_odds)])
        rows = _sizes(counts, shares)
        variances = sigma**2 + widening**2 * rows * shares
        if (area := area_of(counts, variances)) and (smooth := area_of(rows * shares, variances)):
            rough.append(area._replace(tied=smooth.tied))
            fitted.append(_area_under(log_odds, rows))
        numbers = {"log_odds": log_odds, "rows": rows / unit, "released": counts / unit}
        classes.append(ClassScores(value=value, **{k: v.tolist() for k, v in numbers.items()}))
    auc = mean_area(rough)
    if auc.interval:
        low, high = auc.interval
        auc = Estimated(estimate=min(max(fmean(fitted), low), high), interval=auc.interval)
    return Calibration(scores=MIDDLES.tolist(), noise=sigma / unit, classes=classes), auc


def exact_counts(logits: Floats, labels: Ints) -> Floats:
    """The histogram of these rows' scores with no noise, for their holder."""
    scores = scores_of(logits)
    places = np.searchsorted(EDGES, scores) + len(MIDDLES) * own_labels(labels, len(scores))
    counts = [np.bincount(each, minlength=2 * len(MIDDLES)) for each in places]
    return np.array(counts, float).reshape(len(scores), 2, -1)


def own_calibration(counts: Floats, schema: Schema, kept: Calibration | None) -> Calibration:
    """A calibration with these exact counts. Its curves are those `kept`, or else fitted anew."""
    classes = [
        ClassScores(
            value=value,
            log_odds=kept.classes[at].log_odds
            if kept
            else _curve(own, _LEAST_NOISE, DOUBT).tolist(),
            rows=own.sum(axis=0).tolist(),
            released=own.tolist(),
        )
        for at, (value, own) in enumerate(zip(schema.classes[-len(counts) :], counts, strict=True))
    ]
    return Calibration(scores=MIDDLES.tolist(), noise=0.0, classes=classes)


def spread(log_odds: Floats, rows: Floats) -> Floats:
    """The fitted counts of other rows and of a class's own, as (2, slices of rising scores).

    Each bin's rows are spread evenly over it, and the risk rises within it as the curve does.
    """
    places = (np.arange(len(rows) * _SLICES) + 0.5) / _SLICES - 0.5
    risks = expit(np.interp(places, np.arange(len(rows)), log_odds))
    counts: Floats = np.stack([1 - risks, risks]) * np.repeat(rows / _SLICES, _SLICES)
    return counts


def _area_under(log_odds: Floats, rows: Floats) -> float:
    counts = spread(log_odds, rows)
    area = area_of(counts, counts)
    return area.value if area else 0.5


def _curves(released: Floats, sigma: float, is_priced: bool) -> list[Floats]:
    """Each scored class's curve. Prices shift classes apart, but hardly move a shared curve."""
    count = len(released)
    if count >= _MANY_CLASSES and released[:, 1].sum() < _FEW_ROWS * sigma * count:
        return [_curve(released.sum(axis=0), sigma * count**0.5, DOUBT)] * count
    return [_curve(each, sigma, DOUBT_IF_PRICED if is_priced else DOUBT) for each in released]


def _curve(counts: Floats, sigma: float, doubt: tuple[float, float]) -> Floats:
    """The likeliest log-odds of the class in each bin, given the counts of other and own rows."""
    others, own = counts
    sizes, widths, middle = (others + own).clip(min=0), np.diff(MIDDLES), len(MIDDLES) // 2 - 1

    def log_odds(height_and_slopes: Floats) -> Floats:
        rises = np.concatenate([[0], np.cumsum(height_and_slopes[1:] * widths)])
        found: Floats = height_and_slopes[0] + rises - rises[middle : middle + 2].mean()
        return found

    def surprises(guess: Floats) -> Floats:
        risk, slopes = expit(log_odds(guess)), guess[1:]
        variance = sigma**2 * (risk**2 + (1 - risk) ** 2) + sizes * risk * (1 - risk)
        misfit = (own * (1 - risk) - others * risk) / np.sqrt(variance)
        bends = np.diff(slopes) / (BEND * np.sqrt((widths[1:] + widths[:-1]) / 2))
        return np.concatenate([misfit, bends, np.divide([guess[0], slopes[middle] - 1], doubt)])

    least = np.array([-np.inf, *[_LEAST_SLOPE] * len(widths)])
    unchanged = np.array([0.0, *np.ones(len(widths))])
    return log_odds(least_squares(surprises, unchanged, bounds=(least, np.inf)).x)


def _sizes(counts: Floats, shares: Floats) -> Floats:
    """The likeliest number of rows in each bin. A negative count is taken from its neighbours."""
    sizes = (counts * shares).sum(axis=0) / (shares**2).sum(axis=0)
    totals = isotonic_regression(np.cumsum(sizes)).x.clip(0, max(sizes.sum(), 0))
    return np.diff(totals, prepend=0)
