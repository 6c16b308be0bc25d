"""Advice on a constraint whose verdict is not `met`: the likely cause, and what would help."""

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
"""The factors by which the advice may suggest more records or less noise. Coarse on purpose."""
_EPSILON_POWER = 1.15
"""Dividing the noise by f takes about f to this power times the epsilon."""


def on_records(result: Estimate, histogram: NoisyHistogram, claims: int) -> Judged | None:
    """Judge a constraint on the training records, if its verdict on new records is undecided.

    Args:
        result: The constraint's estimate, which gave the verdict.
        histogram: The noisy counts of predictions on the records that the model was fitted to.
        claims: The number of constraints whose intervals must hold together.

    Returns:
        The result on the training records, or None if the verdict needs no such supplement.
    """
    if result.verdict != "undecided" or not result.on_population:
        return None
    fitted = estimate(result.constraint.on_counted_records(), histogram, claims)
    return Judged(estimate=fitted.value, interval=[fitted.low, fitted.high], verdict=fitted.verdict)


def advise(
    result: Estimate, histogram: NoisyHistogram, epsilon: float | None, rivals: Sequence[str]
) -> str | None:
    """Explain why a constraint is not `met`, and what would help.

    Args:
        result: The constraint's estimate.
        histogram: The private evaluation's noisy counts, which gave the estimate.
        epsilon: The run's epsilon, or None if the noise was off.
        rivals: The names of the other constraints that were active when training ended.

    Returns:
        A few sentences of advice, or None if the constraint is met.
    """
    if result.verdict == "met":
        return None
    if result.verdict == "missed":
        return _explain_miss(result, histogram, epsilon, rivals)
    if not result.rates.known.all():
        return _explain_unknown_rates(result, epsilon)
    return _explain_undecided(result, histogram, epsilon)


def _explain_miss(
    result: Estimate, histogram: NoisyHistogram, epsilon: float | None, rivals: Sequence[str]
) -> str:
    """Name the first cause that fits: noise, a conflict, too few steps, or weak features."""
    constraint, worst = result.constraint, result.worst
    assert worst is not None
    about = constraint.inequalities[worst].about
    miss = f"The {about} is {result.value:.3f}, which violates the bound."
    looser = "a larger bound" if constraint.sign > 0 else "a smaller bound"
    noise = resolution.standard_errors(constraint.on_counted_records(), histogram)[worst]
    if epsilon and resolution.MARGIN_DEVIATIONS * noise > resolution.max_margin(constraint):
        conflict = f" The constraint may also conflict with {listing(rivals)}." if rivals else ""
        remedies = [*_remedies(constraint, histogram, epsilon), looser, *_regrouping(result, worst)]
        return (
            f"{miss} The cause is the privacy noise, which is too large for training to enforce "
            f"the bound for {_smallest_group(result, worst)}.{conflict} What would help: "
            f"{', or '.join(remedies)}."
        )
    if rivals:
        return (
            f"{miss} The constraint may conflict with {listing(rivals)}. Try {looser}, loosen the "
            "other constraints, or add more informative features."
        )
    if _holds_for_a_constant_model(constraint, histogram):
        return (
            f"{miss} Even a constant model can meet this bound, so training ended before it got "
            f"there. Try more steps, or {looser}."
        )
    return f"{miss} The features may not allow this bound. Try {looser}, or better features."


def _explain_unknown_rates(result: Estimate, epsilon: float | None) -> str:
    """Name the groups that are too small for their rates to be measured."""
    pairs = zip(result.constraint.rates, result.rates.known, strict=True)
    unknown = [rate for rate, is_known in pairs if not is_known]
    groups = listing(dict.fromkeys(rate.group for rate in unknown), 5)
    remedies = ["more records", "a larger epsilon"] if epsilon else ["more records"]
    if result.constraint.scope.groups > 2:
        remedies += ["merging small groups", "removing empty groups from the job's categories"]
    return (
        f"There are too few records to measure the {unknown[0].what} for {groups}, which the "
        f"estimate leaves out. What would decide it: {', or '.join(remedies)}."
    )


