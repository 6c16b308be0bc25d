"""The plan: all the noisy sums that a run may request, and their noise. It is fixed and public.

A *release* is a set of noisy sums that the sites send in one round. The coordinator makes the plan
before any record is read. Each site then checks the plan and works out its cost independently.
"""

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
from flower_raco.core.models.families import ModelFamily
from flower_raco.core.models.model import NetworkSignature
from flower_raco.core.privacy import mechanisms
from flower_raco.core.privacy.mechanisms import MAX_NOISE_MULTIPLIER, MECHANISMS, Mechanism
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.base import Dimensions, Statistic
from flower_raco.core.statistics.columns import consecutive_slices
from flower_raco.core.statistics.registry import STATISTICS

MAX_SITES = 1_000
"""The most sites in one plan."""
MAX_ROUNDS = 250_000
"""The most rounds in one plan."""
MAX_EPSILON = 10_000
"""The largest epsilon that a plan or a budget may state."""
MIN_DELTA = 1e-14
"""The smallest delta that a plan or a budget may state."""

Trust = Literal["local", "secure", "trusted"]
"""Who is trusted with sums that lack the full noise, from the strongest guarantee to the weakest.

With "local", each site adds all of the noise. With "secure", the sites add shares of it and mask
their replies. With "trusted", the coordinator sees exact sums and adds the noise itself.
"""


