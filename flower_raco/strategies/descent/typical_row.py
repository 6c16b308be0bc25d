"""Estimates the typical encoded row from the noisy feature means in the preliminary statistics.

The preliminary statistics are noisy sums that are released before training. The typical row is used
to centre the features and to fill blank cells. It also shows which one-hot features (those for a
category, a blank or an undeclared value) no training row has.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from flower_raco.analysis import Sums
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.spec.columns import ListColumn, NumberColumn
from flower_raco.core.spec.schema import Schema

FALSE_ALARM = 2e-4
"""The probability that noise alone makes an unused one-hot feature look used, in any one test.

It is small because a table has dozens of such features, and each is tested in every round.
"""
_PRIOR_SIGMA_OF_MEANS = 0.5
"""How far a numeric column's mean is expected to lie from 0, once it is scaled to [-1, 1]."""
_ROUNDING = 2.0**-30
"""The noise assumed in a run without any, so that a feature with a mean of 0 counts as unused."""


class TypicalRow(NamedTuple):
    """The encoded features' noisy means, corrected to values that the declared columns allow."""

    filled: Floats
    """Each feature's mean over the rows that have neither a blank nor an unused value there."""
    blank: Floats
    """The share of the rows at each indicator of a blank or special value. Other entries are 0."""
    is_unused: Mask
    """Which features are one-hot features whose count cannot be told from zero."""
    margins: Floats
    """By how many standard deviations each count exceeds the least that can be told from zero.

    It is infinite for a feature that counts as used whatever its count.
    """

    def mean(self, schema: Schema) -> Floats:
        """Return the mean of all the encoded rows, including those with blanks.

        Args:
            schema: The description of the table.
        """
        mean, spans = self.filled.copy(), schema.feature_slices
        for name, indicators in schema.indicator_slices.items():
            mean[spans[name]] *= 1 - self.blank[indicators].sum()
        return mean + self.blank


def released_typical_row(plan: Plan, release: Release, sums: Sums, total: float) -> TypicalRow:
    """Return the typical encoded row, estimated from the noisy sums released before training.

    The feature means, the feature moments and the strata's sizes each measure some of the features'
    sums. The measurements that were released are combined with inverse-variance weights.

    Args:
        plan: The run's plan.
        release: The plan's release of preliminary statistics.
        sums: The noisy sums of that release.
        total: The noisy number of records.
    """
    radius, pooling = plan.data.radius, math.sqrt(plan.count_of(release))
    measured: list[tuple[Floats, float]] = []
    if "means" in sums:
        measured.append((radius * sums["means"], radius * plan.sigma(release, "means")))
    if "moments" in sums:  # The last feature is a constant 1, so its row and column hold the sums.
        twice, sigma = sums["moments"][-1] + sums["moments"][:, -1], plan.sigma(release, "moments")
        measured.append((radius**2 * twice / 2, radius**2 * sigma / 2**0.5))
    if not measured:
        return assumed_typical_row(plan.data)
    if plan.epsilon is None:
        return typical_row(plan.data, measured[0][0] / total, _ROUNDING)
    weights = np.array([np.full(plan.data.width, sigma**-2) for _, sigma in measured]).sum(axis=0)
    weighted = np.array([values / sigma**2 for values, sigma in measured]).sum(axis=0)
    for span, counts, sigma in _group_counts(plan, sums["sizes"], plan.sigma(release, "sizes")):
        weights[span] += sigma**-2
        weighted[span] += counts / sigma**2
    return typical_row(plan.data, weighted / weights / total, weights**-0.5 / pooling / total)


def _group_counts(plan: Plan, sizes: Floats, sigma: float) -> Iterator[tuple[slice, Floats, float]]:
    """Yield each group column's slice of the features, its categories' counts and their noise.

    The counts come from `sizes`, the noisy number of records in each stratum (combination of label
    and group). The noise is a standard deviation.
    """
    spans = plan.data.feature_slices
    for partition in plan.strata.partitions:
        own_sizes = sizes[partition.span]
        for name in set(partition.columns) & set(spans):
            counts = np.bincount(partition.codes(name), own_sizes).astype(np.float64)
            yield spans[name], counts, sigma * math.sqrt(len(own_sizes) / len(counts))


