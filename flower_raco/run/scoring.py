"""Computes a model's exact metrics on labelled data. The privacy guarantee does not cover them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flower_raco.assessment.calibration import (
    calibration_error,
    positives_of,
    scored_probabilities,
    scores_of,
)
from flower_raco.assessment.ranking import exact_auc
from flower_raco.assessment.rates import assess_constraints, from_predictions, weight_fields
from flower_raco.assessment.remarks import warnings_about
from flower_raco.assessment.results import (
    Assessment,
    Calibration,
    ConstraintResult,
    Estimated,
    Json,
)
from flower_raco.constraints.base import Constraint
from flower_raco.constraints.histogram import SampledHistogram
from flower_raco.constraints.weighting import Weighting
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.gradients import decisions
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Records
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.micro_batch import count_predictions
from flower_raco.inspection.embedding import PredictionEmbedder
from flower_raco.inspection.sources import read_source
from flower_raco.job.job import Job


def read_labelled(source: Source, job: Job, images: Folder = None, device: str = "auto") -> Records:
    """Return the encoded records of a table on which a model is to be measured.

    Args:
        source: The table, with its labels.
        job: The job, whose schema encodes the table.
        images: The folder that image paths are relative to.
        device: Where pretrained encoders run.

    Raises:
        UserError: If the table cannot be read, or has no rows.
    """
    embedder = PredictionEmbedder(images, device)
    records = read_source(source, job.data, job.data.names, embedder).records()
    if not len(records):
        raise UserError(f"{source_name(source)} has no rows")
    # One table is one site, over which alone no rate would have an interval.
    return records.in_runs_of(1) if job.data.person == SITE else records


def measure(
    job: Job,
    sites: tuple[str, ...],
    calibration: Calibration | None,
    logits: Callable[[Any], Floats],
    tables: Sequence[Records],
) -> Assessment:
    """Return a model's exact metrics on labelled tables, and whether it meets each constraint.

    Args:
        job: The job, each of whose constraints is judged met, missed or undecided.
        sites: The names of the run's sites.
        calibration: The run's calibration, if it has one, whose error is measured too.
        logits: The model, as a function from encoded inputs to logits.
        tables: The labelled records. If there are as many tables as sites, each table is treated as
            the records of the site in the same position. Otherwise, each table counts as a site of
            its own for a constraint `within` the site, and other constraints by site are undecided.
    """
    table_logits = [logits(records.inputs) for records in tables]
    if job.data.range:
        return _regression_metrics(job, table_logits, tables)
    labels = np.concatenate([records.labels for records in tables])
    weights = np.concatenate([each.row_weights for each in tables]) if job.data.weight else None
    of_scores = _score_metrics(scores_of(np.hstack(table_logits)), labels, calibration, weights)
    rates = _classification_metrics(job, sites, table_logits, tables)
    warnings = warnings_about(rates.accuracy, rates.classes, of_scores["auc"], rates.mean_cost)
    return Assessment(**rates.given | of_scores | {"warnings": warnings})


def _score_metrics(
    scores: Floats, labels: Ints, calibration: Calibration | None, weights: Floats | None
) -> Json:
    """Return the AUC, and any calibration's error. These count rows, and not people."""
    is_own = positives_of(labels, len(scores))
    metrics = {"auc": exact_auc(scores, is_own, weights)}
    if calibration:
        error = calibration_error(scored_probabilities(calibration, scores), is_own, weights)
        metrics["calibration_error"] = Estimated(estimate=error, interval=None)
    return metrics


def _regression_metrics(
    job: Job, logits: Sequence[Floats], tables: Sequence[Records]
) -> Assessment:
    """Return the errors of a regression, whose predictions are clipped to the label's range."""
    predicted = np.hstack(logits)[0].clip(*job.data.span)
    actual = np.concatenate([records.targets_within((-1e50, 1e50)) for records in tables])
    weights, squares, portions = np.hstack([weight_terms(each) for each in tables])
    errors = from_predictions(predicted, actual, weights, squares).given
    total, records = weights.sum(), portions.sum()
    of_weights = weight_fields(job.data.weight, total, squares.sum() / total, records)
    return Assessment(**errors | of_weights | {"records": round(records)})


def weight_terms(records: Records) -> Floats:
    """Return what each row adds to a `Weighting`'s totals, squares and records, as (3, rows).

    Args:
        records: The encoded rows.
    """
    return np.stack([records.weights, records.weights * records.row_weights, records.portions])


def _classification_metrics(
    job: Job, sites: tuple[str, ...], logits: Sequence[Floats], tables: Sequence[Records]
) -> Assessment:
    """Count predictions by label and group, and return the rates and each constraint's result."""
    is_site_by_site = len(tables) == len(sites)
    own_sites: tuple[str, ...] = ()
    if not is_site_by_site and any(SITE in each.within for each in job.constraints):
        # A report puts "site" before each name, as in "site of table 1".
        own_sites = tuple(f"of table {number}" for number in range(1, len(tables) + 1))
    strata = Strata(job.data, job.crossings, sites + own_sites)
    table_sites = sites if is_site_by_site else own_sites or [None] * len(tables)
    sums = np.zeros((3, *strata.shape))
    for records, own, site in zip(tables, logits, table_sites, strict=True):
        located = strata.locate(records.labels, records.codes, site)
        predicted, terms = decisions.predictions(own, job.data.costs), weight_terms(records)
        sums += [count_predictions(located, predicted, each, strata.shape) for each in terms]
    counts = SampledHistogram(sums[0], weighting=Weighting.exact(sums) if job.data.weight else None)
    if is_site_by_site:
        return assess_constraints(job.inequalities(sites), counts, strata)
    constraints = [
        each.inequalities(
            replace(strata, absent=frozenset(sites if SITE in each.within else own_sites))
        )
        for each in job.constraints
    ]
    found = assess_constraints(constraints, counts, strata)
    results = map(partial(_with_unknown_sites, sites), job.constraints, found.constraints)
    return found.model_copy(update={"constraints": list(results)})


def _with_unknown_sites(
    sites: Sequence[str], constraint: Constraint, result: ConstraintResult
) -> ConstraintResult:
    """Say in a constraint's result what it means that the tables are not one for each site."""
    if SITE in constraint.within:
        scope = f"{result.scope}; each table given is taken to hold the rows of a single site"
        return result.model_copy(update={"scope": scope})
    if SITE in constraint.columns:
        advice = (
            "The rows' sites are unknown. What would decide it: one table for each site, in the "
            f"order {listing(sites, 10)}."
        )
        return result.model_copy(update={"advice": advice})
    return result
