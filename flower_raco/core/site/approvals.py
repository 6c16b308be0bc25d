"""The plans that a site's operator has approved, each in a folder with its snapshot.

Only the latest approval of a plan can begin a run. So the one atomic write of a new grant both
approves the new records and replaces the earlier approvals, and a kill leaves the old or the new.

The operator's commands and the serving process share no lock, since a wait for one could show how
long a snapshot takes to write or delete. Instead, each writes first and then reads what the other
writes, so that at least one sees the other:

- `Approvals.add` writes the grant, and then keeps the snapshots of trainings that have begun.
- `Approval.begin` notes the training, and then takes that back if there is a later grant.
- `Approval.finish` notes the training, and then deletes the snapshot if there is a later grant.
"""

import math
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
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
from flower_raco.core.site.summation import Kind

_GRANT, _USE = "approval.json", "use.json"
_PENDING = "pending.json"
"""The grant of an approval whose snapshots are still being written."""
_REPLACED = "replaced"
"""An empty file that keeps an approval replaced, also once its successor is withdrawn."""
_TOLERANCE = 0.01
"""The relative difference allowed between a plan's calibration and the approved one.

Two machines may calibrate a little differently. The ledger works out the cost anyway.
"""

Stored = TypeVar("Stored", bound=Settings)


class Grant(Settings):
    """What the operator agreed to. It never changes."""

    format_version: Literal[1] = 1
    title: str
    """The job's file, the command and its options."""
    approved_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    plan: Plan
    model: ModelChoice
    """The built-in network that the job names, if any. One of the site file's takes its place."""
    runs: Count
    deadlines: Deadlines
    encoders_vetted: bool = False
    """Whether any encoders were vetted before they made the snapshot."""

    def covers(self, plan: Plan, tolerance: float = _TOLERANCE) -> bool:
        """Whether the plan is the approved one, but for the last digits of its noise."""
        return plan.outline == self.plan.outline and all(
            math.isclose(one, other, rel_tol=tolerance)
            for one, other in zip(plan.calibration, self.plan.calibration, strict=True)
        )

    def overlaps(self, plan: Plan) -> bool:
        """Whether this grant and a grant of `plan` could both cover one training."""
        return self.covers(plan, 2 * _TOLERANCE)


class Use(Settings):
    """What has become of an approval. Only the serving process writes this."""

    format_version: Literal[1] = 1
    begun: tuple[str, ...] = ()
    """The ids of the trainings that have begun under the approval."""
    finished: tuple[str, ...] = ()
    """The ids of the trainings that have finished."""
    overruns: int = Field(default=0, ge=0)
    """How many overruns there have been. Each has doubled the deadlines."""
    with_serving_key: tuple[str, ...] = optional(())
    """The trainings that began while the site had a serving key. The others keep its other key."""


