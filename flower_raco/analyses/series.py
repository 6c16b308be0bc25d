"""Trains several models (trials) one after another, under a single privacy budget.

The trials are those of a *frontier*, which sweeps a constraint's bound, or of a *search*, which
compares settings.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flower_raco.analyses.evaluation_counts import EvaluationResult
from flower_raco.analyses.result import RunResult
from flower_raco.analyses.strategy import PrivateStrategy
from flower_raco.analyses.trials import Series, best_of, series_findings, trial_plan
from flower_raco.analysis import Sums, saved, split_parts
from flower_raco.assessment.rates import assess_constraints
from flower_raco.assessment.results import Assessment
from flower_raco.budget import evaluation_noise
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import NoisyHistogram, fit_of
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.core.base.arrays import Arrays, Floats, with_prefix, without_prefix
from flower_raco.core.models.model import ParameterLayout
from flower_raco.core.privacy.plan import Plan, Release, Role
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.job import Job
from flower_raco.strategies.base import Algorithm, released_total


class SeriesStrategy(PrivateStrategy):
    """The Flower strategy that trains several models (trials) under one epsilon.

    It runs a sweep of a constraint's bound (`frontier`), or a search over settings.

    Args:
        series: The trials to run.
    """

    def __init__(self, series: Series) -> None:
        self.series, self.job, self.stages = series, series.job, series.stages
        self._trials = tuple(trial.label for trial in series.trials)

    start_from = Coordinator.start_from

    def algorithm(
        self, plan: Plan, constraints: Sequence[Inequalities], initial: Floats
    ) -> Algorithm:
        self._sequence = _TrialSequence(self.series, plan, initial, self._model.layout(initial))
        return self._sequence

    def _use_job(self, job: Job) -> None:
        self.series = self.series.for_job(job)
        self.job = self.series.job

    def _outcome(self) -> RunResult:
        """Return the chosen model's run. After a sweep of a bound, `points` has every run."""
        sequence = self._sequence
        findings = series_findings(self.series, sequence.assessments(), sequence.chosen)
        releases = [r for r, _ in sequence.plan.releases if r.role is Role.EVALUATION and r.trial]

        def run(index: int) -> RunResult:
            rows = sequence.history[sequence.history[:, 0] == index, 1:]
            history = pd.DataFrame(rows, columns=sequence.current.columns)
            scores = self._training.evaluation.scores(releases[index])
            own = EvaluationResult(sequence.histogram_of(index), scores=scores)
            job = self.series.trials[index].job
            explained = self._explained(without_prefix(sequence.explanations, str(index)))
            return self._run_of(job, sequence.models[index], history, own, **findings, **explained)

        chosen = run(sequence.chosen)
        if self.series.constraint is not None:
            chosen.points = {label: run(index) for index, label in enumerate(self._trials)}
        return chosen


