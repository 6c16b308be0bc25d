"""A training's report as typed data. report.json, the page and the terminal are views of it."""

from typing import Annotated

from pydantic import Field

from flower_raco.assessment.model import Assessment, Estimated, Reported, Ruling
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
    constraints: list[Ruling]
    score: float | None = None


class Frontier(Reported):
    constraint: int
    """The constraint whose bound moves, counting from 1."""
    points: list[Tried]

    @property
    def reached(self) -> list[tuple[Tried, Ruling]]:
        """Each point, with its figure for the constraint that moves."""
        return [(point, point.constraints[self.constraint - 1]) for point in self.points]


class Search(Reported):
    score: str
    trials: list[Tried]


class Digests(Reported):
    """The SHA-256 of a run's job.toml and model.safetensors, as `sha256sum` prints them."""

    job: str
    model: str


class Origin(Reported):
    """An earlier run, from whose model a training started or a site's own was adapted."""

    run: str | None
    """The name of its folder, if it was read from one."""
    training: str
    digest: str
    """The digest of its model."""
    private: bool
    """Whether it and every run behind it was private."""
    conditional: bool
    epsilon: float | None
    delta: float
    total_epsilon: float | None
    """The sum of its epsilon and those of the runs that it started from in turn."""
    total_delta: float
    share: float = 1.0
    """The say that the new records had in the new model, beside the earlier ones."""

    @property
    def conditions(self) -> list[str]:
        """What a run that starts from this one assumes, if this one's guarantee may not hold."""
        if self.private and not self.conditional:
            return []
        held = ", or the conditions of that run's epsilon hold" if self.private else ""
        return [f"No record is also in {self.title}{held}."]

    @property
    def title(self) -> str:
        named = f"the run {self.run!r}" if self.run else "an earlier run"
        return f"{named} (training {self.training[:12]})"


class Report(Assessment, Guarantee):
    """The guarantee, the model's assessment on the training records, and how the training went."""

    private: bool
    title: str | None = None
    purpose: str | None = None
    owner: str | None = None
    digests: Digests | None = None
    start: Origin | None = None
    adapted: Origin | None = None
    """The shared run, if this is one site's own version of it."""
    multipliers: dict[str, Annotated[float, Field(ge=0, le=1e12)]] = Field(default_factory=dict)
    """The multipliers that ended above zero, by their lines, for a later run to start from."""
    site_names: list[str]
    held_out: Assessment | None = None
    left: list[Departure] = Field(default_factory=list)
    strategy: str = "raco"
    model: str = "linear"
    training: str
    finished: str
    versions: dict[str, str]
    frontier: Frontier | None = None
    search: Search | None = None

    def as_origin(self, name: str | None, digest: str) -> Origin:
        """This run, as a later one's report names it."""
        is_private = self.private and (self.start is None or self.start.private)
        epsilon, delta = self.totals
        own = self.model_dump(include={"training", "epsilon", "delta", "conditional"})
        totals = {"total_epsilon": epsilon if is_private else None, "total_delta": delta}
        return Origin(run=name, digest=digest, private=is_private, **own, **totals)

    @property
    def totals(self) -> tuple[float, float]:
        """The epsilon and delta of someone who is in this run and in all those behind it."""
        own = self.epsilon or 0.0
        if not self.start:
            return own, self.delta
        return own + (self.start.total_epsilon or 0), self.delta + self.start.total_delta

    @property
    def spent(self) -> str:
        if not self.adapted:
            return super().spent
        return (
            f"NOT PRIVATE: this is {self.adapted.title}, fitted to one site's exact records. It is "
            "that site's own, and outside the guarantee. Keep it as you keep those records."
        )

    @property
    def assumptions(self) -> list[str]:
        if not (start := self.start):
            return super().assumptions
        said = f"The training started from {start.title}, which "
        if not start.private:
            said += "was NOT PRIVATE. This model does not protect that run's records."
        else:
            said += f"cost epsilon {start.epsilon:g}, delta {start.delta:g}."
        if start.private and self.private:
            runs = "both" if start.total_epsilon == start.epsilon else "these and the runs before"
            epsilon, delta = self.totals
            said += (
                f" For anyone in {runs}, the costs add up to epsilon {epsilon:g}, delta {delta:g}."
            )
        return [*super().assumptions, said]

    @property
    def departures(self) -> list[str]:
        """Sentences on which sites left and whom the verdicts are about, if any site left."""

        def about(what: str, sites: list[str]) -> str:
            return f"{what} about the records of {len(sites)} of the sites: {', '.join(sites)}."

        when = ", ".join(f"{e.site} in round {e.round} ({e.release})" for e in self.left)
        said = [f"Sites that left: {when}.", about("The verdicts are", self.checked_sites)]
        if self.held_out and self.held_out.checked_sites != self.checked_sites:
            said.append(about("Those on held-out data are", self.held_out.checked_sites))
        return said if self.left else []

    @property
    def coverage(self) -> str:
        """What the epsilon covers, for a privacy officer."""
        if self.conditional:
            holds = "only if the conditions above hold, and nothing has checked them"
            return f"It is differential privacy {holds}."
        covered = "the model, the history and this report"
        covered += "" if self.trust == "trusted" else ", and every bit that left a site"
        return f"This is differential privacy, and it covers {covered}." if self.private else ""

    @property
    def had_enrolment(self) -> bool:
        """Whether sites enrolled and charged their ledgers. For the published QOP, none does."""
        return self.exchanges > 0
