"""The ticks in which replies count. Each is a power of two, and a whole number of `exact.UNIT`."""

import math

from flower_raco import exact
from flower_raco.arrays import Ints

COARSEST = 2.0**30
"""The largest tick allowed. A larger one, counted in units, could overflow a 64-bit integer."""


def tick_within(limit: float) -> float:
    """The largest tick that is at most the limit, or else the exact sums' own unit."""
    return math.ldexp(0.5, math.frexp(max(limit, exact.UNIT))[1])


def width_of(tick: float) -> int:
    """How many of an exact sum's low bits lie below the tick."""
    return math.frexp(tick / exact.UNIT)[1] - 1


def divided(sums: Ints, tick: float) -> tuple[Ints, Ints]:
    """Exact sums as whole ticks, and the units that are left over.

    Noise meets only what is left over, so it is rounded alike however large the sum.
    """
    width = width_of(tick)
    return sums >> width, sums & ((1 << width) - 1)
