"""Predicts how a model's rates respond to the Lagrange multipliers, so as to meet constraints.

In each step, a controller gives `Dual.ascend` a prediction of how the histogram of predictions will
respond to a change of penalties and logit offsets. It then applies the change that the dual step
chose within the same training step. There are two controllers:

- `SlopeController`, for a whitened linear model, uses the measured gradient of each stratum's
  prediction rates with respect to the parameters. A stratum is a combination of label and group.
- `BiasController`, for networks and wide tables, has only each stratum's density at the decision
  threshold, and acts through the output biases.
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
from flower_raco.strategies.monotone import MonotoneProjection
from flower_raco.strategies.raco.adjustments import Adjustment
from flower_raco.strategies.raco.decision_map import DecisionMap
from flower_raco.strategies.raco.dual import Dual, DualStepSettings
from flower_raco.strategies.raco.estimates import RunningMean, weighted_means
from flower_raco.strategies.raco.geometry import WhitenedGeometry

_SLOPE_STEP = DualStepSettings(closed_share=0.7, move_scale=1.0, margin=0.002, gap_margin=0.002)
"""How `SlopeController` updates the multipliers.

Its measured gradients are inexact, so trying to remove a whole violation in one step overshoots.
"""
_COSTED_STEP = _SLOPE_STEP._replace(gap_margin=0.011)
"""Replaces `_SLOPE_STEP` under costs for three or more classes.

Their decision logits are flat, so the gradients' noise moves many records across a boundary.
"""
_BIAS_STEP = DualStepSettings(closed_share=0.7, move_scale=0.3, margin=0.007, gap_margin=0.011)
"""How `BiasController` updates the multipliers.

Short moves keep a multiplier from running far ahead of a model that is still learning. The margins
are wide because the gradients' noise makes the rates wander. Gaps between groups wander the most,
since no bias can correct them.
"""
_BIAS_STEP_COUNT = 77
"""The number of steps that `_BIAS_STEP` suits. A longer run moves proportionally less in each."""
_LOGITS_PER_PENALTY = 4.0
"""How far a penalty of 1 moves a logit: one over the cross-entropy's curvature at the threshold."""
_LEARNING_LAG = 3.5
"""About how many steps a model needs to learn a change of logits that only some records share."""
_TREND_STEPS = 2.0
"""For how many more steps the latest change in the gaps between strata is expected to continue."""
_MIN_ASSOCIATION = 0.02
"""A floor on `label_association`, for a model that cannot tell the labels apart yet."""
_MAX_TAIL_STEEPNESS = 1.5
"""A rate near 0 or 1 is assumed to change at most this many times as fast as the softmax there."""


