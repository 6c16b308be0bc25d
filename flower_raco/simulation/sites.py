"""Tells whether a simulated site still has the records with which its training began.

The check of a finished model is completed with the survey's sizes, so records that changed in
between would give false verdicts. A fingerprint stays in the stopped run's private folder.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from flower_raco import upgrade
from flower_raco.core.base.arrays import digest_of
from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import SECRET_BYTES, secret_at, write_atomically
from flower_raco.core.base.settings import require_format
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.site.policy import Policy
from flower_raco.core.site.protocol import Enrolment, Round
from flower_raco.core.site.site import Site
from flower_raco.core.site.summation import Kind
from flower_raco.core.spec.schema import Schema
from flower_raco.run.folder import FINGERPRINT

_VERSION = 2
"""The format of a fingerprint."""


def require_unchanged(path: Path, site: str, tables: Sequence[Records]) -> None:
    """Note the records' fingerprint in this file, or compare it with the one that is there."""
    current = _fingerprint((records.arrays for records in tables), _VERSION)
    noted = _read(path) if path.exists() else None
    if noted == current:
        return
    dense = (upgrade.fingerprinted_in_format_1(each.arrays, each.inputs) for each in tables)
    if noted is not None and (noted["format_version"] != 1 or noted != _fingerprint(dense, 1)):
        raise UserError(
            f"the records of site {site!r} have changed since the run began, and its verdicts "
            "would be false. Resume it with the same data, job, split and seed, or start a new run "
            "in another folder"
        )
    write_atomically(path, json.dumps(current), secret=True)


def _read(path: Path) -> dict[str, object]:
    try:
        noted: dict[str, object] = json.loads(path.read_bytes())
        version = noted["format_version"]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"cannot read {path}: it is damaged") from None
    require_format(version, path, _VERSION)
    return noted


def _fingerprint(tables: Iterable[Mapping[str, object]], version: int) -> dict[str, object]:
    digest = digest_of(pair for arrays in tables for pair in sorted(arrays.items()))
    return {"format_version": version, "sha256": digest.hex()}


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

    def split_digest(self, training: str, plan: Plan) -> bytes:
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
            return SharedLedger(None)
        path = self._place("ledger.sqlite")
        return SharedLedger(path) if path.exists() else SharedLedger.create(path, None)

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
            require_unchanged(self._place(f"site-{index}{FINGERPRINT}"), name, tables)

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


class SharedLedger(Ledger):
    """A ledger that several simulated sites share. Each has other records, so a run is charged once."""

    def _require_same_site(self, training: str, site: str) -> None:
        """Allow any number of sites to enrol in one run."""
