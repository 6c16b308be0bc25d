"""Steers a linear model by the measured slopes of each stratum's rates.

This is sequential quadratic programming in the whitened space. The slopes say what the step will
do to the histogram, and what the gradient of any change of prices would add to that.
"""

import numpy as np

from flower_raco.analysis import saved
from flower_raco.arrays import Floats
from flower_raco.constraints.strata import Strata
from flower_raco.statistics.base import Dimensions
from flower_raco.statistics.slopes import Slopes
from flower_raco.strategies.optimizer import Optimizer
from flower_raco.strategies.raco.boundary import RunningMean
from flower_raco.strategies.raco.dual import Caution, Dual
from flower_raco.strategies.raco.geometry import Whitening
from flower_raco.strategies.raco.levers import Pull
from flower_raco.strategies.raco.steering import Situation, Steered, Steering, of_logits

CAUTION = Caution(closing=0.7, stride=1.0, cushion=0.002, gap_cushion=0.002)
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

        moved = dual.ascend(now.check, change(move), answer, CAUTION)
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
                rows[partition.span, schema.slots[name]] = one_hot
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
