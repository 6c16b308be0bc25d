"""The plan: every release that a training makes, and its noise. It is frozen and public."""

import hashlib
import math
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from flower_raco.constraints.cells import Cells
from flower_raco.data.schema import Schema
from flower_raco.models.model import Blueprint
from flower_raco.settings import Count, Number, Positive, Settings, Share, optional

MAX_SITES = 1_000
MAX_ROUNDS = 250_000
MAX_EPSILON = 10_000
MAX_MOMENTS_WIDTH = 2_000

Trust = Literal["local", "secure", "trusted"]
"""From the strongest to the weakest."""
Statistic = Literal[
    "sizes", "moments", "gradient", "clip_count", "histogram", "soft_histogram", "lifted_moments"
]


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError("a site's name must be printable text")
    return name


SiteName = Annotated[str, Field(max_length=100), AfterValidator(_printable)]
Delta = Annotated[Number, Field(ge=1e-14, lt=1)]


class Part(Settings):
    """A sum over records, and its share of its release's 1 / multiplier^2."""

    statistic: Statistic
    share: Annotated[Share, Field(ge=1e-6)] = 1.0


class Release(Settings):
    """One Poisson sample and the sums over it, which together are one mechanism."""

    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,29}$")]
    parts: Annotated[tuple[Part, ...], Field(min_length=1)]
    noise_multiplier: Annotated[Number, Field(ge=0, le=1e9)]
    mechanism: Literal["gaussian", "laplace", "wishart"] = "gaussian"
    sample_rate: Annotated[Share, Field(ge=1e-6)] = 1.0
    records: Literal["training", "held_out"] = "training"
    wishart: tuple[Count, Annotated[Count, Field(le=100_000)]] | None = optional()
    """The rows and columns of a standard normal G. The noise is scale^2 * G G^T."""

    @model_validator(mode="after")
    def _is_one_mechanism(self) -> Self:
        statistics = [part.statistic for part in self.parts]
        if len(set(statistics)) < len(statistics):
            raise ValueError("a statistic is listed twice")
        if sum(part.share for part in self.parts) > 1 + 1e-12:
            raise ValueError("the parts' shares add up to more than 1")
        if self.mechanism == "laplace" and statistics != ["soft_histogram"]:
            raise ValueError("only a soft histogram, on a sample of its own, takes Laplace noise")
        signs = self.mechanism == "wishart", bool(self.wishart), "lifted_moments" in statistics
        if any(signs) and not (all(signs) and len(statistics) == self.sample_rate == 1):
            raise ValueError("lifted moments, unsampled and alone, take Wishart noise and no other")
        if self.wishart and self.wishart[1] < self.wishart[0] + 2:
            raise ValueError("Wishart noise needs two more columns than rows")
        return self


class Stage(Settings):
    """Releases that are made in turn, `count` times over."""

    releases: Annotated[tuple[Release, ...], Field(min_length=1, max_length=4)]
    count: Count = 1


