"""What the two ways to steer a model towards its bounds have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flower_raco.analysis import Stateful
from flower_raco.arrays import Floats
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.strategies.optimizer import Optimizer
from flower_raco.strategies.raco.dual import Dual


@dataclass(frozen=True, eq=False)
class Situation:
    """What the server knows of the model's predictions when a step's sums have come in."""

    check: NoisyHistogram
    """The filtered histogram, with the noise that the final check will have."""
    sizes: Floats
    total: float
    densities: Floats
    """The share of each stratum that each logit would win if it rose by 1."""
    unit: float
    """The slope of the step's softmax at a record whose nearness is 1."""
    loss_scale: float
    """What the Lagrangian is divided by, so that prices do not lengthen the steps."""

    def counted(self, won: Floats) -> Floats:
        """The change in the histogram if each logit wins this share of each stratum."""
        shares: Floats = np.einsum("scl,...sl->...sc", self._transfers, won)
        return self.sizes[:, None] * shares

    def paid(self, prices: Floats) -> Floats:
        """What a record of each stratum adds in price when each logit wins it."""
        paid: Floats = np.einsum("...sc,scl->...sl", prices, self._transfers)
        return paid

    @cached_property
    def _transfers(self) -> Floats:
        """What each class gains for each record that a logit wins, as (strata, classes, logits).

        A class takes its gains from the others in proportion to their densities. A single logit
        is that of the second of two classes.
        """
        strata, logits = self.densities.shape
        if logits == 1:
            return np.broadcast_to([[-1.0], [1.0]], (strata, 2, 1))
        others = self.densities.sum(axis=1, keepdims=True) - self.densities
        return np.where(np.eye(logits), 1.0, -self.densities[:, :, None] / others[:, None, :])


class Steered(NamedTuple):
    gradient: Floats
    """The gradient that the step should follow."""
    change: Floats
    """The change in the histogram that is then expected."""


class Steering(Stateful, ABC):
    """A way to find the next multipliers, and to make the model answer them in the same step."""

    @abstractmethod
    def steer(self, now: Situation, dual: Dual, optimizer: Optimizer, gradient: Floats) -> Steered:
        """Make the dual step. `gradient` is the Lagrangian's, at the prices before it."""
