"""From what a training released to its report. Nothing here has seen a record."""

import platform
from collections.abc import Mapping, Sequence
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
from flower_raco.report.statement import releases_of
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
    training: str,
    exchanges: int,
    seeded: bool,
) -> Run:
    table = pd.DataFrame(history).astype({"round": int})
    constraints, cells = job.rows(sites), plan.cells(sites)
    estimates = estimate_all(constraints, checks["check"])
    assessment = assess(estimates, checks["check"], cells)
    for at, (estimate, entry) in enumerate(zip(estimates, assessment["constraints"], strict=True)):
        rivals = _pulling(table, [rows.name for rows in constraints], besides=at)
        entry["advice"] = advise(estimate, checks["check"], plan.epsilon, rivals)
        if entry["verdict"] == "missed" and job.strategy.name != "raco":
            entry["advice"] = 'This strategy only measures it. Set name = "raco" to train for it.'
    report: Json = {
        "format_version": FORMAT_VERSION,
        "private": plan.epsilon is not None and not seeded,
        "epsilon": plan.epsilon and _stated_epsilon(plan),
        "delta": plan.delta,
        "trust": plan.trust,
        "colluders": plan.colluders,
        "person": plan.data.person,
        "strategy": job.strategy.name,
        "model": job.model.kind,
        "sites": plan.sites,
        "site_names": list(sites),
        "exchanges": exchanges,
        "releases": releases_of(plan),
        **assessment,
    }
    if "held_out" in checks:
        report["held_out"] = assess_rows(constraints, checks["held_out"], cells)
    packages = (*_PACKAGES, "torch") if plan.network else _PACKAGES
    report |= {
        "training": training,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }
    return Run(job, state, report, table)


def _stated_epsilon(plan: Plan) -> float:
    """What was asked for, which calibration stays just under; never less than the cost."""
    return max(plan.epsilon or 0.0, epsilon_of(tuple(plan.releases), plan.delta))


def _pulling(history: pd.DataFrame, names: Sequence[str], besides: int) -> list[str]:
    last = history.iloc[-1]
    return [n for at, n in enumerate(names) if at != besides and last[f"multiplier_{at + 1}"] > 0]
