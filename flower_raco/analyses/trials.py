"""The models to train in a frontier or a search, and how they divide the privacy budget.

A *frontier* sweeps a constraint's bound, and a *search* compares settings. A *trial* trains one of
their models. All trials share the statistics that are released before training (the preliminary
statistics). Each then has its own steps and private evaluation, whose releases carry its number.
Every release counts towards epsilon, since the coordinator sees the losing trials too.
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
from flower_raco.job.costs import require_trainable
from flower_raco.job.job import Job
from flower_raco.report.report import Frontier, Search, TrialResult
from flower_raco.strategies.descent.settings import DescentSettings

Score = Literal["accuracy", "cost", "mean-class", "worst-class"]

MAX_TRIALS = 24
_PRELIMINARY_SHARE = 0.05
"""The budget share for the statistics released before training, if no strategy asks for any."""
_EVALUATION_SHARE = 0.08
"""The share of each candidate model's (trial's) own budget that is spent on evaluating it."""
_FINAL_SHARE = 0.05
"""The budget share for the final evaluation of a search's winner."""
_WARM_STEPS = 0.75
"""In a sweep of a bound, the share of the job's steps that each model after the first takes.

They need fewer steps because each starts from the model before it.
"""
_DEFAULT_SLACKS = (3, 2, 1, 0.5)
"""The default bounds of a sweep (`frontier`), as multiples of the slack in the job's own bound.

The slack is the distance from a perfect value. For a gap of at most 0.1, 3 stands for 0.3.
"""


@dataclass(frozen=True)
class Trial:
    """One model to train in a sweep of a constraint's bound (`frontier`) or a settings search.

    Attributes:
        label: The trial's name in reports, such as its bound.
        job: The job with this trial's bound or settings.
        weight: The trial's part of the budget, relative to the other trials' weights.
    """

    label: str
    job: Job
    weight: float = 1.0

    @property
    def settings(self) -> DescentSettings:
        """The training settings (`[strategy]`) of this trial's job."""
        assert isinstance(self.job.strategy, DescentSettings)
        return self.job.strategy


@dataclass(frozen=True)
class Series:
    """Several models (trials) to train under one privacy budget.

    They make up a sweep of a constraint's bound (a frontier), or a search over settings.

    Raises:
        UserError: If there are too few or too many trials, one uses QOP, or the job has `held_out`.
    """

    job: Job
    """The job as the user gave it."""
    trials: tuple[Trial, ...]
    """The trials, in the order in which they run."""
    for_job: Callable[[Job], "Series"]
    """Builds the same sweep or search for another job, such as a stopped run's stored job."""
    score: Score | None = None
    """The metric by which a search ranks its models, or None for a sweep of a bound.

    The winner is evaluated again, so that having been chosen does not bias its reported metrics.
    """
    constraint: int | None = None
    """The index of the constraint whose bound is swept, or None for a search over settings."""

    def __post_init__(self) -> None:
        count = len(self.trials)
        if not 2 <= count <= MAX_TRIALS:
            raise UserError(f"there must be between 2 and {MAX_TRIALS} trials, not {count}")
        if not all(isinstance(trial.job.strategy, DescentSettings) for trial in self.trials):
            raise UserError("qop cannot be a trial: its privacy analysis holds only if run alone")
        for trial in self.trials:
            require_trainable(trial.job.data, trial.job.model, trial.job.strategy)
        if self.job.federation.held_out:
            raise UserError("a frontier or a search cannot use held-out files; turn off held_out")

    def stages(self, budget: float) -> list[Stage]:
        """Divide the privacy budget among the models to train (trials), by their weights.

        Args:
            budget: The total mu^2 of Gaussian differential privacy.

        Returns:
            The stages of the plan, in order: the statistics released before training (the largest
            set that any trial asks for), each trial's steps and evaluation, and a search's final
            evaluation. Their shares need not add up to 1, since `make_plan` scales the noise of all
            of them to the job's epsilon.
        """
        constrained, total = bool(self.job.constraints), sum(trial.weight for trial in self.trials)

        def stages_of(trial: Trial, role: Role, share: float) -> list[Stage]:
            return [each for each in trial.settings.stages(share, constrained) if each.role is role]

        asked = [s for trial in self.trials for s in stages_of(trial, Role.PRELIMINARY, budget)]
        least = Stage(releases=(release(Role.PRELIMINARY, {"sizes": _PRELIMINARY_SHARE}, budget),))
        stages = [max(asked or [least], key=lambda stage: len(stage.releases[0].parts))]
        for number, trial in enumerate(self.trials, 1):
            own = budget * trial.weight / total
            evaluation = release(Role.EVALUATION, {"histogram": _EVALUATION_SHARE}, own)
            own_stages = [*stages_of(trial, Role.STEP, own), Stage(releases=(evaluation,))]
            stages += [_of_trial(stage, number) for stage in own_stages]
        final = release(Role.EVALUATION, {"histogram": _FINAL_SHARE}, budget)
        return [*stages, Stage(releases=(final,))] if self.score else stages


