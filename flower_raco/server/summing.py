"""From the sites' replies to a release's noisy total."""

from collections.abc import Mapping

import numpy as np

from flower_raco.arrays import Floats, Ints
from flower_raco.privacy import noise
from flower_raco.privacy.plan import Plan, Release
from flower_raco.privacy.randomness import Randomness
from flower_raco.server.waiting import SiteError


def total_of(
    replies: Mapping[str, bytes], plan: Plan, release: Release, randomness: Randomness
) -> Floats:
    """Add up the sites' replies, which cancels any masks.

    Under `trusted` the sites add no noise, so all of it is added here, and only the noisy total is
    returned.
    """
    total = np.zeros(plan.length(release), np.int64)
    for site, body in replies.items():
        total += _words(site, body, len(total))
    values = noise.values_of(total, plan, release, plan.share_among(len(replies)))
    if np.abs(values).max() > noise.largest_total(plan, release, len(replies)):
        raise SiteError(f"the replies to a {release.name} do not add up to a possible total")
    if not plan.server_share:
        return values
    noised = noise.add_noise(total, plan, release, plan.server_share, randomness)
    return noise.values_of(noised, plan, release, plan.server_share)


def _words(site: str, body: bytes, count: int) -> Ints:
    if len(body) != 8 * count:
        raise SiteError(f"site {site!r} sent a reply that does not fit the plan")
    return np.frombuffer(body, "<i8")
