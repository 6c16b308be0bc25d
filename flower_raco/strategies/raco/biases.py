"""Steers a model that has no slopes, such as a network, by its near counts and output biases.

Once a model has settled, a price has lowered the logits of the records that bear it by `SHIFT`
times itself. The part of that which all records share is put into the biases at once. The rest
the model has to learn, over several steps, so the multipliers move more slowly for it.
"""

import numpy as np

from flower_raco.analysis import saved
from flower_raco.arrays import Floats, Ints
from flower_raco.constraints.strata import Strata
from flower_raco.strategies.optimizer import Optimizer
from flower_raco.strategies.raco.boundary import weighted_means
from flower_raco.strategies.raco.dual import Caution, Dual
from flower_raco.strategies.raco.levers import Pull
from flower_raco.strategies.raco.steering import Situation, Steered, Steering, of_logits

SHIFT = 4.0
"""How far a price of 1 shifts a logit: one over the cross-entropy's curvature on the boundary."""
LAG = 3.5
"""About how many steps a model takes to learn a shift that only some records share."""
MOMENTUM = 2.0
"""For how many more steps the latest change in the gaps between strata is expected to go on."""
CAUTION = Caution(closing=0.7, stride=0.3, cushion=0.007, gap_cushion=0.011)
"""Short strides keep a multiplier from running far ahead of a model that is still learning.

The gradients' noise makes rates wander, and gaps the most, since no bias can bring those back.
"""
PACED_STEPS = 77
"""The number of steps that `CAUTION` is for. A longer training moves less in each."""
_LEAST_TOLD = 0.02
"""The least share of the labels that a model is taken to tell, even before it predicts any."""


class ByBiases(Steering):
    """Shifts the output biases by what a change of prices will do to all records alike."""

    expected: Floats = saved("expected")
    """The histogram that the last step should have left, if the model had learnt nothing."""

    def __init__(self, strata: Strata, biases: Ints, steps: int) -> None:
        """`biases` are the places of the logits' biases among the parameters, if they have any."""
        self._strata, self._biases, self.expected = strata, biases, np.zeros(0)
        pace = min(PACED_STEPS / steps, 1)
        self._caution = CAUTION._replace(
            closing=pace * CAUTION.closing, stride=pace * CAUTION.stride
        )

    def steer(self, now: Situation, dual: Dual, optimizer: Optimizer, gradient: Floats) -> Steered:
        near = now.sizes[:, None] * now.densities
        first = self._strata.partitions[0]
        told = max(share_told(first.confusion(now.check.mass)), _LEAST_TOLD)
        # With a logit for each class, the gap between two of them moves twice as far.
        per_price = -SHIFT / now.loss_scale / min(near.shape[1], 2)

        def shared(prices: Floats) -> Floats:
            if not len(self._biases):
                return np.zeros((*prices.shape[:-2], 1, 1))
            paid = (near * now.paid(prices)).sum(axis=-2, keepdims=True)
            shift: Floats = per_price * paid / (near[first.span].sum(axis=0) / first.weight)
            return shift

        def answer(pull: Pull) -> Floats:
            own = per_price * now.paid(pull.prices)
            of_group = weighted_means(self._strata, own, near, over="labels")
            settled, at_once = told * own + (1 - told) * of_group, shared(pull.prices)
            learnt = now.counted(now.densities * (at_once + LAG * (settled - at_once)))
            return learnt + now.shifted(pull.shifts)

        moved = dual.ascend(now.check, MOMENTUM * self._trend(now), answer, self._caution)
        shifts = shared(moved.prices)[0] + of_logits(moved.shifts)
        change = now.counted(now.densities * shifts)
        self.expected = now.check.mass + change
        return Steered(gradient, change, shifts)

    def _trend(self, now: Situation) -> Floats:
        """What the model's own learning last did to the histogram, less what a bias could undo."""
        if not self.expected.size:
            return np.zeros_like(now.check.mass)
        learnt, near = now.check.mass - self.expected, now.sizes[:, None] * now.densities
        span = self._strata.partitions[0].span
        trend: Floats = learnt - near / near[span].sum(axis=0) * learnt[span].sum(axis=0)
        return trend


def share_told(confusion: Floats) -> float:
    """How much of the labels the predictions tell, from 0 to 1: the square of Cramer's V.

    A model can shift one label's logits apart from another's only as far as it can tell them apart.
    """
    counts = confusion.clip(min=0) + 1e-9
    agreement = (counts**2 / np.outer(counts.sum(axis=1), counts.sum(axis=0))).sum()
    return float((agreement - 1) / (len(counts) - 1))
