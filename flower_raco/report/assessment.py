"""What a histogram says of a model: its accuracy, its constraints, and whether it is trivial."""

from collections.abc import Sequence
from typing import Any

from flower_raco.constraints.algebra import Line, Rate, Rows, rows_from
from flower_raco.constraints.estimate import (
    Estimate,
    RateIntervals,
    estimate_all,
    rate_intervals,
    z_score,
)
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.strata import PREDICTION, Strata

Json = dict[str, Any]

_NEGLIGIBLE = 0.002


def assess(estimates: Sequence[Estimate], histogram: Histogram, strata: Strata) -> Json:
    overall = _overall(strata)
    intervals = rate_intervals(overall, histogram.within(overall.partition.span), z_score(1))
    accuracy, *rest = (_figure(intervals, at) for at in range(len(overall.rates)))
    classes = [
        {"class": value, "share": share, "predicted": predicted, "recall": recall}
        for value, share, predicted, recall in zip(
            strata.schema.classes, rest[::3], rest[1::3], rest[2::3], strict=True
        )
    ]
    return {
        "records": max(round(float(intervals.sizes[0])), 0),
        "accuracy": accuracy,
        "constraints": [_constraint(estimate) for estimate in estimates],
        "classes": classes,
        "warnings": _warnings(accuracy, classes),
    }


def assess_rows(constraints: Sequence[Rows], histogram: Histogram, strata: Strata) -> Json:
    return assess(estimate_all(constraints, histogram), histogram, strata)


def _overall(strata: Strata) -> Rows:
    partition = strata.partition_for([])
    events = [(partition.correct, partition.everyone)]
    for value in partition.classes:
        actual = partition.where(partition.label, value)
        predicted = partition.where(PREDICTION, value)
        events += [
            (actual, partition.everyone),
            (predicted, partition.everyone),
            (predicted, actual),
        ]
    lines = [Line("", [(1, Rate(of, among, "", ""))]) for of, among in events]
    return rows_from(lines, partition, name="", bound=1, is_floor=False)


def _figure(intervals: RateIntervals, at: int) -> Json:
    return {
        "estimate": float(intervals.values[at]) if intervals.known[at] else None,
        "interval": [float(intervals.low[at]), float(intervals.high[at])],
    }


def _constraint(estimate: Estimate) -> Json:
    rows, rates = estimate.rows, estimate.rates
    return {
        "name": rows.name,
        "limit": "at most" if rows.sign > 0 else "at least",
        "bound": rows.bound,
        "estimate": estimate.value,
        "interval": [estimate.low, estimate.high],
        "verdict": estimate.verdict,
        "worst": None if estimate.worst is None else rows.lines[estimate.worst].about,
        "rates": [
            {
                "rate": rate.what,
                "group": rate.group,
                "size": max(round(float(rates.sizes[at])), 0),
                **_figure(rates, at),
            }
            for at, rate in enumerate(rows.rates)
        ],
    }


def _warnings(accuracy: Json, classes: Sequence[Json]) -> list[str]:
    if accuracy["estimate"] is None:
        return ["There are too few records to tell anything about the model."]
    commonest = max(classes, key=lambda entry: entry["predicted"]["estimate"])
    predicted = commonest["predicted"]
    if predicted["interval"][1] >= 1 - _NEGLIGIBLE:
        return [
            f"The model is constant, as far as can be told: it predicts {commonest['class']} for "
            "all or nearly all records. A constant model meets many bounds and is of no use."
        ]
    majority = max(classes, key=lambda entry: entry["share"]["estimate"])
    if accuracy["estimate"] <= majority["share"]["estimate"] + _NEGLIGIBLE:
        return [
            f"The model's accuracy is no better than that of always predicting "
            f"{majority['class']}, the majority class ({majority['share']['estimate']:.3f}). "
            "A bound that favours a rare class can require this."
        ]
    return []
