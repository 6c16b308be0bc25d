"""A classifier's accuracy, verdicts and per-class rates, from a histogram of its predictions."""

from collections.abc import Sequence

import numpy as np

from flower_raco.assessment.remarks import scope_of, warnings_about
from flower_raco.assessment.results import (
    Assessment,
    ClassRates,
    ConstraintResult,
    Estimated,
    GroupRate,
    Json,
)
from flower_raco.constraints.algebra import Inequalities, Rate, Rates
from flower_raco.constraints.estimate import Estimate, RateIntervals, rate_intervals, z_score
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.spec.strata import Partition, Strata


def assess(
    estimates: Sequence[Estimate], histogram: Histogram, strata: Strata, sites: int = 0
) -> Assessment:
    """Return the assessment of a classifier whose constraints have been estimated already.

    Args:
        estimates: Each constraint's estimate from `histogram`.
        histogram: The counts of the model's predictions in each stratum.
        strata: The combinations of label and groups that `histogram` counts.
        sites: The number of sites that were counted, or 0 if the tables need not be the sites'.
    """
    partition = strata.partition_for([strata.schema.label])
    counts = histogram.within(partition.span)
    correct = rate_intervals(Rates([(partition.correct, partition.everyone)]), counts, z_score(1))
    accuracy = _estimated(correct, 0)
    classes = [_class_rates(index, partition, counts) for index in range(len(partition.classes))]
    confusion = partition.confusion(histogram.mass) / partition.weight
    return Assessment(
        records=max(round(float(correct.sizes[0]) / partition.weight), 0),
        accuracy=accuracy,
        constraints=[_result(e, scope_of(e, histogram, strata.schema, sites)) for e in estimates],
        classes=classes,
        warnings=warnings_about(accuracy, classes),
        confusion=confusion.round().clip(min=0).astype(int).tolist(),
    )


def assess_constraints(
    constraints: Sequence[Inequalities], histogram: Histogram, strata: Strata, sites: int = 0
) -> Assessment:
    """Return the assessment of a classifier, after estimating each of its constraints.

    Args:
        constraints: The inequalities of each constraint.
        histogram: The counts of the model's predictions in each stratum.
        strata: The combinations of label and groups that `histogram` counts.
        sites: The number of sites that were counted, or 0 if the tables need not be the sites'.
    """
    return assess(estimate_all(constraints, histogram), histogram, strata, sites)


def _class_rates(index: int, partition: Partition, histogram: Histogram) -> ClassRates:
    """Estimate a class's share, prediction rate and recall, with all other labels merged."""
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
        size = max(round(float(rates.sizes[index])), 0)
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
