"""The server's optimizer. It sees only noisy gradients, so no choice here costs privacy."""

import copy
import math

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.blocks import elementwise
from flower_raco.strategies.descent.settings import DescentSettings

_LATE_DECAY = 0.8
"""The share of the learning rate that the schedule "late" takes off over the run's second half."""
_BETA_2 = 0.99
"""Adam's second decay rate, for its running mean of the squared gradients."""


class Optimizer(Stateful):
    """SGD with Nesterov momentum, or Adam, with weight decay and averaging of the last iterates.

    A step is a call of `direction` and then of `move`:

        velocity    = momentum * velocity + gradient
        direction   = gradient + momentum * velocity                        (SGD)
        direction   = mean of the gradients / sqrt(mean of their squares)   (Adam)
        parameters -= learning_rate * (direction + weight_decay * parameters)

    Args:
        settings: The strategy's settings.
        parameters: The initial parameters.
    """

    steps: int = saved("steps", 0)
    """The number of steps that have begun."""
    parameters: Floats = saved("parameters")
    """The current iterate."""
    average: Floats = saved("average")
    """The mean of the last iterates, or the current iterate until the averaging begins."""
    velocity: Floats = saved("velocity")
    """The sum of the gradients so far, each decayed by the momentum."""
    squares: Floats = saved("squares")
    """Adam's running mean of the squared gradients, before its bias correction."""

    def __init__(self, settings: DescentSettings, parameters: Floats) -> None:
        self.settings = settings
        self.parameters = self.average = parameters
        self.velocity = np.zeros(parameters.shape if settings.momentum else ())
        self.squares = np.zeros(parameters.shape if settings.optimizer == "adam" else ())

    @property
    def learning_rate(self) -> float:
        """The learning rate of the latest step, according to the schedule."""
        settings = self.settings
        factors = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * (self.steps - 1) / settings.steps)) / 2,
            "late": 1 - _LATE_DECAY * max(2 * self.steps / settings.steps - 1, 0),
        }
        return settings.learning_rate * factors[settings.schedule]

    def preview(self, gradient: Floats) -> tuple[Floats, Floats]:
        """Predict the next step without taking it. Weight decay is left out.

        Args:
            gradient: The gradient that the step would follow.

        Returns:
            The change in the parameters, and the gain: how far each parameter falls for each unit
            that is added to its gradient. The gain ignores the gradient's effect on `squares`.
        """
        trial = copy.copy(self)
        move = -trial.direction(gradient) * trial.learning_rate
        if self.settings.optimizer == "sgd":
            return move, np.full(move.shape, trial.learning_rate * (1 + self.settings.momentum))
        return move, trial.learning_rate * trial._bias_correction / trial._root(trial.squares)

    def direction(self, gradient: Floats) -> Floats:
        """Begin a step: update the momentum, and compute the direction in which to move.

        Args:
            gradient: The step's noisy mean gradient.

        Returns:
            The step's direction. The caller may transform it before passing it to `move`.
        """
        self.steps += 1
        momentum = self.settings.momentum
        if momentum:
            self.velocity = elementwise(lambda v, g: momentum * v + g, self.velocity, gradient)
        if self.settings.optimizer == "sgd":
            if not momentum:
                return gradient
            return elementwise(lambda v, g: g + momentum * v, self.velocity, gradient)
        self.squares = elementwise(
            lambda s, g: _BETA_2 * s + (1 - _BETA_2) * g**2, self.squares, gradient
        )
        mean, correction = (self.velocity, self._bias_correction) if momentum else (gradient, 1.0)
        return elementwise(lambda m, s: m * correction / self._root(s), mean, self.squares)

    def move(self, direction: Floats) -> None:
        """Finish a step: update the parameters, and the mean of the last iterates.

        Args:
            direction: The step's direction. The parameters move against it.
        """
        decay, rate = self.settings.weight_decay, self.learning_rate

        def moved(parameters: Floats, direction: Floats) -> Floats:
            result = -rate * (direction + decay * parameters if decay else direction)
            result += parameters
            return result

        self.parameters = elementwise(moved, self.parameters, direction)
        self.average = self.averaged(self.average, self.parameters)

    def averaged(self, average: Floats, iterate: Floats) -> Floats:
        """Return a mean of the last iterates, updated with the iterate of the latest step.

        Args:
            average: The mean before the step.
            iterate: The parameters after the step.
        """
        settings = self.settings
        count = self.steps - (settings.steps - math.ceil(settings.average * settings.steps))
        if count <= 1:
            return iterate
        return elementwise(lambda mean, new: mean + (new - mean) / count, average, iterate)

    def add_to_parameters(self, indices: Ints, amounts: Floats) -> None:
        """Add to some parameters directly, without a step.

        Args:
            indices: The parameters' indices in the flattened array.
            amounts: The amount to add at each index.
        """
        self.parameters = self.parameters.copy()
        self.parameters.flat[indices] += amounts

    @property
    def _bias_correction(self) -> float:
        """The factor that turns `velocity` into Adam's mean of the gradients."""
        return (1 - self.settings.momentum) / (1 - self.settings.momentum**self.steps)

    def _root(self, squares: Floats) -> Floats:
        """Return Adam's denominator: the root of the bias-corrected mean of squared gradients."""
        return np.sqrt(squares / (1 - _BETA_2**self.steps)) + 1e-8
