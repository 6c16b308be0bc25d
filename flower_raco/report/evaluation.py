"""Exact figures of a model on labelled data. They are outside the guarantee."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.constraints.histogram import SampledHistogram, count_predictions
from flower_raco.constraints.strata import Strata
from flower_raco.data.encoding import encode
from flower_raco.data.inspection import read_checked
from flower_raco.data.reading import Source, describe
from flower_raco.data.records import Records
from flower_raco.errors import UserError
from flower_raco.gradients import loss
from flower_raco.job.job import Job
from flower_raco.report import text
from flower_raco.report.assessment import Json, assess_rows
from flower_raco.report.regression import from_predictions
from flower_raco.settings import FORMAT_VERSION


def labelled(source: Source, job: Job) -> Records:
    """A table to measure a model on."""
    records = encode(read_checked(source, job.data), job.data)
    if not len(records):
        raise UserError(f"{describe(source)} has no rows")
    return records


def measure(
    job: Job, sites: tuple[str, ...], logits: Callable[[Any], Floats], tables: Sequence[Records]
) -> Json:
    each = [logits(records.inputs) for records in tables]
    found = _errors(job, each, tables) if job.data.range else _rates(job, sites, each, tables)
    return {"format_version": FORMAT_VERSION, "private": False, "note": text.OUTSIDE, **found}


def _errors(job: Job, logits: Sequence[Floats], tables: Sequence[Records]) -> Json:
    predicted = np.hstack(logits)[0].clip(*job.data.span)
    actual = np.concatenate([records.targets_within((-1e50, 1e50)) for records in tables])
    return from_predictions(predicted, actual, np.concatenate([each.weights for each in tables]))


def _rates(
    job: Job, sites: tuple[str, ...], logits: Sequence[Floats], tables: Sequence[Records]
) -> Json:
    strata = Strata(job.data, job.crossings, sites)
    homes = sites if len(tables) == len(sites) else [None] * len(tables)
    mass = np.zeros(strata.shape)
    for records, own, site in zip(tables, logits, homes, strict=True):
        located = strata.locate(records.labels, records.codes, site)
        mass += count_predictions(located, loss.predictions(own), records.weights, strata.shape)
    return assess_rows(job.rows(sites), SampledHistogram(mass), strata)
