"""All that passes between the coordinator and a site, and how it is checked on arrival.

The coordinator sends an `Invitation`, and then in each round a `Round` with a broadcast. A site
answers with an `Enrolment` and its `Terms`, with 64-bit whole numbers whose count and ticks the
plan fixes, or with a `Declined` that holds a fixed code.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import Field, TypeAdapter, model_validator
from safetensors import SafetensorError

from flower_raco.core.base.arrays import unpack
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import Count, Number, Settings, optional
from flower_raco.core.privacy.plan import MAX_SITES, Plan, PlanAsText, SiteName
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.statistics.broadcast import LARGEST, Broadcast
from flower_raco.core.statistics.registry import STATISTICS

ENROL, RELEASE = "query.enrol", "train"
"""Flower's message types."""
DECLINED = 4_200
"""The code of a Flower error whose reason is a `Declined`."""

MAX_HEADER_BYTES = 16 * 2**20
MAX_BODY_BYTES = 256 * 2**20
PIECE_BYTES = 2**20
"""Flower drops a message when one of its records takes 180 s to upload, so bodies go in pieces."""
_RECORD = "flower-raco"
_Token = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
PublicKey = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Header(Settings):
    """The JSON part of a message. A malformed one is refused with a fixed code."""

    format_version: Annotated[int, Field(strict=True, ge=1, le=1)] = 1

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValueError as error:
            raise Refusal(Code.MALFORMED, f"a malformed {cls.__name__}: {error}") from None


class Invitation(Header):
    """The coordinator's request that a site enrol in a plan."""

    format_version: Literal[3] = 3
    training: _Token
    plan: PlanAsText


class Enrolment(Header):
    """A site's answer to an invitation, which becomes its entry in the roster."""

    site: SiteName
    key: PublicKey
    nonce: _Token
    seeded: bool


class Declined(Header):
    """A site's refusal. It holds the site's name and a fixed code, and no details."""

    site: SiteName | None
    code: Annotated[str, Field(pattern="^(" + "|".join(code.name for code in Code) + ")$")]


Roster = Annotated[tuple[Enrolment, ...], Field(min_length=1, max_length=MAX_SITES)]
_ROSTER: TypeAdapter[Roster] = TypeAdapter(Roster)


class Pin(Settings):
    """A peer's public keys, as its line under a site file's `[peers]` gives them."""

    key: PublicKey
    """The key that the peer uses on a stock SuperNode, where a coordinator's app can read it."""
    serving: PublicKey | None = optional()
    """The key that only the peer's `site serve` uses."""

    @model_validator(mode="before")
    @classmethod
    def _from_one_key(cls, given: Any) -> Any:
        return {"key": given} if isinstance(given, str) else given


class Terms(Header):
    """What a site will ask of the roster. A coordinator checks this before any site is charged."""

    pins: dict[SiteName, Pin] = Field(default_factory=dict)
    needs_pins: bool = False
    """Whether the site refuses a peer whose key it has not pinned."""
    most_exposed: Annotated[int, Field(strict=True, ge=0)] | None = None
    """How many peers may use a key that the coordinator could know. None sets no limit."""
    on_supernode: bool = False
    """Whether the site itself runs on a stock SuperNode."""
    deadline: Annotated[Number, Field(ge=0)] = 0.0
    """The site's longest deadline, in seconds."""

    def objection(self, site: str, roster: Roster, supernodes: Collection[str] = ()) -> str | None:
        """Say why the site that gave these terms would refuse the roster, or return None.

        Args:
            site: The name of that site.
            roster: The enrolments of all the sites.
            supernodes: The sites that say they are SuperNodes. This counts for peers without pins.
        """
        if not (self.pins or self.needs_pins or supernodes):
            return None
        exposed = []
        for peer in (entry for entry in roster if entry.site != site):
            pin = self.pins.get(peer.site)
            if pin is None and self.needs_pins:
                return f"has no key for {peer.site!r} under [peers]"
            if pin is not None and peer.key not in (pin.key, pin.serving):
                return f"has another key for {peer.site!r} under [peers]"
            if peer.site in supernodes or (pin is not None and peer.key != pin.serving):
                exposed.append(peer.site)
        return self.objection_to_exposed(exposed)

    def objection_to_exposed(self, peers: Sequence[str]) -> str | None:
        """Say why these peers, which have no serving keys, are too many, or return None."""
        if self.most_exposed is None or len(peers) <= self.most_exposed:
            return None
        return (
            f"counts {listing(peers)} among the colluders, since a coordinator can read the key of "
            "a site that does not serve. Have them run `site serve` and pin their lines from "
            f"`site key`, or raise privacy.colluders by {len(peers) - self.most_exposed}"
        )


