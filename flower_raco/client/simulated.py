"""Sites that one data holder runs for themselves, in-process or in Flower's simulation."""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from flower_raco.client import fingerprints
from flower_raco.client.policy import Policy
from flower_raco.client.site import Site
from flower_raco.client.store import Kind
from flower_raco.data.records import Records
from flower_raco.data.schema import Schema
from flower_raco.files import SECRET_BYTES, secret_at
from flower_raco.models.model import Model
from flower_raco.privacy.ledger import Ledger
from flower_raco.privacy.masks import MaskKey
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.randomness import Randomness
from flower_raco.protocol import Enrolment, Round
from flower_raco.report.folder import FINGERPRINT

_OPEN = Policy(trust=("local", "secure", "trusted"), min_colluders=0, trust_roster=True)
"""The policy of a simulated site, which allows every trust mode and roster.

Whoever holds all the sites' data is their coordinator too, and has nobody to distrust.
"""


_RING = "masked-in-a-ring"
"""The file whose presence says that a run's sites are `InARing`."""


class InARing(Site):
    """A site of a run in one process, which shares masks only with its neighbours in the roster.

    That process holds every record, so masks hide nothing from it, and one for every pair would
    take time by the square of the sites. These two keep a reply that stays in a ledger from being
    read alone, with only its share of the noise. They do not hold against neighbours who collude.
    """

    def _partners(self, asked: Round) -> Iterable[Enrolment]:
        at, present = asked.places[self.name], asked.present
        return {present[at - 1], present[(at + 1) % len(present)]} - {present[at]}


@dataclass(frozen=True)
class InMemory:
    """A simulated site's `Store`: records that are already encoded."""

    training: Records
    held_out: Records | None = None

    def prepare(self, training: str, plan: Plan) -> None:
        """Do nothing: the records were encoded before the training began."""

    def holds(self, training: str, plan: Plan) -> bool:
        return True

    def records(self, training: str, plan: Plan, kind: Kind) -> Records:
        if kind == "training":
            return self.training
        return self.training.nobody() if self.held_out is None else self.held_out

    def coins_digest(self, training: str, plan: Plan) -> bytes:
        return hashlib.sha256(self.training.secret).digest()

    def discard(self, training: str) -> None:
        """Do nothing, since nothing was written."""


@dataclass(frozen=True)
class Simulator:
    """Makes the sites of one training. With a folder, it makes the same ones again on resuming."""

    schema: Schema
    folder: Path | None
    seed: int | None
    model: Model
    """The sites take turns with one model, so memory does not grow with their number."""
    in_a_ring: bool = False
    """Whether the sites are `InARing`. Those of a run that began so always are."""

    def masking_in_a_ring(self) -> Self:
        """A copy for a new run whose sites are all in this process, and so are `InARing`."""
        if self.folder is not None:
            self._place(_RING).touch()
        return replace(self, in_a_ring=True)

    def ledger(self) -> Ledger:
        """A ledger with no budget, for a holder who keeps none. It still answers repeats."""
        if self.folder is None:
            return Ledger(None)
        path = self._place("ledger.sqlite")
        return Ledger(path) if path.exists() else Ledger.create(path, None)

    def site(self, index: int, name: str, store: InMemory, ledger: Ledger) -> Site:
        policy = _OPEN.model_copy(update={"person": self.schema.person})
        secret = self._secret(f"site-{index}")
        # The roster pins the key, so a run that has lost this secret is refused and not redrawn.
        key = MaskKey(secret)
        if self.seed is not None:
            secret = Randomness.for_use(self.seed, "set aside", name).words(4).tobytes()
        store = replace(store, training=replace(store.training, secret=secret))
        began_so = self.folder is not None and (self.folder / _RING).exists()
        kind = InARing if self.in_a_ring or began_so else Site
        return kind(name, policy, ledger, store, key, lambda _: self.model, self.seed)

    def require_unchanged(self, index: int, name: str, store: InMemory) -> None:
        """Refuse other records than those which this site had when the training began."""
        if self.folder is not None:
            tables = [each for each in (store.training, store.held_out) if each is not None]
            fingerprints.require_unchanged(self._place(f"site-{index}{FINGERPRINT}"), name, tables)

    def deal(self, records: Records, sites: int, use: Kind = "training") -> list[Records]:
        """Give each person to a site, secretly and independently, so none displaces another."""
        secret = Randomness(self._secret(use))
        randomness = secret if self.seed is None else Randomness.for_use(self.seed, "deal", use)
        homes = np.floor(randomness.uniform(records.headcount) * sites)
        return [records.of_people(homes == site) for site in range(sites)]

    def _secret(self, name: str) -> bytes:
        if self.folder is None:
            return secrets.token_bytes(SECRET_BYTES)
        return secret_at(self._place(f"{name}.key"))

    def _place(self, name: str) -> Path:
        assert self.folder is not None
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return self.folder / name


def site_names(declared: Sequence[str], files: Sequence[Path], count: int) -> list[str]:
    """The job's names, if it has as many; or else the files' own, if they differ; or numbers."""
    stems = [file.name.split(".")[0][:100] for file in files]
    usable = {stem for stem in stems if stem.strip() and stem.isprintable()}
    if len(declared) == count and usable != set(declared):
        return list(declared)
    if len(usable) == count:
        return stems
    return [f"{number:0{len(str(count))}}" for number in range(1, count + 1)]
