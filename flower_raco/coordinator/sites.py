"""Finds the sites among a Flower grid's nodes, enrols them, and collects their replies."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from flower_raco.coordinator.shared_folder import SharedFolder
from flower_raco.coordinator.waiting import SiteError, Stalled, Wait, Waiting, site_phrase
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site import protocol
from flower_raco.core.site.protocol import Declined, Enrolment, Envelope, Invitation, Terms
from flower_raco.transport.failures import app_failure, is_lasting
from flower_raco.transport.in_process import message_to

log = logging.getLogger("flower_raco")
Key = TypeVar("Key")

RESEND_SECONDS = 300.0
"""The wait before resending to a node that gave no reply deadline, and so may still be working."""
OVERDUE_SECONDS = 10.0
"""How long after a site's stated reply time the coordinator assumes its request was lost."""
SLOW_BYTES_PER_SECOND = 10e3
"""The slowest connection to allow for. A request is not resent while it may be in transit."""
REINVITE_SECONDS = 3.0
"""The wait before retrying a site whose connection failed, or whose operator has yet to approve."""
SETTLE_SECONDS = 2.0
"""How long the number of connected nodes must stay the same before `count_nodes` accepts it."""


def count_nodes(grid: Grid, waiting: Waiting) -> int:
    """Return the number of connected nodes, once it is above zero and has stopped changing.

    Args:
        grid: The Flower grid.
        waiting: How long to wait.

    Raises:
        SiteError: If the timeout passes first.
    """
    seen, since = 0, time.monotonic()
    for _ in Wait(waiting).polls(lambda: "any site"):
        count = len(list(grid.get_node_ids()))
        if count != seen:
            seen, since = count, time.monotonic()
        elif seen and time.monotonic() - since >= SETTLE_SECONDS:
            break
    return seen


