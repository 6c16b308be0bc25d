"""Makes simulated sites: real `Site` objects whose records are already in memory.

One data owner holds every site's records and also coordinates, so these sites accept any
privacy plan.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from flower_raco.core.base.arrays import Body
from flower_raco.core.base.files import SECRET_BYTES, read_or_create_secret
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.ledger import Ledger, RoundRequest
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.site.policy import Policy
from flower_raco.core.site.protocol import Enrolment, Round
from flower_raco.core.site.site import Site
from flower_raco.core.site.summation import TableKind
from flower_raco.core.spec.schema import Schema
from flower_raco.run.folder import FINGERPRINT
from flower_raco.simulation.fingerprints import require_unchanged

_OPEN_POLICY = Policy(
    trust=("local", "secure", "trusted"), min_colluders=0, trust_roster=True, limits=None
)
"""The policy of a simulated site, which allows every trust mode and any set of other sites.

The owner of all the sites' data is also their coordinator, and so has nobody to distrust.
"""

_RING_FILE = "masked-in-a-ring"
"""The name of an empty file, which records that a run began with `RingMaskedSite` sites."""


class RingMaskedSite(Site):
    """A simulated site that shares secure-aggregation masks only with its two neighbours.

    The neighbours are the sites before and after it in the roster (the run's list of sites).

    This is for runs in one process. That process holds every record, so masks hide nothing from
    it, and masks for every pair of sites would take time quadratic in the number of sites. Two
    masks are still needed, because the ledger stores each site's replies: an unmasked reply could
    be read alone, with only its site's share of the noise. The two masks do not protect against
    colluding neighbours.
    """

    def _partners(self, asked: Round) -> Iterable[Enrolment]:
        index, present = asked.indices[self.name], asked.present
        return {present[index - 1], present[(index + 1) % len(present)]} - {present[index]}


@dataclass(frozen=True)
class InMemoryStore:
    """A simulated site's `Store` (its source of records), with encoded records kept in memory.

    Attributes:
        training: The records to train on.
        held_out: The records of the site's separate test table, if it has one.
    """

    training: Records
    held_out: Records | None = None

    def prepare(self, training: str, plan: Plan) -> None:
        """Do nothing, since the records were encoded before the run began.

        Args:
            training: The run's id.
            plan: The run's privacy plan.
        """

    def holds(self, training: str, plan: Plan) -> bool:
        """Return whether the run's records are still available, which in memory is always True.

        Args:
            training: The run's id.
            plan: The run's privacy plan.
        """
        return True

    def records(self, training: str, plan: Plan, kind: TableKind) -> Records:
        """Return the training or the held-out records. A missing held-out table is empty.

        Args:
            training: The run's id.
            plan: The run's privacy plan.
            kind: Which of the two tables to return.
        """
        if kind == "training":
            return self.training
        return self.training.without_rows() if self.held_out is None else self.held_out

    def split_digest(self, training: str, plan: Plan) -> bytes:
        """Return a hash of the secret that decides who is held out at random for evaluation.

        Args:
            training: The run's id.
            plan: The run's privacy plan.
        """
        return hashlib.sha256(self.training.secret).digest()

    def discard(self, training: str) -> None:
        """Do nothing, since this store keeps no copy of the run's records on disk to delete.

        Args:
            training: The run's id.
        """


@dataclass(frozen=True)
class Simulator:
    """Makes the simulated sites of one run, with their keys and their privacy ledger.

    Attributes:
        schema: The job's description of the data.
        folder: The run's private folder, which keeps the sites' secrets, so that a resumed run
            gets the same sites. With None, nothing is stored.
        seed: Makes the sites' randomness repeatable, and so not private.
        model: The model that all the sites share, so that memory does not grow with their number.
        in_a_ring: Whether to make each site a `RingMaskedSite`. If the run in `folder` began with
            such sites, they are used whatever this says.
    """

    schema: Schema
    folder: Path | None
    seed: int | None
    model: Model
    in_a_ring: bool = False
    _drawn: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The secret keys by name, if there is no folder to keep them in."""

    def masking_in_a_ring(self) -> Self:
        """Return a copy that makes each site a `RingMaskedSite`, for a new run in this process."""
        if self.folder is not None:
            self._path(_RING_FILE).touch()
        return replace(self, in_a_ring=True)

    def ledger(self) -> Ledger:
        """Return a privacy ledger with no budget limit, for a run that was given no ledger file.

        The ledger still stores the sites' replies, so a repeated request gets the same answer and
        no new noise.
        """
        if self.folder is None:
            return MemoryLedger()
        path = self._path("ledger.sqlite")
        return SharedLedger(path) if path.exists() else SharedLedger.create(path, None)

    def site(self, index: int, name: str, store: InMemoryStore, ledger: Ledger) -> Site:
        """Return one simulated site.

        Args:
            index: The site's position, counting from 0. It names the file of the site's secret key.
            name: The site's name.
            store: The site's records.
            ledger: The ledger in which the site records the run's privacy cost.
        """
        policy = _OPEN_POLICY.model_copy(update={"person": self.schema.person})
        secret = self._secret(f"site-{index}")
        # The roster pins this key. So a run that has lost the secret is refused, and does not
        # continue with a new evaluation split.
        key = MaskKey(secret)
        if self.seed is not None:
            secret = Randomness.for_use(self.seed, "set aside", name).words(4).tobytes()
        store = replace(store, training=replace(store.training, secret=secret))
        began_in_a_ring = self.folder is not None and (self.folder / _RING_FILE).exists()
        kind = RingMaskedSite if self.in_a_ring or began_in_a_ring else Site
        return kind(name, policy, ledger, store, key, lambda _: self.model, self.seed)

    def require_unchanged(self, index: int, name: str, store: InMemoryStore) -> None:
        """Raise `UserError` if a site's records differ from those it had when the run began.

        Args:
            index: The site's position, counting from 0. It names the file with its records' hash.
            name: The site's name, for the error message.
            store: The site's records now.
        """
        if self.folder is not None:
            tables = [each for each in (store.training, store.held_out) if each is not None]
            require_unchanged(self._path(f"site-{index}{FINGERPRINT}"), name, tables)

    def dealing_stream(self, purpose: str) -> Randomness:
        """Return a secret random stream for splitting a table over the sites.

        Args:
            purpose: What the draws are for. Each purpose has its own stream, and every call for it
                starts that stream again.
        """
        secret = Randomness(self._secret(purpose))
        return secret if self.seed is None else Randomness.for_use(self.seed, "deal", purpose)

    def _secret(self, name: str) -> bytes:
        """Read or create the secret key `name` in the private folder, or else in memory."""
        if self.folder is None:
            return self._drawn.setdefault(name, secrets.token_bytes(SECRET_BYTES))
        return read_or_create_secret(self._path(f"{name}.key"))

    def _path(self, name: str) -> Path:
        """Return the path of a file in the private folder, creating the folder if necessary."""
        assert self.folder is not None
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return self.folder / name


def site_names(declared: Sequence[str], files: Sequence[Path], count: int) -> list[str]:
    """Choose names for simulated sites.

    Args:
        declared: The names that the job lists.
        files: The data files of those sites whose table is a file.
        count: The number of sites.

    Returns:
        `declared`, if it has `count` names. If the files (without extensions) have exactly those
        names, the names come in the files' order. If `declared` has another length, the files'
        names are used if there are `count` different ones, and otherwise the numbers from 1.
    """
    stems = [file.name.split(".")[0][:100] for file in files]
    usable = {stem for stem in stems if stem.strip() and stem.isprintable()}
    if len(declared) == count and usable != set(declared):
        return list(declared)
    if len(usable) == count:
        return stems
    return [f"{number:0{len(str(count))}}" for number in range(1, count + 1)]


class SharedLedger(Ledger):
    """A privacy ledger that all simulated sites share.

    The sites' records are disjoint, so a run's cost is charged once, and not once for each site.
    """

    def _require_same_site(self, training: str, site: str) -> None:
        """Skip the base class's check that only one site records a given run in this ledger."""


class MemoryLedger(SharedLedger):
    """A shared ledger for a run without a folder. It keeps the replies beside its database.

    SQLite would copy a network's reply several times, only to keep it in the same memory.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self._replies: dict[tuple[str, str], Body] = {}

    def repeat(self, turn: RoundRequest) -> Body | None:
        return None if super().repeat(turn) is None else self._replies[turn.training, turn.site]

    def record(self, turn: RoundRequest, reply: Body) -> Body:
        if self.repeat(turn) is None:
            super().record(turn, b"")
            self._replies[turn.training, turn.site] = reply
        return self._replies[turn.training, turn.site]
