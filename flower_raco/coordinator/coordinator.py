"""Takes any plan through its rounds on a Flower grid: enrol, request, sum and checkpoint."""

import logging
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flower_raco.analysis import Analysis
from flower_raco.assessment.results import Json
from flower_raco.budget import Stages
from flower_raco.coordinator.checkpoint import RunManifest, another_job, read_checkpoint
from flower_raco.coordinator.rounds import Rounds, noisy_total
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.sites import Sites, count_nodes
from flower_raco.coordinator.waiting import Stalled, Waiting
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.site.protocol import RELEASE, Envelope, Invitation
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.options import Progress
from flower_raco.report.costs import EarlierRun
from flower_raco.run.folder import RunFolder
from flower_raco.run.warm_start import RunSource, WarmStart
from flower_raco.transport.messages import message_to

log = logging.getLogger("flower_raco")


class Outcome(Protocol):
    """What a plan's rounds leave: a trained run, or a query's answer."""

    def save(self, out: RunFolder) -> None: ...


Found = TypeVar("Found", bound=Outcome)


class Coordinator(Strategy, Generic[Found]):
    """The Flower strategy that takes a plan through its rounds.

    A subclass says which plan it runs, which analysis uses the totals, and what comes of it.
    """

    job: Job
    stages: Stages | None = None
    """How the budget is divided, if not as the job's strategy would."""
    _trials: tuple[str, ...] = ()
    """The trials' labels or the query's name, which must be the same when a run is resumed."""
    _start: WarmStart | None = None

    def start_from(self, source: RunSource) -> WarmStart:
        """Have the next run start from an earlier one's weights and prices."""
        raise UserError("only a single training can start from an earlier run")

    def continue_run(self, folder: RunFolder) -> None:
        """Take over the job of a stopped run, or refuse if that run is of another job or start.

        Args:
            folder: The run's folder. If it has no checkpoint, nothing changes.
        """
        if folder.checkpoint.exists():
            manifest, _ = read_checkpoint(folder.checkpoint)
            manifest.require_start(folder.path, self._origin)
            if manifest.trials != self._trials:
                raise another_job(folder.path)
            self._use_job(manifest.job_to_resume(folder.path, self.job))

    def _use_job(self, job: Job) -> None:
        self.job = job

    @property
    def _origin(self) -> EarlierRun | None:
        return self._start.origin if self._start else None

    @abstractmethod
    def _analysis(self, schedule: RoundSchedule) -> Analysis: ...

    @abstractmethod
    def _outcome(self) -> Found:
        """What the analysis has found, once the rounds are over."""

    def _arrays(self) -> ArrayRecord:
        """The current model, for Flower's hooks. Only a training has one."""
        return ArrayRecord()

    @cached_property
    def _model(self) -> Model:
        return self.job.model.build(self.job.data)

    def _prepare(self) -> None:
        """Do whatever could fail on the job alone, before any site is invited."""
        self._model = self.job.model.build(self.job.data)  # An earlier run may have changed it.

    def run(
        self,
        grid: Grid,
        waiting: Waiting,
        folder: RunFolder | None,
        sites: Sequence[str] = (),
        seed: int | None = None,
        progress: Progress | None = None,
    ) -> Found:
        """Run the plan, or go on from the folder's checkpoint if it has one.

        `sites` names the sites in place of the job. `seed` fixes the noise that the server adds.

        With a folder, each request is checkpointed before it is sent, so resuming costs no privacy.
        """
        self._seed = seed
        if folder:
            self.continue_run(folder)
        self._prepare()
        if folder and folder.checkpoint.exists():
            rounds = self._rounds = self._resume(grid, waiting, tuple(sites), folder)
        else:
            rounds = self._rounds = self._begin(grid, waiting, tuple(sites))
        rounds.seeded |= seed is not None
        self.summary()
        schedule, self._latest = rounds.schedule, self._arrays()
        while True:
            if folder:
                rounds.save(folder.checkpoint)
            if progress:
                progress(schedule.passed, schedule.plan.rounds)
            if schedule.is_over:
                break
            messages = self.configure_train(schedule.number, self._latest, ConfigRecord(), grid)
            try:
                replies = self._sites.collect(messages, schedule.may_lose)
            except Stalled as stalled:
                rounds.give_up(stalled.sites)
            else:
                self._latest = self.aggregate_train(schedule.number, replies)[0] or self._arrays()
        outcome = self._outcome()
        if folder:
            outcome.save(folder)
        return outcome

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """The same request for every site, made from the analysis's own state."""
        request, sites = self._rounds.request(), self._rounds.schedule.present
        return [message_to(self._sites.nodes[site], RELEASE, request, grid) for site in sites]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Add up the sites' replies, in the roster's order, and give the analysis the total."""
        schedule = self._rounds.schedule
        bodies = dict(zip(schedule.present, map(_body, replies), strict=True))
        randomness = Randomness.for_use(self._seed, "server", server_round)
        total = noisy_total(bodies, schedule.plan, schedule.release, randomness)
        self._rounds.advance(noise.split(total, schedule.plan, schedule.release))
        return self._arrays(), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sites evaluate only through the plan's releases, so there is nothing more to ask."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """Do nothing, since `configure_evaluate` asks the sites for nothing."""

    def summary(self) -> None:
        privacy = self.job.privacy
        asked = f"epsilon {privacy.epsilon:g}, delta {privacy.delta:g}, trust {privacy.trust}"
        log.info("%s with %s", type(self).__name__, asked)

    def _rounds_of(self, manifest: RunManifest) -> Rounds:
        schedule = RoundSchedule(manifest.plan, manifest.sites)
        return Rounds(manifest, schedule, self._analysis(schedule))

    def _begin(self, grid: Grid, waiting: Waiting, sites: tuple[str, ...]) -> Rounds:
        """Fix the plan, and enrol the sites in it under a fresh id. Nothing is spent yet."""
        job, training = self.job, secrets.token_hex(16)
        invited = sites or job.federation.count or count_nodes(grid, waiting)
        plan = make_plan(job, invited, self._model, self.stages)
        self._sites = Sites(grid, Invitation(training=training, plan=plan), waiting)
        roster = self._sites.enrol()
        fixed: Json = {"trials": self._trials, "start": self._origin}
        manifest = RunManifest(training=training, job=job, plan=plan, roster=roster, **fixed)
        rounds = self._rounds_of(manifest)
        rounds.held_back = self._sites.held_back
        rounds.note_supernodes(self._sites.supernodes)
        return rounds

    def _resume(
        self, grid: Grid, waiting: Waiting, sites: tuple[str, ...], folder: RunFolder
    ) -> Rounds:
        """Restore a stopped run with its id, plan and pending request, so no site pays again."""
        manifest, state = read_checkpoint(folder.checkpoint)
        manifest.require_sites(folder.path, sites)
        if manifest.plan.network != self._model.signature:
            raise another_job(folder.path)
        rounds = self._rounds_of(manifest)
        rounds.restore(state)
        if not rounds.schedule.is_over:
            invitation = Invitation(training=manifest.training, plan=manifest.plan)
            left, held_back = set(rounds.schedule.left), rounds.held_back
            self._sites = Sites(grid, invitation, waiting, manifest.roster, left, held_back)
            try:
                self._sites.enrol(rounds.schedule.may_lose)
                rounds.exchanges += 1
            except Stalled as stalled:
                rounds.give_up(stalled.sites)
            rounds.note_supernodes(self._sites.supernodes)
        return rounds


def _body(reply: Message) -> bytes:
    try:
        return Envelope.from_content(reply.content).body
    except Refusal:
        return b""
