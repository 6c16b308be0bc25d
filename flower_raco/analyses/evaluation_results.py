"""Turns noisy counts of a model's predictions into metrics, constraint verdicts and advice."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from flower_raco.analyses.breakdowns import assess_groups, assess_sites, missed_at_sites
from flower_raco.analyses.evaluation_counts import EvaluationResult
from flower_raco.assessment.advice import advise, on_records
from flower_raco.assessment.calibration import calibrated
from flower_raco.assessment.evidence import Outcomes
from flower_raco.assessment.rates import assess
from flower_raco.assessment.reliability import calibration_metrics, probability_bins
from flower_raco.assessment.remarks import warnings_about
from flower_raco.assessment.results import Assessment, Json
from flower_raco.constraints.estimate import Estimate
from flower_raco.constraints.histogram import widening_for
from flower_raco.constraints.undeclared import estimate_all
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.counts import row_weight
from flower_raco.job.job import Job

_ONLY_MEASURED = 'This strategy only measures constraints. Set name = "raco" to train for them.'
_REPAIR = "To meet the bound, train a model under it, with this one's score or features as columns."
_STEERED_BY_LEFT_OUT = (
    "This verdict leaves out the rows whose group is empty or undeclared. They seemed to break the "
    "bound during training, which steered the model to meet it for them too. That can cost "
    'accuracy; set undeclared = "exclude" to ignore them.'
)


class TrainingInfluence(NamedTuple):
    """How the constraints acted on a model in training, which affects advice and calibration."""

    was_penalised: bool = False
    """Whether a Lagrange multiplier was ever above zero, in this run or one it started from."""
    active: Collection[int] = ()
    """The indices of the constraints whose Lagrange multipliers ended above zero."""
    multipliers: Collection[str] = ()
    """The names of the inequalities whose Lagrange multipliers ended above zero."""


def assess_results(
    job: Job,
    plan: Plan,
    sites: tuple[str, ...],
    results: Mapping[str, EvaluationResult],
    influence: TrainingInfluence | None,
) -> Json:
    """Turn noisy counts of a model's predictions into the metrics and calibration in its report.

    Args:
        job: The job, each of whose constraints is judged met, missed or undecided.
        plan: The plan that was run.
        sites: The names of all the sites that enrolled.
        results: Each evaluation's counts, by the records evaluated: "training", "held_out" (the
            sites' separate test files) or "set_aside" (people who were held out at random).
        influence: How the constraints acted on the model in training, or None in a validation.

    Returns:
        The fields of a report that describe the model.
    """
    strata, is_validation = plan.strata_of(sites), influence is None
    # A validation may measure by other costs than the plan's, by which the model predicts.
    measured = replace(strata, schema=plan.data.model_copy(update={"costs": job.data.costs}))
    # Nothing is known of how a validated model's scores are scaled or shifted.
    may_be_shifted = influence is None or influence.was_penalised

    def advice_on(split: str, estimates: list[Estimate], index: int) -> Json:
        estimate, histogram = estimates[index], results[split].histogram
        if influence is None:
            if estimate.verdict != "missed" or estimate.worst is None:
                return {"advice": advise(estimate, histogram, plan.epsilon, rivals=())}
            about = estimate.constraint.inequalities[estimate.worst].about
            return {"advice": f"The {about} is {estimate.value:.3f}. {_REPAIR}"}
        rivals = [estimates[at].constraint.name for at in influence.active if at != index]
        advice = advise(estimate, histogram, plan.epsilon, rivals)
        if estimate.verdict == "missed" and job.strategy.name != "raco":
            advice = _ONLY_MEASURED
        if _was_steered_by_left_out(estimate, influence.multipliers):
            advice = " ".join(filter(None, [advice, _STEERED_BY_LEFT_OUT]))
        in_training = on_records(estimate, results["training"].histogram, len(estimates))
        return {"advice": advice, **({"on_records": in_training} if in_training else {})}

    def is_sample(split: str) -> bool:
        """Whether the records only stand in for new ones, so that metrics have sampling error."""
        return is_validation or split == "set_aside"

    def assess_split(split: str) -> Assessment:
        result = results[split]
        histogram, absent = result.histogram, result.absent
        estimates = estimate_all(job.inequalities(sites, absent, plan.label_apart), histogram)
        counts = histogram.of_population(reads_label=True) if is_sample(split) else histogram
        fields = assess(estimates, counts, measured, len(sites) - len(absent)).given
        for index, each in enumerate(() if split == "held_out" else fields["constraints"]):
            fields["constraints"][index] = each.model_copy(
                update=advice_on(split, estimates, index)
            )
        if result.scores and job.data.labelled:
            fields |= _score_fields(result, strata, may_be_shifted)
            fields["warnings"] = warnings_about(
                fields["accuracy"], fields["classes"], fields["auc"], fields.get("mean_cost")
            )
        if strata.group_columns and split != "held_out":
            with_quality = is_validation and job.data.labelled
            fields["groups"] = assess_groups(result, counts, measured, with_quality)
        if plan.min_sites:
            fields["checked_sites"] = [site for site in sites if site not in absent]
        return Assessment(**fields)

    fields: Json
    if "training" not in results:  # QOP evaluates only its evaluation split. It has no constraints.
        split = assess_split("set_aside")
        records = round((split.records or 0) / (plan.set_aside or 1))
        fields = split.given | {"records": records, "records_set_aside": split.records}
    elif "set_aside" in results:
        fields = _combine(job, assess_split("training"), assess_split("set_aside"))
    else:
        fields = assess_split("training").given
    if job.federation.by_site:
        judged = "set_aside" if "set_aside" in results else "training"
        by_site = fields["by_site"] = assess_sites(
            job, results[judged], measured, is_sample(judged)
        )
        fields["warnings"] = [*fields["warnings"], *missed_at_sites(fields["constraints"], by_site)]
    held_out = {"held_out": assess_split("held_out")} if "held_out" in results else {}
    fields |= {"cost_matrix": job.data.costs} if job.data.costs else {}
    return fields | held_out | {"priced": influence is not None and influence.was_penalised}


def _score_fields(result: EvaluationResult, strata: Strata, may_be_shifted: bool) -> Json:
    """Return the calibration curves and the AUC, and any figures on the stated probabilities."""
    assert result.scores
    (released, sigma, edges, moments), schema = result.scores, strata.schema
    widening = widening_for(result.histogram.fit, reads_label=True)
    outcomes = Outcomes(result.histogram, strata)
    curves, auc = calibrated(
        released, sigma, edges, schema, widening, may_be_shifted, outcomes, moments
    )
    fields: Json = {"calibration": curves, "auc": auc}
    if result.stated:
        evidence, values = result.scores.evidence(outcomes), schema.classes[-schema.outputs :]
        fields |= calibration_metrics(evidence, result.stated)
        unit = row_weight(schema.person)
        fields["probability_bins"] = probability_bins(values, evidence, result.stated, unit)
    return fields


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
