"""The messages between the coordinator and a site, and the checks on each one that arrives.

The threat is a message that is malformed or oversized, or whose numbers would let one record move
a sum by more than its sensitivity. Every check here depends only on the message and the plan, so a
refusal reveals nothing about the records.

A run has two kinds of exchange:

1. The coordinator sends an `Invitation`. The site answers with an `Enrolment` and its `Terms`.
2. In each round, the coordinator sends a `Round` with a broadcast: public state such as the model's
   parameters. The site answers with its noisy sums as 64-bit integers, whose count and scale the
   plan fixes.

To either, a site may instead answer `Declined`, which holds a fixed code and no details.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import Field, TypeAdapter, model_validator

from flower_raco.core.base.arrays import Body
from flower_raco.core.base.blocks import is_within, joined
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import Count, Number, Settings, optional
from flower_raco.core.privacy.plan import MAX_SITES, Plan, PlanAsText, SiteName
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast, arrays_in
from flower_raco.core.statistics.registry import STATISTICS

ENROL, RELEASE = "query.enrol", "train.noisy_sums"
"""The Flower message types of an invitation and of a round.

Each names an action, so that a ClientApp can keep its own plain "query" and "train" handlers.
"""
DECLINED = 4_200
"""The code of a Flower error whose reason is a `Declined`, as JSON."""

MAX_HEADER_BYTES = 16 * 2**20
MAX_BODY_BYTES = 256 * 2**20
PIECE_BYTES = 2**20
"""The size of the pieces in which a message's body is sent.

Flower drops a message if any one piece takes 180 s to upload, so the pieces must be small.
"""
_RECORD = "flower-raco"
"""The key under which a Flower message holds a body's first piece. Later keys append a number."""
_Token = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Header(Settings):
    """The base class of the JSON parts of messages."""

    format_version: Annotated[int, Field(strict=True, ge=1, le=1)] = 1
    """The version of this kind of header. A header of any other version is refused."""

    def to_bytes(self) -> bytes:
        """Return the header as JSON."""
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, text: Body) -> Self:
        """Return the header that was received, once it has been validated.

        Args:
            text: The header's JSON.

        Raises:
            Refusal: If `text` is not a valid header of this class.
        """
        try:
            return cls.model_validate_json(bytes(text))
        except ValueError as error:
            raise Refusal(Code.MALFORMED, f"a malformed {cls.__name__}: {error}") from None


class Invitation(Header):
    """The coordinator's request that a site enrol in a run."""

    format_version: Literal[3] = 3
    training: _Token
    """The run's id, which the coordinator chooses."""
    plan: PlanAsText
    """The plan, which lists every noisy sum that the run may ask for."""


class Enrolment(Header):
    """A site's acceptance of an invitation, which becomes its entry in the run's list of sites."""

    site: SiteName
    """The site's name."""
    key: PublicKey
    """The public key from which the site's peers derive the masks that they share with it."""
    nonce: _Token
    """A random value from the site's ledger, which ties later rounds to this enrolment."""
    seeded: bool
    """Whether the site's noise is seeded, and so gives no privacy. Only simulated sites seed it."""


class Declined(Header):
    """A site's refusal. It holds no details, because details could reveal a record."""

    site: SiteName | None
    """The site's name, or None if the site failed while loading its settings, ledger or key."""
    code: Annotated[str, Field(pattern="^(" + "|".join(code.name for code in Code) + ")$")]
    """The name of the `Code` that gives the reason."""


Roster = Annotated[tuple[Enrolment, ...], Field(min_length=1, max_length=MAX_SITES)]
"""The enrolments of all the sites in a run."""
_ROSTER: TypeAdapter[Roster] = TypeAdapter(Roster)


class Pin(Settings):
    """A peer's public keys, as the operator has entered them under `[peers]` in the site file."""

    key: PublicKey
    """The peer's public key on a stock SuperNode, where a coordinator can read the private half."""
    serving: PublicKey | None = optional()
    """The key that the peer uses only in `site serve`, where no coordinator's code runs."""

    @model_validator(mode="before")
    @classmethod
    def _from_one_key(cls, given: Any) -> Any:
        return {"key": given} if isinstance(given, str) else given


