"""Privacy costs, and how a run's cost adds to the costs of everything that it builds on.

A run builds on the data descriptions (private summaries made by `describe`) that its job came from,
on the earlier run that it starts from (a warm start) or is pulled towards (an anchor), and on
whatever those build on in turn. Their epsilons and deltas are summed. This basic composition holds
for any mechanisms, even if each was chosen after seeing the results of the earlier ones.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, FiniteFloat, model_validator

from flower_raco.assessment.results import ReportModel
from flower_raco.job.job import DescribeRun, QueryKind

Spent = Annotated[float, Field(ge=0, le=1e12)]
"""An epsilon or a delta in a stored report, which must be finite and not negative."""


def require_cost(is_private: bool, epsilon: float | None) -> None:
    """Check that a run that is marked as private has an epsilon.

    Args:
        is_private: The run's `private` field.
        epsilon: The run's `epsilon` field.

    Raises:
        ValueError: If the run is marked as private and has no epsilon.
    """
    if is_private and epsilon is None:
        raise ValueError("the report marks a run as private but has no epsilon; restore the file")


class Cost(ReportModel):
    """An (epsilon, delta) guarantee, with the definition of neighbouring data sets that it uses."""

    epsilon: Spent
    """The bound on the privacy loss."""
    delta: Spent
    """The additive slack in that bound."""
    person: str | None
    """The column that identifies a person, or None if each record is protected on its own."""
    neighbours: str
    """How neighbouring data sets differ: "add_or_remove" or "replace"."""

    @property
    def figures(self) -> str:
        """The epsilon and the delta as text, such as "epsilon 1, delta 1e-05"."""
        return f"epsilon {self.epsilon:g}, delta {self.delta:g}"

    def adds_to(self, other: "Cost") -> bool:
        """Return whether two costs can be summed, because they define neighbours the same way.

        Args:
            other: The cost to compare with.
        """
        return (self.person, self.neighbours) == (other.person, other.neighbours)

    def plus(self, others: Sequence["Cost"]) -> "Cost":
        """Return the sum of this cost and other costs.

        Args:
            others: Costs for which `adds_to` is true.
        """
        epsilon = self.epsilon + sum(each.epsilon for each in others)
        delta = self.delta + sum(each.delta for each in others)
        return self.model_copy(update={"epsilon": epsilon, "delta": delta})


class Expense(ReportModel):
    """One use of private data that a result builds on, such as a training run, with its own cost.

    Two expenses are equal, and so count once, only if both their ids and their costs agree.
    """

    kind: Literal["description", "clustering", "run", "chain", "anchor"]
    """What used the data.

    A `description` is a private summary made by `describe`, a `clustering` is a run of `cluster`,
    and a `run` is a training run. A `chain` is a run together with its own earlier runs, where the
    stored report has only their summed cost. An `anchor` is a run whose model a later run was
    pulled towards, and of which only the folder's name is known.
    """
    id: str
    """The id under which the sites' privacy ledgers charged the expense, or an anchor's folder."""
    private: bool
    """False if the noise is known to have been off or seeded, or if `adapt` made the run."""
    cost: Cost | None
    """The privacy cost, or None if the expense was not private or its cost is unknown."""
    mu_squared: Annotated[FiniteFloat, Field(gt=0)] | None = None
    """The Gaussian DP parameter mu^2, if the run has one. It gives the epsilon at any delta."""

    @classmethod
    def of_description(cls, described: DescribeRun) -> "Expense":
        """Return the privacy expense of a data description (a private summary made by `describe`).

        Args:
            described: An entry of a job's `descriptions`.
        """
        cost = None
        if described.epsilon is not None:
            fields = described.model_dump(include={"epsilon", "delta", "person"})
            cost = Cost(**fields, neighbours="add_or_remove")
        return cls(kind=described.kind, id=described.id, private=cost is not None, cost=cost)

    @property
    def title(self) -> str:
        """The expense's name within a sentence, such as "the run 0123456789ab"."""
        if self.kind == "anchor":
            return f"the anchor {self.id}"
        if self.kind == "chain":
            return f"the chain of runs that ends in {self.id[:12]}"
        return f"the {self.kind} {self.id[:12]}"

    @property
    def cost_phrase(self) -> str:
        """The cost as words that can follow `title`, such as "cost epsilon 1, delta 1e-05"."""
        if self.cost:
            return f"cost {self.cost.figures}"
        return "has a cost that is not known" if self.private else "was NOT PRIVATE"


