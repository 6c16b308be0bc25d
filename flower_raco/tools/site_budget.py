"""Showing an operator how much privacy budget a site has spent, and what a plan would cost.

This only displays figures. The ledger, which records the spending, decides whether a plan fits.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Group, RenderableType

from flower_raco.assessment.results import Json
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.ledger import Budget, Ledger, Statement
from flower_raco.core.privacy.plan import Plan
from flower_raco.report.guarantee import guarantee_of
from flower_raco.report.text import plain, table

_ROUNDING = 1e-9
"""The fraction by which spending may exceed the budget, for rounding. Less left shows as 0."""


class _Limit(NamedTuple):
    """One measure of privacy cost, such as epsilon, with its limit, spending and cost per run."""

    name: str
    lifetime: float
    spent: float
    each_run: float

    def amounts(self, runs: int) -> list[float]:
        """Return the limit, the amount spent, the cost of `runs` runs, and what would remain."""
        taken = runs * self.each_run
        left = self.lifetime - self.spent - taken
        return [self.lifetime, self.spent, taken, left if left > _ROUNDING * self.lifetime else 0.0]

    def has_room_for(self, runs: int) -> bool:
        """Return whether `runs` more runs stay within the limit."""
        return self.spent + runs * self.each_run <= self.lifetime * (1 + _ROUNDING)

    @property
    def most_runs(self) -> int:
        """How many more runs stay within the limit."""
        return math.floor((self.lifetime * (1 + _ROUNDING) - self.spent) / self.each_run)


def show_quote(ledger: Ledger, plan: Plan, runs: int = 1) -> Group:
    """Show a plan's privacy cost, what the site has spent, and what would remain. Nothing is spent.

    Args:
        ledger: The site's ledger, which must have a budget.
        plan: The plan whose cost to show.
        runs: How many times the plan would be run.

    Returns:
        A table and a few sentences, to print with rich.

    Raises:
        Refusal: If not even one run fits the budget.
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
        plain(f"Privacy cost to this site, added up by the rule {statement.rule!r}", "bold"),
        table(headings, zip(titles, *columns, strict=True)),
        "",
        plain(_at_own_delta(statement, budget, plan, epsilon)),
        *_conclusion(limits, runs, times),
        "",
    )


def _limits(statement: Statement, budget: Budget, plan: Plan, epsilon: float) -> list[_Limit]:
    """List the costs that the ledger adds up: epsilon and delta, or Gaussian DP's mu squared.

    `epsilon` is the cost of one run of the plan, from `Ledger.quote`.
    """
    if statement.rule == "sum":
        return [
            _Limit("epsilon", budget.epsilon, statement.epsilon, epsilon),
            _Limit("delta", budget.delta, statement.delta, plan.delta),
        ]
    lifetime = accounting.gaussian_allowance(budget.epsilon, budget.delta)
    spent = sum(_mu_squared(charge.plan) for charge in statement.charges)
    return [_Limit("mu squared", lifetime, spent, _mu_squared(plan))]


def _mu_squared(plan: Plan) -> float:
    """Return a plan's cost in Gaussian DP, as mu squared, or 0 if undefined, as the ledger does."""
    return accounting.mu_squared(tuple(plan.releases)) or 0.0


def _at_own_delta(statement: Statement, budget: Budget, plan: Plan, epsilon: float) -> str:
    """Describe one run's epsilon at the site's delta and at the plan's, and how runs add up."""
    restated = accounting.epsilon_of(tuple(plan.releases), budget.delta)
    rule = "The ledger adds up the plans' own epsilons and deltas."
    if statement.rule == "gaussian":
        rule = "The ledger adds up mu squared (Gaussian DP), so the epsilons shown do not add up."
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


def _conclusion(limits: list[_Limit], runs: int, times: str) -> Iterator[RenderableType]:
    """Yield a sentence on the runs' share of the budget, and a warning if they do not all fit."""
    tightest = max(limits, key=lambda limit: limit.each_run / limit.lifetime)
    share = _percentage(runs * tightest.each_run / tightest.lifetime)
    measure = f", counted in {tightest.name}" if len(limits) > 1 else ""
    yield plain(f"{times} would take {share} of this site's lifetime budget{measure}.", "bold")
    exceeded = [limit for limit in limits if not limit.has_room_for(runs)]
    if exceeded:
        fitting = min(limit.most_runs for limit in exceeded)
        text = f"The budget has room for only {fitting:,} of them. The ledger will refuse the rest."
        yield plain(text, "bold red")


def _with_share(amount: float, limit: _Limit) -> str:
    """Format an amount, with its percentage of the lifetime limit."""
    return f"{amount:.4g} ({_percentage(amount / limit.lifetime)})"


def _percentage(share: float) -> str:
    """Format a fraction as a percentage, without rounding a small cost to zero."""
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def statement_as_json(statement: Statement) -> Json:
    """Return a site's privacy spending as the JSON that `flower-raco site ledger --json` prints.

    Args:
        statement: The ledger's budget, its total spending, and each charged run.
    """
    return {
        "rule": statement.rule,
        "budget": statement.budget and statement.budget.model_dump(),
        "spent": {"epsilon": statement.epsilon, "delta": statement.delta},
        "weakest_trust": statement.weakest_trust,
        "plans": [
            {
                "training": charge.training,
                "charged": charge.charged_at,
                "epsilon": charge.epsilon,
                "delta": charge.plan.delta,
                "trust": charge.plan.trust,
                "sites": charge.plan.sites,
                "colluders": charge.plan.colluders,
                "person": charge.plan.data.person,
                "rounds": charge.plan.rounds,
                "rounds_released": charge.rounds,
                "releases": guarantee_of(charge.plan).as_json()["releases"],
            }
            for charge in statement.charges
        ],
    }


def show_account(account: Json) -> Group:
    """Return a site's privacy budget, its spending and a table of its runs, to print with rich.

    Args:
        account: The result of `statement_as_json`.
    """
    budget, spent = account["budget"], account["spent"]
    limit = f"epsilon {budget['epsilon']:g}, delta {budget['delta']:g}" if budget else "no limit"
    head = plain(f"Lifetime budget: {limit} (rule {account['rule']}).")
    if not account["plans"]:
        return Group(head, "Nothing is spent.")
    rows = map(_row, account["plans"])
    total = f"Spent: epsilon {spent['epsilon']:.4g}, delta {spent['delta']:.3g}"
    is_mixed = len({plan["person"] for plan in account["plans"]}) > 1
    mixed = (
        "The runs name different units of privacy. Unless the names mean the same unit, this sum "
        "is not a guarantee for any of them."
    )
    return Group(
        head,
        plain(f"{total}; weakest trust mode: {account['weakest_trust']}.", "bold"),
        *[plain(mixed, "yellow")] * is_mixed,
        "",
        table(("Training", "Charged (UTC)", "Epsilon", "Delta", "Unit", "Trust", "Rounds"), rows),
    )


def _row(plan: Json) -> tuple[str, ...]:
    """Format one run's id, date, privacy cost, unit, trust mode and rounds as a table row."""
    cost = f"{plan['epsilon']:.4g}", f"{plan['delta']:g}"
    unit = plan["person"] or "record"
    rounds = f"{plan['rounds_released']} of {plan['rounds']}"
    return plan["training"][:12], plan["charged"], *cost, unit, plan["trust"], rounds
