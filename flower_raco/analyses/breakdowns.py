"""Breaks a private evaluation down into each group's figures and each site's own figures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from flower_raco.analyses.evaluation_counts import EvaluationResult, NoisyScores
from flower_raco.assessment.evidence import Outcomes
from flower_raco.assessment.ranking import released_auc
from flower_raco.assessment.rates import assess, assess_group
from flower_raco.assessment.reliability import calibration_metrics
from flower_raco.assessment.results import Assessment, ConstraintResult, GroupResult, Json
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import Histogram, NoisyHistogram, widening_for
from flower_raco.constraints.undeclared import estimate_one
from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.errors import listing
from flower_raco.core.spec.strata import SITE, Partition, Strata
from flower_raco.job.job import Job


def assess_groups(
    result: EvaluationResult, counts: Histogram, strata: Strata, with_quality: bool
) -> list[GroupResult]:
    """Return the results for every category of each of the constraints' group columns.

    Args:
        result: The evaluation's noisy counts.
        counts: `result.histogram`, with the error that the intervals should allow for.
        strata: The plan's strata.
        with_quality: Whether to add each group's accuracy, and any metrics of its scores.
    """
    columns = strata.group_columns.items()
    groups = [(name, index) for name, values in columns for index in range(len(values) + 1)]
    results = [assess_group(counts, strata, *group, with_quality) for group in groups]
    for index, group in enumerate(groups if result.group_scores else ()):
        assert result.group_scores
        outcomes = Outcomes(result.histogram, strata, group)
        metrics = _score_metrics(result, result.group_scores.of(index), outcomes)
        results[index] = results[index].model_copy(update=metrics)
    return results


def assess_sites(
    job: Job, result: EvaluationResult, strata: Strata, on_population: bool
) -> dict[str, Assessment]:
    """Return each site's own accuracy, AUC and constraint results. Dropped sites have none.

    A constraint that compares sites with each other has no value at one site, and is left out.

    Args:
        job: The job, whose constraints are judged at each site.
        result: The evaluation's noisy counts, which include those by site.
        strata: The plan's strata, with the sites' names.
        on_population: Whether the intervals of the accuracy and of the classes' rates are for new
            records, and not for the counted ones.
    """
    sites = enumerate(strata.sites)
    return {
        site: _assess_site(job, result, strata, index, on_population)
        for index, site in sites
        if site not in result.absent
    }


def _assess_site(
    job: Job, result: EvaluationResult, strata: Strata, index: int, on_population: bool
) -> Assessment:
    """Assess the model on the records of the site at `index`, as if it were the only site."""
    alone, own_strata = replace(strata, sites=(strata.sites[index],)), _strata_at(strata, index)

    def histogram_for(partition: Partition) -> NoisyHistogram:
        """Prefer the counts that give the overall verdicts, if those keep the sites apart."""
        has_site = SITE in partition.columns or len(strata.sites) == 1
        return (result.histogram if has_site else result.site_histograms[index]).within(own_strata)

    constraints = list(_constraints_at(job, alone))
    estimates = [
        estimate_one(each, histogram_for(each.partition), claims=len(constraints))
        for each in constraints
    ]
    histogram = histogram_for(alone.partition_for([job.data.label]))
    counts = histogram.of_population(reads_label=True) if on_population else histogram
    fields: Json = assess(estimates, counts, alone, sites=1).given | {"warnings": []}
    scores = result.site_scores.of(index) if result.site_scores else result.scores
    if scores and job.data.labelled:
        fields |= _score_metrics(result, scores, Outcomes(histogram, alone))
    return Assessment(**fields)


def _strata_at(strata: Strata, index: int) -> Ints:
    """Return the strata that remain if the site at `index` is the only one, in their order."""
    kept = []
    for partition in strata.partitions:
        indices = np.arange(partition.span.start, partition.span.stop)
        if SITE in partition.columns:  # Like any group column, it ends with an undeclared value.
            indices = indices[np.isin(partition.codes(SITE), [index, len(strata.sites)])]
        kept.append(indices)
    return np.concatenate(kept)


def _constraints_at(job: Job, alone: Strata) -> Iterator[Inequalities]:
    """Yield the job's constraints that need no other site than the one in the strata `alone`."""
    for constraint in job.constraints:
        with suppress(ValueError):
            yield constraint.inequalities(alone)


def _score_metrics(result: EvaluationResult, scores: NoisyScores, outcomes: Outcomes) -> Json:
    """Return the AUC of some of the records, and their calibration if that was measured."""
    evidence = scores.evidence(outcomes)
    auc = released_auc(evidence, widening_for(result.histogram.fit, reads_label=True))
    return {"auc": auc} | (calibration_metrics(evidence, result.stated) if result.stated else {})


def missed_at_sites(
    constraints: Sequence[ConstraintResult], by_site: Mapping[str, Assessment]
) -> Iterator[str]:
    """Yield a warning for each constraint that is missed at a site, but not over all sites.

    Args:
        constraints: The results over all the sites together.
        by_site: Each site's own results.
    """
    for overall in constraints:
        key = overall.name, overall.bound, "missed"
        sites = [
            site
            for site, own in by_site.items()
            if any((each.name, each.bound, each.verdict) == key for each in own.constraints)
        ]
        if sites and overall.verdict != "missed":
            yield (
                f"“{overall.name}” is {overall.verdict} over all sites together, but missed at "
                f'{listing(sites, 6)}. To require it of each site, give it within = "@site".'
            )
