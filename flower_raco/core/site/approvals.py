"""The plans that a site's operator has approved for `flower-raco site serve` to answer.

A plan lists every noisy sum that a run may ask for. Each approval is a folder that holds a `Grant`,
which is what the operator agreed to, and a snapshot (a stored copy) of the encoded records.

The threat is a coordinator that runs a plan which the operator has not seen, runs a plan more often
than was agreed, or goes on using records that the operator has since removed.

Only the latest approval of a plan can begin a run. So one atomic write of the new `Grant` both
approves the new records and replaces the earlier approvals. A process that is killed leaves either
the old approvals in force or the new one.

The operator's commands and the serving process share no lock, because waiting for a lock could
reveal how long a snapshot takes to write or delete. Instead, each writes its own file first and
then reads the other's, so that at least one of the two sees what the other did:

- `Approvals.add` writes the grant, and then keeps the snapshots of runs that have begun.
- `Approval.begin` records the run, and then undoes that if there is a later grant.
- `Approval.finish` records the run's end, and then deletes the snapshot if there is a later grant.
"""

import math
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, TypeVar, get_args

from pydantic import Field

from flower_raco.core.base.errors import UserError, suggestion
from flower_raco.core.base.files import write_atomically
from flower_raco.core.base.settings import Count, Settings, optional
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.records import Records
from flower_raco.core.site.deadlines import Deadlines
from flower_raco.core.site.summation import Store, TableKind

_GRANT, _USE = "approval.json", "use.json"
"""The files in an approval's folder that hold its `Grant` and its `Use`."""
_PENDING = "pending.json"
"""The file that holds an approval's grant while its snapshots are still being written."""
_REPLACED = "replaced"
"""An empty file that marks an approval as replaced, even if its successor is later withdrawn."""
_TOLERANCE = 0.01
"""The relative difference allowed between a plan's noise and that of the approved plan.

Two machines may calibrate the noise slightly differently. This is safe, because the ledger computes
the cost from the plan that is actually run.
"""

_Stored = TypeVar("_Stored", bound=Settings)


class Grant(Settings):
    """The plan and number of runs that a site's operator has approved. It never changes."""

    format_version: Literal[1] = 1
    """The version of the stored file's format."""
    title: str
    """The approval's label: the job file, command and options, as the operator typed them."""
    approved_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the plan was approved. Of several approvals of one plan, the latest counts."""
    plan: Plan
    """The approved plan."""
    model: ModelChoice
    """The model that was approved. A `[model]` section in the site file overrides it."""
    runs: Count
    """How many runs of the plan may begin."""
    deadlines: Deadlines
    """The fixed time that the site takes to answer each round, whatever its records hold."""
    encoders_vetted: bool = False
    """Whether any text or image encoders were validated before they embedded the stored records."""

    def covers(self, plan: Plan, tolerance: float = _TOLERANCE) -> bool:
        """Return whether a plan is the approved one, apart from small differences in its noise.

        Args:
            plan: The plan that a coordinator has sent.
            tolerance: The relative difference allowed in each noise parameter.
        """
        return plan.uncalibrated_digest == self.plan.uncalibrated_digest and all(
            math.isclose(one, other, rel_tol=tolerance)
            for one, other in zip(plan.calibration, self.plan.calibration, strict=True)
        )

    def overlaps(self, plan: Plan) -> bool:
        """Return whether this grant's plan is so like another's that one run could match both.

        Args:
            plan: The other grant's plan.
        """
        return self.covers(plan, 2 * _TOLERANCE)


class Use(Settings):
    """The runs and missed deadlines of an approval so far. Only `site serve` updates this."""

    format_version: Literal[1] = 1
    """The version of the stored file's format."""
    begun: tuple[str, ...] = ()
    """The ids of the runs that have begun under the approval."""
    finished: tuple[str, ...] = ()
    """The ids of the runs that have finished."""
    overruns: int = Field(default=0, ge=0)
    """How many times the site's work has missed its deadline. Each miss doubled the deadlines."""
    with_serving_key: tuple[str, ...] = optional(())
    """The ids of the runs that mask their replies with the key that only `site serve` uses.

    Other runs keep the key that the site uses on a stock SuperNode.
    """


