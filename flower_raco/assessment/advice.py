"""Advice on a constraint that is not `met`: what the cause is, and what would decide or mend it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from flower_raco.assessment.results import Judged
from flower_raco.constraints import resolution
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.estimate import Estimate, estimate
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.core.base.errors import listing

_FACTORS = (1.5, 2, 3, 5, 10, 20, 50, 100)
"""The factors of more records, or of less noise, that are tried. They are rough on purpose."""
_EPSILON_POWER = 1.15
"""The noise falls a little more slowly than epsilon grows."""


def on_records(found: Estimate, check: NoisyHistogram, claims: int) -> Judged | None:
    """The figure on the training records, if the verdict about new records is undecided.

    Args:
        found: The estimate that the verdict is from.
        check: A check of the records that the model was fitted to.
        claims: The job's number of constraints.
    """
    if found.verdict != "undecided" or not found.on_population:
        return None
    own = estimate(found.rows.about_records(), check, claims)
    return Judged(estimate=own.value, interval=[own.low, own.high], verdict=own.verdict)


def advise(
    found: Estimate, check: NoisyHistogram, epsilon: float | None, rivals: Sequence[str]
) -> str | None:
    """Say why a constraint is not `met` and what would help, or return None if it is met.

    Args:
        found: The constraint's estimate.
        check: The check that the estimate is from.
        epsilon: The training's epsilon, or None if the noise was off.
        rivals: The other constraints that were pulling on the model when training ended.
    """
    if found.verdict == "met":
        return None
    if found.verdict == "missed":
        return _on_a_miss(found, check, epsilon, rivals)
    if not found.rates.known.all():
        return _on_unknown_rates(found, epsilon)
    return _on_a_doubt(found, check, epsilon)


def _on_a_miss(
    found: Estimate, check: NoisyHistogram, epsilon: float | None, rivals: Sequence[str]
) -> str:
    """Name the first cause that the released figures bear out."""
    rows, line = found.rows, found.worst
    assert line is not None
    past = f"Past the bound is the {rows.lines[line].about}, at {found.value:.3f}."
    looser = "a larger bound" if rows.sign > 0 else "a smaller bound"
    noise = resolution.deviations(rows.about_records(), check)[line]
    if epsilon and resolution.DEVIATIONS * noise > resolution.room(rows):
        conflict = f" It may also conflict with {listing(rivals)}." if rivals else ""
        return (
            f"{past} The cause is the privacy noise, which is too large to steer by for "
            f"{_weakest(found, line)}.{conflict} What would help: "
            f"{_either([*_remedies(rows, check, epsilon), looser, *_merging(found, line)])}."
        )
    if rivals:
        return (
            f"{past} It may conflict with {listing(rivals)}. Try {looser}, loosen the others, or "
            "add more telling features."
        )
    if _holds_for_a_constant_model(rows, check):
        return (
            f"{past} Some model meets this bound whatever the features, so the training ended "
            f"before it got there. Try more steps, or {looser}."
        )
    return f"{past} The features may not allow this bound. Try {looser}, or more telling features."


def _on_unknown_rates(found: Estimate, epsilon: float | None) -> str:
    pairs = zip(found.rows.rates, found.rates.known, strict=True)
    unknown = [rate for rate, is_known in pairs if not is_known]
    groups = listing(dict.fromkeys(rate.group for rate in unknown), 5)
    remedies = ["more records", *(["a larger epsilon"] if epsilon else [])]
    if found.rows.scope.groups > 2:
        remedies += ["merging small groups", "taking absent ones out of the categories"]
    return (
        f"The {unknown[0].what} rests on too few records to measure for {groups}, which the "
        f"estimate leaves out. What would decide it: {_either(remedies)}."
    )


def _on_a_doubt(found: Estimate, check: NoisyHistogram, epsilon: float | None) -> str:
    rows, line = found.rows, found.doubtful
    if rows.sign > 0:
        sure = f"{math.ceil(1000 * found.high) / 1000:.3f}"
    else:
        sure = f"{math.floor(1000 * found.low) / 1000:.3f}"
    if _is_resolved(rows, check):
        cause = f"The {rows.lines[line].about} ended too near the bound for the check to tell."
    elif rows.on_population and _is_resolved(rows.about_records(), check):
        cause = f"Too little can be said of new records for {_weakest(found, line)}."
    else:
        cause = f"The budget cannot resolve this bound for {_weakest(found, line)}."
    remedies = [*_remedies(rows, check, epsilon), *_merging(found, line)]
    return (
        f"{cause} What would decide it: {_either(remedies)}. As it is, the model meets a bound of "
        f"{sure}."
    )


def _remedies(rows: Inequalities, check: NoisyHistogram, epsilon: float | None) -> list[str]:
    """How many more records, or how much larger an epsilon, would each resolve the bound."""

    def least_factor(changed: Callable[[float], NoisyHistogram]) -> float | None:
        return next((each for each in _FACTORS if _is_resolved(rows, changed(each))), None)

    def with_more_records(factor: float) -> NoisyHistogram:
        return replace(check, mass=factor * check.mass, fit=check.fit / math.sqrt(factor))

    def with_less_noise(factor: float) -> NoisyHistogram:
        centred, sizes = check.centred_sigma / factor, check.size_sigma / factor
        return replace(check, centred_sigma=centred, size_sigma=sizes)

    records = least_factor(with_more_records)
    remedies = [f"about {records:g} times as many records" if records else "far more records"]
    quieter = least_factor(with_less_noise)
    if epsilon and quieter:
        larger = float(f"{epsilon * quieter**_EPSILON_POWER:.2g}")
        remedies.append(f"an epsilon of about {larger:g}")
    return remedies


def _is_resolved(rows: Inequalities, check: NoisyHistogram) -> bool:
    """Whether training can aim far enough inside the bound for such a check to find it met."""
    needed = resolution.DEVIATIONS * resolution.deviations(rows, check).max()
    return bool(needed <= resolution.room(rows))


def _holds_for_a_constant_model(rows: Inequalities, check: NoisyHistogram) -> bool:
    """Whether predicting one class for everyone would be within the bound."""
    sizes = check.mass[rows.partition.span].sum(axis=1, keepdims=True).clip(min=1)
    classes = np.arange(check.mass.shape[1])
    figures = (rows.figures(rows.values(sizes * (classes == each))) for each in classes)
    return any((rows.sign * (each - rows.bound) <= 1e-9).all() for each in figures)


def _smallest_rate(found: Estimate, line: int) -> int:
    return int(np.argmin(np.where(found.rows.uses[line], found.rates.sizes, np.inf)))


def _weakest(found: Estimate, line: int) -> str:
    """Words for the rate of a line that rests on the fewest records."""
    at = _smallest_rate(found, line)
    rate, size = found.rows.rates[at], found.rates.sizes[at]
    return f"{rate.group}, whose {rate.what} rests on about {size:,.0f} records"


def _merging(found: Estimate, line: int) -> list[str]:
    """The remedy for a line's smallest group, where one is left to merge it with."""
    rate = found.rows.rates[_smallest_rate(found, line)]
    if rate.is_undeclared:
        return ["filling in or declaring those rows' groups"]
    return ["merging small groups"] if found.rows.scope.groups > 2 else []


def _either(remedies: Sequence[str]) -> str:
    return ", or ".join(remedies)
