"""One training's state at the coordinator, and its checkpoint."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from flower_raco.arrays import Arrays, Floats, pack, unpack
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.errors import UserError, listing
from flower_raco.files import write_atomically
from flower_raco.job.job import Job
from flower_raco.job.planning import noise_of
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.protocol import Enrolment, Envelope, Round
from flower_raco.server.algorithm import Algorithm
from flower_raco.server.migration import from_version_1, from_version_2
from flower_raco.settings import Settings, require_format
from flower_raco.statistics.query import Query

CHECKPOINT_VERSION = 3
CHECKS = ("check", "held_out")
"""The releases that measure the finished model, whatever the algorithm."""


class Charter(Settings):
    """What was fixed at enrolment."""

    training: str
    job: Job
    plan: Plan
    roster: tuple[Enrolment, ...]
    trials: tuple[str, ...] = ()

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(entry.site for entry in self.roster)

    def require_same(
        self, folder: Path, job: Job, sites: Sequence[str], is_alike: bool = True
    ) -> None:
        """For resuming. `is_alike` says whether the rest of what the caller knows agrees."""
        if not is_alike or job.to_toml() != self.job.to_toml():
            raise UserError(f"the training in {folder} began with another job; use that")
        if sites and set(sites) != set(self.sites):
            raise UserError(f"the training in {folder} has the sites {listing(self.sites)}")


@dataclass
class Training:
    charter: Charter
    algorithm: Algorithm
    finished_rounds: int = 0
    exchanges: int = 0
    seeded: bool = False
    kept: Arrays = field(default_factory=dict)
    """The released sizes and histograms that the checks are read from."""
    _pending: Envelope | None = None

    @property
    def release(self) -> Release:
        return self.charter.plan.release_in(self.finished_rounds + 1)

    @property
    def record(self) -> dict[str, Any]:
        """What a report says of how the training went."""
        return {
            "training": self.charter.training,
            "exchanges": self.exchanges,
            "seeded": self.seeded,
        }

    @property
    def request(self) -> Envelope:
        """The next request. It is kept as bytes, since sites answer only an exact repeat."""
        if self._pending is None:
            charter, is_check = self.charter, self.release.name in CHECKS
            query = Query(self.algorithm.model) if is_check else self.algorithm.query(self.release)
            number = self.finished_rounds + 1
            header = Round(training=charter.training, number=number, roster=charter.roster)
            self._pending = Envelope(header.to_bytes(), query.to_bytes())
        return self._pending

    def advance(self, sums: Sums) -> None:
        release = self.release
        if "sizes" in sums:
            self.kept[f"{release.records}.sizes"] = sums["sizes"]
        if release.name in CHECKS:
            self.kept[release.name] = sums["histogram"]
        else:
            self.algorithm.update(release, sums, self.finished_rounds + 1)
        self.finished_rounds += 1
        self.exchanges += 1
        self._pending = None

    def checks(self) -> dict[str, NoisyHistogram]:
        plan = self.charter.plan

        def sizes(name: str) -> Floats:
            return self.kept[f"{plan.release(name).records}.sizes"]

        return {
            name: NoisyHistogram.released(self.kept[name], sizes(name), *noise_of(plan, name))
            for name in CHECKS
            if name in self.kept
        }

    def save(self, path: Path) -> None:
        """The checkpoint holds only what the coordinator has seen or worked out."""
        texts = {"charter": self.charter.model_dump_json().encode()}
        if self.finished_rounds < self.charter.plan.rounds:
            texts |= {"header": self.request.header, "body": self.request.body}
        arrays = {
            "format_version": CHECKPOINT_VERSION,
            "finished_rounds": self.finished_rounds,
            "exchanges": self.exchanges,
            "seeded": self.seeded,
            **{name: np.frombuffer(text, np.uint8) for name, text in texts.items()},
            **{f"kept.{name}": array for name, array in self.kept.items()},
            **{f"algorithm.{name}": array for name, array in self.algorithm.state().items()},
        }
        write_atomically(path, pack(arrays | {"digest": _digest(arrays)}))

    def restore(self, arrays: Arrays) -> None:
        self.finished_rounds = int(arrays["finished_rounds"])
        self.exchanges = int(arrays["exchanges"])
        self.seeded = bool(arrays["seeded"])
        self.kept = _within(arrays, "kept.")
        state = _within(arrays, "algorithm.")
        if arrays["format_version"] == 1:
            state = from_version_1(state, self.algorithm.state(), self.charter.job)
        elif arrays["format_version"] == 2:
            state = from_version_2(state, self.charter.job)
        self.algorithm.restore(state)
        if "header" in arrays:
            self._pending = Envelope(arrays["header"].tobytes(), arrays["body"].tobytes())


def _digest(arrays: Mapping[str, Any]) -> NDArray[np.uint8]:
    """A damaged state would spend the remaining rounds on a spoilt model."""
    digest = hashlib.sha256()
    for name in sorted(set(arrays) - {"digest"}):
        array = np.asarray(arrays[name], order="C")
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _within(arrays: Arrays, prefix: str) -> Arrays:
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


def read_checkpoint(path: Path) -> tuple[Charter, Arrays]:
    try:
        arrays = unpack(path.read_bytes())
        require_format(arrays["format_version"], path, CHECKPOINT_VERSION)
        is_digested = "digest" in arrays or arrays["format_version"] != 1
        if is_digested and not np.array_equal(arrays["digest"], _digest(arrays)):
            raise ValueError("it is damaged")
        return Charter.model_validate_json(arrays["charter"].tobytes()), arrays
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"cannot read the checkpoint {path}: {error}") from None