class Round(Header):
    """The header of a round's request, whose body is the broadcast."""

    format_version: Literal[2] = 2
    training: _Token
    number: Annotated[Count, Field(le=2**31)]
    roster: Roster
    """All the sites that enrolled."""
    left: Annotated[tuple[SiteName, ...], Field(max_length=MAX_SITES)] = optional(())
    """The names of the enrolled sites that take no part in this round."""

    @cached_property
    def present(self) -> tuple[Enrolment, ...]:
        left = set(self.left)
        return tuple(entry for entry in self.roster if entry.site not in left)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(entry.site for entry in self.roster)

    @cached_property
    def places(self) -> dict[str, int]:
        """Where each site stands among those that are present."""
        return {entry.site: at for at, entry in enumerate(self.present)}

    @cached_property
    def has_repeats(self) -> bool:
        """Whether the roster has a name or a key twice."""
        keys = {entry.key for entry in self.roster}
        return not len(self.roster) == len(set(self.names)) == len(keys)

    @cached_property
    def roster_digest(self) -> bytes:
        return hashlib.sha256(_ROSTER.dump_json(self.roster)).digest()


def read_broadcast(body: bytes, plan: Plan) -> Broadcast:
    """Parse a broadcast, and refuse shapes or numbers that the sensitivities do not allow for.

    The refusal depends on the body and the plan alone, and so on no record.
    """
    needed = ("parameters", "clip", "temperature", "sharpness")
    declared = [argument for kind in STATISTICS.values() for argument in kind.arguments]
    positive = {*needed[1:], *(argument.name for argument in declared if argument.is_positive)}
    shapes = {argument.name: argument.shape(plan.dimensions) for argument in declared} | {
        **dict.fromkeys(needed[1:], ()),
        "parameters": plan.dimensions.parameters,
        "prices": plan.strata.shape if plan.data.classes else None,
        "shifts": (len(plan.data.classes),) if plan.data.classes else None,
        "basis": (plan.data.width,) * 2 if plan.family.has_coefficients else None,
    }
    try:
        arrays = unpack(body)
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise Refusal(Code.MALFORMED, f"a malformed broadcast: {error}") from None
    if plan.family.has_coefficients:  # The coordinator could have sent these zeros itself.
        arrays.setdefault("parameters", np.zeros(plan.dimensions.parameters))
    for name in {*needed, *arrays}:
        array = arrays.get(name)
        if array is None or array.shape != shapes.get(name) or array.dtype != np.float64:
            raise Refusal(Code.MALFORMED, f"the broadcast's {name!r} does not fit the plan")
        least = 1 / LARGEST if name in positive else -LARGEST
        if not least <= array.min() <= array.max() <= LARGEST:
            raise Refusal(Code.MALFORMED, f"the broadcast's {name!r} is out of range")
    values: dict[str, Any] = {name: a if a.ndim else float(a) for name, a in arrays.items()}
    return Broadcast(**values)


@dataclass(frozen=True)
class Envelope:
    """A message's content. Raw bytes cost Flower far less than its array records do."""

    header: bytes = b""
    body: bytes = b""

    @cached_property
    def digest(self) -> bytes:
        return _digest(self.header, self.body)

    def to_content(self) -> RecordDict:
        size = PIECE_BYTES
        content = RecordDict(
            {_RECORD: ConfigRecord({"header": self.header, "body": self.body[:size]})}
        )
        for number, start in enumerate(range(size, len(self.body), size), 1):
            content[f"{_RECORD} {number}"] = ConfigRecord({"body": self.body[start : start + size]})
        return content

    @classmethod
    def from_content(cls, content: RecordDict) -> Self:
        later = (f"{_RECORD} {number}" for number in range(1, len(content)))
        header = _bytes_in(content, _RECORD, "header")
        pieces = [_bytes_in(content, name, "body") for name in (_RECORD, *later)]
        if len(header) > MAX_HEADER_BYTES or sum(map(len, pieces)) > MAX_BODY_BYTES:
            raise Refusal(Code.MALFORMED, "the message is too large")
        return cls(header, b"".join(pieces))


@lru_cache(maxsize=1)
def _digest(header: bytes, body: bytes) -> bytes:
    """A message's digest, taken once for all the simulated sites that get the same."""
    return hashlib.sha256(hashlib.sha256(header).digest() + hashlib.sha256(body).digest()).digest()


def _bytes_in(content: RecordDict, name: str, key: str) -> bytes:
    record = content.get(name)
    if not (record and isinstance(value := record.get(key), bytes)):
        raise Refusal(Code.MALFORMED, "the message is not one of flower-raco's")
    return value
