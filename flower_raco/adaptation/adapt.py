"""`adapt`: a site's own version of a shared model. It is outside the guarantee."""

import secrets
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from flower_raco.adaptation.refit import Refit, cross_entropy, sparse_features, squared_error
from flower_raco.adaptation.search import bounded
from flower_raco.adaptation.site_bounds import OwnBound, held_rates, own_bounds
from flower_raco.assessment.calibration import (
    calibrated,
    exact_counts,
    own_calibration,
    risks_of,
    scores_of,
)
from flower_raco.assessment.evidence import edges_for
from flower_raco.assessment.results import Assessment, Calibration, Json
from flower_raco.constraints.custom import Custom
from flower_raco.constraints.named import Compared, Constraint
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, warn_of_data
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.gradients import loss
from flower_raco.core.models.linear import Linear
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.strata import SITE, START
from flower_raco.core.statistics.counts import BINS
from flower_raco.job.job import Job
from flower_raco.report.blanks import BlankShare, blank_shares
from flower_raco.report.build import provenance
from flower_raco.report.report import Report
from flower_raco.run.folder import START_MODEL, RunFolder
from flower_raco.run.run import Run
from flower_raco.run.scoring import labelled, measure
from flower_raco.run.warm_start import RunSource, WarmStart
from flower_raco.simulation.sites import site_names
from flower_raco.strategies.averages import with_unused_at_average

_LEAST_SLOPE = 0.3
"""A floor on how fast the risk's log-odds rise with the score, by which a change is divided."""
_KEPT_NEAR = (
    "This site's rates are kept near those that the shared model has here, which can put another "
    "bound out of reach."
)
_EVEN_SAY = 200
"""With so many rows of a class, their labels have as much say in its calibration as the refit."""


def adapt(
    run: RunSource, data: Source, out: str | PathLike[str] | None = None, *, images: Folder = None
) -> Run:
    """Fit a shared linear or additive model to one site's records, within the job's constraints.

    The result is NOT PRIVATE: it is fitted and measured on exact records, for their holder alone.
    On those records it is never further past a bound than the shared model is. Its report gives
    each constraint's exact figure there.

    Args:
        run: The shared run, or its folder.
        data: The site's own labelled rows, as a data frame or a file.
        out: A folder to save the site's own run in.
        images: The folder that images' paths lead from, as for `fit`.

    Returns:
        The site's own run.
    """
    start = WarmStart.of(run)
    shared = start.run
    if not shared.job.model.family.has_coefficients:
        raise UserError("only a linear or an additive model can be adapted, and this is a network")
    if start.origin.priced and not shared._typed.calibration:
        raise UserError("the run has no calibration, so adapting it would undo its constraints")
    files = [Path(data)] if isinstance(data, str | PathLike) else []
    (site,) = site_names((), files, 1)
    job, notes = _for_one_site(shared, site, is_named=bool(files))
    for note in notes:
        warn_of_data(note)
    with RunFolder.claimed(out) if out else nullcontext() as folder:
        records = _records(shared, job, data, images)
        change, chances = _refitted(start, records)
        parameters, bounds = shared.parameters + change, own_bounds(job, site, records, chances)
        priced = start.origin.priced
        if shared.job.constraints:
            # What cannot be measured here is kept by predicting a class at the same risk.
            own_rule = loss.probabilities(shared._model.logits(parameters, records.inputs))
            believed = own_rule if notes else chances
            moved = _bounded(shared, records, parameters, bounds, chances, believed)
            priced = priced or not np.array_equal(moved, parameters)
            parameters = moved
        parameters, blanks = _with_blanks(shared, parameters, records)
        logits = shared._model.logits(parameters, records.inputs)
        calibration = _calibration(job, logits, records, chances if priced else None)
        found = _assessment(job, site, logits, records, calibration, bounds, notes)
        report = _report(job, start, parameters, site, found, priced)
        report = report.model_copy(update={"blanks": blanks})
        adapted = Run(job, parameters, report.as_json(), pd.DataFrame({"round": [1]}))
        adapted._earlier = shared._earlier
        if folder:
            adapted.save(folder)
    return adapted


def _for_one_site(shared: Run, site: str, is_named: bool) -> tuple[Job, list[str]]:
    """The job with the constraints that one site can measure, and a sentence on each other one.

    Args:
        shared: The shared run.
        site: The site's name.
        is_named: Whether that is its file's name. A data frame's says nothing of which site it is.
    """

    def is_measurable(constraint: Constraint) -> bool:
        if START in constraint.columns and not shared._earlier:
            return False
        if isinstance(constraint, Custom) and SITE in constraint.columns and not is_named:
            return False
        try:
            shared.job.replace(constraints=[constraint], federation={}).inequalities((site,))
        except UserError:  # It names another site, or has only sites to compare.
            return False
        return True

    kept, notes = [], []
    for each in shared.job.constraints:
        if is_measurable(each):
            kept.append(each)
            if isinstance(each, Compared) and SITE in each.by:
                notes.append(f"{each.title} is judged only within this site. {_KEPT_NEAR}")
            continue
        note = f"{each.title} cannot be measured at one site, and has no verdict."
        if isinstance(each, Compared):
            note += f" {_KEPT_NEAR}"
        notes.append(note)
    return shared.job.replace(constraints=kept, federation={}), notes