def count_by_kind(expenses: Sequence[Expense]) -> str:
    """Return a count of earlier uses of private data, as in "1 description and 2 earlier runs".

    Args:
        expenses: The uses to count. If one is a `chain` (an unknown number of runs with one summed
            cost), the text gives no number of runs.
    """
    queries = {kind: sum(each.kind == kind for each in expenses) for kind in get_args(QueryKind)}
    runs = len(expenses) - sum(queries.values())
    words = [f"{count} {kind}" + "s" * (count > 1) for kind, count in queries.items() if count]
    if any(each.kind == "chain" for each in expenses):
        words.append("earlier runs")
    elif runs:
        words.append(f"{runs} earlier run" + ("s" if runs > 1 else ""))
    return " and ".join(words)


class AtSmallDelta(ReportModel):
    """A run's guarantee restated, for the same noise, at a delta below 1 / (number of people)."""

    people: int
    """The released or public number of people."""
    delta: Spent
    """The largest power of ten below 1 / `people`."""
    epsilon: Spent | None
    """This run's own epsilon at `delta`, or None if that is not finite."""
    total_epsilon: Spent | None
    """The epsilon at `delta` of this run plus the earlier uses of the data that it builds on.

    It is None if the noise of one of those uses is not known.
    """


class EarlierRun(ReportModel):
    """A training run on which a later model builds, as the later model's report records it.

    The later model started from this run's weights (a warm start), was pulled towards them (an
    anchor), or is one site's refit of them to its own records (`adapt`). A validation records the
    run that it measures in the same way.
    """

    run: str | None
    """The name of the run's folder, if it was read from one."""
    training: str
    """The run's id."""
    digest: str
    """The SHA-256 digest of the run's model."""
    private: bool
    """Whether the run, and every run that it builds on, was private."""
    conditional: bool
    """Whether this run's guarantee, or that of a run it builds on, has unchecked assumptions."""
    epsilon: Spent | None
    """The epsilon of the run's own releases, or None if the noise was off."""
    delta: Spent
    """The delta of the run's own releases."""
    total: Cost | None
    """The cost of the run and everything that it builds on, if those costs can be summed."""
    expenses: list[Expense] = Field(default_factory=list)
    """The privacy expense of the run itself, then of everything that it builds on, each once.

    Older reports lack the list.
    """
    priced: bool = False
    """Whether training may have shifted this model's scores (log-odds) to meet a constraint."""
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The weight, from 0 to 1, that the later run gave its new data against this run's model."""

    @model_validator(mode="after")
    def _has_a_cost(self) -> Self:
        require_cost(self.private, self.epsilon)
        return self

    @property
    def title(self) -> str:
        """The run's name within a sentence, with the start of its id."""
        named = f"the run {self.run!r}" if self.run else "an earlier run"
        return f"{named} (training {self.training[:12]})"

    @property
    def all_expenses(self) -> list[Expense]:
        """`expenses` or, without that list, one expense for this run and those it builds on."""
        cost = self.total if self.private else None
        chain = Expense(kind="chain", id=self.training, private=self.private, cost=cost)
        return self.expenses or [chain]

    @property
    def conditions(self) -> list[str]:
        """The assumption that a later run's guarantee needs if this run's guarantee may not hold.

        The list has one sentence, or none if this run is private without conditions.
        """
        if self.private and not self.conditional:
            return []
        otherwise = ", or else everything that their reports assume is true" if self.private else ""
        where = f"{self.title} or in any run that it builds on"
        return [f"Nobody in this run is also in {where}{otherwise}."]

    def describe(self, opening: str) -> str:
        """Return sentences that name this run and state its cost.

        Args:
            opening: The words before the run's name, such as "The training started from".
        """
        text = f"{opening} {self.title}"
        if not self.private:
            return (
                f"{text}. That run, or one that it builds on, was NOT PRIVATE. That run's records "
                "are not protected here: not in a model, a report or any start.safetensors file."
            )
        text += f", which itself cost epsilon {self.epsilon:g}, delta {self.delta:g}"
        if self.total and self.total.epsilon != self.epsilon:
            text += f", and with everything that it builds on {self.total.figures}"
        return f"{text}."
