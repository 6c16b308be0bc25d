"""A guarantee restated at a delta below one over the number of people.

A mechanism that publishes each of n records with a chance of 1/n has a delta of only 1/n. So a
delta of that size says too little, however small epsilon is.
"""

import math
from typing import TypeVar

from flower_raco.privacy import accounting
from flower_raco.privacy.plan import Plan
from flower_raco.report.costs import AtSmallDelta, Expense
from flower_raco.report.guarantee import Guarantee

AnyGuarantee = TypeVar("AnyGuarantee", bound=Guarantee)


def with_small_delta(guarantee: AnyGuarantee, plan: Plan, people: float | None) -> AnyGuarantee:
    """Add `at_small_delta` to a guarantee whose total delta is not below 1 / people.

    Args:
        guarantee: What a report states, with everything that is behind the run.
        plan: The plan whose releases the guarantee is about.
        people: A released or public number of people, and never the true one. None if unknown.
    """
    count = round(people or 0)
    if guarantee.epsilon is None or count < 1 or guarantee.stated.delta < 1 / count:
        return guarantee
    delta = float(f"1e-{len(str(count))}")  # The largest power of ten below 1 / count.
    releases, behind = tuple(plan.releases), guarantee.counted
    each_delta = delta / (1 + len(behind))
    total = accounting.epsilon_of(releases, each_delta)
    total += sum(_epsilon_at(expense, each_delta) for expense in behind)
    restated = AtSmallDelta(
        people=count,
        delta=delta,
        epsilon=_rounded_up(accounting.epsilon_of(releases, delta)),
        total_epsilon=_rounded_up(total),
    )
    return guarantee.model_copy(update={"at_small_delta": restated})


def _epsilon_at(expense: Expense, delta: float) -> float:
    """An earlier expense's epsilon at another delta, or infinity if its noise is not known."""
    cost, mu_squared = expense.cost, expense.mu_squared
    assert cost
    # A description's releases are all unsampled Gaussians, so its cost bounds their mu^2.
    is_bounded = 0 < cost.delta < 1 and 0 < cost.epsilon <= accounting.largest_epsilon(cost.delta)
    if expense.kind == "description" and is_bounded:
        mu_squared = accounting.gaussian_allowance(cost.epsilon, cost.delta)
    if mu_squared is None:
        return cost.epsilon if cost.delta <= delta else math.inf
    epsilon = accounting.gaussian_epsilon(mu_squared, delta)
    return epsilon if epsilon <= accounting.largest_epsilon(delta) else math.inf


def _rounded_up(epsilon: float) -> float | None:
    return math.ceil(1000 * epsilon) / 1000 if math.isfinite(epsilon) else None
