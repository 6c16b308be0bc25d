"""A regression's exact errors on a table, and assessments of models with no counted predictions."""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.assessment.results import Assessment, Estimated, Json
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema

_UNKNOWN = Estimated(estimate=None, interval=None)


def from_predictions(predicted: Floats, actual: Floats, weights: Floats) -> Assessment:
    """Return the exact RMSE and R squared, with sampling intervals by the delta method.

    Args:
        predicted: The model's prediction for each row.
        actual: Each row's label.
        weights: Each row's weight, so that a person with several rows counts once.
    """
    total = weights.sum()

    def mean_and_margin(values: Floats) -> tuple[float, float]:
        mean = weights @ values / total
        return float(mean), z_score(1) * math.sqrt(weights @ (values - mean) ** 2) / total

    errors, spreads = (predicted - actual) ** 2, (actual - mean_and_margin(actual)[0]) ** 2
    mse, margin = mean_and_margin(errors)
    root, *ends = (math.sqrt(max(mse + side * margin, 0)) for side in (0, -1, 1))
    rmse, fit = Estimated(estimate=root, interval=ends), _UNKNOWN
    if np.ptp(actual):
        variance = mean_and_margin(spreads)[0]
        share = 1 - mse / variance
        margin = mean_and_margin(errors - mse / variance * spreads)[1] / variance
        fit = Estimated(estimate=share, interval=[share - margin, min(share + margin, 1.0)])
    return Assessment(records=round(total), constraints=[], warnings=[], rmse=rmse, r_squared=fit)


def without_rates(
    records: int | None, warnings: Sequence[str] = (), **errors: Estimated
) -> Assessment:
    """Return an assessment without accuracy or rates, as no histogram of predictions was released.

    Args:
        records: The noisy number of training records, or None if it was not released.
        warnings: Sentences to show with the assessment.
        **errors: Any regression metrics, named `rmse` and `r_squared`.
    """
    accuracy = Estimated(estimate=None, interval=[0.0, 1.0])
    no_rates: Json = {"accuracy": accuracy, "constraints": [], "classes": []}
    return Assessment(records=records, warnings=list(warnings), **no_rates | errors)


def unmeasured(records: int | None, schema: Schema) -> Assessment:
    """Return the assessment of a model that had no private evaluation: every metric is unknown.

    Args:
        records: The noisy number of training records, or None if it was not released.
        schema: The job's schema, which says whether the model is a classifier or a regression.
    """
    if schema.classes:
        return without_rates(records)
    return without_rates(records, rmse=_UNKNOWN, r_squared=_UNKNOWN)
