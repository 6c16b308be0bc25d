"""One training's state at the coordinator, and its checkpoint."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from flower_raco.arrays import Arrays, pack, unpack
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.errors import UserError, listing
from flower_raco.files import write_atomically
from flower_raco.job.job import Job
from flower_raco.job.planning import noise_of
from flower_raco.job.spares import HALVED
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.protocol import Enrolment, Envelope, Round
from flower_raco.server.algorithm import Algorithm
from flower_raco.server.census import Census
from flower_raco.server.migration import from_version_1, from_version_2
from flower_raco.server.rota import Rota
from flower_raco.settings import Settings, require_format
from flower_raco.statistics.broadcast import Broadcast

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


class Training:
    def __init__(self, charter: Charter, algorithm: Algorithm) -> None:
        self.charter, self.algorithm = charter, algorithm
        self.rota = Rota(charter.plan, np.zeros(len(charter.roster), np.int64))
        self.census = Census(charter.plan.strata_of(charter.sites))
        self.exchanges, self.seeded = 0, False
        self.held_back = 0.0
        """As `Sites` has it. On resuming, a site may be within a deadline and unable to say so."""
        self.kept: Arrays = {}
        """What the checks are read from, and a release's first half until the second comes."""
        self._pending: Envelope | None = None

    @property
    def left(self) -> dict[str, int]:
        """The sites that have been given up, each with the round in which that was."""
        rounds = zip(self.charter.sites, self.rota.left_in.tolist(), strict=True)
        return {site: number for site, number in rounds if number}

    @property
    def present(self) -> list[str]:
        left = self.left
        return [site for site in self.charter.sites if site not in left]

    @property
    def record(self) -> dict[str, Any]:
        """What a report says of how the training went."""
        return {
            "training": self.charter.training,
            "exchanges": self.exchanges,
            "seeded": self.seeded,
            "left": self.left,
            "unchecked": {name: self._absent_from(name) for name in CHECKS if name in self.kept},
        }

    @property
    def request(self) -> Envelope:
        """The next request. It is kept as bytes, since sites answer only an exact repeat."""
        if self._pending is None:
            charter, release = self.charter, self.rota.release
            is_check = release.name in CHECKS
            broadcast = (
                Broadcast(self.algorithm.model) if is_check else self.algorithm.broadcast(release)
            )
            header = Round(
                training=charter.training,
                number=self.rota.number,
                roster=charter.roster,
                left=tuple(self.left),
            )
            self._pending = Envelope(header.to_bytes(), broadcast.to_bytes())
        return self._pending

    def advance(self, sums: Sums) -> None:
        """Take in the total of the round at hand."""
        plan, release, number = self.charter.plan, self.rota.release, self.rota.number
        if plan.min_sites and "sizes" in sums and release.name not in CHECKS:
            sigma = plan.sigma(release, "sizes", len(self.present))
            self.census.observe(sums["sizes"], sigma, release.sample_rate)
            self.algorithm.recount(self.census.sizes.copy())
        ends_stage = self.rota.count_answer()
        self.exchanges, self._pending = self.exchanges + 1, None
        if release.name not in HALVED:
            self.algorithm.update(release, sums, number)
        elif not ends_stage:
            self.kept |= {f"half.{part}": values for part, values in sums.items()}
        elif first := self._first_half():
            mean = {part: (first[part] + values) / 2 for part, values in sums.items()}
            self._take_whole(release, mean, number, rounds=2)
        else:
            self._take_whole(release, sums, number, rounds=1)

    def give_up(self, sites: Sequence[str]) -> None:
        """Leave the round at hand unsummed, and go on without these sites."""
        release, number = self.rota.release, self.rota.number
        if first := self._first_half():
            self._take_whole(release, first, number - 1, rounds=1)
        self.census.lose(list(sites), len(sites) / len(self.present))
        self.algorithm.recount(self.census.sizes.copy())
        self.rota.give_up(map(self.charter.sites.index, sites))
        self.exchanges, self._pending = self.exchanges + 1, None

    def checks(self) -> dict[str, NoisyHistogram]:
        plan = self.charter.plan

        def check(name: str) -> NoisyHistogram:
            sites = plan.sites - len(self._absent_from(name))
            noise = noise_of(plan, name, sites, int(self.kept.get(f"{name}.rounds", 1)))
            sizes = self.kept[f"{plan.release(name).records}.sizes"]
            return NoisyHistogram.released(self.kept[name], sizes, *noise)

        return {name: check(name) for name in CHECKS if name in self.kept}

    def _first_half(self) -> Arrays:
        half = _within(self.kept, "half.")
        self.kept = {key: array for key, array in self.kept.items() if not key.startswith("half.")}
        return half

    def _take_whole(self, release: Release, sums: Sums, number: int, rounds: int) -> None:
        """A survey or a check, as the mean of so many rounds that end with this one."""
        if "sizes" in sums:
            self.kept[f"{release.records}.sizes"] = sums["sizes"]
        if release.name in CHECKS:
            self.kept[release.name] = sums["histogram"]
            self.kept[f"{release.name}.rounds"] = np.asarray(rounds)
            self.kept[f"{release.name}.number"] = np.asarray(number)
        else:
            self.algorithm.update(release, sums, number)

    def _absent_from(self, check: str) -> list[str]:
        return [site for site, left in self.left.items() if left <= self.kept[f"{check}.number"]]

    def save(self, path: Path) -> None:
        """The checkpoint holds only what the coordinator has seen or worked out."""
        texts = {"charter": self.charter.model_dump_json().encode()}
        if not self.rota.is_over:
            texts |= {"header": self.request.header, "body": self.request.body}
        arrays = {
            "format_version": CHECKPOINT_VERSION,
            "finished_rounds": self.rota.passed,
            "answered": self.rota.answered,
            "left_in": self.rota.left_in,
            "exchanges": self.exchanges,
            "seeded": self.seeded,
            "held_back": self.held_back,
            **{name: np.frombuffer(text, np.uint8) for name, text in texts.items()},
            **{f"kept.{name}": array for name, array in self.kept.items()},
            **{f"census.{name}": array for name, array in self.census.state().items()},
            **{f"algorithm.{name}": array for name, array in self.algorithm.state().items()},
        }
        write_atomically(path, pack(arrays | {"digest": _digest(arrays)}))

    def restore(self, arrays: Arrays) -> None:
        self.rota.passed = int(arrays["finished_rounds"])
        if self.charter.plan.min_sites:  # Earlier formats have no such plans.
            self.rota.answered, self.rota.left_in = (
                int(arrays["answered"]),
                arrays["left_in"].copy(),
            )
            self.census.restore(arrays, "census.")
        self.exchanges = int(arrays["exchanges"])
        self.seeded = bool(arrays["seeded"])
        self.held_back = float(arrays.get("held_back", 0.0))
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
