"""A training as a Flower strategy, whatever its algorithm."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from flower_raco.analyses.evaluation_results import (
    EvaluationResult,
    TrainingInfluence,
    assess_results,
)
from flower_raco.analyses.training import Training
from flower_raco.analysis import Analysis
from flower_raco.assessment.results import Json
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.named import Constraint
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.waiting import PATIENCE_SECONDS, Waiting
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.base.errors import PrivacyWarning, UserError
from flower_raco.core.models.choice import MakeModel
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import LARGEST
from flower_raco.job.job import Job, JobSource, Privacy, as_job
from flower_raco.options import Progress
from flower_raco.report.build import build_report
from flower_raco.run.anchor import anchor_fields, anchor_of
from flower_raco.run.folder import RunFolder
from flower_raco.run.run import Run
from flower_raco.run.warm_start import RunSource, WarmStart, with_indicators
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.qop.settings import PerturbationSettings

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class RunResult(Run, Result):
    """A `Run` that is also the `Result` that Flower's strategies return."""

    def __init__(self, job: Job, state: Arrays, report: Json, history: pd.DataFrame) -> None:
        Run.__init__(self, job, state, report, history)
        Result.__init__(self, _record(state))


class PrivateStrategy(Coordinator[RunResult]):
    """A Flower strategy that trains a job with differential privacy.

    The arguments are the tables of a job file, which `from_job` takes whole instead. `sites`,
    `min_sites` and `held_out` are `[federation]`, and `settings` are the keys of `[strategy]`.
    `model` is a torch module, a function that makes one, or the `[model]` table.
    """

    name: ClassVar[str] = ""
    """The `strategy.name` that this class's jobs must have. If it is empty, any job will do."""
    _initial_arrays: ArrayRecord | None = None

    def __init__(
        self,
        *,
        data: Schema | Mapping[str, Any],
        privacy: Privacy,
        constraints: Iterable[Constraint] = (),
        model: MakeModel | Mapping[str, Any] | None = None,
        sites: Sequence[str] | int | None = None,
        min_sites: int | None = None,
        held_out: bool = False,
        **settings: Any,
    ) -> None:
        tables = {
            "data": data,
            "privacy": privacy,
            "constraints": tuple(constraints),
            "federation": {"sites": sites, "min_sites": min_sites, "held_out": held_out},
            "model": {} if model is None else model,
            "strategy": {"name": self.name, **settings},
        }
        self.job = self._own(Job.checked(tables, type(self).__name__))

    @classmethod
    def from_job(cls, job: JobSource) -> Self:
        """The strategy for a `Job`, or for the path of a job file."""
        strategy = cls.__new__(cls)
        strategy.job = cls._own(as_job(job))
        return strategy

    @classmethod
    def _own(cls, job: Job) -> Job:
        if cls.name and job.strategy.name != cls.name:
            raise UserError(f"the job's strategy is {job.strategy.name!r}, not {cls.name!r}")
        return job

    def start_from(self, source: RunSource) -> WarmStart:
        if isinstance(self.job.strategy, PerturbationSettings):
            raise UserError("qop takes no steps; give the earlier run as strategy.anchor instead")
        self._start = WarmStart.of(source)
        self._start.require_fit(self.job)
        if not self._start.origin.private:
            told = f"{self._start.origin.title} is not private, and every site is sent its weights"
            warnings.warn(told, PrivacyWarning, stacklevel=2)
        return self._start

    def algorithm(
        self, plan: Plan, constraints: Sequence[Inequalities], initial: Floats
    ) -> Algorithm:
        """The algorithm that the job's settings name, before its first round."""
        settings = self.job.strategy
        return settings.algorithm(settings, plan, constraints, initial, self._model.layout(initial))

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
        *,
        out: str | PathLike[str] | RunFolder | None = None,
        resume: bool = False,
        sites: Sequence[str] = (),
        seed: int | None = None,
        progress: Progress | None = None,
        patience: float | None = PATIENCE_SECONDS,
        on_wait: Callable[[str], None] | None = None,
    ) -> RunResult:
        """Train. With `out`, each round is checkpointed there, and the run is written there.

        `timeout` is the longest wait for the sites in one exchange. `sites` names the sites in
        place of the job. `seed` fixes only the noise that the server adds, in simulations; a run
        that has one is not private.

        Under `min_sites`, a site is given up when it declines a round or is `patience` seconds
        late; with None, never. `on_wait` is told again and again who is awaited.
        """
        if num_rounds is not None or train_config or evaluate_config:
            raise UserError("the plan fixes the rounds and all that sites are sent; set `steps`")
        self._initial_arrays, evaluations = initial_arrays, {}

        def on_progress(done: int, rounds: int) -> None:
            if progress:
                progress(done, rounds)
            if evaluate_fn and (metrics := evaluate_fn(done, self._latest)) is not None:
                evaluations[done] = metrics

        waiting = Waiting(timeout, patience, on_wait)
        with RunFolder.claimed(out, resume) if out or resume else nullcontext() as folder:
            result = self.run(grid, waiting, folder, sites, seed, on_progress)
        result.evaluate_metrics_serverapp = evaluations
        return result

    def _prepare(self) -> None:
        super()._prepare()
        if self.job.needs_start and not self._start:
            raise UserError("a churn needs a `column`, or an earlier run to start from (--from)")
        self._initial = self._adopted(self._initial_arrays)
        self._anchor = {} if self._initial_arrays else anchor_fields(self.job)
        if np.abs(self._initial).max() > LARGEST**0.5 and (self._initial_arrays or self._start):
            raise UserError("the initial weights are too large to train from")

    def _adopted(self, arrays: ArrayRecord | None) -> Floats:
        """The parameters to start from: any that are given, QOP's anchor, or the model's own."""
        if self._start and arrays:
            raise UserError("give either initial_arrays or a run to start from, not both")
        if self._start:
            return self._start.parameters(self._model, self.job.data)
        if not arrays:
            is_anchored = isinstance(self.job.strategy, PerturbationSettings)
            return anchor_of(self.job) if is_anchored else self._model.initial()
        state = {name: array.numpy() for name, array in arrays.items()}
        if not self.job.model.family.is_user_code:
            state = with_indicators(state, self.job.data)
        return self._model.adopt(state, "initial_arrays")

    def _analysis(self, schedule: RoundSchedule) -> Analysis:
        constraints = self.job.inequalities(schedule.sites, label_apart=schedule.plan.label_apart)
        algorithm = self.algorithm(schedule.plan, constraints, self._initial)
        algorithm.warm_start = self._start.warm_start(self.job) if self._start else None
        self._training = Training(schedule, algorithm)
        return self._training

    def _arrays(self) -> ArrayRecord:
        return _record(self._model.state(self._training.algorithm.model))

    def _outcome(self) -> RunResult:
        algorithm = self._training.algorithm
        history = pd.DataFrame(algorithm.history, columns=algorithm.columns)
        more: Json = {"multipliers": algorithm.named_multipliers}
        if self._origin:
            more["start"] = self._origin.model_copy(update={"share": algorithm.share})
        # By the time of resuming, the anchor's folder may hold another run, with another cost.
        if algorithm.starts_from_anchor(self._initial):
            more |= self._anchor
        run = self._run_of(self.job, algorithm.model, history, **more)
        run._earlier = self._model.state(self._initial) if self.job.needs_start else None
        return run

    def _run_of(
        self,
        job: Job,
        model: Floats,
        history: pd.DataFrame,
        own: EvaluationResult | None = None,
        **more: Any,
    ) -> RunResult:
        """Put a finished model and its report together.

        `own` is a trial's own evaluation, which is used if the plan has no final one. `more` are
        further fields of the report.
        """
        run_summary, history = self._rounds.run_summary, history.astype({"round": int})
        evaluation, influence = self._training.evaluation, _influence(job, history, more)
        if evaluation.results():
            findings = evaluation.assessment(job, influence)
        elif own:
            findings = assess_results(
                job, run_summary.plan, run_summary.sites, {"training": own}, influence
            )
        else:
            findings = self._training.algorithm.findings().given
        state, blanks = self._model.state(model), evaluation.blanks()
        if blanks:
            more["blanks"] = blanks
        report = build_report(job, state, run_summary, findings | more)
        return RunResult(job, state, report.as_json(), history)


