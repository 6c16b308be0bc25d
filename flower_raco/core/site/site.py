"""A site's two acts: enrolling in a plan, and releasing one of its rounds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from flower_raco.core.base.arrays import Ints
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.ledger import Ledger, Turn
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site.policy import Policy
from flower_raco.core.site.protocol import (
    Enrolment,
    Envelope,
    Invitation,
    Round,
    Terms,
    read_broadcast,
)
from flower_raco.core.site.summation import Calculator, Store, matching_model
from flower_raco.core.statistics.broadcast import Broadcast


@dataclass(eq=False)
class Site:
    """One site, which answers a coordinator under its operator's policy and its ledger."""

    name: str
    policy: Policy
    ledger: Ledger
    store: Store
    key: MaskKey
    own_model: Callable[[Plan], Model]
    """Builds the model that the site itself names. A plan can only be compared with it."""
    seed: int | None = None
    """A seed for samples and noise, which makes them not private. Only simulated sites have one."""
    on_supernode: bool = False
    """Whether the site runs on a stock SuperNode, which the report then says."""

    def __post_init__(self) -> None:
        self._calculator = Calculator(self.name, self.store, self.own_model, self.seed)

    def enrol(self, message: Envelope) -> Envelope:
        """Agree to an invitation's plan if the policy and the budget allow it.

        Nothing is charged.
        """
        invitation = Invitation.from_bytes(message.header)
        training, plan = invitation.training, invitation.plan
        self.policy.require_allowed(plan, self.name)
        released = self.ledger.released(training, self.name, plan)
        if released is None:
            self.policy.require_small(plan, self.ledger.charged())
        terms = self._terms(training, plan)
        self._require_model(plan)
        nonce = self.ledger.enrol(training, self.name, plan)
        for abandoned in self.ledger.expire():
            self.store.discard(abandoned)
        has_fixed_coins = plan.set_aside and self.ledger.has_begun(training, self.name)
        if not released and not has_fixed_coins:
            self.store.prepare(training, plan)
            if self.ledger.released(training, self.name, plan) in (None, plan.rounds):
                self.store.discard(training)  # It expired or ended meanwhile.
        elif (released or 0) < plan.rounds:
            self._require_snapshot(training, plan)
        return Envelope(self._enrolment(nonce).to_bytes(), terms.to_bytes())

    def release(self, request: Envelope) -> Envelope:
        """Answer a round's request, or repeat the stored reply to the very same request.

        The noise follows from the plan in the ledger, and a reply leaves only once the ledger has
        recorded it.
        """
        asked = _asked(request.header)
        stored_plan, nonce = self.ledger.enrolment(asked.training, self.name)
        plan = _parsed(stored_plan)
        if asked.number > plan.rounds:
            raise Refusal(Code.UNPLANNED, f"the plan has no round {asked.number}")
        self.policy.require_allowed(plan, self.name)
        terms = self._roster_terms(asked.training, plan)
        self.policy.require_roster(asked, plan, self._enrolment(nonce), terms)

        digests, may_skip = (asked.roster_digest, request.digest), plan.min_sites is not None
        turn = Turn(asked.training, self.name, nonce, asked.number, *digests, may_skip)
        reply = self.ledger.repeat(turn)
        if reply is None:
            reply = self._answer(turn, plan, asked, request)
        if asked.number == plan.rounds:
            self._forget(asked.training, plan)
        return Envelope(body=reply)

    def _answer(self, turn: Turn, plan: Plan, asked: Round, request: Envelope) -> bytes:
        """Spend the round in the ledger, then compute, mask and record its reply.

        The request is checked before the round is spent, and records are touched only after.
        """
        broadcast, peers = read_broadcast(request.body, plan), self._peers(plan, asked)
        self._get_ready(asked, plan, broadcast)
        # The first round fixes the coins too, so that no other snapshot can answer a later one.
        coins = self.store.split_digest(asked.training, plan) if plan.set_aside else b""
        self.ledger.begin(replace(turn, roster=turn.roster + coins))
        ticks = self._noisy_sums(plan, asked, broadcast)
        if coins and coins != self.store.split_digest(asked.training, plan):
            raise Refusal(Code.SNAPSHOT, "the snapshot was replaced during the round")
        return self.ledger.record(turn, self._sealed(ticks, plan, asked, peers, request))

    def _terms(self, training: str, plan: Plan) -> Terms:
        return self._roster_terms(training, plan).model_copy(
            update={"on_supernode": self.on_supernode}
        )

    def _roster_terms(self, training: str, plan: Plan) -> Terms:
        return self.policy.terms(plan)

    def _require_model(self, plan: Plan) -> None:
        matching_model(self.own_model, plan)

    def _get_ready(self, asked: Round, plan: Plan, broadcast: Broadcast) -> None:
        self._require_snapshot(asked.training, plan)

    def _require_snapshot(self, training: str, plan: Plan) -> None:
        """Refuse to go on without the training's snapshot.

        The data may have changed since it was taken. To compare the two and say so would tell of
        the rows.
        """
        if not self.store.holds(training, plan):
            raise Refusal(Code.SNAPSHOT, "the snapshot is gone; restore it, or train anew")

    def _noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        return self._calculator.noisy_sums(plan, asked, broadcast)

    def _peers(self, plan: Plan, asked: Round) -> list[str]:
        """The keys with which to mask a reply."""
        peers = [entry.key for entry in self._partners(asked)] if plan.is_masked else []
        try:
            for peer in peers:
                self.key.shared_with(peer)
        except ValueError:
            raise Refusal(Code.ROSTER, "a peer's key is not a usable key") from None
        return peers

    def _partners(self, asked: Round) -> Iterable[Enrolment]:
        """The sites with which this one shares a mask: all the others that are present."""
        return (entry for entry in asked.present if entry.site != self.name)

    def _sealed(
        self, ticks: Ints, plan: Plan, asked: Round, peers: list[str], request: Envelope
    ) -> bytes:
        """Mask the noisy sums, and return them as the reply's bytes.

        The masks depend on the plan and the whole request, so they cancel only if the peers were
        told the same. The request holds the training's id, the round, the roster, who has left, and
        the broadcast.
        """
        masked = self.key.mask(ticks, peers, plan.digest + request.digest)
        return masked.astype("<i8", copy=False).tobytes()

    def _forget(self, training: str, plan: Plan) -> None:
        self._calculator.forget()
        self.store.discard(training)

    def _enrolment(self, nonce: str) -> Enrolment:
        seeded = self.seed is not None
        return Enrolment(site=self.name, key=self.key.public, nonce=nonce, seeded=seeded)


@lru_cache(maxsize=4)
def _parsed(plan: str) -> Plan:
    return Plan.from_text(plan)


@lru_cache(maxsize=1)
def _asked(header: bytes) -> Round:
    """Parse a round's header, once for all the simulated sites.

    They all get the same bytes, with a roster as long as they are many.
    """
    return Round.from_bytes(header)