def _printable(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError("a site's name must be printable text")
    return name


SiteName = Annotated[str, Field(max_length=100), AfterValidator(_printable)]
"""A site's name: up to 100 printable characters."""
Delta = Annotated[Number, Field(ge=MIN_DELTA, lt=1)]
"""The delta of a guarantee, within the range that a stored plan may have."""


def placeholder_names(sites: int) -> tuple[str, ...]:
    """Return "1", "2" and so on, to stand for the sites' names until the sites enrol.

    Args:
        sites: The number of sites.
    """
    return tuple(map(str, range(1, sites + 1)))


class Role(StrEnum):
    """What the coordinator uses a round's sums for. It affects neither the sites nor epsilon."""

    PRELIMINARY = "survey"
    """The release describes the records, and needs no model."""
    STEP = "step"
    """The release is used to update the model."""
    EVALUATION = "check"
    """The release measures a finished model."""


class Part(Settings):
    """One of the sums that the sites send together in a round (a `Release`)."""

    statistic: Annotated[str, Field(max_length=100), listed_in(STATISTICS)]
    """The sum's name in `STATISTICS`."""
    share: Annotated[Share, Field(ge=1e-6)] = 1.0
    """The sum's share of the round's privacy cost, 1 / noise_multiplier^2. More is less noisy."""


class Release(Settings):
    """The noisy sums that the sites send in one round.

    The sums share one Poisson sample, so they are accounted together as one mechanism.
    """

    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,29}$")]
    """The name that reports show. It is unique within the plan."""
    parts: Annotated[tuple[Part, ...], Field(min_length=1)]
    """The sums, in the order in which they lie in a reply."""
    noise_multiplier: Annotated[Number, Field(ge=0, le=MAX_NOISE_MULTIPLIER)]
    """The ratio of the noise's scale to the sensitivity, or 0 for no noise."""
    mechanism: Annotated[str, Field(max_length=100), listed_in(MECHANISMS)] = "gaussian"
    """The kind of noise, by its name in `MECHANISMS`."""
    sample_rate: Annotated[Share, Field(ge=1e-6)] = 1.0
    """The probability with which each person is sampled, independently in each round."""
    records: Literal["training", "held_out"] = "training"
    """Which of a site's tables is summed: its training table or its separate test file."""
    wishart: tuple[Count, Annotated[Count, Field(le=100_000)]] | None = None
    """For Wishart noise, scale^2 * G G^T, the rows and columns of the standard normal matrix G."""
    role: Role = Role.STEP
    """What the coordinator uses the release for."""
    trial: Annotated[int, Field(strict=True, ge=0, lt=100)] = 0
    """Which candidate model the release is for, counted from 1, or 0 if it is not for one.

    A sweep of a constraint's bound (`frontier`) or a search of settings trains several candidates.
    """
    set_aside: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether it sums over the people held out at random for evaluation, and not over the rest."""

    @model_validator(mode="after")
    def _is_one_mechanism(self) -> Self:
        statistics = [part.statistic for part in self.parts]
        if len(set(statistics)) < len(statistics):
            raise ValueError("a statistic is listed twice in one release (one round's sums)")
        if sum(part.share for part in self.parts) > 1 + 1e-12:
            raise ValueError("the sums' shares of one round's privacy cost add up to more than 1")
        if self.set_aside and self.records != "training":
            raise ValueError("people can be held out at random only from the training table")
        self._require_accountable_noise()
        return self

    def _require_accountable_noise(self) -> None:
        """Refuse a combination of noise and sums that the accounting does not cover."""
        are_lifted = [each.is_outer_product for each in self.statistics]
        is_wishart = self.noise is mechanisms.Wishart
        if is_wishart or self.wishart or any(are_lifted):
            if not (is_wishart and self.wishart and are_lifted == [True] and self.sample_rate == 1):
                raise ValueError("Wishart noise and lifted moments go only together, and unsampled")
            if mechanisms.degrees_of_freedom(self.wishart) < 3:
                raise ValueError("Wishart noise's matrix needs at least 2 more columns than rows")
        if self.noise.uses_l1_norm and [s.has_l1_sensitivity for s in self.statistics] != [True]:
            raise ValueError("a Laplace-noised sum needs a round of its own and an L1 sensitivity")

    @property
    def noise(self) -> type[Mechanism]:
        """The kind of noise. `Plan.noise` gives an instance that can draw it."""
        return MECHANISMS[self.mechanism]

    @property
    def statistics(self) -> list[Statistic]:
        """The statistic of each part, in order."""
        return [STATISTICS[part.statistic]() for part in self.parts]


class Stage(Settings):
    """A sequence of releases (each is one round's noisy sums), which is repeated `count` times."""

    releases: Annotated[tuple[Release, ...], Field(min_length=1, max_length=4)]
    """The releases of one pass through the sequence, in order."""
    count: Count = 1
    """How many times the sequence of releases is repeated, including the `spare` repeats."""
    spare: Annotated[int, Field(strict=True, ge=0)] = 0
    """How many repeats are reserved to replace lost rounds. They cost epsilon even if unused."""

    @property
    def role(self) -> Role:
        """What the stage's first release is for: preliminary statistics, training or evaluation."""
        return self.releases[0].role


class Plan(Settings):
    """All the noisy sums (releases) that a run may request, fixed before a record is touched."""

    format_version: Literal[2] = 2
    """The version of the plan's JSON format. Plans of version 1 are upgraded when read."""
    data: Schema
    """The schema by which each site encodes its records."""
    crossings: Annotated[tuple[tuple[str, ...], ...], Field(min_length=1, max_length=100)]
    """The sets of group columns by which records are counted. Each set defines one partition."""
    stages: Annotated[tuple[Stage, ...], Field(min_length=1, max_length=100)]
    """The stages, in the order in which they run."""
    epsilon: Annotated[Positive, Field(le=MAX_EPSILON)] | None
    """The cost that the planner claims, or None without noise. Each site checks the claim."""
    delta: Delta
    """The delta at which epsilon is stated."""
    trust: Trust
    """The trust mode, which decides who adds the noise."""
    colluders: Annotated[int, Field(strict=True, ge=0)]
    """How many sites may reveal their own noise to the coordinator, under "secure" trust."""
    sites: Annotated[Count, Field(le=MAX_SITES)]
    """The number of sites."""
    invited: tuple[SiteName, ...] = ()
    """The sites' names, if the job gives them."""
    network: NetworkSignature | None = None
    """The public description of the neural network that is trained, or None for a linear model."""
    min_sites: Count | None = None
    """The fewest sites with which training continues, or None if every round needs them all."""
    label_apart: Annotated[bool, Field(strict=True)] = False
    """Whether records are counted by label and by group separately, and not by both at once."""
    set_aside: Annotated[Number, Field(ge=0.01, le=0.5)] | None = optional()
    """The probability with which a site holds each person out for evaluation, for the whole run.

    A `Release` whose own `set_aside` is true sums over those people. Any other release on the
    training table sums over the rest.
    """

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, given: Any) -> Any:
        return migrations.plan(given)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.rounds > MAX_ROUNDS:
            raise ValueError(f"the plan has {self.rounds:,} rounds; the limit is {MAX_ROUNDS:,}")
        if self.invited and not len(self.invited) == len(set(self.invited)) == self.sites:
            raise ValueError("a plan that names its sites must name all of them, each once")
        if self.min_sites and self.min_sites >= self.sites:
            raise ValueError("min_sites must be below the plan's number of sites")
        if self.min_sites and any(release.wishart for release, _ in self.releases):
            raise ValueError("Wishart noise needs every site's reply, so min_sites cannot be set")
        if len({release.name for release, _ in self.releases}) < len(self.releases):
            raise ValueError("two releases have the same name")
        if bool(self.set_aside) != any(release.set_aside for release, _ in self.releases):
            raise ValueError(
                "give set_aside if any release uses an evaluation split, and omit it otherwise"
            )
        if self.data.input and self.family.has_coefficients:
            raise ValueError("a linear model needs a table's columns, and cannot take arrays")
        if self.data.external and self.network:
            raise ValueError("a plan cannot have both a network and an external model")
        for statistic in (each for release, _ in self.releases for each in release.statistics):
            if statistic.needs_features and (self.data.external or not self.data.labelled):
                raise ValueError(f"a validation cannot release the {statistic.title}")
            statistic.require_fit(self.dimensions)
            if not statistic.is_outer_product and statistic.needs_range != bool(self.data.range):
                raise ValueError(f"a label of this kind has no {statistic.title} to release")
        for release, count in self.releases:
            if release.wishart:
                self._require_alone(release, count, rows=release.wishart[0])
        return self

    def _require_alone(self, moments: Release, count: int, rows: int) -> None:
        """Refuse a plan in which any other release can include the people of a Wishart release.

        No privacy bound is known for Wishart noise combined with other releases. So the Wishart
        release (`moments`) must be on the training split, and any other release on the evaluation
        split of the same table.
        """
        others = [release for release, _ in self.releases if release is not moments]
        is_on_training = moments.records == "training" and not moments.set_aside
        is_alone = not others or (is_on_training and all(release.set_aside for release in others))
        if not is_alone or (count, self.data.outputs, rows) != (1, 1, self.data.width + 1):
            raise ValueError(
                "least squares must release its sums (lifted_moments) once, shaped to fit the "
                "data, and any other release must be on the people held out for evaluation"
            )

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a plan that was sent or stored.

        Args:
            text: The plan's JSON.

        Returns:
            The plan. Its `text` is exactly the text given, so its digest does not change.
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
        """The SHA-256 of the plan's JSON.

        The masks of secure aggregation depend on it, as do the names of the sites' snapshots (their
        stored copies of a run's records).
        """
        return hashlib.sha256(self.text.encode()).digest()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy of the plan, unvalidated and without cached values such as `text`.

        Args:
            update: The fields to replace, by name.
            deep: Ignored, since the fields are frozen.
        """
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return cast(Self, self.model_construct(**{**fields, **(update or {})}))

    @cached_property
    def uncalibrated_digest(self) -> str:
        """A digest of the plan without its noise levels, which machines may round differently."""
        calibrated = {"__all__": {"releases": {"__all__": {"noise_multiplier", "wishart"}}}}
        text = self.model_dump_json(exclude={"stages": calibrated})
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def short_id(self) -> str:
        """A short id by which a coordinator and an operator confirm that they mean one plan."""
        return self.uncalibrated_digest[:12]

    @property
    def calibration(self) -> list[float]:
        """Each release's noise multiplier and Wishart shape, as one flat list."""
        found = ((r.noise_multiplier, *(r.wishart or (0, 0))) for r, _ in self.releases)
        return [number for numbers in found for number in numbers]

    @cached_property
    def strata(self) -> Strata:
        """The strata (combinations of label and groups). Unnamed sites are numbered from 1."""
        return self.strata_of(self.invited or placeholder_names(self.sites))

    def strata_of(self, sites: tuple[str, ...]) -> Strata:
        """Return the strata (combinations of label and groups) for sites with the given names.

        Args:
            sites: The sites' names, in the order of the run's list of enrolled sites.
        """
        return Strata(self.data, self.crossings, sites, label_apart=self.label_apart)

    @property
    def releases(self) -> list[tuple[Release, int]]:
        """Each release (one round's noisy sums), with the number of rounds that make it."""
        return [(release, stage.count) for stage in self.stages for release in stage.releases]

    @property
    def rounds(self) -> int:
        """The number of rounds, including those that are reserved to replace lost ones."""
        return sum(count for _, count in self.releases)

    def release(self, role: Role, records: str = "training") -> Release:
        """Return the first release (one round's noisy sums) with the given role and table.

        Releases for one candidate model of a sweep or a search (a `trial`) are skipped.

        Args:
            role: The role to look for.
            records: The table that the release must sum over: "training" or "held_out".
        """
        wanted = role, records, 0
        return next(r for r, _ in self.releases if (r.role, r.records, r.trial) == wanted)

    def count_of(self, release: Release) -> int:
        """Return the number of rounds that the plan has for a release (a set of noisy sums).

        Args:
            release: A release of this plan. It is looked up by name.
        """
        return next(count for each, count in self.releases if each.name == release.name)

    def release_in(self, round_number: int) -> Release:
        """Return the release (the set of noisy sums) that the sites send in a round.

        Args:
            round_number: The round, counted from 1.
        """
        stage, rounds = self.stage_of(round_number)
        return stage.releases[rounds.index(round_number) % len(stage.releases)]

    def stage_of(self, round_number: int) -> tuple[Stage, range]:
        """Return the stage that contains a round, and the numbers of all that stage's rounds.

        Args:
            round_number: The round, counted from 1.

        Raises:
            IndexError: If the plan has no such round.
        """
        first = 1
        for stage in self.stages:
            rounds = range(first, first + stage.count * len(stage.releases))
            if round_number in rounds:
                return stage, rounds
            first = rounds.stop
        raise IndexError(f"the plan has no round {round_number}")

    @property
    def family(self) -> ModelFamily:
        """The kind of model, as far as the plan shows it: a plan never names a network."""
        return self.dimensions.family

    @property
    def shows_sites(self) -> bool:
        """Whether some total keeps each site's rows apart, and so shows that site's statistics."""
        by_site = (each.is_by_site for release, _ in self.releases for each in release.statistics)
        return self.sites > 1 and (any(by_site) or any(SITE in each for each in self.crossings))

    @cached_property
    def dimensions(self) -> Dimensions:
        """The public sizes that determine each statistic's shape and sensitivity."""
        return Dimensions(self.strata, self.network)

    def shape(self, statistic: str) -> tuple[int, ...]:
        """Return the shape of a sum under this plan.

        Args:
            statistic: The sum's name in `STATISTICS`.
        """
        return STATISTICS[statistic]().shape(self.dimensions)

    def spans(self, release: Release) -> Mapping[str, slice]:
        """Return the slice that each sum takes in a site's flat reply, by its statistic's name.

        Args:
            release: The set of sums that the reply holds.
        """
        names = tuple(part.statistic for part in release.parts)
        if names not in self._spans:
            slices = consecutive_slices(math.prod(self.shape(name)) for name in names)
            self._spans[names] = dict(zip(names, slices, strict=True))
        return self._spans[names]

    @cached_property
    def _spans(self) -> dict[tuple[str, ...], dict[str, slice]]:
        """What `spans` has returned, by the statistics' names. Each round asks several times."""
        return {}

    def length(self, release: Release) -> int:
        """Return how many numbers a reply holds.

        Args:
            release: The set of sums that the reply holds.
        """
        return int(self.spans(release)[release.parts[-1].statistic].stop)

    def sensitivity(self, release: Release, statistic: str) -> float:
        """Return the most that one person can change a sum.

        Args:
            release: The release, whose mechanism decides the norm: L1 for Laplace noise, else L2.
            statistic: The sum's name in `STATISTICS`.
        """
        if release.noise.uses_l1_norm:
            return STATISTICS[statistic]().l1_sensitivity(self.dimensions)
        return STATISTICS[statistic]().sensitivity(self.dimensions)

    def scale(self, release: Release, statistic: str) -> float:
        """Return the scale of the noise that one sum needs: for Gaussians, the standard deviation.

        Args:
            release: The round's set of sums, which includes the statistic.
            statistic: The sum's name in `STATISTICS`.
        """
        share = next(part.share for part in release.parts if part.statistic == statistic)
        return self.sensitivity(release, statistic) * release.noise_multiplier / math.sqrt(share)

    def noise(self, release: Release) -> Mechanism:
        """Return a release's mechanism, with all that it needs in order to draw the noise.

        Args:
            release: The release that gets the noise.
        """
        known = self._noises.get(release.name)
        if known and known[0] is release:
            return known[1]
        noise = release.noise(
            scales=[(at, self.scale(release, name)) for name, at in self.spans(release).items()],
            noise_multiplier=release.noise_multiplier,
            wishart=release.wishart or (0, 0),
            sites=self.sites,
            least_share=self.site_share or self.server_share,
            delta=self.delta,
        )
        self._noises[release.name] = release, noise
        return noise

    @cached_property
    def _noises(self) -> dict[str, tuple[Release, Mechanism]]:
        """The latest release of each name that `noise` was given, with its mechanism."""
        return {}

    def share_among(self, sites: int) -> float:
        """Return the share of the noise's variance that each site adds.

        It is 1 under "local" trust and 0 under "trusted". Under "secure", the whole variance
        remains even if `colluders` sites reveal their own noise.

        Args:
            sites: The number of sites that take part in the round.
        """
        if self.trust == "secure":
            return 1 / max(1, sites - self.colluders)
        return 0.0 if self.trust == "trusted" else 1.0

    @property
    def site_share(self) -> float:
        """Each site's share of the noise's variance if all take part. Dropouts never lower it."""
        return self.share_among(self.sites)

    @property
    def server_share(self) -> float:
        """The coordinator's share of the noise: all of it under "trusted", and otherwise none."""
        return 1.0 if self.trust == "trusted" else 0.0

    @property
    def is_masked(self) -> bool:
        """Whether the sites mask their replies, so that the coordinator can read only the total."""
        return self.trust == "secure" and self.sites > 1

    def sigma(self, release: Release, statistic: str, sites: int | None = None) -> float:
        """Return the standard deviation of the noise in one coordinate of a sum over all sites.

        Args:
            release: The round's set of sums, which includes the statistic.
            statistic: The sum's name in `STATISTICS`.
            sites: The number of sites that reply. By default, all do.
        """
        sites = sites or self.sites
        noise, scale = self.noise(release), self.scale(release, statistic)
        per_site = noise.std(scale, self.share_among(sites))
        return math.sqrt(sites * per_site**2 + noise.std(scale, self.server_share) ** 2)


def _from_text(given: Plan | str) -> Plan:
    if not isinstance(given, Plan | str):
        raise ValueError("must be a plan's JSON, as text")
    return given if isinstance(given, Plan) else Plan.from_text(given)


PlanAsText = Annotated[Plan, PlainValidator(_from_text), PlainSerializer(lambda plan: plan.text)]
"""A plan within a message or a checkpoint. It is stored as text, so that it keeps its digest."""
