"""A plan's guarantee as typed data, with the sentences in which every view states it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from flower_raco.assessment.model import Json, Reported
from flower_raco.data.schema import Schema
from flower_raco.job.conditional import ConditionalPlan
from flower_raco.job.job import Described
from flower_raco.privacy.plan import Plan, Release, Trust
from flower_raco.settings import FORMAT_VERSION
from flower_raco.statistics.registry import STATISTICS

DRAFTED = (
    "The job's bounds, categories and classes are public knowledge. They were drafted from private "
    'data. Once a person has checked them, take "drafted = true" out of the job.'
)
_NEIGHBOURS = {"add_or_remove": "adding or removing", "replace": "replacing"}
Spent = Annotated[float, Field(ge=0, le=1e12)]
"""An epsilon or a delta, as a stored report must have it."""


def require_cost(is_private: bool, epsilon: float | None) -> None:
    if is_private and epsilon is None:
        raise ValueError("it is said to be private, and has no epsilon")


class PartTerms(Reported):
    """One of a release's sums, and its noise."""

    statistic: str
    shape: list[int]
    sensitivity: float
    noise_scale: float
    total_noise: float

    @property
    def title(self) -> str:
        return STATISTICS[self.statistic].title


class ReleaseTerms(Reported):
    """One kind of release, in enough detail for anyone to recompute epsilon.

    A mechanism may add keys of its own, as Wishart noise does.
    """

    model_config = ConfigDict(extra="allow")

    name: str
    count: int
    mechanism: str
    sample_rate: float
    noise_multiplier: float | None = None
    degrees_of_freedom: int = 0
    scale: float = 0.0
    output_noise: float = 0.0
    records: str
    parts: list[PartTerms]

    @property
    def noise(self) -> str:
        if self.noise_multiplier is not None:
            return f"multiplier {self.noise_multiplier:.5g}"
        output = f", then Gaussian {self.output_noise:.4g}" if self.output_noise else ""
        return f"scale {self.scale:.5g}, {self.degrees_of_freedom} degrees of freedom{output}"


class Guarantee(Reported):
    """What a plan costs, whom it protects against whom, and all that it releases."""

    format_version: int = FORMAT_VERSION
    private: bool = True
    """Whether the guarantee holds at all: False if the noise was off, or a seed fixed it."""
    epsilon: Spent | None
    delta: Spent
    neighbours: Literal["add_or_remove", "replace"]
    """How neighbouring data sets differ: one record or person is added or removed, or replaced."""
    conditional: bool = False
    conditions: list[str] = Field(default_factory=list)
    anchor: str | None = None
    descriptions: list[Described] = Field(default_factory=list)
    trust: Trust
    colluders: int
    person: str | None
    sites: int
    site_names: list[str] = Field(default_factory=list)
    min_sites: int | None = None
    exchanges: int
    releases: list[ReleaseTerms]

    covered: ClassVar[str] = "the model, the history and this report"

    @model_validator(mode="before")
    @classmethod
    def _with_neighbours(cls, given: Any) -> Any:
        """Fill in `neighbours` for a report of version 0.1, which lacks it.

        There only the published QOP, which has no exchange, is for replacing a record.
        """
        return {"neighbours": "add_or_remove" if given.get("exchanges") else "replace", **given}

    @property
    def unit(self) -> str:
        return "person" if self.person else "record"

    @property
    def difference(self) -> str:
        """The neighbouring relation, in words."""
        return f"{_NEIGHBOURS[self.neighbours]} one {self.unit} at one site"

    @property
    def cost(self) -> str:
        if self.epsilon is None:
            return "NOT PRIVATE: the noise is off"
        conditional = "CONDITIONAL " if self.conditional else ""
        return f"{conditional}epsilon {self.epsilon:g}, delta {self.delta:g} for each {self.unit}"

    @property
    def spent(self) -> str:
        if self.epsilon is None:
            return "NOT PRIVATE: the noise was off."
        if not self.private:
            return f"NOT PRIVATE: a seed fixed the noise. Without it, this job costs {self.cost}."
        return f"Privacy spent: {self.cost}."

    @property
    def assumptions(self) -> list[str]:
        """What must be true for epsilon to hold, and nothing has checked; and what it omits."""
        assumed = [f"This conditional epsilon assumes: {each}" for each in self.conditions]
        anchored = (
            f"The anchor, {self.anchor}, is taken to be public. If it was trained on these "
            "records, its own privacy cost comes on top, and without one nothing is protected."
        )
        return [
            *assumed,
            *[anchored] * bool(self.anchor),
            *filter(None, [" ".join(self._described())]),
        ]

    def _described(self) -> Iterator[str]:
        """The sentences on the descriptions that the job came from, and on what they add."""
        for each in self.descriptions:
            cost = f"cost epsilon {each.epsilon or 0:g}, delta {each.delta:g}"
            cost = cost if each.epsilon else "was NOT PRIVATE"
            yield f"The job's bounds came from the description {each.id[:12]}, which {cost}."
        if not (self.private and self.epsilon and self.descriptions):
            return
        are_alike = all(each.epsilon and each.person == self.person for each in self.descriptions)
        if are_alike and self._adds_to_descriptions:
            epsilon = self.epsilon + sum(each.epsilon or 0 for each in self.descriptions)
            delta = self.delta + sum(each.delta for each in self.descriptions)
            yield (
                f"For anyone who was described too, that and this run add up to epsilon "
                f"{epsilon:g}, delta {delta:g}. That holds against those whom none of the "
                "runs trusted."
            )
        else:
            yield "For anyone who was described too, that comes on top of all that is said here."

    @property
    def _adds_to_descriptions(self) -> bool:
        """Whether this cost is of a description's kind, and no other run is behind it."""
        return self.neighbours == "add_or_remove" and not self.anchor

    @property
    def coverage(self) -> str:
        """What the epsilon covers, for a privacy officer."""
        if self.conditional:
            holds = "only if the conditions above hold, and nothing has checked them"
            return f"It is differential privacy {holds}."
        covered = self.covered + ", and every bit that left a site" * (self.trust != "trusted")
        return f"This is differential privacy, and it covers {covered}." if self.private else ""

    @property
    def had_enrolment(self) -> bool:
        """Whether sites enrolled and charged their ledgers. For the published QOP, none does."""
        return self.exchanges > 0

    @property
    def leaving(self) -> str:
        """The sentences that explain `min_sites`, for a plan that has it."""
        return (
            f"The training may go on with as few as {self.min_sites} of the sites, and its spare "
            "rounds are charged whether or not they are used. Every total keeps all of its noise. "
            "Totals from before and after a site leaves show that site's own sums, under that "
            "noise."
        )

    @property
    def trusted(self) -> str:
        """The sentences that say who must be trusted, and with what."""
        if self.trust == "trusted":
            return (
                "The server is trusted: it sees each site's exact sums and adds the noise. "
                "The guarantee holds against everyone else."
            )
        if self.trust == "local" or self.sites - self.colluders <= 1:
            return "Nobody is trusted: each site adds all of the noise before anything leaves it."
        return (
            f"Each of the {self.sites} sites adds a share of the noise and masks its reply, so "
            "that the server sees only the noisy total. The guarantee holds against the server "
            f"together with up to {self.colluders} of the sites; the others are trusted to add "
            "their share."
        )


