"""What a verdict counts, and whom it leaves out, in words."""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.assessment.results import ClassRates, Estimated, Json, percentage
from flower_raco.constraints.algebra import Rates
from flower_raco.constraints.estimate import Estimate, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.core.base.errors import listing
from flower_raco.core.spec.schema import Schema


def scope_of(estimate: Estimate, histogram: Histogram, schema: Schema, sites: int) -> Json:
    """The fields `scope` and, if any rows may be left out, `left_out` of a constraint's ruling.

    Args:
        estimate: The constraint's estimate.
        histogram: The counts that the estimate is from.
        schema: The job's data.
        sites: How many sites were counted, or 0 for tables that need not be the sites'.
    """
    unit = "people, each once whatever their rows," if schema.person else "rows"
    words = f"counting {unit} {_classes(estimate)}{_places(estimate, sites)}"
    share = _share_left_out(estimate, histogram)
    if share is None:
        return {"scope": words}
    words += f"; {_left_out(estimate, share)}"
    figure = estimate.figure_with_left_out
    if figure is None:
        return {"scope": words, "left_out": share}
    words += f", although with them the figure is past the bound, at about {figure:.2f}"
    return {"scope": words, "left_out": share, "figure_with_left_out": figure}


def _classes(estimate: Estimate) -> str:
    names = [f"“{value}”" for value in estimate.rows.scope.classes]
    if not names:
        return "over all classes"
    if len(names) == 1:
        return f"for the class {names[0]}"
    return f"for each of the classes {listing(names, 6)}"


def _places(estimate: Estimate, sites: int) -> str:
    if estimate.rows.scope.is_by_site and sites != 1:
        return ", site by site"
    if sites > 1:
        return f", at all {sites} sites together and not at each"
    return ", at the one site" if sites else ", in all the given tables together"


def _share_left_out(estimate: Estimate, histogram: Histogram) -> Estimated | None:
    """The share of the rows in no declared group, or None if they are bounded or known absent."""
    rows, scope = estimate.rows, estimate.rows.scope
    if not (scope.undeclared and (scope.excludes_undeclared or estimate.left_out)):
        return None
    own = histogram.within(rows.partition.span)
    share = Rates([(scope.undeclared[1], rows.partition.everyone)])
    if np.abs(own.mass[scope.undeclared[1]]).sum() < 1e-3:  # The counts are exact.
        return None
    found = rate_intervals(share, own, z_score(1))
    value = found.values[0] if found.known[0] else None
    return Estimated(estimate=value, interval=[found.low[0], found.high[0]])


def _left_out(estimate: Estimate, share: Estimated) -> str:
    scope = estimate.rows.scope
    assert scope.undeclared
    low, high = share.interval or (0, 1)
    is_shown = low > 0 and share.estimate
    amount = f"if there are any (at most {math.ceil(1000 * high) / 10:g}% of all)"
    if is_shown:
        amount = f"about {percentage(share.estimate or 0)} of all"
    who = f"rows with {scope.undeclared[0]}, {amount},"
    if scope.excludes_undeclared:
        return f"{who} are left out, as the job asks"
    is_partly = estimate.rows.is_undeclared.any()
    if not is_partly and not (is_shown and estimate.rows.reads_label):
        return f"{who} are too few to judge and are left out"
    names = (f"{r.what} for {r.group}" if scope.is_by_site else r.what for r in estimate.left_out)
    rates = listing(dict.fromkeys(f"the {name}" for name in names), 3)
    return f"{who} are left out where too few of them count to judge: in {rates}"


_NEGLIGIBLE = 0.002
"""A share of the records so small that a model which differs by it is no different in use."""
_NEARLY_ALL = 0.98
"""The least share of the records that must be shown to get one prediction, in a constant model."""
_FEW_OF_THE_REST = 0.25
"""A constant model's other predictions must also be shown to be so few, for each other label.

So a model that finds much of a very rare class is not constant.
"""
_RARE = 0.2
"""Where all other classes together have at most this share, the outcome is rare."""
_GUESSING, _WEAK = 0.5, 0.6
"""The AUC of a guess, and that below which a ranking is of little use."""


def warnings_about(
    accuracy: Estimated, classes: Sequence[ClassRates], auc: Estimated | None = None
) -> list[str]:
    """Say if the prediction is constant or no more accurate than a constant, and how scores rank.

    Args:
        accuracy: The model's accuracy.
        classes: Each class's share, and how often it is predicted.
        auc: The model's AUC, if it was measured.
    """
    if accuracy.estimate is None:
        return ["There are too few records to tell anything about the model."]
    ranking = _ranking(auc)
    commonest = max(classes, key=lambda each: each.predicted.estimate or 0)
    least, most = commonest.predicted.interval or (0, 1)
    rest = 1 - (commonest.share.estimate or 0)
    if most >= 1 - _NEGLIGIBLE and least >= max(_NEARLY_ALL, 1 - _FEW_OF_THE_REST * rest):
        share = f"at least {math.floor(1000 * least) / 10:g}% of the records"
        if ranking and rest <= _RARE:
            return [
                f"The prediction is {commonest.value} for {share}, as is usual where the outcome "
                f"is rare. {ranking} A recall floor would have the model flag the riskiest."
            ]
        return [
            f"The model is constant: it predicts {commonest.value} for {share}. "
            f"A constant prediction meets many bounds and is of no use. {ranking}".strip()
        ]
    majority = max(classes, key=lambda each: each.share.estimate or 0)
    baseline = majority.share.estimate or 0
    if accuracy.estimate > baseline + _NEGLIGIBLE:
        return []
    if ranking and 1 - baseline <= _RARE:
        return [
            f"Accuracy says little here: always predicting {majority.value} would reach "
            f"{baseline:.3f}, and find no other class. {ranking}"
        ]
    return [
        f"The model's accuracy is no better than that of always predicting "
        f"{majority.value}, the majority class ({baseline:.3f}). "
        f"A bound that favours a rare class can require this. {ranking}".strip()
    ]


def _ranking(auc: Estimated | None) -> str:
    """A sentence on how the probabilities rank, unless that is unmeasured or shown to be weak."""
    if not (auc and auc.interval) or auc.interval[1] < _WEAK:
        return ""
    low, high = auc.interval
    figures = f"the AUC is between {low:.2f} and {high:.2f}, where guessing gets {_GUESSING}"
    if low > _GUESSING:
        return f"The probabilities do rank the records: {figures}."
    return f"How well the probabilities rank the records cannot be told: {figures}."
