"""`adapt`: a site's own version of a shared model. It is outside the guarantee."""

import secrets
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from flower_raco.arrays import Floats
from flower_raco.assessment.calibration import exact_counts, own_calibration, risks_of, scores_of
from flower_raco.assessment.model import Calibration, Json
from flower_raco.client.simulated import site_names
from flower_raco.constraints.strata import SITE, START
from flower_raco.data.embedding import Folder
from flower_raco.data.reading import Source
from flower_raco.data.records import Records
from flower_raco.data.rows import Rows
from flower_raco.errors import UserError, warn_of_data
from flower_raco.job.job import Job
from flower_raco.local.refitting import Refit, cross_entropy, squared_error
from flower_raco.models.linear import Linear
from flower_raco.report.build import provenance
from flower_raco.report.evaluation import labelled, measure
from flower_raco.report.folder import RunFolder
from flower_raco.report.model import Report
from flower_raco.report.run import Run
from flower_raco.report.start import RunSource, Start
from flower_raco.settings import FORMAT_VERSION

_LEAST_SLOPE = 0.3
"""A floor on how fast the risk's log-odds rise with the score, by which a change is divided."""


def adapt(
    run: RunSource, data: Source, out: str | PathLike[str] | None = None, *, images: Folder = None
) -> Run:
    """Fit a shared linear or additive model to one site's records, pulled towards its weights.

    The result is NOT PRIVATE: it is fitted and measured on exact records, for their holder alone.
    It predicts a class at the same risk as the shared model does. It is not trained for the
    constraints, and its report says how they fare.
    """
    start = Start.of(run)
    if not start.run.job.model.is_linear:
        raise UserError("only a linear or an additive model can be adapted, and this is a network")
    if start.origin.priced and not start.run._typed.calibration:
        raise UserError("the run has no calibration, so adapting it would undo its constraints")
    job = _for_one_site(start.run.job)
    with RunFolder.claimed(out) if out else nullcontext() as folder:
        records = labelled(data, job, images)
        parameters = start.run.parameters + _change(start, records)
        (name,) = site_names((), [Path(data)] if isinstance(data, str | PathLike) else [], 1)
        report = _report(job, start, parameters, records, name)
        adapted = Run(job, parameters, report.as_json(), pd.DataFrame({"round": [1]}))
        if folder:
            adapted.save(folder)
    return adapted


def _for_one_site(job: Job) -> Job:
    """The job without what needs the other sites, or the model that the training started from."""
    kept = [each for each in job.constraints if not {SITE, START} & set(each.columns)]
    for each in job.constraints:
        if each not in kept:
            warn_of_data(f"{each.title} cannot be measured at one site, and is left out")
    return job.replace(constraints=kept, federation={})


def _change(start: Start, records: Records) -> Floats:
    """What the site's records add to the shared parameters."""
    schema, logits = start.run.job.data, start.run._logits(records.inputs)
    assert isinstance(records.inputs, Rows)
    if schema.range:
        residuals = records.targets_within(schema.span) - logits[0]
        unit = float(np.sqrt(np.mean(residuals**2))) or 1.0
        loss = squared_error(residuals[:, None] / unit)
    else:
        fitted, slope = _calibrated(logits, _kept_calibration(start))
        loss, unit = cross_entropy(fitted.T, records.labels), 1 / slope
    return unit * Refit.of(records.inputs, loss, schema.outputs).best_change(records.people)


def _kept_calibration(start: Start) -> Calibration | None:
    """The shared calibration, if it is needed to tell a constraint's shift from the site's own.

    Otherwise its noise would only harm the fit.
    """
    return start.run._typed.calibration if start.origin.priced else None


def _calibrated(logits: Floats, calibration: Calibration | None) -> tuple[Floats, float]:
    """The logits of the rows' risks, and how fast those rise with the model's own.

    The change is fitted to these. Fitted to the model's own, it would undo the shift that a
    constraint such as a recall floor has made.
    """
    if not calibration:
        return logits, 1.0
    scores = scores_of(logits)
    risks = risks_of(calibration, scores).clip(1e-9, 1 - 1e-9)
    slopes = [
        np.interp(each, calibration.scores, np.gradient(own.log_odds, calibration.scores))
        for each, own in zip(scores, calibration.classes, strict=True)
    ]
    slope = max(float(np.mean(slopes)), _LEAST_SLOPE)
    return logit(risks) if len(risks) == 1 else np.log(risks), slope


def _report(job: Job, start: Start, parameters: Floats, records: Records, site: str) -> Report:
    model, shared = Linear(job.data), start.run._typed
    logits = model.logits(parameters, records.inputs)
    calibration = None
    if job.data.classes:
        counts = exact_counts(logits, records.labels)
        calibration = own_calibration(counts, job.data, _kept_calibration(start))
    found = measure(job, (site,), calibration, lambda _: logits, [records])
    alone: Json = {
        "format_version": FORMAT_VERSION,
        "private": False,
        "epsilon": None,
        "delta": shared.delta,
        "neighbours": shared.neighbours,
        "trust": "local",
        "colluders": 0,
        "person": job.data.person,
        "sites": 1,
        "site_names": [site],
        "exchanges": 0,
        "releases": [],
        "priced": start.origin.priced,
    }
    made = provenance(job, model.state(parameters), secrets.token_hex(16))
    if shared.anchor_run:
        made["anchor_run"] = shared.anchor_run
    report = Report(**alone, **found.given, **made, adapted=start.origin, calibration=calibration)
    return report.completed()
