"""What a histogram says of a model: its accuracy, its constraints, and each class's rates."""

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
    """Add the accuracy and each class's rates to the constraints' estimates.

    Args:
        estimates: Each constraint's estimate from the histogram.
        histogram: The counts of the model's predictions.
        strata: The strata of those counts.
        sites: How many sites were counted, or 0 for tables that need not be the sites'.
    """
    partition = strata.partition_for([strata.schema.label])
    own, right = histogram.within(partition.span), Rates([(partition.correct, partition.everyone)])
    intervals = rate_intervals(right, own, z_score(1))
    accuracy = _estimated(intervals, 0)
    classes = [_of_class(at, partition, own) for at in range(len(partition.classes))]
    confusion = partition.confusion(histogram.mass) / partition.weight
    return Assessment(
        records=max(round(float(intervals.sizes[0]) / partition.weight), 0),
        accuracy=accuracy,
        constraints=[
            _ruling(each, scope_of(each, histogram, strata.schema, sites)) for each in estimates
        ],
        classes=classes,
        warnings=warnings_about(accuracy, classes),
        confusion=confusion.round().clip(min=0).astype(int).tolist(),
    )


def assess_rows(
    constraints: Sequence[Inequalities], histogram: Histogram, strata: Strata, sites: int = 0
) -> Assessment:
    """Assess a model under some constraints. The other arguments are those of `assess`."""
    return assess(estimate_all(constraints, histogram), histogram, strata, sites)


def _of_class(at: int, partition: Partition, histogram: Histogram) -> ClassRates:
    """A class's share, prediction rate and recall. The other labels' strata count as one."""
    stratum, prediction = np.indices((2, len(partition.classes)))
    actual, predicted, everyone = stratum == 0, prediction == at, stratum >= 0
    rates = Rates([(actual, everyone), (predicted, everyone), (predicted, actual)])
    merged = histogram.merged(partition.codes(partition.label) == at)
    intervals = rate_intervals(rates, merged, z_score(1))
    share, rate, recall = (_estimated(intervals, each) for each in range(3))
    return ClassRates(value=partition.classes[at], share=share, predicted=rate, recall=recall)


def _estimated(rates: RateIntervals, at: int) -> Estimated:
    estimate = rates.values[at] if rates.known[at] else None
    return Estimated(estimate=estimate, interval=[rates.low[at], rates.high[at]])


def _size(rates: RateIntervals, at: int) -> int:
    return max(round(float(rates.sizes[at])), 0)


def _ruling(estimate: Estimate, scope: Json) -> ConstraintResult:
    rows, rates = estimate.rows, estimate.rates

    def of_group(at: int, rate: Rate) -> GroupRate:
        figure = _estimated(rates, at).given
        return GroupRate(rate=rate.what, group=rate.group, size=_size(rates, at), **figure)

    return ConstraintResult(
        name=rows.name,
        limit="at most" if rows.sign > 0 else "at least",
        bound=rows.bound,
        estimate=estimate.value,
        interval=[estimate.low, estimate.high],
        verdict=estimate.verdict,
        on="population" if estimate.on_population else "records",
        worst=None if estimate.worst is None else rows.lines[estimate.worst].about,
        rates=[of_group(at, rate) for at, rate in enumerate(rows.rates)],
        **scope,
    )
