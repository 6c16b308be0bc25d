"""The default RaCO-DP's clipping norm and step sizes, which follow from the data and the noise.

A *geometry* is the space in which gradients are clipped and steps are taken. A network uses
`Geometry`, a linear model `WhitenedGeometry`, and a linear model with too many features to whiten
`WideGeometry`. `ShapeShrinkage` filters the noise out of an additive model's whitened steps.
"""

import math
from functools import cached_property

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.raco.whitening import WhiteningEstimate

_NARROWEST_CLIP = 0.35
"""The clipping norm under much noise, as a share of a typical row's norm.

Most gradients are then clipped, and so use all of their sensitivity. A lower norm gains nothing.
"""
_WIDENING_FLOOR = 0.18
"""The whitening floor (a measure of noise) below which the clipping norm widens.

With so little noise, clipping does more harm than the noise does.
"""
_WIDENING_POWER = 1 / 3
"""The clipping norm doubles for each eightfold fall in noise, so the total noise still falls."""
_NARROWING_NOISE = 5e-4
"""Without whitening, the noise at which the clipping norm begins to narrow.

It is the noise for 8,000 rows at epsilon 1.
"""
_WIDEST_UNWHITENED_CLIP = 0.8
"""Without whitening, the clipping norm under little noise, as a share of a typical row's norm.

Adam gains nothing from a wider norm.
"""
_FEW_COLUMNS = 15
"""The number of columns up to which a wide table's steps are not shortened."""
_MAX_LOGIT_NOISE = 0.22
"""The most noise that one step adds to a typical logit. With more, the steps undo each other."""
_MAX_MOVE = 1.5
"""The most that one gradient moves a class's logits, as a root mean square over the rows.

A rare class's curvature grows many times over along such a move, so a longer move overshoots.
"""
_MAX_MOVE_BY_ONE_FEATURE = 3.0
"""The most that one gradient moves a row's logit through a single rare category or flag."""
_REVERSED, _STEADY = -0.3, 0.7
"""Successive gradients are reversed below the first agreement, and steady above the second.

An agreement is 1 for equal gradients, and -1 for opposite ones.
"""
_CURVATURE_RISE, _CURVATURE_FALL = 2.0, 0.7
"""The factors on a logit's assumed curvature after a reversed and after a steady gradient.

The curvature rises faster than it falls, because oscillating steps do harm.
"""
_MAX_CURVATURE_FACTOR = 100.0
"""The cap on the factor by which a logit's assumed curvature rises.

It is needed because rounding errors keep reversing the gradient of a converged model.
"""
_BEND_THRESHOLD = 0.75
"""What is subtracted from a shape function's bend, as a share of the bend of noise alone.

Subtracting all of it would leave half of the false bends at zero, but cost true bends more.
"""
_SAMPLING_SHARE = 0.5
"""The share of a logit's sampling variance that is left in a fitted model's clipped gradients."""


def logit_curvatures(shares: Floats, changes: Floats) -> Floats:
    """Return the loss's curvature for each logit, where 1 is that of two classes of equal size.

    The curvature grows with a class's mean probability, so a rare class needs long steps.

    Args:
        shares: Each class's share of the records.
        changes: How far the penalties move each class's mean probability from that share.
    """
    if len(shares) == 2:
        return np.array([min(4 * (shares.prod() + changes.sum()), 1)])
    return 4 * np.minimum(shares + changes, np.maximum(shares, 1 / 2))


class Geometry(Stateful):
    """The space in which gradients are clipped and steps are taken.

    This base class is the parameters' own space, which a network uses.
    """

    whitening_matrix: Floats | None = None
    """The matrix by which the sites multiply each row before clipping, if there is one."""
    row_norm: float = 5.0
    """The root mean square norm of a row in this space.

    For a network it stands for the norm of a logit's gradient, which is about 5 in a small network.
    """
    step_scale: Floats | float = 1.0
    """The factor on the current step, for all the parameters or for those of each logit."""

    def clip(self, noise: float) -> float:
        """Return the default clipping norm, which narrows as the noise grows.

        Args:
            noise: The standard deviation of the noise in an entry of the mean of all the steps'
                gradients, at a clipping norm of 1. It is divided by the classes' balance, which is
                1 for two classes of equal size and lower if a class is rare.
        """
        narrowing = math.pow(1 + noise / _NARROWING_NOISE, -_WIDENING_POWER)
        return max(_WIDEST_UNWHITENED_CLIP * narrowing, _NARROWEST_CLIP) * self.row_norm

    def unwhitened(self, move: Floats) -> Floats:
        """Return a step in the (possibly whitened) space as a change in the model's parameters.

        Args:
            move: A step or a direction in this space.
        """
        return move if self.whitening_matrix is None else move @ self.whitening_matrix.T


