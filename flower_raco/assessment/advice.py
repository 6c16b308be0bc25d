"""Advice on a constraint that is not `met`: which group is the cause, and what would help."""

from collections.abc import Sequence

import numpy as np

from flower_raco.constraints import resolution
from flower_raco.constraints.estimate import Estimate
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.errors import listing


def advise(
    estimate: Estimate, check: NoisyHistogram, epsilon: float | None, rivals: Sequence[str]
) -> str | None:
    """Say why a constraint is not `met` and what would help, or return None if it is met.

    `rivals` are the other constraints that were pulling on the model when training ended.
    """
    rows, rates = estimate.rows, estimate.rates
    looser = "a larger bound" if rows.sign > 0 else "a smaller bound"
    if estimate.verdict == "met":
        return None
    if estimate.verdict == "missed":
        assert estimate.worst is not None
        cause = f"It may conflict with {listing(rivals)}. " if rivals else ""
        return (
            f"Past the bound is the {rows.lines[estimate.worst].about}. {cause}"
            f"Try {looser} (this model reached {estimate.value:.3f})"
            f"{', loosen the others' if rivals else ''}, or add more telling features."
        )
    if not rates.known.all():
        unknown = [rate for rate, known in zip(rows.rates, rates.known, strict=True) if not known]
        groups = listing(dict.fromkeys(rate.group for rate in unknown), 5)
        return (
            f"The {unknown[0].what} rests on too few records to measure for {groups}, which the "
            "estimate leaves out. Merge small groups, take absent ones out of the categories"
            f"{', or use a larger epsilon' if epsilon else ''}."
        )
    line, sure = estimate.doubtful, estimate.high if rows.sign > 0 else estimate.low
    side = "at most" if rows.sign > 0 else "at least"
    shown = f"The check shows that the figure is {side} {sure:.3f}."
    needed = resolution.DEVIATIONS * resolution.deviations(rows, check)[line]
    room = resolution.room(rows)
    smallest = int(np.argmin(np.where(rows.uses[line], rates.sizes, np.inf)))
    rate = rows.rates[smallest]
    merge = ", or merging small groups" if rate.group != "everyone" else ""
    rests = f"{rate.group}, whose {rate.what} rests on about {rates.sizes[smallest]:,.0f} records"
    if rows.on_population and needed > room:
        return (
            f"Too little can be said of new records for {rests}. {shown} What would help: more "
            f"records{', a larger epsilon' if epsilon else ''}, {looser}{merge}."
        )
    if epsilon and needed > room:
        # The noise falls a little more slowly than epsilon grows.
        more = f"an epsilon of about {epsilon * (needed / room) ** 1.15:.2g}, " if room else ""
        return (
            f"The budget cannot resolve this bound for {rests}. {shown} "
            f"What would help: {more}{looser}{merge}."
        )
    return (
        f"The bound lies within the check's noise of the {rows.lines[line].about}. "
        f"{shown} A larger epsilon or {looser} would help."
    )
