"""A model's metrics: a classifier's accuracy, rates and constraints, or a regression's errors."""

import math
from collections.abc import Sequence

import numpy as np

from flower_raco.assessment.costs import mean_cost
from flower_raco.assessment.remarks import scope_of, warnings_about
from flower_raco.assessment.results import (
    Assessment,
    ClassRates,
    ConstraintResult,
    Estimated,
    GroupRate,
    GroupResult,
    Json,
    WeightSummary,
)
from flower_raco.constraints.algebra import Inequalities, Rate, Rates
from flower_raco.constraints.estimate import Estimate, RateIntervals, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.base.arrays import Floats
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import Partition, Strata
from flower_raco.core.spec.weight import Weight

_UNKNOWN = Estimated(estimate=None, interval=None)


def assess(
    estimates: Sequence[Estimate], histogram: Histogram, strata: Strata, sites: int = 0
) -> Assessment:
    """Return a classifier's metrics and whether it meets each constraint, from given estimates.

    Args:
        estimates: Each constraint's estimate from `histogram`.
        histogram: The counts of the model's predictions in each stratum.
        strata: The combinations of label and groups that `histogram` counts.
        sites: The number of sites whose records were counted, or 0 if the counts are of other data,
            such as test files. It only affects the wording of each result's `scope`.
    """
    partition = strata.partition_for([strata.schema.label])
    counts = histogram.within(partition.span)
    correct = rate_intervals(Rates([(partition.correct, partition.everyone)]), counts, z_score(1))
    accuracy = _estimated(correct, 0)
    classes = [_class_rates(index, partition, counts) for index in range(len(partition.classes))]
    total, records = (
        float(each[0]) / partition.weight for each in (correct.sizes, correct.records)
    )
    fields: Json = {
        "records": max(round(records), 0),
        **weight_fields(strata.schema.weight, total, counts.unit, records),
        "constraints": [
            _result(e, scope_of(e, histogram, strata.schema, sites)) for e in estimates
        ],
    }
    if not strata.schema.labelled:
        unknown = {"share": _UNKNOWN, "recall": _UNKNOWN}
        classes = [each.model_copy(update=unknown) for each in classes]
        return Assessment(**fields, accuracy=_UNKNOWN, classes=classes, warnings=[])
    if strata.schema.costs:
        fields["mean_cost"] = mean_cost(strata.schema.costs, counts, partition, partition.everyone)
    confusion = partition.confusion(histogram.mass) / partition.weight
    confusion *= records / total if counts.weighting and min(records, total) > 0 else 1
    return Assessment(
        **fields,
        accuracy=accuracy,
        classes=classes,
        warnings=warnings_about(accuracy, classes, cost=fields.get("mean_cost")),
        confusion=confusion.round().clip(min=0).astype(int).tolist(),
    )


def weight_fields(weight: Weight | None, total: float, unit: float, records: float) -> Json:
    """Return an assessment's field `weights`, or no field if the job has no weights.

    Args:
        weight: The job's `data.weight`.
        total: The sum of the records' scaled weights.
        unit: The sum of their squares, divided by `total`.
        records: The number of records.
    """
    if not weight:
        return {}
    effective = max(round(min(total / unit, records)), 0)
    return {"weights": WeightSummary(total=max(total, 0) * weight.max, effective_records=effective)}


def assess_group(
    histogram: Histogram, strata: Strata, column: str, index: int, with_accuracy: bool
) -> GroupResult:
    """Return the size and the share of one category of a group column, and perhaps its accuracy.

    Args:
        histogram: The counts of the model's predictions in each stratum.
        strata: The combinations of label and groups that `histogram` counts.
        column: One of `strata.group_columns`.
        index: The category's index. One past the last stands for empty and undeclared cells.
        with_accuracy: Whether to estimate the accuracy and any cost. The groups must then be split
            by label.
    """
    partition, categories = strata.partition_for([column]), strata.group_columns[column]
    members = partition.everyone & (partition.codes(column) == index)[:, None]
    events = [
        (members, partition.everyone),
        (partition.correct if with_accuracy else members, members),
    ]
    counts, costs = histogram.within(partition.span), strata.schema.costs
    rates = rate_intervals(Rates(events), counts, z_score(1))
    quality: Json = {"accuracy": _estimated(rates, 1)} if with_accuracy else {}
    if with_accuracy and costs:
        quality["mean_cost"] = mean_cost(costs, counts, partition, members)
    return GroupResult(
        column=column,
        group=str(categories[index]) if index < len(categories) else None,
        records=max(round(float(rates.records[1])), 0),
        share=_estimated(rates, 0),
        **quality,
    )


