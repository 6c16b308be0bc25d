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

import pandas as pd

from flower_raco.assessment.advice import advise, on_records
from flower_raco.assessment.calibration import calibrated
from flower_raco.assessment.evidence import Outcomes
from flower_raco.assessment.rates import assess
from flower_raco.assessment.remarks import warnings_about
from flower_raco.assessment.results import Assessment, Json
from flower_raco.constraints.estimate import Estimate
from flower_raco.constraints.histogram import NoisyHistogram, widening_for
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.base.arrays import Arrays, Floats, pack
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
_STEERED_BY_LEFT_OUT = (
    "The rows that are left out seemed past the bound in training, which steered the model towards "
    'it for them too. That can cost accuracy; undeclared = "exclude" ignores them.'
)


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


class NoisyScores(NamedTuple):
    """A released histogram of scores, the deviation of its noise, and its bins' edges."""

    counts: Floats
    sigma: float
    edges: Floats
    moments: Floats | None
    """The scores' means and deviations by which the edges were placed, if there were any."""


class EvaluationResult(NamedTuple):
    """What a check released, and the sites that it was made without."""

    histogram: NoisyHistogram
    absent: Sequence[str] = ()
    scores: NoisyScores | None = None


def guarantee_kept(conduct: RunSummary) -> Guarantee:
    """A plan's guarantee once it has run. Its epsilon is never less than the accountant's."""
    plan = conduct.plan
    facts = {
        "format_version": FORMAT_VERSION,
        "private": plan.epsilon is not None and not conduct.seeded,
        "epsilon": plan.epsilon and max(plan.epsilon, epsilon_of(tuple(plan.releases), plan.delta)),
        "site_names": list(conduct.sites),
        "exchanges": conduct.exchanges,
    }
    if conduct.supernodes:
        facts["supernodes"] = list(conduct.supernodes)
    return guarantee_of(plan).model_copy(update=facts)


def build_report(job: Job, state: Arrays, conduct: RunSummary, findings: Json) -> Report:
    """The report of a finished training. `findings` are the fields that tell of the model."""
    plan, given = conduct.plan, guarantee_kept(conduct).given
    if plan.min_sites:
        given["left"] = [
            Departure(site=site, round=number, release=plan.release_in(number).name)
            for site, number in sorted(conduct.left.items(), key=lambda pair: pair[1])
        ]
    report = Report(**given | provenance(job, state, conduct.training) | findings).completed()
    held_out = report.held_out.records if report.held_out else None
    return with_small_delta(report, plan, (report.records or 0) + (held_out or 0))


def build_query_report(
    job: Job, query: str, conduct: RunSummary, people: float | None
) -> QueryReport:
    """The report of a finished query. `people` is the number that it released, if any."""
    given = guarantee_kept(conduct).given | _making(job, conduct.training, _PACKAGES)
    return with_small_delta(QueryReport(**given, query=query).completed(), conduct.plan, people)


def provenance(job: Job, state: Arrays, training: str) -> Json:
    """The fields of a training's report that say what made it, and when."""
    return {
        **_making(job, training, _PACKAGES if job.model.is_linear else (*_PACKAGES, "torch")),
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


def findings_of(
    job: Job,
    conduct: RunSummary,
    checks: Mapping[str, EvaluationResult],
    history: pd.DataFrame,
    more: Json,
) -> Json:
    """The fields of a report that come from the checks, which are keyed by the people they saw.

    `more` are the report's other fields, which tell what the model began from.
    """
    plan, sites, priced = conduct.plan, conduct.sites, _was_priced(history, more)

    def assessed(check: EvaluationResult, advises: bool, is_aside: bool = False) -> Assessment:
        estimates = estimate_all(job.rows(sites, check.absent, plan.label_apart), check.histogram)
        present = len(sites) - len(check.absent)
        # Those set aside only stand for new records, so all their figures have sampling error.
        counts = check.histogram.of_population(reads_label=True) if is_aside else check.histogram
        found = assess(estimates, counts, plan.strata_of(sites), present).given
        for at, ruling in enumerate(found["constraints"] if advises else ()):
            rivals = _pulling(history, [each.rows.name for each in estimates], besides=at)
            advice = advise(estimates[at], check.histogram, plan.epsilon, rivals)
            if ruling.verdict == "missed" and job.strategy.name != "raco":
                advice = 'This strategy only measures it. Set name = "raco" to train for it.'
            if _was_steered_by_left_out(estimates[at], more.get("multipliers", {})):
                advice = " ".join(filter(None, [advice, _STEERED_BY_LEFT_OUT]))
            added: Json = {"advice": advice}
            own = on_records(estimates[at], checks["training"].histogram, len(estimates))
            added |= {"on_records": own} if own else {}
            found["constraints"][at] = ruling.model_copy(update=added)
        if check.scores:
            widening = widening_for(check.histogram.fit, reads_label=True)
            outcomes = Outcomes(check.histogram, plan.strata_of(sites))
            released, sigma, edges, moments = check.scores
            found["calibration"], found["auc"] = calibrated(
                released, sigma, edges, job.data, widening, priced, outcomes, moments
            )
            found["warnings"] = warnings_about(found["accuracy"], found["classes"], found["auc"])
        if plan.min_sites:
            found["checked_sites"] = [site for site in sites if site not in check.absent]
        return Assessment(**found)

    held_out = {"held_out": assessed(checks["held_out"], False)} if "held_out" in checks else {}
    if "training" not in checks:  # QOP can check only those set aside, and has no constraints.
        aside = assessed(checks["set_aside"], False, is_aside=True)
        records = round((aside.records or 0) / (plan.set_aside or 1))
        counts = {"records": records, "records_set_aside": aside.records}
        return aside.given | counts | {"priced": priced}
    fitted = assessed(checks["training"], True)
    found = fitted.given
    if "set_aside" in checks:
        found = _joined(job, fitted, assessed(checks["set_aside"], True, is_aside=True))
    return found | held_out | {"priced": priced}


def _joined(job: Job, fitted: Assessment, aside: Assessment) -> Json:
    """The figures of those set aside, but for the verdicts on the training records themselves."""
    both = zip(job.constraints, fitted.constraints, aside.constraints, strict=True)
    return aside.given | {
        "constraints": [own if asked.on == "records" else new for asked, own, new in both],
        "records": (fitted.records or 0) + (aside.records or 0),
        "records_set_aside": aside.records,
    }


def _was_steered_by_left_out(found: Estimate, multipliers: Mapping[str, float]) -> bool:
    """Whether the training ended with a price on a line whose rate the verdict leaves out."""
    own = [name for name in multipliers if name.startswith(f"{found.rows.name}: ")]
    return any(rate.what in name and rate.group in name for rate in found.left_out for name in own)


def _was_priced(history: pd.DataFrame, more: Json) -> bool:
    """Whether a multiplier was ever above zero, or the model began from one that may have had one.

    A frontier's points each begin from the last.
    """
    is_inherited = "frontier" in more or ("start" in more and more["start"].priced)
    return is_inherited or bool((history.filter(like="multiplier_") > 0).any(axis=None))


def _pulling(history: pd.DataFrame, names: Sequence[str], besides: int) -> list[str]:
    """The other constraints whose multipliers were above zero when the training ended."""
    last = history.iloc[-1]
    return [n for at, n in enumerate(names) if at != besides and last[f"multiplier_{at + 1}"] > 0]
