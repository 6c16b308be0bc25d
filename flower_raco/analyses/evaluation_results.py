"""Turns noisy counts of a model's predictions into metrics, constraint verdicts and advice."""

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

_ONLY_MEASURED = 'This strategy only measures constraints. Set name = "raco" to train for them.'
_STEERED_BY_LEFT_OUT = (
    "This verdict leaves out the rows whose group is empty or undeclared. They seemed to break the "
    "bound during training, which steered the model to meet it for them too. That can cost "
    'accuracy; set undeclared = "exclude" to ignore them.'
)


class NoisyScores(NamedTuple):
    """A released histogram of a model's scores.

    Attributes:
        counts: The noisy counts in the bins.
        sigma: The standard deviation of the noise in each count.
        edges: The edges of the bins.
        moments: The scores' means and standard deviations that the edges were chosen for, if any.
    """

    counts: Floats
    sigma: float
    edges: Floats
    moments: Floats | None


class EvaluationResult(NamedTuple):
    """The noisy counts from one differentially private evaluation of a model.

    Attributes:
        histogram: The noisy counts of the predictions, by label and group.
        absent: The sites that had been dropped, and so were not counted.
        scores: The histogram of scores, if the evaluation had one.
    """

    histogram: NoisyHistogram
    absent: Sequence[str] = ()
    scores: NoisyScores | None = None


class TrainingInfluence(NamedTuple):
    """How the constraints acted on a model in training, which affects advice and calibration."""

    was_penalised: bool = False
    """Whether a Lagrange multiplier was ever above zero, in this run or one it started from."""
    active: Collection[int] = ()
    """The indices of the constraints whose Lagrange multipliers ended above zero."""
    multipliers: Collection[str] = ()
    """The names of the inequalities whose Lagrange multipliers ended above zero."""


NOT_TRAINED = TrainingInfluence()
"""The `TrainingInfluence` of a model that was trained without any constraint acting on it."""


def assess_results(
    job: Job,
    plan: Plan,
    sites: tuple[str, ...],
    results: Mapping[str, EvaluationResult],
    influence: TrainingInfluence,
) -> Json:
    """Turn noisy counts of a model's predictions into the metrics and calibration in its report.

    Args:
        job: The job, each of whose constraints is judged met, missed or undecided.
        plan: The plan that was run.
        sites: The names of all the sites that enrolled.
        results: Each evaluation's counts, by the records evaluated: "training", "held_out" (the
            sites' separate test files) or "set_aside" (people who were held out at random).
        influence: How the constraints acted on the model in training.

    Returns:
        The fields of a report that describe the model.
    """
    penalised, strata = influence.was_penalised, plan.strata_of(sites)

    def assess_split(split: str) -> Assessment:
        histogram, absent, scores = results[split]
        estimates = estimate_all(job.inequalities(sites, absent, plan.label_apart), histogram)
        # The evaluation split only stands in for new records, so its metrics have sampling error.
        counts = histogram.of_population(reads_label=True) if split == "set_aside" else histogram
        fields = assess(estimates, counts, strata, len(sites) - len(absent)).given
        for index, result in enumerate(() if split == "held_out" else fields["constraints"]):
            estimate = estimates[index]
            rivals = [estimates[at].constraint.name for at in influence.active if at != index]
            advice = advise(estimate, histogram, plan.epsilon, rivals)
            if result.verdict == "missed" and job.strategy.name != "raco":
                advice = _ONLY_MEASURED
            if _was_steered_by_left_out(estimate, influence.multipliers):
                advice = " ".join(filter(None, [advice, _STEERED_BY_LEFT_OUT]))
            in_training = on_records(estimate, results["training"].histogram, len(estimates))
            added: Json = {"advice": advice, **({"on_records": in_training} if in_training else {})}
            fields["constraints"][index] = result.model_copy(update=added)
        if scores:
            widening = widening_for(histogram.fit, reads_label=True)
            outcomes = Outcomes(histogram, strata)
            released, sigma, edges, moments = scores
            fields["calibration"], auc = calibrated(
                released, sigma, edges, job.data, widening, penalised, outcomes, moments
            )
            fields["auc"] = auc
            fields["warnings"] = warnings_about(fields["accuracy"], fields["classes"], auc)
        if plan.min_sites:
            fields["checked_sites"] = [site for site in sites if site not in absent]
        return Assessment(**fields)

    if "training" not in results:  # QOP evaluates only its evaluation split. It has no constraints.
        split = assess_split("set_aside")
        records = round((split.records or 0) / (plan.set_aside or 1))
        fields = split.given | {"records": records, "records_set_aside": split.records}
    elif "set_aside" in results:
        fields = _combine(job, assess_split("training"), assess_split("set_aside"))
    else:
        fields = assess_split("training").given
    held_out = {"held_out": assess_split("held_out")} if "held_out" in results else {}
    return fields | held_out | {"priced": penalised}


def _combine(job: Job, training: Assessment, split: Assessment) -> Json:
    """Merge the results on the training records and on the randomly held-out people (`split`).

    Everything comes from the held-out people, except the results of constraints with `on =
    "records"`, which come from the training records, and the record count, which covers both.
    """
    both = zip(job.constraints, training.constraints, split.constraints, strict=True)
    return split.given | {
        "constraints": [own if asked.on == "records" else new for asked, own, new in both],
        "records": (training.records or 0) + (split.records or 0),
        "records_set_aside": split.records,
    }


def _was_steered_by_left_out(estimate: Estimate, multipliers: Collection[str]) -> bool:
    """Return whether training ended with a penalty on a rate that was too noisy to be judged."""
    own = [name for name in multipliers if name.startswith(f"{estimate.constraint.name}: ")]
    rates = estimate.left_out
    return any(rate.what in name and rate.group in name for rate in rates for name in own)
