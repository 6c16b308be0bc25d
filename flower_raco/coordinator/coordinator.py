"""The base Flower strategy of training runs and queries: it enrols sites and sums their replies."""

import logging
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flower_raco.analysis import Analysis, split_parts
from flower_raco.assessment.results import Json
from flower_raco.budget import Stages
from flower_raco.coordinator.checkpoint import RunManifest, different_job_error, read_checkpoint
from flower_raco.coordinator.rounds import Rounds, noisy_total
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.shared_folder import SharedFolder, shared_with_sites
from flower_raco.coordinator.sites import Sites, count_nodes
from flower_raco.coordinator.waiting import Stalled, Waiting
from flower_raco.core.base.arrays import Body
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.site.protocol import RELEASE, Envelope, Invitation
from flower_raco.job.job import Federation, Job
from flower_raco.job.planning import make_plan
from flower_raco.options import OnRound, Progress
from flower_raco.report.build import RunSummary
from flower_raco.report.costs import EarlierRun
from flower_raco.report.simulated_split import SimulatedSplit
from flower_raco.run.folder import RunFolder
from flower_raco.run.warm_start import RunSource, WarmStart
from flower_raco.transport.in_process import message_to

log = logging.getLogger("flower_raco")


class Outcome(Protocol):
    """The result of all the rounds with the sites, such as a trained model or a query's answer."""

    def save(self, out: RunFolder) -> None:
        """Write the result's files.

        Args:
            out: The run's folder, which the caller has locked with `RunFolder.claimed`.
        """


Found = TypeVar("Found", bound=Outcome)
_Invited = tuple[str, ...] | int
"""The names of the sites to invite, or their number. Without any, the job or the grid decides."""


