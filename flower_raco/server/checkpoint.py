"""The file from which a stopped run goes on. It holds only what the coordinator has seen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from flower_raco.arrays import Arrays, digest_of, pack, unpack
from flower_raco.errors import UserError, listing
from flower_raco.files import write_atomically
from flower_raco.job.job import Job
from flower_raco.privacy.plan import Plan
from flower_raco.protocol import Enrolment
from flower_raco.report.origin import Origin
from flower_raco.server.migration import renamed, with_earlier_defaults
from flower_raco.settings import Settings, optional, require_format

CHECKPOINT_VERSION = 5
_RENAMED_IN = 3
"""The format since which the arrays have their current names."""


class Charter(Settings):
    """What is fixed at enrolment for the whole run: its id, job, plan and roster."""

    training: str
    job: Job
    plan: Plan
    roster: tuple[Enrolment, ...]
    trials: tuple[str, ...] = ()
    """The labels of a frontier's or a search's trials, or the name of a query."""
    start: Origin | None = optional()

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(entry.site for entry in self.roster)

    def require_same(
        self, folder: Path, job: Job, sites: Sequence[str], is_alike: bool = True
    ) -> Job:
        """Refuse to resume with another job or other sites, and return the job as it began.

        That is the job itself, or the job with the defaults of the version that began it.
        `is_alike` says whether all else that the caller knows of the run agrees.
        """
        readings = job, with_earlier_defaults(job)
        begun = next((each for each in readings if _fixed(each) == _fixed(self.job)), None)
        if not (is_alike and begun):
            raise UserError(f"the training in {folder} began with another job; use that")
        if sites and set(sites) != set(self.sites):
            raise UserError(f"the training in {folder} has the sites {listing(self.sites)}")
        return begun

    def require_start(self, folder: Path, start: Origin | None) -> None:
        """Refuse to resume from another earlier run than the one that the training started from."""
        if self.start and not (start and start.digest == self.start.digest):
            raise UserError(f"the training in {folder} started from {self.start.title}; give that")
        if start and not self.start:
            raise UserError(f"the training in {folder} started from no earlier run; give none")


def _fixed(job: Job) -> str:
    """What a resumed run must keep. It may lower the micro-batch, on which no release depends."""
    model = job.model.model_copy(update={"micro_batch": None})
    return job.model_copy(update={"model": model}).to_toml()


def write_checkpoint(path: Path, charter: Charter, state: Arrays) -> None:
    text = np.frombuffer(charter.model_dump_json().encode(), np.uint8)
    arrays = state | {"charter": text, "format_version": np.asarray(CHECKPOINT_VERSION)}
    write_atomically(path, pack(arrays | {"digest": np.frombuffer(_digest(arrays), np.uint8)}))


def read_checkpoint(path: Path) -> tuple[Charter, Arrays]:
    """Read a checkpoint of any format, with its arrays under their current names."""
    try:
        arrays = unpack(path.read_bytes())
        require_format(version := arrays["format_version"], path, CHECKPOINT_VERSION)
        if ("digest" in arrays or version != 1) and arrays["digest"].tobytes() != _digest(arrays):
            raise ValueError("it is damaged")
        charter = Charter.model_validate_json(arrays["charter"].tobytes())
        return charter, arrays if version >= _RENAMED_IN else renamed(arrays)
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"cannot read the checkpoint {path}: {error}") from None


def _digest(arrays: Arrays) -> bytes:
    """A checksum of the arrays, since a damaged state would waste the remaining rounds."""
    return digest_of((name, arrays[name]) for name in sorted(set(arrays) - {"digest"}))
