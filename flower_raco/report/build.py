"""Build the report of a finished training run, validation or query."""

import hashlib
import math
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple, TypeVar

from flower_raco.assessment.results import Json
from flower_raco.core.base.arrays import Arrays, pack
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.privacy import accounting
from flower_raco.core.privacy.plan import Plan
from flower_raco.job.job import Job
from flower_raco.report.costs import AtSmallDelta, Expense
from flower_raco.report.guarantee import Guarantee, guarantee_of
from flower_raco.report.report import Digests, Dropout, QueryReport, Report
from flower_raco.report.simulated_split import SimulatedSplit

_PACKAGES = ("flower-raco", "flwr", "dp-accounting", "numpy", "cryptography")
"""The packages whose versions every report records."""
AnyGuarantee = TypeVar("AnyGuarantee", bound=Guarantee)


class RunSummary(NamedTuple):
    """What the coordinator knows about a training run or query once its rounds are over."""

    training: str
    """The run's id, under which each site's ledger (its account of privacy spent) charged it."""
    plan: Plan
    """The releases (sets of noisy sums) that the run was allowed to make."""
    sites: tuple[str, ...]
    """The names of the sites that enrolled in (agreed to join) the run."""
    exchanges: int
    """The number of requests that went to all sites: one per round, and any to join the run."""
    seeded: bool
    """Whether a seed fixed the noise, in which case the run is not private."""
    left: Mapping[str, int]
    """The sites that dropped out, each with the round in which it did."""
    supernodes: tuple[str, ...] = ()
    """The sites on stock SuperNodes: Flower's own client, which runs the coordinator's code."""
    split: SimulatedSplit | None = None
    """How one table was split over simulated sites, unless that was purely at random."""


def build_report(job: Job, state: Arrays, run_summary: RunSummary, findings: Json) -> Report:
    """Return the report of a finished training run.

    Args:
        job: The run's job.
        state: The trained model's arrays.
        run_summary: The run's plan, and how its rounds went.
        findings: The report's fields that describe the model, such as its metrics and whether each
            constraint is met.
    """
    return _report(run_summary, provenance(job, state, run_summary.training) | findings)


def build_validation_report(job: Job, run_summary: RunSummary, findings: Json) -> Report:
    """Return the report of a finished validation.

    Args:
        job: The job as its user gave it.
        run_summary: The validation's plan, and how its rounds went.
        findings: The report's fields that describe the model, including `validated`.
    """
    run, uses_torch = findings["validated"].run, run_summary.plan.family.uses_torch
    job_digest = hashlib.sha256(job.to_toml().encode()).hexdigest()
    fields = _identity_fields(job, run_summary.training, uses_torch) | {
        "digests": Digests(job=job_digest, model=run.digest if run else None),
        "strategy": "validation",
    }
    return _report(run_summary, fields | findings)


def _report(run_summary: RunSummary, findings: Json) -> Report:
    """Return the report with some findings on a model, and the guarantee of a run's rounds."""
    plan, fields = run_summary.plan, _guarantee_fields(run_summary)
    if plan.min_sites:
        fields["left"] = [
            Dropout(site=site, round=number, release=plan.release_in(number).name)
            for site, number in sorted(run_summary.left.items(), key=lambda pair: pair[1])
        ]
    report = Report(**fields | findings).completed()
    held_out = report.held_out.records if report.held_out else None
    return with_small_delta(report, plan, (report.records or 0) + (held_out or 0))


def build_query_report(
    job: Job, query: str, run_summary: RunSummary, people: float | None
) -> QueryReport:
    """Return the report of a finished query: a private analysis other than a training run.

    Args:
        job: The job as its user gave it.
        query: The query's name, such as "describe".
        run_summary: The query's plan, and how its rounds went.
        people: The query's noisy count of the people in the data, or None if it released no count.
    """
    fields = _guarantee_fields(run_summary) | _identity_fields(job, run_summary.training)
    report = QueryReport(**fields, query=query).completed()
    return with_small_delta(report, run_summary.plan, people)


def _guarantee_fields(run_summary: RunSummary) -> Json:
    """Return the fields of a finished run's privacy `Guarantee`.

    Epsilon is the larger of the planned value and the value that the privacy accountant computes.
    """
    plan, releases = run_summary.plan, tuple(run_summary.plan.releases)
    fields = guarantee_of(plan).given | {
        "format_version": FORMAT_VERSION,
        "private": plan.epsilon is not None and not run_summary.seeded,
        "epsilon": plan.epsilon and max(plan.epsilon, accounting.epsilon_of(releases, plan.delta)),
        "site_names": list(run_summary.sites),
        "exchanges": run_summary.exchanges,
    }
    optional = {"supernodes": list(run_summary.supernodes), "simulated_split": run_summary.split}
    return fields | {key: value for key, value in optional.items() if value}


