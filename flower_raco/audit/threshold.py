"""Finds requests that put records exactly on a threshold, and measures one record's effect there.

A request's values, such as the model's parameters, are its *broadcast*. At such a broadcast, the
last bit of a computation decides a prediction or a count. If a site's rounding depended on the
number of rows or on their positions, adding one record could flip the result for a whole crowd of
identical records.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeVar

import numpy as np

from flower_raco.audit.canary import canaries
from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Part, Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.site.summation import Summation
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH, Statistic
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.counts import STANDARD_EDGES

Point = TypeVar("Point")

_JUMP = 0.2
"""The least change in a sum that counts as a prediction or a count having flipped."""
_HALVINGS = 100
"""The most bisections: enough to reach adjacent floats in the range that a request allows."""
_TRIES = 6
"""How many pairs of random parameters to try. Most such pairs predict differently."""
_OFFSET = 0.1
"""How far a pair's midpoint lies from the initial parameters, at which all classes may tie."""
_TEMPERATURE = 1e3
"""A temperature at which a tie survives the logits' rounding, and no third class is near it."""


def largest_shifts(plan: Plan, model: Model, release: Release, crowd: int) -> dict[str, Floats]:
    """Measure the most that one person changes each of a round's sums at a threshold.

    At a threshold, such as the decision boundary, rounding decides how a record is counted.

    Args:
        plan: The plan under audit.
        model: The job's model.
        release: The release whose sums are measured, without noise.
        crowd: The largest number of identical people to which the person is added.

    Returns:
        The change with the largest norm, by the statistic's name. A statistic for which no
        threshold was found is left out.
    """

    @cache
    def summation(people: int) -> Summation:
        records = canaries(plan.data, people)
        return Summation(records, model, plan, plan.strata, plan.strata.sites[0])

    def summing(release: Release, name: str) -> Callable[..., Floats]:
        def sums(broadcast: Broadcast, people: int = 1) -> Floats:
            units = summation(people).sums(release, broadcast, Randomness.for_use(0, "audit", 1))
            return units[plan.spans(release)[name]].astype(np.float64) * exact.UNIT

        return sums

    @cache
    def on_boundary() -> list[Broadcast]:
        """Return requests at which two classes tie, so that the slope 4p(1-p) is largest."""
        counting = release.model_copy(update={"parts": (Part(statistic="histogram"),)})
        found = on_thresholds(summing(counting, "histogram"), plan, model)
        return [each.replace(temperature=_TEMPERATURE, row_norm=1 / LARGEST) for each in found]

    def shifts(name: str, statistic: Statistic) -> Iterator[Floats]:
        sums = summing(release, name)
        found = on_boundary() if statistic.needs_softmax_slope else on_thresholds(sums, plan, model)
        for broadcast in found:
            yield from (_shift_within(sums, broadcast, size) for size in (2, 7, crowd))

    parts = zip(plan.spans(release), release.statistics, strict=True)
    found = {name: list(shifts(name, statistic)) for name, statistic in parts}
    return {name: max(each, key=_length) for name, each in found.items() if each}


def on_thresholds(
    sums: Callable[[Broadcast], Floats], plan: Plan, model: Model
) -> Iterator[Broadcast]:
    """Find pairs of requests that differ only in their last bits, but between which a sum jumps.

    The search varies three of the values that a coordinator sends (its broadcast): the norm above
    which a gradient counts as large, the bin edges of the scores, and the parameters.

    Args:
        sums: Gives one record's sum under a broadcast.
        plan: The plan under audit.
        model: The job's model.

    Yields:
        The broadcast on either side of each jump that is found.
    """
    rng, width = np.random.default_rng(0), plan.data.width
    has_basis = plan.family.has_coefficients and width <= MAX_MOMENTS_WIDTH
    basis = rng.normal(size=(width, width)) if has_basis else None
    start = Broadcast(model.initial(), basis=basis, threshold=LARGEST)
    yield from _jump(sums, start.replace(threshold=1 / LARGEST), start, _between)
    if plan.data.classes:
        yield from _jump(sums, *_around_a_score(start), _between_edges)
    for _ in range(_TRIES):
        nudge, offset = rng.normal(size=(2, *start.parameters.shape))
        middle = start.parameters + _OFFSET * offset
        ends = [start.replace(parameters=middle + sign * nudge) for sign in (1, -1)]
        found = _jump(sums, ends[0], ends[1], _between)
        if found:
            yield from found
            return


def _shift_within(
    sums: Callable[[Broadcast, int], Floats], broadcast: Broadcast, crowd: int
) -> Floats:
    """Return how much one more person changes the sum over a crowd of identical people.

    The crowd's size is one at which the sum jumps away from size times one person's sum. If none is
    found, the result is one person's own sum.
    """
    own = sums(broadcast, 1)
    sizes = _jump(lambda n: sums(broadcast, n) - n * own, 1, crowd, lambda a, b: (a + b) // 2)
    return sums(broadcast, sizes[1]) - sums(broadcast, sizes[0]) if sizes else own


def _jump(
    value: Callable[[Point], Floats],
    low: Point,
    high: Point,
    between: Callable[[Point, Point], Point],
) -> tuple[Point, ...]:
    """Bisect for two adjacent points whose values are far apart. Return them, or an empty tuple."""
    ends = [(low, value(low)), (high, value(high))]
    for _ in range(_HALVINGS):
        (low, at_low), (high, at_high) = ends
        if _length(at_high - at_low) < _JUMP:
            return ()
        middle = between(low, high)
        if middle == low:
            break
        at_middle = value(middle)
        ends[_length(at_middle - at_low) > _length(at_high - at_middle)] = middle, at_middle
    return ends[0][0], ends[1][0]


def _between(low: Broadcast, high: Broadcast) -> Broadcast:
    """Return the request with halfway parameters and threshold, or `low` if there is none."""
    parameters = (low.parameters + high.parameters) / 2
    threshold = (low.arguments["threshold"] + high.arguments["threshold"]) / 2
    is_new = (parameters != low.parameters) & (parameters != high.parameters)
    if not is_new.any() and threshold in (low.arguments["threshold"], high.arguments["threshold"]):
        return low
    return low.replace(parameters=parameters, threshold=threshold)


def _around_a_score(start: Broadcast) -> tuple[Broadcast, Broadcast]:
    """Return two requests: every second bin edge is below all scores in one, above in the other.

    The other edges stay at the ends of their range, and out of order.
    """
    offset = np.random.default_rng(0).normal(size=start.parameters.shape)
    low = np.resize([-LARGEST, LARGEST, -LARGEST, -LARGEST], STANDARD_EDGES.shape)
    high = low.copy()
    high[::2] = LARGEST
    moved = start.replace(parameters=start.parameters + _OFFSET * offset)
    return moved.replace(score_edges=low), moved.replace(score_edges=high)


def _between_edges(low: Broadcast, high: Broadcast) -> Broadcast:
    """Return the broadcast whose bin edges are halfway, or `low` if there are none in between."""
    edges = (low.arguments["score_edges"] + high.arguments["score_edges"]) / 2
    is_new = (edges != low.arguments["score_edges"]) & (edges != high.arguments["score_edges"])
    return low.replace(score_edges=edges) if is_new.any() else low


def _length(vector: Floats) -> float:
    return float(np.linalg.norm(vector))
