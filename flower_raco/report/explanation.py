"""The report's fields that explain a linear or additive model: its mean row and its effects' noise.

Both are computed from released values, when a run ends. Reasons need the first, and the effects'
bands need the second.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import scipy

from flower_raco.assessment.results import Json
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.base.errors import listing
from flower_raco.core.models.families import linear_model
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.spec.schema import PIECES, Schema
from flower_raco.report.effects import POINTS, EffectNoise, column_effects
from flower_raco.report.pair_effects import pairs_in

_KNOTS = np.linspace(-1, 1, PIECES + 1)
_FIRMNESS = 1e3
"""The weight of the two equations that the hat functions' means must meet, against their values."""
_FLAT = 1e-5
"""An effect that varies by less than this is flat, apart from rounding."""
_DIGITS = 3
"""The significant digits that are stored of a standard deviation, which is known to about 10%."""


def explanation_fields(
    schema: Schema,
    known: Arrays,
    earlier_noise: EffectNoise | None = None,
    new_data_weight: float = 1.0,
) -> Json:
    """Return the report's `feature_means` and `effect_noise`, as far as they are known.

    Args:
        schema: The job's schema.
        known: The result of `Algorithm.explanation`.
        earlier_noise: The `effect_noise` of the run's warm start, or None if it has no warm start.
        new_data_weight: The weight of the run's own records against the warm start's.
    """
    fields: Json = {}
    if "means" in known:
        fields["feature_means"] = consistent_means(schema, known["means"]).tolist()
        fields["feature_means_noise"] = float(known.get("means_noise", 0))
    if "noise" not in known:
        return fields

    def amounts(weights: Floats) -> dict[str, Floats]:
        return {effect.name: effect.amounts for effect in column_effects(schema, weights)}

    sigmas = noise_of(amounts, known["noise"])
    if earlier_noise is not None:
        if any(np.shape(earlier_noise.get(name, [])) != own.shape for name, own in sigmas.items()):
            return fields  # The warm start's noise is unknown, so a band would be too narrow.
        # The warm start's noise fades to `1 - new_data_weight` of itself where the new records say
        # much, and stays whole where they say nothing. This is the geometric mean of the two.
        left = math.sqrt(1 - new_data_weight)
        sigmas = {n: np.hypot(own, left * np.array(earlier_noise[n])) for n, own in sigmas.items()}
    if "interactions" in known and earlier_noise is None:  # A warm start's pairs have other cells.
        pairs = list(pairs_in(schema, Interactions.from_flat(schema, known["interactions"])))
        sigmas |= noise_of(lambda own: {p.key: p.amounts(own) for p in pairs}, known["noise"])
    return fields | {"effect_noise": {name: _rounded(own) for name, own in sigmas.items()}}


def flat_columns_warning(schema: Schema, parameters: Floats) -> str | None:
    """Return a warning if the order has left a monotone column without any effect, or else None.

    Args:
        schema: The job's schema.
        parameters: The trained model's parameters.
    """
    if not any(column.monotone for column in schema.features.values()):
        return None
    flat = [
        repr(each.name)
        for each in column_effects(schema, linear_model(schema).coefficients(parameters))
        if each.column.monotone
        and np.ptp(each.amounts[:, : len(each.column.categories) or len(POINTS)]) < _FLAT
    ]
    if not flat:
        return None
    return (
        f"The effect of {listing(flat)} is flat, since the records do not show the direction that "
        "`monotone` declares. If you expected an effect, check that direction: it is about the "
        f"class {schema.classes[1]!r}."
    )


def noise_of(
    function: Callable[[Floats], Mapping[str, Floats]], draws: Floats
) -> dict[str, Floats]:
    """Return the standard deviation of the privacy noise in linear functions of a model's weights.

    Args:
        function: A linear map from weights, as (outputs, features), to named arrays.
        draws: Draws of the noise in the weights, as (draws, outputs, features).

    Returns:
        The root mean square over the draws of each array, by its name.
    """
    results = [function(draw) for draw in draws]
    return {
        name: np.sqrt(np.mean([np.square(result[name]) for result in results], axis=0))
        for name in results[0]
    }


def consistent_means(schema: Schema, means: Floats) -> Floats:
    """Return a mean row in which each number's hat functions agree with the number's own mean.

    The two were released with separate noise. Unless they agree, a flat shape function that is
    stored as a line plus hats that cancel it would seem to raise or lower every row's score.

    Args:
        schema: The job's schema.
        means: The mean of each feature, from `TypicalRow.mean` or from exact rows.
    """
    means, spans = means.copy(), schema.feature_slices
    system = np.vstack([np.eye(PIECES + 1), _FIRMNESS * np.ones(PIECES + 1), _FIRMNESS * _KNOTS])
    for name in schema.curves:
        own, hats = spans[name].start, schema.hats_in(spans[name])
        present = means[hats].sum()
        wanted = np.append(means[hats], [_FIRMNESS * present, _FIRMNESS * means[own]])
        shares = scipy.optimize.nnls(system, wanted)[0]
        means[hats] = shares * present / (shares.sum() or 1)
        means[own] = means[hats] @ _KNOTS
    return means


def _rounded(sigmas: Floats) -> list[list[float]]:
    """Return a matrix as lists, with `_DIGITS` significant digits."""
    return [[float(f"{sigma:.{_DIGITS}g}") for sigma in row] for row in sigmas]
