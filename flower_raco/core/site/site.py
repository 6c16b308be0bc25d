"""The two things that a site does for a coordinator: enrol in a run, and answer its rounds.

The threat is a coordinator that gets more than the privacy budget was charged for: a round outside
the plan, a second draw of the noise for one round, or a free try at a round that fails. The defence
is the order of the steps in `Site.release`, which must not change:

1. Check the request against the policy and the plan in the ledger.
2. If this very request has been answered before, send the stored reply again.
3. Mark the round as spent in the ledger, the site's record of its privacy budget. The first round
   charges the cost of the whole plan.
4. Only then compute on the records, and add the noise and the masks.
5. Store the reply in the ledger, and only then send it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from flower_raco.core.base.arrays import Body, Ints
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.ledger import Ledger, RoundRequest
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site import protocol
from flower_raco.core.site.policy import Policy, require_roster
from flower_raco.core.site.protocol import Enrolment, Envelope, Invitation, Round, Terms
from flower_raco.core.site.summation import Calculator, Store, matching_model
from flower_raco.core.statistics.broadcast import Broadcast

_parse_plan = lru_cache(maxsize=4)(Plan.from_text)
"""Parse a plan that the ledger stored. The cache saves parsing it again in every round."""
_parse_round = lru_cache(maxsize=1)(Round.from_bytes)
"""Parse a round's header, which lists every site. Simulated sites share the cached result."""