def assumed_typical_row(schema: Schema) -> TypicalRow:
    """Return the typical encoded row to assume if the run does not measure the features' means.

    Numbers lie midway between their bounds, categories are equally common, and no cell is blank.

    Args:
        schema: The description of the table.
    """
    means = np.zeros(schema.width)
    for name in schema.curves:
        hats = schema.hats_in(schema.feature_slices[name])
        means[(hats.start + hats.stop) // 2] = 1
    return typical_row(schema, means, sigmas=1.0)


def typical_row(schema: Schema, means: Floats, sigmas: Floats | float) -> TypicalRow:
    """Return the typical encoded row: the noisy feature means, made consistent with the schema.

    For example, the shares of a column's categories must be at least 0 and add up to 1. This
    removes some of the noise.

    Args:
        schema: The description of the table.
        means: The noisy mean of each feature.
        sigmas: The standard deviation of each mean's noise, which is the same within a column.
    """
    filled, blank = np.zeros(schema.width), np.zeros(schema.width)
    is_unused, sigmas = np.zeros(schema.width, bool), np.broadcast_to(sigmas, schema.width)
    is_tested, sigmas = np.zeros(schema.width, bool), np.where(sigmas > 0, sigmas, _ROUNDING)
    filled[-1], indicator_slices = 1, schema.indicator_slices
    for name, span in schema.feature_slices.items():
        column, own, sigma = schema.columns[name], means[span], sigmas[span.start]
        threshold, last = -scipy.special.ndtri(FALSE_ALARM) * sigma, span.stop - 1
        if column.categories:
            # If the noise would hide even an equal share, a declared category counts as used.
            is_tested[span], is_tested[last] = threshold < 1 / column.width, True
            is_unused[span] = (own < threshold) & is_tested[span]
            is_unused[span.start + own.argmax()] &= not is_unused[span].all()
            filled[span][~is_unused[span]] = _project_onto_simplex(own[~is_unused[span]])
        elif isinstance(column, ListColumn):
            is_tested[span] = threshold < 1 / column.width
            is_unused[span] = (own < threshold) & is_tested[span]
            filled[span] = own.clip(0, 1) * ~is_unused[span]
        elif isinstance(column, NumberColumn):
            indicators = indicator_slices.get(name, slice(0))
            is_tested[indicators], is_unused[indicators] = True, means[indicators] < threshold
            shares = np.where(is_unused[indicators], 0, means[indicators])
            blank[indicators] = shares / max(shares.sum(), 1)
            present = max(1 - blank[indicators].sum(), _ROUNDING)
            shrinkage = 1 / (1 + (sigma / present / _PRIOR_SIGMA_OF_MEANS) ** 2)
            filled[span.start] = shrinkage * np.clip(own[0] / present, -1, 1)
            if schema.additive:
                hats = schema.hats_in(span)
                filled[hats] = _project_onto_simplex(means[hats] / present)
        else:  # An embedding's means are shrunk together, by the James-Stein estimator.
            filled[span] = own * max(1 - len(own) * sigma**2 / (own @ own + _ROUNDING), 0)
    margins = np.where(is_tested, means / sigmas + scipy.special.ndtri(FALSE_ALARM), np.inf)
    return TypicalRow(filled.clip(-1, 1), blank, is_unused, margins)


def _project_onto_simplex(values: Floats) -> Floats:
    """Return the nearest vector whose entries are at least 0 and add up to 1."""
    falling = np.sort(values)[::-1]
    thresholds = (np.cumsum(falling) - 1) / np.arange(1, len(values) + 1)
    return np.asarray(np.maximum(values - thresholds[falling > thresholds][-1], 0))
