"""Runs the trials of a frontier or a search one after another, as one training."""

from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Arrays, Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.job.planning import make_plan, noise_of
from flower_raco.job.series import Series, trial_plan, unnumbered
from flower_raco.privacy import noise
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.report.assessment import Json, assess_rows
from flower_raco.report.build import build_run
from flower_raco.report.run import Run
from flower_raco.report.series import best_of, describe
from flower_raco.server.algorithm import Algorithm
from flower_raco.server.strategies import strategy_for
from flower_raco.server.strategy import PrivateStrategy
from flower_raco.statistics.broadcast import Broadcast


class SeriesStrategy(PrivateStrategy):
    def __init__(self, series: Series) -> None:
        self.series, self.job = series, series.job
        self._trials = tuple(trial.label for trial in series.trials)

    def _plan_for(self, sites: int | tuple[str, ...]) -> Plan:
        return make_plan(self.job, sites, self._model, self.series.stages)

    def algorithm(self, plan: Plan, constraints: Sequence[Rows], initial: Floats) -> Algorithm:
        return InTurn(plan, self.series, initial)

    def _finished(self) -> Run:
        """The search's winner; or the frontier's point nearest the job's bound, with the others."""
        turns = self._training.algorithm
        assert isinstance(turns, InTurn)
        found = describe(self.series, turns.assessments(), turns.chosen)

        def run(index: int) -> Run:
            rows = turns.history[turns.history[:, 0] == index, 1:]
            checks = self._training.checks() or {"check": turns.check_of(index)}
            trial = build_run(
                self.series.trials[index].job,
                self._training.charter.plan,
                self._training.charter.sites,
                state=self._model.state(turns.models[index]),
                history=dict(zip(turns.current.columns, rows.T, strict=True)),
                checks=checks,
                findings=turns.findings,
                **self._training.record,
            )
            trial.report |= found
            return trial

        chosen = run(turns.chosen)
        if self.series.constraint is not None:
            chosen.points = {label: run(index) for index, label in enumerate(self._trials)}
        return chosen


class InTurn(Algorithm):
    def __init__(self, plan: Plan, series: Series, initial: Floats) -> None:
        self._series, self._parts = (
            series,
            [trial_plan(plan, at) for at in range(len(series.trials))],
        )
        self.initial, self.index = initial, 0
        self.survey = np.zeros(0)
        self.models = np.zeros((0, *initial.shape))
        self.checks = np.zeros((0, *plan.strata.shape))
        self.plan = plan
        self.current = self._trial()
        super().__init__(plan, ())

    @property
    def columns(self) -> list[str]:
        return ["trial", *self.current.columns]

    @property
    def model(self) -> Floats:
        is_over = len(self.models) == len(self._parts)
        model: Floats = self.models[self.chosen] if is_over else self.current.model
        return model

    @property
    def chosen(self) -> int:
        return best_of(self._series, self.assessments())

    def broadcast(self, release: Release) -> Broadcast:
        if (name := unnumbered(release)) in ("survey", "check"):
            return Broadcast(self.current.model)
        return self.current.broadcast(self.current.plan.release(name))

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if (name := unnumbered(release)) == "survey":
            self.survey = np.concatenate([part.ravel() for part in sums.values()])
            self._begin()
        elif name != "check":
            self.current.update(self.current.plan.release(name), sums, round_number)
        else:
            self._end(sums["histogram"])

    def restore(self, state: Arrays, prefix: str = "") -> None:
        self.index = int(state[f"{prefix}index"])
        self.current = self._trial()
        super().restore(state, prefix)

    def check_of(self, index: int) -> NoisyHistogram:
        sizes = self._surveyed["sizes"]
        return NoisyHistogram.released(self.checks[index], sizes, *noise_of(self._parts[index]))

    def assessments(self) -> list[Json]:
        strata = self.plan.strata
        return [
            assess_rows(trial.job.rows(strata.sites), self.check_of(at), strata)
            for at, trial in enumerate(self._series.trials)
        ]

    @property
    def _surveyed(self) -> Sums:
        return noise.split(self.survey, self.plan, self.plan.release("survey"))

    def _trial(self) -> Algorithm:
        job = self._series.trials[self.index].job
        rows = job.rows(self.plan.strata.sites)
        return strategy_for(job).algorithm(self._parts[self.index], rows, self.initial)

    def _begin(self) -> None:
        self.current.update(self.plan.release("survey"), self._surveyed, 1)

    def _end(self, histogram: Floats) -> None:
        ended = self.current
        self.models = np.concatenate([self.models, ended.model[None]])
        self.checks = np.concatenate([self.checks, histogram[None]])
        self.history = np.concatenate([self.history, np.insert(ended.history, 0, self.index, 1)])
        if len(self.models) == len(self._parts):
            return
        self.index += 1
        self.current = self._trial()
        if self._series.constraint is None:
            self._begin()
        else:  # The model and the multipliers carry over, and the schedule starts anew.
            anew = {"history": ended.history[:0], "optimizer.steps": np.asarray(0)}
            self.current.restore(ended.state() | anew)