def _influence(job: Job, history: pd.DataFrame, fields: Json) -> TrainingInfluence:
    """Read from a run's history and its report's `fields` how the constraints acted on the model."""
    multipliers = history.filter(like="multiplier_")
    # Each point of a frontier starts from the last one's model.
    is_inherited = "frontier" in fields or ("start" in fields and fields["start"].priced)
    numbers = range(len(job.constraints))
    return TrainingInfluence(
        was_penalised=is_inherited or bool((multipliers > 0).any(axis=None)),
        active=[at for at in numbers if multipliers[f"multiplier_{at + 1}"].iloc[-1] > 0],
        multipliers=fields.get("multipliers", ()),
    )


def _record(state: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in state.items()})


class RaCO(PrivateStrategy):
    """Differentially private training under rate constraints. With none, it is DP-SGD."""

    name = "raco"


class AdaptiveClipping(PrivateStrategy):
    """Private training in which small classes keep their voice as most gradients shrink."""

    name = "adaptive-clipping"


class QOP(PrivateStrategy):
    """Private regression, or two classes, from one release and a check on people set aside.

    `initial_arrays`, if given, is the anchor.
    """

    name = "qop"


def strategy_for(job: Job) -> PrivateStrategy:
    """The Flower strategy that trains the job. A class of its own only names it in logs."""
    named = {kind.name: kind for kind in (RaCO, AdaptiveClipping, QOP)}
    return named.get(job.strategy.name, PrivateStrategy).from_job(job)
