"""How well scores rank the rows: the area under the ROC curve, and its error."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from flower_raco.assessment.evidence import Evidence
from flower_raco.assessment.results import Estimated
from flower_raco.assessment.smoothing import Smoothed, mostly_within
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats, Mask

_KNOTS = np.arange(-2.0, 4.0)
"""The places at which the log-odds may bend. A rare class lies at the high ones."""


class _Belief(NamedTuple):
    """What is expected of the log-odds of a class, as a function of a row's place."""

    slope: float
    doubt: float
    """How far the slope may be off."""
    bend: float
    """How much the slope changes at a knot."""


_USUAL = _Belief(1.0, 1.25, 0.4)
"""An AUC of about 0.75, with an interval from well below guessing to nearly 1."""
_SHARP = _Belief(8.0, 4.0, 0.4)
"""An AUC of about 0.99. Noisy counts hardly tell that from 0.95, so the upper end asks both."""
_HEIGHT_DOUBT = 5.0
"""How far the log-odds at the median score may be from those of the class's share."""
_OPTIMISM = 2.0
"""The factor on the allowance for overfitting, which is set for one rate. An AUC reads two."""
_NEARLY_ZERO = 1e-6


class Area(NamedTuple):
    """The chance that a row of a class outranks one of another, and the ends of its interval."""

    value: float
    low: float
    high: float


def exact_auc(scores: Floats, is_own: Mask) -> Estimated:
    """The mean area over the classes that are present, from arrays of (classes, rows)."""
    areas = []
    for each, own in zip(scores, is_own, strict=True):
        if own.all() or not own.any():
            continue
        values, places = np.unique(each, return_inverse=True)
        counts = np.array([np.bincount(places, kind, len(values)) for kind in (~own, own)], float)
        value, reach = float(_area(counts)), z_score(1) * _sampling_error(counts)
        areas.append(Area(value, value - reach, value + reach))
    return _mean(areas)


def released_auc(classes: Sequence[Evidence], widening: float) -> Estimated:
    """The mean area over the classes on new rows, from a check's noisy counts.

    A class whose rows cannot be told from none may have any area, and is left out of the estimate.

    Args:
        classes: What is known of each scored class.
        widening: The factor on the sampling error that allows for overfitting.
    """
    areas = [_released_area(each, widening) for each in classes if each.is_resolved]
    if not areas:
        return Estimated(estimate=None, interval=[0.0, 1.0])
    unknown = Area(fmean(area.value for area in areas), 0, 1)
    return _mean(areas + [unknown] * (len(classes) - len(areas)))


class _ByPlace:
    """Log-odds that are straight in a row's place between knots, and may fall as well as rise.

    They owe nothing to the scale of the scores. So where the scores lie in few bins, the order
    within those is left as unknown as it is.
    """

    def __init__(self, evidence: Evidence, belief: _Belief) -> None:
        self._belief = belief
        others, own = evidence.reconciled.sum(axis=1).clip(min=1)
        self.start = np.array([np.log(own / others), belief.slope, *np.zeros(len(_KNOTS))])

    def log_odds(self, numbers: Floats, places: Floats) -> Floats:
        found: Floats = numbers[:, :1] + numbers[:, 1:2] * places
        for knot, bend in zip(_KNOTS, numbers[:, 2:].T, strict=True):
            outwards = np.maximum if knot > 0 else np.minimum
            found += bend[:, None] * outwards(places - knot, 0)
        return found

    def surprises(self, numbers: Floats) -> Floats:
        height, slope, bends = np.split(numbers - self.start, [1, 2], axis=1)
        return np.hstack(
            [
                height / _HEIGHT_DOUBT,
                mostly_within(slope, self._belief.doubt),
                mostly_within(bends, self._belief.bend),
            ]
        )


def _released_area(evidence: Evidence, widening: float) -> Area:
    """One class's area, whose interval holds whether a bin's rows are tied or lie on the curve.

    The interval is found for the area's normal quantile. It then reaches further down by the
    allowance for overfitting, and further up by what the bins may hide.
    """

    def ordered(slices: Floats) -> Floats:
        return _quantile(_area(slices.reshape(*slices.shape[:-2], -1)))

    def tied(slices: Floats) -> Floats:
        return _quantile(_area(slices.sum(axis=-1)))

    fitted, sharp = (Smoothed(evidence, _ByPlace(evidence, each)) for each in (_USUAL, _SHARP))
    slices, z, figures = fitted.slices, z_score(1), (ordered, tied)
    counts = slices.sum(axis=-1)
    low = ndtr(min(each(slices) - z * fitted.deviation(each) for each in figures))
    low -= _OPTIMISM * (widening - 1) * z * _sampling_error(counts)
    if_tied = ndtr(tied(slices) + z * fitted.deviation(tied))
    if_ordered = max(ordered(each.slices) + z * each.deviation(ordered) for each in (fitted, sharp))
    high = max(ndtr(if_ordered), if_tied + _hidden(counts))
    return Area(float(ndtr(ordered(slices))), *np.clip([low, high], 0, 1).tolist())


def _hidden(counts: Floats) -> float:
    """How much the area may gain from an order within bins that no curve through them foretells.

    A tied pair that is in order gains a half. Any pair in an open bin may be. Of those in closed
    bins, the more may be the fewer bins the rows lie in: all of them, if there is just one.
    """
    ties = _shares(counts).prod(axis=0)
    return float(ties[0] + ties[-1] + ties[1:-1].sum() ** 2) / 2


def _shares(counts: Floats) -> Floats:
    shares: Floats = counts / counts.sum(axis=-1, keepdims=True).clip(min=np.finfo(float).tiny)
    return shares


def _area(counts: Floats) -> Floats:
    """The area for counts of other rows and of the class's own, as (..., 2, rising scores).

    A tie counts for a half.
    """
    others, own = np.moveaxis(_shares(counts), -2, 0)
    area: Floats = np.vecdot(own, others.cumsum(axis=-1) - others / 2)
    return area


def _sampling_error(counts: Floats) -> float:
    """DeLong's deviation of the area, for counts as (2, rising scores)."""
    shares = _shares(counts)
    below = shares.cumsum(axis=1) - shares / 2
    pulls = np.stack([1 - below[1], below[0]]) - _area(counts)
    return float(np.sqrt((np.vecdot(shares, pulls**2) / counts.sum(axis=1).clip(min=1)).sum()))


def _quantile(area: Floats) -> Floats:
    quantile: Floats = ndtri(np.clip(area, _NEARLY_ZERO, 1 - _NEARLY_ZERO))
    return quantile


def _mean(areas: Sequence[Area]) -> Estimated:
    """The areas' mean, with an interval that holds however their errors go together."""
    if not areas:
        return Estimated(estimate=None, interval=None)
    value, low, high = np.clip([fmean(each) for each in zip(*areas, strict=True)], 0, 1).tolist()
    return Estimated(estimate=value, interval=[low, high])
