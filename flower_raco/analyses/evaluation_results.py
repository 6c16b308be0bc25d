"""From the noisy counts of a model's evaluations to its metrics, verdicts and advice."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from flower_raco.assessment.advice import advise, on_records
from flower_raco.assessment.calibration import calibrated
from flower_raco.assessment.evidence import Outcomes
from flower_raco.assessment.rates import assess
from flower_raco.assessment.remarks import warnings_about
from flower_raco.assessment.results import Assessment, Json
from flower_raco.constraints.estimate import Estimate
from flower_raco.constraints.histogram import NoisyHistogram, widening_for
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.base.arrays import Floats
from flower_raco.core.privacy.plan import Plan
from flower_raco.job.job import Job

_STEERED_BY_LEFT_OUT = (
    "The rows that are left out seemed past the bound in training, which steered the model towards "
    'it for them too. That can cost accuracy; undeclared = "exclude" ignores them.'
)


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


class TrainingInfluence(NamedTuple):
    """How the constraints acted on a model while it was trained. It shapes advice and calibration."""

    was_penalised: bool = False
    """Whether a multiplier was ever above zero, in this run or in one that it started from."""
    active: Collection[int] = ()
    """The indices of the constraints whose multipliers were above zero at the end."""
    multipliers: Collection[str] = ()
    """The names of the inequalities whose multipliers were above zero at the end."""


NOT_TRAINED = TrainingInfluence()
"""The influence on a model that no constraint has acted on."""


def assess_results(
    job: Job,
    plan: Plan,
    sites: tuple[str, ...],
    checks: Mapping[str, EvaluationResult],
    influence: TrainingInfluence,
) -> Json:
    """Turn the noisy counts of a model's evaluations into metrics, verdicts and a calibration.

    Args:
        job: The job, whose constraints get a verdict each.
        plan: The plan that was run.
        sites: The names of all the sites that enrolled.
        checks: Each evaluation, by whom it was made on: "training", "held_out" or "set_aside".
        influence: How the constraints acted on the model in training.

    Returns:
        The fields of a report that describe the model.
    """
    priced = influence.was_penalised

    def assessed(check: EvaluationResult, advises: bool, is_aside: bool = False) -> Assessment:
        estimates = estimate_all(
            job.inequalities(sites, check.absent, plan.label_apart), check.histogram
        )
        present = len(sites) - len(check.absent)
        # Those set aside only stand for new records, so all their figures have sampling error.
        counts = check.histogram.of_population(reads_label=True) if is_aside else check.histogram
        found = assess(estimates, counts, plan.strata_of(sites), present).given
        for at, constraint_result in enumerate(found["constraints"] if advises else ()):
            rivals = [estimates[other].rows.name for other in influence.active if other != at]
            advice = advise(estimates[at], check.histogram, plan.epsilon, rivals)
            if constraint_result.verdict == "missed" and job.strategy.name != "raco":
                advice = 'This strategy only measures it. Set name = "raco" to train for it.'
            if _was_steered_by_left_out(estimates[at], influence.multipliers):
                advice = " ".join(filter(None, [advice, _STEERED_BY_LEFT_OUT]))
            added: Json = {"advice": advice}
            own = on_records(estimates[at], checks["training"].histogram, len(estimates))
            added |= {"on_records": own} if own else {}
            found["constraints"][at] = constraint_result.model_copy(update=added)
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


def _was_steered_by_left_out(found: Estimate, multipliers: Collection[str]) -> bool:
    """Whether the training ended with a price on a line whose rate the verdict leaves out."""
    own = [name for name in multipliers if name.startswith(f"{found.rows.name}: ")]
    return any(rate.what in name and rate.group in name for rate in found.left_out for name in own)
