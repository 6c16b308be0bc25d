"""The server's optimizer. It sees only noisy gradients, so no choice here costs privacy."""

import copy
import math

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.strategies.descent.settings import DescentSettings

LATE_DECAY = 0.8
"""The share of the learning rate that the schedule `late` loses over the second half."""
_SQUARES_MEMORY = 0.99


class Optimizer(Stateful):
    """Nesterov's SGD or Adam, with decoupled weight decay and a mean of the last iterates."""

    steps: int = saved("steps", 0)
    parameters: Floats = saved("parameters")
    average: Floats = saved("average")
    velocity: Floats = saved("velocity")
    squares: Floats = saved("squares")

    def __init__(self, settings: DescentSettings, parameters: Floats) -> None:
        self.settings = settings
        self.parameters = self.average = parameters
        self.velocity = np.zeros(parameters.shape if settings.momentum else ())
        self.squares = np.zeros(parameters.shape if settings.optimizer == "adam" else ())

    @property
    def rate(self) -> float:
        """The learning rate of the latest step."""
        settings = self.settings
        share = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * (self.steps - 1) / settings.steps)) / 2,
            "late": 1 - LATE_DECAY * max(2 * self.steps / settings.steps - 1, 0),
        }
        return settings.learning_rate * share[settings.schedule]

    def preview(self, gradient: Floats) -> tuple[Floats, Floats]:
        """The move that this gradient would make, and how far each entry of it moves that.

        Nothing changes. Weight decay is left out, and so is a gradient's effect on Adam's squares.
        """
        trial, momentum = copy.copy(self), self.settings.momentum
        move = -trial.direction(gradient) * trial.rate
        if self.settings.optimizer == "sgd":
            return move, np.full(move.shape, trial.rate * (1 + momentum))
        return move, trial.rate * trial._unbiased / trial._spread

    def direction(self, gradient: Floats) -> Floats:
        """Begin a step. The caller may map its direction to another space before `move`."""
        self.steps += 1
        momentum = self.settings.momentum
        if momentum:
            self.velocity = momentum * self.velocity + gradient
        if self.settings.optimizer == "sgd":
            return gradient + momentum * self.velocity if momentum else gradient
        mean = self.velocity * self._unbiased if momentum else gradient
        self.squares = _SQUARES_MEMORY * self.squares + (1 - _SQUARES_MEMORY) * gradient**2
        return mean / self._spread

    @property
    def _unbiased(self) -> float:
        """What turns Adam's velocity into a mean of the gradients."""
        return (1 - self.settings.momentum) / (1 - self.settings.momentum**self.steps)

    @property
    def _spread(self) -> Floats:
        """The root of Adam's mean of the gradients' squares."""
        return np.sqrt(self.squares / (1 - _SQUARES_MEMORY**self.steps)) + 1e-8

    def shift(self, places: Ints, amounts: Floats) -> None:
        """Add to some of the parameters, by their places in a flat array, outside any step."""
        self.parameters = self.parameters.copy()
        self.parameters.flat[places] += amounts

    def move(self, direction: Floats) -> None:
        settings = self.settings
        if settings.weight_decay:
            direction = direction + settings.weight_decay * self.parameters
        moved = -self.rate * direction
        moved += self.parameters
        self.parameters = moved
        averaged = self.steps - (settings.steps - math.ceil(settings.average * settings.steps))
        if averaged > 1:
            self.average = self.average + (self.parameters - self.average) / averaged
        else:
            self.average = self.parameters
