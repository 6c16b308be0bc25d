"""How finely the check's noise lets a bound be resolved, and so how far inside it to aim."""

from typing import NamedTuple

import numpy as np

from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import (
    FittedHistogram,
    Histogram,
    HitsNoise,
    NoisyHistogram,
    SampledHistogram,
    optimism_for,
    widening_for,
)
from flower_raco.core.base.arrays import Floats

DEVIATIONS = 3.5
"""How many of the check's deviations to aim inside a bound, which usually gets `met`."""
_MOST_OPTIMISM = 0.3
"""The most that is added for optimism, as a share of the `room`, so that no aim is perfection."""


def room(rows: Inequalities) -> float:
    """The most by which training aims inside the bound: a share of the way to a perfect figure.

    Closing a small group's gap costs little accuracy, so a gap gets more than half. Where
    predictions are the denominator, aiming further shrinks it and adds noise, so that gets less.
    """
    perfect = rows.reach[0] if rows.sign > 0 else rows.reach[1]
    is_gap = rows.compares and rows.reach[0] == 0
    share = 0.25 if rows.counts_predictions else 0.7 if is_gap else 0.5
    return share * abs(rows.bound - perfect)


def deviations(rows: Inequalities, check: Histogram) -> Floats:
    """The standard deviation of the error in each line's figure, as the check will find it."""
    own = rows.judged_by(check)
    values = rows.values(own.mass)
    errors = own.errors(rows.slopes(values, np.maximum(rows.sizes(own.mass), 1e-3)))
    result: Floats = np.linalg.norm(rows.linear(rows.bound)[0] @ errors, axis=1)
    return result / rows.divisors(values)


def tightened_bounds(rows: Inequalities, check: NoisyHistogram, cushion: Floats | float) -> Floats:
    """The limit that training sets itself on each line."""
    margins: Floats = np.minimum(DEVIATIONS * deviations(rows, check) + cushion, room(rows))
    return rows.bound - rows.sign * (margins + _optimism(rows, check))


def _optimism(rows: Inequalities, check: NoisyHistogram) -> Floats | float:
    """How much better each line is expected to look on the fitted records than on those set aside.

    It comes on top of the `room`, since it takes the figure on new records no further inside.
    """
    if not (rows.on_population and isinstance(check, FittedHistogram)):
        return 0.0
    sampling = deviations(rows, SampledHistogram(check.mass.clip(min=0)))
    expected = optimism_for(check.fit, rows.reads_label) * sampling
    return np.minimum(expected, _MOST_OPTIMISM * room(rows))


class Resolution(NamedTuple):
    size: float
    counted: str


def smallest_group(
    rows: Inequalities,
    centred_sigma: float,
    size_sigma: float,
    fit: float = 0.0,
    hits: HitsNoise | None = None,
) -> Resolution:
    """How many records a rate needs in its denominator for the bound to be resolved.

    This is for a rate near 0 or 1, where the noise is largest, set against a much larger group.

    Args:
        rows: The constraint. One on the population also needs room for sampling error.
        centred_sigma: The deviation of the noise in the check's histogram.
        size_sigma: The same for its sizes.
        fit: How closely the model is fitted to the check's records.
        hits: The noise in the check's `hits`, if it has them.
    """
    rows = rows.without(rows.is_undeclared)
    hits = hits and hits.of(rows.partition.span)
    check = NoisyHistogram(np.zeros(rows.of.shape[1:]), centred_sigma, size_sigma, hits=hits)
    per_record = np.linalg.norm(check.errors(rows.of), axis=1)
    if (rows.over != 0).any():
        counted = "records predicted as the class"
    elif rows.counts_predictions:
        counted = "predictions of the class"
    elif rows.among[..., 0].reshape(len(rows.rates), -1, rows.partition.labels).all(-1).any():
        counted = "records"
    else:
        counted = "records with the label"
    # A group is made of fewer strata than "the rest" is, so it has the least noise of a line.
    noise = np.where(rows.uses, per_record, np.inf).min(axis=1).max()
    if not (allowed := (room(rows) / DEVIATIONS / np.abs(rows.weights).max()) ** 2):
        return Resolution(np.inf, counted)
    # The size at which (noise / size)^2 + sampling / size is the variance that is allowed.
    widening = widening_for(fit, rows.reads_label)
    sampling = widening**2 * _record_variance(rows) if rows.on_population else 0.0
    size = (sampling + np.sqrt(sampling**2 + 4 * allowed * noise**2)) / (2 * allowed)
    return Resolution(size, counted)


def _record_variance(rows: Inequalities) -> float:
    """The variance of one record's outcome: at the bound if that is on a rate, or else the most."""
    is_rate = not rows.compares and rows.reach == (0, 1)
    return rows.bound * (1 - rows.bound) if is_rate else 0.25