@dataclass(frozen=True, eq=False)
class StepEstimates:
    """What the server knows about the model's predictions once a step's sums have arrived."""

    histogram: NoisyHistogram
    """The running estimate of the histogram of predictions, with the final evaluation's noise."""
    sizes: Floats
    """The noisy number of records in each stratum (combination of label and group)."""
    total: float
    """The noisy number of records at all the sites together."""
    densities: Floats
    """The share of each stratum whose prediction would flip to a class if its logit rose by 1.

    Its shape is (strata, logits).
    """
    peak_slope: float
    """The derivative of the step's softmax with respect to a logit, at the decision threshold."""
    loss_scale: float
    """What the Lagrangian is divided by, so that penalties do not lengthen the steps."""
    rate_sigmas: Floats | float = 0.0
    """The standard deviation of the error in each stratum's rates."""
    projection: MonotoneProjection | None = None
    """What keeps the monotone columns in order, if the job has any."""

    def change_from_wins(self, won: Floats) -> Floats:
        """Return the change in the histogram of predictions if some records flip to other classes.

        A class *wins* a record whose prediction flips to it. It wins records from the other classes
        in proportion to their densities at the decision threshold. A model of two classes has a
        single logit, which wins records for the second class.

        Args:
            won: The share of each stratum (combination of label and group) that each logit wins, as
                (..., strata, logits).
        """
        if self.densities.shape[1] == 1:
            return np.asarray(self.sizes[:, None] * won * [-1.0, 1.0])
        taken = won / self._other_densities
        lost = self.densities * (taken.sum(axis=-1, keepdims=True) - taken)
        return np.asarray(self.sizes[:, None] * (won - lost))

    def change_from_offsets(self, offsets: Floats) -> Floats:
        """Return the expected change in the histogram of predictions from some logit offsets.

        Args:
            offsets: What is added to each class's logit, as (..., classes).
        """
        return self.change_from_wins(self._capped_densities * per_logit(offsets)[..., None, :])

    def cost_of_wins(self, penalties: Floats) -> Floats:
        """Return how much a record's penalty rises if its prediction flips to each logit's class.

        The result's shape is (..., strata, logits).

        Args:
            penalties: The penalty for predicting each class, as (..., strata, classes).
        """
        if self.densities.shape[1] == 1:
            return penalties[..., 1:] - penalties[..., :1]
        weighted = penalties * self.densities
        avoided: Floats = (weighted.sum(axis=-1, keepdims=True) - weighted) / self._other_densities
        return penalties - avoided

    @cached_property
    def _capped_densities(self) -> Floats:
        """The densities at the decision threshold, capped where a prediction rate is near 0 or 1.

        A density is estimated from softmax slopes, to which every record contributes. Near those
        rates it therefore counts many records whose predictions would not flip.
        """
        rates = (self.histogram.mass / self.sizes[:, None]).clip(0, 1)
        rates = rates[:, -self.densities.shape[1] :]
        room = rates * (1 - rates) + np.reshape(self.rate_sigmas, (-1, 1))
        caps: Floats = _MAX_TAIL_STEEPNESS * 4 * self.peak_slope * room + 1e-9
        return np.minimum(self.densities, caps)

    @cached_property
    def _other_densities(self) -> Floats:
        """For each stratum and logit, the other logits' total density at the threshold."""
        return np.asarray(self.densities.sum(axis=1, keepdims=True) - self.densities)


def per_logit(values: Floats) -> Floats:
    """Return an array with a value for each class as an array with a value for each logit.

    A model of two classes has a single logit, which gets the second class's value minus the first
    class's. With more classes, the array is returned unchanged.

    Args:
        values: An array whose last axis is the classes.
    """
    return np.diff(values) if values.shape[-1] == 2 else values


class ControlledStep(NamedTuple):
    """A training step, adjusted for the Lagrange multipliers that were just updated."""

    gradient: Floats
    """The gradient that the step should follow."""
    change: Floats
    """The change in the histogram of predictions that the step is expected to cause."""
    offsets: Floats
    """What should be added to each logit's bias at once."""


class Controller(Stateful, ABC):
    """Chooses the next Lagrange multipliers, and applies their change to the current step."""

    @abstractmethod
    def step(
        self, now: StepEstimates, dual: Dual, optimizer: Optimizer, gradient: Floats
    ) -> ControlledStep:
        """Update the Lagrange multipliers (the dual step), and adjust the training step to them.

        Args:
            now: The current estimates of the model's predictions.
            dual: The multipliers, which are updated in place.
            optimizer: The optimizer, which is only read.
            gradient: The gradient of the Lagrangian, at the penalties before the dual step.

        Returns:
            The gradient and the logit offsets to apply, and their expected effect on the histogram
            of predictions.
        """