class _TrialSequence(Algorithm):
    """Trains several models (trials) in turn, passing each round to the current one's algorithm.

    It keeps every trial's model and evaluation.
    """

    initial: Floats = saved("initial")
    preliminary: Floats = saved("survey")
    """The noisy statistics released before training, flattened. All trials of a search use them."""
    index: int = saved("index", 0)
    """The index of the current trial."""
    current: Algorithm = saved("current")
    """The current trial's algorithm."""
    models: Floats = saved("models")
    """The parameters of each finished trial."""
    histograms: Floats = saved("checks")
    """The noisy counts from each finished trial's private evaluation."""
    moments: Arrays = saved("score_moments")
    """The means and standard deviations of each finished trial's scores, if known, by its index."""
    explanations: Arrays = saved("explanations")
    """The `explanation` of each finished trial, with the trial's index before each key."""
    spreads: Arrays = saved("weight_spreads")
    """The sums over the weights from each finished trial's evaluation, if any, by its index."""

    def __init__(
        self, series: Series, plan: Plan, initial: Floats, layout: ParameterLayout
    ) -> None:
        self._series = series
        self._plans = [trial_plan(plan, at + 1) for at in range(len(series.trials))]
        super().__init__(series.job.strategy, plan, (), initial, layout)

    def prepare(self, initial: Floats) -> None:
        self.initial, self.preliminary = initial, np.zeros(0)
        self.models = np.zeros((0, *initial.shape))
        self.histograms = np.zeros((0, *self.plan.strata.shape))
        self.current, self.moments, self.spreads = self._new_algorithm(), {}, {}
        self.explanations = {}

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
    def effective_parameters(self) -> float:
        """The effective number of fitted parameters.

        If all the trials (candidate models) use one strategy, they share the statistics from which
        this number is computed. Otherwise they all get the number's upper bound, so that their
        order does not matter.
        """
        kinds = {type(trial.job.strategy) for trial in self._series.trials}
        return (
            self.current.effective_parameters if len(kinds) == 1 else super().effective_parameters
        )

    @property
    def chosen(self) -> int:
        """The index of the trial that the run returns, once all have finished."""
        return best_of(self._series, self.assessments())

    def broadcast(self, release: Release) -> Broadcast:
        is_step = release.role is Role.STEP
        return self.current.broadcast(release) if is_step else Broadcast(self.current.model)

    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        if release.role is Role.PRELIMINARY:
            self.preliminary = np.concatenate([part.ravel() for part in sums.values()])
            self._begin_trial()
        elif release.role is Role.STEP:
            self.current.update(release, sums, round_number)
        else:
            if "weight_spread" in sums:
                self.spreads[str(self.index)] = sums["weight_spread"]
            self._end_trial(sums["histogram"])

    def restore(self, state: Arrays) -> None:
        self.index = int(state["index"])  # Each trial's algorithm may have a state of another kind.
        self.current = self._new_algorithm()
        super().restore(state)

    def histogram_of(self, index: int) -> NoisyHistogram:
        """Return the noisy counts of the predictions of the finished model (trial) at `index`."""
        sizes, plan = self._preliminary_sums["sizes"], self._plans[index]
        errors = (
            *evaluation_noise(plan),
            fit_of(self.effective_parameters, released_total(plan, sizes)),
        )
        histogram = NoisyHistogram.released(self.histograms[index], sizes, *errors)
        if not plan.data.weight:
            return histogram
        sigma = plan.sigma(plan.release(Role.EVALUATION), "weight_spread")
        return histogram.with_weights(self.spreads[str(index)], sigma)

    def assessments(self) -> list[Assessment]:
        """Return each candidate model's metrics and constraint results, once all are trained."""
        strata, sites = self.plan.strata, self.plan.sites
        return [
            assess_constraints(
                trial.job.inequalities(strata.sites), self.histogram_of(at), strata, sites
            )
            for at, trial in enumerate(self._series.trials)
        ]

    @property
    def _preliminary_sums(self) -> Sums:
        return split_parts(self.preliminary, self.plan, self.plan.release(Role.PRELIMINARY))

    def _new_algorithm(self) -> Algorithm:
        """Return the current trial's algorithm, before its first round."""
        job = self._series.trials[self.index].job
        constraints = job.inequalities(self.plan.strata.sites)
        plan = self._plans[self.index]
        return job.strategy.algorithm(job.strategy, plan, constraints, self.initial, self.layout)

    def _begin_trial(self) -> None:
        """Give the next model to be trained the statistics that were released before training."""
        self.current.update(self.plan.release(Role.PRELIMINARY), self._preliminary_sums, 1)

    def _end_trial(self, histogram: Floats) -> None:
        """Keep the current trial's model, evaluation and history, and start any next trial."""
        ended = self.current
        moments = ended.score_moments()
        if moments is not None:
            self.moments[str(self.index)] = np.stack(moments)
        self.explanations |= with_prefix(str(self.index), ended.explanation())
        self.models = np.concatenate([self.models, ended.model[None]])
        self.histograms = np.concatenate([self.histograms, histogram[None]])
        self.history = np.concatenate([self.history, np.insert(ended.history, 0, self.index, 1)])
        if len(self.models) == len(self._plans):
            return
        self.index += 1
        self.current = self._new_algorithm()
        if self._series.constraint is None:
            self._begin_trial()
        else:  # In a frontier the model and multipliers carry over, and the step count restarts.
            reset = {"history": ended.history[:0], "optimizer.steps": np.asarray(0)}
            self.current.restore(ended.state() | reset)