class Terms(Header):
    """What a site requires of the other sites in a run, and how the site itself is deployed.

    The site enforces its own terms in each round. It also sends them at enrolment, so that an
    honest coordinator can find a conflict before any site spends privacy budget.
    """

    pins: dict[SiteName, Pin] = Field(default_factory=dict)
    """The keys that the site expects its peers to use, by the peer's name."""
    needs_pins: bool = False
    """Whether the site refuses a peer that is not in `pins`."""
    most_exposed: Annotated[int, Field(strict=True, ge=0)] | None = None
    """How many peers may use a key whose secret the coordinator could read. None sets no limit."""
    on_supernode: bool = False
    """Whether the site itself runs on a stock SuperNode."""
    deadline: Annotated[Number, Field(ge=0)] = 0.0
    """The longest that the site takes to answer a round, in seconds, or 0 if that is not fixed."""

    def objection(self, site: str, roster: Roster, supernodes: Collection[str] = ()) -> str | None:
        """Check a run's list of sites against the keys that one site expects its peers to use.

        Args:
            site: The name of the site whose terms these are.
            roster: The enrolments of all the sites.
            supernodes: The sites that say that they run on a stock SuperNode. They count as
                exposed, meaning that the coordinator could read their secret keys, even if they are
                not in `pins`.

        Returns:
            Why the site refuses the roster, as the rest of a sentence that starts with the site's
            name, or None if the site accepts the roster.
        """
        if not (self.pins or self.needs_pins or supernodes):
            return None
        exposed = []
        for peer in (entry for entry in roster if entry.site != site):
            pin = self.pins.get(peer.site)
            if pin is None and self.needs_pins:
                return f"has no key for {peer.site!r} under [peers]"
            if pin is not None and peer.key not in (pin.key, pin.serving):
                return f"has another key for {peer.site!r} under [peers] than the one in this run"
            if peer.site in supernodes or (pin is not None and peer.key != pin.serving):
                exposed.append(peer.site)
        return self.objection_to_exposed(exposed)

    def objection_to_exposed(self, peers: Sequence[str]) -> str | None:
        """Return an objection if the coordinator could read too many peers' keys, or else None.

        The limit is `most_exposed`. The text continues a sentence that starts with the site's name.

        Args:
            peers: The names of the peers that do not use a key kept only for `site serve`.
        """
        if self.most_exposed is None or len(peers) <= self.most_exposed:
            return None
        return (
            f"counts {listing(peers)} among the colluders, since a coordinator can read the key of "
            "a site on a stock SuperNode. Have them run `site serve`, and list their `site key` "
            f"lines under [peers], or raise privacy.colluders by {len(peers) - self.most_exposed}"
        )


