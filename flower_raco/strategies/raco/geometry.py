"""The space in which gradients are clipped, and how long a step in it is."""

import math
from functools import cached_property

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.raco.whitening import WhiteningEstimate

NARROWEST_CLIP = 0.35
"""The clipping norm under much noise, as a share of a typical whitened row's norm.

Most gradients are then clipped, and so use all of their sensitivity. Less gains nothing more.
"""
WIDENING_FLOOR = 0.18
"""The whitening floor below which clipping costs more than noise, and the norm begins to widen."""
_WIDENING_POWER = 1 / 3
"""The clipping norm doubles for each eightfold fall in noise, so that the noise still falls."""
LOGIT_NOISE = 0.22
"""The most noise that one step puts into a typical logit. With more, the steps undo each other."""
LONGEST_MOVE = 1.5
"""The most that one gradient moves a class's logits, as a root mean square over the rows.

A rare class's curvature grows many times over along such a move, so a longer one overshoots.
"""
LONGEST_MOVE_OF_A_FEATURE = 3.0
"""The most that one gradient moves a row's logit through one rare category or flag."""
SWING, STEADY = -0.3, 0.7
"""The agreement between two gradients below which a step overshot, and above which it did not."""
STIFFENING, RELAXING = 2.0, 0.7
"""The factors on a logit's curvature after each of those. It rises faster, since swings do harm."""
MOST_STIFFNESS = 100.0
"""Where those factors stop. Once a model has settled, mere rounding turns its gradient back."""
NARROWING_NOISE = 5e-4
"""Without whitening, the noise at which the norm begins to narrow: 8,000 rows at epsilon 1."""
_WIDEST_UNWHITENED_CLIP = 0.8
"""Without whitening, the share of a row's norm under little noise. Adam gains nothing from more."""
_FEW_COLUMNS = 15
"""The number of columns up to which a wide table takes whole steps."""


def curvatures_of(shares: Floats, pulls: Floats) -> Floats:
    """The loss's curvature for each logit, where 1 is that of two even classes.

    It follows the class's mean probability, so a rare class needs long steps.

    Args:
        shares: Each class's share of the records.
        pulls: How far prices move each class's mean probability from that share.
    """
    if len(shares) == 2:
        return np.array([min(4 * (shares.prod() + pulls.sum()), 1)])
    return 4 * np.minimum(shares + pulls, np.maximum(shares, 1 / 2))


class Geometry(Stateful):
    """The space in which gradients are clipped and steps are taken.

    This base class is the parameters' own space, which a network uses.
    """

    basis: Floats | None = None
    row_norm = 5.0
    """The root mean square norm of a row in this space.

    For a network that is the norm of a logit's gradient, which is about this for a small one.
    """
    pace: Floats | float = 1.0
    """The factor on the present step, for all the parameters or for each logit's."""

    def clip(self, noise: float) -> float:
        """The default clipping norm, which narrows as the noise grows.

        Args:
            noise: The deviation in an entry of the mean of all the steps' gradients, for a norm of
                1. For uneven classes it counts as that much more.
        """
        narrowing = math.pow(1 + noise / NARROWING_NOISE, -_WIDENING_POWER)
        return max(_WIDEST_UNWHITENED_CLIP * narrowing, NARROWEST_CLIP) * self.row_norm

    def folded_back(self, move: Floats) -> Floats:
        """The change of the parameters that a move in this space stands for."""
        return move


class Wide(Geometry):
    """The features' own space. Steps shrink with the number of columns, which all move a logit."""

    def __init__(self, radius: float) -> None:
        self.row_norm = radius / 2
        self.pace = math.pow(min(_FEW_COLUMNS / radius**2, 1), 0.75)


