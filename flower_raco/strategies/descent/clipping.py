"""The four clipping rules, and the update of the clipping norm.

Under every rule, a site divides each record's gradient g by `max(clip, |g| + stability)`. The rules
differ in the `clip` and `stability` that the server sends.

The adaptive rules follow Zhao, Rehn, Heikkilä, Tajeddine and Honkela (arXiv 2506.01396). With
`long_share` the noisy share of gradients that are longer than `clip_threshold * norm`:

    norm = max(floor, norm * exp(clip_rate * (long_share - clip_target)))
"""

import math
from typing import Any

from flower_raco.analysis import Stateful, Sums, saved
from flower_raco.core.statistics.broadcast import LARGEST
from flower_raco.strategies.descent.settings import DescentSettings

UNCLIPPED = 100.0
"""The factor by which RaCO-DP raises the clipping norm in a run without noise, to clip nothing.

With a much larger factor, gradients would be rounded away in the sites' fixed-point sums.
"""
_STABILITY = 0.01
"""What automatic clipping adds to a gradient's norm before it divides the gradient by that norm."""


class Clipper(Stateful):
    """Keeps the clipping norm, and updates it by the job's clipping rule.

    Args:
        settings: The strategy's settings, which name the rule and its constants.
        norm: The first clipping norm.
    """

    norm: float = saved("norm")
    """The current clipping norm."""
    floor: float = saved("floor", 0.0)
    """The lowest value of the clipping norm. It is 0 unless the rule is "bounded"."""

    def __init__(self, settings: DescentSettings, norm: float) -> None:
        self.settings = settings
        if settings.clipping == "bounded":
            self.floor = settings.clip_floor or settings.clip_floor_share * norm
        self.norm = max(norm, self.floor)

    def terms(self, scale: float = 1.0) -> dict[str, Any]:
        """Return the keyword arguments of a `Broadcast` that tell the sites how to clip.

        Args:
            scale: The factor by which the constraints' penalties are expected to lengthen the
                gradients. The clipping norm is multiplied by it.
        """
        if self.settings.clipping == "automatic":
            return {"clip": 1 / LARGEST, "stability": _STABILITY * scale}
        terms = {"clip": self.norm * scale}
        if self.settings.adapts:
            terms["threshold"] = self.settings.clip_threshold * self.norm * scale
        return {name: _sendable(value) for name, value in terms.items()}

    def adapt(self, sums: Sums, batch_size: float) -> None:
        """Update the clipping norm from a step's count of long gradients, if the rule is adaptive.

        A gradient counts as long if its norm exceeds `clip_threshold` times the clipping norm.

        Args:
            sums: The step's noisy sums.
            batch_size: The expected size of the step's sample, from the noisy record counts.
        """
        settings = self.settings
        if settings.adapts:
            long_share = min(max(0.5 + sums["clip_count"].item() / batch_size, 0), 1)
            norm = self.norm * math.exp(settings.clip_rate * (long_share - settings.clip_target))
            self.norm = _sendable(max(norm, self.floor))


def _sendable(value: float) -> float:
    """Clamp a positive number to the range that sites accept in the coordinator's messages."""
    return min(max(value, 1 / LARGEST), LARGEST)