class WideGeometry(Geometry):
    """The unwhitened feature space, for a linear model with too many features to whiten.

    Steps get shorter as the number of columns grows, because every column moves the logit.

    Args:
        radius: The largest norm of an encoded row.
    """

    def __init__(self, radius: float) -> None:
        self.row_norm = radius / 2
        self.step_scale = math.pow(min(_FEW_COLUMNS / radius**2, 1), 0.75)


class WhitenedGeometry(Geometry):
    """The space in which the features are centred, and their covariance is about the identity.

    Until `adopt` is called, the features are left as they are.

    Args:
        outputs: The number of logits.
        width: The number of encoded features, including the constant.
    """

    whitening_matrix: Floats = saved("basis")
    mean: Floats = saved("mean")
    """The mean row, before it is whitened."""
    row_norm: float = saved("row_norm", 1.0)
    covariance: Floats = saved("covariance")
    """The whitened rows' covariance. It is less than 1 in directions that the noise hides."""
    rare_values: Floats = saved("reach")
    """How large each whitened feature is in a rare row, such as a row with a rare category."""
    directions: float = saved("directions", 1.0)
    """How many directions of the features stand out from the noise, and so can be fitted."""
    curvature_factors: Floats = saved("stiffness")
    """For each logit, the factor by which overshooting steps have raised its assumed curvature."""
    last_gradient: Floats = saved("previous")
    """The gradient of the previous step."""

    def __init__(self, outputs: int, width: int) -> None:
        self.whitening_matrix, self.mean = np.eye(width), np.eye(1, width, width - 1)[0]
        self.covariance, self.rare_values = np.zeros((0, 0)), np.ones(width)
        self.curvature_factors, self.last_gradient = np.ones(1), np.zeros((1, 1))
        self._outputs, self._floor = outputs, 1.0
        self.step_scale = 1 / min(outputs, 2)  # A gap between two logits moves twice as far as one.

    def adopt(self, found: WhiteningEstimate, mean: Floats) -> None:
        """Start using a whitening matrix that was estimated from the features' noisy moments.

        Args:
            found: The whitening matrix, and what is known about the whitened rows.
            mean: The mean encoded row, which the matrix subtracts from each row.
        """
        self.whitening_matrix, self.covariance, self.rare_values, _, _ = found
        self.mean, self._floor, self.directions = mean, found.floor, found.directions
        self.row_norm = math.sqrt(found.covariance.trace() + found.rare_values[-1] ** 2)
        vars(self).pop("_inverse", None)  # It is cached, and belongs to the former matrix.

    def adopt_block(self, features: slice, found: WhiteningEstimate, mean: Floats) -> None:
        """Whiten some features anew and apart from the others, which stay as they are.

        Args:
            features: The features. So far, the matrix must not mix them with the others.
            found: Their own whitening matrix, and what is known about them after whitening.
            mean: Their mean.
        """
        matrix, covariance = self.whitening_matrix.copy(), self.covariance.copy()
        rare_values, means = self.rare_values.copy(), self.mean.copy()
        matrix[features, features], matrix[-1, features] = found.matrix, -mean @ found.matrix
        covariance[features, features] = found.covariance
        rare_values[features], means[features] = found.rare_values, mean
        directions = self.directions + found.directions
        self.adopt(
            WhiteningEstimate(matrix, covariance, rare_values, self._floor, directions), means
        )

    def clip(self, noise: float) -> float:
        # The whitening floor measures the noise here, and each further logit adds to that noise.
        low_noise = _WIDENING_FLOOR / (self._floor * math.sqrt(self._outputs))
        return _NARROWEST_CLIP * math.pow(1 + low_noise, _WIDENING_POWER) * self.row_norm

    def detect_overshoot(self, gradient: Floats, noise: Floats | float) -> None:
        """Raise a logit's assumed curvature if its gradient has reversed, and lower it if steady.

        A reversed gradient means that the last step overshot, and a higher curvature shortens the
        next steps. A rare class's curvature along its own rows is many times what its share of the
        records suggests, so its steps can oscillate.

        Args:
            gradient: The step's mean gradient, as (logits, features).
            noise: The standard deviation of the noise in an entry, for all logits or for each. A
                step along noise also reverses the next gradient, which must not count.
        """
        product = (gradient * self.last_gradient).sum(axis=1) + gradient.shape[1] * noise**2
        agreement = 2 * product / ((gradient**2 + self.last_gradient**2).sum(axis=1) + 1e-30)
        cases = [agreement < _REVERSED, agreement > _STEADY]
        factors = np.select(cases, [_CURVATURE_RISE, _CURVATURE_FALL], 1.0)
        self.curvature_factors = np.clip(self.curvature_factors * factors, 1, _MAX_CURVATURE_FACTOR)
        self.last_gradient = gradient

    def set_step_scale(self, curvatures: Floats, noise: float, learning_rate: float) -> None:
        """Scale each logit's step by one over its curvature, but no further than the noise allows.

            step_scale = 1 / (curvature_factors * curvatures + logit_noise / _MAX_LOGIT_NOISE)

        `logit_noise` is what an unscaled step would add to a typical logit.

        Args:
            curvatures: The loss's curvature for each logit, from `logit_curvatures`.
            noise: The standard deviation of the noise in each entry of the step's mean gradient.
            learning_rate: The optimizer's full learning rate.
        """
        logit_noise = learning_rate * noise * self.row_norm
        curvatures = (self.curvature_factors * curvatures)[:, None]
        self.step_scale = 1 / (curvatures + logit_noise / _MAX_LOGIT_NOISE)

    def limited(self, gradient: Floats, learning_rate: float) -> Floats:
        """Return the gradient, shortened so that a step along it moves no logit too far.

        Args:
            gradient: The step's mean gradient, as (logits, features).
            learning_rate: The optimizer's full learning rate.
        """
        limits = _MAX_MOVE_BY_ONE_FEATURE / self.rare_values
        move = np.clip(learning_rate * self.step_scale * gradient, -limits, limits)
        move /= np.maximum(np.linalg.norm(move, axis=1, keepdims=True) / _MAX_MOVE, 1)
        return move / (learning_rate * self.step_scale)

    def whitened(self, parameters: Floats) -> Floats:
        """Return the parameters that give the same logits from whitened rows.

        Args:
            parameters: The model's parameters or a change in them, as (logits, features).
        """
        return parameters @ self._inverse

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(self.whitening_matrix.T).astype(np.float64)


