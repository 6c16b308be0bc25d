"""How well scores rank the rows: the area under the ROC curve, and its error."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from flower_raco.arrays import Floats, Mask
from flower_raco.assessment.model import Estimated
from flower_raco.constraints.estimate import z_score


class Area(NamedTuple):
    """The chance that a row of a class outranks one of another. A tie counts for a half."""

    value: float
    deviation: float
    tied: float
    """The share of such pairs whose scores lie in one bin."""


def area_of(counts: Floats, variances: Floats) -> Area | None:
    """The area for counts of other rows and of the class's own, as (2, bins of rising scores).

    Its deviation is by the delta method, which for exact counts is DeLong's. There is no area
    where either kind of row may be missing.
    """
    totals = counts.sum(axis=1, keepdims=True)
    if (totals <= 0).any():
        return None
    others, own = shares = counts / totals
    below = shares.cumsum(axis=1) - shares / 2
    value = float(own @ below[0])
    pulls = (np.stack([1 - below[1], below[0]]) - value) / totals
    return Area(value, math.sqrt((pulls**2 * variances).sum()), float(own @ others))


def exact_auc(scores: Floats, is_own: Mask) -> Estimated:
    """The mean area over the classes that are present, from arrays of (classes, rows)."""
    areas = []
    for each, own in zip(scores, is_own, strict=True):
        values, places = np.unique(each, return_inverse=True)
        counts = np.stack([np.bincount(places, kind, len(values)) for kind in (~own, own)]).astype(
            float
        )
        areas.append(area_of(counts, counts))
    return mean_area([area._replace(tied=0) for area in areas if area])


def mean_area(areas: Sequence[Area]) -> Estimated:
    """The areas' mean, with an interval that holds however their errors go together.

    The interval reaches further up by what ties may hide: that a model orders the pairs within a
    bin as well as it does the others.
    """
    if not areas:
        return Estimated(estimate=None, interval=None)
    value, deviation, tied = map(fmean, zip(*areas, strict=True))
    untied = 0.5 + (value - 0.5) / (1 - tied) if tied < 1 else 1.0
    reach = z_score(1) * deviation
    ends = np.clip([min(value, untied) - reach, max(value, untied) + reach], 0, 1)
    return Estimated(estimate=np.clip(value, 0, 1), interval=ends.tolist())
