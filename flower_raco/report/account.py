"""A ledger's statement, for its owner."""

from rich.console import Group

from flower_raco.assessment.model import Json
from flower_raco.privacy.ledger import Statement
from flower_raco.report.guarantee import guarantee_of
from flower_raco.report.text import plain, table


def account_of(statement: Statement) -> Json:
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


def describe(account: Json) -> Group:
    budget, spent = account["budget"], account["spent"]
    limit = f"epsilon {budget['epsilon']:g}, delta {budget['delta']:g}" if budget else "no limit"
    head = plain(f"Lifetime budget: {limit} (rule {account['rule']}).")
    if not account["plans"]:
        return Group(head, "Nothing is spent.")
    rows = map(_row, account["plans"])
    total = f"Spent: epsilon {spent['epsilon']:.4g}, delta {spent['delta']:.3g}"
    return Group(
        head,
        plain(f"{total}; weakest trust mode: {account['weakest_trust']}.", "bold"),
        "",
        table(("Training", "Charged (UTC)", "Epsilon", "Delta", "Trust", "Rounds"), rows),
    )


def _row(plan: Json) -> tuple[str, ...]:
    cost = f"{plan['epsilon']:.4g}", f"{plan['delta']:g}"
    rounds = f"{plan['rounds_released']} of {plan['rounds']}"
    return plan["training"][:12], plan["charged"], *cost, plan["trust"], rounds
