"""The plan: every release that a training makes, and its noise. It is frozen and public."""

import hashlib
import math
from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, model_validator

from flower_raco.core.base import migrations
from flower_raco.core.base.settings import (
    Count,
    Number,
    Positive,
    Settings,
    Share,
    listed_in,
    optional,
)
from flower_raco.core.models.families import ModelFamily, planned_family
from flower_raco.core.models.model import NetworkSignature
from flower_raco.core.privacy.mechanisms import (
    MAX_NOISE_MULTIPLIER,
    MECHANISMS,
    Composable,
    Mechanism,
)
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.base import Dimensions, Statistic
from flower_raco.core.statistics.registry import STATISTICS

MAX_SITES = 1_000
MAX_ROUNDS = 250_000
MAX_EPSILON = 10_000

Trust = Literal["local", "secure", "trusted"]
"""The trust modes, from the strongest to the weakest."""


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError("a site's name must be printable text")
    return name


SiteName = Annotated[str, Field(max_length=100), AfterValidator(_printable)]
Delta = Annotated[Number, Field(ge=1e-14, lt=1)]


def numbered(sites: int) -> tuple[str, ...]:
    """Numbers to stand for the names of so many sites, until they give their own."""
    return tuple(map(str, range(1, sites + 1)))


class Role(StrEnum):
    """What the coordinator does with a release. It makes no difference to a site or to the cost."""

    PRELIMINARY = "survey"
    """The release describes the records, and needs no model."""
    STEP = "step"
    """The release serves to move the model."""
    EVALUATION = "check"
    """The release measures a finished model."""


class Part(Settings):
    """A sum over records, and its share of its release's 1 / noise_multiplier^2."""

    statistic: Annotated[str, Field(max_length=100), listed_in(STATISTICS)]
    share: Annotated[Share, Field(ge=1e-6)] = 1.0


