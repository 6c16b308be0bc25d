"""Replies to a request of format 1: doubles, or fixed-point numbers where they are masked.

A training that stopped under that format repeats its last request, which some sites may have
answered already. The others' masks cancel only in the same form. Such a reply holds the very values
that one of format 2 would, rounded to the same ticks, and so tells no more.
"""

import math

import numpy as np

from flower_raco import exact
from flower_raco.arrays import Ints
from flower_raco.privacy import noise
from flower_raco.privacy.plan import Plan, Release


def written(ticks: Ints, plan: Plan, release: Release) -> Ints:
    """A site's whole ticks, as the 64-bit words of format 1."""
    values = noise.values_of(ticks, plan, release, plan.site_share)
    if plan.is_masked:
        return np.rint(values / _unit(plan, release)).astype(np.int64)
    return values.view(np.int64)


def read(words: Ints, plan: Plan, release: Release) -> Ints:
    """An unmasked reply of format 1, or a total of masked ones, in whole ticks."""
    values = words * _unit(plan, release) if plan.is_masked else words.view(np.float64)
    ticks = noise.values_of(np.ones_like(words), plan, release, plan.site_share)
    with np.errstate(all="ignore"):  # Whatever is no number fails the bound on the total.
        return np.rint(values / ticks).astype(np.int64)


def repeated(stored: bytes, plan: Plan, release: Release) -> bytes:
    """A stored reply, without the low bits that an earlier version left in an unmasked one."""
    if plan.is_masked:
        return stored
    ticks = read(np.frombuffer(stored, "<i8"), plan, release)
    return written(ticks, plan, release).astype("<i8").tobytes()


def _unit(plan: Plan, release: Release) -> float:
    sigma = max(plan.sigma(release, part.statistic) for part in release.parts)
    columns = plan.sites * math.ceil(plan.site_share * (release.wishart or (0, 0))[1] - 1e-9)
    return 2.0 ** (math.ceil(math.log2(exact.MAX_PEOPLE + sigma * (100 + math.sqrt(columns)))) - 59)
