"""A serving site: one long-lived process that answers only approved plans, at fixed deadlines.

The threats are those that a stock SuperNode leaves open: the coordinator chooses the code that runs
there, and it can time the replies. `flower-raco site serve` runs only this package and the
operator's own code, and keeps to three rules:

- Plans and records come only from the operator's `Approvals`.
- Records are loaded only in a `Worker`, and never in this process.
- Anything whose duration depends on the records happens inside `Service.deadline`.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site.approvals import Approval, Approvals
from flower_raco.core.site.client_app import answer, log_fault
from flower_raco.core.site.deadlines import allows_whitening, fixed_duration
from flower_raco.core.site.protocol import Envelope, Invitation, Round, Terms
from flower_raco.core.site.site import Site
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import SummationKey
from flower_raco.core.site.worker import Worker
from flower_raco.core.statistics.broadcast import Broadcast

log = logging.getLogger("flower_raco.site")

_IMPORT_SECONDS = 30.0
"""How long a new worker process may take to import its libraries, even from a slow disk."""
_NETWORK_SECONDS = 300.0
"""How long a new worker process may take to build and validate a network. No record affects it."""


@dataclass
class Service:
    """Answers a coordinator's messages, one at a time.

    The site file is read again for each message, so the operator's edits take effect at once.
    """

    path: Path
    """The site file."""
    before_silence: Callable[[float], None] = lambda seconds: None
    """Called with the expected seconds before any long work, to keep the connection alive."""
    make_worker: Callable[[Approval, SiteFile], Worker] = Worker
    """Starts the worker process that holds an approval's records and computes on them."""
    worker: Worker | None = field(default=None, init=False)
    """The process that holds records. There is only one, so a coordinator cannot fill memory."""
    _overruns: Counter[str] = field(default_factory=Counter, init=False)
    """The number of missed deadlines (overruns), by the approval's name.

    They are counted here as well as on disk, because a withdrawn approval has no files any more but
    may still have a worker to stop.
    """

    def __call__(self, message: Message) -> Message:
        """Return the reply to a message. Any error becomes a refusal with a fixed code."""
        context = Context(message.metadata.run_id, 0, {"site": str(self.path)}, RecordDict(), {})
        return answer(self._open_site, _log_error, message, context)

    @contextmanager
    def deadline(self, approval: Approval, usual: float) -> Iterator[None]:
        """Make a `with` block take a fixed time. Overrunning doubles the approval's deadlines.

        Anything whose duration depends on the records must happen inside such a block.

        Args:
            approval: The approval whose records the block works on.
            usual: The deadline in seconds, before any doubling for overruns.
        """

        def on_overrun() -> None:
            log.warning("overran a deadline of %.3g s, a leak the coordinator can see", seconds)
            self._overruns[approval.name] += 1
            approval.count_overrun()

        seconds = self.after_overruns(approval, usual)
        self.before_silence(seconds)
        with fixed_duration(seconds, on_overrun):
            yield

    def after_overruns(self, approval: Approval, usual: float) -> float:
        """Return a deadline, doubled once for each deadline missed so far under an approval.

        Args:
            approval: The approval whose overruns count.
            usual: The deadline in seconds, as it was approved.
        """
        if not approval.is_withdrawn:
            self._overruns |= Counter({approval.name: approval.use.overruns})
        return math.ldexp(usual, self._overruns[approval.name])

    def worker_for(self, approval: Approval, file: SiteFile) -> Worker:
        """Return the worker process that computes on an approval's records.

        The current worker is replaced if it has died, or was started for another approval or other
        settings.

        Args:
            approval: The approval whose records the worker will hold.
            file: The site file as it is now.
        """
        if not (self.worker and self.worker.serves(approval, file)):
            self._stop_worker()
            start = _NETWORK_SECONDS if approval.grant.plan.family.uses_torch else _IMPORT_SECONDS
            # The warm-up is a few rounds on one row. One deadline allows for four on a full table.
            self.before_silence(start + max(approval.grant.deadlines.rounds.values()))
            self.worker = self.make_worker(approval, file)
        return self.worker

    def tidy(self, approval: Approval) -> None:
        """Delete an approval's unneeded files in a fixed time, which hides the size of its records.

        Args:
            approval: An approval that may be replaced or used up.
        """
        with self.deadline(approval, approval.grant.deadlines.snapshot):
            approval.tidy()

    def delete_needless_snapshots(self) -> None:
        """Delete the snapshots (stored copies of the records) that no run can use any more.

        A process that is killed while it replaces an approval or finishes a run may leave one.
        """
        for approval in Approvals(SiteFile.load(self.path).serve.approvals).all():
            if approval.has_needless_snapshot:
                self.tidy(approval)

    def _stop_worker(self) -> None:
        """Stop the worker process. If it holds records, take a fixed time, to hide their number."""
        if self.worker and self.worker.loaded:
            with self.deadline(self.worker.approval, self.worker.approval.grant.deadlines.snapshot):
                self.worker.stop()
        elif self.worker:
            self.worker.stop()
        self.worker = None

    @contextmanager
    def _open_site(self, context: Context) -> Iterator[Site]:
        """Yield the site for one message. First stop a worker whose approval was withdrawn."""
        file = SiteFile.load(self.path)
        if self.worker and self.worker.approval.is_withdrawn:
            self._stop_worker()
        with closing(file.open_ledger()) as ledger:
            yield _ServingSite(self, file, ledger)