def _explain_undecided(result: Estimate, histogram: NoisyHistogram, epsilon: float | None) -> str:
    """Say why the interval contains the bound, and give the tightest bound that is met."""
    constraint, index = result.constraint, result.doubtful
    if constraint.sign > 0:
        met_bound = math.ceil(1000 * result.high) / 1000
    else:
        met_bound = math.floor(1000 * result.low) / 1000
    group = _smallest_group(result, index)
    if _is_decidable(constraint, histogram):
        cause = f"The {constraint.inequalities[index].about} is too close to the bound to tell."
    elif constraint.on_population and _is_decidable(constraint.on_counted_records(), histogram):
        cause = f"The sampling error is too large to judge new records for {group}."
    else:
        cause = f"The privacy budget is too small to decide this bound for {group}."
    remedies = [*_remedies(constraint, histogram, epsilon), *_regrouping(result, index)]
    return (
        f"{cause} What would decide it: {', or '.join(remedies)}. As it is, the model meets a "
        f"bound of {met_bound:.3f}."
    )


def _remedies(constraint: Inequalities, counts: NoisyHistogram, epsilon: float | None) -> list[str]:
    """Say how many more records, or how large an epsilon, would make the bound decidable."""

    def least_factor(scaled: Callable[[float], NoisyHistogram]) -> float | None:
        return next((each for each in _FACTORS if _is_decidable(constraint, scaled(each))), None)

    def with_more_records(factor: float) -> NoisyHistogram:
        return replace(counts, mass=factor * counts.mass, fit=counts.fit / math.sqrt(factor))

    def with_less_noise(factor: float) -> NoisyHistogram:
        centred, sizes = counts.centred_sigma / factor, counts.size_sigma / factor
        return replace(counts, centred_sigma=centred, size_sigma=sizes)

    records = least_factor(with_more_records)
    remedies = [f"about {records:g} times as many records" if records else "far more records"]
    noise_factor = least_factor(with_less_noise)
    if epsilon and noise_factor:
        larger = float(f"{epsilon * noise_factor**_EPSILON_POWER:.2g}")
        remedies.append(f"an epsilon of about {larger:g}")
    return remedies


def _is_decidable(constraint: Inequalities, histogram: NoisyHistogram) -> bool:
    """Return whether training can leave a margin that covers the error of this histogram."""
    needed = resolution.MARGIN_DEVIATIONS * resolution.standard_errors(constraint, histogram).max()
    return bool(needed <= resolution.max_margin(constraint))


def _holds_for_a_constant_model(constraint: Inequalities, histogram: NoisyHistogram) -> bool:
    """Return whether predicting one class for everyone would satisfy the constraint."""
    sizes = histogram.mass[constraint.partition.span].sum(axis=1, keepdims=True).clip(min=1)
    classes = np.arange(histogram.mass.shape[1])
    metrics = (constraint.metrics(constraint.values(sizes * (classes == c))) for c in classes)
    return any((constraint.sign * (each - constraint.bound) <= 1e-9).all() for each in metrics)


def _smallest_rate(result: Estimate, inequality: int) -> int:
    """Return the index of the inequality's rate that has the smallest denominator."""
    return int(np.argmin(np.where(result.constraint.uses[inequality], result.rates.sizes, np.inf)))


def _smallest_group(result: Estimate, inequality: int) -> str:
    """Describe the inequality's group that has the fewest records."""
    index = _smallest_rate(result, inequality)
    rate, size = result.constraint.rates[index], result.rates.sizes[index]
    return f"{rate.group}, whose {rate.what} is based on about {size:,.0f} records"


def _regrouping(result: Estimate, inequality: int) -> list[str]:
    """Suggest a change of groups that would help the inequality's smallest group, if any would."""
    if result.constraint.rates[_smallest_rate(result, inequality)].is_undeclared:
        return ["filling in or declaring those rows' groups"]
    return ["merging small groups"] if result.constraint.scope.groups > 2 else []