@dataclass(frozen=True)
class Approval:
    """An operator's approval of one plan, stored in a folder with a snapshot of the records.

    Its state is read from disk each time, as another process may change it.
    """

    folder: Path
    """The folder that holds the approval's files and snapshots."""
    grant: Grant
    """What the operator agreed to."""

    @property
    def name(self) -> str:
        """The approval's random name, by which the operator can withdraw it."""
        return self.folder.name

    @property
    def is_withdrawn(self) -> bool:
        """Whether the approval has been deleted."""
        return not (self.folder / _GRANT).exists()

    @property
    def is_replaced(self) -> bool:
        """Whether the same plan has been approved again since."""
        has_successor = any(
            _by_date(other) > _by_date(self) and other.grant.overlaps(self.grant.plan)
            for other in Approvals(self.folder.parent).all(skip_damaged=True)
        )
        # Look for the marker last, because it is written before a successor is withdrawn.
        return has_successor or (self.folder / _REPLACED).exists()

    @property
    def use(self) -> Use:
        """How the approval has been used so far.

        Raises:
            UserError: If the stored file is damaged.
        """
        try:
            return _read(Use, self.folder / _USE)
        except UserError:
            if self.is_withdrawn:  # Another process has deleted the approval since it was listed.
                return Use()
            raise

    @property
    def runs_left(self) -> int:
        """How many more runs may begin. A replaced or withdrawn approval has none left."""
        unused = self.grant.runs - len(self.use.begun)
        return 0 if not unused or self.is_replaced or self.is_withdrawn else unused

    @property
    def has_needless_snapshot(self) -> bool:
        """Whether the approval still stores a copy of the records that no run can use any more."""
        return any(self.snapshot(kind).exists() for kind in get_args(TableKind)) and self._is_over

    @property
    def _is_over(self) -> bool:
        """Whether no more runs can begin, and all that began have finished."""
        if self.runs_left:
            return False
        use = self.use  # Read this last, so that it includes every run that could still begin.
        return set(use.begun) <= set(use.finished)

    def snapshot(self, kind: TableKind) -> Path:
        """Return the path of a snapshot (a stored copy of encoded records), which need not exist.

        Args:
            kind: Which of the site's tables the snapshot is of.
        """
        return self.folder / kind

    def begin(self, training: str, with_serving_key: bool = False) -> bool:
        """Use up one of the approved runs, and tie the run to this approval's snapshot for good.

        Args:
            training: The run's id.
            with_serving_key: Whether the site masks its replies in this run with the key that only
                `site serve` uses.

        Returns:
            False if the approval is used up, replaced or withdrawn. Nothing is then counted.
        """
        before = self.use
        if training in before.begun:
            return True
        if not self.runs_left:
            return False
        keyed = before.with_serving_key + ((training,) if with_serving_key else ())
        self._update_use(begun=(*before.begun, training), with_serving_key=keyed)
        if self.is_replaced or self.is_withdrawn:
            self._update_use(begun=before.begun, with_serving_key=before.with_serving_key)
            return False
        return True

    def finish(self, training: str) -> None:
        """Record that a run has finished, and delete the snapshot unless another run needs it.

        Args:
            training: The run's id.
        """
        self._update_use(finished=(*self.use.finished, training))
        self.tidy()

    def tidy(self) -> None:
        """Mark the approval if it has been replaced, and delete what no run can use any more.

        If a run began under the approval, only the snapshots are deleted, so that the run's last
        reply can still be repeated. The time that deleting takes depends on the records.
        """
        if self.is_replaced and not (self.folder / _REPLACED).exists():
            self._write(_REPLACED, "")
        if not self._is_over:
            return
        if self.use.begun:
            for kind in get_args(TableKind):
                self.snapshot(kind).unlink(missing_ok=True)
        else:
            _delete(self.folder)

    def count_overrun(self) -> None:
        """Record a missed deadline on disk, so that the deadlines stay doubled after a restart."""
        if not self.is_withdrawn:
            self._update_use(overruns=self.use.overruns + 1)

    def _update_use(self, **changes: object) -> None:
        """Change fields of the stored `Use`."""
        self._write(_USE, self.use.model_copy(update=changes).model_dump_json())

    def _write(self, name: str, content: str) -> None:
        """Write one of the approval's files, unless the approval has just been deleted."""
        try:
            write_atomically(self.folder / name, content, secret=True)
        except FileNotFoundError:
            if not self.is_withdrawn:
                raise


