"""Writes and reads the checkpoint, from which a stopped run is resumed.

A checkpoint holds only what the coordinator has seen, and so no records.
"""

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

_MAY_CHANGE_ON_RESUMING = {"module", "micro_batch"}
"""The `[model]` keys that may change when a run is resumed. No released value depends on them."""
_ALWAYS_COMPARED = {"kind", "name", "variant"}
"""The keys that must match the stored job on resuming, even if the user's job omits them."""


class RunManifest(Settings):
    """Everything that is fixed for the whole run once the sites have enrolled.

    Attributes:
        training: The run's random id, under which the sites' ledgers charge it.
        job: The job as it was when the run began.
        plan: Every noisy sum that the run may release, with its noise. The plan's exact text is
            kept.
        roster: The enrolled sites, with their keys.
        trials: The label of each model in a sweep of a bound (`frontier`) or a search over
            settings, or the name of a query.
        start: The earlier run that was the warm start, if any.
    """

    training: str
    job: Job
    plan: PlanAsText
    roster: tuple[Enrolment, ...]
    trials: tuple[str, ...] = ()
    start: EarlierRun | None = optional()

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the enrolled sites, in the run's fixed order (that of `roster`)."""
        return tuple(entry.site for entry in self.roster)

    def job_to_resume(self, folder: Path, job: Job) -> Job:
        """Return a stopped run's original job, after checking that the user's job agrees with it.

        A key that the user's job leaves out keeps its stored value, whatever its default is now.

        Args:
            folder: The run's folder, for the error message.
            job: The job that the user gave for resuming.

        Raises:
            UserError: If `job` states a value that differs from the stored one.
        """
        if job.model.indicators == "auto" != self.job.model.indicators:
            as_stored = {"indicators": self.job.model.indicators}
            job = job.replace(model=job.model.model_copy(update=as_stored))
        if not _agrees(dict(job), dict(self.job)):
            raise different_job_error(folder)
        model = self.job.model.model_copy(
            update={key: getattr(job.model, key) for key in _MAY_CHANGE_ON_RESUMING}
        )
        # The trials of a search take their own defaults for the keys that are not given.
        current = job.strategy.model_dump()
        changed = {key: value for key, value in self.job.strategy if current.get(key) != value}
        return self.job.replace(model=model, strategy=job.strategy.given | changed)

    def require_sites(self, folder: Path, sites: Sequence[str] | int) -> None:
        """Check that a run is resumed with the sites that it began with.

        Args:
            folder: The run's folder, for the error message.
            sites: The sites that the caller named, or their number. With none, nothing is checked.

        Raises:
            UserError: If the sites differ from those that enrolled in the run.
        """
        agree = sites == len(self.sites) if isinstance(sites, int) else {*sites} == {*self.sites}
        if sites and not agree:
            raise UserError(f"the run in {folder} has the sites {listing(self.sites)}; use those")

    def require_warm_start(self, folder: Path, start: EarlierRun | None) -> None:
        """Check that a run is resumed with the warm start that it began with.

        Args:
            folder: The run's folder, for the error message.
            start: The warm start that the caller gave, if any.

        Raises:
            UserError: If the warm start is missing, new or a different model.
        """
        if self.start and not (start and start.digest == self.start.digest):
            raise UserError(f"the run in {folder} started from {self.start.title}; give it again")
        if start and not self.start:
            raise UserError(f"the run in {folder} had no warm start; resume it without one")


def different_job_error(folder: Path) -> UserError:
    """Return the error for resuming a run with a job other than its own.

    Args:
        folder: The run's folder.
    """
    return UserError(f"the run in {folder} began with another job; resume it with the original job")


def _agrees(given: object, stored: object) -> bool:
    """Return whether every setting that is explicit in `given` has the same value in `stored`.

    The entries of lists and dicts must also be in the same order.
    """
    if isinstance(given, BaseModel) and isinstance(stored, BaseModel):
        keys = given.model_fields_set | (_ALWAYS_COMPARED & set(type(given).model_fields))
        return all(
            _agrees(getattr(given, key), getattr(stored, key, None))
            for key in keys - _MAY_CHANGE_ON_RESUMING
        )
    if isinstance(given, dict) and isinstance(stored, dict):
        return _agrees(tuple(given.items()), tuple(stored.items()))
    if isinstance(given, tuple) and isinstance(stored, tuple):
        return len(given) == len(stored) and all(map(_agrees, given, stored))
    return given == stored


def write_checkpoint(path: Path, manifest: RunManifest, state: Arrays) -> None:
    """Write a checkpoint atomically, with its format version and a checksum.

    Args:
        path: The file to write.
        manifest: What is fixed for the whole run.
        state: The progress of the rounds, and the state of the training run or query.
    """
    text = np.frombuffer(manifest.model_dump_json().encode(), np.uint8)
    arrays = state | {"charter": text, "format_version": np.asarray(CHECKPOINT_VERSION)}
    write_atomically(path, pack(arrays | {"digest": np.frombuffer(checksum(arrays), np.uint8)}))


def read_checkpoint(path: Path) -> tuple[RunManifest, Arrays]:
    """Read the checkpoint of a run that is to be resumed.

    Args:
        path: The checkpoint's file.

    Returns:
        The run's manifest (its id, job, plan and sites), and all the checkpoint's arrays in the
        current format.

    Raises:
        UserError: If the file is damaged, or its format is too old or too new.
    """
    arrays = checkpoint_arrays(path)
    if arrays["format_version"] < upgrade.FIRST_RESUMABLE_CHECKPOINT:
        raise UserError(
            f"the run in {path.parent} was stopped by an earlier version, and this one cannot "
            f"resume it. {upgrade.FINISHES_OLDER_CHECKPOINTS} can finish it at no new cost in "
            "privacy. Its model so far can be used as is, by `predict` or as a warm start (--from)."
        )
    try:
        arrays = upgrade.checkpoint(arrays)
        manifest = upgrade.manifest(arrays["charter"].tobytes())
        return RunManifest.model_validate_json(manifest), arrays
    except (KeyError, ValueError) as error:
        raise UserError(f"cannot read the checkpoint {path}: {error}") from None
