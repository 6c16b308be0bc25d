"""What the server makes of the survey's noisy moments: a basis that centres and whitens rows."""

import math
from typing import NamedTuple

import numpy as np

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.strategies.descent.typical_row import TypicalRow

FLOOR = 0.22
"""The whitening floor, as a share of the largest eigenvalue of the moments' noise.

A higher one leaves collinear columns unfitted after the few steps. With a lower one, a correlation
that the noise hides would be stretched until the steps along it swing.
"""
LEAST_FLOOR = 1e-7
"""The floor without noise. It stretches by up to 3,000, which the sites' arithmetic allows."""
DAMPING_ROWS = 150
"""Without noise, each slot's and hat's variance is raised as if so many more rows had it.

The few steps then hold back a rare category's effect about as scikit-learn's usual ridge penalty
does. Otherwise a small table would get a worse model from a larger budget.
"""
_DAMPING_OF_NOISE = 3.0
"""How many times the floor is taken off that rise. Noise shortens the steps as well."""
_ROUNDING_VARIANCE = 1e-9
"""A variance that the sites' rounding of features to 16 bits can account for."""
_USUAL_SPREAD = 0.3
"""The share that a number is expected to have of the most variance that its mean allows."""
_LEAST_USUAL_VARIANCE = 0.01
"""What is added to that, so that a mean at a bound does not overrule the released variance."""
_HATS_SPREAD = 0.7
"""The hats' covariance, as a share of that of categories. A row is split between two hats."""
_HATS_SHORTENING = 1.5, 4.0
"""The hats' squared length is divided by the first, plus the second times the floor.

They lengthen every row, and so add noise to the straight lines too. With much noise no curve will
bend, so they are kept short. For uneven classes, the floor counts as that much higher.
"""


class WhiteningEstimate(NamedTuple):
    """A basis, and what is known of the rows times that basis."""

    basis: Floats
    covariance: Floats
    reach: Floats
    """How large each whitened feature is in a rare row, such as one of a rare category."""
    floor: float
    directions: float
    """How many directions of the features stand above the noise, and so can be fitted."""


def whiten(
    schema: Schema,
    row: TypicalRow,
    moments: Floats,
    sigma: float,
    evenness: float,
    total: float = math.inf,
) -> WhiteningEstimate:
    """Find the basis under which the features are centred, and their covariance is about 1.

    A blank or unused slot first stands for its column's typical cell. No direction is stretched by
    more than one over the root of the floor. The hats come last, and keep only what the other
    features cannot explain. So where their whitened weights are 0, every curve is straight.

    Args:
        schema: The table's description.
        row: The typical row.
        moments: The noisy mean of x xT over the rows x.
        sigma: The deviation of the noise in each of its entries.
        evenness: How even the classes are, from near 0 up to 1 for two of equal size.
        total: The released number of records, with those that a start counts for.
    """
    mean, filling = row.mean(schema), _filling(schema, row)
    is_hat, is_used = np.zeros(schema.width, bool), ~row.is_unused
    slots = schema.feature_slices
    for name in schema.curves:
        is_hat[schema.hats_in(slots[name])] = True
    is_used[-1] = False  # The constant does not vary.
    # The sites round the moments' features. Without noise, only their own means fit them.
    centre = mean if sigma else moments[-1] / math.sqrt(max(moments[-1, -1], LEAST_FLOOR))
    released = filling.T @ ((moments + moments.T) / 2 - np.outer(centre, centre)) @ filling
    covariance = _denoised(released, _expected(schema, row, released, sigma), sigma, is_used)

    floor = max(FLOOR * largest_noise(sigma, (is_used & ~is_hat).sum()), LEAST_FLOOR)
    damping = max(DAMPING_ROWS / total - _DAMPING_OF_NOISE * floor, 0) * (_slots(schema) | is_hat)
    damped = covariance + np.diag(damping)
    stretch = _stretch(damped, floor, is_used, is_hat, evenness)
    # Damping only slows the fit along a direction, so the direction counts as if it had none.
    undamped = _stretch(covariance, floor, is_used, is_hat, evenness) if damping.any() else stretch
    directions = np.vdot(undamped, covariance @ undamped) + 1 / (1 + floor)

    basis = filling @ stretch
    basis[-1, :-1] = -mean[:-1] @ basis[:-1, :-1]
    reach = _reach(schema, mean, np.sqrt(damped.diagonal() + floor))
    reach[-1] = basis[-1, -1]
    return WhiteningEstimate(
        basis, stretch.T @ covariance @ stretch, reach, floor, float(directions)
    )


