"""A site in one long-lived process, which answers only approved plans, and each by a deadline."""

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
from flower_raco.core.site.deadlines import lasting, takes_a_basis
from flower_raco.core.site.protocol import Envelope, Invitation, Round, Terms
from flower_raco.core.site.site import Site
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import SummationKey
from flower_raco.core.site.worker import Worker
from flower_raco.core.statistics.broadcast import Broadcast

log = logging.getLogger("flower_raco.site")

_IMPORT_SECONDS = 30.0
"""How long a new worker may take to import its libraries, also from a slow disk."""
_VETTING_SECONDS = 300.0
"""How long building and vetting a large network may take. No record has a part in that."""


@dataclass
class Service:
    """Answers messages one at a time. The site file is read anew for each, so edits take effect."""

    path: Path
    before_silence: Callable[[float], None] = lambda seconds: None
    """Called with the number of seconds for which the process is about to be busy."""
    worker: Worker | None = field(default=None, init=False)
    _last_refusal: str = field(default="", init=False)
    _overruns: Counter[str] = field(default_factory=Counter, init=False)
    """The number of overruns, by approval's name.

    A withdrawn approval has no file to keep them, and may still have a worker.
    """

    def __call__(self, message: Message) -> Message:
        context = Context(message.metadata.run_id, 0, {"site": str(self.path)}, RecordDict(), {})
        reply = answer(self._open_site, self._note_fault, message, context)
        if reply.has_content():
            self._last_refusal = ""
        return reply

    def delete_needless_snapshots(self) -> None:
        """Delete the snapshots that no training can use any more.

        A process that is killed while it replaces an approval or finishes a run may leave one.
        """
        for approval in Approvals(SiteFile.load(self.path).serve.approvals).all():
            if approval.has_needless_snapshot:
                self.tidy(approval)

    def tidy(self, approval: Approval) -> None:
        """Delete what no training can use of an approval, within a deadline."""
        with self.deadline(approval, approval.grant.deadlines.snapshot):
            approval.tidy()

    def worker_for(self, approval: Approval, file: SiteFile) -> Worker:
        """The approval's worker, started in place of any other.

        There is one at a time, so that a coordinator cannot fill the memory with them.
        """
        if not (self.worker and self.worker.serves(approval, file)):
            self._dismiss_worker()
            building = (
                _VETTING_SECONDS if approval.grant.plan.family.uses_torch else _IMPORT_SECONDS
            )
            # The warm-up is a few rounds on one row, and a deadline allows for four on all rows.
            self.before_silence(building + max(approval.grant.deadlines.rounds.values()))
            self.worker = Worker(approval, file)
        return self.worker

    def stretched(self, approval: Approval, usual: float) -> float:
        """A deadline, doubled for each of the approval's overruns so far."""
        if not approval.is_withdrawn:
            self._overruns |= Counter({approval.name: approval.use.overruns})
        return math.ldexp(usual, self._overruns[approval.name])

    @contextmanager
    def deadline(self, approval: Approval, usual: float) -> Iterator[None]:
        """Make the block last until its deadline, and count any overrun against the approval.

        Whatever takes a time that depends on the records must happen within this.
        """

        def on_overrun() -> None:
            log.warning("overran a deadline of %.3g s, which the coordinator can see", seconds)
            self._overruns[approval.name] += 1
            approval.count_overrun()

        seconds = self.stretched(approval, usual)
        self.before_silence(seconds)
        with lasting(seconds, on_overrun):
            yield

    def _dismiss_worker(self) -> None:
        """Stop the worker, within a deadline if it holds records."""
        if (worker := self.worker) and worker.loaded:
            with self.deadline(worker.approval, worker.approval.grant.deadlines.snapshot):
                worker.stop()
        elif worker:
            worker.stop()
        self.worker = None

    @contextmanager
    def _open_site(self, context: Context) -> Iterator[Site]:
        file = SiteFile.load(self.path)
        if self.worker and self.worker.approval.is_withdrawn:
            self._dismiss_worker()
        with closing(file.open_ledger()) as ledger:
            yield _ServingSite(self, file, ledger)

    def _note_fault(self, context: Context, error: Exception) -> None:
        """Log an error, but not the same refusal twice running.

        A coordinator asks again and again while it waits for an approval.
        """
        if not isinstance(error, UserError):
            log.error("failed with %r; the site's log has the traceback", error)
            log_fault(context, error)
        elif str(error) != self._last_refusal:
            log.warning("declined: %s", error)
        self._last_refusal = str(error)


