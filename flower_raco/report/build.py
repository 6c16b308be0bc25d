"""The files that hold a job and a model, and the digests by which a report names them.

A guarantee restated at a delta below one over the number of people.

A mechanism that publishes each of n records with a chance of 1/n has a delta of only 1/n. So a
delta of that size says too little, however small epsilon is.
"""

import hashlib
import math
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple, TypeVar

from flower_raco.assessment.results import Json
from flower_raco.core.base.arrays import Arrays, pack
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.accounting import epsilon_of
from flower_raco.core.privacy.plan import Plan
from flower_raco.job.job import Job
from flower_raco.report.costs import AtSmallDelta, Expense
from flower_raco.report.guarantee import Guarantee, guarantee_of
from flower_raco.report.report import Departure, Digests, QueryReport, Report


def model_file(state: Arrays) -> bytes:
    return pack(state, {"format_version": str(FORMAT_VERSION)})


def digests_of(job: Job, state: Arrays) -> Digests:
    files = {"job": job.to_toml().encode(), "model": model_file(state)}
    return Digests(**{name: hashlib.sha256(file).hexdigest() for name, file in files.items()})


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


_PACKAGES = ("flower-raco", "flwr", "dp-accounting", "numpy", "cryptography")


class RunSummary(NamedTuple):
    """How a plan's rounds went."""

    training: str
    plan: Plan
    sites: tuple[str, ...]
    exchanges: int
    seeded: bool
    left: Mapping[str, int]
    """The sites that were given up, each with the round in which that was."""
    supernodes: tuple[str, ...] = ()
    """The sites that ran on stock SuperNodes."""


def guarantee_kept(run_summary: RunSummary) -> Guarantee:
    """A plan's guarantee once it has run. Its epsilon is never less than the accountant's."""
    plan = run_summary.plan
    facts = {
        "format_version": FORMAT_VERSION,
        "private": plan.epsilon is not None and not run_summary.seeded,
        "epsilon": plan.epsilon and max(plan.epsilon, epsilon_of(tuple(plan.releases), plan.delta)),
        "site_names": list(run_summary.sites),
        "exchanges": run_summary.exchanges,
    }
    if run_summary.supernodes:
        facts["supernodes"] = list(run_summary.supernodes)
    return guarantee_of(plan).model_copy(update=facts)


def build_report(job: Job, state: Arrays, run_summary: RunSummary, findings: Json) -> Report:
    """The report of a finished training. `findings` are the fields that tell of the model."""
    plan, given = run_summary.plan, guarantee_kept(run_summary).given
    if plan.min_sites:
        given["left"] = [
            Departure(site=site, round=number, release=plan.release_in(number).name)
            for site, number in sorted(run_summary.left.items(), key=lambda pair: pair[1])
        ]
    report = Report(**given | provenance(job, state, run_summary.training) | findings).completed()
    held_out = report.held_out.records if report.held_out else None
    return with_small_delta(report, plan, (report.records or 0) + (held_out or 0))


def build_query_report(
    job: Job, query: str, run_summary: RunSummary, people: float | None
) -> QueryReport:
    """The report of a finished query. `people` is the number that it released, if any."""
    given = guarantee_kept(run_summary).given | _making(job, run_summary.training, _PACKAGES)
    return with_small_delta(QueryReport(**given, query=query).completed(), run_summary.plan, people)


def provenance(job: Job, state: Arrays, training: str) -> Json:
    """The fields of a training's report that say what made it, and when."""
    return {
        **_making(
            job, training, (*_PACKAGES, "torch") if job.model.family.uses_torch else _PACKAGES
        ),
        "digests": digests_of(job, state),
        "strategy": job.strategy.name,
        "model": job.model.kind,
        **job.strategy.model_dump(include={"anchor"}, exclude_none=True),
    }


def _making(job: Job, training: str, packages: Sequence[str]) -> Json:
    return {
        **job.model_dump(include={"title", "purpose", "owner", "descriptions"}),
        "training": training,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }
