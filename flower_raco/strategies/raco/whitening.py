"""Estimates, from the noisy feature moments, a matrix that centres and whitens the encoded rows.

With whitened features, gradient descent needs only a few steps. The *floor* is added to every
variance before whitening. It grows with the noise, so a small table is hardly whitened, and a large
table is whitened fully. The *hats* are the piecewise linear features that let an additive model's
shape functions bend.
"""

import math
from typing import NamedTuple

import numpy as np

from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.columns import ListColumn, NumberColumn
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.strategies.averages import one_hot_features
from flower_raco.strategies.descent.typical_row import TypicalRow

WHITENING_FLOOR = 0.22
"""What is added to each variance before whitening, as a share of the noise's top eigenvalue.

A higher floor leaves collinear columns unfitted after the few steps. With a lower floor, a
correlation that the noise hides would be stretched until the steps along it oscillate.
"""
_MIN_FLOOR = 1e-7
"""The floor in a run without noise. It lets whitening scale a direction by up to 3,000.

The sites' arithmetic can handle that factor.
"""
_DAMPING_ROWS = 150
"""Without noise, a one-hot or hat feature's variance rises as if this many more rows had it.

The few steps then hold back a rare category's effect about as much as scikit-learn's usual ridge
penalty does. Otherwise a small table would get a worse model from a larger budget.
"""
_DAMPING_RELIEF = 3.0
"""The multiple of the whitening floor that is subtracted from the rise of `_DAMPING_ROWS`.

Less damping is needed under noise, since noise also shortens the steps.
"""
_ROUNDING_VARIANCE = 1e-9
"""A variance that can be explained by the sites' rounding of the features to 16 bits."""
_PRIOR_VARIANCE_SHARE = 0.3
"""A numeric column's prior variance, as a share of the largest variance that its mean allows."""
_MIN_PRIOR_VARIANCE = 0.01
"""Added to a prior variance, so that a mean at a bound cannot overrule the released variance."""
_HAT_COVARIANCE_SHARE = 0.7
"""The hats' covariance as a share of one-hot features', since a row is split between two hats."""
_HAT_DIVISOR, _HAT_DIVISOR_PER_FLOOR = 1.5, 4.0
"""The whitened hats' squared length is divided by the first, plus the second times the floor.

The hats lengthen every row, and so add noise to the straight lines too. Under much noise no shape
function will bend, so the hats are kept short. Unbalanced classes count as a higher floor.
"""


class WhiteningEstimate(NamedTuple):
    """A whitening matrix, and what is known about the rows after multiplying by it."""

    matrix: Floats
    """The matrix for which `rows @ matrix` is centred and whitened."""
    covariance: Floats
    """The whitened rows' covariance. It is less than 1 in directions that the noise hides."""
    rare_values: Floats
    """How large each whitened feature is in a rare row, such as a row with a rare category."""
    floor: float
    """What was added to every variance before whitening."""
    directions: float
    """How many directions of the features stand out from the noise, and so can be fitted."""


