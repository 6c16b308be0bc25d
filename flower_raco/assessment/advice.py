"""Advice on a constraint that is missed or undecided: the likely cause, and what would help."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from flower_raco.assessment.results import Judged
from flower_raco.constraints import resolution
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.estimate import Estimate, estimate
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.constraints.within import phrase_for
from flower_raco.core.base.errors import listing
from flower_raco.core.spec.strata import SITE, START

_FACTORS = (1.5, 2, 3, 5, 10, 20, 50, 100)
"""The factors by which the advice may suggest more records or less noise. Coarse on purpose."""
_EPSILON_POWER = 1.15
"""To divide the noise by a factor f, epsilon must be multiplied by about f to this power."""


def on_records(result: Estimate, histogram: NoisyHistogram, claims: int) -> Judged | None:
    """Judge a constraint on the training records, if it is undecided for new records.

    Args:
        result: The constraint's estimate, with its verdict (met, missed or undecided).
        histogram: The noisy counts of predictions on the records that the model was fitted to.
        claims: The number of constraints whose intervals must hold together.

    Returns:
        The result on the training records. None unless the verdict is undecided and is about new
        records.
    """
    if result.verdict != "undecided" or not result.on_population:
        return None
    fitted = estimate(result.constraint.on_counted_records(), histogram, claims)
    return Judged(estimate=fitted.value, interval=[fitted.low, fitted.high], verdict=fitted.verdict)


def advise(
    result: Estimate, histogram: NoisyHistogram, epsilon: float | None, rivals: Sequence[str]
) -> str | None:
    """Explain why a constraint is missed or undecided, and what would help.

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
    """Explain why a constraint is violated, by the first cause that fits.

    The causes are privacy noise, a conflict with other constraints, a conflict between the
    segments of `within`, too few steps and weak features.
    """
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
    if constraint.scope.segments > 1:
        remedies = [looser, "better features", "more steps"]
        if SITE in constraint.scope.within:
            remedies.append("adapting the model at each site")
        return (
            f"{miss} The same model must meet the bound{phrase_for(constraint.scope.within)}, and "
            f"what helps in one may harm in another. Try {', or '.join(remedies)}."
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
    remedies += _merging_segments(result)
    return (
        f"There are too few records to measure the {unknown[0].what} for {groups}, which the "
        f"estimate leaves out. What would decide it: {', or '.join(remedies)}."
    )


def _explain_undecided(result: Estimate, histogram: NoisyHistogram, epsilon: float | None) -> str:
    """Say why a metric's confidence interval contains the bound, and what would decide it.

    The text also gives the tightest bound that the model is shown to meet.
    """
    constraint, index = result.constraint, result.doubtful
    if constraint.sign > 0:
        met_bound = math.ceil(1000 * result.high) / 1000
    else:
        met_bound = math.floor(1000 * result.low) / 1000
    group = _smallest_group(result, index)
    if _is_decidable(constraint, histogram):
        cause = f"The {constraint.inequalities[index].about} is too close to the bound to tell."
    elif constraint.on_population and _is_decidable(constraint.on_counted_records(), histogram):
        cause = f"Sampling error is too large to decide this bound on new records for {group}."
    else:
        cause = f"The privacy budget is too small to decide this bound for {group}."
    remedies = [*_remedies(constraint, histogram, epsilon), *_regrouping(result, index)]
    return (
        f"{cause} What would decide it: {', or '.join(remedies)}. As it is, the model meets a "
        f"bound of {met_bound:.3f}."
    )


def _remedies(constraint: Inequalities, counts: NoisyHistogram, epsilon: float | None) -> list[str]:
    """Suggest how many more records, or what epsilon, would show whether a constraint is met."""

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
    """Return whether a constraint can be shown to be met despite the error in `histogram`.

    It can if the largest safety margin that training may leave inside the bound covers that error.
    """
    needed = resolution.MARGIN_DEVIATIONS * resolution.standard_errors(constraint, histogram).max()
    return bool(needed <= resolution.max_margin(constraint))


def _holds_for_a_constant_model(constraint: Inequalities, histogram: NoisyHistogram) -> bool:
    """Return whether predicting one class for everyone would satisfy the constraint."""
    sizes = histogram.mass[constraint.partition.span].sum(axis=1, keepdims=True).clip(min=1)
    classes = np.arange(histogram.mass.shape[1])
    metrics = (constraint.metrics(constraint.values(sizes * (classes == c))) for c in classes)
    return any((constraint.sign * (each - constraint.bound) <= 1e-9).all() for each in metrics)


def _smallest_rate(result: Estimate, inequality: int) -> int:
    """Return the index of the rate with fewest records in one of a constraint's inequalities."""
    return int(np.argmin(np.where(result.constraint.uses[inequality], result.rates.sizes, np.inf)))


def _smallest_group(result: Estimate, inequality: int) -> str:
    """Describe the group with the fewest records in one of a constraint's inequalities."""
    index = _smallest_rate(result, inequality)
    rate, size = result.constraint.rates[index], result.rates.records[index]
    return f"{rate.group}, whose {rate.what} is based on about {size:,.0f} records"


def _regrouping(result: Estimate, inequality: int) -> list[str]:
    """Suggest a regrouping, if any, that helps the smallest group in a constraint's inequality."""
    if result.constraint.rates[_smallest_rate(result, inequality)].is_undeclared:
        return ["filling in those rows' blank groups or declaring their categories in the job"]
    merging = ["merging small groups"] if result.constraint.scope.groups > 2 else []
    return merging + _merging_segments(result)


def _merging_segments(result: Estimate) -> list[str]:
    """Suggest merging categories of the columns in `within`. Sites cannot be merged."""
    columns = [name for name in result.constraint.scope.within if name not in (SITE, START)]
    return [f"merging small categories of {' or '.join(columns)}"] if columns else []
