"""What a plan needs so that its training can go on without some sites. All of it is charged.

A stalled round is given up, and never asked again. So every release needs another round to fall
back on, and the sizes of the strata must be measured again for the sites that remain.
"""

import math
from collections.abc import Sequence

from flower_raco.privacy.budget import shares_of, with_shares
from flower_raco.privacy.plan import Release, Role, Stage

_MOST_SPARE = 0.6
"""The most spare steps, as a share of the steps.

Unused spares are paid for too, and further losses only end the steps early. But a training of few
steps cannot do without many of them.
"""
_STEP_SIZES = 0.5
"""The budget of a step's sizes, as a multiple of its histogram's.

It is less than a check's, since the steps pool their sizes and a check cannot.
"""


def with_spares(stages: Sequence[Stage], losses: int) -> list[Stage]:
    """Add the spare rounds and the sizes that a training needs to lose so many sites.

    The result costs more than `stages`. The caller calibrates it as a whole, so the job's epsilon
    covers every spare.
    """
    return [_lengthened(s, losses) if s.role is Role.STEP else _halved(s) for s in stages]


def _halved(stage: Stage) -> Stage:
    """Split a survey or a check into two rounds of half its budget. Either will do alone."""
    whole = _with_sizes(stage.releases[0], 1.0)
    half = whole.model_copy(update={"noise_multiplier": math.sqrt(2) * whole.noise_multiplier})
    return Stage(releases=(half,), count=2)


def _lengthened(stage: Stage, losses: int) -> Stage:
    spare = min(losses, math.ceil(_MOST_SPARE * stage.count))
    releases = tuple(_with_sizes(release, _STEP_SIZES) for release in stage.releases)
    return Stage(releases=releases, count=stage.count + spare, spare=spare)


def _with_sizes(release: Release, ratio: float) -> Release:
    """Add the strata's sizes to a release of a histogram, at `ratio` times that part's budget.

    The other parts keep their noise, so the noise multiplier falls and the release costs more.
    """
    shares = shares_of(release)
    if "sizes" in shares or "histogram" not in shares:
        return release
    return with_shares(release, shares | {"sizes": ratio * shares["histogram"]})
