"""How well a model predicts numbers: exactly on a table, or roughly from released moments."""

import math

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.constraints.estimate import z_score
from flower_raco.data.schema import Schema
from flower_raco.report.assessment import Json


def unchecked(records: int | None) -> Json:
    """An assessment's keys, where no histogram was released."""
    unknown = {"estimate": None, "interval": [0.0, 1.0]}
    return {
        "records": records,
        "accuracy": unknown,
        "constraints": [],
        "classes": [],
        "warnings": [],
    }


def from_predictions(predicted: Floats, actual: Floats, weights: Floats) -> Json:
    """With intervals for sampling, by the delta method."""
    total = weights.sum()

    def mean(values: Floats) -> tuple[float, float]:
        centre = weights @ values / total
        return float(centre), z_score(1) * math.sqrt(weights @ (values - centre) ** 2) / total

    errors, spreads = (predicted - actual) ** 2, (actual - mean(actual)[0]) ** 2
    (error, margin), variance = mean(errors), mean(spreads)[0]
    rmse = [math.sqrt(max(error + side * margin, 0)) for side in (0, -1, 1)]
    explained: Json = {"estimate": None, "interval": None}
    if np.ptp(actual):
        share, margin = (
            1 - error / variance,
            mean(errors - error / variance * spreads)[1] / variance,
        )
        explained = {"estimate": share, "interval": [share - margin, min(share + margin, 1.0)]}
    found = {"rmse": {"estimate": rmse[0], "interval": rmse[1:]}, "r_squared": explained}
    return {"records": round(total), "constraints": [], "warnings": [], **found}


def from_moments(
    moments: Floats, anchor: Floats, parameters: Floats, least: float, schema: Schema
) -> Json:
    """`moments` are of (features, residual under the anchor). `least` records are needed."""
    count = moments[-2, -2]  # The last feature is a constant 1.
    found = unchecked(max(round(count), 0))
    if count < max(least, 1):
        found["warnings"] = [
            "There are too few records for this budget; the model is mostly noise."
        ]
    if schema.classes:
        return found
    residual, label = np.append(anchor - parameters, 1), np.append(anchor, 1)
    label[-2] -= moments[-2] @ label / max(count, 1)
    errors, spread = residual @ moments @ residual, label @ moments @ label
    known = not found["warnings"] and errors > 0 and spread > 0
    return found | {
        "rmse": {"estimate": math.sqrt(errors / count) if known else None, "interval": None},
        "r_squared": {"estimate": float(1 - errors / spread) if known else None, "interval": None},
    }
