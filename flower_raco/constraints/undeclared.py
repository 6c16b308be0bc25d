"""Decide when the *undeclared group* counts in training, and in judging if a constraint is met.

That group holds the records whose value in a group column is empty or not a declared category.
Most tables have no such records, or only a handful. The group's released rates are then pure noise,
which must neither steer training nor leave every verdict undecided. If the group is large enough,
it is bounded like any other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.estimate import Estimate, estimate, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.resolution import MARGIN_DEVIATIONS, max_margin
from flower_raco.core.base.arrays import Floats, Mask

_EXISTENCE_DEVIATIONS = 4.0
"""How many standard deviations above zero a group's noisy size must be to show it is not empty.

Noise alone gets that far once in 30,000 times.
"""
_MAX_ERROR_FOR_TRAINING = 2.0
"""The most error, in multiples of `max_margin`, at which training heeds the undeclared group.

That group holds the records with an empty or undeclared group value, and the error is that of its
rate. If the group is smaller, the model cannot tell its members from similar records. In
experiments, training for such a group cost up to five points of accuracy, and often failed anyway.
"""
_MIN_DIVISOR = 0.01
"""The smallest divisor that is assumed for a ratio, which keeps the ratio's error finite."""
_COMPARABLE_ERROR = 2.0
"""A rate is not too noisy if its error is at most this multiple of a typical declared group's."""


def possibly_empty(constraint: Inequalities, histogram: Histogram) -> Mask:
    """Return a mask of the undeclared group's rates whose noisy denominator may really be zero.

    The undeclared group holds the records whose group value is empty or not a declared category.

    Args:
        constraint: The constraint. The mask has an entry for each of its rates.
        histogram: The counts of predictions by label and group, for all the constraints.
    """
    if not constraint.is_undeclared.any():
        return constraint.is_undeclared
    part = histogram.within(constraint.partition.span)
    noise = 0.0 if part.is_sample else np.linalg.norm(part.errors(constraint.among), axis=1)
    may_be_empty = part.total(constraint.among) <= _EXISTENCE_DEVIATIONS * noise + 1e-3 * part.unit
    return constraint.is_undeclared & may_be_empty


def too_few_for_a_margin(constraint: Inequalities, histogram: Histogram) -> Mask:
    """Return a mask of the undeclared group's rates that are too noisy to confirm the bound.

    The undeclared group holds the records whose group value is empty or not a declared category.
    These rates could not be judged "met" even if training tightened the bound by `max_margin`.

    Args:
        constraint: The constraint. The mask has an entry for each of its rates.
        histogram: The counts of predictions by label and group, for all the constraints.
    """
    return _too_noisy(constraint, histogram, max_margin(constraint))


def ignored_rates(constraint: Inequalities, histogram: Histogram) -> Mask:
    """Return a mask of the undeclared group's rates that are too noisy to train on or to judge.

    The undeclared group holds the records whose group value is empty or not a declared category.

    Args:
        constraint: The constraint. The mask has an entry for each of its rates.
        histogram: The counts of predictions by label and group, for all the constraints.
    """
    return _too_noisy(constraint, histogram, _MAX_ERROR_FOR_TRAINING * max_margin(constraint))


def _too_noisy(constraint: Inequalities, histogram: Histogram, limit: float) -> Mask:
    """Return a mask of the noisy rates of the records whose group is empty or undeclared.

    A rate is noisy if its error is above `limit`, and far above a typical declared group's. Rates
    whose denominator may be empty are always included.
    """
    if not constraint.is_undeclared.any():
        return constraint.is_undeclared
    errors = _half_widths(constraint, histogram, z_score(1))
    typical = np.median(np.minimum(errors[~constraint.is_undeclared], 1))
    is_noisy: Mask = errors > max(limit, _COMPARABLE_ERROR * typical)
    return (constraint.is_undeclared & is_noisy) | possibly_empty(constraint, histogram)


def _half_widths(constraint: Inequalities, histogram: Histogram, z: float) -> Floats:
    """Return how far `z` standard deviations of error in each rate move the constrained value."""
    rates = rate_intervals(constraint, constraint.own_part(histogram), z)
    weights = np.abs(constraint.linear(constraint.bound)[0])
    if constraint.over.any():
        # Divide by a typical rate. With its own rate, a worse-treated group would look noisier.
        weights /= max(float(np.median(rates.values[~constraint.is_undeclared])), _MIN_DIVISOR)
    return np.where(rates.known, weights.max(axis=0) * (rates.high - rates.low) / 2, np.inf)


def estimate_all(constraints: Sequence[Inequalities], histogram: Histogram) -> list[Estimate]:
    """Return an estimate of each constraint, with intervals that jointly have 95% coverage.

    Args:
        constraints: All the constraints of a job.
        histogram: The counts of predictions by label and group, for all the constraints.
    """
    return [
        estimate_one(constraint, histogram, claims=len(constraints)) for constraint in constraints
    ]


def estimate_one(constraint: Inequalities, histogram: Histogram, claims: int) -> Estimate:
    """Estimate one constraint, without those rates of the undeclared group that are too noisy.

    The undeclared group holds the records whose group value is empty or not a declared category.
    The rates that `ignored_rates` selects are always left out. If the constraint is then neither
    clearly met nor clearly missed, the group's rates that are too noisy to verify the bound are
    left out too. If the ignored rates show a clear miss despite their noise, the estimate records
    that in `figure_with_left_out`.

    Args:
        constraint: The constraint in array form.
        histogram: The counts to estimate it from.
        claims: The number of constraints whose intervals must hold together.

    Returns:
        The estimate, which lists the rates that were left out.
    """

    def without(rates: Mask) -> Estimate:
        result = estimate(constraint.without(rates), histogram, claims)
        # In a segment of `within`, a rate also goes if all those that it is compared with go.
        kept = set(result.constraint.rates)
        dropped = (rate for rate in constraint.rates if rate.is_undeclared and rate not in kept)
        return replace(result, left_out=tuple(dropped))

    empty, few = possibly_empty(constraint, histogram), ignored_rates(constraint, histogram)
    result = without(few)
    if result.verdict == "undecided" and result.constraint.is_undeclared.any():
        unverifiable = _half_widths(constraint, histogram, MARGIN_DEVIATIONS) > max_margin(
            constraint
        )
        result = without(few | (constraint.is_undeclared & unverifiable))
    if result.verdict != "missed" and (few != empty).any():
        with_all = without(empty)
        if with_all.verdict == "missed":
            return replace(result, figure_with_left_out=with_all.value)
    return result
