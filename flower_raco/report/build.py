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
    left: Mapping[str, int],
    unchecked: Mapping[str, Sequence[str]],
) -> Run:
    """`left` has the round in which each lost site was given up, and `unchecked` those of them
    that each check was made without.
    """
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
        **_departures(plan, left),
        "exchanges": exchanges,
        "releases": releases_of(plan),
        **(_checked(job, plan, sites, checks, unchecked, table) if checks else findings()),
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
    unchecked: Mapping[str, Sequence[str]],
    history: pd.DataFrame,
) -> Json:
    def about(check: str) -> Json:
        checked = [site for site in sites if site not in unchecked.get(check, ())]
        return {"checked_sites": checked} if plan.min_sites else {}

    constraints, strata = job.rows(sites, unchecked.get("check", ())), plan.strata_of(sites)
    estimates = estimate_all(constraints, checks["check"])
    assessment = assess(estimates, checks["check"], strata)
    for at, (estimate, entry) in enumerate(zip(estimates, assessment["constraints"], strict=True)):
        rivals = _pulling(history, [rows.name for rows in constraints], besides=at)
        entry["advice"] = advise(estimate, checks["check"], plan.epsilon, rivals)
        if entry["verdict"] == "missed" and job.strategy.name != "raco":
            entry["advice"] = 'This strategy only measures it. Set name = "raco" to train for it.'
    if "held_out" in checks:
        rows = job.rows(sites, unchecked.get("held_out", ()))
        assessment["held_out"] = assess_rows(rows, checks["held_out"], strata) | about("held_out")
    return assessment | about("check")


def _departures(plan: Plan, left: Mapping[str, int]) -> Json:
    departures = [
        {"site": site, "round": number, "release": plan.release_in(number).name}
        for site, number in sorted(left.items(), key=lambda pair: pair[1])
    ]
    return {"min_sites": plan.min_sites, "left": departures} if plan.min_sites else {}


def _stated_epsilon(plan: Plan) -> float:
    """What was asked for, which calibration stays just under; never less than the cost."""
    return max(plan.epsilon or 0.0, epsilon_of(tuple(plan.releases), plan.delta))


def _pulling(history: pd.DataFrame, names: Sequence[str], besides: int) -> list[str]:
    last = history.iloc[-1]
    return [n for at, n in enumerate(names) if at != besides and last[f"multiplier_{at + 1}"] > 0]