def _log_error(context: Context, error: Exception) -> None:
    """Log why a message was declined. Anything unexpected is logged with its traceback."""
    if isinstance(error, UserError):
        log.warning("declined: %s", error)
    else:
        log.error("failed with %r; the site's log has the traceback", error)
        log_fault(context, error)


class _ServingSite(Site):
    """A site that answers only plans that its operator approved, computing in a worker process.

    An instance handles one message, so its attributes all refer to that message's run.
    """

    store: Approvals
    _approval: Approval
    _worker: Worker

    def __init__(self, service: Service, file: SiteFile, ledger: Ledger) -> None:
        approvals = Approvals(file.serve.approvals)
        super().__init__(file.name, file, ledger, approvals, file.open_key(), _no_model)
        self._service, self._file = service, file

    def enrol(self, message: Envelope) -> Envelope:
        invitation = Invitation.from_bytes(message.header)
        self._choose_key(invitation.training)
        reply = super().enrol(message)
        names = invitation.training[:12], invitation.plan.short_id, self._approval.name
        log.info("enrolled in training %s, with plan %s under approval %s", *names)
        return reply

    def release(self, request: Envelope) -> Envelope:
        asked = Round.from_bytes(request.header)
        self._choose_key(asked.training)
        reply = super().release(request)
        without = f", without {', '.join(asked.left)}" if asked.left else ""
        log.info("answered round %d of training %s%s", asked.number, asked.training[:12], without)
        return reply

    def _choose_key(self, training: str) -> None:
        """Mask with the key kept for `site serve`, unless there is none or the run predates it."""
        approval = self.store.of_training(training)
        began_without = approval is not None and training not in approval.use.with_serving_key
        self._serving_key = None if began_without else self._file.open_serving_key()
        self.key = self._serving_key or self.key

    def _find_approval(self, training: str, plan: Plan) -> None:
        """Find the run's approval, and refuse a run that did not begin under that approval.

        A new approval has a new copy of the site's records, which a run must not switch to halfway.
        """
        self._approval = self.store.for_training(training, plan)
        if self.ledger.has_begun(training, self.name) and training not in self._approval.use.begun:
            detail = f"run {training[:12]} began on a SuperNode or a withdrawn approval; start anew"
            raise Refusal(Code.SNAPSHOT, detail)

    def _enrolment_terms(self, training: str, plan: Plan) -> Terms:
        """Refuse an unapproved plan, or return the site's `Terms` with its longest reply time."""
        self._find_approval(training, plan)
        usual = self._approval.grant.deadlines.longest
        longest = self._service.after_overruns(self._approval, usual)
        return super()._enrolment_terms(training, plan).model_copy(update={"deadline": longest})

    def _roster_terms(self, training: str, plan: Plan) -> Terms:
        """Return what the site requires of its peers in the run's next round.

        Peers on stock SuperNodes count as colluders, until the first round has fixed the list of
        sites.
        """
        if self.ledger.has_begun(training, self.name):
            return self.policy.terms(plan)
        return self.policy.serving_terms(plan)

    def _require_model(self, plan: Plan) -> None:
        """Start the approval's worker process if need be. It refuses a model unlike the plan's."""
        self._worker = self._service.worker_for(self._approval, self._file)

    def _prepare_round(self, asked: Round, plan: Plan, broadcast: Broadcast) -> None:
        """Check the round against the approval. In a run's first round, use up one approved run."""
        self._find_approval(asked.training, plan)
        if broadcast.basis is not None and not allows_whitening(plan):
            raise Refusal(Code.MALFORMED, "the whitening matrix 'basis' does not fit the plan")
        super()._prepare_round(asked, plan, broadcast)
        self._require_model(plan)
        if asked.training not in self._approval.use.begun:
            self.ledger.quote(plan)  # A run that the budget refuses must not use up the approval.
            if not self._approval.begin(asked.training, self._serving_key is not None):
                # The operator has just replaced the approval, and that command may have kept the
                # snapshot for this run. Delete it, and try again under the new approval.
                self._service.tidy(self._approval)
                self._prepare_round(asked, plan, broadcast)

    def _noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Get the round's noisy sums from the worker process, and return only at the deadline."""
        release, deadlines = plan.release_in(asked.number), self._approval.grant.deadlines
        seconds = deadlines.rounds[release.name]
        if SummationKey.of(plan, asked) not in self._worker.loaded:
            seconds += deadlines.snapshot
        with self._service.deadline(self._approval, seconds):
            return self._worker.noisy_sums(plan, asked, broadcast)

    def _finish(self, training: str) -> None:
        """Stop the run's worker process and record the run as finished, taking a fixed time."""
        approval, worker = self.store.of_training(training), self._service.worker
        if approval and training not in approval.use.finished:
            with self._service.deadline(approval, approval.grant.deadlines.snapshot):
                if worker and worker.approval.name == approval.name:
                    worker.stop()
                approval.finish(training)
            log.info("finished training %s", training[:12])


def _no_model(plan: Plan) -> Model:
    """Fail, because a serving site builds its model only in the worker."""
    raise RuntimeError("a serving site must build its model in the worker process")