class ShapeShrinkage(Stateful):
    """Keeps an additive model's shape functions straight until their steps exceed the noise.

    A shape function is a straight line plus hat functions that let it bend. The steps of its hats'
    weights are added up, and the function bends only by the part of that sum which exceeds a
    threshold. This is Xiao's regularised dual averaging (JMLR 11, 2010), with a group for each
    shape function. It works in the whitened space, where the hats express only what no straight
    line can.

    Args:
        schema: The description of the table.
    """

    summed_moves: Floats = saved("wanted")
    """The sum of all the moves so far, before shrinking."""
    noise_variance: Floats = saved("noise")
    """For each logit, the variance of the privacy noise in an entry of `summed_moves`."""
    sampling_sigma: Floats = saved("sampling")
    """The standard deviation of the sampling error in an entry of `summed_moves`.

    The same error repeats in every step, so the standard deviations add up.
    """

    def __init__(self, schema: Schema) -> None:
        spans = schema.feature_slices
        self._hats = [schema.hats_in(spans[name]) for name in schema.curves]
        self.summed_moves, self.noise_variance, self.sampling_sigma = np.zeros((3, 1, 1))

    def shrink(self, move: Floats, noise: Floats, sampling: Floats, variances: Floats) -> Floats:
        """Record a proposed step of an additive model, and shrink the bends that may be noise.

        Args:
            move: The proposed move in the whitened space, as (logits, features).
            noise: For each logit, the standard deviation of the privacy noise that this step adds,
                including what momentum carries into later steps.
            sampling: The corresponding sampling error, for a feature of variance 1.
            variances: The variance of each whitened feature.

        Returns:
            The move, with its entries for the hat functions shrunk.
        """
        if not self._hats:
            return move
        self.summed_moves = np.broadcast_to(self.summed_moves, move.shape)
        before = self._shrunk(self.summed_moves, variances)
        self.summed_moves = self.summed_moves + move
        self.noise_variance = self.noise_variance + noise**2
        self.sampling_sigma = self.sampling_sigma + sampling
        return self._shrunk(self.summed_moves, variances) - before

    def response(self, changes: Floats, variances: Floats) -> Floats:
        """Return how the shrunk sum of the moves would differ, had the moves been different.

        Args:
            changes: Changes in the sum of the proposed moves, as (changes, logits, features).
            variances: The variance of each whitened feature.
        """
        if not self._hats:
            return changes
        actual = self._shrunk(self.summed_moves, variances)
        return self._shrunk(self.summed_moves + changes, variances) - actual

    def _shrunk(self, summed: Floats, variances: Floats) -> Floats:
        """Return sums of moves, with each shape function's bend soft-thresholded as one group."""
        shrunk = summed.copy()
        for hats in self._hats:
            error = self.noise_variance + _SAMPLING_SHARE * self.sampling_sigma**2 * variances[hats]
            lengths = np.linalg.norm(shrunk[..., hats], axis=(-2, -1), keepdims=True).clip(1e-30)
            shrunk[..., hats] *= (1 - _BEND_THRESHOLD * np.sqrt(error.sum()) / lengths).clip(0)
        return shrunk