def _stretch(
    covariance: Floats, floor: float, is_used: Mask, is_hat: Mask, evenness: float
) -> Floats:
    """The matrix that whitens centred rows of this covariance: the lines first, then the hats."""
    lines, hats = np.flatnonzero(is_used & ~is_hat), np.flatnonzero(is_hat)
    stretch = np.diag((covariance.diagonal() + floor) ** -0.5)
    stretch[-1, -1] = (1 + floor) ** -0.5
    root = stretch[np.ix_(lines, lines)] = _inverse_root(covariance[np.ix_(lines, lines)], floor)
    across = covariance[np.ix_(lines, hats)]
    explained = root @ (root @ across)
    bends = _inverse_root(covariance[np.ix_(hats, hats)] - across.T @ explained, floor)
    bends /= math.sqrt(_HATS_SHORTENING[0] + _HATS_SHORTENING[1] * floor / evenness)
    stretch[np.ix_(hats, hats)], stretch[np.ix_(lines, hats)] = bends, -explained @ bends
    return stretch


def largest_noise(sigma: float, width: int) -> float:
    """The largest eigenvalue of the noise in so many features' symmetric moments."""
    return sigma * math.sqrt(2 * width)


def _slots(schema: Schema) -> Mask:
    """Which features are a category's, that of undeclared cells, or an indicator."""
    is_slot = np.zeros(schema.width, bool)
    for name, slot in schema.feature_slices.items():
        is_slot[slot] = bool(schema.columns[name].categories)
    is_slot[list(schema.indicators.values())] = True
    return is_slot


def _reach(schema: Schema, mean: Floats, deviations: Floats) -> Floats:
    """How many deviations from its mean each feature lies in a rare row.

    A slot's rare rows lie at its far end. A number's bounds may be far wider than its values, so it
    is judged by how it crowds its nearer bound: a rare flag does, and a bell curve does not.
    """
    reach: Floats = (1 + np.abs(mean)) / deviations
    columns = schema.columns
    numbers = [
        s.start
        for name, s in schema.feature_slices.items()
        if isinstance(columns[name], NumberColumn)
    ]
    crowding = deviations / np.maximum(1 - np.abs(mean), LEAST_FLOOR)
    reach[numbers] = np.minimum(reach, crowding)[numbers]
    return reach


def _filling(schema: Schema, row: TypicalRow) -> Floats:
    """The matrix that adds its column's typical cell to a row with a blank or an unused slot."""
    filling, is_gap = np.eye(schema.width), row.is_unused | (row.blank > 0)
    for slot in schema.feature_slices.values():
        filling[slot, slot] += np.outer(is_gap[slot], row.filled[slot])
    return filling


def _expected(schema: Schema, row: TypicalRow, released: Floats, sigma: float) -> Floats:
    """The filled rows' covariance if the columns were independent. It follows from the means."""
    expected = np.diag(row.blank * (1 - row.blank))
    for name, slot in schema.feature_slices.items():
        column, means = schema.columns[name], row.filled[slot]
        if column.categories:
            expected[slot, slot] = _of_categories(means)
            continue
        own = np.arange(slot.start, slot.start + column.width)
        most = max(column.radius**2 - (row.filled[own] ** 2).sum(), 0) / column.width
        usual = most
        if isinstance(column, NumberColumn):
            usual = _USUAL_SPREAD * most + _LEAST_USUAL_VARIANCE
        if isinstance(column, NumberColumn) and schema.additive:
            hats = schema.hats_in(slot)
            features = np.column_stack([np.linspace(-1, 1, PIECES + 1), np.eye(PIECES + 1)])
            curve, of_hats = slice(slot.start, hats.stop), _of_categories(row.filled[hats])
            expected[curve, curve] = _HATS_SPREAD * features.T @ of_hats @ features
        trust = usual**2 / (usual**2 + sigma**2 + LEAST_FLOOR**2)
        expected[own, own] = (usual + trust * (released[own, own] - usual)).clip(0, 1)
    return expected


def _of_categories(shares: Floats) -> Floats:
    """The covariance of one-hot features with these means."""
    return np.diag(shares) - np.outer(shares, shares)


def _denoised(released: Floats, expected: Floats, sigma: float, is_used: Mask) -> Floats:
    """The expected covariance, and those departures from it that stand above the noise.

    Shrinking an eigenvalue so leaves the least squared error under such noise (Donoho and Feldman,
    arXiv 2210.04488). Features that are not used get no variance.
    """
    used, covariance = np.ix_(is_used, is_used), np.zeros_like(released)
    values, vectors = np.linalg.eigh(released[used] - expected[used])
    excess = np.maximum(values**2 - largest_noise(sigma, len(values)) ** 2, 0)
    kept = (vectors * np.copysign(np.sqrt(excess), values)) @ vectors.T
    values, vectors = np.linalg.eigh(expected[used] + kept)
    covariance[used] = (vectors * np.maximum(values, 0)) @ vectors.T
    return covariance


def _inverse_root(covariance: Floats, floor: float) -> Floats:
    """The symmetric inverse root of the covariance plus the floor, which rounding cannot flip.

    Without noise, a direction in which the rows do not vary at all is left as it is.
    """
    values, vectors = np.linalg.eigh(covariance)
    if floor == LEAST_FLOOR:
        values[values < _ROUNDING_VARIANCE] = 1
    root: Floats = (vectors / np.sqrt(np.maximum(values, 0) + floor)) @ vectors.T
    return root