def guarantee_of(plan: Plan) -> Guarantee:
    """What a plan promises before it runs, when it may still need all of its rounds."""
    return Guarantee(
        **plan.model_dump(include={"epsilon", "delta", "trust", "colluders", "sites", "min_sites"}),
        **_conditions(plan.data),
        neighbours="add_or_remove",
        person=plan.data.person,
        exchanges=plan.rounds + 1,
        releases=[_terms(plan, release, count) for release, count in plan.releases],
    )


def conditional_guarantee(plan: ConditionalPlan) -> Guarantee:
    """What the published QOP promises. It releases its model, and has no rounds."""
    found = plan.calibration
    release = ReleaseTerms(
        name="model",
        count=1,
        mechanism="wishart",
        sample_rate=1.0,
        degrees_of_freedom=found.columns,
        scale=found.variance,
        dimension=found.assumed.dimension,
        output_noise=found.output_sigma,
        epsilons=list(found.epsilons),
        deltas=list(found.deltas),
        records="training",
        parts=[],
    )
    alone: Json = {"trust": "local", "colluders": 0, "person": None, "sites": 1, "exchanges": 0}
    return Guarantee(
        **plan.job.privacy.model_dump(include={"epsilon", "delta"}),
        **_conditions(plan.job.data, plan.conditions) | alone,
        format_version=FORMAT_VERSION,
        neighbours="replace",
        releases=[release],
    )


def _conditions(schema: Schema, others: Sequence[str] = ()) -> Json:
    listed = [*others, *[DRAFTED] * schema.drafted]
    return {"conditional": True, "conditions": listed} if listed else {}


def _terms(plan: Plan, release: Release, count: int) -> ReleaseTerms:
    parts = [
        PartTerms(
            statistic=statistic,
            shape=list(plan.shape(statistic)),
            sensitivity=plan.sensitivity(release, statistic),
            noise_scale=plan.scale(release, statistic),
            total_noise=plan.sigma(release, statistic),
        )
        for statistic in plan.spans(release)
    ]
    stated = release.model_dump(include={"name", "mechanism", "sample_rate", "records"})
    return ReleaseTerms(**stated, **release.noise.terms(plan, release), count=count, parts=parts)