def trial_plan(plan: Plan, number: int) -> Plan:
    """Return the part of a sweep's or a search's plan that concerns one model (trial).

    It has the shared statistics released before training, and the trial's own rounds. It also keeps
    any evaluation on randomly held-out people, since the winning trial will be judged by that.

    Args:
        plan: The plan of the whole series.
        number: The trial's number, counting from 1.
    """
    preliminary = [stage for stage in plan.stages if stage.role is Role.PRELIMINARY]
    own = [_of_trial(stage, 0) for stage in plan.stages if stage.releases[0].trial == number]
    aside = [stage for stage in plan.stages if stage.releases[0].set_aside]
    return plan.model_copy(update={"stages": (*preliminary, *own, *aside)})


def search_trials(job: Job, choices: Mapping[str, Sequence[Any]], score: str | None) -> Series:
    """Return a search over settings, which trains one model for each combination of `choices`.

    Args:
        job: The job whose settings are varied.
        choices: The values to try, under keys such as `strategy.steps`.
        score: What to maximise: "accuracy", "mean-class" (the mean of the classes' recalls) or
            "worst-class" (the lowest recall). Or "cost", to minimise the job's costs. None
            stands for "cost" if the job has costs, and otherwise for "accuracy".

    Raises:
        UserError: If the score, a key or a value is invalid, or there are too many combinations.
    """
    if score is None:
        score = "cost" if job.costs else "accuracy"
    if score == "cost" and not job.costs:
        raise UserError("the score 'cost' needs a [costs] section in the job")
    if score not in get_args(Score):
        raise UserError(f"unknown score {score!r}; {suggestion(score, get_args(Score))}")
    for key in choices:
        if not key.startswith("strategy."):
            raise UserError(f"only keys of [strategy] can be tried, as strategy.KEY; not {key!r}")
    for key, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Sized):
            raise UserError(f"give a list of values to try for {key}")
    count = math.prod(map(len, choices.values()))
    if count > MAX_TRIALS:
        raise UserError(f"the choices make {count:,} trials (models); the limit is {MAX_TRIALS}")
    keys, trials = [key.removeprefix("strategy.") for key in choices], []
    for values in product(*choices.values()):
        plain = (value.item() if isinstance(value, np.generic) else value for value in values)
        tried = dict(zip(keys, plain, strict=True))
        label = ", ".join(f"{key}={value}" for key, value in tried.items())
        trials.append(Trial(label, job.replace(strategy=job.strategy.given | tried)))
    for_job = partial(search_trials, choices=choices, score=score)
    return Series(job, tuple(trials), for_job, score=score)  # type: ignore[arg-type]


