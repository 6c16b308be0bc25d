"""Finds a broadcast that sits on a threshold, and sees how far a record moves the sums there.

At such a broadcast the last bit decides a prediction or a count. If a site rounded by the number of
rows or by their places, one record would tip a whole crowd of like ones.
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
"""The least change in a sum that counts as a prediction or a count having tipped."""
_HALVINGS = 100
"""The most bisections: enough to close in on one number within a broadcast's range."""
_TRIES = 6
"""How many pairs of random parameters to try. Most such pairs predict differently."""
_ASIDE = 0.1
"""How far a pair's middle lies from the initial parameters, at which all classes may tie."""
_TEMPERATURE = 1e3
"""A temperature at which a tie outlasts the logits' rounding, and no third class is near it."""


def largest_shifts(plan: Plan, model: Model, release: Release, crowd: int) -> dict[str, Floats]:
    """The most that one person moves each statistic at a threshold, among at most `crowd`."""

    @cache
    def summation(people: int) -> Summation:
        return Summation(
            canaries(plan.data, people), model, plan, plan.strata, plan.strata.sites[0]
        )

    def summing(release: Release, name: str) -> Callable[..., Floats]:
        def sums(broadcast: Broadcast, people: int = 1) -> Floats:
            units = summation(people).sums(release, broadcast, Randomness.for_use(0, "audit", 1))
            return units[plan.spans(release)[name]].astype(np.float64) * exact.UNIT

        return sums

    @cache
    def on_boundary() -> list[Broadcast]:
        """Broadcasts at which two classes tie, so that a nearness is as long as it can be."""
        counting = release.model_copy(update={"parts": (Part(statistic="histogram"),)})
        found = on_thresholds(summing(counting, "histogram"), plan, model)
        return [each.replace(temperature=_TEMPERATURE, row_norm=1 / LARGEST) for each in found]

    def shifts(name: str, statistic: Statistic) -> Iterator[Floats]:
        sums = summing(release, name)
        edges = on_boundary() if statistic.needs_softmax_slope else on_thresholds(sums, plan, model)
        for broadcast in edges:
            yield from (_shift_within(sums, broadcast, size) for size in (2, 7, crowd))

    parts = zip(plan.spans(release), release.statistics, strict=True)
    found = {name: list(shifts(name, statistic)) for name, statistic in parts}
    return {name: max(each, key=_length) for name, each in found.items() if each}


def on_thresholds(
    sums: Callable[[Broadcast], Floats], plan: Plan, model: Model
) -> Iterator[Broadcast]:
    """Broadcasts on both sides of a jump in the count's threshold, the edges or the parameters."""
    rng, width = np.random.default_rng(0), plan.data.width
    has_basis = plan.family.has_coefficients and width <= MAX_MOMENTS_WIDTH
    basis = rng.normal(size=(width, width)) if has_basis else None
    start = Broadcast(model.initial(), basis=basis, threshold=LARGEST)
    yield from _jump(sums, start.replace(threshold=1 / LARGEST), start, _between)
    if plan.data.classes:
        yield from _jump(sums, *_around_a_score(start), _between_edges)
    for _ in range(_TRIES):
        nudge, aside = rng.normal(size=(2, *start.parameters.shape))
        middle = start.parameters + _ASIDE * aside
        ends = (start.replace(parameters=middle + sign * nudge) for sign in (1, -1))
        if found := _jump(sums, next(ends), next(ends), _between):
            yield from found
            return


def _shift_within(
    sums: Callable[[Broadcast, int], Floats], broadcast: Broadcast, crowd: int
) -> Floats:
    """What one person adds to like ones, at the size where their sum strays most suddenly."""
    own = sums(broadcast, 1)
    sizes = _jump(lambda n: sums(broadcast, n) - n * own, 1, crowd, lambda a, b: (a + b) // 2)
    return sums(broadcast, sizes[1]) - sums(broadcast, sizes[0]) if sizes else own


def _jump(
    value: Callable[[Point], Floats],
    low: Point,
    high: Point,
    between: Callable[[Point, Point], Point],
) -> tuple[Point, ...]:
    """Neighbouring points whose values are far apart, by halving; or none."""
    ends = [(low, value(low)), (high, value(high))]
    for _ in range(_HALVINGS):
        (low, at_low), (high, at_high) = ends
        if _length(at_high - at_low) < _JUMP:
            return ()
        if (middle := between(low, high)) == low:
            break
        at_middle = value(middle)
        ends[_length(at_middle - at_low) > _length(at_high - at_middle)] = middle, at_middle
    return ends[0][0], ends[1][0]


def _between(low: Broadcast, high: Broadcast) -> Broadcast:
    """The broadcast halfway, or `low` itself if there is none between them."""
    parameters = (low.parameters + high.parameters) / 2
    threshold = (low.arguments["threshold"] + high.arguments["threshold"]) / 2
    is_new = (parameters != low.parameters) & (parameters != high.parameters)
    if not is_new.any() and threshold in (low.arguments["threshold"], high.arguments["threshold"]):
        return low
    return low.replace(parameters=parameters, threshold=threshold)


def _around_a_score(start: Broadcast) -> tuple[Broadcast, Broadcast]:
    """Two broadcasts between which every other edge passes over all the scores, in one leap.

    The rest of the edges stay at the ends of their range, and out of order.
    """
    aside = np.random.default_rng(0).normal(size=start.parameters.shape)
    low = np.resize([-LARGEST, LARGEST, -LARGEST, -LARGEST], STANDARD_EDGES.shape)
    high = low.copy()
    high[::2] = LARGEST
    moved = start.replace(parameters=start.parameters + _ASIDE * aside)
    return moved.replace(score_edges=low), moved.replace(score_edges=high)


def _between_edges(low: Broadcast, high: Broadcast) -> Broadcast:
    """The broadcast whose edges are halfway, or `low` itself if there are none between them."""
    edges = (low.arguments["score_edges"] + high.arguments["score_edges"]) / 2
    is_new = (edges != low.arguments["score_edges"]) & (edges != high.arguments["score_edges"])
    return low.replace(score_edges=edges) if is_new.any() else low


def _length(vector: Floats) -> float:
    return float(np.linalg.norm(vector))