class Release(Settings):
    """One Poisson sample and the sums over it, which together are one mechanism."""

    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,29}$")]
    parts: Annotated[tuple[Part, ...], Field(min_length=1)]
    noise_multiplier: Annotated[Number, Field(ge=0, le=MAX_NOISE_MULTIPLIER)]
    mechanism: Annotated[str, Field(max_length=100), listed_in(MECHANISMS)] = "gaussian"
    sample_rate: Annotated[Share, Field(ge=1e-6)] = 1.0
    records: Literal["training", "held_out"] = "training"
    wishart: tuple[Count, Annotated[Count, Field(le=100_000)]] | None = None
    """The rows and columns of a standard normal G. The noise is scale^2 * G G^T."""
    role: Role = Role.STEP
    trial: Annotated[int, Field(strict=True, ge=0, lt=100)] = 0
    """The trial of a frontier or a search that it serves, from 1. The plan's own have 0."""
    set_aside: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether it sums over the people who are set aside, and not over the rest of the table."""

    @model_validator(mode="after")
    def _is_one_mechanism(self) -> Self:
        statistics = [part.statistic for part in self.parts]
        if len(set(statistics)) < len(statistics):
            raise ValueError("a statistic is listed twice")
        if sum(part.share for part in self.parts) > 1 + 1e-12:
            raise ValueError("the parts' shares add up to more than 1")
        if self.set_aside and self.records != "training":
            raise ValueError("people are set aside only from the training table")
        self.noise.require_fit(self)
        return self

    @property
    def noise(self) -> Mechanism:
        return MECHANISMS[self.mechanism]

    @property
    def statistics(self) -> list[Statistic]:
        return [STATISTICS[part.statistic]() for part in self.parts]


class Stage(Settings):
    """Releases that are made in turn, `count` times over."""

    releases: Annotated[tuple[Release, ...], Field(min_length=1, max_length=4)]
    count: Count = 1
    spare: Annotated[int, Field(strict=True, ge=0)] = 0
    """How many of the `count` passes are made only in place of lost ones. All are charged."""

    @property
    def role(self) -> Role:
        return self.releases[0].role


class Plan(Settings):
    """Every release that a run may make, with its noise, fixed before a record is touched."""

    format_version: Literal[2] = 2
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
    network: NetworkSignature | None = None
    """The network that is trained, or None for the linear model."""
    min_sites: Count | None = None
    """The fewest sites with which the training goes on. Without it, every round needs them all."""
    label_apart: Annotated[bool, Field(strict=True)] = False
    """Whether the label has a partition of its own, and is crossed with none of the `crossings`."""
    set_aside: Annotated[Number, Field(ge=0.01, le=0.5)] | None = optional()
    """The chance with which a site sets each person of its training table aside, for the run.

    A release that is marked `set_aside` sums over those people, and any other over the rest.
    """

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, given: Any) -> Any:
        return migrations.plan(given)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.rounds > MAX_ROUNDS:
            raise ValueError(f"it has {self.rounds:,} rounds and the limit is {MAX_ROUNDS:,}")
        if self.invited and not len(self.invited) == len(set(self.invited)) == self.sites:
            raise ValueError("it must name each of its sites once")
        if self.min_sites and self.min_sites >= self.sites:
            raise ValueError("min_sites must be below its number of sites")
        if self.min_sites and not all(isinstance(r.noise, Composable) for r, _ in self.releases):
            raise ValueError("a plan with Wishart noise cannot go on without a site")
        if len({release.name for release, _ in self.releases}) < len(self.releases):
            raise ValueError("two releases have the same name")
        if bool(self.set_aside) != any(release.set_aside for release, _ in self.releases):
            raise ValueError("it must give a share to set aside just if a release needs one")
        if self.data.input and planned_family(self.network).has_coefficients:
            raise ValueError("a linear model takes only columns")
        statistics = [each for release, _ in self.releases for each in release.statistics]
        for statistic in statistics:
            statistic.require_fit(self.dimensions)
            if not statistic.is_outer_product and statistic.needs_range != bool(self.data.range):
                raise ValueError(f"a label of this kind has no {statistic.title}")
        for release, count in self.releases:
            if release.wishart:
                self._require_alone(release, count, rows=release.wishart[0])
        return self

    def _require_alone(self, moments: Release, count: int, rows: int) -> None:
        """Refuse a plan in which anything else touches the people of a Wishart release.

        No cost is known for Wishart noise in composition. So any other release must be on people
        who are set aside, and the moments on the rest of the same table.
        """
        others = [release for release, _ in self.releases if release is not moments]
        is_on_rest = moments.records == "training" and not moments.set_aside
        is_alone = not others or (is_on_rest and all(release.set_aside for release in others))
        if not is_alone or (count, self.data.outputs, rows) != (1, 1, self.data.width + 1):
            raise ValueError(
                "least squares is one release of its own lifted moments, and any other must be of "
                "people who are set aside"
            )

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a plan that was sent or stored, and keep its `text` as it is.

        Args:
            text: The plan's JSON.
        """
        plan = cls.model_validate_json(text)
        vars(plan)["text"] = text
        return plan

    @cached_property
    def text(self) -> str:
        """The plan's JSON. It is written once, and then sent and stored unchanged."""
        return self.model_dump_json()

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 of `text`, on which masks and the names of snapshots depend."""
        return hashlib.sha256(self.text.encode()).digest()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the plan with the fields in `update` replaced, and without its cached `text`."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return cast(Self, self.model_construct(**{**fields, **(update or {})}))

    @cached_property
    def outline(self) -> str:
        """A digest of all but the `calibration`, so that it is the same on every machine."""
        calibrated = {"__all__": {"releases": {"__all__": {"noise_multiplier", "wishart"}}}}
        text = self.model_dump_json(exclude={"stages": calibrated})
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def label(self) -> str:
        """A short id by which a coordinator and an operator tell that they mean one plan."""
        return self.outline[:12]

    @property
    def calibration(self) -> list[float]:
        """The numbers that calibration found: each release's noise multiplier and G's shape."""
        found = ((r.noise_multiplier, *(r.wishart or (0, 0))) for r, _ in self.releases)
        return [number for numbers in found for number in numbers]

    @cached_property
    def strata(self) -> Strata:
        """The strata, with numbers in place of the names that sites give at enrolment."""
        return self.strata_of(self.invited or numbered(self.sites))

    def strata_of(self, sites: tuple[str, ...]) -> Strata:
        return Strata(self.data, self.crossings, sites, label_apart=self.label_apart)

    @property
    def releases(self) -> list[tuple[Release, int]]:
        """Each kind of release, and how often it is made."""
        return [(release, stage.count) for stage in self.stages for release in stage.releases]

    @property
    def rounds(self) -> int:
        return sum(count for _, count in self.releases)

    def release(self, role: Role, records: str = "training") -> Release:
        """The plan's own first release that has this role, on these records."""
        wanted = role, records, 0
        return next(r for r, _ in self.releases if (r.role, r.records, r.trial) == wanted)

    def count_of(self, release: Release) -> int:
        return next(count for each, count in self.releases if each.name == release.name)

    def release_in(self, round_number: int) -> Release:
        """The release that a round makes. Rounds count from 1."""
        stage, rounds = self.stage_of(round_number)
        return stage.releases[rounds.index(round_number) % len(stage.releases)]

    def stage_of(self, round_number: int) -> tuple[Stage, range]:
        """The stage in which a round lies, and the numbers of all that stage's rounds."""
        first = 1
        for stage in self.stages:
            rounds = range(first, first + stage.count * len(stage.releases))
            if round_number in rounds:
                return stage, rounds
            first = rounds.stop
        raise IndexError(f"the plan has no round {round_number}")

    @property
    def family(self) -> ModelFamily:
        """What the plan tells of its model's family."""
        return self.dimensions.family

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.strata, self.network)

    def shape(self, statistic: str) -> tuple[int, ...]:
        return self._shapes[statistic]

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: kind().shape(self.dimensions) for name, kind in STATISTICS.items()}

    def spans(self, release: Release) -> Mapping[str, slice]:
        """Where each part lies in the release's one vector."""
        spans, end = {}, 0
        for part in release.parts:
            spans[part.statistic] = slice(end, end := end + self._lengths[part.statistic])
        return spans

    def length(self, release: Release) -> int:
        return sum(self._lengths[part.statistic] for part in release.parts)

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self._shapes.items()}

    def sensitivity(self, release: Release, statistic: str) -> float:
        """The most that one person moves a sum, in the norm of the release's mechanism."""
        return release.noise.sensitivity(STATISTICS[statistic](), self.dimensions)

    def scale(self, release: Release, statistic: str) -> float:
        """The scale of the noise that a part needs. For Gaussian noise it is the deviation."""
        share = next(part.share for part in release.parts if part.statistic == statistic)
        return self.sensitivity(release, statistic) * release.noise_multiplier / math.sqrt(share)

    def noise_terms(self, release: Release) -> dict[str, Any]:
        """Return the parameters of a release's noise, from which anyone can recompute epsilon."""
        return release.noise.terms(self, release)

    def share_among(self, sites: int) -> float:
        """How much of the needed noise's variance each site adds in a round of so many sites.

        Under `secure`, the shares of all but the colluders then add up to the whole.
        """
        match self.trust:
            case "local":
                return 1.0
            case "secure":
                return 1 / max(1, sites - self.colluders)
            case "trusted":
                return 0.0

    @property
    def site_share(self) -> float:
        """A site's share of the noise while no site has left. It is never less."""
        return self.share_among(self.sites)

    @property
    def server_share(self) -> float:
        return 1.0 if self.trust == "trusted" else 0.0

    @property
    def is_masked(self) -> bool:
        return self.trust == "secure" and self.sites > 1

    def sigma(self, release: Release, statistic: str, sites: int | None = None) -> float:
        """The deviation of the noise in a coordinate of the total of `sites` sites, or all."""
        scale, sites = self.scale(release, statistic), sites or self.sites
        site, server = (
            release.noise.deviation(release, scale, share)
            for share in (self.share_among(sites), self.server_share)
        )
        return math.sqrt(sites * site**2 + server**2)


def _from_text(given: Plan | str) -> Plan:
    if not isinstance(given, Plan | str):
        raise ValueError("must be a plan's JSON, as text")
    return given if isinstance(given, Plan) else Plan.from_text(given)


PlanAsText = Annotated[Plan, PlainValidator(_from_text), PlainSerializer(lambda plan: plan.text)]
"""A plan within a message or a checkpoint. It is held as text, so that it keeps its digest."""