def _records(shared: Run, job: Job, data: Source, images: Folder) -> Records:
    """The site's records, with the start's predictions if a constraint compares with those."""
    records = labelled(data, job, images)
    if not shared._earlier:
        return records
    earlier = shared._model.adopt(shared._earlier, START_MODEL)
    predicted = loss.predictions(shared._model.logits(earlier, records.inputs))
    return records.with_codes(START, predicted)


def _refitted(start: WarmStart, records: Records) -> tuple[Floats, Floats]:
    """What the site's records add to the shared parameters, and their chances of each class.

    The chances are (classes, records), and a regression has none.
    """
    schema, logits = start.run.job.data, start.run._logits(records.inputs)
    assert isinstance(records.inputs, CompactRows)
    if schema.range:
        residuals = records.targets_within(schema.span) - logits[0]
        unit = float(np.sqrt(np.mean(residuals**2))) or 1.0
        refit = Refit.of(records.inputs, squared_error(residuals[:, None] / unit), schema.outputs)
        return unit * refit.best_change(records.people), np.zeros((0, len(records)))
    fitted, slope = _calibrated(logits, _kept_calibration(start))
    refit = Refit.of(records.inputs, cross_entropy(fitted.T, records.labels), schema.outputs)
    change = refit.best_change(records.people)
    return change / slope, loss.probabilities(fitted + (refit.features @ change.T).T)


def _bounded(
    shared: Run,
    records: Records,
    free: Floats,
    bounds: Sequence[OwnBound],
    chances: Floats,
    believed: Floats,
) -> Floats:
    """The parameters within the bounds that err least, by the `believed` chances of labels."""
    assert isinstance(records.inputs, CompactRows)
    before = loss.predictions(shared._logits(records.inputs))
    held = held_rates(shared.job, shared._typed.constraints, records, chances, before)
    errors = np.ascontiguousarray(((1 - believed) * records.weights / records.headcount).T)
    features = sparse_features(records.inputs)
    return bounded(features, errors, [*bounds, *held], shared.parameters, free)


def _with_blanks(
    shared: Run, parameters: Floats, records: Records
) -> tuple[Floats, dict[str, BlankShare]]:
    """Move each slot that none of the site's rows uses by its column's average change.

    It keeps what the shared model has learnt of it from other sites.

    Returns:
        The parameters, and each column's share of blanks at the site.
    """
    assert isinstance(records.inputs, CompactRows)
    sums = sparse_features(records.inputs).sum(axis=0)
    change = with_unused_at_average(
        parameters - shared.parameters, shared.job.data, sums, sums == 0
    )
    blanks = blank_shares(shared.job.data, sums / len(records), noise=0.0)
    return np.where(sums == 0, shared.parameters + change, parameters), blanks


def _kept_calibration(start: WarmStart) -> Calibration | None:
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


def _calibration(
    job: Job, logits: Floats, records: Records, chances: Floats | None
) -> Calibration | None:
    """The site's own calibration. `chances` are given where a constraint has shifted the scores.

    Such scores say nothing of a chance by themselves, and a small site's labels say little. So the
    curves are fitted to a blend of the labels and of the refit's chances.
    """
    if not job.data.classes:
        return None
    scores, sizes = scores_of(logits), np.bincount(records.labels, minlength=len(job.data.classes))
    edges = edges_for(sizes.astype(np.float64), 0.0, (scores.mean(axis=1), scores.std(axis=1)))
    counts, curves = exact_counts(logits, records.labels, edges), None
    if chances is not None:
        bins, expected = np.searchsorted(edges, scores), np.zeros_like(counts)
        for at, own in enumerate(chances[-len(counts) :]):
            expected[at] = [np.bincount(bins[at], each, BINS) for each in (1 - own, own)]
        rarer = counts.sum(axis=2, keepdims=True).min(axis=1, keepdims=True)
        blend = (rarer * counts + _EVEN_SAY * expected) / (rarer + _EVEN_SAY)
        curves = calibrated(blend, 0.0, edges, job.data, widening=1.0, is_priced=True)[0]
    return own_calibration(counts, edges, job.data, curves)


def _assessment(
    job: Job,
    site: str,
    logits: Floats,
    records: Records,
    calibration: Calibration | None,
    bounds: Sequence[OwnBound],
    notes: Sequence[str],
) -> Assessment:
    """The model's figures on the site's records, with exact verdicts about those."""
    found = measure(job, (site,), calibration, lambda _: logits, [records])
    constraint_results = [
        bound.constraint_result(loss.predictions(logits), job.data) for bound in bounds
    ]
    own = {"constraints": constraint_results, "warnings": [*found.warnings, *notes]}
    return Assessment(**found.given | own, calibration=calibration)


def _report(
    job: Job, start: WarmStart, parameters: Floats, site: str, found: Assessment, priced: bool
) -> Report:
    model, shared = Linear(job.data), start.run._typed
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
        "priced": priced,
    }
    made = provenance(job, model.state(parameters), secrets.token_hex(16))
    if shared.anchor_run:
        made["anchor_run"] = shared.anchor_run
    report = Report(**alone, **found.given, **made, adapted=start.origin)
    return report.completed()