def assess_constraints(
    constraints: Sequence[Inequalities], histogram: Histogram, strata: Strata, sites: int = 0
) -> Assessment:
    """Return a classifier's metrics and whether it meets each constraint, from its predictions.

    Args:
        constraints: The inequalities of each constraint.
        histogram: The counts of the model's predictions in each stratum.
        strata: The combinations of label and groups that `histogram` counts.
        sites: The number of sites whose records were counted, or 0 if the counts are of other data,
            such as test files. It only affects the wording of each result's `scope`.
    """
    return assess(estimate_all(constraints, histogram), histogram, strata, sites)


def _class_rates(index: int, partition: Partition, histogram: Histogram) -> ClassRates:
    """Estimate a class's share of the labels, its share of the predictions, and its recall."""
    stratum, prediction = np.indices((2, len(partition.classes)))
    actual, predicted, everyone = stratum == 0, prediction == index, stratum >= 0
    rates = Rates([(actual, everyone), (predicted, everyone), (predicted, actual)])
    merged = histogram.merged(partition.codes(partition.label) == index)
    intervals = rate_intervals(rates, merged, z_score(1))
    share, rate, recall = (_estimated(intervals, each) for each in range(3))
    return ClassRates(value=partition.classes[index], share=share, predicted=rate, recall=recall)


def _estimated(rates: RateIntervals, index: int) -> Estimated:
    """Convert one rate and its interval to the report's type."""
    estimate = rates.values[index] if rates.known[index] else None
    return Estimated(estimate=estimate, interval=[rates.low[index], rates.high[index]])


def _result(estimate: Estimate, scope: Json) -> ConstraintResult:
    """Convert a constraint's estimate to the report's type, adding the fields from `scope_of`."""
    constraint, rates = estimate.constraint, estimate.rates

    def group_rate(index: int, rate: Rate) -> GroupRate:
        size = max(round(float(rates.records[index])), 0)
        return GroupRate(
            rate=rate.what, group=rate.group, size=size, **_estimated(rates, index).given
        )

    return ConstraintResult(
        name=constraint.name,
        limit="at most" if constraint.sign > 0 else "at least",
        bound=constraint.bound,
        estimate=estimate.value,
        interval=[estimate.low, estimate.high],
        verdict=estimate.verdict,
        on="population" if estimate.on_population else "records",
        worst=None if estimate.worst is None else constraint.inequalities[estimate.worst].about,
        rates=[group_rate(index, rate) for index, rate in enumerate(constraint.rates)],
        **scope,
    )


def from_predictions(
    predicted: Floats, actual: Floats, weights: Floats, squares: Floats | None = None
) -> Assessment:
    """Return the exact RMSE and R squared, with sampling intervals by the delta method.

    Args:
        predicted: The model's prediction for each row.
        actual: Each row's label.
        weights: Each row's weight, so that a person with several rows counts once.
        squares: What each row adds to the sampling variance of the total weight. It differs from
            `weights`, the default, only if the job has `data.weight`.
    """
    total, variances = weights.sum(), weights if squares is None else squares

    def mean_and_margin(values: Floats) -> tuple[float, float]:
        mean = weights @ values / total
        return float(mean), z_score(1) * math.sqrt(variances @ (values - mean) ** 2) / total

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
    """Return an assessment without accuracy or rates, for a run that counted no predictions.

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