class SlopeController(Controller):
    """Steers a linear model to meet its constraints, by sequential quadratic programming.

    It works on whitened features. The *slopes* are the gradient of each stratum's prediction rates
    with respect to the parameters. They predict what a step does to the histogram of predictions.
    They also tell how a change of the penalties changes the gradient, so the change takes effect in
    the same step that chose it.

    Args:
        strata: The run's strata (combinations of label and group).
        geometry: The whitened space in which steps are taken.
        is_measured: Whether the sites release slopes. If not, only a prior for them is used.
    """

    measured: RunningMean = saved("measured")
    """The running mean of the released slopes."""

    def __init__(self, strata: Strata, geometry: WhitenedGeometry, is_measured: bool) -> None:
        self._strata, self._geometry = strata, geometry
        shape = Slopes().shape(Dimensions(strata, network=None))
        self.measured = RunningMean(shape if is_measured else (0,))

    def observe(self, slopes: Floats, sigma: float, sizes: Floats, peak_slope: float) -> None:
        """Add a step's noisy slopes (gradients of the prediction rates) to their running mean.

        Args:
            slopes: The noisy sums of the records' slopes, as (strata, logits, features).
            sigma: The standard deviation of the noise in each entry.
            sizes: The number of records in each stratum.
            peak_slope: The derivative of the step's softmax at the decision threshold.
        """
        factors = peak_slope * self._geometry.row_norm / sizes[self._strata.crossed]
        self.measured.add(factors[:, None, None] * slopes, factors * sigma)

    def step(
        self, now: StepEstimates, dual: Dual, optimizer: Optimizer, gradient: Floats
    ) -> ControlledStep:
        slopes = self.estimate(now.densities)
        iterate, projection = optimizer.parameters, now.projection
        parameters = self._geometry.whitened(projection.nearest(iterate) if projection else iterate)
        if projection:  # No move along which the projection undoes a step can change a rate.
            slopes = projection.free_part(slopes, iterate)
        costs, temperature = self._strata.schema.costs, 4 * now.peak_slope
        decided = DecisionMap.fitted(parameters, self._geometry.covariance, costs, temperature)
        parameters = decided.parameters(parameters)
        move, gain = (self._geometry.step_scale * each for each in optimizer.preview(gradient))

        def change_from(moves: Floats) -> Floats:
            moves = without_scaling(decided.forward(moves), parameters)
            won = np.einsum("slf,...lf->...sl", slopes, moves, optimize=True)
            return now.change_from_wins(won)

        def gradient_of(penalties: Floats) -> Floats:
            weights = now.cost_of_wins(penalties) * now.sizes[:, None] / now.total
            gradients = np.einsum("...sl,slf->...lf", weights, slopes, optimize=True)
            gradients = decided.backward(without_scaling(gradients, parameters))
            return gradients / (now.peak_slope * now.loss_scale)

        def response(adjustment: Adjustment) -> Floats:
            from_penalties = change_from(-gain * gradient_of(adjustment.penalties))
            offsets = decided.forward(adjustment.offsets[..., None])[..., 0]
            return from_penalties + now.change_from_offsets(offsets)

        settings = _SLOPE_STEP if decided.matrix is None else _COSTED_STEP
        chosen = dual.ascend(now.histogram, change_from(move), response, settings)
        adjusted = gradient + gradient_of(chosen.penalties)
        change = change_from(move) + response(chosen)
        return ControlledStep(adjusted, change, per_logit(chosen.offsets))

    def estimate(self, densities: Floats) -> Floats:
        """Return the gradient of each stratum's prediction rates, as (strata, logits, features).

        The gradients are in the whitened space. The prior for a stratum is its density times its
        typical row. The estimate adds to it the part of the measured gradients that stands out from
        their noise.

        Args:
            densities: Each stratum's density at the decision threshold, as (strata, logits).
        """
        slopes: Floats = densities[:, :, None] * self._typical_rows()[:, None, :]
        if self.measured.count:
            crossed, sigmas = self._strata.crossed, np.sqrt(self.measured.variance + 1e-30)
            residuals = (self.measured.mean - slopes[crossed]) / sigmas[:, None, None]
            kept = above_noise(residuals.reshape(-1, slopes.shape[-1])).reshape(residuals.shape)
            slopes[crossed] += sigmas[:, None, None] * kept
        return slopes

    def _typical_rows(self) -> Floats:
        """Return a whitened row for each stratum: the mean row, but with that stratum's groups."""
        schema = self._strata.schema
        rows = np.tile(self._geometry.mean, (self._strata.count, 1))
        for partition in self._strata.partitions:
            for name in set(partition.columns) & set(schema.features):
                one_hot = partition.codes(name)[:, None] == np.arange(schema.columns[name].width)
                rows[partition.span, schema.feature_slices[name]] = one_hot
        return rows @ self._geometry.whitening_matrix


def without_scaling(moves: Floats, parameters: Floats) -> Floats:
    """Return the moves without their component along the parameter vector.

    That component scales all the logits, which flips no prediction.

    Args:
        moves: Changes of the parameters, as (..., logits, features).
        parameters: The current parameters, as (logits, features).
    """
    centred = parameters - parameters.mean(axis=0) if len(parameters) > 1 else parameters
    direction = centred / max(float(np.linalg.norm(centred)), 1e-12)
    return moves - np.tensordot(moves, direction, 2)[..., None, None] * direction


