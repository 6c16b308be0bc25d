"""The default RaCO-DP's dual step, which updates all the Lagrange multipliers together.

Plain gradient ascent would need a learning rate tuned to each constraint and table. This step is
instead given a prediction of how the histogram of predictions responds to the multipliers. It
solves for the `moves` of the inequalities' strengths (see `MultiplierEffects`) at which

    jacobian @ moves = closed_share * excess + excess_change(expected_change)

`excess` is how far each inequality is past its tightened bound, which lies a margin inside the
job's bound. `expected_change` is what the descent step will do to the histogram anyway.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.constraints import resolution, undeclared
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.strategies.raco.adjustments import Adjustment, InequalityInfo, MultiplierEffects
from flower_raco.strategies.raco.lagrangian import LinearisedConstraints, by_constraint

_RIDGE = 0.02
"""The share by which the Jacobian's diagonal is raised, so similar inequalities share a move."""
_EMPTY_SIGMAS = 2.0
"""A rate gets no penalty if its denominator is within this many standard deviations of zero."""
_MAX_INEQUALITIES = 200
"""The most inequalities that one step updates, which bounds the step's time and memory."""
_SWEEPS = 40
"""The number of passes of coordinate descent. The next step corrects any remaining error."""


class DualStepSettings(NamedTuple):
    """How boldly the Lagrange multipliers are updated, and how far inside a bound to aim."""

    closed_share: float
    """The share of each inequality's excess over its bound that one step tries to remove."""
    move_scale: float
    """The most that a step changes a strength, as a share of `MultiplierEffects.max_moves`."""
    margin: float
    """How far inside a bound to aim, to allow for the training steps' own error.

    It comes on top of the margin for the private evaluation's noise.
    """
    gap_margin: float
    """What replaces `margin` for a bound on a gap or a ratio between rates."""


