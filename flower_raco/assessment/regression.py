"""How well a model predicts numbers: exactly on a table, or roughly from released moments."""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.assessment.model import Assessment, Estimated, Json
from flower_raco.constraints.estimate import z_score
from flower_raco.data.schema import Schema

_UNKNOWN = Estimated(estimate=None, interval=None)


def unchecked(records: int | None, warnings: Sequence[str] = (), **errors: Estimated) -> Assessment:
    """The assessment of a model of which no histogram was released."""
    accuracy = Estimated(estimate=None, interval=[0.0, 1.0])
    no_rates: Json = {"accuracy": accuracy, "constraints": [], "classes": []}
    return Assessment(records=records, warnings=list(warnings), **no_rates | errors)


def from_predictions(predicted: Floats, actual: Floats, weights: Floats) -> Assessment:
    """The exact errors on a table, with intervals for sampling by the delta method."""
    total = weights.sum()

    def mean(values: Floats) -> tuple[float, float]:
        centre = weights @ values / total
        return float(centre), z_score(1) * math.sqrt(weights @ (values - centre) ** 2) / total

    errors, spreads = (predicted - actual) ** 2, (actual - mean(actual)[0]) ** 2
    (error, margin), variance = mean(errors), mean(spreads)[0]
    root, *ends = (math.sqrt(max(error + side * margin, 0)) for side in (0, -1, 1))
    rmse, fit = Estimated(estimate=root, interval=ends), _UNKNOWN
    if np.ptp(actual):
        share = 1 - error / variance
        margin = mean(errors - error / variance * spreads)[1] / variance
        fit = Estimated(estimate=share, interval=[share - margin, min(share + margin, 1.0)])
    return Assessment(records=round(total), constraints=[], warnings=[], rmse=rmse, r_squared=fit)


def from_moments(
    moments: Floats, anchor: Floats, parameters: Floats, least: float, schema: Schema
) -> Assessment:
    """Rough errors from the released moments of (features, residual under the anchor).

    With fewer than `least` records, the noise leaves nothing to tell.
    """
    count = moments[-2, -2]  # The last feature is a constant 1.
    too_few = "There are too few records for this budget; the model is mostly noise."
    records, warnings = max(round(count), 0), [too_few] if count < max(least, 1) else []
    if schema.classes:
        return unchecked(records, warnings)
    residual, label = np.append(anchor - parameters, 1), np.append(anchor, 1)
    label[-2] -= moments[-2] @ label / max(count, 1)
    errors, spread = residual @ moments @ residual, label @ moments @ label
    if warnings or not (errors > 0 and spread > 0):
        return unchecked(records, warnings, rmse=_UNKNOWN, r_squared=_UNKNOWN)
    rmse = Estimated(estimate=math.sqrt(errors / count), interval=None)
    fit = Estimated(estimate=1 - errors / spread, interval=None)
    return unchecked(records, rmse=rmse, r_squared=fit)
