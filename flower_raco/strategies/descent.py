"""What the algorithms that follow clipped gradients share: optimizer, clipper and history."""

from collections.abc import Sequence

import numpy as np

from flower_raco.analysis import saved
from flower_raco.arrays import Floats
from flower_raco.constraints import undeclared
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.privacy.budget import noise_of
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.clipper import Clipper
from flower_raco.strategies.descent_settings import DescentSettings
from flower_raco.strategies.optimizer import Optimizer
from flower_raco.strategies.unused_slots import UnusedSlots

UNCLIPPED = 100.0
"""How far RaCO-DP raises the clipping norm where noise is off, so that nothing is clipped.

Much further, and gradients would be lost below the unit of the exact sums.
"""
SMOOTHING = 0.05
"""The weight of a step's histogram in the running mean that the history shows."""


class ClippedDescent(Algorithm):
    """An algorithm that moves an optimizer by clipped gradients, and keeps a history."""

    settings: DescentSettings
    optimizer: Optimizer = saved("optimizer")
    clipper: Clipper = saved("clipper")
    unused: UnusedSlots = saved("unused")

    def prepare(self, initial: Floats) -> None:
        self.optimizer = Optimizer(self.settings, initial)
        self.clipper = Clipper(self.settings, self.settings.clip or 1.0)
        self.unused = UnusedSlots(self.plan.data, self.layout, initial)
        self._least = max(3 * noise_of(self.plan)[1], 0.5)  # A smaller group's rate is all noise.

    @property
    def model(self) -> Floats:
        return self.unused.averaged(self.optimizer.average)

    @property
    def freedom(self) -> float:
        """The indicators that stay unused are not fitted, and do not count."""
        schema = self.plan.data
        unused = np.isin(self.unused.features, list(schema.indicators.values())).sum()
        return float(super().freedom - schema.outputs * unused)

    @property
    def parameters(self) -> Floats:
        """The parameters at which the next step's sums are taken."""
        return self.unused.averaged(self.optimizer.parameters)

    @property
    def columns(self) -> list[str]:
        numbers = range(1, len(self.constraints) + 1)
        each = [f"{what}_{n}" for n in numbers for what in ("constraint", "multiplier")]
        classes = [f"class_accuracy_{n}" for n in range(1, len(self.plan.data.classes) + 1)]
        return ["round", "accuracy", *each, "clip", *classes]

    def note(self, round_number: int, mass: Floats, multipliers: Sequence[Floats]) -> None:
        """Add the step's row to the history, from an estimate of the histogram."""
        confusion = self.plan.strata.partitions[0].confusion(mass)
        right, sizes = confusion.diagonal(), confusion.sum(axis=1)
        row = [round_number, min(max(right.sum() / max(sizes.sum(), 1e-9), 0), 1)]
        check = NoisyHistogram(mass, *noise_of(self.plan))
        for rows, each in zip(self.constraints, multipliers, strict=True):
            span = rows.partition.span
            is_noise = (rows.sizes(mass[span]) < self._least) | undeclared.ignored(rows, check)
            counted = ~rows.lines_using(is_noise)
            figures = rows.sign * rows.figures(rows.values(mass[span]))[counted]
            row += [rows.sign * figures.max() if counted.any() else np.nan, each.sum()]
        clip = np.nan if self.clipper.settings.clipping == "automatic" else self.clipper.norm
        recalls = (right / np.where(sizes < self._least, np.nan, sizes)).clip(0, 1)
        self.history = np.concatenate([self.history, [[*row, clip, *recalls]]])
