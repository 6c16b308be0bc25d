"""The Flower strategy that every algorithm shares: enrol, request, sum, checkpoint, report."""

import logging
import secrets
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flower_raco.arrays import Arrays, Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.base import Constraint
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.job.job import Job, JobSource, Privacy, as_job
from flower_raco.job.planning import make_plan
from flower_raco.models.choice import MakeModel
from flower_raco.models.model import Model
from flower_raco.privacy import noise
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.randomness import Randomness
from flower_raco.privacy.refusal import Refusal
from flower_raco.protocol import LARGEST, RELEASE, Envelope, Invitation, Round
from flower_raco.report.build import build_run
from flower_raco.report.folder import RunFolder
from flower_raco.report.run import Run
from flower_raco.server.algorithm import Algorithm
from flower_raco.server.sites import Sites, count_nodes, message_to
from flower_raco.server.summing import total_of
from flower_raco.server.training import Charter, Training, read_checkpoint
from flower_raco.server.waiting import PATIENCE_SECONDS, Stalled, Waiting

log = logging.getLogger("flower_raco")

Progress = Callable[[int, int], None]
"""Told the number of finished rounds, and of all rounds."""
Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class RunResult(Run, Result):
    """A `Run` that is also the `Result` that Flower's strategies return."""

    def __init__(self, run: Run, evaluations: dict[int, MetricRecord]) -> None:
        Run.__init__(self, run.job, run.state, run.report, run.history)
        self.points = run.points
        Result.__init__(self, _record(run.state), evaluate_metrics_serverapp=evaluations)


class PrivateStrategy(Strategy):
    """The arguments are the tables of a job file, which `from_job` takes whole instead.

    `sites`, `min_sites` and `held_out` are `[federation]`, and `settings` are the keys of
    `[strategy]`. `model` is a torch module, a function that makes one, or the `[model]` table.
    """

    name: ClassVar[str]
    _trials: tuple[str, ...] = ()
    """The labels of a frontier's or a search's trials."""
    _model: Model
    _training: Training
    _sites: Sites
    _seed: int | None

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
        if job.strategy.name != cls.name:
            raise UserError(f"the job's strategy is {job.strategy.name!r}, not {cls.name!r}")
        return job

    @abstractmethod
    def algorithm(self, plan: Plan, constraints: Sequence[Rows], initial: Floats) -> Algorithm: ...

    def _plan_for(self, sites: int | tuple[str, ...]) -> Plan:
        return make_plan(self.job, sites, self._model)

    def _default_start(self) -> Floats:
        """The parameters that training starts from, without `initial_arrays`."""
        return self._model.initial()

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
        self._model = self.job.model.build(self.job.data)
        self._seed, initial, evaluations = seed, self._initial(initial_arrays), {}
        waiting = Waiting(timeout, patience, on_wait)
        with RunFolder.claimed(out, resume) if out or resume else nullcontext() as folder:
            if folder and resume:
                training = self._resume(grid, waiting, initial, tuple(sites), folder)
            else:
                training = self._begin(grid, waiting, initial, tuple(sites))
            training.seeded |= seed is not None
            self._training = training
            rounds = training.charter.plan.rounds
            self.summary()
            arrays = self._arrays()
            while True:
                if folder:
                    training.save(folder.checkpoint)
                done = training.rota.passed
                if progress:
                    progress(done, rounds)
                if evaluate_fn and (metrics := evaluate_fn(done, arrays)) is not None:
                    evaluations[done] = metrics
                if done == rounds:
                    break
                messages = self.configure_train(done + 1, arrays, ConfigRecord(), grid)
                try:
                    replies = self._sites.collect(messages, training.rota.may_lose)
                except Stalled as stalled:
                    training.give_up(stalled.sites)
                else:
                    arrays = self.aggregate_train(done + 1, replies)[0] or self._arrays()
            run = self._finished()
            if folder:
                run.save(folder)
        return RunResult(run, evaluations)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The same request for every site, made from the algorithm's own state."""
        request, sites = self._training.request, self._training.present
        return [message_to(self._sites.nodes[site], RELEASE, request, grid) for site in sites]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Add up the sites' replies, in the roster's order, and take the algorithm's step."""
        training = self._training
        plan, release = training.charter.plan, training.rota.release
        bodies = dict(zip(training.present, map(_body, replies), strict=True))
        randomness = Randomness.for_use(self._seed, "server", server_round)
        version = Round.from_bytes(training.request.header).format_version
        total = total_of(bodies, plan, release, randomness, version)
        training.advance(noise.split(total, plan, release))
        return self._arrays(), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sites evaluate only through the plan's releases, so there is nothing more to ask."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """See `configure_evaluate`."""

    def summary(self) -> None:
        privacy = self.job.privacy
        asked = f"epsilon {privacy.epsilon:g}, delta {privacy.delta:g}, trust {privacy.trust}"
        log.info("%s with %s", type(self).__name__, asked)

    def _arrays(self) -> ArrayRecord:
        return _record(self._model.state(self._training.algorithm.model))

    def _initial(self, arrays: ArrayRecord | None) -> Floats:
        if not arrays:
            return self._default_start()
        state = {name: array.numpy() for name, array in arrays.items()}
        parameters = self._model.adopt(state, "initial_arrays")
        if np.abs(parameters).max() > LARGEST**0.5:
            raise UserError("initial_arrays: the weights are too large to train from")
        return parameters

    def _begin(
        self, grid: Grid, waiting: Waiting, initial: Floats, sites: tuple[str, ...]
    ) -> Training:
        plan = self._plan_for(sites or self.job.federation.count or count_nodes(grid, waiting))
        training = secrets.token_hex(16)
        self._sites = Sites(grid, Invitation(training=training, plan=plan), waiting)
        roster = self._sites.enrol()
        charter = Charter(
            training=training, job=self.job, plan=plan, roster=roster, trials=self._trials
        )
        algorithm = self.algorithm(plan, self.job.rows(charter.sites), initial)
        begun = Training(charter, algorithm)
        begun.exchanges, begun.seeded = 1, any(entry.seeded for entry in charter.roster)
        begun.held_back = self._sites.held_back
        return begun

    def _resume(
        self,
        grid: Grid,
        waiting: Waiting,
        initial: Floats,
        sites: tuple[str, ...],
        folder: RunFolder,
    ) -> Training:
        charter, saved = read_checkpoint(folder.checkpoint)
        is_alike = (charter.plan.network, charter.trials) == (self._model.blueprint, self._trials)
        charter.require_same(folder.path, self.job, sites, is_alike)
        plan = charter.plan
        training = Training(charter, self.algorithm(plan, self.job.rows(charter.sites), initial))
        training.restore(saved)
        if not training.rota.is_over:
            invitation = Invitation(training=charter.training, plan=plan)
            left, held_back = set(training.left), training.held_back
            self._sites = Sites(grid, invitation, waiting, charter.roster, left, held_back)
            try:
                self._sites.enrol(training.rota.may_lose)
                training.exchanges += 1
            except Stalled as stalled:
                training.give_up(stalled.sites)
        return training

    def _finished(self) -> Run:
        training = self._training
        charter, algorithm = training.charter, training.algorithm
        return build_run(
            self.job,
            charter.plan,
            charter.sites,
            state=self._model.state(algorithm.model),
            history=dict(zip(algorithm.columns, algorithm.history.T, strict=True)),
            checks=training.checks(),
            findings=algorithm.findings,
            **training.record,
        )


def _record(state: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in state.items()})


def _body(reply: Message) -> bytes:
    try:
        return Envelope.from_content(reply.content).body
    except Refusal:
        return b""
