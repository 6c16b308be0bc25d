"""The plans that a site's operator has approved, each in a folder with its snapshot."""

import math
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeVar, get_args

from pydantic import Field

from flower_raco.client.deadlines import Deadlines
from flower_raco.client.store import Kind
from flower_raco.data.records import Records
from flower_raco.errors import UserError, suggestion
from flower_raco.files import write_atomically
from flower_raco.models.choice import ModelChoice
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.settings import Count, Settings

_GRANT, _USE = "approval.json", "use.json"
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

    def covers(self, plan: Plan) -> bool:
        """Whether the plan is the approved one, but for the last digits of its noise."""
        return plan.outline == self.plan.outline and all(
            math.isclose(one, other, rel_tol=_TOLERANCE)
            for one, other in zip(plan.calibration, self.plan.calibration, strict=True)
        )


class Use(Settings):
    """What has become of an approval. Only the serving process writes this."""

    format_version: Literal[1] = 1
    begun: tuple[str, ...] = ()
    """The ids of the trainings that have begun under the approval."""
    finished: tuple[str, ...] = ()
    """The ids of the trainings that have finished."""
    overruns: int = Field(default=0, ge=0)
    """How many overruns there have been. Each has doubled the deadlines."""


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
    def use(self) -> Use:
        return _read(Use, self.folder / _USE)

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
            "runs_left": grant.runs - len(use.begun),
            "unfinished": len(use.begun) - len(use.finished),
            "overruns": use.overruns,
        }

    def snapshot(self, kind: Kind) -> Path:
        return self.folder / kind

    def begin(self, training: str) -> None:
        """Count a run, and tie the training to this approval's snapshot for good."""
        if training not in (begun := self.use.begun):
            self._note(begun=(*begun, training))

    def finish(self, training: str) -> None:
        """Note a training as finished, and delete the snapshot unless another run needs it."""
        finished = (*self.use.finished, training)
        self._note(finished=finished)
        for kind in get_args(Kind) if len(finished) >= self.grant.runs else ():
            self.snapshot(kind).unlink(missing_ok=True)

    def count_overrun(self) -> None:
        if not self.is_withdrawn:
            self._note(overruns=self.use.overruns + 1)

    def _note(self, **changes: object) -> None:
        use = self.use.model_copy(update=changes)
        write_atomically(self.folder / _USE, use.model_dump_json(), secret=True)


@dataclass(frozen=True)
class Approvals:
    """A serving site's `Store`. It takes no snapshot itself, and so opens no data file."""

    folder: Path

    def all(self) -> list[Approval]:
        """Every approval, the oldest first."""
        found = (Approval(file.parent, _grant(file)) for file in self.folder.glob(f"*/{_GRANT}"))
        return sorted(found, key=lambda approval: approval.grant.approved_at)

    def add(self, grant: Grant, snapshots: Mapping[Kind, Records]) -> Approval:
        """Store an approval. The grant is written last, so an approval that has one is whole."""
        approval = Approval(self.folder / secrets.token_hex(4), grant)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        approval.folder.mkdir(mode=0o700)
        try:
            for kind, records in snapshots.items():
                records.save(approval.snapshot(kind))
            write_atomically(approval.folder / _USE, Use().model_dump_json(), secret=True)
            write_atomically(approval.folder / _GRANT, grant.model_dump_json(), secret=True)
        except BaseException:
            shutil.rmtree(approval.folder)
            raise
        return approval

    def withdraw(self, name: str) -> None:
        """Delete an approval with its snapshot, also a damaged or half-written one."""
        names = [folder.name for folder in self.folder.glob("*/")]
        if name not in names:
            hint = suggestion(name, names) if names else "there are none"
            raise UserError(f"there is no approval {name!r}; {hint}")
        (self.folder / name / _GRANT).unlink(missing_ok=True)
        shutil.rmtree(self.folder / name)

    def of_training(self, training: str) -> Approval | None:
        """The approval under which a training has begun."""
        return next((each for each in self.all() if training in each.use.begun), None)

    def for_training(self, training: str, plan: Plan) -> Approval:
        """The approval under which a training began, or else the latest with a run left.

        Only one that covers the plan counts. Without any, the plan is refused, and no record is
        read.
        """
        covering = [each for each in reversed(self.all()) if each.grant.covers(plan)]
        own = [each for each in covering if training in each.use.begun]
        unused = [each for each in covering if len(each.use.begun) < each.grant.runs]
        if not (own or unused):
            why = "its approval is used up" if covering else "it is not approved"
            advice = "to take part, run `flower-raco site approve` on its job"
            raise Refusal(Code.NOT_APPROVED, f"plan {plan.label}: {why}; {advice}")
        return (own or unused)[0]

    def prepare(self, training: str, plan: Plan) -> None:
        if not self.holds(training, plan):
            raise Refusal(Code.SNAPSHOT, "the approval's snapshot is gone; approve the job again")

    def holds(self, training: str, plan: Plan) -> bool:
        approval = self.for_training(training, plan)
        kinds = {release.records for release, _ in plan.releases}
        return all(approval.snapshot(kind).exists() for kind in kinds)

    def records(self, training: str, plan: Plan, kind: Kind) -> Records:
        if approval := self.of_training(training):
            return Records.load(approval.snapshot(kind))
        raise Refusal(Code.SNAPSHOT, "the training's approval has been withdrawn")

    def discard(self, training: str) -> None:
        """Do nothing: an enrolment that expires leaves its approval as it was."""


@lru_cache(maxsize=1024)
def _grant(path: Path) -> Grant:
    return _read(Grant, path)


def _read(kind: type[Stored], path: Path) -> Stored:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        remedy = f"upgrade, or run `flower-raco site approvals --withdraw {path.parent.name}`"
        raise UserError(f"{path} is damaged or from a later version; {remedy}") from None
