"""Warnings that a model's figures show it to be of little use."""

import math
from collections.abc import Sequence

from flower_raco.assessment.model import ClassRates, Estimated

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
