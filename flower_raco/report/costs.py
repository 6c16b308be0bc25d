"""Privacy costs, and how those of a run and of everything behind it add up.

Behind a run are the descriptions that its job came from, the run that it started from or was
anchored to, and whatever is behind those. Epsilons and deltas are summed. That holds for any
mechanisms, also when each was chosen after seeing the results of the earlier ones.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from flower_raco.assessment.results import Reported
from flower_raco.job.job import Described

Spent = Annotated[float, Field(ge=0, le=1e12)]
"""An epsilon or a delta, as a stored report must have it."""


def require_cost(is_private: bool, epsilon: float | None) -> None:
    if is_private and epsilon is None:
        raise ValueError("it is said to be private, and has no epsilon")


class Cost(Reported):
    """An epsilon and a delta, with the data sets that they keep alike."""

    epsilon: Spent
    delta: Spent
    person: str | None
    neighbours: str

    @property
    def figures(self) -> str:
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}"

    def adds_to(self, other: "Cost") -> bool:
        """Whether both costs protect the same unit against the same kind of change."""
        return (self.person, self.neighbours) == (other.person, other.neighbours)

    def plus(self, others: Sequence["Cost"]) -> "Cost":
        """The sum of this cost and of others that add to it."""
        epsilon = self.epsilon + sum(each.epsilon for each in others)
        delta = self.delta + sum(each.delta for each in others)
        return self.model_copy(update={"epsilon": epsilon, "delta": delta})


class Expense(Reported):
    """One use of private data on which a model or an answer depends, with its own cost."""

    kind: Literal["description", "run", "chain", "anchor"]
    """A `chain` is a run with the runs behind it, of which a report has only the summed cost.

    An `anchor` is a run of which only the folder is known.
    """
    id: str
    """The id under which the ledgers charged it, or an anchor's folder."""
    private: bool
    """False if it is known that its noise was off or seeded, or that it was adapted."""
    cost: Cost | None
    """None if it was not private, or if its cost is not known."""
    mu_squared: Annotated[FiniteFloat, Field(gt=0)] | None = None
    """The mu^2 of a run of unsampled Gaussian releases, which gives its epsilon at any delta."""

    @classmethod
    def of_description(cls, described: Described) -> "Expense":
        cost = None
        if described.epsilon is not None:
            figures = described.model_dump(include={"epsilon", "delta", "person"})
            cost = Cost(**figures, neighbours="add_or_remove")
        return cls(kind="description", id=described.id, private=cost is not None, cost=cost)

    @property
    def title(self) -> str:
        if self.kind == "anchor":
            return f"the anchor {self.id}"
        if self.kind == "chain":
            return f"the chain of runs that ends in {self.id[:12]}"
        return f"the {self.kind} {self.id[:12]}"

    @property
    def outcome(self) -> str:
        """What it cost, as the predicate of a sentence."""
        if self.cost:
            return f"cost {self.cost.figures}"
        return "has a cost that is not known" if self.private else "was NOT PRIVATE"


class AtSmallDelta(Reported):
    """The same noise, accounted at a delta below one over the number of people."""

    people: int
    delta: Spent
    epsilon: Spent | None
    """This run's own epsilon at `delta`, or None if that is not finite."""
    total_epsilon: Spent | None
    """The total's epsilon at `delta`, or None if the noise of something behind is not known."""


def distinct(expenses: Sequence[Expense]) -> list[Expense]:
    """Drop repeats. Two expenses are the same only if both their ids and their costs agree."""
    return list(dict.fromkeys(expenses))


def tally(expenses: Sequence[Expense]) -> str:
    """Count expenses by kind, as in "1 description and 2 earlier runs"."""
    descriptions = sum(each.kind == "description" for each in expenses)
    runs = len(expenses) - descriptions
    words = []
    if descriptions:
        words.append(f"{descriptions} description" + ("s" if descriptions > 1 else ""))
    if any(each.kind == "chain" for each in expenses):
        words.append("earlier runs")
    elif runs:
        words.append(f"{runs} earlier run" + ("s" if runs > 1 else ""))
    return " and ".join(words)


class EarlierRun(Reported):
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
