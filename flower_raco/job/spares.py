"""What a plan needs so that its training can go on without some sites. All of it is charged.

A stalled round is given up, and never asked again. So every release needs another round to fall
back on, and the sizes of the groups must be measured again for the sites that remain.
"""

import math
from collections.abc import Sequence

from flower_raco.privacy.plan import Part, Release, Role, Stage

_MOST_SPARE = 0.25
"""Of the steps. Unused spare ones are paid for too, and further losses only end the steps early."""
_STEP_SIZES = 0.5
"""The budget of a step's sizes, over that of its histogram. Steps pool theirs; a check cannot."""


def with_spares(stages: Sequence[Stage], losses: int) -> list[Stage]:
    """The stages of a training that may lose so many sites. They take more of the budget."""
    return [_lengthened(s, losses) if s.role is Role.STEP else _halved(s) for s in stages]


def _halved(stage: Stage) -> Stage:
    """A survey or a check as two halves, each with half of the budget. Either will do alone."""
    whole = _with_sizes(stage.releases[0], 1.0)
    half = whole.model_copy(update={"noise_multiplier": math.sqrt(2) * whole.noise_multiplier})
    return Stage(releases=(half,), count=2)


def _lengthened(stage: Stage, losses: int) -> Stage:
    spare = min(losses, math.ceil(_MOST_SPARE * stage.count))
    releases = tuple(_with_sizes(release, _STEP_SIZES) for release in stage.releases)
    return Stage(releases=releases, count=stage.count + spare, spare=spare)


def _with_sizes(release: Release, ratio: float) -> Release:
    """Add the sizes of the groups to a histogram, which keeps its noise as the other parts do."""
    shares = {part.statistic: part.share for part in release.parts}
    if "sizes" in shares or "histogram" not in shares:
        return release
    shares["sizes"] = ratio * shares["histogram"]
    total = sum(shares.values())
    parts = tuple(Part(statistic=name, share=share / total) for name, share in shares.items())
    multiplier = release.noise_multiplier / math.sqrt(total)
    return release.model_copy(update={"parts": parts, "noise_multiplier": multiplier})