class Round(Header):
    """The header of a request for one round's noisy sums. The body holds the model's parameters."""

    format_version: Literal[2] = 2
    training: _Token
    """The run's id."""
    number: Annotated[Count, Field(le=2**31)]
    """The round's number, counted from 1. The plan says which sums that round computes."""
    roster: Roster
    """All the sites that enrolled, including any that have dropped out since."""
    left: Annotated[tuple[SiteName, ...], Field(max_length=MAX_SITES)] = optional(())
    """The names of the enrolled sites that take no part in this round."""

    @cached_property
    def present(self) -> tuple[Enrolment, ...]:
        """The sites that take part in this round."""
        left = set(self.left)
        return tuple(entry for entry in self.roster if entry.site not in left)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all the sites in the roster, in order."""
        return tuple(entry.site for entry in self.roster)

    @cached_property
    def indices(self) -> dict[str, int]:
        """Each site's index in `present`, by the site's name."""
        return {entry.site: index for index, entry in enumerate(self.present)}

    @cached_property
    def has_repeats(self) -> bool:
        """Whether two of the enrolled sites have the same name or the same key."""
        keys = {entry.key for entry in self.roster}
        return not len(self.roster) == len(set(self.names)) == len(keys)

    @cached_property
    def roster_digest(self) -> bytes:
        """The SHA-256 of the list of sites, by which the ledger refuses a change mid-run."""
        return hashlib.sha256(_ROSTER.dump_json(self.roster)).digest()


def read_broadcast(body: Body, plan: Plan) -> Broadcast:
    """Parse and check a broadcast: the arrays that the coordinator sends with a round's request.

    Shapes or numbers that could let one record move a sum by more than its sensitivity are refused.

    Args:
        body: The body of a round's request.
        plan: The run's plan, which fixes the shape of every array.

    Returns:
        The public state on which the round's sums depend, such as the model's parameters.

    Raises:
        Refusal: If an array is missing, unknown, of the wrong shape or type, or out of range.
    """
    scalars = ("clip", "temperature", "sharpness")
    declared = [argument for kind in STATISTICS.values() for argument in kind.arguments]
    positive = {*scalars, *(argument.name for argument in declared if argument.is_positive)}
    shapes = {argument.name: argument.shape(plan.dimensions) for argument in declared} | {
        **dict.fromkeys(scalars, ()),
        "parameters": plan.dimensions.parameters,
        "prices": plan.strata.shape if plan.data.classes else None,
        "shifts": (len(plan.data.classes),) if plan.data.classes else None,
        "basis": (plan.data.width,) * 2 if plan.family.has_coefficients else None,
    }
    try:
        arrays = arrays_in(body)
    except ValueError as error:
        raise Refusal(Code.MALFORMED, f"a malformed broadcast: {error}") from None
    if not plan.network:  # This is safe: the coordinator could have sent the zeros.
        arrays.setdefault("parameters", np.zeros(plan.dimensions.parameters))
    for name in {"parameters", *scalars, *arrays}:
        array = arrays.get(name)
        if array is None or array.shape != shapes.get(name):
            raise Refusal(Code.MALFORMED, f"the coordinator's array {name!r} does not fit the plan")
        least = 1 / LARGEST if name in positive else -LARGEST
        if not is_within(array, least, LARGEST):  # A NaN fails this too.
            raise Refusal(Code.MALFORMED, f"the coordinator's array {name!r} is out of range")
    values: dict[str, Any] = {name: a if a.ndim else float(a) for name, a in arrays.items()}
    return Broadcast(**values)


@dataclass(frozen=True)
class Envelope:
    """The content of a message, as raw bytes. Flower carries those far faster than its arrays."""

    header: bytes = b""
    """The JSON of a `Header`. It is empty in the reply to a round."""
    body: Body = b""
    """A round's inputs (the broadcast), a site's `Terms`, or a site's masked noisy sums."""
    _latest: ClassVar[tuple[list[bytes], "Envelope"] | None] = None
    """The latest header and pieces that `from_content` was given, and its result for them.

    The simulated sites of one process are sent the same request, and so join and hash it only once.
    """

    @cached_property
    def digest(self) -> bytes:
        """A SHA-256 of the header and the body, which identifies a request to the last byte."""
        parts = hashlib.sha256(self.header).digest() + hashlib.sha256(self.body).digest()
        return hashlib.sha256(parts).digest()

    @cached_property
    def _pieces(self) -> list[bytes]:
        """The body in one or more pieces, which the messages to all sites share."""
        starts = range(0, len(self.body) or 1, PIECE_BYTES)
        return [bytes(self.body[start : start + PIECE_BYTES]) for start in starts]

    def to_content(self) -> RecordDict:
        """Return the content of a Flower message, with the body in pieces of `PIECE_BYTES`."""
        first, *later = self._pieces
        # Flower fails to count the size of an empty value, as `message_size_mod` has it do.
        parts = {"header": self.header, "body": first}
        record = ConfigRecord({key: part for key, part in parts.items() if part})
        content = RecordDict({_RECORD: record})
        for number, piece in enumerate(later, 1):
            content[f"{_RECORD} {number}"] = ConfigRecord({"body": piece})
        return content

    @classmethod
    def from_content(cls, content: RecordDict) -> "Envelope":
        """Return the envelope that `to_content` split into pieces.

        Args:
            content: The content of a Flower message that has arrived.

        Raises:
            Refusal: If the content is too large, or was not made by `to_content`.
        """
        later = (f"{_RECORD} {number}" for number in range(1, len(content)))
        header = _bytes_in(content, _RECORD, "header")
        pieces = [_bytes_in(content, name, "body") for name in (_RECORD, *later)]
        if len(header) > MAX_HEADER_BYTES or sum(map(len, pieces)) > MAX_BODY_BYTES:
            raise Refusal(Code.MALFORMED, "the message is too large")
        latest = cls._latest
        if latest is None or latest[0] != [header, *pieces]:
            latest = cls._latest = [header, *pieces], cls(header, _joined_body(pieces))
        return latest[1]


def _joined_body(pieces: Sequence[bytes]) -> Body:
    """Return the body that one or more pieces make up."""
    if len(pieces) == 1:
        return pieces[0]
    return joined([np.frombuffer(piece, np.uint8) for piece in pieces]).data


def _bytes_in(content: RecordDict, name: str, key: str) -> bytes:
    """Return `content[name][key]`, which is empty by default. Refuse anything but bytes."""
    value = content[name].get(key, b"") if name in content else None
    if not isinstance(value, bytes):
        raise Refusal(Code.MALFORMED, "the message was not sent by flower-raco")
    return value
