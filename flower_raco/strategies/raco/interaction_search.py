"""Chooses a `pairs` model's interactions, from released sums alone.

`picked_columns` takes the columns with the strongest effects so far, and divides each into a few
groups. The sites then sum the residuals for every two groups of two columns. `with_found` looks in
those noisy tables for the contrasts that stand out, by matching pursuit, and makes each a feature.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.models.interactions import (
    MAX_GROUPS,
    NUMBER_BINS,
    Interactions,
    column_pairs,
)
from flower_raco.core.spec.schema import PIECES, Schema

_FEW_RANGES, _MANY_RANGES = 4, 6
"""Into how many groups of about equal size a column with an order is cut, by the noise.

Under much noise, smaller groups would hide more interactions than their finer cuts reveal.
"""
_LOW_NOISE = 1e-3
"""A search has `_MANY_RANGES` if the noise in a table's entry is below this share of the rows."""
_MIN_SHARE = 0.012
"""The least share of the rows that a category or a special value needs for a group of its own."""
_MANY_CATEGORIES = 2 * MAX_GROUPS
"""A column with more categories than this is put in the order of their effects, and cut up."""
_MIN_Z = 2.1
"""How many standard deviations a contrast must be from 0. A false one costs less than a miss."""
_EMPTY_SIGMAS = 3.5
"""A group takes part only if its size is this many standard deviations of the noise."""
_MAX_PER_PAIR = 6
"""The most interactions that one search takes from one pair of columns."""
_RESIDUAL_VARIANCE = 0.35
"""The usual mean square of a fitted model's residuals, once clipped and divided by that norm."""
_MIN_VARIANCE = 0.05
"""The least variance that a factor is divided by, so that a rare group's rows stay short."""
FACTOR_SCALE = _MIN_VARIANCE**-0.5
"""The largest value of a standardised factor. Dividing by it brings the factor within [-1, 1]."""

_BIN_MIDDLES = (2 * np.arange(NUMBER_BINS) + 1) / NUMBER_BINS - 1
_HATS = np.maximum(
    1 - np.abs(_BIN_MIDDLES - np.linspace(-1, 1, PIECES + 1)[:, None]) * PIECES / 2, 0
)
"""The value of each hat function in the middle of each bin of a number, as (hats, bins)."""


def _bin_shares(schema: Schema, name: str, mean: Floats) -> Floats:
    """Return the share of the rows in each of a column's bins.

    A number's shares are smooth, since only the means of its hat functions are known.
    """
    span = schema.feature_slices[name]
    if schema.columns[name].categories:
        return mean[span]
    hats = schema.hats_in(span)
    of_ranges = (mean[hats] / _HATS.sum(axis=1)) @ _HATS
    return np.concatenate([of_ranges, mean[hats.stop : span.stop]])


def _bin_effects(schema: Schema, name: str, coefficients: Floats) -> Floats:
    """Return what each of a column's bins adds to each logit, as (logits, bins)."""
    span = schema.feature_slices[name]
    if schema.columns[name].categories:
        return coefficients[:, span]
    hats = schema.hats_in(span)
    of_ranges = coefficients[:, [span.start]] * _BIN_MIDDLES + coefficients[:, hats] @ _HATS
    return np.hstack([of_ranges, coefficients[:, hats.stop : span.stop]])


def picked_columns(
    schema: Schema, unused: Interactions, coefficients: Floats, mean: Floats, noise: float
) -> Interactions:
    """Return interactions, none of them in use, with the columns and the groups to search.

    Args:
        schema: The description of the table.
        unused: A model's interactions before any search.
        coefficients: The model's coefficients so far.
        mean: The mean encoded row.
        noise: The standard deviation that the noise in an entry of the tables of residuals will
            have, as a share of the number of records.
    """
    names, ranges = list(schema.pairable), _MANY_RANGES if noise < _LOW_NOISE else _FEW_RANGES
    shares = [_bin_shares(schema, name, mean) for name in names]
    effects = [_bin_effects(schema, name, coefficients) for name in names]
    effects = [own - (own @ share)[:, None] for own, share in zip(effects, shares, strict=True)]
    variances = [(own**2 @ share).sum() for own, share in zip(effects, shares, strict=True)]
    columns = np.sort(np.argsort(np.negative(variances), kind="stable")[: len(unused.columns)])
    groups = np.zeros_like(unused.groups)
    for own, column in zip(groups, columns, strict=True):
        share, effect = shares[column], effects[column]
        if schema.columns[names[column]].categories:
            strongest = effect[(effect**2 @ share).argmax()]
            own[: len(share)] = _groups_of_categories(share, strongest, ranges)
        else:
            own[: len(share)] = _groups_of_numbers(share, ranges)
    return replace(unused, columns=columns, groups=groups)


def _equal_parts(shares: Floats, count: int) -> Ints:
    """Return the group of each bin, if they are cut in order into `count` of about equal size."""
    middles = (np.cumsum(shares) - shares / 2) / max(shares.sum(), 1e-30)
    parts = np.minimum(middles * count, count - 1).astype(np.int64)
    return np.unique(parts, return_inverse=True)[1]


def _most_common(shares: Floats, count: int) -> Ints:
    """Return the indices of up to `count` bins that are large enough for a group of their own."""
    largest = np.argsort(-shares, kind="stable")[:count]
    return largest[shares[largest] > _MIN_SHARE]


