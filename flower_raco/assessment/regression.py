"""How well a model predicts numbers: exactly on a table, or roughly from released moments."""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.assessment.results import Assessment, Estimated, Json
from flower_raco.constraints.estimate import z_score
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema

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


def unmeasured(records: int | None, schema: Schema) -> Assessment:
    """The assessment of a model that no check has measured.

    Args:
        records: About how many records it was fitted to, if that was released.
        schema: The table's description.
    """
    if schema.classes:
        return unchecked(records)
    return unchecked(records, rmse=_UNKNOWN, r_squared=_UNKNOWN)