class Dual(Stateful):
    """The constraints' Lagrange multipliers, and the penalties and logit offsets that they cause.

    A penalty is what predicting a class adds to a record's loss. Penalties are measured by what
    they add to the gradient of a logit, for a record at the decision threshold. Unless an
    inequality uses a logit offset, its multiplier is the widest gap that it makes between two
    classes' penalties in any stratum. All the multipliers start at 0.

    Args:
        constraints: The inequalities of each constraint.
        shape: The numbers of strata and of classes.
        has_biases: Whether the model has biases, to which logit offsets can be added.
    """

    multipliers: Floats = saved("multipliers")
    """The Lagrange multiplier of each inequality."""
    penalties: Floats = saved("prices")
    """What predicting each class adds to a record's loss, as (strata, classes)."""
    offsets: Floats = saved("shifts")
    """What the multipliers add to each class's logit."""
    warm_multipliers: Floats = saved("inherited")
    """The final multipliers of the earlier run that this run continues, or zeros if none."""
    warm_weight: float = saved("firmness", 0.0)
    """How firmly the earlier run's logit offsets are kept in a warm start, from 0 to 1."""

    def __init__(
        self, constraints: Sequence[Inequalities], shape: tuple[int, int], has_biases: bool = False
    ) -> None:
        self._constraints, self._has_biases = constraints, has_biases
        self.multipliers = np.zeros(sum(len(constraint.inequalities) for constraint in constraints))
        self.penalties, self.offsets = np.zeros(shape), np.zeros(shape[1])
        self.warm_multipliers = np.zeros_like(self.multipliers)

    def start_from(self, multipliers: Floats, weight: float, histogram: NoisyHistogram) -> None:
        """Adopt the Lagrange multipliers of the earlier run that this run continues.

        A logit offset then changes only if the rate that it controls is clearly off its target.

        Args:
            multipliers: Each inequality's multiplier at the end of the earlier run, or 0.
            weight: How firmly to keep the earlier run's logit offsets, from 0 to 1.
            histogram: The current histogram of predictions, with the noise that the private
                evaluation will have.
        """
        self.multipliers = self.warm_multipliers = multipliers
        self.warm_weight = weight
        self.refresh(histogram)

    def refresh(self, histogram: NoisyHistogram) -> None:
        """Recompute the loss penalties and logit offsets from the current Lagrange multipliers.

        No dual step is taken.

        Args:
            histogram: The current histogram of predictions, with the noise that the private
                evaluation will have.
        """
        if not self.multipliers.any():
            return
        linear, info = self._linearised(histogram), self._info(histogram)
        active = np.flatnonzero(info.rarity)
        active = active[np.argsort(self.multipliers[active] == 0, kind="stable")]
        active = active[:_MAX_INEQUALITIES]
        effects = MultiplierEffects(linear.slopes(active), info.select(active), self._has_biases)
        strengths = effects.strengths(self.multipliers[active])
        self._set(active, effects, np.minimum(strengths, effects.caps))

    def ascend(
        self,
        histogram: NoisyHistogram,
        expected_change: Floats,
        response: Callable[[Adjustment], Floats],
        settings: DualStepSettings,
    ) -> Adjustment:
        """Take one dual step: update all the Lagrange multipliers together.

        Args:
            histogram: The current histogram of predictions, with the noise that the private
                evaluation will have.
            expected_change: The change in the histogram if no multiplier moves.
            response: Predicts the further change in the histogram for each of a stack of changes in
                the penalties and offsets.
            settings: How far to rely on that prediction.

        Returns:
            The change in the penalties and offsets that the step causes.
        """
        bounds = [_tightened_bounds(each, histogram, settings) for each in self._constraints]
        linear, info = self._linearised(histogram, bounds), self._info(histogram)
        wanted = settings.closed_share * linear.excess + linear.excess_change(expected_change)
        by_urgency = np.argsort(np.where(self.multipliers > 0, -np.inf, -wanted), kind="stable")
        active = by_urgency[info.rarity[by_urgency] > 0][:_MAX_INEQUALITIES]

        effects = MultiplierEffects(linear.slopes(active), info.select(active), self._has_biases)
        strengths = effects.strengths(self.multipliers[active])
        jacobian = -np.tensordot(effects.unit_slopes, response(effects.per_unit), ([1, 2], [1, 2]))
        max_moves = settings.move_scale * effects.max_moves(strengths)
        low = -np.minimum(strengths, max_moves)
        high = np.clip(effects.caps - strengths, low, max_moves)
        # Penalties are already scaled down by the weight of the new data. An offset acts in full,
        # so only offsets need to be held at the warm start's values.
        tolerated = self._tolerated_excess(histogram, bounds)[active]
        tolerated = np.where(effects.uses_offset | np.isinf(tolerated), tolerated, 0.0)
        dead_zones = settings.closed_share * tolerated / effects.widest_gap
        warm_start = effects.strengths(self.warm_multipliers[active]) - strengths, dead_zones
        moves = solve_in_box(jacobian, wanted[active] / effects.widest_gap, low, high, warm_start)
        self._set(active, effects, strengths + moves)
        return effects.adjustment(moves)

    def _set(self, active: Ints, effects: MultiplierEffects, strengths: Floats) -> None:
        """Set the multipliers, penalties and offsets from the `active` inequalities' strengths.

        All other multipliers become 0. `MultiplierEffects` defines a strength.
        """
        self.multipliers = np.zeros_like(self.multipliers)
        self.multipliers[active] = effects.multipliers(strengths)
        self.penalties, self.offsets = effects.adjustment(strengths)

    def _linearised(
        self, histogram: NoisyHistogram, bounds: Sequence[Floats] = ()
    ) -> LinearisedConstraints:
        min_size = max(histogram.size_sigma, histogram.unit)
        return LinearisedConstraints(self._constraints, histogram.mass, min_size, bounds)

    def _info(self, histogram: NoisyHistogram) -> InequalityInfo:
        """Return which records each inequality is about, for all the constraints together."""
        warm = by_constraint(self._constraints, self.warm_multipliers)
        parts = [
            inequality_info(constraint, histogram, index, warm[index] > 0)
            for index, constraint in enumerate(self._constraints)
        ]
        return InequalityInfo(*map(np.concatenate, zip(*parts, strict=True)))

    def _tolerated_excess(self, histogram: NoisyHistogram, bounds: list[Floats]) -> Floats:
        """Return how far each inequality may be off before a warm start's multiplier is changed.

        To judge a constraint met or missed takes a margin of several standard deviations of the
        noise. Training aims inside the job's bound, but by a margin that is capped. The tolerance
        is `warm_weight` times the amount by which the second margin falls short of the first. It is
        infinite if the inequality may count no records.
        """
        if not self.warm_multipliers.any():
            return self.warm_multipliers
        tolerances = []
        for constraint, tightened in zip(self._constraints, bounds, strict=True):
            sigmas = resolution.standard_errors(constraint.on_counted_records(), histogram)
            shortfall = resolution.MARGIN_DEVIATIONS * sigmas - np.abs(tightened - constraint.bound)
            is_empty = _may_be_empty(constraint, histogram, _counted_strata(constraint))
            tolerances.append(np.where(is_empty, np.inf, self.warm_weight * shortfall.clip(min=0)))
        return np.where(self.warm_multipliers > 0, np.concatenate(tolerances), 0.0)


