"""Drift: how the shares of labels, predictions, groups and scores moved since a model's training.

Both sides are noisy samples. A share counts as shifted only if the interval of its change leaves
out zero, and all the intervals hold together.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flower_raco.assessment.calibration import stated_at
from flower_raco.assessment.results import (
    Assessment,
    Calibration,
    Drift,
    DriftingKind,
    Estimated,
    ShareChange,
)
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats
from flower_raco.core.statistics.counts import row_weight

_BAND_LEVELS = 0.25, 0.5, 0.75, 0.9
"""The quantiles of the training's scores at which they are cut into bands.

Few bands keep each share well above the noise. The top tenth has its own, since models act on it.
"""
_MIN_BAND = 0.03
"""The least share of the training's rows in a band. A smaller band is merged with the next."""
_MIN_SIGMAS = 4.0
"""Scores are compared only if their count exceeds this many standard deviations of its noise."""


class _Share(NamedTuple):
    """A share of some records, with the variance of its estimate for their population."""

    value: float
    variance: float
    records: float = np.inf
    """The number of records, if `variance` still lacks their sampling error."""


class _Pair(NamedTuple):
    """One share in the training and in the validation."""

    of: DriftingKind
    name: str
    before: _Share | None
    after: _Share | None


def drift_between(
    training: Assessment,
    has_sampling_error: bool,
    validation: Assessment,
    scores: tuple[Floats, float] | None,
    person: str | None,
) -> Drift:
    """Compare each share that both a training and a later validation have measured.

    Args:
        training: The private evaluation in the training's report.
        has_sampling_error: Whether the training's intervals allow for sampling error already, as
            those on an evaluation split do. The validation's always do.
        validation: The validation's results.
        scores: The validation's noisy histogram of scores in the training's bins, as (classes, 2,
            bins), and the standard deviation of its noise. None if it cannot be compared.
        person: The column that identifies a person in both jobs, or None if each row is one.

    Returns:
        The change in each share, and whether any has shifted.
    """
    counted = training.weights.effective_records if training.weights else training.records
    records = np.inf if has_sampling_error else max(counted or 0, 1)
    earlier = dict(_shares(training))
    pairs = [
        _Pair(*key, _from_interval(earlier[key], records), _from_interval(share))
        for key, share in _shares(validation)
        if key in earlier
    ]
    if scores and training.calibration:
        pairs += _score_bands(training.calibration, *scores, person)
    changes = _changes(pairs)
    return Drift(shifted=any(each.shifted for each in changes), shares=changes)


def shares_differ(one: Assessment, other: Assessment) -> bool:
    """Return whether two sets of records have clearly different shares of labels or groups.

    Args:
        one: The results of a private evaluation.
        other: Those of another, which may be of another model.
    """
    earlier = dict(_shares(one))
    pairs = [
        _Pair(*key, _from_interval(earlier[key]), _from_interval(share))
        for key, share in _shares(other)
        if key in earlier and key[0] != "prediction"
    ]
    return any(each.shifted for each in _changes(pairs))


def _changes(pairs: Sequence[_Pair]) -> list[ShareChange]:
    """Return the change in each share that is known twice. The intervals hold together."""
    known = [(of, name, before, after) for of, name, before, after in pairs if before and after]
    return [_change(*each, z_score(len(known))) for each in known]


def _shares(results: Assessment) -> Iterator[tuple[tuple[DriftingKind, str], Estimated]]:
    """Yield each share of labels, predictions and groups. Of two classes, only one is needed."""
    classes = results.classes[1:] if len(results.classes) == 2 else results.classes
    yield from ((("label", str(each.value)), each.share) for each in classes)
    yield from ((("prediction", str(each.value)), each.predicted) for each in classes)
    yield from ((("group", each.title), each.share) for each in results.groups)


def _from_interval(share: Estimated, records: float = np.inf) -> _Share | None:
    """Recover a share's variance from the longer side of its interval. None if it is unknown."""
    if share.estimate is None or share.interval is None:
        return None
    margin = max(abs(end - share.estimate) for end in share.interval)
    return _Share(share.estimate, (margin / z_score(1)) ** 2, records)


def _score_bands(
    calibration: Calibration, counts: Floats, sigma: float, person: str | None
) -> Iterator[_Pair]:
    """Yield the share of the rows in each band of each class's scores, before and after."""
    # A person's rows weigh up to 1 in all, and may all fall in one band. So the number of
    # independent draws is taken to be the total weight. The training's counts are stored as rows.
    unit = row_weight(person)
    for index, (curve, later) in enumerate(zip(calibration.classes, counts, strict=True)):
        cuts = _cuts(np.array(curve.rows))
        stated = stated_at(calibration, index, np.array(calibration.edges))
        for start, stop in pairwise(cuts if len(cuts) > 2 else ()):
            low = f"{stated[start - 1]:.3g}" if start else "0"
            high = f"{stated[stop - 1]:.3g}" if stop < len(curve.rows) else "1"
            band = slice(start, stop)
            before = _band_share(unit * np.array(curve.released), unit * calibration.noise, band)
            after = _band_share(later, sigma, band)
            yield _Pair("score", f"{curve.value}, from {low} to {high}", before, after)


def _cuts(rows: Floats) -> list[int]:
    """Return the indices of the bins at which the bands start, followed by the number of bins."""
    below = np.append(0, rows.cumsum()) / max(rows.sum(), np.finfo(float).tiny)
    cuts = [0]
    for level in _BAND_LEVELS:
        cut = int(np.abs(below - level).argmin())
        if min(below[cut] - below[cuts[-1]], 1 - below[cut]) >= _MIN_BAND:
            cuts.append(cut)
    return [*cuts, len(rows)]


def _band_share(counts: Floats, sigma: float, band: slice) -> _Share | None:
    """Return the share of a noisy histogram's rows in some bins, or None if the noise hides it."""
    total = counts.sum()
    if total <= _MIN_SIGMAS * sigma * np.sqrt(counts.size):
        return None
    share = float(np.clip(counts[:, band].sum() / total, 0, 1))
    inside = counts[:, band].size
    squares = inside * (1 - share) ** 2 + (counts.size - inside) * share**2
    return _Share(share, squares * (sigma / total) ** 2, total)


def _change(of: DriftingKind, name: str, before: _Share, after: _Share, z: float) -> ShareChange:
    """Return the change in one share, with an interval of `z` standard deviations."""
    # The share that is nearer to a half has the larger sampling error, and stands for both.
    spread = max(each.value * (1 - each.value) for each in (before, after))
    variance = sum(each.variance + spread / each.records for each in (before, after))
    change, margin = after.value - before.value, z * np.sqrt(variance)
    return ShareChange(
        of=of,
        name=name,
        before=before.value,
        after=after.value,
        estimate=change,
        interval=np.clip([change - margin, change + margin], -1, 1).tolist(),
        shifted=bool(abs(change) > margin),
    )