@dataclass
class Sites:
    """The sites of one run, and their Flower nodes. Node ids may change, so names are the keys."""

    grid: Grid
    """The Flower grid that carries the messages."""
    invitation: Invitation
    """The run's id and plan, which every node is sent."""
    waiting: Waiting
    """How long to wait for the sites."""
    roster: tuple[Enrolment, ...] = ()
    """The sites' enrolments: empty until all have enrolled, and fixed from then on."""
    left: set[str] = field(default_factory=set)
    """The names of the sites that have been dropped."""
    held_back: float = 0.0
    """The most seconds that a site may delay a reply to hide its computing time.

    It is twice the longest deadline that a site has stated, to allow for overrunning it once.
    """
    shared: SharedFolder | None = None
    """The folder for simulated sites, which each message names as its group. None at real sites."""
    nodes: dict[str, int] = field(default_factory=dict)
    """Each enrolled site's current node id."""
    _enrolled: dict[str, Enrolment] = field(default_factory=dict)
    _terms: dict[str, Terms] = field(default_factory=dict)
    _unapproved: set[str] = field(default_factory=set)
    _invite_at: dict[int, float] = field(default_factory=dict)
    """The earliest time at which each node may be invited again. Infinity means never."""
    _invitations: dict[str, int] = field(default_factory=dict)
    """The node that each unanswered invitation went to, by message id."""
    _declined: dict[str, str] = field(default_factory=dict)
    """Why each site that has declined the current request did so."""
    _causes: dict[str, str] = field(default_factory=dict)
    """The latest failure of each site or node that could not be reached, since the last round."""
    _unusable: set[int] = field(default_factory=set)
    """The nodes that failed to answer the invitation in a way that another try would not mend."""

    @property
    def supernodes(self) -> set[str]:
        """The enrolled sites that say they run on Flower's standard client, a SuperNode."""
        return {site for site, terms in self._terms.items() if terms.on_supernode}

    def enrol(self, may_lose: int = 0) -> tuple[Enrolment, ...]:
        """Invite every node that connects, until all the sites have enrolled. No budget is spent.

        The roster (the enrolled sites with their public keys) is checked against the keys that each
        site expects the others to have, so that a wrong key is found before any site spends privacy
        budget.

        Args:
            may_lose: How many absent sites may be dropped, when a run is resumed.

        Returns:
            The roster.

        Raises:
            SiteError: If a site declines, would refuse the roster, or does not answer in time.
            Stalled: If the run should continue without the absent sites.
        """
        plan, wait = self.invitation.plan, Wait(self.waiting, self.held_back)
        for _ in wait.polls(lambda: self._with_causes(self._describe_awaited())):
            self._look_for_sites()
            if len(self.nodes) >= plan.sites - len(self.left):
                break
            self._give_up_if_due(self._absent, may_lose, wait)
        if not self._expected and len(list(self.grid.get_node_ids())) > plan.sites:
            raise SiteError(
                f"more nodes are connected than the {plan.sites} of federation.sites; "
                "list the sites by name to choose among them"
            )
        order = plan.invited or sorted(self._enrolled)
        self.roster = self.roster or tuple(self._enrolled[name] for name in order)
        supernodes = self.supernodes
        for site, terms in self._terms.items():
            objection = terms.objection(site, self.roster, supernodes)
            if objection:
                raise SiteError(
                    f"{site_phrase([site])} {objection}; this has cost no site any privacy budget"
                )
        return self.roster

    def collect(self, messages: Sequence[Message], may_lose: int = 0) -> list[Message]:
        """Send a request to the sites and wait for their replies, resending it where it gets lost.

        A site answers a repeated request with its stored reply, so resending costs no privacy.
        Flower's own `send_and_receive` is not used, because it sleeps for seconds between polls.

        Args:
            messages: The same request for each remaining site, in the run's fixed order of sites.
            may_lose: How many sites may be dropped in this round.

        Returns:
            The replies, in the same order.

        Raises:
            SiteError: If a site that the run needs declines, or does not answer in time.
            Stalled: If the run should continue without the sites that have not answered.
        """
        request = Envelope.from_content(messages[0].content)
        kind, names = messages[0].metadata.message_type, self._expected
        sent = self._push(dict(zip(names, messages, strict=True)))
        due = {name: self._resend_time(name, request) for name in names}
        nodes, replies = dict(self.nodes), dict[str, Message]()
        wait, resent = Wait(self.waiting, self.held_back + transit_seconds(request)), set[str]()

        def missing() -> list[str]:
            return [name for name in names if name not in replies]

        for _ in wait.polls(lambda: self._with_causes(site_phrase(missing()))):
            for name, reply in self._pull(sent):
                if reply.has_content():
                    replies[name] = reply
                    self._causes.pop(site_phrase([name]), None)
                    wait.heard()
                elif reason := _reason_in(reply):
                    self._declined[name] = reason
                else:
                    self._note_unreachable(site_phrase([name]), reply)
                    due[name] = time.monotonic() + REINVITE_SECONDS
            silent = missing()
            if not silent:
                break
            self._give_up_if_due(silent, may_lose, wait)
            overdue = {name for name in silent if time.monotonic() > due[name]}
            if wait.is_late or overdue or len(sent) < len(silent):
                self._look_for_sites()
                connected = set(self.grid.get_node_ids())
                for name in silent:
                    node = self.nodes[name]
                    if node in connected and (node != nodes[name] or name in overdue):
                        sent |= self._push({name: message_to(node, kind, request, self.grid)})
                        nodes[name], due[name] = node, self._resend_time(name, request)
                        # Extend only once, or a site that keeps failing would never be dropped.
                        wait.extend(0.0 if name in resent else transit_seconds(request))
                        resent.add(name)
        self._declined.clear()
        self._causes.clear()
        return [replies[name] for name in names]

    def _resend_time(self, site: str, request: Envelope) -> float:
        """Return when to resend a request to a silent site, well before it would be dropped."""
        deadline = self._terms[site].deadline
        grace = OVERDUE_SECONDS if deadline else RESEND_SECONDS
        grace += 2 * (len(request.body) % protocol.PIECE_BYTES) / SLOW_BYTES_PER_SECOND
        timeout = self.waiting.timeout
        patience = self.waiting.patience if self.invitation.plan.min_sites else None
        in_time = max(min(patience or timeout, timeout) / 2, OVERDUE_SECONDS)
        return time.monotonic() + deadline + transit_seconds(request) + min(grace, in_time)

    def _give_up_if_due(self, missing: Sequence[str], may_lose: int, wait: Wait) -> None:
        """Raise `Stalled` if the run should continue without the missing sites.

        A site that declines is dropped too. If the run cannot do without it, raise `SiteError`.
        """
        declined = [site for site in missing if site in self._declined]
        may_lose = 0 if self.waiting.patience is None else may_lose
        is_over = wait.is_past_patience or len(declined) == len(missing)
        if len(declined) > may_lose or (declined and is_over and len(missing) > may_lose):
            raise SiteError(f"{site_phrase(declined[:1])} declined: {self._declined[declined[0]]}")
        if is_over and 0 < len(missing) <= may_lose:
            for site in missing:
                why = self._declined[site] if site in declined else "it has not answered"
                log.warning("continuing without %s: %s", site_phrase([site]), why)
                if site in self.nodes:
                    self._invite_at[self.nodes.pop(site)] = float("inf")
            self.left.update(missing)
            raise Stalled(missing)

    def _push(self, messages: Mapping[Key, Message]) -> dict[str, Key]:
        """Send messages, and return the key of each one that Flower accepted, by message id."""
        if self.shared:
            for message in messages.values():
                message.metadata.group_id = str(self.shared.path)
        ids = self.grid.push_messages(list(messages.values()))
        return {sent: key for sent, key in zip(ids, messages, strict=False) if sent}

    def _pull(self, sent: dict[str, Key]) -> list[tuple[Key, Message]]:
        """Return the replies that have come, each with its key, and take them out of `sent`.

        If a simulated site has failed, raise `SiteError` with the details. Such a site is never
        dropped, since its owner is here to mend the cause.
        """
        replies = self.grid.pull_messages(list(sent))
        pulled = [(sent.pop(reply.metadata.reply_to_message_id), reply) for reply in replies]
        errors = [reply.error for reply in replies if reply.has_error()]
        if not (errors and self.shared):
            return pulled
        failures = (f"a simulated node declined: {why}" for why in map(app_failure, errors) if why)
        fault = self.shared.fault or next(failures, None)
        if not fault:
            return pulled
        self.shared.leave_fault(fault)  # The other sites then skip their work.
        with suppress(SiteError):  # A site that is still at work could write to a deleted folder.
            for _ in Wait(self.waiting).polls(lambda: "the other simulated sites"):
                for reply in self.grid.pull_messages(list(sent)):
                    del sent[reply.metadata.reply_to_message_id]
                if not sent:
                    break
        raise SiteError(fault)

    def _note_unreachable(self, whom: str, reply: Message) -> None:
        """Keep the cause of a failure that may pass, and log it unless it is the same as before."""
        parts = f"Flower error {reply.error.code}", app_failure(reply.error)
        cause = ": ".join(filter(None, parts))
        if self._causes.pop(whom, None) != cause:  # Putting it back makes it the latest.
            log.warning("cannot reach %s (%s)", whom, cause)
        self._causes[whom] = cause

    def _with_causes(self, phrase: str) -> str:
        """Return a phrase on the awaited sites, followed by the latest failure if there was one."""
        latest = [*self._causes.items()][-1:]
        return phrase + "".join(f" (the last failure, of {whom}: {why})" for whom, why in latest)

    def _look_for_sites(self) -> None:
        """Invite the connected nodes that are not known yet, and handle any answers."""
        connected, now = set(self.grid.get_node_ids()), time.monotonic()
        new = [n for n in connected - set(self.nodes.values()) if self._invite_at.get(n, 0) <= now]
        if new:
            envelope = Envelope(self.invitation.to_bytes())
            self._invitations |= self._push(
                {n: message_to(n, protocol.ENROL, envelope, self.grid) for n in new}
            )
            self._invite_at |= dict.fromkeys(new, now + RESEND_SECONDS)
        for node, reply in self._pull(self._invitations) if self._invitations else ():
            if reply.has_content():
                self._admit(node, reply, connected)
            else:
                self._note_failure(node, reply)

    def _admit(self, node: int, reply: Message, connected: set[int]) -> None:
        """Check a node's enrolment, and record it if the node is one of the run's sites."""
        try:
            answer = Envelope.from_content(reply.content)
            entry = Enrolment.from_bytes(answer.header)
            terms = Terms.from_bytes(answer.body)
        except Refusal:
            raise SiteError(f"node {node} sent a malformed enrolment") from None
        if self._expected and entry.site not in self._expected:
            self._invite_at[node] = float("inf")
        elif self.roster and entry not in self.roster:
            raise SiteError(
                f"{site_phrase([entry.site])} has another key or ledger than when this run "
                "began; restore them. In a simulation, resume with the `seed` that it began with"
            )
        elif not self.roster and self._enrolled.get(entry.site, entry) != entry:
            raise SiteError(f"two nodes call themselves {entry.site!r}; give each its own name")
        else:
            former = self.nodes.get(entry.site, node)
            if former != node and former in connected:
                self._invite_at[former] = float("inf")
            self.nodes[entry.site], self._enrolled[entry.site] = node, entry
            self._terms[entry.site] = terms
            self.held_back = max(self.held_back, 2 * terms.deadline)
            self._unapproved.discard(entry.site)
            self._unusable.discard(node)

    def _note_failure(self, node: int, reply: Message) -> None:
        """Handle an error in reply to an invitation: ignore the node, retry later, or stop."""
        (name, code), reason = _read_error(reply), _reason_in(reply)
        stranger = name is not None and self._expected and name not in self._expected
        if code is Code.NOT_INVITED or stranger:
            self._invite_at[node] = float("inf")
        elif reason is None:
            self._note_unreachable(f"node {node}", reply)
            self._invite_at[node] = time.monotonic() + REINVITE_SECONDS
        elif name is None:
            self._note_unusable(node, reason)
        elif self.roster:
            self._declined[name] = reason
        elif code is Code.NOT_APPROVED:
            self._await_approval(name, node)
        else:
            raise SiteError(f"{site_phrase([name])} declined: {reason}")

    def _note_unusable(self, node: int, reason: str) -> None:
        """Stop for a node that declined without naming its site, unless the others may suffice."""
        self._unusable.add(node)
        plan, others = self.invitation.plan, set(self.grid.get_node_ids()) - self._unusable
        may_drop_sites = self.roster and plan.min_sites and self.waiting.patience is not None
        if len(others) < plan.sites - len(self.left) and not may_drop_sites:
            raise SiteError(f"node {node} declined: {reason}")
        log.warning("node %d declined: %s", node, reason)

    def _await_approval(self, site: str, node: int) -> None:
        """Warn once that a site's operator has yet to approve the plan, and retry soon."""
        if site not in self._unapproved:
            what = f"its operator to approve plan {self.invitation.plan.short_id}"
            how = "with `flower-raco site approve` on the same job and options"
            log.warning("%s is waiting for %s, %s", site_phrase([site]), what, how)
        self._unapproved.add(site)
        self._invite_at[node] = time.monotonic() + REINVITE_SECONDS

    @property
    def _expected(self) -> list[str]:
        """The sites that take part, if their names are known yet."""
        names = self.invitation.plan.invited or (entry.site for entry in self.roster)
        return [name for name in names if name not in self.left]

    @property
    def _absent(self) -> list[str]:
        """The expected sites that have no node yet."""
        return [name for name in self._expected if name not in self.nodes]

    def _describe_awaited(self) -> str:
        """Return a phrase that says which sites have yet to enrol."""
        plan, unapproved = self.invitation.plan, sorted(self._unapproved)
        others = [name for name in self._absent if name not in unapproved]
        unknown = 0 if self._expected else plan.sites - len(self.nodes) - len(unapproved)
        parts = (
            [f"{site_phrase(unapproved)} (plan {plan.short_id} is not approved)"]
            if unapproved
            else []
        )
        parts += [site_phrase(others)] if others else []
        parts += [f"{unknown} more of the sites"] if unknown > 0 else []
        return " and ".join(parts)


def transit_seconds(request: Envelope) -> float:
    """Return the extra seconds that sites are allowed for transferring a large request and reply.

    Args:
        request: The request. Its size is rounded down to a multiple of `PIECE_BYTES`, so a small
            request gets no extra time.
    """
    pieces = len(request.body) // protocol.PIECE_BYTES
    return 2 * pieces * protocol.PIECE_BYTES / SLOW_BYTES_PER_SECOND


def _reason_in(reply: Message) -> str | None:
    """Return why a node will not answer, or None if its failure may pass."""
    code = _read_error(reply)[1]
    if code:
        return code.value
    return app_failure(reply.error) if is_lasting(reply.error) else None


def _read_error(reply: Message) -> tuple[str | None, Code | None]:
    """Return the site that declined and its reason, or two Nones if the error is Flower's own."""
    if reply.error.code != protocol.DECLINED:
        return None, None
    try:
        declined = Declined.from_bytes((reply.error.reason or "").encode())
    except Refusal:
        return None, Code.FAULT
    return declined.site, Code[declined.code]