@dataclass(frozen=True)
class Approvals(Store):
    """All of a site's approvals, which are also where `site serve` gets its records from.

    The records are encoded and stored when a plan is approved, so this `Store` opens no data file.
    """

    folder: Path
    """The folder that has a subfolder for each approval."""

    def all(self, *, skip_damaged: bool = False) -> list[Approval]:
        """Return every approval, the oldest first.

        Args:
            skip_damaged: Whether to leave out approvals whose stored `Grant` cannot be read.

        Raises:
            UserError: If a grant cannot be read, and `skip_damaged` is false.
        """
        found = []
        for folder in [each for each in self._folders() if (each / _GRANT).exists()]:
            try:
                found.append(Approval(folder, _read_grant(folder / _GRANT)))
            except UserError:
                # A grant that is missing was not damaged: another process has just deleted it.
                if not skip_damaged and (folder / _GRANT).exists():
                    raise
        return sorted(found, key=_by_date)

    def add(self, grant: Grant, snapshots: Mapping[TableKind, Records]) -> Approval:
        """Store an approval, which replaces all earlier approvals of the same plan.

        The earlier approvals lose their unused runs. Their snapshots are deleted at once, or when
        the runs that have begun on them finish. The grant is written last, so an approval that has
        a grant is complete.

        Args:
            grant: What the operator agreed to.
            snapshots: The encoded records of each table that the plan reads.

        Returns:
            The new approval.
        """
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._delete_unfinished_attempts(grant.plan)
        folder = self.folder / secrets.token_hex(4)
        folder.mkdir(mode=0o700)
        try:
            write_atomically(folder / _PENDING, grant.model_dump_json(), secret=True)
            for kind, records in snapshots.items():
                records.save(folder / kind)
            write_atomically(folder / _USE, Use().model_dump_json(), secret=True)
            grant = self._dated_last(grant)
            write_atomically(folder / _GRANT, grant.model_dump_json(), secret=True)
        except BaseException:
            _delete(folder)
            raise
        (folder / _PENDING).unlink(missing_ok=True)
        self._tidy()
        return Approval(folder, grant)

    def withdraw(self, name: str) -> None:
        """Delete an approval and its snapshots, even if it is damaged or half written.

        The approvals that it replaced stay replaced.

        Args:
            name: The approval's name.

        Raises:
            UserError: If there is no such approval.
        """
        names = [folder.name for folder in self._folders()]
        if name not in names:
            hint = suggestion(name, names) if names else "nothing is approved"
            raise UserError(f"there is no approval {name!r}; {hint}")
        self._tidy()
        _delete(self.folder / name)

    def of_training(self, training: str) -> Approval | None:
        """Return the approval under which a run has begun, or None if there is none.

        Args:
            training: The run's id.
        """
        return next((each for each in self.all() if training in each.use.begun), None)

    def for_training(self, training: str, plan: Plan) -> Approval:
        """Find the approval that allows a run. No record is read.

        Args:
            training: The run's id.
            plan: The run's plan, which the approval must cover.

        Returns:
            The approval under which the run began, or else the latest, if that has a run left.

        Raises:
            Refusal: If the plan is not approved, or its approval is used up.
        """
        listed = self.all()
        covering = [each for each in reversed(listed) if each.grant.covers(plan)]
        for approval in covering:
            if training in approval.use.begun:
                return approval
        for approval in covering:
            if approval.runs_left:
                return approval
        if {each.name for each in self.all()} - {each.name for each in listed}:
            return self.for_training(training, plan)  # An approval was added during the search.
        why = "its approval is used up" if covering else "it is not approved"
        advice = "to take part, run `flower-raco site approve` on its job"
        raise Refusal(Code.NOT_APPROVED, f"plan {plan.short_id}: {why}; {advice}")

    def prepare(self, training: str, plan: Plan) -> None:
        """Refuse the run unless it has an approval whose stored records (snapshots) still exist."""
        if not self.holds(training, plan):
            raise Refusal(Code.SNAPSHOT, "the approved records were deleted; approve the job again")

    def holds(self, training: str, plan: Plan) -> bool:
        approval = self.for_training(training, plan)
        if all(approval.snapshot(release.records).exists() for release, _ in plan.releases):
            return True
        was_just_replaced = self.for_training(training, plan).name != approval.name
        return was_just_replaced and self.holds(training, plan)

    def records(self, training: str, plan: Plan, kind: TableKind) -> Records:
        if approval := self.of_training(training):
            return Records.load(approval.snapshot(kind))
        raise Refusal(Code.SNAPSHOT, "the run's approval has been withdrawn")

    def split_digest(self, training: str, plan: Plan) -> bytes:
        """Identify the run's random split into training and evaluation records.

        The approval's random name is enough for that, because an approval's snapshot never changes.
        """
        return self.for_training(training, plan).name.encode()

    def discard(self, training: str) -> None:
        """Delete nothing: a run that expires before its first round has not used its approval."""

    def _folders(self) -> list[Path]:
        """List the folders of all approvals, including half-written and half-deleted ones."""
        return list(self.folder.glob("*/"))

    def _dated_last(self, grant: Grant) -> Grant:
        """Copy a grant, dated after all other grants of its plan even if the clock was set back."""
        others = [each.grant for each in self.all(skip_damaged=True)]
        dates = [other.approved_at for other in others if other.overlaps(grant.plan)]
        latest = max([grant.approved_at, *(date + timedelta(microseconds=1) for date in dates)])
        return grant.model_copy(update={"approved_at": latest})

    def _delete_unfinished_attempts(self, plan: Plan) -> None:
        """Delete the folders left by any process that was killed while it approved this plan."""
        for folder in self._folders():
            with suppress(UserError):
                is_of_plan = _read(Grant, folder / _PENDING).overlaps(plan)
                if is_of_plan and not (folder / _GRANT).exists():
                    _delete(folder)

    def _tidy(self) -> None:
        """Delete what no run can use from every approval, and finish any interrupted deletion."""
        for approval in self.all(skip_damaged=True):
            with suppress(UserError):  # A damaged approval must not block the others' removal.
                approval.tidy()
        for folder in self._folders():
            if (folder / _REPLACED).exists() and not (folder / _GRANT).exists():
                _delete(folder)


def _by_date(approval: Approval) -> tuple[datetime, str]:
    """Return the key that sorts approvals from the oldest to the newest."""
    return approval.grant.approved_at, approval.name


def _delete(folder: Path) -> None:
    """Delete an approval's folder, which another process may be using or deleting too.

    The grant is deleted first, so that the moment when the approval ends does not depend on the
    size of a snapshot. The markers by which a later command recognises a half-deleted folder are
    deleted last.
    """
    (folder / _GRANT).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        for file in list(folder.iterdir()):
            if file.name not in (_PENDING, _REPLACED):
                file.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)  # A failure is harmless: no record is left by now.


def _read(kind: type[_Stored], path: Path) -> _Stored:
    """Parse one of an approval's files, or raise a `UserError` that says how to remove it."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        remedy = f"upgrade, or run `flower-raco site approvals --withdraw {path.parent.name}`"
        raise UserError(f"{path} is damaged or from a newer flower-raco; {remedy}") from None


_read_grant = lru_cache(maxsize=1024)(partial(_read, Grant))
"""Parse the grant at a path. Caching is safe, because a grant never changes."""
