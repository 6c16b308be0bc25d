"""What the two ways to steer a model towards its bounds have in common.

Steers a linear model by the measured slopes of each stratum's rates.

This is sequential quadratic programming in the whitened space. The slopes say what the step will
do to the histogram, and what the gradient of any change of prices would add to that.

Steers a model that has no slopes, such as a network, by its near counts and output biases.

Once a model has settled, a price has lowered the logits of the records that bear it by `SHIFT`
times itself. The part of that which all records share is put into the biases at once. The rest
the model has to learn, over several steps, so the multipliers move more slowly for it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.base import Dimensions
from flower_raco.core.statistics.training import Slopes
from flower_raco.strategies.descent.optimizer import Optimizer
from flower_raco.strategies.raco.dual import Caution, Dual
from flower_raco.strategies.raco.estimates import RunningMean, weighted_means
from flower_raco.strategies.raco.geometry import Whitening
from flower_raco.strategies.raco.lagrangian import Pull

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


SLOPE_CAUTION = Caution(closing=0.7, stride=1.0, cushion=0.002, gap_cushion=0.002)
"""The slopes are inexact, so a step that closed a whole excess would often overshoot."""


class BySlopes(Steering):
    """Adds the gradient of the change of prices to the very step that finds that change."""

    measured: RunningMean = saved("measured")

    def __init__(self, strata: Strata, whitening: Whitening, is_measured: bool) -> None:
        self._strata, self._whitening = strata, whitening
        shape = Slopes().shape(Dimensions(strata, network=None))
        self.measured = RunningMean(shape if is_measured else (0,))

    def observe(self, slopes: Floats, sigma: float, sizes: Floats, unit: float) -> None:
        """Take in a step's slopes. `unit` is the slope of its softmax at a nearness of 1."""
        factors = unit * self._whitening.row_norm / sizes[self._strata.crossed]
        self.measured.add(factors[:, None, None] * slopes, factors * sigma)

    def steer(self, now: Situation, dual: Dual, optimizer: Optimizer, gradient: Floats) -> Steered:
        slopes, space = self.estimate(now.densities), self._whitening
        parameters = space.whitened(optimizer.parameters)
        move, gain = (space.pace * each for each in optimizer.preview(gradient))

        def change(moves: Floats) -> Floats:
            won = np.einsum("slf,...lf->...sl", slopes, across(parameters, moves), optimize=True)
            return now.counted(won)

        def gradient_of(prices: Floats) -> Floats:
            weights = now.paid(prices) * now.sizes[:, None] / now.total
            pulls = np.einsum("...sl,slf->...lf", weights, slopes, optimize=True)
            return across(parameters, pulls) / (now.unit * now.loss_scale)

        def answer(pull: Pull) -> Floats:
            return change(-gain * gradient_of(pull.prices)) + now.shifted(pull.shifts)

        moved = dual.ascend(now.check, change(move), answer, SLOPE_CAUTION)
        steered = gradient + gradient_of(moved.prices)
        return Steered(steered, change(move) + answer(moved), of_logits(moved.shifts))

    def estimate(self, densities: Floats) -> Floats:
        """The gradient of the share of each stratum that each logit wins, in the whitened space.

        It starts from the slopes of a stratum of typical rows, and adds what the measured ones
        show above their noise.
        """
        slopes: Floats = densities[:, :, None] * self._typical_rows()[:, None, :]
        if self.measured.count:
            crossed, sigmas = self._strata.crossed, np.sqrt(self.measured.variance + 1e-30)
            surprise = (self.measured.mean - slopes[crossed]) / sigmas[:, None, None]
            kept = above_noise(surprise.reshape(-1, slopes.shape[-1])).reshape(surprise.shape)
            slopes[crossed] += sigmas[:, None, None] * kept
        return slopes

    def _typical_rows(self) -> Floats:
        """For each stratum the mean row, with any features of its own groups set, and whitened."""
        schema = self._strata.schema
        rows = np.tile(self._whitening.mean, (self._strata.count, 1))
        for partition in self._strata.partitions:
            for name in set(partition.columns) & set(schema.features):
                one_hot = partition.codes(name)[:, None] == np.arange(schema.columns[name].width)
                rows[partition.span, schema.feature_slices[name]] = one_hot
        return rows @ self._whitening.basis


def across(parameters: Floats, moves: Floats) -> Floats:
    """The moves without their part along the parameters, since scaling flips no prediction."""
    gaps = parameters - parameters.mean(axis=0) if len(parameters) > 1 else parameters
    along = gaps / max(float(np.linalg.norm(gaps)), 1e-12)
    return moves - np.tensordot(moves, along, 2)[..., None, None] * along


def above_noise(matrix: Floats) -> Floats:
    """Shrink a matrix whose entries hold noise of variance 1, one singular value at a time.

    Noise adds about the sum of the matrix's sides to a squared singular value, give or take the
    root of twice the longer side. A signal of that size cannot be ruled out, so it is assumed.
    """
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    power = values**2 + 1e-30
    signal = np.maximum(power - sum(matrix.shape), np.sqrt(2 * max(matrix.shape)))
    shrunk: Floats = (left * values * np.minimum(signal / power, 1)) @ right
    return shrunk


SHIFT = 4.0
"""How far a price of 1 shifts a logit: one over the cross-entropy's curvature on the boundary."""
LAG = 3.5
"""About how many steps a model takes to learn a shift that only some records share."""
MOMENTUM = 2.0
"""For how many more steps the latest change in the gaps between strata is expected to go on."""
BIAS_CAUTION = Caution(closing=0.7, stride=0.3, cushion=0.007, gap_cushion=0.011)
"""Short strides keep a multiplier from running far ahead of a model that is still learning.

The gradients' noise makes rates wander, and gaps the most, since no bias can bring those back.
"""
PACED_STEPS = 77
"""The number of steps that `BIAS_CAUTION` is for. A longer training moves less in each."""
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
        self._caution = BIAS_CAUTION._replace(
            closing=pace * BIAS_CAUTION.closing, stride=pace * BIAS_CAUTION.stride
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
