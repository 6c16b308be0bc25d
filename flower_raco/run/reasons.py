"""The reasons for a row's score: the columns that raise it most above an average record's.

A linear or additive model's logit is a sum over the columns. So a row's logit minus that of the
mean training row is exactly the sum of the columns' *contributions*. In a `pairs` model, the two
columns of an interaction get half of it each. The mean row comes from the noisy means that the
sites released, so reasons cost no privacy.
"""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.families import linear_model
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.records.records import Encoded
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.schema import Schema
from flower_raco.job.job import Job
from flower_raco.report.report import Report

MAX_REASONS = 100
"""The most reasons for a row. Each is a column of the result."""
_MIN_CONTRIBUTION = 1e-6
"""A smaller contribution to a logit is no reason: it is what rounding leaves of a flat effect."""
_MEAN_SIGMAS = 2.5
"""A reason must exceed this many standard deviations of the noise in its column's mean effect.

Otherwise a column that is the same in every row would raise them all above its noisy mean.
"""


def require_reasons(count: object, job: Job, report: Report) -> None:
    """Check that a run can give a number of reasons for each row.

    Args:
        count: The number of reasons that the user asked for. 0 is always possible.
        job: The run's job.
        report: The run's report.

    Raises:
        UserError: If the number is invalid, the model is a network, or the run has no mean row.
    """
    is_integer = isinstance(count, Integral) and not isinstance(count, bool)
    if not (is_integer and count in range(MAX_REASONS + 1)):
        raise UserError(f"reasons must be an integer from 0 to {MAX_REASONS}, not {count!r}")
    if not count:
        return
    if not job.model.family.has_coefficients:
        raise UserError(
            "in a neural network the columns act together, so none is a reason on its own; "
            "train a linear or additive model to get reasons"
        )
    if not report.feature_means:
        raise UserError(
            "reasons compare a row with the mean training row, which this run does not hold: it is "
            "from an earlier version, was stopped, or used a published variant; train it again "
            "with the default variant"
        )


def contributions(
    schema: Schema,
    rows: CompactRows,
    weights: Floats,
    means: Floats,
    outputs: Ints,
    interactions: Interactions | None = None,
) -> Floats:
    """Return how far each column raises each row's output above that of the mean row.

    Args:
        schema: The job's schema.
        rows: The encoded rows.
        weights: The weight of each feature in each output, as (outputs, features).
        means: The mean of each feature over the training rows.
        outputs: For each row, the index of the output to explain.
        interactions: A `pairs` model's interactions, whose features `rows` must have.

    Returns:
        An array of shape (rows, columns), for the columns of `schema.features`.
    """
    spans = schema.feature_slices.values()
    owners = np.full(schema.width, len(spans))
    totals = np.zeros((len(spans) + 1, len(rows)))
    for index, span in enumerate(spans):
        owners[span] = index
        totals[index] = -(weights[:, span] @ means[span])[outputs]
    for feature, values in zip(rows.numbers_at, rows.numbers.T, strict=True):
        totals[owners[feature]] += weights[outputs, feature] * values
    for features, values in zip(rows.places, rows.all_values(), strict=True):
        totals[owners[features], np.arange(len(rows))] += weights[outputs, features] * values
    if interactions:
        slots, positions = (
            schema.interaction_slots,
            {name: i for i, name in enumerate(schema.features)},
        )
        columns = np.array([positions[name] for name in schema.pairable])[interactions.columns]
        centred = (
            rows.numbers[:, np.isin(rows.numbers_at, range(schema.width)[slots])] - means[slots]
        )
        halves = (weights[:, slots][outputs] * centred).T / 2
        for side in columns[interactions.pairs].T:
            np.add.at(totals, side, halves)
    return totals[:-1].T


def top_reasons(amounts: Floats, names: Sequence[str], count: int) -> NDArray[np.object_]:
    """Return the names of each row's largest positive contributions, as (rows, `count`).

    Args:
        amounts: The contributions, as (rows, columns). Of two equal ones, the first comes first.
        names: The name of each column.
        count: The number of reasons. A row with fewer has None in the remaining places.
    """
    order = np.argsort(-amounts, axis=1, kind="stable")[:, :count]
    is_reason = np.take_along_axis(amounts, order, axis=1) > 0
    reasons = np.full((len(amounts), count), None, object)
    reasons[:, : order.shape[1]][is_reason] = np.array(names, object)[order[is_reason]]
    return reasons


def reasons_for(
    schema: Schema, inputs: Encoded, parameters: Floats, report: Report, predicted: Ints, count: int
) -> NDArray[np.object_]:
    """Return each row's reasons, as (rows, `count`), with None where a row has fewer.

    With two classes they are reasons for the second, whatever is predicted. With more, they are
    reasons for the predicted class, against the mean of all the classes' logits.

    Args:
        schema: The job's schema.
        inputs: The encoded rows.
        parameters: The model's parameters.
        report: The run's report, which has the features' means.
        predicted: The index of each row's predicted class. A regression ignores it.
        count: The number of reasons.
    """
    model, means = linear_model(schema), np.array(report.feature_means)
    rows, weights = model.features(parameters, inputs), model.coefficients(parameters)
    if len(weights) == 1:
        outputs = np.zeros(len(rows), np.int64)
    else:
        weights, outputs = weights - weights.mean(axis=0), predicted
    amounts = contributions(
        schema, rows, weights, means, outputs, model.interactions_in(parameters)
    )
    # A regression's contributions are in its label's units.
    least = _MIN_CONTRIBUTION * (np.ptp(schema.range) if schema.range else 1)
    lengths = [np.linalg.norm(weights[:, at], axis=1) for at in schema.feature_slices.values()]
    is_clear = amounts > _MEAN_SIGMAS * report.feature_means_noise * np.transpose(lengths)[outputs]
    # A row keeps its largest contribution if it scores above the average, or is predicted as the
    # class that its reasons are for.
    is_high = amounts.sum(axis=1) > 0
    if schema.classes:
        is_high |= (predicted > 0) | (len(weights) > 1)
    is_clear[np.arange(len(amounts)), amounts.argmax(axis=1)] |= is_high
    return top_reasons(is_clear * amounts - least, list(schema.features), count)