class _ServingSite(Site):
    """A site that takes its plans and records from approvals, and leaves the sums to a worker."""

    store: Approvals
    _approval: Approval
    _worker: Worker
    _has_serving_key: bool
    """These three are those of the message at hand."""

    def __init__(self, service: Service, file: SiteFile, ledger: Ledger) -> None:
        approvals, own_model = Approvals(file.serve.approvals), _only_in_a_worker
        super().__init__(file.name, file, ledger, approvals, file.open_key(), own_model)
        self._service, self._file = service, file

    def enrol(self, message: Envelope) -> Envelope:
        invitation = Invitation.from_bytes(message.header)
        self._choose_key(invitation.training)
        reply = super().enrol(message)
        names = invitation.training[:12], invitation.plan.label, self._approval.name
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
        """Use the serving key, unless the site has none or the training began without one."""
        approval = self.store.of_training(training)
        began_without = approval is not None and training not in approval.use.with_serving_key
        serving_key = None if began_without else self._file.open_serving_key()
        self.key, self._has_serving_key = serving_key or self.key, serving_key is not None

    def _roster_terms(self, training: str, plan: Plan) -> Terms:
        """Count the peers that do not serve, up to the round that fixes the roster and charges."""
        if self.ledger.has_begun(training, self.name):
            return self.policy.terms(plan)
        return self.policy.serving_terms(plan)

    def _terms(self, training: str, plan: Plan) -> Terms:
        self._find_approval(training, plan)
        longest = self._service.stretched(self._approval, self._approval.grant.deadlines.longest)
        return super()._terms(training, plan).model_copy(update={"deadline": longest})

    def _require_model(self, plan: Plan) -> None:
        self._worker = self._service.worker_for(self._approval, self._file)

    def _get_ready(self, asked: Round, plan: Plan, broadcast: Broadcast) -> None:
        self._find_approval(asked.training, plan)
        if broadcast.basis is not None and not takes_a_basis(plan):
            raise Refusal(Code.MALFORMED, "the broadcast's 'basis' does not fit the plan")
        super()._get_ready(asked, plan, broadcast)
        self._require_model(plan)
        if asked.training not in self._approval.use.begun:
            self.ledger.quote(plan)  # A run that the budget refuses is not counted.
            if not self._approval.begin(asked.training, self._has_serving_key):
                # The operator replaced the approval meanwhile, and may have seen this run in it.
                self._service.tidy(self._approval)
                self._get_ready(asked, plan, broadcast)

    def _noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Have the worker compute the round, and return only when its deadline has passed."""
        release, deadlines = plan.release_in(asked.number), self._approval.grant.deadlines
        seconds = deadlines.rounds[release.name]
        if SummationKey.of(plan, asked) not in self._worker.loaded:
            seconds += deadlines.snapshot
        with self._service.deadline(self._approval, seconds):
            return self._worker.noisy_sums(plan, asked, broadcast)

    def _forget(self, training: str, plan: Plan) -> None:
        """Stop a finished training's worker and close its run, within a deadline."""
        approval, worker = self.store.of_training(training), self._service.worker
        if approval and training not in approval.use.finished:
            with self._service.deadline(approval, approval.grant.deadlines.snapshot):
                if worker and worker.approval.name == approval.name:
                    worker.stop()
                approval.finish(training)
            log.info("finished training %s", training[:12])

    def _find_approval(self, training: str, plan: Plan) -> None:
        """Find the training's approval, and refuse a training that began outside it.

        A new approval has new records, on which a training that has begun cannot go on.
        """
        self._approval = self.store.for_training(training, plan)
        has_begun = self.ledger.has_begun(training, self.name)
        if has_begun and training not in self._approval.use.begun:
            detail = f"training {training[:12]} began on a SuperNode, or under a withdrawn approval"
            raise Refusal(Code.SNAPSHOT, detail)


def _only_in_a_worker(plan: Plan) -> Model:
    raise RuntimeError("the process that reads messages builds no model")
