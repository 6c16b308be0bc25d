"""What a report says of an earlier run behind its model."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from flower_raco.assessment.model import Reported
from flower_raco.report.costs import Cost, Expense, Spent, require_cost


class Origin(Reported):
    """An earlier run that a training started from or was anchored to, or that a site adapted."""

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
    """The cost of it and of everything behind it, if those add up."""
    expenses: list[Expense] = Field(default_factory=list)
    """The run itself and everything behind it, each once. A stored report may lack this list."""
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
    def all_expenses(self) -> list[Expense]:
        """The listed expenses, or without a list, one that stands for the whole chain of runs."""
        cost = self.total if self.private else None
        chain = Expense(kind="chain", id=self.training, private=self.private, cost=cost)
        return self.expenses or [chain]

    @property
    def conditions(self) -> list[str]:
        """What a run that depends on this one assumes, if this one's guarantee may not hold."""
        if self.private and not self.conditional:
            return []
        held = ", or else all that their reports assume is true" if self.private else ""
        return [f"Nobody in this run is also in {self.title} or in any run behind it{held}."]

    def told(self, opening: str) -> str:
        """The sentences that name this run and its own cost.

        Args:
            opening: The words before the run's name, such as "The training started from".
        """
        said = f"{opening} {self.title}"
        if not self.private:
            return (
                f"{said}. That, or a run behind it, was NOT PRIVATE. Neither this model nor any "
                "start.safetensors beside it protects that run's records."
            )
        said += f", which itself cost epsilon {self.epsilon:g}, delta {self.delta:g}"
        if self.total and self.total.epsilon != self.epsilon:
            said += f", and with what is behind it {self.total.figures}"
        return f"{said}."
