"""The file from which a stopped run goes on. It holds only what the coordinator has seen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from flower_raco import upgrade
from flower_raco.core.base.arrays import Arrays, pack
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.base.files import write_atomically
from flower_raco.core.base.settings import Settings, optional
from flower_raco.core.privacy.plan import PlanAsText
from flower_raco.core.site.protocol import Enrolment
from flower_raco.job.job import Job
from flower_raco.report.costs import EarlierRun
from flower_raco.run.stored import CHECKPOINT_VERSION, checkpoint_arrays, checksum

_FREE_ON_RESUMING = {"module", "micro_batch"}
"""The keys of `[model]` that a resumed run takes from its caller. No release depends on them."""
_ALWAYS_COMPARED = {"kind", "name", "variant"}
"""The keys that say what a job asks for also where it leaves them out."""


class RunManifest(Settings):
    """What is fixed at enrolment for the whole run: its id, job, plan and roster."""

    training: str
    job: Job
    plan: PlanAsText
    roster: tuple[Enrolment, ...]
    trials: tuple[str, ...] = ()
    """The labels of a frontier's or a search's trials, or the name of a query."""
    start: EarlierRun | None = optional()

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(entry.site for entry in self.roster)

    def job_to_resume(self, folder: Path, job: Job) -> Job:
        """Return the job as the run began it, or refuse a job that states anything else.

        A key that the job leaves out keeps its stored value, whatever its default has become.

        Args:
            folder: The run's folder, for the message.
            job: The job that the user gave for resuming.
        """
        if job.model.indicators == "auto" != self.job.model.indicators:
            as_stored = {"indicators": self.job.model.indicators}
            job = job.replace(model=job.model.model_copy(update=as_stored))
        if not _agrees(dict(job), dict(self.job)):
            raise another_job(folder)
        model = self.job.model.model_copy(
            update={key: getattr(job.model, key) for key in _FREE_ON_RESUMING}
        )
        # The trials of a search take their own defaults for the keys that are not given.
        current = job.strategy.model_dump()
        changed = {key: value for key, value in self.job.strategy if current.get(key) != value}
        return self.job.replace(model=model, strategy=job.strategy.given | changed)

    def require_sites(self, folder: Path, sites: Sequence[str]) -> None:
        """Refuse to resume with other sites, if the caller names any."""
        if sites and set(sites) != set(self.sites):
            raise UserError(f"the training in {folder} has the sites {listing(self.sites)}")

    def require_start(self, folder: Path, start: EarlierRun | None) -> None:
        """Refuse to resume from another earlier run than the one that the training started from."""
        if self.start and not (start and start.digest == self.start.digest):
            raise UserError(f"the training in {folder} started from {self.start.title}; give that")
        if start and not self.start:
            raise UserError(f"the training in {folder} started from no earlier run; give none")


def another_job(folder: Path) -> UserError:
    return UserError(f"the training in {folder} began with another job; use that")


def _agrees(given: object, stored: object) -> bool:
    """Whether every value that some settings state is the stored one, and in the same order."""
    if isinstance(given, BaseModel) and isinstance(stored, BaseModel):
        keys = given.model_fields_set | (_ALWAYS_COMPARED & set(type(given).model_fields))
        return all(
            _agrees(getattr(given, key), getattr(stored, key, None))
            for key in keys - _FREE_ON_RESUMING
        )
    if isinstance(given, dict) and isinstance(stored, dict):
        return _agrees(tuple(given.items()), tuple(stored.items()))
    if isinstance(given, tuple) and isinstance(stored, tuple):
        return len(given) == len(stored) and all(map(_agrees, given, stored))
    return given == stored


def write_checkpoint(path: Path, manifest: RunManifest, state: Arrays) -> None:
    text = np.frombuffer(manifest.model_dump_json().encode(), np.uint8)
    arrays = state | {"charter": text, "format_version": np.asarray(CHECKPOINT_VERSION)}
    write_atomically(path, pack(arrays | {"digest": np.frombuffer(checksum(arrays), np.uint8)}))


def read_checkpoint(path: Path) -> tuple[RunManifest, Arrays]:
    """Read the checkpoint of a run that is to be resumed, as its charter and its state."""
    arrays = checkpoint_arrays(path)
    if arrays["format_version"] < upgrade.FIRST_RESUMABLE_CHECKPOINT:
        raise UserError(
            f"the run in {path.parent} was stopped by an earlier version, and this one cannot "
            f"resume it. {upgrade.FINISHES_OLDER_CHECKPOINTS} can finish it at no new cost. Its "
            "model so far can be used as it is, with `predict` or as a start for --from."
        )
    try:
        arrays = upgrade.checkpoint(arrays)
        return RunManifest.model_validate_json(
            upgrade.manifest(arrays["charter"].tobytes())
        ), arrays
    except (KeyError, ValueError) as error:
        raise UserError(f"cannot read the checkpoint {path}: {error}") from None
