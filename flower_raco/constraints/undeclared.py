"""The group of the rows whose group is empty or undeclared, which nobody knows to exist.

Most tables have no such rows, or a handful. Their released rates are then noise, which must neither
steer the training nor keep every verdict undecided. But where there are enough of them to show a
gap, they are bounded like any other group.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from flower_raco.arrays import Mask
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.estimate import Estimate, estimate, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.resolution import DEVIATIONS, room

SURELY_THERE = 4.0
"""How many deviations above zero a group's size must lie before the group is taken to exist.

Noise alone reaches that once in 30,000 times.
"""
_REACH = z_score(1)


def maybe_nobody(rows: Rows, histogram: Histogram) -> Mask:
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


def too_few(rows: Rows, histogram: Histogram, deviations: float = _REACH) -> Mask:
    """Find the rates of undeclared rows whose own error is more than training can leave room for.

    Args:
        rows: A constraint.
        histogram: The counts of all partitions.
        deviations: How many deviations of a rate must fit into that room. By default it is as many
            as an interval reaches, without which a verdict can hardly be `met`.
    """
    if not rows.is_undeclared.any():
        return rows.is_undeclared
    rates = rate_intervals(rows, rows.judged_by(histogram), deviations)
    pulls = np.abs(rows.linear(rows.bound)[0]) / rows.divisors(rates.values)[:, None]
    errors = pulls.max(axis=0) * (rates.high - rates.low) / 2
    unresolved: Mask = rows.is_undeclared & (~rates.known | (errors > room(rows)))
    return unresolved | maybe_nobody(rows, histogram)


def estimate_all(constraints: Sequence[Rows], histogram: Histogram) -> list[Estimate]:
    """Estimate every constraint, with intervals that all hold together with probability 95%.

    Undeclared rows are left out only if the verdict is undecided with them, and they are fewer than
    the check resolves.

    Args:
        constraints: All of a job's constraints.
        histogram: The counts of all partitions.
    """

    def without(rows: Rows, rates: Mask) -> Estimate:
        found = estimate(rows.without(rates), histogram, claims=len(constraints))
        return replace(found, left_out=tuple(compress(rows.rates, rates)))

    estimates = []
    for rows in constraints:
        absent, few = maybe_nobody(rows, histogram), too_few(rows, histogram, DEVIATIONS)
        found = without(rows, absent)
        if found.verdict == "undecided" and (few != absent).any():
            found = without(rows, few)
        estimates.append(found)
    return estimates