def whiten(
    schema: Schema,
    row: TypicalRow,
    moments: Floats,
    sigma: float,
    balance: float,
    total: float = math.inf,
) -> WhiteningEstimate:
    """Return the matrix that centres the features and makes their covariance about the identity.

    A blank or an unused one-hot feature is first replaced by its column's typical value. A floor
    that grows with the noise is added to every variance, so no direction is stretched by more than
    1 / sqrt(floor). The hats, the features that let an additive model's shape functions bend, are
    whitened last, and keep only what the other features cannot explain. So if their whitened
    weights are 0, every shape function is straight.

    Args:
        schema: The description of the table.
        row: The typical row, from the features' noisy means.
        moments: The noisy mean of the outer product of each row with itself.
        sigma: The standard deviation of the noise in each entry of `moments`.
        balance: How balanced the classes are, from near 0 up to 1 for two classes of equal size.
        total: The noisy number of records, plus the number of records that a warm start is worth.
    """
    mean, filling = row.mean(schema), _filling_matrix(schema, row)
    is_hat, is_used = np.zeros(schema.width, bool), ~row.is_unused
    spans = schema.feature_slices
    for name in schema.curves:
        is_hat[schema.hats_in(spans[name])] = True
    is_used[-1] = False  # The constant does not vary.
    is_used[schema.interaction_slots] = False  # Their moments are released later.
    # The sites round the features for the moments. Without noise that rounding matters, so the
    # moments are centred by the means that they contain themselves.
    centre = mean if sigma else moments[-1] / math.sqrt(max(moments[-1, -1], _MIN_FLOOR))
    released = filling.T @ ((moments + moments.T) / 2 - np.outer(centre, centre)) @ filling
    prior = prior_covariance(schema, row, released, sigma)
    covariance = _denoised(released, prior, sigma, is_used)

    floor = max(WHITENING_FLOOR * largest_noise(sigma, (is_used & ~is_hat).sum()), _MIN_FLOOR)
    is_damped = one_hot_features(schema) | is_hat
    damping = max(_DAMPING_ROWS / total - _DAMPING_RELIEF * floor, 0) * is_damped
    damped = covariance + np.diag(damping)
    stretch = _stretch(damped, floor, is_used, is_hat, balance)
    # Damping only slows the fit along a direction, so directions are counted without it.
    undamped = _stretch(covariance, floor, is_used, is_hat, balance) if damping.any() else stretch
    directions = float(np.vdot(undamped, covariance @ undamped) + 1 / (1 + floor))

    matrix = filling @ stretch
    matrix[-1, :-1] = -mean[:-1] @ matrix[:-1, :-1]
    rare = _rare_values(schema, mean, np.sqrt(damped.diagonal() + floor))
    rare[-1] = matrix[-1, -1]
    return WhiteningEstimate(matrix, stretch.T @ covariance @ stretch, rare, floor, directions)


def largest_noise(sigma: float, width: int) -> float:
    """Return about the largest eigenvalue of the noise in the symmetrised feature moments.

    Args:
        sigma: The standard deviation of the noise in each released entry.
        width: The number of features.
    """
    return sigma * math.sqrt(2 * width)


def prior_covariance(schema: Schema, row: TypicalRow, released: Floats, sigma: float) -> Floats:
    """Return the covariance of the rows, with blanks filled, if the columns were independent.

    It follows from the features' means. Only the variances of numeric and embedding columns also
    use `released`.

    Args:
        schema: The description of the table.
        row: The typical row, from the features' noisy means.
        released: The noisy covariance of the rows, with blanks filled.
        sigma: The standard deviation of the noise in each released entry.
    """
    prior = np.diag(row.blank * (1 - row.blank))
    for name, span in schema.feature_slices.items():
        column = schema.columns[name]
        if column.categories:
            prior[span, span] = _one_hot_covariance(row.filled[span])
            continue
        if isinstance(column, ListColumn):
            prior[span, span] = np.diag(row.filled[span] * (1 - row.filled[span]))
            continue
        own = np.arange(span.start, span.start + column.width)
        variance = max(column.radius**2 - (row.filled[own] ** 2).sum(), 0) / column.width
        if isinstance(column, NumberColumn):
            variance = _PRIOR_VARIANCE_SHARE * variance + _MIN_PRIOR_VARIANCE
        if isinstance(column, NumberColumn) and schema.additive:
            hats = schema.hats_in(span)
            at_knots = np.column_stack([np.linspace(-1, 1, PIECES + 1), np.eye(PIECES + 1)])
            block, of_hats = slice(span.start, hats.stop), _one_hot_covariance(row.filled[hats])
            prior[block, block] = _HAT_COVARIANCE_SHARE * at_knots.T @ of_hats @ at_knots
        weight = variance**2 / (variance**2 + sigma**2 + _MIN_FLOOR**2)
        prior[own, own] = (variance + weight * (released[own, own] - variance)).clip(0, 1)
    return prior