def above_noise(matrix: Floats) -> Floats:
    """Return a noisy matrix with each singular value shrunk by the share of it that is noise.

    In an m by n matrix, noise adds about m + n to a squared singular value, give or take sqrt(2
    max(m, n)). A signal as small as that uncertainty cannot be ruled out, so the signal is assumed
    to be at least that large.

    Args:
        matrix: A matrix whose entries have independent noise of variance 1.
    """
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    power = values**2 + 1e-30
    signal = np.maximum(power - sum(matrix.shape), np.sqrt(2 * max(matrix.shape)))
    return np.asarray((left * values * np.minimum(signal / power, 1)) @ right)


class BiasController(Controller):
    """Steers a model, such as a network, to meet its constraints through its output biases.

    It is used if the gradients of the prediction rates are not measured. Once a model has settled,
    a penalty has lowered the logits of the records that bear it by `_LOGITS_PER_PENALTY` times the
    penalty. The part of that change which all records share is added to the biases at once. The
    model has to learn the rest over several steps, so the multipliers move more slowly for that
    part.

    Args:
        strata: The run's strata (combinations of label and group).
        biases: The indices of the logits' biases among the parameters. There may be none.
        steps: The number of steps in the run.
    """

    expected: Floats = saved("expected")
    """The histogram of predictions expected after the last step, had only the biases changed."""

    def __init__(self, strata: Strata, biases: Ints, steps: int) -> None:
        self._strata, self._biases, self.expected = strata, biases, np.zeros(0)
        speed = min(_BIAS_STEP_COUNT / steps, 1)
        self._settings = _BIAS_STEP._replace(
            closed_share=speed * _BIAS_STEP.closed_share, move_scale=speed * _BIAS_STEP.move_scale
        )

    def step(
        self, now: StepEstimates, dual: Dual, optimizer: Optimizer, gradient: Floats
    ) -> ControlledStep:
        flippable = now.sizes[:, None] * now.densities  # The records that a rise of 1 would flip.
        first = self._strata.partitions[0]
        association = max(label_association(first.confusion(now.histogram.mass)), _MIN_ASSOCIATION)
        # With a logit for each class, the gap between two logits moves twice as far as one does.
        per_penalty = -_LOGITS_PER_PENALTY / now.loss_scale / min(flippable.shape[1], 2)

        def shared_offsets(penalties: Floats) -> Floats:
            if not len(self._biases):
                return np.zeros((*penalties.shape[:-2], 1, 1))
            cost = (flippable * now.cost_of_wins(penalties)).sum(axis=-2, keepdims=True)
            all_flippable: Floats = flippable[first.span].sum(axis=0) / first.weight
            return np.asarray(per_penalty * cost / all_flippable)

        def response(adjustment: Adjustment) -> Floats:
            by_stratum = per_penalty * now.cost_of_wins(adjustment.penalties)
            by_group = weighted_means(self._strata, by_stratum, flippable, over="labels")
            settled = association * by_stratum + (1 - association) * by_group
            at_once = shared_offsets(adjustment.penalties)
            won = now.densities * (at_once + _LEARNING_LAG * (settled - at_once))
            return now.change_from_wins(won) + now.change_from_offsets(adjustment.offsets)

        trend = _TREND_STEPS * self._trend(now.histogram.mass, flippable)
        chosen = dual.ascend(now.histogram, trend, response, self._settings)
        offsets = shared_offsets(chosen.penalties)[0] + per_logit(chosen.offsets)
        change = now.change_from_wins(now.densities * offsets)
        self.expected = now.histogram.mass + change
        return ControlledStep(gradient, change, offsets)

    def _trend(self, mass: Floats, flippable: Floats) -> Floats:
        """Return the last step's change in the histogram of predictions that biases cannot undo."""
        if not self.expected.size:
            return np.zeros_like(mass)
        learnt, span = mass - self.expected, self._strata.partitions[0].span
        by_biases: Floats = flippable / flippable[span].sum(axis=0) * learnt[span].sum(axis=0)
        return learnt - by_biases


def label_association(confusion: Floats) -> float:
    """Return how well the predictions tell the labels apart, from 0 to 1: Cramér's V squared.

    A model can move one label's logits apart from another's only as far as it can tell them apart.

    Args:
        confusion: The confusion matrix, which may be noisy.
    """
    counts = confusion.clip(min=0) + 1e-9
    agreement = (counts**2 / np.outer(counts.sum(axis=1), counts.sum(axis=0))).sum()
    return float((agreement - 1) / (len(counts) - 1))
