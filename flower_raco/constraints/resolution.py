"""How far inside a bound training must stay, and how large a group must be to verify the bound.

Whether a constraint is met is judged from noisy counts, so the verdict on a model that is exactly
at its bound would be "undecided". Training therefore tightens each bound by a margin, which grows
with that noise.
"""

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

MARGIN_DEVIATIONS = 3.5
"""How far inside a bound training aims, in standard deviations of the final evaluation's error.

That is usually enough for the evaluation to confirm that the bound is met.
"""
_MAX_OPTIMISM = 0.3
"""The most that a bound is tightened further to offset overfitting, as a share of `max_margin`.

The cap keeps the tightened bound attainable.
"""


def max_margin(constraint: Inequalities) -> float:
    """Return the largest margin by which training may tighten a bound.

    It is a share of the distance from the bound to a perfect value (such as a gap of 0), usually a
    half. A gap between groups gets more, because closing a small group's gap costs little accuracy.
    A rate such as precision gets less, because tightening it shrinks its denominator, which adds
    noise.

    Args:
        constraint: The constraint whose bound is tightened.
    """
    perfect = constraint.reach[0] if constraint.sign > 0 else constraint.reach[1]
    is_gap = constraint.compares and constraint.reach[0] == 0
    share = 0.25 if constraint.counts_predictions else 0.7 if is_gap else 0.5
    return share * abs(constraint.bound - perfect)


def standard_errors(constraint: Inequalities, evaluation: Histogram) -> Floats:
    """Return the standard error with which an evaluation will measure each inequality's value.

    Args:
        constraint: The constraint. Sampling error is included if its bound applies to new records.
        evaluation: The expected counts of predictions by label and group, with the evaluation's
            error.
    """
    part = constraint.own_part(evaluation)
    values = constraint.values(part.mass)
    sizes = np.maximum(constraint.sizes(part.mass), 1e-3 * part.unit)
    errors = part.errors(constraint.slopes(values, sizes))
    linear_errors = constraint.linear(constraint.bound)[0] @ errors
    return np.asarray(np.linalg.norm(linear_errors, axis=1) / constraint.divisors(values))


def tightened_bounds(
    constraint: Inequalities, evaluation: NoisyHistogram, extra: Floats | float
) -> Floats:
    """Return the bound that training aims for in each inequality: the job's bound, with a margin.

    Args:
        constraint: The constraint whose bound is tightened.
        evaluation: The expected counts of predictions by label and group, with the private
            evaluation's noise.
        extra: An addition to the margin, for all the inequalities or for each. The margin is still
            capped at `max_margin`.
    """
    wanted = MARGIN_DEVIATIONS * standard_errors(constraint, evaluation) + extra
    margins: Floats = np.minimum(wanted, max_margin(constraint))
    return constraint.bound - constraint.sign * (margins + _optimism(constraint, evaluation))


def _optimism(constraint: Inequalities, evaluation: NoisyHistogram) -> Floats | float:
    """Estimate how much better each constrained value is on training records than held-out ones.

    This is added after the margin is capped at `max_margin`, because it only offsets overfitting.
    It does not move the metric on new records any further inside the bound.
    """
    if not (constraint.on_population and isinstance(evaluation, FittedHistogram)):
        return 0.0
    sample = SampledHistogram(evaluation.mass.clip(min=0), weighting=evaluation.weighting)
    sampling = standard_errors(constraint, sample)
    expected = optimism_for(evaluation.fit, constraint.reads_label) * sampling
    return np.minimum(expected, _MAX_OPTIMISM * max_margin(constraint))


class Resolution(NamedTuple):
    """The smallest group for which the private evaluation can confirm that a bound is met.

    Attributes:
        size: How many records the group needs. It is infinite if the bound allows no margin.
        counted: Which records `size` counts, such as "records with the label".
    """

    size: float
    counted: str


def smallest_group(
    constraint: Inequalities,
    centred_sigma: float,
    size_sigma: float,
    fit: float = 0.0,
    hits: HitsNoise | None = None,
) -> Resolution:
    """Return how many records a rate needs in its denominator for the bound to be verified.

    At that size, the margin by which training must tighten the bound to allow for the error equals
    the largest margin allowed, `max_margin`. The calculation assumes a rate near 0 or 1, where the
    noise is largest, and that any other group is much larger.

    Args:
        constraint: The constraint. Sampling error is included if its bound applies to new records.
        centred_sigma: The standard deviation of the noise in the evaluation's centred histogram.
        size_sigma: The standard deviation of the noise in its strata's sizes.
        fit: How much the model can have overfitted the evaluated records, as from `fit_of`.
        hits: The noise in the evaluation's statistic `hits`, if it releases that.
    """
    constraint = constraint.without(constraint.is_undeclared)
    hits = hits and hits.of(constraint.partition.span)
    empty = NoisyHistogram(np.zeros(constraint.of.shape[1:]), centred_sigma, size_sigma, hits=hits)
    count_noise = np.linalg.norm(empty.errors(constraint.of), axis=1)
    by_label = constraint.among[..., 0].reshape(-1, constraint.partition.labels)
    if (constraint.over != 0).any():
        counted = "records predicted as the class"
    elif constraint.counts_predictions:
        counted = "predictions of the class"
    elif by_label.all(axis=1).any():
        counted = "records"
    else:
        counted = "records with the label"
    # A group has fewer strata than "the rest", so its rate is the least noisy in an inequality.
    noise = np.where(constraint.uses, count_noise, np.inf).min(axis=1).max()
    allowed = (max_margin(constraint) / MARGIN_DEVIATIONS / np.abs(constraint.weights).max()) ** 2
    if not allowed:
        return Resolution(np.inf, counted)
    # Solve (noise / size)^2 + sampling / size = allowed, which is the largest tolerable variance.
    widening = widening_for(fit, constraint.reads_label)
    sampling = widening**2 * _record_variance(constraint) if constraint.on_population else 0.0
    size = (sampling + np.sqrt(sampling**2 + 4 * allowed * noise**2)) / (2 * allowed)
    return Resolution(size, counted)


def _record_variance(constraint: Inequalities) -> float:
    """Return the sampling variance that one record adds to a rate.

    For a bound p on a single rate it is p(1 - p). Otherwise it is the largest possible, 0.25.
    """
    is_rate = not constraint.compares and constraint.reach == (0, 1)
    return constraint.bound * (1 - constraint.bound) if is_rate else 0.25
