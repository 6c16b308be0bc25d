"""The coordinator's side of an exchange: finding the sites, and waiting for every one."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import DEFAULT_TTL, Message, Metadata
from flwr.app.message import make_message
from flwr.serverapp import Grid

from flower_raco.errors import UserError, listing
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.protocol import DECLINED, ENROL, Declined, Enrolment, Envelope, Invitation

log = logging.getLogger("flower_raco")
Key = TypeVar("Key")

POLL_SECONDS = 0.05
LATE_SECONDS = 30.0
"""How often a wait is reported, and a failed message sent again."""
RESEND_SECONDS = 300.0
SETTLE_SECONDS = 2.0


class SiteError(UserError):
    """A site declined, or did not answer in time. The training can be resumed."""


def message_to(node: int, kind: str, envelope: Envelope, grid: Grid) -> Message:
    try:
        return Message(envelope.to_content(), node, kind)
    except RuntimeError:  # Outside Flower's runtimes, no task is there to fill in the metadata.
        metadata = Metadata(grid.run.run_id, "", 1, node, "", "", time.time(), DEFAULT_TTL, kind)
        return make_message(metadata, envelope.to_content())


def count_nodes(grid: Grid, timeout: float) -> int:
    """How many nodes are connected, once that has stopped changing."""
    seen, since = 0, time.monotonic()
    for _ in _Wait(timeout).polls(lambda: "any site"):
        if (count := len(list(grid.get_node_ids()))) != seen:
            seen, since = count, time.monotonic()
        elif seen and time.monotonic() - since >= SETTLE_SECONDS:
            break
    return seen


@dataclass
class Sites:
    """Which node each site is. Node ids are random and may change, so names are what count."""

    grid: Grid
    invitation: Invitation
    timeout: float
    roster: tuple[Enrolment, ...] = ()
    """Empty until the first enrolment, and fixed from then on."""
    nodes: dict[str, int] = field(default_factory=dict)
    _enrolled: dict[str, Enrolment] = field(default_factory=dict)
    _invited: dict[int, float] = field(default_factory=dict)
    _invitations: dict[str, int] = field(default_factory=dict)

    def enrol(self) -> tuple[Enrolment, ...]:
        """Invite every node that connects until all the sites have enrolled. Nothing is spent."""
        plan = self.invitation.plan
        for _ in _Wait(self.timeout).polls(self._absent):
            self._look_for_sites()
            if len(self.nodes) >= plan.sites:
                break
        if not self._expected and self._has_spare_nodes():
            raise SiteError(
                f"more nodes are connected than the {plan.sites} of federation.sites; "
                "list the sites by name to choose among them"
            )
        order = plan.invited or sorted(self._enrolled)
        self.roster = self.roster or tuple(self._enrolled[name] for name in order)
        return self.roster

    def collect(self, messages: Sequence[Message]) -> list[Message]:
        """Send each site the same request and return the replies, in the roster's order.

        A site gives a repeated request its stored reply, so sending one again costs nothing.
        Flower's own `send_and_receive` would sleep for seconds between its polls.
        """
        request = Envelope.from_content(messages[0].content)
        kind = messages[0].metadata.message_type
        names = [entry.site for entry in self.roster]
        sent = self._push(dict(zip(names, messages, strict=True)))
        due = dict.fromkeys(names, time.monotonic() + RESEND_SECONDS)
        nodes, replies = dict(self.nodes), dict[str, Message]()
        wait = _Wait(self.timeout)
        for _ in wait.polls(lambda: _named([name for name in names if name not in replies])):
            for reply in self.grid.pull_messages(list(sent)):
                name = sent.pop(reply.metadata.reply_to_message_id)
                if reply.has_content():
                    replies[name] = reply
                elif (code := _declined(reply)[1]) is not None:
                    raise SiteError(f"{_named([name])} declined: {code.value}")
                else:
                    log.warning("%s was lost (Flower error %d)", _named([name]), reply.error.code)
                    due[name] = time.monotonic() + LATE_SECONDS / 6
            if len(replies) == len(names):
                break
            if wait.is_late or len(sent) + len(replies) < len(names):
                self._look_for_sites()
                connected = set(self.grid.get_node_ids())
                for name in set(names) - set(replies):
                    node = self.nodes[name]
                    if node in connected and (node != nodes[name] or time.monotonic() > due[name]):
                        sent |= self._push({name: message_to(node, kind, request, self.grid)})
                        nodes[name], due[name] = node, time.monotonic() + RESEND_SECONDS
        return [replies[name] for name in names]

    def _push(self, messages: Mapping[Key, Message]) -> dict[str, Key]:
        ids = self.grid.push_messages(list(messages.values()))
        return {sent: key for sent, key in zip(ids, messages, strict=False) if sent}

    def _look_for_sites(self) -> None:
        """Invite the nodes that are not known yet, and take in the answers that have come."""
        connected, now = set(self.grid.get_node_ids()), time.monotonic()
        new = [n for n in connected - set(self.nodes.values()) if self._invited.get(n, 0) <= now]
        if new:
            envelope = Envelope(self.invitation.to_bytes())
            self._invitations |= self._push(
                {n: message_to(n, ENROL, envelope, self.grid) for n in new}
            )
            self._invited |= dict.fromkeys(new, now + RESEND_SECONDS)
        for reply in self.grid.pull_messages(list(self._invitations)) if self._invitations else ():
            node = self._invitations.pop(reply.metadata.reply_to_message_id)
            if reply.has_content():
                self._admit(node, reply, connected)
            else:
                self._note_failure(node, reply)

    def _admit(self, node: int, reply: Message, connected: set[int]) -> None:
        try:
            entry = Enrolment.from_bytes(Envelope.from_content(reply.content).header)
        except Refusal:
            raise SiteError(f"node {node} sent a malformed enrolment") from None
        if self._expected and entry.site not in self._expected:
            self._invited[node] = float("inf")
        elif self.roster and entry not in self.roster:
            raise SiteError(
                f"{_named([entry.site])} is not as it enrolled: its key or ledger has changed, "
                "or the seed was left out or added"
            )
        elif not self.roster and self._enrolled.get(entry.site, entry) != entry:
            raise SiteError(f"two nodes call themselves {entry.site!r}")
        else:
            if (former := self.nodes.get(entry.site, node)) != node and former in connected:
                self._invited[former] = float("inf")
            self.nodes[entry.site], self._enrolled[entry.site] = node, entry

    def _note_failure(self, node: int, reply: Message) -> None:
        name, code = _declined(reply)
        stranger = name is not None and self._expected and name not in self._expected
        if code is Code.NOT_INVITED or stranger:
            self._invited[node] = float("inf")
        elif code is None:
            log.warning("node %d was lost (Flower error %d)", node, reply.error.code)
            self._invited[node] = time.monotonic() + LATE_SECONDS
        elif name is None and self._has_spare_nodes():
            log.warning("node %d declined: %s", node, code.value)
        else:
            who = f"node {node}" if name is None else _named([name])
            raise SiteError(f"{who} declined: {code.value}")

    def _has_spare_nodes(self) -> bool:
        return len(list(self.grid.get_node_ids())) > self.invitation.plan.sites

    @property
    def _expected(self) -> tuple[str, ...]:
        return self.invitation.plan.invited or tuple(entry.site for entry in self.roster)

    def _absent(self) -> str:
        if self._expected:
            return _named([name for name in self._expected if name not in self.nodes])
        return f"{self.invitation.plan.sites - len(self.nodes)} more of the sites"


class _Wait:
    def __init__(self, timeout: float) -> None:
        self._start, self._timeout = time.monotonic(), timeout
        self._reports = 0

    @property
    def is_late(self) -> bool:
        return self._reports > 0

    def polls(self, awaited: Callable[[], str]) -> Iterator[None]:
        """Yield until the caller stops, naming now and then whom it waits for."""
        while True:
            yield
            waited = time.monotonic() - self._start
            if waited > self._timeout:
                raise SiteError(f"no answer from {awaited()} in {self._timeout:g} s")
            if waited > (self._reports + 1) * LATE_SECONDS:
                self._reports += 1
                log.warning("waiting for %s (%.0f s)", awaited(), waited)
            time.sleep(min(POLL_SECONDS + waited / 40, 1.0))


def _declined(reply: Message) -> tuple[str | None, Code | None]:
    """Who declined and why; or nothing, if the error is Flower's."""
    if reply.error.code != DECLINED:
        return None, None
    try:
        declined = Declined.from_bytes((reply.error.reason or "").encode())
    except Refusal:
        return None, Code.FAULT
    return declined.site, Code[declined.code]


def _named(sites: Sequence[str]) -> str:
    return ("site " if len(sites) == 1 else "sites ") + listing(map(repr, sites))
