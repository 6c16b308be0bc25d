"""The trials of a frontier or of a search of settings, and how they divide the budget.

They share a survey. Each then has steps and a check of its own, which carry its number. Every
release is charged, since the server sees the losers too.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, Literal, get_args

import numpy as np

from flower_raco.assessment.results import Assessment, ConstraintResult, Json
from flower_raco.budget import release
from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.privacy.plan import Plan, Role, Stage
from flower_raco.job.job import Job
from flower_raco.report.report import Frontier, Search, Tried
from flower_raco.strategies.descent.settings import DescentSettings

Score = Literal["accuracy", "mean-class", "worst-class"]

MAX_TRIALS = 24
_SURVEY_SHARE, _CHECK_SHARE, _FINAL_SHARE = 0.05, 0.08, 0.05
"""Shares of the budget: for a survey if no trial has one, a trial's check, and the winner's.

A trial's check takes its share from that trial's own budget.
"""
_WARM_STEPS = 0.75
"""A frontier's later trials start from the one before, and need only this share of the steps."""
_USUAL_SLACKS = (3, 2, 1, 0.5)
"""The default bounds of a frontier, as multiples of the way from a perfect figure to the job's."""


@dataclass(frozen=True)
class Trial:
    label: str
    job: Job
    weight: float = 1.0

    @property
    def settings(self) -> DescentSettings:
        assert isinstance(self.job.strategy, DescentSettings)
        return self.job.strategy


@dataclass(frozen=True)
class Series:
    job: Job
    trials: tuple[Trial, ...]
    for_job: Callable[[Job], "Series"]
    """Makes the same series of another job, such as the one that a stopped run has stored."""
    score: Score | None = None
    """What a search maximises. The winner gets a fresh check, which the choice cannot bias."""
    constraint: int | None = None
    """The constraint whose bound a frontier moves, counting from 0, or None for a search."""

    def __post_init__(self) -> None:
        if not 2 <= len(self.trials) <= MAX_TRIALS:
            raise UserError(
                f"there must be between 2 and {MAX_TRIALS} trials, not {len(self.trials)}"
            )
        if not all(isinstance(trial.job.strategy, DescentSettings) for trial in self.trials):
            raise UserError(
                "qop fits by one release, whose cost is not analysed together with others"
            )
        if self.job.federation.held_out:
            raise UserError("a frontier or a search has no held-out check; turn that off")

    def stages(self, budget: float) -> list[Stage]:
        """Divide the budget among the trials by their weights, so that every trial is charged.

        The stages are the fullest of the trials' surveys, each trial's steps and check, and a
        search's final check. Their shares need not add up to 1: `make_plan` calibrates the whole.
        """
        constrained, total = bool(self.job.constraints), sum(trial.weight for trial in self.trials)

        def stages_of(trial: Trial, role: Role, share: float) -> list[Stage]:
            return [each for each in trial.settings.stages(share, constrained) if each.role is role]

        surveys = [
            each for trial in self.trials for each in stages_of(trial, Role.PRELIMINARY, budget)
        ]
        least = Stage(releases=(release(Role.PRELIMINARY, {"sizes": _SURVEY_SHARE}, budget),))
        stages = [max(surveys or [least], key=lambda survey: len(survey.releases[0].parts))]
        for number, trial in enumerate(self.trials, 1):
            own = budget * trial.weight / total
            check = Stage(releases=(release(Role.EVALUATION, {"histogram": _CHECK_SHARE}, own),))
            stages += [_of_trial(s, number) for s in (*stages_of(trial, Role.STEP, own), check)]
        final = release(Role.EVALUATION, {"histogram": _FINAL_SHARE}, budget)
        return [*stages, Stage(releases=(final,))] if self.score else stages


def trial_plan(plan: Plan, number: int) -> Plan:
    """The survey and the stages of one trial, counting from 1, as a plan of their own.

    It keeps any check on those set aside, since the trial that wins will be judged by that.
    """
    survey = [stage for stage in plan.stages if stage.role is Role.PRELIMINARY]
    own = [_of_trial(stage, 0) for stage in plan.stages if stage.releases[0].trial == number]
    aside = [stage for stage in plan.stages if stage.releases[0].set_aside]
    return plan.model_copy(update={"stages": (*survey, *own, *aside)})


