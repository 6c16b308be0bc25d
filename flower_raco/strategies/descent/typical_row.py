"""The typical encoded row, as the server estimates it from a survey's noisy means."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.schema import Schema

FALSE_ALARM = 2e-4
"""The chance that noise alone makes an unused slot look used, in any one test.

A table has dozens of such slots, and each is tested in the survey and in every step.
"""
_SPREAD_OF_MEANS = 0.5
"""How far a number's mean is expected to lie from the middle of its bounds, which are at 1."""
_ROUNDING = 2.0**-30
"""The deviation that is assumed of an exact mean, so that a count of 0 is within its noise."""


class TypicalRow(NamedTuple):
    """The features' means, made consistent with what the schema allows."""

    filled: Floats
    """Each feature's mean over the rows whose cell in its column is neither blank nor unused."""
    blank: Floats
    """The share of blanks at each number's indicator, and 0 at all other features."""
    is_unused: Mask
    """Which features are slots whose count cannot be told from zero."""

    def mean(self, schema: Schema) -> Floats:
        """The mean of all the encoded rows of this schema."""
        mean, slots = self.filled.copy(), schema.feature_slices
        for name, indicator in schema.indicators.items():
            mean[slots[name]] *= 1 - self.blank[indicator]
        return mean + self.blank


def surveyed_row(plan: Plan, survey: Release, sums: Sums, total: float) -> TypicalRow:
    """The typical row by a survey's means and moments, whichever of them it has.

    Args:
        plan: The training's plan.
        survey: The plan's survey.
        sums: The survey's noisy sums.
        total: The released number of records.
    """
    radius, rounds = plan.data.radius, math.sqrt(plan.count_of(survey))
    found: list[tuple[Floats, float]] = []
    if "means" in sums:
        found.append((radius * sums["means"], radius * plan.sigma(survey, "means")))
    if "moments" in sums:  # The last feature is a constant 1, so the last row holds the sums too.
        twice = sums["moments"][-1] + sums["moments"][:, -1]
        found.append((radius**2 * twice / 2, radius**2 * plan.sigma(survey, "moments") / 2**0.5))
    if not found:
        return unsurveyed_row(plan.data)
    if plan.epsilon is None:
        return typical_row(plan.data, found[0][0] / total, _ROUNDING)
    weights = np.array([np.full(plan.data.width, sigma**-2) for _, sigma in found]).sum(axis=0)
    weighted = np.array([values / sigma**2 for values, sigma in found]).sum(axis=0)
    for slot, counts, sigma in _counts_of_groups(plan, sums["sizes"], plan.sigma(survey, "sizes")):
        weights[slot] += sigma**-2
        weighted[slot] += counts / sigma**2
    return typical_row(plan.data, weighted / weights / total, weights**-0.5 / rounds / total)


def _counts_of_groups(
    plan: Plan, sizes: Floats, sigma: float
) -> Iterator[tuple[slice, Floats, float]]:
    """The slot of each feature that also defines groups, with its counts and their noise."""
    slots = plan.data.feature_slices
    for partition in plan.strata.partitions:
        own = sizes[partition.span]
        for name in set(partition.columns) & set(slots):
            counts = np.bincount(partition.codes(name), own).astype(np.float64)
            yield slots[name], counts, sigma * math.sqrt(len(own) / len(counts))


def unsurveyed_row(schema: Schema) -> TypicalRow:
    """The typical row where no means are released: middles, even shares, and no blanks."""
    means = np.zeros(schema.width)
    for name in schema.curves:
        hats = schema.hats_in(schema.feature_slices[name])
        means[(hats.start + hats.stop) // 2] = 1
    return typical_row(schema, means, sigmas=1.0)


def typical_row(schema: Schema, means: Floats, sigmas: Floats | float) -> TypicalRow:
    """Take the noise out of released means, as far as the schema's structure allows.

    Args:
        schema: The table's description.
        means: The noisy mean of each feature.
        sigmas: The deviation of their noise, which is the same throughout a column.
    """
    filled, blank = np.zeros(schema.width), np.zeros(schema.width)
    is_unused, sigmas = np.zeros(schema.width, bool), np.broadcast_to(sigmas, schema.width)
    filled[-1] = 1
    for name, slot in schema.feature_slices.items():
        column, own, sigma = schema.columns[name], means[slot], sigmas[slot.start]
        least = -ndtri(FALSE_ALARM) * sigma
        if column.categories:
            # Where the noise would hide even an equal share, a declared category counts as used.
            is_unused[slot] = (own < least) & (least < 1 / column.width)
            is_unused[slot.stop - 1] = own[-1] < least
            is_unused[slot.start + own.argmax()] &= not is_unused[slot].all()
            filled[slot][~is_unused[slot]] = _nearest_shares(own[~is_unused[slot]])
        elif isinstance(column, NumberColumn):
            last = slot.stop - 1
            if schema.with_indicators:
                is_unused[last] = own[-1] < least
                blank[last] = 0 if is_unused[last] else min(own[-1], 1)
            present = max(1 - blank[last], _ROUNDING)
            trust = 1 / (1 + (sigma / present / _SPREAD_OF_MEANS) ** 2)
            filled[slot.start] = trust * np.clip(own[0] / present, -1, 1)
            if schema.additive:
                hats = schema.hats_in(slot)
                filled[hats] = _nearest_shares(means[hats] / present)
        else:  # An embedding's means are shrunk together, by the rule of James and Stein.
            filled[slot] = own * max(1 - len(own) * sigma**2 / (own @ own + _ROUNDING), 0)
    return TypicalRow(filled.clip(-1, 1), blank, is_unused)


def _nearest_shares(values: Floats) -> Floats:
    """The nearest numbers that are at least 0 and add up to 1."""
    falling = np.sort(values)[::-1]
    cuts = (np.cumsum(falling) - 1) / np.arange(1, len(values) + 1)
    shares: Floats = np.maximum(values - cuts[falling > cuts][-1], 0)
    return shares
