"""Report text: what each constraint was judged on, and warnings that a model may be useless."""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.assessment.results import ClassRates, Estimated, Json, MeanCost, percentage
from flower_raco.constraints.algebra import Rates
from flower_raco.constraints.estimate import Estimate, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.within import phrase_for
from flower_raco.core.base.arrays import Mask
from flower_raco.core.base.errors import listing
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE

_NEGLIGIBLE = 0.002
"""Two models that differ on less than this share of the records are the same in practice."""
_LEAST_SAVING = 0.01
"""A model that saves less than this share of a constant prediction's cost is no better than it."""
_NEARLY_ALL = 0.98
"""A model is called constant only if shown to predict one class for at least this share of rows."""
_FEW_OF_THE_REST = 0.25
"""A second limit for calling a model constant, on its predictions of classes other than its usual.

They must number at most this share of the rows whose labels are those classes. So a model that
finds much of a very rare class is not called constant.
"""
_NO_ROWS = 1e-3
"""Counts that add up to less than this are exact, and show that there are no such rows."""
_RARE = 0.2
"""The outcome is called rare if all classes but one together have at most this share."""
_RANDOM_AUC, _WEAK_AUC = 0.5, 0.6
"""The AUC of random guessing, and the AUC below which a ranking is of little use."""


def scope_of(estimate: Estimate, histogram: Histogram, schema: Schema, sites: int) -> Json:
    """Describe the rows, classes and sites on which a constraint was judged to be met or not.

    Args:
        estimate: The constraint's estimate.
        histogram: The counts that gave the estimate.
        schema: The job's schema.
        sites: The number of sites whose records were counted, or 0 if the counts are of other data,
            such as test files.

    Returns:
        Fields of `ConstraintResult`: `scope`, and where they apply, `left_out` and
        `figure_with_left_out`.
    """
    unit = "rows"
    if schema.person:
        counted = "sites" if schema.person == SITE else "people"
        unit = f"{counted}, each once however many rows they have,"
    unit += f" by their weight in “{schema.weight.column}”," if schema.weight else ""
    segments = phrase_for([name for name in estimate.constraint.scope.within if name != SITE])
    scope = f"counting {unit} {_describe_classes(estimate)}{segments}"
    scope += _describe_sites(estimate, sites)
    share = _share_left_out(estimate, histogram)
    if share is None:
        return {"scope": scope}
    scope += f"; {_describe_left_out(estimate, share)}"
    scope += _describe_segment_with_most_left_out(estimate, histogram, share)
    metric = estimate.figure_with_left_out
    if metric is None:
        return {"scope": scope, "left_out": share}
    scope += f", although with them the estimate is past the bound, at about {metric:.2f}"
    return {"scope": scope, "left_out": share, "figure_with_left_out": metric}


def _describe_classes(estimate: Estimate) -> str:
    """Say which classes the constraint applies to."""
    names = [f"“{value}”" for value in estimate.constraint.scope.classes]
    if not names:
        return "over all classes"
    if len(names) == 1:
        return f"for the class {names[0]}"
    return f"for each of the classes {listing(names, 6)}"


def _describe_sites(estimate: Estimate, sites: int) -> str:
    """Say whether the constraint was judged at each site, or on the sites' pooled counts."""
    if estimate.constraint.scope.is_by_site and sites != 1:
        return ", site by site"
    if sites > 1:
        return f", at all {sites} sites together and not at each site separately"
    return ", at the one site" if sites else ", in all the given tables together"


def _share_left_out(estimate: Estimate, histogram: Histogram) -> Estimated | None:
    """Estimate the share of rows that a constraint ignores for being in no group the job declares.

    Returns None if the constraint covers such rows too, or if exact counts show there are none.
    """
    constraint, scope = estimate.constraint, estimate.constraint.scope
    if not (scope.undeclared and (scope.excludes_undeclared or estimate.left_out)):
        return None
    counts, rows = histogram.within(constraint.partition.span), scope.undeclared[1]
    if scope.within and constraint.is_undeclared.any():  # Some segments do count such rows.
        rows = np.logical_or.reduce([rate.among for rate in estimate.left_out])
    if np.abs(counts.mass[rows]).sum() < _NO_ROWS * counts.unit:
        return None
    rate = Rates([(rows, constraint.partition.everyone)])
    share = rate_intervals(rate, counts, z_score(1))
    value = share.values[0] if share.known[0] else None
    return Estimated(estimate=value, interval=[share.low[0], share.high[0]])


def _describe_segment_with_most_left_out(
    estimate: Estimate, histogram: Histogram, overall: Estimated
) -> str:
    """Say how much of one segment may be left out, which can be far more than of all the rows."""
    constraint, scope = estimate.constraint, estimate.constraint.scope
    dropped = [(rate.segment, rate.among) for rate in estimate.left_out]
    if scope.excludes_undeclared and scope.undeclared:
        dropped = [(rate.segment, scope.undeclared[1]) for rate in constraint.rates]
    events: dict[str, tuple[Mask, Mask]] = {}
    for segment, rows in dropped:
        if segment:
            name, members = segment
            events[name] = (rows | events.get(name, (rows,))[0]) & members, members
    counts = histogram.within(constraint.partition.span)
    # The segment of undeclared values is left out whole, and the share of all rows covers that.
    # Only exact counts can show that a segment has nothing left out.
    partly = {
        name: (rows, members)
        for name, (rows, members) in events.items()
        if (rows != members).any() and np.abs(counts.mass[rows]).sum() >= _NO_ROWS * counts.unit
    }
    if not partly:
        return ""
    highs = rate_intervals(Rates(partly.values()), counts, z_score(1)).high
    if highs.max() <= (overall.interval or (0, 1))[1]:
        return ""
    return f", and up to {math.ceil(100 * highs.max())}% within {list(partly)[highs.argmax()]}"