class Plan(Settings):
    format_version: Literal[1] = 1
    data: Schema
    crossings: Annotated[tuple[tuple[str, ...], ...], Field(min_length=1, max_length=100)]
    stages: Annotated[tuple[Stage, ...], Field(min_length=1, max_length=100)]
    epsilon: Annotated[Positive, Field(le=MAX_EPSILON)] | None
    """What the planner says that the releases cost, or None without noise. Sites check it."""
    delta: Delta
    trust: Trust
    colluders: Annotated[int, Field(strict=True, ge=0)]
    sites: Annotated[Count, Field(le=MAX_SITES)]
    invited: tuple[SiteName, ...] = ()
    """The sites' names, if the job gives them."""
    network: Blueprint | None = optional()
    """None for the linear model."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.rounds > MAX_ROUNDS:
            raise ValueError(f"it has {self.rounds:,} rounds and the limit is {MAX_ROUNDS:,}")
        if self.invited and not len(self.invited) == len(set(self.invited)) == self.sites:
            raise ValueError("it must name each of its sites once")
        if len({release.name for release, _ in self.releases}) < len(self.releases):
            raise ValueError("two releases have the same name")
        if self.data.input and not self.network:
            raise ValueError("a linear model takes only columns")
        statistics = {part.statistic for release, _ in self.releases for part in release.parts}
        if statistics & {"moments", "lifted_moments"} and (
            self.network or self.data.width > MAX_MOMENTS_WIDTH
        ):
            raise ValueError("only a linear model on a narrow table has moments")
        if self.data.range or "lifted_moments" in statistics:
            rows, _ = self.release_in(1).wishart or (0, 0)
            if (self.rounds, self.data.outputs, rows) != (1, 1, self.data.width + 1):
                raise ValueError("least squares is one release of its own lifted moments")
        _ = self.layout
        return self

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    @cached_property
    def layout(self) -> Cells:
        """The cells, with numbers in place of the names that sites give at enrolment."""
        return self.cells(self.invited or tuple(map(str, range(1, self.sites + 1))))

    def cells(self, sites: tuple[str, ...]) -> Cells:
        return Cells(self.data, self.crossings, sites)

    @property
    def releases(self) -> list[tuple[Release, int]]:
        """Each kind of release, and how often it is made."""
        return [(release, stage.count) for stage in self.stages for release in stage.releases]

    @property
    def rounds(self) -> int:
        return sum(count for _, count in self.releases)

    def release(self, name: str) -> Release:
        return next(release for release, _ in self.releases if release.name == name)

    def release_in(self, round_number: int) -> Release:
        """What a round releases. Rounds count from 1."""
        index = round_number - 1
        for stage in self.stages:
            if 0 <= index < (length := stage.count * len(stage.releases)):
                return stage.releases[index % len(stage.releases)]
            index -= length
        raise IndexError(f"the plan has no round {round_number}")

    def shape(self, statistic: Statistic) -> tuple[int, ...]:
        return self._shapes[statistic]

    @cached_property
    def _shapes(self) -> dict[Statistic, tuple[int, ...]]:
        width, cells = self.data.width, self.layout
        return {
            "sizes": (cells.count,),
            "moments": (width, width),
            "gradient": (self.network.size,) if self.network else (self.data.outputs, width),
            "clip_count": (1,),
            "histogram": cells.shape,
            "soft_histogram": cells.shape,
            # The upper triangle, since the lower would repeat its noise.
            "lifted_moments": (math.comb(width + 2, 2),),
        }

    def sensitivity(self, release: Release, statistic: Statistic) -> float:
        """The most that one person moves a sum: in L2 norm, or in L1 norm for Laplace noise."""
        partitions = len(self.crossings)  # A record is counted once in each.
        match statistic:
            case "moments" | "gradient":
                return 1.0
            case "lifted_moments":  # The norm of z, where a person adds z zT.
                return math.sqrt(2)
            case "clip_count":
                return 0.5
            case "histogram":
                return math.sqrt(partitions * (1 - 1 / len(self.data.classes)))
            case "sizes" | "soft_histogram":
                return partitions if release.mechanism == "laplace" else math.sqrt(partitions)

    def scale(self, release: Release, statistic: Statistic) -> float:
        """The deviation of the Gaussian noise, or the scale of the Laplace, that a part needs."""
        share = next(part.share for part in release.parts if part.statistic == statistic)
        return self.sensitivity(release, statistic) * release.noise_multiplier / math.sqrt(share)

    @property
    def site_share(self) -> float:
        """How much of the needed noise's variance each site adds."""
        match self.trust:
            case "local":
                return 1.0
            case "secure":
                return 1 / max(1, self.sites - self.colluders)
            case "trusted":
                return 0.0

    @property
    def server_share(self) -> float:
        return 1.0 if self.trust == "trusted" else 0.0

    @property
    def is_lifted(self) -> bool:
        return self.release_in(1).mechanism == "wishart"

    @property
    def is_masked(self) -> bool:
        return self.trust == "secure" and self.sites > 1

    def wishart_columns(self, release: Release, share: float | None = None) -> int:
        """Those of one share of the noise, or of all. Independent Wisharts add their columns."""
        if share is None:
            each, own = (
                self.wishart_columns(release, s) for s in (self.site_share, self.server_share)
            )
            return self.sites * each + own
        return math.ceil(share * release.wishart[1] - 1e-9) if release.wishart else 0

    def sigma(self, release: Release, statistic: Statistic) -> float:
        """The standard deviation of all the noise in each coordinate of the sites' total."""
        if release.wishart:
            return self.scale(release, statistic) ** 2 * math.sqrt(self.wishart_columns(release))
        shares = self.sites * self.site_share + self.server_share
        unit_variance = 2 if release.mechanism == "laplace" else 1
        return self.scale(release, statistic) * math.sqrt(shares * unit_variance)