@dataclass(eq=False)
class Site:
    """One site, which answers a coordinator within its operator's policy and its budget."""

    name: str
    """The site's name, as jobs list it."""
    policy: Policy
    """The operator's rules for which plans and peers the site accepts."""
    ledger: Ledger
    """The record on disk of the site's runs, their privacy cost, and the replies sent."""
    store: Store
    """Where the site keeps its encoded records."""
    key: MaskKey
    """The secret key from which the site derives the masks on its replies."""
    own_model: Callable[[Plan], Model]
    """Builds the model from the site's own settings. A plan supplies no code, and must match it."""
    seed: int | None = None
    """A seed for samples and noise, which makes them not private. Only simulated sites have one."""
    on_supernode: bool = False
    """Whether the site runs on a stock SuperNode. The coordinator is told, for its report."""

    def __post_init__(self) -> None:
        self._calculator = Calculator(self.name, self.store, self.own_model, self.seed)

    def enrol(self, message: Envelope) -> Envelope:
        """Agree to a run if the site's rules and privacy budget allow it. No budget is spent yet.

        A coordinator that resumes a run sends its invitation again, and gets the same enrolment.

        Args:
            message: An envelope whose header is an `Invitation`.

        Returns:
            An envelope with the site's `Enrolment` as its header and its `Terms` as its body.

        Raises:
            Refusal: If the site will not or cannot take part.
        """
        invitation = Invitation.from_bytes(message.header)
        training, plan = invitation.training, invitation.plan
        self.policy.require_allowed(plan, self.name)
        released = self.ledger.released(training, self.name, plan)
        if released is None and self.policy.limits is not None:
            self.policy.limits.require_within(plan, self.ledger.charged())
        terms = self._enrolment_terms(training, plan)
        self._require_model(plan)
        nonce = self.ledger.enrol(training, self.name, plan)
        for abandoned in self.ledger.expire():
            self.store.discard(abandoned)
        # A new snapshot would draw a new evaluation split, but the first round fixes the split.
        has_fixed_split = plan.set_aside and self.ledger.has_begun(training, self.name)
        if not released and not has_fixed_split:
            self.store.prepare(training, plan)
            if self.ledger.released(training, self.name, plan) in (None, plan.rounds):
                self.store.discard(training)  # The run expired or ended during `prepare`.
        elif (released or 0) < plan.rounds:
            self._require_snapshot(training, plan)
        return Envelope(self._enrolment(nonce).to_bytes(), terms.to_bytes())

    def release(self, request: Envelope) -> Envelope:
        """Answer one round, or repeat the stored reply if this very request was answered before.

        The plan in the ledger decides the noise, and nothing in the request can weaken it.

        Args:
            request: An envelope with a `Round` as its header and a broadcast (the round's public
                state, such as the model's parameters) as its body.

        Returns:
            An envelope whose body is the round's noisy sums, masked if the plan uses masks.

        Raises:
            Refusal: If the policy, the plan or the ledger does not allow the round.
        """
        asked = _parse_round(request.header)
        stored_plan, nonce = self.ledger.enrolment(asked.training, self.name)
        plan = _parse_plan(stored_plan)
        if asked.number > plan.rounds:
            raise Refusal(Code.UNPLANNED, f"the plan has no round {asked.number}")
        self.policy.require_allowed(plan, self.name)
        terms = self._roster_terms(asked.training, plan)
        require_roster(asked, plan, self._enrolment(nonce), terms)

        digests, may_skip = (asked.roster_digest, request.digest), plan.min_sites is not None
        turn = RoundRequest(asked.training, self.name, nonce, asked.number, *digests, may_skip)
        reply = self.ledger.repeat(turn)
        if reply is None:
            reply = self._answer(turn, plan, asked, request)
        if asked.number == plan.rounds:
            self._finish(asked.training)
        return Envelope(body=reply)

    def _answer(self, turn: RoundRequest, plan: Plan, asked: Round, request: Envelope) -> Body:
        """Mark the round as spent in the privacy ledger, then compute, mask and store its reply.

        The request is checked before the round is spent, and the records are touched only after.
        """
        broadcast = protocol.read_broadcast(request.body, plan)
        peers = self._peer_keys(plan, asked)
        self._prepare_round(asked, plan, broadcast)
        # The first round fixes the evaluation split along with the roster. No other snapshot, with
        # its other split, can then answer a later round.
        split = self.store.split_digest(asked.training, plan) if plan.set_aside else b""
        self.ledger.begin(replace(turn, roster=turn.roster + split))
        sums = self._noisy_sums(plan, asked, broadcast)
        if split and split != self.store.split_digest(asked.training, plan):
            raise Refusal(Code.SNAPSHOT, "the run's stored records were replaced during the round")
        return self.ledger.record(turn, self._masked_reply(sums, plan, asked, peers, request))

    def _enrolment(self, nonce: str) -> Enrolment:
        """Return this site's entry in the run's list of sites, with its name and public key."""
        seeded = self.seed is not None
        return Enrolment(site=self.name, key=self.key.public, nonce=nonce, seeded=seeded)

    def _require_snapshot(self, training: str, plan: Plan) -> None:
        """Refuse to go on if the run's snapshot, its stored copy of the records, is gone.

        The site takes no new one, because its data may have changed. Nor does it check whether the
        data has changed, because the answer would reveal something about the rows.
        """
        if not self.store.holds(training, plan):
            raise Refusal(Code.SNAPSHOT, "the snapshot is gone; restore it, or start a new run")

    def _peer_keys(self, plan: Plan, asked: Round) -> list[str]:
        """Return the peers' public keys for masking a reply. Refuse any with guessable masks."""
        peers = [entry.key for entry in self._partners(asked)] if plan.is_masked else []
        try:
            for peer in peers:
                self.key.shared_with(peer)
        except ValueError:
            raise Refusal(Code.ROSTER, "a peer's key is invalid, or unsafe for masking") from None
        return peers

    def _partners(self, asked: Round) -> Iterable[Enrolment]:
        """Return the sites with which this site shares a mask: all the others in the round."""
        return (entry for entry in asked.present if entry.site != self.name)

    def _masked_reply(
        self, ticks: Ints, plan: Plan, asked: Round, peers: list[str], request: Envelope
    ) -> Body:
        """Mask the noisy sums, and return them as the bytes of the reply.

        The masks depend on the plan and the whole request, so they cancel only if the peers were
        sent exactly the same. The request holds the run's id, the round's number, the list of
        sites, those that have dropped out, and the broadcast (such as the model's parameters).
        """
        masked = self.key.mask(ticks, peers, plan.digest + request.digest)
        return np.ascontiguousarray(masked, "<i8").view(np.uint8).data

    # A serving site overrides the remaining methods.

    def _enrolment_terms(self, training: str, plan: Plan) -> Terms:
        """Return the site's requirements of its peers, which it sends when it joins a run."""
        terms = self._roster_terms(training, plan)
        return terms.model_copy(update={"on_supernode": self.on_supernode})

    def _roster_terms(self, training: str, plan: Plan) -> Terms:
        """Return what the site requires of the other sites in the run's next round."""
        return self.policy.terms(plan)

    def _require_model(self, plan: Plan) -> None:
        """Refuse a plan whose model differs from the one that the site's own settings name."""
        matching_model(self.own_model, plan)

    def _prepare_round(self, asked: Round, plan: Plan, broadcast: Broadcast) -> None:
        """Make the last checks before the ledger marks the round as spent. Read no record here."""
        self._require_snapshot(asked.training, plan)

    def _noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Compute the noisy sums of a round marked as spent. No other step uses the records."""
        return self._calculator.noisy_sums(plan, asked, broadcast)

    def _finish(self, training: str) -> None:
        """Remove a finished run's records from memory and from the store."""
        self._calculator.forget()
        self.store.discard(training)
