"""Privacy costs, and how those of a run and of everything behind it add up.

Behind a run are the descriptions that its job came from, the run that it started from or was
anchored to, and whatever is behind those. Epsilons and deltas are summed. That holds for any
mechanisms, also when each was chosen after seeing the results of the earlier ones.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from flower_raco.assessment.model import Reported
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