def _describe_left_out(estimate: Estimate, share: Estimated) -> str:
    """Say which rows were left out when judging a constraint, about how many they are, and why."""
    scope = estimate.constraint.scope
    assert scope.undeclared
    low, high = share.interval or (0, 1)
    are_present = low > 0 and share.estimate
    amount = f"if there are any (at most {math.ceil(1000 * high) / 10:g}% of all)"
    if are_present:
        amount = f"about {percentage(share.estimate or 0)} of all"
    who = f"rows with {scope.undeclared[0]}, {amount},"
    if scope.excludes_undeclared:
        return f"{who} are left out, as the job asks"
    are_in_some_rates = estimate.constraint.is_undeclared.any()
    if scope.within and are_in_some_rates:
        return f"rows with {scope.undeclared[0]} count, except those too few to judge, {amount}"
    if not are_in_some_rates and not (are_present and estimate.constraint.reads_label):
        return f"{who} are too few to judge and are left out"
    names = (f"{r.what} for {r.group}" if scope.is_by_site else r.what for r in estimate.left_out)
    rates = listing(dict.fromkeys(f"the {name}" for name in names), 3)
    return f"{who} are left out where they are too few to judge: in {rates}"


def warnings_about(
    accuracy: Estimated,
    classes: Sequence[ClassRates],
    auc: Estimated | None = None,
    cost: MeanCost | None = None,
) -> list[str]:
    """Warn if a model is constant, or no more accurate than always predicting the majority class.

    Where the outcome is rare, such a model may still rank well, and the warning then says so.

    Args:
        accuracy: The model's accuracy.
        classes: Each class's share of the labels and of the predictions.
        auc: The model's AUC, if it was measured.
        cost: The model's mean cost, if the job has costs. It then replaces the accuracy.

    Returns:
        One warning, or an empty list.
    """
    if accuracy.estimate is None:
        return ["There are too few records to tell anything about the model."]
    ranking = _describe_ranking(auc)
    commonest = max(classes, key=lambda each: each.predicted.estimate or 0)
    least, most = commonest.predicted.interval or (0, 1)
    rest = 1 - (commonest.share.estimate or 0)
    if most >= 1 - _NEGLIGIBLE and least >= max(_NEARLY_ALL, 1 - _FEW_OF_THE_REST * rest):
        share = f"at least {math.floor(1000 * least) / 10:g}% of the records"
        if cost:
            return [
                f"The model is constant: it predicts {commonest.value} for {share}. Check that the "
                f"costs, and any bounds, leave room for another prediction. {ranking}".strip()
            ]
        if ranking and rest <= _RARE:
            return [
                f"The prediction is {commonest.value} for {share}, as is usual where the outcome "
                f"is rare. {ranking} A recall constraint makes the model flag the likeliest cases, "
                "if there are enough of them to hold its bound."
            ]
        return [
            f"The model is constant: it predicts {commonest.value} for {share}. "
            f"A constant prediction meets many bounds and is of no use. {ranking}".strip()
        ]
    if cost:
        return _cost_warnings(cost, ranking)
    majority = max(classes, key=lambda each: each.share.estimate or 0)
    baseline = majority.share.estimate or 0
    if accuracy.estimate > baseline + _NEGLIGIBLE:
        return []
    if ranking and 1 - baseline <= _RARE:
        return [
            f"Accuracy says little here: always predicting {majority.value} would reach "
            f"{baseline:.3f}, without ever detecting another class. {ranking}"
        ]
    return [
        f"The model's accuracy is no better than that of always predicting "
        f"{majority.value}, the majority class ({baseline:.3f}). "
        f"A constraint that favours a rare class can make this unavoidable. {ranking}".strip()
    ]


def _cost_warnings(cost: MeanCost, ranking: str) -> list[str]:
    """Warn if a model costs no less than the cheapest constant prediction."""
    estimate, constant = cost.estimate, cost.constant_cost
    if estimate is None or constant is None or estimate < constant - _LEAST_SAVING * abs(constant):
        return []
    return [
        f"The model's cost is no lower than that of always predicting {cost.constant_class} "
        f"({constant:.3f} per record). Costs that are far apart, or a constraint, can make this "
        f"unavoidable. {ranking}".strip()
    ]


def _describe_ranking(auc: Estimated | None) -> str:
    """Return a sentence on the AUC, or "" if the AUC is unmeasured or shown to be weak."""
    if not (auc and auc.interval) or auc.interval[1] < _WEAK_AUC:
        return ""
    low, high = auc.interval
    detail = f"the AUC is between {low:.2f} and {high:.2f}, where guessing gets {_RANDOM_AUC}"
    if low > _RANDOM_AUC:
        return f"The probabilities do rank the records better than chance: {detail}."
    return f"It is uncertain how well the probabilities rank the records: {detail}."
