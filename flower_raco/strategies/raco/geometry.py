"""The space in which gradients are clipped, and how long a step in it is."""

import math
from functools import cached_property

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.arrays import Floats
from flower_raco.strategies.raco.survey import FLOOR, Whitened

NARROWEST_CLIP = 0.4
"""The clipping norm under much noise, as a share of a typical whitened row's norm.

Most gradients are then clipped, and so use all of their sensitivity. Less gains nothing more.
"""
WIDENING_FLOOR = 0.2
"""The whitening floor below which clipping costs more than noise, and the norm begins to widen."""
_WIDENING_POWER = 1 / 3
"""The clipping norm doubles for each eightfold fall in noise, so that the noise still falls."""
LOGIT_NOISE = 0.27
"""The most noise that one step puts into a typical logit. With more, the steps undo each other."""
LONGEST_MOVE = 1.5
"""The most that one gradient moves a class's logits, as a root mean square over the rows.

A rare class's curvature grows many times over along such a move, so a longer one overshoots.
"""
LONGEST_MOVE_OF_A_FEATURE = 3.0
"""The most that one gradient moves any row's logit through one feature, such as a rare category."""
_FEW_COLUMNS = 15
"""The number of columns up to which a wide table takes whole steps."""


class Geometry(Stateful):
    """The space in which gradients are clipped and steps are taken.

    This base class is the parameters' own space, which a network uses.
    """

    basis: Floats | None = None
    row_norm = 1.0
    """The root mean square norm of a row in this space."""
    pace: Floats | float = 1.0
    """The factor on the present step, for all the parameters or for each logit's."""

    @property
    def clip(self) -> float:
        """The default clipping norm."""
        return self.row_norm

    def folded_back(self, move: Floats) -> Floats:
        """The change of the parameters that a move in this space stands for."""
        return move


class Wide(Geometry):
    """The features' own space. Steps shrink with the number of columns, which all move a logit."""

    def __init__(self, radius: float) -> None:
        self.row_norm = radius / 2
        self.pace = math.pow(min(_FEW_COLUMNS / radius**2, 1), 0.75)

    @property
    def clip(self) -> float:
        return 0.8 * self.row_norm


class Whitening(Geometry):
    """The space in which the features are centred, and their covariance is about the identity."""

    basis: Floats = saved("basis")
    mean: Floats = saved("mean")
    """The mean row, before it is whitened."""
    row_norm: float = saved("row_norm", 1.0)
    covariance: Floats = saved("covariance")
    """The whitened rows' covariance. It is less than 1 in directions that the noise hides."""
    reach: Floats = saved("reach")
    floor: float = saved("floor", 1.0)

    def __init__(self, outputs: int, width: int) -> None:
        """Start as the features' own space, for a model with so many logits and features."""
        self.basis, self.mean = np.eye(width), np.eye(1, width, width - 1)[0]
        self.covariance, self.reach = np.zeros((0, 0)), np.ones(width)
        self._outputs = outputs
        self.pace = 1 / min(outputs, 2)  # A gap between two logits moves twice as far as one does.

    def adopt(self, found: Whitened, mean: Floats) -> None:
        """Take the basis that the survey gave, and the mean row by which it centres."""
        self.basis, self.covariance, self.reach, self.floor = found
        self.mean, self.row_norm = mean, math.sqrt(found.covariance.trace() + found.reach[-1] ** 2)

    @cached_property
    def directions(self) -> float:
        """How many directions of the features stand above the noise, each counted as far as it does.

        A direction of variance v counts for v / (v + the noise's largest eigenvalue). The constant
        counts for 1.
        """
        whitened = np.linalg.eigvalsh(self.covariance).clip(0, 1)
        return float((whitened / (whitened + (1 - whitened) / FLOOR)).sum()) + 1

    @property
    def clip(self) -> float:
        """The default clipping norm. Each logit has noise of its own, so more widen it later."""
        calm = WIDENING_FLOOR / (self.floor * math.sqrt(self._outputs))
        return NARROWEST_CLIP * math.pow(1 + calm, _WIDENING_POWER) * self.row_norm

    def set_pace(self, curvatures: Floats, noise: float, rate: float) -> None:
        """Make each logit's step one over its curvature, but no longer than the noise allows.

        Args:
            curvatures: The loss's curvature for each logit, where 1 is that of two even classes.
            noise: The deviation of the noise in each entry of the step's mean gradient.
            rate: The learning rate.
        """
        self.pace = 1 / (curvatures[:, None] + rate * noise * self.row_norm / LOGIT_NOISE)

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
