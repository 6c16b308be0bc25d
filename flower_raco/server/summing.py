"""From the sites' replies to a release's noisy total."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_raco.arrays import Floats
from flower_raco.privacy import masks, noise
from flower_raco.privacy.plan import Plan, Release
from flower_raco.privacy.randomness import Randomness
from flower_raco.server.sites import SiteError


def total_of(
    replies: Mapping[str, bytes], plan: Plan, release: Release, randomness: Randomness
) -> Floats:
    """Add up the replies in the roster's order, and then the server's own share of the noise."""
    total = sum(_vector(site, body, plan, release) for site, body in replies.items())
    assert isinstance(total, np.ndarray)
    if plan.is_masked:
        total = masks.from_fixed_point(total, plan, release)
    if not masks.is_plausible(total, plan, release):
        raise SiteError(f"the replies to a {release.name} do not add up to a possible total")
    return noise.add_noise(total, plan, release, plan.server_share, randomness)


def _vector(site: str, body: bytes, plan: Plan, release: Release) -> NDArray[Any]:
    if len(body) != 8 * noise.length(plan, release):
        raise SiteError(f"site {site!r} sent a reply that does not fit the plan")
    return np.frombuffer(body, "<u8" if plan.is_masked else "<f8")