def _tightened_bounds(
    constraint: Inequalities, histogram: NoisyHistogram, settings: DualStepSettings
) -> Floats:
    """Return the bound that training aims at for each of a constraint's inequalities.

    It lies a margin inside the job's bound. The margin is at least the effect of one record, since
    a rare label's rate moves in such steps.

    If the rows whose group is blank or undeclared are too few to judge the constraint on, their
    metric may lie one standard deviation past the job's bound. Their noise then seldom affects the
    model, while a clear violation is still reduced until no evaluation would show it.
    """
    counts = constraint.sizes(histogram.mass[constraint.partition.span])
    sizes = np.maximum(counts / histogram.unit, 1)
    one_record = (constraint.uses / sizes).max(axis=1)
    margin = settings.gap_margin if constraint.compares else settings.margin
    bounds = resolution.tightened_bounds(constraint, histogram, np.maximum(margin, one_record))
    is_relaxed = constraint.inequalities_using(
        undeclared.too_few_for_a_margin(constraint, histogram)
    )
    if not is_relaxed.any():
        return bounds
    relaxed = constraint.bound + constraint.sign * resolution.standard_errors(constraint, histogram)
    return np.where(is_relaxed, relaxed, bounds)


def inequality_info(
    constraint: Inequalities,
    histogram: NoisyHistogram,
    index: int = 0,
    is_warm: Mask | bool = False,
) -> InequalityInfo:
    """Return which records each of a constraint's inequalities is about.

    Args:
        constraint: The constraint's inequalities.
        histogram: The current histogram of predictions, with the noise that the private evaluation
            will have.
        index: The constraint's index among the job's constraints.
        is_warm: Which inequalities have a multiplier from a warm start. They keep it as long as
            their groups have records, even if the label that they count may have none.
    """
    labels, count = constraint.partition.labels, len(constraint.inequalities)
    sizes = histogram.mass[constraint.partition.span].sum(axis=1)
    strata = _counted_strata(constraint)
    groups = strata.reshape(len(constraint.rates), -1, labels).any(axis=2)
    group_sizes = groups @ sizes.reshape(-1, labels).sum(axis=1)
    rarity = group_sizes / np.maximum(strata @ sizes, histogram.unit / 2)
    is_kept = is_warm & ~_may_be_empty(constraint, histogram, groups.repeat(labels, axis=1))
    is_penalised = is_kept | ~_may_be_empty(constraint, histogram, strata)
    return InequalityInfo(
        np.full(count, index),
        (constraint.uses * group_sizes).max(axis=1) / sizes.sum(),
        is_penalised * (constraint.uses * rarity).max(axis=1),
        np.full(count, constraint.reads_label),
        np.full(count, constraint.counts_predictions),
    )


def _counted_strata(constraint: Inequalities) -> Mask:
    """Return which combinations of group and label (strata) each rate's denominator counts.

    The result is a mask of shape (rates, strata).
    """
    return np.asarray(constraint.among.any(axis=2))


def _may_be_empty(constraint: Inequalities, histogram: NoisyHistogram, strata: Mask) -> Mask:
    """Flag each inequality that uses a rate whose noisy count in `strata` could really be zero."""
    sizes = histogram.mass[constraint.partition.span].sum(axis=1)
    noise = _EMPTY_SIGMAS * histogram.size_sigma * np.sqrt(strata.sum(axis=1))
    is_small = strata @ sizes <= noise + histogram.unit / 2
    return constraint.inequalities_using(is_small | undeclared.ignored_rates(constraint, histogram))


def solve_in_box(
    jacobian: Floats,
    wanted: Floats,
    low: Floats,
    high: Floats,
    warm_start: tuple[Floats, Floats] | None = None,
) -> Floats:
    """Solve `jacobian @ moves = wanted` as nearly as the limits allow, by coordinate descent.

    Each move is a change in the strength of one inequality's Lagrange multiplier. An inequality's
    excess is how far it is past its bound.

    Args:
        jacobian: How much a unit move of each inequality (column) reduces each excess (row). The
            diagonal is taken to be positive, even if noisy slopes made it negative.
        wanted: The wanted reduction of each excess.
        low: The lower limit of each move.
        high: The upper limit of each move.
        warm_start: The moves that would restore a warm start's strengths, and the dead zones: how
            much of its wanted reduction each inequality gives up to stay at that strength.

    Returns:
        The move of each inequality's strength.
    """
    moves, jacobian = np.zeros(len(wanted)), jacobian.copy()
    np.fill_diagonal(jacobian, (1 + _RIDGE) * np.abs(jacobian.diagonal()) + 1e-12)
    warm_moves, dead_zones = warm_start or np.zeros((2, len(wanted)))
    for _ in range(_SWEEPS):
        for i, row in enumerate(jacobian):
            distance = moves[i] + (wanted[i] - row @ moves) / row[i] - warm_moves[i]
            shrunk = math.copysign(max(abs(distance) - dead_zones[i] / row[i], 0), distance)
            moves[i] = min(max(warm_moves[i] + shrunk, low[i]), high[i])
    return moves