def _groups_of_numbers(shares: Floats, count: int) -> Ints:
    """Return the group of each bin of a number: `count` ranges, then blanks and special values."""
    ranges, special = _equal_parts(shares[:NUMBER_BINS], count), shares[NUMBER_BINS:]
    common = np.sort(_most_common(special, MAX_GROUPS - count - 1))
    groups = np.full(len(special), len(common))
    groups[common] = np.arange(len(common))
    return np.concatenate([ranges, ranges[-1] + 1 + groups])


def _groups_of_categories(shares: Floats, effects: Floats, ranges: int) -> Ints:
    """Return the group of each category. The groups are in the order of their effects."""
    if len(shares) > _MANY_CATEGORIES:
        order, groups = np.argsort(effects, kind="stable"), np.zeros(len(shares), np.int64)
        groups[order] = _equal_parts(shares[order], ranges)
        return groups
    common = _most_common(shares, MAX_GROUPS - 1)
    groups = np.full(len(shares), len(common))
    groups[common[np.argsort(effects[common], kind="stable")]] = np.arange(len(common))
    return groups


class _Contrasts(NamedTuple):
    """The splits of one column's groups in two: one group or the first few, against the rest."""

    directions: Floats
    """Each split as a vector over the groups, with mean 0 and norm 1, as (splits, groups)."""
    spreads: Floats
    """The mean square over the rows of each direction, which sets its sampling error."""
    factors: Floats
    """Each split as a factor: centred over the rows, standardised and scaled to within ±1."""

    @classmethod
    def of(cls, sizes: Floats, sigma: float) -> "_Contrasts | None":
        """Return the splits of a column's groups, from their sizes with noise of deviation `sigma`.

        Groups that may be empty take no part. The result is None unless two groups remain.
        """
        has_rows = sizes > max(_EMPTY_SIGMAS * sigma, _MIN_SHARE / 2 * sizes.sum(), 0)
        count = int(has_rows.sum())
        if count < 2:
            return None
        shares = has_rows * sizes / sizes[has_rows].sum()
        sets = np.vstack([np.tri(count)[:-1], np.eye(count)[1:-1]])
        directions, factors = np.zeros((2, len(sets), MAX_GROUPS))
        centred = sets - sets.mean(axis=1, keepdims=True)
        directions[:, has_rows] = centred / np.linalg.norm(centred, axis=1, keepdims=True)
        inside = (sets @ shares[has_rows])[:, None]
        deviations = np.sqrt(np.maximum(inside * (1 - inside), _MIN_VARIANCE))
        factors[:, has_rows] = (sets - inside) / deviations / FACTOR_SCALE
        return cls(directions, directions**2 @ shares, factors)


class Evidence(NamedTuple):
    """What the sites released for a search, scaled to one pass over all the records."""

    sizes: Floats
    """The statistic `picked_sizes`."""
    size_sigma: float
    """The standard deviation of the noise in each of `sizes`."""
    tables: Floats
    """The statistic `pair_residuals`."""
    table_sigma: float
    """The standard deviation of the noise in each entry of `tables`."""
    records: float
    """The noisy number of records, or with weights the sum of their squares."""


def with_found(schema: Schema, chosen: Interactions, evidence: Evidence) -> Interactions:
    """Return the interactions with the strongest contrasts in the residuals in the unused slots.

    Args:
        schema: The description of the table.
        chosen: The interactions so far, whose columns and groups the evidence is about.
        evidence: The noisy sums.
    """
    has_bins = np.arange(MAX_GROUPS) <= chosen.groups.max(axis=1, keepdims=True)
    contrasts = [_Contrasts.of(own, evidence.size_sigma) for own in has_bins * evidence.sizes]
    tables = zip(column_pairs(schema), evidence.tables.swapaxes(0, 1), strict=True)
    found = []
    for (first, second), table in tables:
        left, right = contrasts[first], contrasts[second]
        if left and right:
            pursuit = _pursuit(table, left, right, evidence.table_sigma, evidence.records)
            found += [(strength, (first, second), own) for strength, own in pursuit]
    found.sort(key=lambda each: -each[0])
    pairs, factors = chosen.pairs.copy(), chosen.factors.copy()
    for slot, (_, pair, own) in zip(np.flatnonzero(~chosen.is_used), found, strict=False):
        pairs[slot], factors[slot] = pair, own
    return Interactions.from_flat(schema, replace(chosen, pairs=pairs, factors=factors).flat)


def _pursuit(
    table: Floats, left: _Contrasts, right: _Contrasts, sigma: float, total: float
) -> Iterator[tuple[float, Floats]]:
    """Yield the chi-squared and the two factors of each contrast that stands out in one table.

    Each is subtracted from the table, of shape (logits, groups, groups), before the next is sought.
    """
    sampling = _RESIDUAL_VARIANCE * total / len(table) * np.outer(left.spreads, right.spreads)
    least = scipy.special.chdtri(len(table), math.erfc(_MIN_Z / math.sqrt(2)))
    for _ in range(_MAX_PER_PAIR):
        strengths = left.directions @ table @ right.directions.T
        chi_squared = (strengths**2).sum(axis=0) / (sigma**2 + sampling)
        i, j = np.unravel_index(chi_squared.argmax(), chi_squared.shape)
        if chi_squared[i, j] < least:
            return
        yield chi_squared[i, j], np.stack([left.factors[i], right.factors[j]])
        table = table - strengths[:, i, j, None, None] * np.outer(
            left.directions[i], right.directions[j]
        )
