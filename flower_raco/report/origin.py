"""What a report says of the earlier run behind its model, and of what the two cost together."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from flower_raco.assessment.model import Reported
from flower_raco.report.guarantee import Spent, require_cost


class Cost(Reported):
    """An epsilon and a delta, with the data sets that they keep alike."""

    epsilon: Spent
    delta: Spent
    person: str | None
    neighbours: str

    def plus(self, other: "Cost | None") -> "Cost | None":
        """The cost of both, or None if the other is unknown or protects another unit."""
        if not other or (other.person, other.neighbours) != (self.person, self.neighbours):
            return None
        sums = {"epsilon": self.epsilon + other.epsilon, "delta": self.delta + other.delta}
        return self.model_copy(update=sums)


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
    """Whether its guarantee, or that of a run behind it, rests on something unchecked."""
    epsilon: Spent | None
    delta: Spent
    total: Cost | None
    """The cost of it and the runs behind it, if those add up."""
    priced: bool = False
    """Whether a constraint's prices may have shifted its scores."""
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The say that the new records had in the new model, beside the earlier ones."""

    @model_validator(mode="after")
    def _has_a_cost(self) -> Self:
        require_cost(self.private, self.epsilon)
        return self

    @property
    def title(self) -> str:
        named = f"the run {self.run!r}" if self.run else "an earlier run"
        return f"{named} (training {self.training[:12]})"

    @property
    def conditions(self) -> list[str]:
        """What a run that starts from this one assumes, if this one's guarantee may not hold."""
        if self.private and not self.conditional:
            return []
        held = ", or else all that their reports assume is true" if self.private else ""
        return [f"Nobody in this run is also in {self.title} or in any run behind it{held}."]

    def told(self, total: Cost | None, is_private: bool) -> str:
        """The sentences on this origin, for a run that is private or not and has this `total`."""
        said = f"The training started from {self.title}"
        if not self.private:
            return (
                f"{said}. That, or a run behind it, was NOT PRIVATE. Neither this model nor any "
                "start.safetensors beside it protects that run's records."
            )
        said += f", which cost epsilon {self.epsilon:g}, delta {self.delta:g}."
        if not is_private:
            return said
        if not (total and self.total):
            return (
                f"{said} Anyone in several of this run and those behind it bears the cost of each: "
                "see their reports. Those are not added up here, as they differ in kind."
            )
        runs = "both" if self.total.epsilon == self.epsilon else "these and the runs before"
        return (
            f"{said} For anyone in {runs}, the costs add up to epsilon {total.epsilon:g}, delta "
            f"{total.delta:g}. That holds against those whom none of the runs trusted."
        )
