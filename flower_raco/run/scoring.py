"""Exact figures of a model on labelled data. They are outside the guarantee."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flower_raco.assessment.calibration import calibration_error, own_labels, risks_of, scores_of
from flower_raco.assessment.ranking import exact_auc
from flower_raco.assessment.rates import assess_rows
from flower_raco.assessment.regression import from_predictions
from flower_raco.assessment.remarks import warnings_about
from flower_raco.assessment.results import Assessment, Calibration, Estimated, Json
from flower_raco.constraints.histogram import SampledHistogram
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.gradients import loss
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source, source_name
from flower_raco.core.records.records import Records
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.micro_batch import count_predictions
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.embedding import PredictionEmbedder
from flower_raco.job.job import Job


def labelled(source: Source, job: Job, images: Folder = None, device: str = "auto") -> Records:
    """Read and encode a table to measure a model on, and refuse an empty one."""
    embedder = PredictionEmbedder(images, device)
    records = read_checked(source, job.data, embedder=embedder).records()
    if not len(records):
        raise UserError(f"{source_name(source)} has no rows")
    return records


def measure(
    job: Job,
    sites: tuple[str, ...],
    calibration: Calibration | None,
    logits: Callable[[Any], Floats],
    tables: Sequence[Records],
) -> Assessment:
    """How the model that gives these logits does on the tables, of which each may be a site's."""
    each = [logits(records.inputs) for records in tables]
    if job.data.range:
        return _errors(job, each, tables)
    labels = np.concatenate([records.labels for records in tables])
    ranked = _of_scores(scores_of(np.hstack(each)), labels, calibration)
    rates = _rates(job, sites, each, tables)
    warnings = warnings_about(rates.accuracy, rates.classes, ranked["auc"])
    return Assessment(**rates.given | ranked | {"warnings": warnings})


def _of_scores(scores: Floats, labels: Ints, calibration: Calibration | None) -> Json:
    """The AUC, and the calibration error if the run has risks. Every row counts alike."""
    is_own = own_labels(labels, len(scores))
    found = {"auc": exact_auc(scores, is_own)}
    if calibration:
        error = calibration_error(risks_of(calibration, scores), is_own)
        found["calibration_error"] = Estimated(estimate=error, interval=None)
    return found


def _errors(job: Job, logits: Sequence[Floats], tables: Sequence[Records]) -> Assessment:
    predicted = np.hstack(logits)[0].clip(*job.data.span)
    actual = np.concatenate([records.targets_within((-1e50, 1e50)) for records in tables])
    return from_predictions(predicted, actual, np.concatenate([each.weights for each in tables]))


def _rates(
    job: Job, sites: tuple[str, ...], logits: Sequence[Floats], tables: Sequence[Records]
) -> Assessment:
    strata = Strata(job.data, job.crossings, sites)
    homes = sites if len(tables) == len(sites) else [None] * len(tables)
    mass = np.zeros(strata.shape)
    for records, own, site in zip(tables, logits, homes, strict=True):
        located = strata.locate(records.labels, records.codes, site)
        mass += count_predictions(located, loss.predictions(own), records.weights, strata.shape)
    return assess_rows(job.inequalities(sites), SampledHistogram(mass), strata)
