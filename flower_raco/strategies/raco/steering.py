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

_STEEPEST_TAIL = 1.5
"""How much faster than the softmax's own tail a rate is taken to fall at most."""
_OF_ONE_LOGIT: Floats = np.array([-1.0, 1.0])
"""What two classes gain for each record that their one logit wins."""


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
    doubts: Floats | float = 0.0
    """The deviation of the error in each stratum's rates."""

    def counted(self, won: Floats) -> Floats:
        """The change in the histogram if each logit wins this share of each stratum.

        A class takes its gains from the others in proportion to their densities. A single logit
        is that of the second of two classes.
        """
        if self.densities.shape[1] == 1:
            return self.sizes[:, None] * won * _OF_ONE_LOGIT
        taken = won / self._others
        lost = self.densities * (taken.sum(axis=-1, keepdims=True) - taken)
        change: Floats = self.sizes[:, None] * (won - lost)
        return change

    def shifted(self, shifts: Floats) -> Floats:
        """The change in the histogram if the classes' logits rise by these amounts."""
        return self.counted(self._densities_in_tails * of_logits(shifts)[..., None, :])

    def paid(self, prices: Floats) -> Floats:
        """What a record of each stratum adds in price when each logit wins it."""
        if self.densities.shape[1] == 1:
            return prices[..., 1:] - prices[..., :1]
        weighted = prices * self.densities
        spared: Floats = (weighted.sum(axis=-1, keepdims=True) - weighted) / self._others
        return prices - spared

    @cached_property
    def _densities_in_tails(self) -> Floats:
        """The densities, but no more than a rate near 0 or 1 leaves room for.

        A near count is soft, so in a tail it counts many records that a shift would not flip.
        """
        rates = (self.check.mass / self.sizes[:, None]).clip(0, 1)[:, -self.densities.shape[1] :]
        room = rates * (1 - rates) + np.reshape(self.doubts, (-1, 1))
        most: Floats = _STEEPEST_TAIL * 4 * self.unit * room + 1e-9
        return np.minimum(self.densities, most)

    @cached_property
    def _others(self) -> Floats:
        """For each stratum and logit, the other logits' densities together."""
        others: Floats = self.densities.sum(axis=1, keepdims=True) - self.densities
        return others


def of_logits(of_classes: Floats) -> Floats:
    """Amounts for each class, as those of the logits. Two classes have one, which is their gap."""
    return np.diff(of_classes) if of_classes.shape[-1] == 2 else of_classes


class Steered(NamedTuple):
    gradient: Floats
    """The gradient that the step should follow."""
    change: Floats
    """The change in the histogram that is then expected."""
    shifts: Floats
    """What should be added to each logit's bias at once."""


class Steering(Stateful, ABC):
    """A way to find the next multipliers, and to make the model answer them in the same step."""

    @abstractmethod
    def steer(self, now: Situation, dual: Dual, optimizer: Optimizer, gradient: Floats) -> Steered:
        """Make the dual step. `gradient` is the Lagrangian's, at the prices before it."""
