"""Runs the trials of a frontier or a search one after another, as one training."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flower_raco.analyses.evaluation_results import EvaluationResult
from flower_raco.analyses.strategy import PrivateStrategy, RunResult
from flower_raco.analyses.trials import Series, best_of, series_findings, trial_plan
from flower_raco.analysis import saved
from flower_raco.assessment.rates import assess_rows
from flower_raco.assessment.results import Assessment
from flower_raco.budget import noise_of
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import NoisyHistogram, fit_of
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.models.model import ParameterLayout
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Plan, Release, Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.job import Job
from flower_raco.strategies.base import Algorithm, released_total


class SeriesStrategy(PrivateStrategy):
    """The Flower strategy that runs all of a series' trials in one plan, under one epsilon."""

    def __init__(self, series: Series) -> None:
        self.series, self.job, self.stages = series, series.job, series.stages
        self._trials = tuple(trial.label for trial in series.trials)

    start_from = Coordinator.start_from

    def algorithm(
        self, plan: Plan, constraints: Sequence[Inequalities], initial: Floats
    ) -> Algorithm:
        self._turns = InTurn(self.series, plan, initial, self._model.layout(initial))
        return self._turns

    def _use_job(self, job: Job) -> None:
        self.series = self.series.for_job(job)
        self.job = self.series.job

    def _outcome(self) -> RunResult:
        """The search's winner; or the frontier's point nearest the job's bound, with the others."""
        turns = self._turns
        found = series_findings(self.series, turns.assessments(), turns.chosen)
        releases = [r for r, _ in turns.plan.releases if r.role is Role.EVALUATION and r.trial]

        def run(index: int) -> RunResult:
            rows = turns.history[turns.history[:, 0] == index, 1:]
            history = pd.DataFrame(rows, columns=turns.current.columns)
            own = EvaluationResult(
                turns.check_of(index), scores=self._training.evaluation.scores(releases[index])
            )
            job = self.series.trials[index].job
            return self._run_of(job, turns.models[index], history, own, **found)

        chosen = run(turns.chosen)
        if self.series.constraint is not None:
            chosen.points = {label: run(index) for index, label in enumerate(self._trials)}
        return chosen


class InTurn(Algorithm):
    """Hands each round to the algorithm of the trial at hand, and keeps what each trial leaves."""

    initial: Floats = saved("initial")
    survey: Floats = saved("survey")
    index: int = saved("index", 0)
    """The index of the trial at hand, counting from 0."""
    current: Algorithm = saved("current")
    models: Floats = saved("models")
    checks: Floats = saved("checks")
    moments: Arrays = saved("score_moments")
    """The `score_moments` of the finished trials that could tell them, by each trial's index."""

    def __init__(
        self, series: Series, plan: Plan, initial: Floats, layout: ParameterLayout
    ) -> None:
        self._series = series
        self._plans = [trial_plan(plan, at + 1) for at in range(len(series.trials))]
        super().__init__(series.job.strategy, plan, (), initial, layout)

    def prepare(self, initial: Floats) -> None:
        self.initial, self.survey = initial, np.zeros(0)
        self.models = np.zeros((0, *initial.shape))
        self.checks = np.zeros((0, *self.plan.strata.shape))
        self.current, self.moments = self._trial(), {}

    @property
    def columns(self) -> list[str]:
        return ["trial", *self.current.columns]

    @property
    def model(self) -> Floats:
        is_over = len(self.models) == len(self._plans)
        model: Floats = self.models[self.chosen] if is_over else self.current.model
        return model

    def score_moments(self) -> tuple[Floats, Floats] | None:
        if len(self.models) < len(self._plans):
            return self.current.score_moments()
        kept = self.moments.get(str(self.chosen))
        return None if kept is None else (kept[0], kept[1])

    @property
    def freedom(self) -> float:
        """Trials of one strategy share a survey, and so their freedom. Others get the most."""
        kinds = {type(trial.job.strategy) for trial in self._series.trials}
        return self.current.freedom if len(kinds) == 1 else super().freedom

    @property
    def chosen(self) -> int:
        return best_of(self._series, self.assessments())

    def broadcast(self, release: Release) -> Broadcast:
        is_step = release.role is Role.STEP
        return self.current.broadcast(release) if is_step else Broadcast(self.current.model)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self.survey = np.concatenate([part.ravel() for part in sums.values()])
            self._begin()
        elif release.role is Role.STEP:
            self.current.update(release, sums, round_number)
        else:
            self._end(sums["histogram"])

    def restore(self, state: Arrays) -> None:
        self.index = int(state["index"])  # Each trial's algorithm may have a state of another kind.
        self.current = self._trial()
        super().restore(state)

    def check_of(self, index: int) -> NoisyHistogram:
        sizes, plan = self._surveyed["sizes"], self._plans[index]
        errors = *noise_of(plan), fit_of(self.freedom, released_total(plan, sizes))
        return NoisyHistogram.released(self.checks[index], sizes, *errors)

    def assessments(self) -> list[Assessment]:
        strata = self.plan.strata
        return [
            assess_rows(
                trial.job.inequalities(strata.sites), self.check_of(at), strata, self.plan.sites
            )
            for at, trial in enumerate(self._series.trials)
        ]

    @property
    def _surveyed(self) -> Sums:
        return noise.split(self.survey, self.plan, self.plan.release(Role.PRELIMINARY))

    def _trial(self) -> Algorithm:
        job = self._series.trials[self.index].job
        rows = job.inequalities(self.plan.strata.sites)
        plan = self._plans[self.index]
        return job.strategy.algorithm(job.strategy, plan, rows, self.initial, self.layout)

    def _begin(self) -> None:
        self.current.update(self.plan.release(Role.PRELIMINARY), self._surveyed, 1)

    def _end(self, histogram: Floats) -> None:
        ended = self.current
        moments = ended.score_moments()
        if moments is not None:
            self.moments[str(self.index)] = np.stack(moments)
        self.models = np.concatenate([self.models, ended.model[None]])
        self.checks = np.concatenate([self.checks, histogram[None]])
        self.history = np.concatenate([self.history, np.insert(ended.history, 0, self.index, 1)])
        if len(self.models) == len(self._plans):
            return
        self.index += 1
        self.current = self._trial()
        if self._series.constraint is None:
            self._begin()
        else:  # The model and the multipliers carry over, and the schedule starts anew.
            anew = {"history": ended.history[:0], "optimizer.steps": np.asarray(0)}
            self.current.restore(ended.state() | anew)