def search_trials(job: Job, choices: Mapping[str, Sequence[Any]], score: str) -> Series:
    """A series with a trial for each combination of choices, keyed like `strategy.steps`."""
    if score not in get_args(Score):
        raise UserError(f"unknown score {score!r}; {suggestion(score, get_args(Score))}")
    if others := [key for key in choices if not key.startswith("strategy.")]:
        raise UserError(
            f"only keys of [strategy] can be tried, as in strategy.steps; not {others[0]!r}"
        )
    for key, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Sized):
            raise UserError(f"give a list of values to try for {key}")
    if (count := math.prod(map(len, choices.values()))) > MAX_TRIALS:
        raise UserError(f"the choices make {count:,} trials and the limit is {MAX_TRIALS}")
    keys, trials = [key.removeprefix("strategy.") for key in choices], []
    for values in product(*choices.values()):
        plain = (value.item() if isinstance(value, np.generic) else value for value in values)
        tried = dict(zip(keys, plain, strict=True))
        label = ", ".join(f"{key}={value}" for key, value in tried.items())
        trials.append(Trial(label, job.replace(strategy=job.strategy.given | tried)))
    for_job = partial(search_trials, choices=choices, score=score)
    return Series(job, tuple(trials), for_job, score=score)  # type: ignore[arg-type]


def frontier_trials(job: Job, bounds: Sequence[float], constraint: int) -> Series:
    """A series whose trials go from no bound to the tightest, each starting from the last.

    `constraint` is the one whose bound moves, counting from 1.
    """
    if job.strategy.name != "raco" or not 1 <= constraint <= len(job.constraints):
        raise UserError(f"a frontier needs the strategy raco, and a constraint number {constraint}")
    at = constraint - 1
    rows = job.inequalities(job.federation.names or ("1", "2"))[at]
    perfect, free = rows.reach[:: rows.sign]
    usual = [round(perfect + slack * (rows.bound - perfect), 6) for slack in _USUAL_SLACKS]
    binding = [bound for bound in usual if rows.sign * bound < rows.sign * free]
    wanted = {*(np.ravel(bounds).tolist() or binding), free}
    steps, trials = Trial("", job).settings.steps, list[Trial]()
    for bound in sorted(map(float, wanted), key=lambda each: -rows.sign * each):
        constraints: list[Any] = list(job.constraints)
        constraints[at] = job.constraints[at].model_dump() | {"bound": bound}
        own = math.ceil(_WARM_STEPS * steps) if trials else steps
        point = job.replace(constraints=constraints, strategy=job.strategy.given | {"steps": own})
        trials.append(Trial("none" if bound == free else f"{bound:g}", point, own))
    for_job = partial(frontier_trials, bounds=bounds, constraint=constraint)
    return Series(job, tuple(trials), for_job, constraint=at)


def _of_trial(stage: Stage, number: int) -> Stage:
    """The stage with its releases marked and named as those of this trial, or of none for 0."""
    suffix = f"_{number}" if number else ""
    releases = [
        r.model_copy(update={"trial": number, "name": r.name + suffix}) for r in stage.releases
    ]
    return Stage(releases=tuple(releases), count=stage.count)


def best_of(series: Series, assessments: Sequence[Assessment]) -> int:
    """The index of the trial to return, which is chosen from released checks alone.

    A search ranks by its bounds first and then by its score. A frontier takes the trial whose bound
    is nearest to the job's own.
    """

    def rank(index: int) -> tuple[float, ...]:
        constraint_results = assessments[index].constraints
        if (at := series.constraint) is not None:
            return (abs(constraint_results[at].bound - series.job.constraints[at].bound),)
        missed = sum(each.verdict == "missed" for each in constraint_results)
        return (
            missed,
            sum(map(_is_past, constraint_results)),
            -(_score(series, assessments[index]) or 0),
        )

    return min(range(len(assessments)), key=rank)


def series_findings(series: Series, assessments: Sequence[Assessment], chosen: int) -> Json:
    """The `search` or `frontier` field that is added to each trial's report."""

    def tried(index: int, found: Assessment) -> Tried:
        brief = [
            ConstraintResult(**each.model_dump(exclude={"rates", "advice"}))
            for each in found.constraints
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


def _is_past(constraint_result: ConstraintResult) -> bool:
    sign = 1 if constraint_result.limit == "at most" else -1
    return (
        constraint_result.estimate is not None
        and sign * (constraint_result.estimate - constraint_result.bound) > 0
    )