def _one_hot_covariance(shares: Floats) -> Floats:
    """Return the covariance of a column's one-hot features, given their means."""
    return np.diag(shares) - np.outer(shares, shares)


def _filling_matrix(schema: Schema, row: TypicalRow) -> Floats:
    """Return the matrix that fills a row's blanks and unused categories with typical values."""
    filling, needs_filling = np.eye(schema.width), row.is_unused | (row.blank > 0)
    for name, span in schema.feature_slices.items():
        if not isinstance(schema.columns[name], ListColumn):
            filling[span, span] += np.outer(needs_filling[span], row.filled[span])
    return filling


def _denoised(released: Floats, prior: Floats, sigma: float, is_used: Mask) -> Floats:
    """Return the prior covariance, plus the differences from it that stand out from the noise.

    This shrinkage of the eigenvalues has the least squared error under such noise (Donoho and
    Feldman, arXiv 2210.04488). Unused features get no variance.
    """
    used, covariance = np.ix_(is_used, is_used), np.zeros_like(released)
    values, vectors = np.linalg.eigh(released[used] - prior[used])
    excess = np.maximum(values**2 - largest_noise(sigma, len(values)) ** 2, 0)
    kept = (vectors * np.copysign(np.sqrt(excess), values)) @ vectors.T
    values, vectors = np.linalg.eigh(prior[used] + kept)
    covariance[used] = (vectors * np.maximum(values, 0)) @ vectors.T
    return covariance


def _stretch(
    covariance: Floats, floor: float, is_used: Mask, is_hat: Mask, balance: float
) -> Floats:
    """Return the matrix that whitens centred rows.

    It whitens the linear features first, and then the hat features of an additive model.
    """
    linear, hats = np.flatnonzero(is_used & ~is_hat), np.flatnonzero(is_hat)
    stretch = np.diag((covariance.diagonal() + floor) ** -0.5)
    stretch[-1, -1] = (1 + floor) ** -0.5
    root = _inverse_root(covariance[np.ix_(linear, linear)], floor)
    stretch[np.ix_(linear, linear)] = root
    cross = covariance[np.ix_(linear, hats)]
    explained = root @ (root @ cross)
    bends = _inverse_root(covariance[np.ix_(hats, hats)] - cross.T @ explained, floor)
    bends /= math.sqrt(_HAT_DIVISOR + _HAT_DIVISOR_PER_FLOOR * floor / balance)
    stretch[np.ix_(hats, hats)], stretch[np.ix_(linear, hats)] = bends, -explained @ bends
    return stretch


def _inverse_root(covariance: Floats, floor: float) -> Floats:
    """Return the symmetric inverse square root of `covariance + floor * identity`.

    The symmetric root is unique, so rounding cannot flip the sign of a direction in it. Without
    noise, a direction in which the rows do not vary at all is left unscaled.
    """
    values, vectors = np.linalg.eigh(covariance)
    if floor == _MIN_FLOOR:
        values[values < _ROUNDING_VARIANCE] = 1
    return np.asarray((vectors / np.sqrt(np.maximum(values, 0) + floor)) @ vectors.T)


def _rare_values(schema: Schema, mean: Floats, sigmas: Floats) -> Floats:
    """Return how many standard deviations from its mean each feature lies in a rare row.

    A one-hot feature's rare value is the end of its range that is far from the mean. A numeric
    column's bounds may be far wider than its values. So it is judged by how close its mean is to
    the nearer bound: a rare flag's mean is very close, and a bell curve's is not.
    """
    rare: Floats = (1 + np.abs(mean)) / sigmas
    columns, spans = schema.columns, schema.feature_slices
    numbers = [spans[name].start for name in spans if isinstance(columns[name], NumberColumn)]
    closeness = sigmas / np.maximum(1 - np.abs(mean), _MIN_FLOOR)
    rare[numbers] = np.minimum(rare, closeness)[numbers]
    return rare