def frontier_trials(job: Job, bounds: Sequence[float], constraint: int) -> Series:
    """Return a sweep of a constraint's bound: one model for each, from no bound to the tightest.

    Args:
        job: The job, whose strategy must be raco.
        bounds: The bounds to train at. If it is empty, some around the job's own bound are used.
        constraint: The number of the constraint to vary, counting from 1.

    Raises:
        UserError: If the job has another strategy or no such constraint, or a bound is invalid.
    """
    if job.strategy.name != "raco" or not 1 <= constraint <= len(job.constraints):
        raise UserError(f"a frontier needs the strategy raco, and a constraint number {constraint}")
    at = constraint - 1
    varied = job.inequalities(job.federation.names or ("1", "2"))[at]
    perfect, free = varied.reach[:: varied.sign]  # Every model meets the bound `free`.
    usual = [round(perfect + slack * (varied.bound - perfect), 6) for slack in _DEFAULT_SLACKS]
    binding = [bound for bound in usual if varied.sign * bound < varied.sign * free]
    wanted = {*(np.ravel(bounds).tolist() or binding), free}
    steps, trials = Trial("", job).settings.steps, list[Trial]()
    for bound in sorted(map(float, wanted), key=lambda each: -varied.sign * each):
        constraints: list[Any] = list(job.constraints)
        constraints[at] = job.constraints[at].model_dump() | {"bound": bound}
        own = math.ceil(_WARM_STEPS * steps) if trials else steps
        point = job.replace(constraints=constraints, strategy=job.strategy.given | {"steps": own})
        trials.append(Trial("none" if bound == free else f"{bound:g}", point, own))
    for_job = partial(frontier_trials, bounds=bounds, constraint=constraint)
    return Series(job, tuple(trials), for_job, constraint=at)


def _of_trial(stage: Stage, number: int) -> Stage:
    """Return a stage whose releases belong to model (trial) `number`, or to no trial if it is 0.

    A number other than 0 is also appended to each release's name.
    """
    suffix = f"_{number}" if number else ""
    releases = [
        r.model_copy(update={"trial": number, "name": r.name + suffix}) for r in stage.releases
    ]
    return Stage(releases=tuple(releases), count=stage.count)


def best_of(series: Series, assessments: Sequence[Assessment]) -> int:
    """Return the index of the model to keep from a search or sweep, using only released values.

    A search over settings prefers the fewest clearly missed constraints, then the fewest estimates
    past their bounds, and then the best score. A sweep of a bound (`frontier`) takes the model
    whose bound is nearest to the job's own.

    Args:
        series: The sweep of a constraint's bound (frontier), or the search over settings.
        assessments: The privately measured metrics of each model (trial).
    """

    def rank(index: int) -> tuple[float, ...]:
        results = assessments[index].constraints
        at = series.constraint
        if at is not None:
            return (abs(results[at].bound - series.job.constraints[at].bound),)
        missed = sum(each.verdict == "missed" for each in results)
        score, sign = _score(series, assessments[index]), 1 if series.score == "cost" else -1
        return missed, sum(map(_is_past_bound, results)), score is None, sign * (score or 0)

    return min(range(len(assessments)), key=rank)


def series_findings(series: Series, assessments: Sequence[Assessment], chosen: int) -> Json:
    """Return the report's `search` or `frontier` field, which compares all the models tried.

    Args:
        series: The sweep of a constraint's bound (frontier), or the search over settings.
        assessments: The privately measured metrics of each model (trial).
        chosen: The index of the trial that the run returns.
    """

    def tried(index: int, assessment: Assessment) -> TrialResult:
        brief = [
            ConstraintResult(**each.model_dump(exclude={"rates", "advice"}))
            for each in assessment.constraints
        ]
        given: Json = {"label": series.trials[index].label, "chosen": index == chosen}
        given |= {"score": _score(series, assessment)} if series.score else {}
        given |= {"mean_cost": assessment.mean_cost} if assessment.mean_cost else {}
        return TrialResult(**given, accuracy=assessment.accuracy, constraints=brief)

    trials = [tried(index, assessment) for index, assessment in enumerate(assessments)]
    if series.constraint is None:
        return {"search": Search(score=str(series.score), trials=trials)}
    return {"frontier": Frontier(constraint=series.constraint + 1, points=trials)}


def _score(series: Series, assessment: Assessment) -> float | None:
    """Return the metric by which a search ranks a model, or None if it could not be estimated."""
    if series.score == "cost":
        return assessment.mean_cost.estimate if assessment.mean_cost else None
    estimates = (each.recall.estimate for each in assessment.classes)
    recalls = [recall for recall in estimates if recall is not None]
    if series.score == "accuracy" or not recalls:
        return assessment.accuracy.estimate
    return min(recalls) if series.score == "worst-class" else fmean(recalls)


def _is_past_bound(result: ConstraintResult) -> bool:
    """Return whether a constraint's estimate breaks its bound, whatever its interval says."""
    sign = 1 if result.limit == "at most" else -1
    return result.estimate is not None and sign * (result.estimate - result.bound) > 0
