"""A training's report as typed data. report.json, the page and the terminal are views of it."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from flower_raco import upgrade
from flower_raco.assessment.results import Assessment, ConstraintResult, Estimated, Reported
from flower_raco.report.blanks import BlankShare
from flower_raco.report.costs import EarlierRun, Expense, require_cost
from flower_raco.report.guarantee import Guarantee


class Departure(Reported):
    """A site that was given up, and when."""

    site: str
    round: int
    release: str


class Tried(Reported):
    """One trial of a frontier or a search, as its own check found it."""

    label: str
    chosen: bool
    accuracy: Estimated
    constraints: list[ConstraintResult]
    score: float | None = None


class Frontier(Reported):
    constraint: int
    """The constraint whose bound moves, counting from 1."""
    points: list[Tried]

    @property
    def reached(self) -> list[tuple[Tried, ConstraintResult]]:
        """Each point, with its figure for the constraint that moves."""
        return [(point, point.constraints[self.constraint - 1]) for point in self.points]


class Search(Reported):
    score: str
    trials: list[Tried]


class Digests(Reported):
    """The SHA-256 of a run's job.toml and model.safetensors, as `sha256sum` prints them."""

    job: str
    model: str


class Report(Assessment, Guarantee):
    """The guarantee, the model's assessment on the training records, and how the training went."""

    private: bool
    title: str | None = None
    purpose: str | None = None
    owner: str | None = None
    digests: Digests | None = None
    start: EarlierRun | None = None
    adapted: EarlierRun | None = None
    """The shared run, if this is one site's own version of it."""
    multipliers: dict[str, Annotated[float, Field(ge=0, le=1e12)]] = Field(default_factory=dict)
    """The multipliers that ended above zero, by their lines, for a later run to start from."""
    priced: bool
    """Whether a constraint's prices may have shifted the scores."""
    stopped: bool = False
    """Whether the training was stopped before its end, and so has no check of its model."""
    site_names: list[str]
    records_set_aside: Annotated[int, Field(ge=0, le=2**63)] | None = None
    """How many of the `records` were set aside, to judge the model and not to fit it."""
    blanks: dict[str, BlankShare] = Field(default_factory=dict)
    """Each column's share of blanks in training, if a release gave the features' means."""
    held_out: Assessment | None = None
    left: list[Departure] = Field(default_factory=list)
    strategy: str = "raco"
    model: str = "linear"
    training: str
    finished: str
    versions: dict[str, str]
    frontier: Frontier | None = None
    search: Search | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, given: Any) -> Any:
        return upgrade.report(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _has_a_cost(self) -> Self:
        require_cost(self.private, self.epsilon)
        return self

    @property
    def origins(self) -> dict[str, EarlierRun]:
        if self.adapted:
            return {"The shared model is that of": self.adapted}
        started = {"The training started from": self.start} if self.start else {}
        return super().origins | started

    def as_origin(self, name: str | None, digest: str) -> EarlierRun:
        """This run, as a later one's report names it.

        Args:
            name: The name of the run's folder, if it has one.
            digest: The digest of the run's model.
        """
        itself = Expense(
            kind="run",
            id=self.training,
            private=self.private,
            cost=self.own if self.private else None,
            mu_squared=self.mu_squared if self.private else None,
        )
        return EarlierRun(
            **self.model_dump(include={"training", "epsilon", "delta"}),
            run=name,
            digest=digest,
            private=self.private and all(each.private for each in self.origins.values()),
            conditional=self.conditional or bool(self.anchor),
            total=self.total,
            expenses=[itself, *self.behind],
            priced=self.priced,
        )

    @property
    def spent(self) -> str:
        if not self.adapted:
            return super().spent
        return (
            f"NOT PRIVATE: this is {self.adapted.title}, fitted to one site's exact records. It is "
            "that site's own, and outside the guarantee. Keep it as you keep those records."
        )

    @property
    def departures(self) -> list[str]:
        """Sentences on which sites left and whom the verdicts are about, if any site left."""

        def about(what: str, sites: list[str]) -> str:
            return f"{what} about the records of {len(sites)} of the sites: {', '.join(sites)}."

        when = ", ".join(f"{e.site} in round {e.round} ({e.release})" for e in self.left)
        said = [f"Sites that left: {when}.", about("The verdicts are", self.checked_sites)]
        if self.held_out and self.held_out.checked_sites != self.checked_sites:
            said.append(about("Those on held-out data are", self.held_out.checked_sites))
        aside = {release.name for release in self.releases if release.set_aside}
        if any(departure.release in aside for departure in self.left):
            said.append(
                "A figure on the training records also counts any site that left only during the "
                "check of those set aside."
            )
        return said if self.left else []


class QueryReport(Guarantee):
    """A query's guarantee, and what made its answer."""

    query: str
    title: str | None = None
    purpose: str | None = None
    owner: str | None = None
    training: str
    """The id under which each site's ledger has charged the query."""
    finished: str
    versions: dict[str, str]

    covered: ClassVar[str] = "every file of this answer"
