"""What a frontier or a search found, from its trials' private checks."""

from collections.abc import Sequence
from statistics import fmean

from flower_raco.job.series import Series
from flower_raco.report.assessment import Json


def best_of(series: Series, assessments: Sequence[Json]) -> int:
    """A search puts its bounds before its score. A frontier's is nearest to the job's own bound."""

    def rank(index: int) -> tuple[float, ...]:
        if (at := series.constraint) is not None:
            return (
                abs(
                    series.trials[index].job.constraints[at].bound
                    - series.job.constraints[at].bound
                ),
            )
        entries = assessments[index]["constraints"]
        missed = sum(entry["verdict"] == "missed" for entry in entries)
        return missed, sum(map(_is_past, entries)), -(_score(series, assessments[index]) or 0)

    return min(range(len(assessments)), key=rank)


def describe(series: Series, assessments: Sequence[Json], chosen: int) -> Json:
    """The key that a report gains."""
    entries = [
        {
            "label": trial.label,
            "chosen": index == chosen,
            "accuracy": found["accuracy"],
            "constraints": [
                {k: v for k, v in e.items() if k != "rates"} for e in found["constraints"]
            ],
            **({"score": _score(series, found)} if series.score else {}),
        }
        for index, (trial, found) in enumerate(zip(series.trials, assessments, strict=True))
    ]
    if series.constraint is None:
        return {"search": {"score": series.score, "trials": entries}}
    return {"frontier": {"constraint": series.constraint + 1, "points": entries}}


def _score(series: Series, found: Json) -> float | None:
    recalls = [r for entry in found["classes"] if (r := entry["recall"]["estimate"]) is not None]
    if series.score == "accuracy" or not recalls:
        return found["accuracy"]["estimate"]  # type: ignore[no-any-return]
    return float(min(recalls) if series.score == "worst-class" else fmean(recalls))


def _is_past(entry: Json) -> bool:
    sign = 1 if entry["limit"] == "at most" else -1
    return entry["estimate"] is not None and sign * (entry["estimate"] - entry["bound"]) > 0