def provenance(job: Job, state: Arrays, training: str) -> Json:
    """Return the fields of a training report that say what made the model, and when.

    Args:
        job: The run's job.
        state: The trained model's arrays.
        training: The run's id.
    """
    return {
        **_identity_fields(job, training, job.model.family.uses_torch),
        "digests": digests_of(job, state),
        "strategy": job.strategy.name,
        "model": job.model.kind,
        **job.strategy.model_dump(include={"anchor"}, exclude_none=True),
    }


def _identity_fields(job: Job, training: str, uses_torch: bool = False) -> Json:
    """Return the report fields that identify a run: the job's title, run id, time and versions."""
    packages = (*_PACKAGES, "torch") if uses_torch else _PACKAGES
    return {
        **job.model_dump(include={"title", "purpose", "owner", "descriptions"}),
        "training": training,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }


def model_file(state: Arrays) -> bytes:
    """Return the content of model.safetensors.

    Args:
        state: The trained model's arrays.
    """
    return pack(state, {"format_version": str(FORMAT_VERSION)})


def model_digest(state: Arrays) -> str:
    """Return the SHA-256 digest of model.safetensors.

    Args:
        state: The trained model's arrays.
    """
    return hashlib.sha256(model_file(state)).hexdigest()


def digests_of(job: Job, state: Arrays) -> Digests:
    """Return the SHA-256 digests of a run's job.toml and model.safetensors.

    Args:
        job: The run's job.
        state: The trained model's arrays.
    """
    return Digests(
        job=hashlib.sha256(job.to_toml().encode()).hexdigest(), model=model_digest(state)
    )


def with_small_delta(guarantee: AnyGuarantee, plan: Plan, people: float | None) -> AnyGuarantee:
    """Also state a guarantee at a smaller delta, if its total delta is not below 1 / people.

    A mechanism that publishes each of n records with probability 1/n has a delta of only 1/n. So a
    delta of that size promises too little, however small epsilon is.

    Args:
        guarantee: The run's privacy guarantee, including the earlier runs that it builds on.
        plan: The run's plan, which lists the noisy releases that the guarantee is about.
        people: A released or public number of people, never the true number. None if unknown.

    Returns:
        A copy with `at_small_delta` set, or the same guarantee if no smaller delta is needed.
    """
    count = round(people or 0)
    if guarantee.epsilon is None or count < 1 or guarantee.stated.delta < 1 / count:
        return guarantee
    delta = float(f"1e-{len(str(count))}")  # The largest power of ten below 1 / count.
    releases, earlier = tuple(plan.releases), guarantee.counted
    each_delta = delta / (1 + len(earlier))
    total = accounting.epsilon_of(releases, each_delta)
    total += sum(_epsilon_at(expense, each_delta) for expense in earlier)
    restated = AtSmallDelta(
        people=count,
        delta=delta,
        epsilon=_rounded_up(accounting.epsilon_of(releases, delta)),
        total_epsilon=_rounded_up(total),
    )
    return guarantee.model_copy(update={"at_small_delta": restated})


def _epsilon_at(expense: Expense, delta: float) -> float:
    """Return the epsilon of an earlier use of the data at `delta`, or infinity if not derivable."""
    cost, mu_squared = expense.cost, expense.mu_squared
    assert cost
    # A query's releases are all Gaussian without sampling, so its cost bounds their mu^2.
    is_bounded = 0 < cost.delta < 1 and 0 < cost.epsilon <= accounting.largest_epsilon(cost.delta)
    if expense.kind in ("description", "clustering") and is_bounded:
        mu_squared = accounting.gaussian_allowance(cost.epsilon, cost.delta)
    if mu_squared is None:
        return cost.epsilon if cost.delta <= delta else math.inf
    epsilon = accounting.gaussian_epsilon(mu_squared, delta)
    return epsilon if epsilon <= accounting.largest_epsilon(delta) else math.inf


def _rounded_up(epsilon: float) -> float | None:
    """Round an epsilon up to three decimals. Infinity becomes None, which JSON can hold."""
    return math.ceil(1000 * epsilon) / 1000 if math.isfinite(epsilon) else None
