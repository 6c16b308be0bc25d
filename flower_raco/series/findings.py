"""What a frontier or a search found, from its trials' private checks."""

from collections.abc import Sequence
from statistics import fmean

from flower_raco.assessment.model import Assessment, Json, Ruling
from flower_raco.report.model import Frontier, Search, Tried
from flower_raco.series.trials import Series


def best_of(series: Series, assessments: Sequence[Assessment]) -> int:
    """The index of the trial to return, which is chosen from released checks alone.

    A search ranks by its bounds first and then by its score. A frontier takes the trial whose bound
    is nearest to the job's own.
    """

    def rank(index: int) -> tuple[float, ...]:
        rulings = assessments[index].constraints
        if (at := series.constraint) is not None:
            return (abs(rulings[at].bound - series.job.constraints[at].bound),)
        missed = sum(each.verdict == "missed" for each in rulings)
        return missed, sum(map(_is_past, rulings)), -(_score(series, assessments[index]) or 0)

    return min(range(len(assessments)), key=rank)


def describe(series: Series, assessments: Sequence[Assessment], chosen: int) -> Json:
    """The `search` or `frontier` field that is added to each trial's report."""

    def tried(index: int, found: Assessment) -> Tried:
        brief = [
            Ruling(**each.model_dump(exclude={"rates", "advice"})) for each in found.constraints
        ]
        given: Json = {"label": series.trials[index].label, "chosen": index == chosen}
        given |= {"score": _score(series, found)} if series.score else {}
        return Tried(**given, accuracy=found.accuracy, constraints=brief)

    trials = [tried(index, found) for index, found in enumerate(assessments)]
    if series.constraint is None:
        return {"search": Search(score=str(series.score), trials=trials)}
    return {"frontier": Frontier(constraint=series.constraint + 1, points=trials)}


def _score(series: Series, found: Assessment) -> float | None:
    recalls = [r for each in found.classes if (r := each.recall.estimate) is not None]
    if series.score == "accuracy" or not recalls:
        return found.accuracy.estimate
    return min(recalls) if series.score == "worst-class" else fmean(recalls)


def _is_past(ruling: Ruling) -> bool:
    sign = 1 if ruling.limit == "at most" else -1
    return ruling.estimate is not None and sign * (ruling.estimate - ruling.bound) > 0