@dataclass(frozen=True)
class Approval:
    folder: Path
    grant: Grant

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_withdrawn(self) -> bool:
        return not (self.folder / _GRANT).exists()

    @property
    def is_replaced(self) -> bool:
        """Whether the plan has been approved again since."""
        has_successor = any(
            _age_order(other) > _age_order(self) and other.grant.overlaps(self.grant.plan)
            for other in _readable(self.folder.parent)
        )
        # The file is looked for last, since it is written before a successor is withdrawn.
        return has_successor or (self.folder / _REPLACED).exists()

    @property
    def use(self) -> Use:
        try:
            return _read(Use, self.folder / _USE)
        except UserError:
            if self.is_withdrawn:  # Another process has deleted the approval since it was listed.
                return Use()
            raise

    @property
    def runs_left(self) -> int:
        """How many more trainings may begin."""
        unused = self.grant.runs - len(self.use.begun)
        return 0 if not unused or self.is_replaced or self.is_withdrawn else unused

    @property
    def unfinished(self) -> int:
        """How many trainings have begun and not finished."""
        use = self.use
        return len(use.begun) - len(use.finished)

    @property
    def has_needless_snapshot(self) -> bool:
        """Whether a snapshot is stored that no training can use any more."""
        return any(self.snapshot(kind).exists() for kind in get_args(Kind)) and self._is_over

    @property
    def _is_over(self) -> bool:
        if self.runs_left:
            return False
        use = self.use  # This is read last, so that it holds every training that could begin.
        return set(use.begun) <= set(use.finished)

    @property
    def summary(self) -> dict[str, object]:
        """What `site approvals` lists."""
        grant, use = self.grant, self.use
        return {
            "name": self.name,
            "job": grant.title,
            "plan": grant.plan.label,
            "epsilon": grant.plan.epsilon,
            "approved": f"{grant.approved_at.astimezone():%Y-%m-%d %H:%M}",
            "runs_left": self.runs_left,
            "unfinished": self.unfinished,
            "overruns": use.overruns,
        }

    def snapshot(self, kind: Kind) -> Path:
        return self.folder / kind

    def begin(self, training: str, with_serving_key: bool = False) -> bool:
        """Count a run, and tie the training to this approval's snapshot for good.

        Args:
            training: The training's id.
            with_serving_key: Whether the training's roster has the site's serving key.

        Returns:
            False if the approval has been replaced or withdrawn, in which case nothing is counted.
        """
        begun, keyed = self.use.begun, self.use.with_serving_key
        if training in begun:
            return True
        if not self.runs_left:
            return False
        newly_keyed = (training,) if with_serving_key else ()
        self._note(begun=(*begun, training), with_serving_key=keyed + newly_keyed)
        if self.is_replaced or self.is_withdrawn:
            self._note(begun=begun, with_serving_key=keyed)
            return False
        return True

    def finish(self, training: str) -> None:
        """Note a training as finished, and delete the snapshot unless another run needs it."""
        self._note(finished=(*self.use.finished, training))
        self.tidy()

    def tidy(self) -> None:
        """Make a replacement permanent, and delete what no training can use any more.

        An approval under which a training began stays without its snapshot, so that the training's
        last reply can be repeated. The time that this takes depends on the records.
        """
        if self.is_replaced and not (self.folder / _REPLACED).exists():
            self._write(_REPLACED, "")
        if not self._is_over:
            return
        if self.use.begun:
            for kind in get_args(Kind):
                self.snapshot(kind).unlink(missing_ok=True)
        else:
            _delete(self.folder)

    def count_overrun(self) -> None:
        if not self.is_withdrawn:
            self._note(overruns=self.use.overruns + 1)

    def _note(self, **changes: object) -> None:
        use = self.use.model_copy(update=changes)
        self._write(_USE, use.model_dump_json())

    def _write(self, name: str, content: str) -> None:
        try:
            write_atomically(self.folder / name, content, secret=True)
        except FileNotFoundError:
            if not self.is_withdrawn:
                raise


