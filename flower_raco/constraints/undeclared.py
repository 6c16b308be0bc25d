"""The group of the rows whose group is empty or undeclared, which nobody knows to exist.

Most tables have no such rows, or a handful. Their released rates are then noise, which must neither
steer the training nor keep every verdict undecided. But where there are enough of them,
they are bounded like any other group.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.estimate import Estimate, estimate, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.resolution import DEVIATIONS, room
from flower_raco.core.base.arrays import Floats, Mask

SURELY_THERE = 4.0
"""How many deviations above zero a group's size must lie before the group is taken to exist.

Noise alone reaches that once in 30,000 times.
"""
_WORTH_STEERING = 2.0
"""Rows steer the training if their rate's interval reaches at most so many times the room.

To move fewer rows, which the model cannot tell from their neighbours, it gave up to five points of
accuracy and often failed.
"""
_LEAST_DIVISOR = 0.01
_LIKE_THE_OTHERS = 2.0
"""Rows whose error is at most so many times a declared group's are never too few to train for."""


def maybe_nobody(rows: Inequalities, histogram: Histogram) -> Mask:
    """Find the rates of undeclared rows that may have no record behind them.

    Args:
        rows: A constraint.
        histogram: The counts of all partitions.
    """
    if not rows.is_undeclared.any():
        return rows.is_undeclared
    own = histogram.within(rows.partition.span)
    noise = 0.0 if own.is_sample else np.linalg.norm(own.errors(rows.among), axis=1)
    absent: Mask = rows.is_undeclared & (own.total(rows.among) <= SURELY_THERE * noise + 1e-3)
    return absent


def too_few_for_a_margin(rows: Inequalities, histogram: Histogram) -> Mask:
    """Find the rates of undeclared rows for which no aim inside the bound would earn a `met`.

    Args:
        rows: A constraint.
        histogram: The counts of all partitions.
    """
    return _far_noisier(rows, histogram, room(rows))


def ignored(rows: Inequalities, histogram: Histogram) -> Mask:
    """Find the rates of undeclared rows that neither steer the training nor count in the verdict.

    Args:
        rows: A constraint.
        histogram: The counts of all partitions.
    """
    return _far_noisier(rows, histogram, _WORTH_STEERING * room(rows))


def _far_noisier(rows: Inequalities, histogram: Histogram, limit: float) -> Mask:
    """The undeclared rates whose error is above a limit, and far above a declared rate's."""
    if not rows.is_undeclared.any():
        return rows.is_undeclared
    errors = _errors(rows, histogram, z_score(1))
    usual = np.median(np.minimum(errors[~rows.is_undeclared], 1))
    noisy: Mask = rows.is_undeclared & (errors > max(limit, _LIKE_THE_OTHERS * usual))
    return noisy | maybe_nobody(rows, histogram)


def _errors(rows: Inequalities, histogram: Histogram, deviations: float) -> Floats:
    """How far so many deviations of each rate alone move the constraint's figure."""
    rates = rate_intervals(rows, rows.judged_by(histogram), deviations)
    pulls = np.abs(rows.linear(rows.bound)[0])
    if rows.over.any():  # Over their own rate, rows would seem fewer the worse they are treated.
        pulls /= max(float(np.median(rates.values[~rows.is_undeclared])), _LEAST_DIVISOR)
    return np.where(rates.known, pulls.max(axis=0) * (rates.high - rates.low) / 2, np.inf)


def estimate_all(constraints: Sequence[Inequalities], histogram: Histogram) -> list[Estimate]:
    """Estimate every constraint, with intervals that all hold together with probability 95%.

    Args:
        constraints: All of a job's constraints.
        histogram: The counts of all partitions.
    """
    return [_estimate(rows, histogram, claims=len(constraints)) for rows in constraints]


def _estimate(rows: Inequalities, histogram: Histogram, claims: int) -> Estimate:
    """Leave out the `ignored` rates, and then any unresolved ones that keep a verdict undecided."""

    def without(rates: Mask) -> Estimate:
        found = estimate(rows.without(rates), histogram, claims)
        return replace(found, left_out=tuple(compress(rows.rates, rates)))

    absent, few = maybe_nobody(rows, histogram), ignored(rows, histogram)
    found = without(few)
    if found.verdict == "undecided" and found.rows.is_undeclared.any():
        unresolved = rows.is_undeclared & (_errors(rows, histogram, DEVIATIONS) > room(rows))
        found = without(few | unresolved)
    if found.verdict != "missed" and (few != absent).any():
        with_all = without(absent)
        if with_all.verdict == "missed":
            return replace(found, figure_with_left_out=with_all.value)
    return found
