"""The four clipping rules. Sites divide each gradient g by max(clip, |g| + stability).

The adaptive rules follow Zhao, Rehn, Heikkilä, Tajeddine and Honkela (arXiv 2506.01396). With
`large` the noisy share of gradients that are longer than clip_threshold * norm:

    norm = max(floor, norm * exp(clip_rate * (large - clip_target)))
"""

import math
from typing import Any

from flower_raco.analysis import Stateful, saved
from flower_raco.privacy.noise import Sums
from flower_raco.statistics.broadcast import LARGEST
from flower_raco.strategies.descent_settings import DescentSettings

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
