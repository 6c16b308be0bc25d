"""The server's optimizer. It sees only noisy gradients, so no choice here costs privacy."""

import copy
import math

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats, Ints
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
        return move, trial.learning_rate * trial._bias_correction / trial._root_mean_square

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
            self.velocity = momentum * self.velocity + gradient
        if self.settings.optimizer == "sgd":
            return gradient + momentum * self.velocity if momentum else gradient
        mean = self.velocity * self._bias_correction if momentum else gradient
        self.squares = _BETA_2 * self.squares + (1 - _BETA_2) * gradient**2
        return mean / self._root_mean_square

    def move(self, direction: Floats) -> None:
        """Finish a step: update the parameters, and the mean of the last iterates.

        Args:
            direction: The step's direction. The parameters move against it.
        """
        settings = self.settings
        if settings.weight_decay:
            direction = direction + settings.weight_decay * self.parameters
        moved = -self.learning_rate * direction
        moved += self.parameters
        self.parameters = moved
        self.average = self.averaged(self.average, moved)

    def averaged(self, average: Floats, iterate: Floats) -> Floats:
        """Return a mean of the last iterates, updated with the iterate of the latest step.

        Args:
            average: The mean before the step.
            iterate: The parameters after the step.
        """
        settings = self.settings
        count = self.steps - (settings.steps - math.ceil(settings.average * settings.steps))
        return average + (iterate - average) / count if count > 1 else iterate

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

    @property
    def _root_mean_square(self) -> Floats:
        """Adam's denominator: the root of the bias-corrected mean of the squared gradients."""
        return np.sqrt(self.squares / (1 - _BETA_2**self.steps)) + 1e-8
