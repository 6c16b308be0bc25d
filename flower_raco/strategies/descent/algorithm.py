"""The four clipping rules. Sites divide each gradient g by max(clip, |g| + stability).

The adaptive rules follow Zhao, Rehn, Heikkilä, Tajeddine and Honkela (arXiv 2506.01396). With
`large` the noisy share of gradients that are longer than clip_threshold * norm:

    norm = max(floor, norm * exp(clip_rate * (large - clip_target)))
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.budget import noise_of
from flower_raco.constraints import undeclared
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.arrays import Floats
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.statistics.broadcast import LARGEST
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.descent.optimizer import Optimizer
from flower_raco.strategies.descent.settings import DescentSettings
from flower_raco.strategies.descent.unused_features import UnusedSlots

STABILITY = 0.01
"""Automatic clipping divides each gradient by its own norm plus this."""
FLOOR = 0.1
"""The default floor, as a share of the first norm."""


class Clipper(Stateful):
    """Chooses the clipping terms of each step, by the job's rule."""

    norm: float = saved("norm")
    floor: float = saved("floor", 0.0)

    def __init__(self, settings: DescentSettings, norm: float) -> None:
        self.settings = settings
        if settings.clipping == "bounded":
            self.floor = settings.clip_floor or FLOOR * norm
        self.norm = max(norm, self.floor)

    def terms(self, scale: float = 1.0) -> dict[str, Any]:
        """The fields of a `Broadcast`, for a loss that is `scale` times its usual size."""
        if self.settings.clipping == "automatic":
            return {"clip": 1 / LARGEST, "stability": STABILITY * scale}
        terms = {"clip": self.norm * scale}
        if self.settings.adapts:
            terms["threshold"] = self.settings.clip_threshold * self.norm * scale
        return {name: _sendable(value) for name, value in terms.items()}

    def adapt(self, sums: Sums, batch_size: float) -> None:
        """Move the norm by a step's noisy clip count, if the rule is adaptive.

        `batch_size` is the expected size of a sample, by the released sizes.
        """
        if (settings := self.settings).adapts:
            large = min(max(0.5 + sums["clip_count"].item() / batch_size, 0), 1)
            moved = self.norm * math.exp(settings.clip_rate * (large - settings.clip_target))
            self.norm = _sendable(max(moved, self.floor))


def _sendable(value: float) -> float:
    return min(max(value, 1 / LARGEST), LARGEST)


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
