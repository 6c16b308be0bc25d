"""Converts an earlier model into an anchor, the public model towards which QOP shrinks its fit.

For two classes, a linear model's parameters give either logits or *scores*: least-squares
predictions of a label that is coded as -2 or 2. An anchor must be in the units that QOP fits.
"""

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.qop.least_squares import Discriminant

_MIN_DISTANCE = 0.001
"""How far a class's share or an AUC is kept from 0 and 1, so that the conversion stays finite."""


def constant_model(schema: Schema, value: float) -> Floats:
    """Return the parameters of a linear model that predicts one value, as (1, features).

    Args:
        schema: The description of the table.
        value: The prediction for every row.
    """
    return np.array([[*np.zeros(schema.width - 1), value]])


def rescaled(parameters: Floats, has_scores: bool, wants_scores: bool) -> Floats:
    """Return a two-class model converted between scores and logits, which are about twice as large.

    Args:
        parameters: The model's parameters.
        has_scores: Whether `parameters` give scores, and not logits.
        wants_scores: Whether the result should give scores, and not logits.
    """
    return parameters * 2.0 ** (has_scores - wants_scores)


def scores_from_logits(
    parameters: Floats, schema: Schema, share: float | None, auc: float | None
) -> Floats:
    """Return about the score model that a lifted QOP run had fitted before it converted to logits.

    What the categories of a column have in common is moved into the bias, which changes no
    prediction. Large weights would multiply the noise in the base rate, and so swamp a rare class.

    Args:
        parameters: The run's parameters, as (1, features).
        schema: The description of the table.
        share: The second class's share of the records in the run's report, or None if unknown.
        auc: The AUC in the run's report, or None if unknown.
    """
    known = (float(np.clip(each or 0.5, _MIN_DISTANCE, 1 - _MIN_DISTANCE)) for each in (share, auc))
    scores = Discriminant.of_auc(*known).to_scores(parameters[0])
    for name, span in schema.feature_slices.items():
        if schema.features[name].categories:
            common = np.median(scores[span])
            scores[span] -= common
            scores[-1] += common
    return scores[None]
