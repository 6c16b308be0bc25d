"""The base class of the algorithms that train by clipped gradient descent."""

from collections.abc import Sequence

import numpy as np

from flower_raco.analysis import saved
from flower_raco.budget import evaluation_noise
from flower_raco.constraints import undeclared
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.descent.clipping import Clipper
from flower_raco.strategies.descent.optimizer import Optimizer
from flower_raco.strategies.descent.settings import DescentSettings
from flower_raco.strategies.descent.unused_features import UnusedFeatures
from flower_raco.strategies.monotone import MonotoneProjection

SMOOTHING = 0.05
"""The least weight of a step's histogram of predictions in the training history's running mean."""


class ClippedDescent(Algorithm):
    """An algorithm that feeds noisy sums of clipped gradients to an optimizer.

    A subclass implements `broadcast` and `update`, and calls `add_history_row` once in each step.
    """

    settings: DescentSettings
    """The strategy's settings."""
    optimizer: Optimizer = saved("optimizer")
    """The optimizer, which holds the current parameters."""
    clipper: Clipper = saved("clipper")
    """The clipping rule and its current norm."""
    unused: UnusedFeatures = saved("unused")
    """The one-hot features that no training row is known to have."""

    def prepare(self, initial: Floats) -> None:
        self.optimizer = Optimizer(self.settings, initial)
        self.clipper = Clipper(self.settings, self.settings.clip or 1.0)
        self.unused = UnusedFeatures(self.plan.data, self.layout, initial)
        self._projection = MonotoneProjection(self.plan.data)
        self.evaluation_noise = evaluation_noise(self.plan)
        """The standard deviations of the noise in the final counts of predictions and of people."""
        # The history leaves out the rates of smaller groups, which would be only noise.
        self._min_size = max(3 * self.evaluation_noise[1], 0.5)

    @property
    def model(self) -> Floats:
        return self.finished(self.optimizer.average)

    @property
    def whitening_matrix(self) -> Floats | None:
        """The matrix that whitens the rows for the steps, if there is one."""
        return None

    @property
    def projection(self) -> MonotoneProjection:
        """What keeps the monotone columns in order, in the space where the steps are now taken."""
        whitening, unused = self.whitening_matrix, self.unused.features
        kept = self._projection
        has_same_unused = kept.unused is unused or np.array_equal(kept.unused, unused)
        if kept.whitening is not whitening or not has_same_unused:
            self._projection = MonotoneProjection(self.plan.data, whitening, unused)
        return self._projection

    def finished(self, iterate: Floats) -> Floats:
        """Return the model that one of the optimizer's iterates stands for.

        Monotone columns are put in order, and unused features get their columns' average effects.
        The iterate itself is left out of order, as in dual averaging. It so remembers how hard the
        gradients have pushed against the order, and one step's noise does not undo a tie.

        Args:
            iterate: The optimizer's parameters, or their mean over the last steps.
        """
        projection = self.projection
        return projection.exact(self.unused.averaged(projection.nearest(iterate)))

    @property
    def effective_parameters(self) -> float:
        """The effective number of fitted parameters, less the indicators that no row has."""
        schema = self.plan.data
        unused = np.isin(self.unused.features, schema.all_indicators).sum()
        return float(super().effective_parameters - schema.outputs * unused)

    @property
    def parameters(self) -> Floats:
        """The current model parameters, at which the sites compute the next step's gradients."""
        return self.finished(self.optimizer.parameters)

    @property
    def columns(self) -> list[str]:
        numbers = range(1, len(self.constraints) + 1)
        constraints = [f"{what}_{n}" for n in numbers for what in ("constraint", "multiplier")]
        classes = [f"class_accuracy_{n}" for n in range(1, len(self.plan.data.classes) + 1)]
        return ["round", "accuracy", *constraints, "clip", *classes]

    def add_history_row(
        self, round_number: int, mass: Floats, multipliers: Sequence[Floats]
    ) -> None:
        """Append a step's accuracy, constraint metrics and clipping norm to the training history.

        Args:
            round_number: The number of the step's round.
            mass: The estimated number of records that are predicted as each class, in each stratum
                (combination of label and group), as (strata, classes).
            multipliers: For each constraint, the Lagrange multipliers of its inequalities.
        """
        confusion = self.plan.strata.partitions[0].confusion(mass)
        correct, sizes = confusion.diagonal().tolist(), confusion.sum(axis=1).tolist()
        row = [round_number, _as_rate(sum(correct) / max(sum(sizes), 1e-9))]
        histogram = NoisyHistogram(mass, *self.evaluation_noise)
        for constraint, own_multipliers in zip(self.constraints, multipliers, strict=True):
            own_mass, sign = mass[constraint.partition.span], constraint.sign
            is_small = constraint.sizes(own_mass) < self._min_size
            is_shown = ~constraint.inequalities_using(
                is_small | undeclared.ignored_rates(constraint, histogram)
            )
            metrics = sign * constraint.metrics(constraint.values(own_mass))[is_shown]
            row += [sign * metrics.max() if is_shown.any() else np.nan, own_multipliers.sum()]
        clip = np.nan if self.settings.clipping == "automatic" else self.clipper.norm
        recalls = [
            np.nan if size < self._min_size else _as_rate(hits / size)
            for hits, size in zip(correct, sizes, strict=True)
        ]
        self.history = np.concatenate([self.history, [[*row, clip, *recalls]]])


def _as_rate(ratio: float) -> float:
    """Clamp a ratio of noisy counts to the range from 0 to 1."""
    return min(max(ratio, 0.0), 1.0)