@dataclass(frozen=True)
class Approvals:
    """A serving site's `Store`. It takes no snapshot itself, and so opens no data file."""

    folder: Path

    def all(self) -> list[Approval]:
        """Every approval, the oldest first."""
        found = []
        for file in _grant_files(self.folder):
            try:
                found.append(Approval(file.parent, _grant(file)))
            except UserError:
                if file.exists():  # Otherwise another process has just deleted the approval.
                    raise
        return sorted(found, key=_age_order)

    def replaced_by(self, plan: Plan) -> list[Approval]:
        """Find the approvals whose remaining runs a new approval would take away.

        Args:
            plan: The plan that is about to be approved.

        Returns:
            Those approvals, the oldest first. `runs_left` says what each loses.
        """
        return [each for each in self.all() if each.grant.overlaps(plan) and each.runs_left]

    def outlasting(self, plan: Plan, title: str) -> list[Approval]:
        """Find the approvals of a job whose earlier rows stay in use after it is approved again.

        Args:
            plan: The plan that is about to be approved.
            title: The job's file, the command and its options.

        Returns:
            Those of this plan with an unfinished training, and those of the same title and another
            plan that are not used up.
        """
        found = []
        for each in self.all():
            if each.grant.overlaps(plan):
                stays_in_use = each.unfinished > 0
            else:
                stays_in_use = each.grant.title == title and each.unfinished + each.runs_left > 0
            if stays_in_use:
                found.append(each)
        return found

    def add(self, grant: Grant, snapshots: Mapping[Kind, Records]) -> Approval:
        """Store an approval in place of the plan's earlier ones.

        Those lose their remaining runs. Their snapshots are deleted, at once or when the trainings
        that have begun on them finish. The grant is written last, so an approval that has one is
        whole.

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
        """Delete an approval with its snapshot, also a damaged or half-written one.

        The approvals that it replaced stay replaced.
        """
        names = [folder.name for folder in _folders(self.folder)]
        if name not in names:
            hint = suggestion(name, names) if names else "there are none"
            raise UserError(f"there is no approval {name!r}; {hint}")
        self._tidy()
        _delete(self.folder / name)

    def of_training(self, training: str) -> Approval | None:
        """The approval under which a training has begun."""
        return next((each for each in self.all() if training in each.use.begun), None)

    def for_training(self, training: str, plan: Plan) -> Approval:
        """The approval under which a training began, or else the latest, if it has a run left.

        Only one that covers the plan counts. Without any, the plan is refused, and no record is
        read.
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
            return self.for_training(training, plan)  # A successor has come since the listing.
        why = "its approval is used up" if covering else "it is not approved"
        advice = "to take part, run `flower-raco site approve` on its job"
        raise Refusal(Code.NOT_APPROVED, f"plan {plan.label}: {why}; {advice}")

    def prepare(self, training: str, plan: Plan) -> None:
        if not self.holds(training, plan):
            raise Refusal(Code.SNAPSHOT, "the approval's snapshot is gone; approve the job again")

    def holds(self, training: str, plan: Plan) -> bool:
        approval = self.for_training(training, plan)
        kinds = {release.records for release, _ in plan.releases}
        if all(approval.snapshot(kind).exists() for kind in kinds):
            return True
        was_just_replaced = self.for_training(training, plan).name != approval.name
        return was_just_replaced and self.holds(training, plan)

    def records(self, training: str, plan: Plan, kind: Kind) -> Records:
        if approval := self.of_training(training):
            return Records.load(approval.snapshot(kind))
        raise Refusal(Code.SNAPSHOT, "the training's approval has been withdrawn")

    def split_digest(self, training: str, plan: Plan) -> bytes:
        """The approval's random name, since an approval keeps one snapshot for good."""
        return self.for_training(training, plan).name.encode()

    def discard(self, training: str) -> None:
        """Do nothing: an enrolment that expires leaves its approval as it was."""

    def _dated_last(self, grant: Grant) -> Grant:
        """Date a grant after all others of its plan, even if the clock has been set back."""
        dates = [
            each.grant.approved_at + timedelta(microseconds=1)
            for each in _readable(self.folder)
            if each.grant.overlaps(grant.plan)
        ]
        return grant.model_copy(update={"approved_at": max([grant.approved_at, *dates])})

    def _delete_unfinished_attempts(self, plan: Plan) -> None:
        """Delete the snapshots that a killed `add` of this plan has left."""
        for folder in _folders(self.folder):
            with suppress(UserError):
                is_of_plan = _read(Grant, folder / _PENDING).overlaps(plan)
                if is_of_plan and not (folder / _GRANT).exists():
                    _delete(folder)

    def _tidy(self) -> None:
        """Tidy every approval, and finish the deletions that a kill has cut short."""
        for approval in _readable(self.folder):
            with suppress(UserError):  # A damaged approval must not block the others' removal.
                approval.tidy()
        for folder in _folders(self.folder):
            if (folder / _REPLACED).exists() and not (folder / _GRANT).exists():
                _delete(folder)


def _age_order(approval: Approval) -> tuple[datetime, str]:
    return approval.grant.approved_at, approval.name


def _folders(folder: Path) -> list[Path]:
    return list(folder.glob("*/"))


def _grant_files(folder: Path) -> list[Path]:
    return [each / _GRANT for each in _folders(folder) if (each / _GRANT).exists()]


def _readable(folder: Path) -> list[Approval]:
    """The approvals in a folder whose grants are not damaged, the oldest first."""
    found = []
    for file in _grant_files(folder):
        with suppress(UserError):
            found.append(Approval(file.parent, _grant(file)))
    return sorted(found, key=_age_order)


def _delete(folder: Path) -> None:
    """Delete an approval's folder, which another process may be using or deleting too.

    The grant goes first, so that the approval ends at a time that no snapshot's size decides. The
    files by which a later command knows a half-deleted folder go last.
    """
    (folder / _GRANT).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        for file in list(folder.iterdir()):
            if file.name not in (_PENDING, _REPLACED):
                file.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)  # It holds no record by now.


@lru_cache(maxsize=1024)
def _grant(path: Path) -> Grant:
    return _read(Grant, path)


def _read(kind: type[Stored], path: Path) -> Stored:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        remedy = f"upgrade, or run `flower-raco site approvals --withdraw {path.parent.name}`"
        raise UserError(f"{path} is damaged or from a later version; {remedy}") from None
