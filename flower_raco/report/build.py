"""From what a training released to its report. Nothing here has seen a record."""

import platform
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version

import pandas as pd

from flower_raco.arrays import Arrays, Floats
from flower_raco.constraints.estimate import estimate_all
from flower_raco.constraints.histogram import NoisyHistogram
from flower_raco.job.job import Job
from flower_raco.privacy.accounting import epsilon_of
from flower_raco.privacy.plan import Plan
from flower_raco.report.advice import advise
from flower_raco.report.assessment import Json, assess, assess_rows
from flower_raco.report.run import Run
from flower_raco.report.statement import releases_of, schema_terms
from flower_raco.settings import FORMAT_VERSION

_PACKAGES = ("flower-raco", "flwr", "dp-accounting", "numpy", "cryptography")


def build_run(
    job: Job,
    plan: Plan,
    sites: tuple[str, ...],
    *,
    state: Arrays,
    history: Mapping[str, Floats],
    checks: Mapping[str, NoisyHistogram],
    findings: Callable[[], Json],
    training: str,
    exchanges: int,
    seeded: bool,
) -> Run:
    table = pd.DataFrame(history).astype({"round": int})
    report: Json = {
        "format_version": FORMAT_VERSION,
        "private": plan.epsilon is not None and not seeded,
        "epsilon": plan.epsilon and _stated_epsilon(plan),
        "delta": plan.delta,
        **schema_terms(plan.data),
        "trust": plan.trust,
        "colluders": plan.colluders,
        "person": plan.data.person,
        "sites": plan.sites,
        "site_names": list(sites),
        "exchanges": exchanges,
        "releases": releases_of(plan),
        **(_checked(job, plan, sites, checks, table) if checks else findings()),
        **provenance(job, training),
    }
    return Run(job, state, report, table)


def provenance(job: Job, training: str) -> Json:
    packages = _PACKAGES if job.model.is_linear else (*_PACKAGES, "torch")
    return {
        "strategy": job.strategy.name,
        "model": job.model.kind,
        **job.strategy.model_dump(include={"anchor"}, exclude_none=True),
        "training": training,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }


def _checked(
    job: Job,
    plan: Plan,
    sites: tuple[str, ...],
    checks: Mapping[str, NoisyHistogram],
    history: pd.DataFrame,
) -> Json:
    constraints, cells = job.rows(sites), plan.cells(sites)
    estimates = estimate_all(constraints, checks["check"])
    assessment = assess(estimates, checks["check"], cells)
    for at, (estimate, entry) in enumerate(zip(estimates, assessment["constraints"], strict=True)):
        rivals = _pulling(history, [rows.name for rows in constraints], besides=at)
        entry["advice"] = advise(estimate, checks["check"], plan.epsilon, rivals)
        if entry["verdict"] == "missed" and job.strategy.name != "raco":
            entry["advice"] = 'This strategy only measures it. Set name = "raco" to train for it.'
    if "held_out" in checks:
        assessment["held_out"] = assess_rows(constraints, checks["held_out"], cells)
    return assessment


def _stated_epsilon(plan: Plan) -> float:
    """What was asked for, which calibration stays just under; never less than the cost."""
    return max(plan.epsilon or 0.0, epsilon_of(tuple(plan.releases), plan.delta))


def _pulling(history: pd.DataFrame, names: Sequence[str], besides: int) -> list[str]:
    last = history.iloc[-1]
    return [n for at, n in enumerate(names) if at != besides and last[f"multiplier_{at + 1}"] > 0]
