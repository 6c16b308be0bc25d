"""Warnings that a model's figures show it to be of little use."""

from collections.abc import Sequence

from flower_raco.assessment.model import ClassRates, Estimated

_NEGLIGIBLE = 0.002
"""A share of the records so small that a model which differs by it is no different in use."""


def warnings_about(accuracy: Estimated, classes: Sequence[ClassRates]) -> list[str]:
    if accuracy.estimate is None:
        return ["There are too few records to tell anything about the model."]
    commonest = max(classes, key=lambda each: each.predicted.estimate or 0)
    if max(commonest.predicted.interval or [0]) >= 1 - _NEGLIGIBLE:
        return [
            f"The model is constant, as far as can be told: it predicts {commonest.value} for "
            "all or nearly all records. A constant model meets many bounds and is of no use."
        ]
    majority = max(classes, key=lambda each: each.share.estimate or 0)
    if accuracy.estimate <= (share := majority.share.estimate or 0) + _NEGLIGIBLE:
        return [
            f"The model's accuracy is no better than that of always predicting "
            f"{majority.value}, the majority class ({share:.3f}). "
            "A bound that favours a rare class can require this."
        ]
    return []
