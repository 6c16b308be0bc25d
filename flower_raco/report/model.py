"""A training's report as typed data. report.json, the page and the terminal are views of it."""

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


class Report(Assessment, Guarantee):
    """The guarantee, the model's assessment on the training records, and how the training went."""

    private: bool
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