class Coordinator(Strategy, Generic[Found]):
    """The Flower strategy that runs the planned rounds of a training run or a query.

    A subclass sets `job`, and `stages` if it asks the sites for other statistics than the job's
    strategy does. It implements `_analysis`, which returns the object that receives each round's
    noisy sum of the sites' replies, and `_outcome`, which builds the result.
    """

    job: Job
    """The job to run."""
    stages: Stages | None = None
    """A function that divides the privacy budget among rounds, or None for the job's own."""
    split: SimulatedSplit | None = None
    """What the report must say of how one table was split over simulated sites, if anything."""
    _trials: tuple[str, ...] = ()
    """The labels of the models being compared, or the query's name. They must match on resuming."""
    _start: WarmStart | None = None

    def start_from(self, source: RunSource) -> WarmStart:
        """Start from an earlier run's model. Only the training of a single model supports this.

        Args:
            source: An earlier run, or its folder.

        Returns:
            The warm start, in a subclass that supports it.

        Raises:
            UserError: Always, unless a subclass overrides this method.
        """
        raise UserError("frontier, tune and queries cannot have a warm start; leave out --from")

    def continue_run(self, folder: RunFolder) -> None:
        """Replace `job` by the job that a stopped run has stored.

        Args:
            folder: The run's folder. If it has no checkpoint, nothing changes.

        Raises:
            UserError: If the stopped run has a different job, warm start, list of models to
                compare, or query.
        """
        if folder.checkpoint.exists():
            manifest, _ = read_checkpoint(folder.checkpoint)
            manifest.require_warm_start(folder.path, self._origin)
            if manifest.trials != self._trials:
                raise different_job_error(folder.path)
            self._use_job(manifest.job_to_resume(folder.path, self.job))

    def _use_job(self, job: Job) -> None:
        """Switch to a stopped run's job. A subclass also updates what it derived from the job."""
        self.job = job

    @property
    def _origin(self) -> EarlierRun | None:
        """The report's description of the warm start, if there is one."""
        return self._start.origin if self._start else None

    @abstractmethod
    def _analysis(self, schedule: RoundSchedule) -> Analysis:
        """Return a new training run or query, to receive each round's sum of the sites' replies."""

    @abstractmethod
    def _outcome(self) -> Found:
        """Return the result, once the rounds are over."""

    def _round_metrics(self, round_number: int) -> MetricRecord | None:
        """Return the estimates of the round that has just been answered, if it has any."""
        return None

    def _final_metrics(self, outcome: Found) -> MetricRecord | None:
        """Return the estimates of the result's private evaluation, if it has any."""
        return None

    @property
    def _run_summary(self) -> RunSummary:
        """The facts about the finished rounds that go into a report."""
        return self._rounds.run_summary._replace(split=self.split)

    def _arrays(self) -> ArrayRecord:
        """Return the current model, for Flower's hooks. It is empty unless a model is trained."""
        return ArrayRecord()

    def _arrays_for_hooks(self) -> ArrayRecord:
        """Return the model if a subclass's own hook would see it. A large one is slow to copy."""
        hooks = "configure_train", "aggregate_train"
        is_seen = any(getattr(type(self), hook) is not getattr(Coordinator, hook) for hook in hooks)
        return self._arrays() if is_seen else ArrayRecord()

    @cached_property
    def _model(self) -> Model:
        return self.job.model.build(self.job.data)

    def _prepare(self) -> None:
        """Build the model and check the job, so that errors appear before any site is invited."""
        self._model = self.job.model.build(self.job.data)  # An earlier run may have changed it.

    def run(
        self,
        grid: Grid,
        waiting: Waiting,
        folder: RunFolder | None,
        sites: Sequence[str] | int = (),
        seed: int | None = None,
        progress: Progress | None = None,
        on_round: OnRound | None = None,
    ) -> Found:
        """Run the plan, or resume it if the folder has a checkpoint.

        Each request is checkpointed before it is sent. A resumed run repeats that request exactly,
        and the sites repeat their stored replies, so resuming costs no privacy.

        Args:
            grid: The Flower grid that connects to the sites.
            waiting: How long to wait for the sites.
            folder: A locked folder (see `RunFolder.claimed`) for the checkpoint and the result, or
                None to write nothing.
            sites: The names of the sites to invite or their number, in place of the job's.
            seed: Fixes the noise that the coordinator adds, which makes the run not private.
            progress: Called with the numbers of finished rounds and of all rounds.
            on_round: Called with a round's number and its estimates, once they are checkpointed.

        Returns:
            The subclass's result, such as a trained run.

        Raises:
            UserError: If the job is invalid, or a site that is needed declines or stays silent.
        """
        if on_round is not None and not callable(on_round):
            raise UserError("on_round must be a function of a round's number and its metrics")
        self._seed, invited = seed, _checked_sites(sites)
        if folder:
            self.continue_run(folder)
        self._prepare()
        with shared_with_sites(grid, folder) as shared:
            if folder and folder.checkpoint.exists():
                self._rounds = self._resume(grid, waiting, invited, folder, shared)
            else:
                self._rounds = self._begin(grid, waiting, invited, shared)
            self._rounds.seeded |= seed is not None
            self.summary()
            if shared:
                self._read_notes(shared)
            self._run_rounds(grid, folder, progress, on_round)
        outcome = self._outcome()
        if on_round and (metrics := self._final_metrics(outcome)):
            on_round(self._rounds.schedule.passed, metrics)
        if folder:
            outcome.save(folder)
        return outcome

    def _read_notes(self, shared: SharedFolder) -> None:
        """Log what the sites of a Flower simulation found in the tables, and note their split."""
        notes = shared.notes
        self._note_split(notes.split or self.split)
        for warning in notes.warnings:
            log.warning("%s", warning)

    def _note_split(self, split: SimulatedSplit | None) -> None:
        """Keep how one table was split over simulated sites. A subclass may refuse the split."""
        self.split = split

    def _run_rounds(
        self,
        grid: Grid,
        folder: RunFolder | None,
        progress: Progress | None,
        on_round: OnRound | None,
    ) -> None:
        """Ask the enrolled sites for each remaining round. A callback runs after the checkpoint."""
        rounds, schedule = self._rounds, self._rounds.schedule
        self._latest_arrays = self._arrays_for_hooks()
        number, metrics = 0, None
        while True:
            if folder:
                rounds.save(folder.checkpoint)
            if on_round and metrics:
                on_round(number, metrics)
            if progress:
                progress(schedule.passed, schedule.plan.rounds)
            if schedule.is_over:
                return
            number, metrics = schedule.number, None
            messages = self.configure_train(number, self._latest_arrays, ConfigRecord(), grid)
            try:
                replies = self._sites.collect(messages, schedule.may_lose)
            except Stalled as stalled:
                rounds.give_up(stalled.sites)
            else:
                arrays, metrics = self.aggregate_train(number, replies)
                self._latest_arrays = arrays or self._arrays_for_hooks()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the current round's request, as one message for each remaining site.

        Args:
            server_round: Ignored, since the round schedule knows the round.
            arrays: Ignored, since the training algorithm holds the model.
            config: Ignored, since the plan fixes everything that the sites are sent.
            grid: The Flower grid that will carry the messages.
        """
        request, sites = self._rounds.request(), self._rounds.schedule.present
        return [message_to(self._sites.nodes[site], RELEASE, request, grid) for site in sites]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Add up the sites' replies, and pass the noisy sum to the training run or query.

        Args:
            server_round: The round's number, counting from 1.
            replies: One reply from each remaining site, in the run's fixed order of sites.

        Returns:
            The updated model, and any estimates of a training step. The model is left out unless a
            subclass overrides this method or `configure_train`, since nothing else would see it.

        Raises:
            UserError: If a reply has the wrong length, or the sum is too large to come from honest
                replies.
        """
        schedule = self._rounds.schedule
        bodies = dict(zip(schedule.present, map(_body, replies), strict=True))
        randomness = Randomness.for_use(self._seed, "server", server_round)
        total = noisy_total(bodies, schedule.plan, schedule.release, randomness)
        self._rounds.advance(split_parts(total, schedule.plan, schedule.release))
        return self._arrays_for_hooks(), self._round_metrics(server_round)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return no messages, since sites evaluate a model only in the plan's private rounds.

        Args:
            server_round: Ignored.
            arrays: Ignored.
            config: Ignored.
            grid: Ignored.
        """
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """Do nothing, since `configure_evaluate` asks the sites for nothing.

        Args:
            server_round: Ignored.
            replies: Ignored.
        """

    def summary(self) -> None:
        """Log the strategy's name, with the job's epsilon, delta and trust mode."""
        privacy = self.job.privacy
        guarantee = f"epsilon {privacy.epsilon:g}, delta {privacy.delta:g}, trust {privacy.trust}"
        log.info("%s with %s", type(self).__name__, guarantee)

    def _new_rounds(self, manifest: RunManifest) -> Rounds:
        """Return the state of a run before its first round."""
        schedule = RoundSchedule(manifest.plan, manifest.sites)
        return Rounds(manifest, schedule, self._analysis(schedule))

    def _begin(
        self, grid: Grid, waiting: Waiting, sites: _Invited, shared: SharedFolder | None
    ) -> Rounds:
        """Plan a new run, give it an id and enrol the sites. No privacy budget is spent yet."""
        job, training = self.job, secrets.token_hex(16)
        invited = sites or job.federation.count or count_nodes(grid, waiting)
        plan = make_plan(job, invited, self._model, self.stages)
        self._sites = Sites(grid, Invitation(training=training, plan=plan), waiting, shared=shared)
        roster = self._sites.enrol()
        fixed: Json = {"job": job, "plan": plan, "trials": self._trials, "start": self._origin}
        manifest = RunManifest(training=training, roster=roster, **fixed)
        rounds = self._new_rounds(manifest)
        rounds.held_back = self._sites.held_back
        rounds.note_supernodes(self._sites.supernodes)
        return rounds

    def _resume(
        self,
        grid: Grid,
        waiting: Waiting,
        sites: _Invited,
        folder: RunFolder,
        shared: SharedFolder | None,
    ) -> Rounds:
        """Restore a stopped run's id, plan and pending request, at no new privacy cost."""
        manifest, state = read_checkpoint(folder.checkpoint)
        manifest.require_sites(folder.path, sites)
        if manifest.plan.network != self._model.signature:
            raise different_job_error(folder.path)
        rounds = self._new_rounds(manifest)
        rounds.restore(state)
        if not rounds.schedule.is_over:
            invitation = Invitation(training=manifest.training, plan=manifest.plan)
            left, held_back = set(rounds.schedule.left), rounds.held_back
            self._sites = Sites(grid, invitation, waiting, manifest.roster, left, held_back, shared)
            try:
                self._sites.enrol(rounds.schedule.may_lose)
                rounds.exchanges += 1
            except Stalled as stalled:
                rounds.give_up(stalled.sites)
            rounds.note_supernodes(self._sites.supernodes)
        return rounds


def _checked_sites(sites: Sequence[str] | int | None) -> _Invited:
    """Return the sites that a caller gave, once checked as a job's `federation.sites` is."""
    if isinstance(sites, Iterable) and not isinstance(sites, str):
        sites = tuple(sites) or None
    return Federation.checked({"sites": sites}, "the strategy").sites or ()


def _body(reply: Message) -> Body:
    """Return a reply's payload, or empty bytes if it is malformed, which `noisy_total` refuses."""
    try:
        return Envelope.from_content(reply.content).body
    except Refusal:
        return b""
