"""What a plan would take of a site's lifetime budget, by the rule of the site's ledger."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Group, RenderableType

from flower_raco.privacy import accounting
from flower_raco.privacy.ledger import Budget, Ledger, Statement
from flower_raco.privacy.plan import Plan
from flower_raco.report.text import plain, table

_ROUNDING = 1e-9
"""The share by which a ledger lets a total pass its limit, and below which nothing is left."""


class Limit(NamedTuple):
    """One quantity that a ledger adds up and holds within a limit."""

    name: str
    lifetime: float
    spent: float
    each_run: float

    def amounts(self, runs: int) -> list[float]:
        """The limit, what is spent, what so many runs take, and what they would leave."""
        taken = runs * self.each_run
        left = self.lifetime - self.spent - taken
        return [self.lifetime, self.spent, taken, left if left > _ROUNDING * self.lifetime else 0.0]

    def has_room_for(self, runs: int) -> bool:
        return self.spent + runs * self.each_run <= self.lifetime * (1 + _ROUNDING)

    @property
    def most_runs(self) -> int:
        return math.floor((self.lifetime * (1 + _ROUNDING) - self.spent) / self.each_run)


def describe(ledger: Ledger, plan: Plan, runs: int = 1) -> Group:
    """Show a plan's cost beside what a site has spent and would have left. Nothing is recorded.

    Args:
        ledger: The site's ledger, which must have a budget.
        plan: The plan to price. The ledger refuses it here if not even one run fits.
        runs: How many times the plan would be run.
    """
    epsilon, statement = ledger.quote(plan), ledger.statement()
    budget = statement.budget
    assert budget
    limits = _limits(statement, budget, plan, epsilon)
    times = "One run" if runs == 1 else f"{runs:,} runs"
    titles = ["Lifetime budget", "Spent so far", times, "Left afterwards"]
    headings = ["", *(limit.name.capitalize() for limit in limits)]
    columns = [[_with_share(each, limit) for each in limit.amounts(runs)] for limit in limits]
    if statement.rule == "gaussian":
        headings.append(f"As epsilon at delta {budget.delta:g}")
        epsilons = (accounting.gaussian_epsilon(x, budget.delta) for x in limits[0].amounts(runs))
        columns.append([f"{each:.3g}" for each in epsilons])
    return Group(
        plain(f"Cost to this site, by its ledger's rule {statement.rule!r}", "bold"),
        table(headings, zip(titles, *columns, strict=True)),
        "",
        plain(_at_own_delta(statement, budget, plan, epsilon)),
        *_conclusion(limits, runs, times),
        "",
    )


def _limits(statement: Statement, budget: Budget, plan: Plan, epsilon: float) -> list[Limit]:
    """What the ledger's rule adds up. `epsilon` is the plan's, as the ledger has quoted it."""
    if statement.rule == "sum":
        return [
            Limit("epsilon", budget.epsilon, statement.epsilon, epsilon),
            Limit("delta", budget.delta, statement.delta, plan.delta),
        ]
    lifetime = accounting.gaussian_allowance(budget.epsilon, budget.delta)
    spent = sum(_mu_squared(charge.plan) for charge in statement.charges)
    return [Limit("mu squared", lifetime, spent, _mu_squared(plan))]


def _mu_squared(plan: Plan) -> float:
    """A plan's mu^2 as the ledger counts it. One that has none adds nothing to the ledger's sum."""
    return accounting.mu_squared(tuple(plan.releases)) or 0.0


def _at_own_delta(statement: Statement, budget: Budget, plan: Plan, epsilon: float) -> str:
    restated = accounting.epsilon_of(tuple(plan.releases), budget.delta)
    rule = "The ledger adds up the plans' own epsilons and deltas."
    if statement.rule == "gaussian":
        rule = "The ledger adds up mu squared, so the last column does not add up."
    if budget.delta > accounting.MAX_DELTA:
        usual = accounting.epsilon_of(tuple(plan.releases), accounting.USUAL_DELTA)
        rule += (
            " The site's delta is so large that it makes epsilon look small: at delta "
            f"{accounting.USUAL_DELTA:g}, one run costs epsilon {usual:.3g}."
        )
    return (
        f"At this site's own delta of {budget.delta:g}, one run costs epsilon {restated:.3g}. At "
        f"the plan's delta of {plan.delta:g}, that is epsilon {epsilon:.3g}. {rule}"
    )


def _conclusion(limits: list[Limit], runs: int, times: str) -> Iterator[RenderableType]:
    """The largest share that the runs take of any limit, and a warning if they do not all fit."""
    tightest = max(limits, key=lambda limit: limit.each_run / limit.lifetime)
    share = _percentage(runs * tightest.each_run / tightest.lifetime)
    measure = f", counted in {tightest.name}" if len(limits) > 1 else ""
    yield plain(f"{times} would take {share} of this site's lifetime budget{measure}.", "bold")
    exceeded = [limit for limit in limits if not limit.has_room_for(runs)]
    if exceeded:
        fitting = min(limit.most_runs for limit in exceeded)
        told = f"The budget has room for only {fitting:,} of them. The ledger will refuse the rest."
        yield plain(told, "bold red")


def _with_share(amount: float, limit: Limit) -> str:
    return f"{amount:.4g} ({_percentage(amount / limit.lifetime)})"


def _percentage(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"