class Whitening(Geometry):
    """The space in which the features are centred, and their covariance is about the identity."""

    basis: Floats = saved("basis")
    mean: Floats = saved("mean")
    """The mean row, before it is whitened."""
    row_norm: float = saved("row_norm", 1.0)
    covariance: Floats = saved("covariance")
    """The whitened rows' covariance. It is less than 1 in directions that the noise hides."""
    reach: Floats = saved("reach")
    """How large each whitened feature is in a rare row, such as one of a rare category."""
    directions: float = saved("directions", 1.0)
    """How many directions of the features stand above the noise, and so can be fitted."""
    stiffness: Floats = saved("stiffness")
    """For each logit, how many times its expected curvature the steps have shown it to have."""
    previous: Floats = saved("previous")
    """The last step's gradient."""

    def __init__(self, outputs: int, width: int) -> None:
        """Start as the features' own space, for a model with so many logits and features."""
        self.basis, self.mean = np.eye(width), np.eye(1, width, width - 1)[0]
        self.covariance, self.reach = np.zeros((0, 0)), np.ones(width)
        self.stiffness, self.previous = np.ones(1), np.zeros((1, 1))
        self._outputs, self._floor = outputs, 1.0
        self.pace = 1 / min(outputs, 2)  # A gap between two logits moves twice as far as one does.

    def adopt(self, found: WhiteningEstimate, mean: Floats) -> None:
        """Take the basis that the survey gave, and the mean row by which it centres."""
        self.basis, self.covariance, self.reach, self._floor, self.directions = found
        self.mean, self.row_norm = mean, math.sqrt(found.covariance.trace() + found.reach[-1] ** 2)

    def clip(self, noise: float) -> float:
        """The default clipping norm. The floor tells the noise here, and each logit adds to it."""
        calm = WIDENING_FLOOR / (self._floor * math.sqrt(self._outputs))
        return NARROWEST_CLIP * math.pow(1 + calm, _WIDENING_POWER) * self.row_norm

    def watch(self, gradient: Floats, noise: Floats | float) -> None:
        """Stiffen each logit whose gradient has turned back, and relax one whose gradient goes on.

        A rare class's curvature along its own rows is many times its share, so its steps can swing.

        Args:
            gradient: The step's mean gradient.
            noise: The deviation of the noise in each of its entries, or in each logit's. A step
                along noise turns the next gradient back too, which is no swing.
        """
        product = (gradient * self.previous).sum(axis=1) + gradient.shape[1] * noise**2
        agreement = 2 * product / ((gradient**2 + self.previous**2).sum(axis=1) + 1e-30)
        factors = np.select([agreement < SWING, agreement > STEADY], [STIFFENING, RELAXING], 1.0)
        self.stiffness = np.clip(self.stiffness * factors, 1, MOST_STIFFNESS)
        self.previous = gradient

    def set_pace(self, curvatures: Floats, noise: float, rate: float) -> None:
        """Make each logit's step one over its curvature, but no longer than the noise allows.

        Args:
            curvatures: The loss's curvature for each logit, where 1 is that of two even classes.
            noise: The deviation of the noise in each entry of the step's mean gradient.
            rate: The learning rate.
        """
        self.pace = 1 / (
            (self.stiffness * curvatures)[:, None] + rate * noise * self.row_norm / LOGIT_NOISE
        )

    def limited(self, gradient: Floats, rate: float) -> Floats:
        """The gradient, cut so that a step of this learning rate moves no logit too far."""
        most = LONGEST_MOVE_OF_A_FEATURE / self.reach
        move = np.clip(rate * self.pace * gradient, -most, most)
        move /= np.maximum(np.linalg.norm(move, axis=1, keepdims=True) / LONGEST_MOVE, 1)
        return move / (rate * self.pace)

    def folded_back(self, move: Floats) -> Floats:
        return move @ self.basis.T

    def whitened(self, parameters: Floats) -> Floats:
        """The parameters that give the same logits from whitened rows."""
        return parameters @ self._inverse

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(self.basis.T).astype(np.float64)


THRESHOLD = 0.75
"""How much of the length that noise alone would give a bend is taken off it.

All of it would leave half of the false bends at zero, and cost true ones more than that gains.
"""
_SAMPLING = 0.5
"""The share of a logit's sampling variance that is left once a model fits and clips."""


class ShapeShrinkage(Stateful):
    """Adds up each curve's moves, and lets it bend by as much as that sum exceeds its noise.

    This is Xiao's regularised dual averaging (JMLR 11, 2010), with a group for each curve. It works
    in the whitened space, where the hats' weights hold only what no straight line can.
    """

    wanted: Floats = saved("wanted")
    """The sum of all the moves so far."""
    noise: Floats = saved("noise")
    """For each logit, the variance of the privacy noise in an entry of that sum."""
    sampling: Floats = saved("sampling")
    """The deviation of its sampling error, which is the same in every step and so adds up."""

    def __init__(self, schema: Schema) -> None:
        slots = schema.feature_slices
        self._hats = [schema.hats_in(slots[name]) for name in schema.curves]
        self.wanted, self.noise, self.sampling = np.zeros((3, 1, 1))

    def admitted(self, move: Floats, noise: Floats, sampling: Floats, spread: Floats) -> Floats:
        """The part of a move that the model makes.

        Args:
            move: The move in the whitened space, as (logits, features).
            noise: For each logit, the deviation of the privacy noise that this step adds in all.
            sampling: The same for the sampling error, in a feature of variance 1.
            spread: The variance of each whitened feature.
        """
        if not self._hats:
            return move
        self.wanted = np.broadcast_to(self.wanted, move.shape)
        before = self._shrunk(spread)
        self.wanted, self.noise = self.wanted + move, self.noise + noise**2
        self.sampling = self.sampling + sampling
        return self._shrunk(spread) - before

    def _shrunk(self, spread: Floats) -> Floats:
        shrunk = self.wanted.copy()
        for hats in self._hats:
            variances = self.noise + _SAMPLING * self.sampling**2 * spread[hats]
            length = max(float(np.linalg.norm(shrunk[:, hats])), 1e-30)
            shrunk[:, hats] *= max(1 - THRESHOLD * np.sqrt(variances.sum()) / length, 0)
        return shrunk
