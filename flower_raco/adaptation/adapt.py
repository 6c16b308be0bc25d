"""`adapt`: fit a jointly trained (shared) model to one site's records, without privacy."""

import secrets
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from flower_raco.adaptation.order import ordering_for
from flower_raco.adaptation.refit import Refit, cross_entropy, sparse_features, squared_error
from flower_raco.adaptation.search import best_within_bounds
from flower_raco.adaptation.site_bounds import SiteBound, held_rates
from flower_raco.assessment.calibration import (
    calibrated,
    exact_calibration,
    exact_counts,
    scored_probabilities,
    scores_of,
)
from flower_raco.assessment.costs import cost_offset
from flower_raco.assessment.evidence import edges_for
from flower_raco.assessment.results import Calibration, Json
from flower_raco.constraints.base import Constraint
from flower_raco.constraints.custom import Custom
from flower_raco.constraints.named import Compared
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError, warn_of_data
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.gradients import decisions, loss
from flower_raco.core.models.families import linear_model
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.strata import SITE, START, Strata
from flower_raco.core.statistics.counts import BINS
from flower_raco.job.job import Job
from flower_raco.report.blanks import blank_shares
from flower_raco.report.build import provenance
from flower_raco.report.report import Report
from flower_raco.run.folder import START_MODEL, RunFolder
from flower_raco.run.run import Run
from flower_raco.run.scoring import measure, read_labelled
from flower_raco.run.warm_start import RunSource, WarmStart
from flower_raco.simulation.sites import site_names
from flower_raco.strategies.averages import with_unused_at_average
from flower_raco.strategies.monotone import MonotoneProjection

_MIN_SLOPE = 0.3
"""A floor on the calibration curve's slope, since the fitted change is divided by that slope."""
_KEPT_NEAR = "This site's rates are kept near the shared model's, so another bound may be missed."
"""The caveat on a constraint between sites, which one site cannot measure in full."""
_PRIOR_ROWS = 200
"""With this many rows of the rarer class, calibration weighs labels and predictions equally."""


def adapt(
    run: RunSource, data: Source, out: str | PathLike[str] | None = None, *, images: Folder = None
) -> Run:
    """Fit a shared linear or additive model to one site's records, within the job's constraints.

    The result is NOT PRIVATE: it is fitted and measured on exact records, for the data owner's own
    use. On those records it is never further past a bound than the shared model is. Its report
    gives each constraint's exact value there.

    Args:
        run: The training run that made the shared model, or its folder.
        data: The site's own labelled rows, as a data frame or a file.
        out: A folder to save the adapted run in.
        images: The folder that image paths are relative to. By default, the file's own folder.

    Returns:
        The adapted run, which predicts and evaluates like any other.

    Raises:
        UserError: If the model is a network, it was trained under constraints but has no
            calibration (map from scores to probabilities), it has constraints and costs for more
            than two classes, the data is invalid, or `out` already holds a run.

    Examples:
        >>> from flower_raco import adapt, fit, load_adult
        >>> training, test = load_adult()
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> shared = fit(job, training, split=3, seed=0)
        >>> own = adapt(shared, test[test["sex"] == "Female"])
        >>> own.report["private"], own.report["sites"]
        (False, 1)
    """
    start = WarmStart.of(run)
    shared = start.run
    if not shared.job.model.family.has_coefficients:
        raise UserError("only a linear or an additive model can be adapted, but this is a network")
    if start.origin.priced and not shared.typed_report.calibration:
        outer = "; adapt the run that holds this folder pure/" * shared.typed_report.is_pure
        raise UserError(
            f"the run has no calibration of scores; adapting would undo its constraints{outer}"
        )
    if shared.job.constraints and decisions.decides_by_costs(shared.job.data.costs):
        raise UserError(
            "with more than two classes, adapt takes costs or constraints, but not both"
        )
    files = [Path(data)] if isinstance(data, str | PathLike) else []
    (site,) = site_names((), files, 1)
    job, notes = _for_one_site(shared, site, is_named=bool(files))
    for note in notes:
        warn_of_data(note)
    with RunFolder.claimed(out) if out else nullcontext() as folder:
        adapted = _adapted(start, job, site, _records(shared, job, data, images), notes)
        if folder:
            adapted.save(folder)
    return adapted


def _adapted(start: WarmStart, job: Job, site: str, given: Records, notes: list[str]) -> Run:
    """Refit the shared model to a site's records, bring it within the bounds, and measure it."""
    shared, is_penalised, records = start.run, start.origin.priced, _in_effective_rows(given)
    model = linear_model(job.data)
    rows, initial = (
        model.features(shared.parameters, records.inputs),
        model.coefficients(shared.parameters),
    )
    features, strata = sparse_features(rows), Strata(job.data, job.crossings, (site,))
    change, probabilities = _refitted(start, records, rows)
    in_order = ordering_for(job.data, features, records.row_weights)
    weights = in_order(initial + change)
    bounds = [SiteBound.of(c, strata, records, probabilities) for c in job.inequalities((site,))]
    if shared.job.constraints:
        # A constraint that cannot be measured here is kept by not moving the decision threshold.
        uncalibrated = loss.probabilities((features @ weights.T).T)
        mistakes = 1 - uncalibrated if notes else _expected_mistakes(probabilities, job.data.costs)
        errors = np.ascontiguousarray((mistakes * records.weights / _total(records)).T)
        before = loss.predictions(shared._logits(records.inputs))
        held = held_rates(
            shared.job, shared.typed_report.constraints, records, probabilities, before
        )
        limits = [*bounds, *held]
        best = best_within_bounds(features, errors, limits, initial, weights, in_order)
        is_penalised = is_penalised or not np.array_equal(best, weights)
        weights = best

    # A feature that no row here uses moves by its column's average change. It so keeps what the
    # shared model learnt about it from the other sites.
    sums = features.sum(axis=0)
    change = with_unused_at_average(weights - initial, job.data, sums, sums == 0)
    weights = np.where(sums == 0, initial + change, weights)
    weights = MonotoneProjection(job.data, unused=np.flatnonzero(sums == 0)).exact(weights)
    parameters = model.with_coefficients(shared.parameters, weights)

    logits = shared._model.logits(parameters, records.inputs)
    is_shifted = is_penalised or cost_offset(job.data.costs)
    calibration = _calibration(job, logits, records, probabilities if is_shifted else None)
    measured = measure(job, (site,), calibration, lambda _: logits, [given])
    means = records.row_weights @ features / records.row_weights.sum()
    found = measured.given | {
        "constraints": [bound.result(loss.predictions(logits), job.data) for bound in bounds],
        "warnings": [*measured.warnings, *notes],
        "calibration": calibration,
        "priced": is_penalised,
        **({"cost_matrix": job.data.costs} if job.data.costs else {}),
        "blanks": blank_shares(job.data, means, noise=0.0),
        "feature_means": means.tolist(),
    }
    report = _report(job, start, parameters, site, found)
    adapted = Run(job, parameters, report.as_json(), pd.DataFrame({"round": [1]}))
    adapted._earlier = shared._earlier
    return adapted


def _in_effective_rows(records: Records) -> Records:
    """Rescale any weights to add up to the effective number of rows.

    Priors, margins and the limits on small groups then value weighted counts rightly.
    """
    if (scaled := records.scaled_weights) is None:
        return records
    return replace(records, scaled_weights=scaled * scaled.sum() / (scaled @ scaled))


def _total(records: Records) -> float:
    """Return the records' total weight, which without `data.weight` is the number of people."""
    return records.headcount if records.scaled_weights is None else float(records.weights.sum())


def _expected_mistakes(probabilities: Floats, costs: decisions.CostMatrix) -> Floats:
    """Return each prediction's probability of being wrong, with mistakes weighted by any costs.

    The weights are scaled so that a record at the decision threshold has 1/2, as without costs.
    """
    if not costs:
        return 1 - probabilities
    regrets = decisions.regrets_of(costs)
    expected: Floats = regrets.T @ probabilities * np.mean(1 / regrets.max(axis=1))
    return expected


def _for_one_site(shared: Run, site: str, is_named: bool) -> tuple[Job, list[str]]:
    """Reduce the shared job to the constraints that one site can measure.

    Args:
        shared: The shared run.
        site: The site's name.
        is_named: Whether the name comes from a file. For a data frame, the name is only a
            placeholder.

    Returns:
        The reduced job, and a warning for each constraint that is dropped or only partly measured.
    """

    def is_measurable(constraint: Constraint) -> bool:
        if START in constraint.columns and not shared._earlier:
            return False
        if isinstance(constraint, Custom) and SITE in constraint.rate_columns and not is_named:
            return False
        try:
            shared.job.replace(constraints=[constraint], federation={}).inequalities((site,))
        except UserError:  # It names another site, or has only sites to compare.
            return False
        return True

    kept, notes = [], []
    for each in shared.job.constraints:
        caveat = f" {_KEPT_NEAR}" if isinstance(each, Compared) else ""
        if is_measurable(each):
            kept.append(each)
            if isinstance(each, Compared) and SITE in each.by:
                notes.append(f"{each.title} is judged only within this site.{caveat}")
        else:
            notes.append(f"{each.title} cannot be measured at one site and has no verdict.{caveat}")
    return shared.job.replace(constraints=kept, federation={}), notes


def _records(shared: Run, job: Job, data: Source, images: Folder) -> Records:
    """Read the site's records, and add the predictions of the model that the run started from.

    They are added only if the shared run kept that earlier (warm-start) model.
    """
    records = read_labelled(data, job, images)
    if not shared._earlier:
        return records
    earlier = shared._model.adopt(shared._earlier, START_MODEL)
    predicted = loss.predictions(shared._model.logits(earlier, records.inputs))
    return records.with_codes(START, predicted)


def _refitted(start: WarmStart, records: Records, rows: CompactRows) -> tuple[Floats, Floats]:
    """Fit a change in the shared parameters to the site's records, ignoring the constraints.

    Returns:
        The change, and the estimated probability of each label, with shape (classes, records). A
        regression has no classes.
    """
    schema, logits = start.run.job.data, start.run._logits(records.inputs)
    if schema.range:
        residuals = records.targets_within(schema.span) - logits[0]
        unit = float(np.sqrt(np.average(residuals**2, weights=records.scaled_weights))) or 1.0
        refit = Refit.of(
            rows, squared_error(residuals[:, None] / unit, records.row_weights), schema.outputs
        )
        return unit * refit.best_change(records.people), np.zeros((0, len(records)))
    # The calibration separates a constraint's logit offset from the site's own. Without such an
    # offset, the calibration's noise would only harm the fit.
    calibration = start.run.typed_report.calibration if start.origin.priced else None
    fitted, slope = _calibrated(logits, calibration)
    if not calibration:
        fitted = fitted - cost_offset(schema.costs)
    refit = Refit.of(
        rows, cross_entropy(fitted.T, records.labels, records.row_weights), schema.outputs
    )
    change = refit.best_change(records.people)
    return change / slope, loss.probabilities(fitted + (refit.features @ change.T).T)


def _calibrated(logits: Floats, calibration: Calibration | None) -> tuple[Floats, float]:
    """Return the calibrated logits, and their average slope with respect to the model's logits.

    The change is fitted to the calibrated logits. If it were fitted to the model's own, it would
    undo any move of the decision threshold that a constraint, such as a minimum recall, has made.
    """
    if not calibration:
        return logits, 1.0
    scores = scores_of(logits)
    risks = scored_probabilities(calibration, scores).clip(1e-9, 1 - 1e-9)
    slopes = [
        np.interp(each, calibration.scores, np.gradient(own.log_odds, calibration.scores))
        for each, own in zip(scores, calibration.classes, strict=True)
    ]
    slope = max(float(np.mean(slopes)), _MIN_SLOPE)
    return logit(risks) if len(risks) == 1 else np.log(risks), slope


def _calibration(
    job: Job, logits: Floats, records: Records, probabilities: Floats | None
) -> Calibration | None:
    """Fit a map from scores to probabilities on the site's records. A regression gets None.

    `probabilities`, from the site's unconstrained refit, are given if a constraint has shifted the
    logits. Such logits are no guide to a probability, and a small site has too few labels. So the
    curves are then fitted to a blend of the labels and the refit's probabilities.
    """
    if not job.data.classes:
        return None
    scores, weights = scores_of(logits), records.row_weights
    sizes = np.bincount(records.labels, weights, len(job.data.classes))
    edges = edges_for(sizes.astype(np.float64), 0.0, (scores.mean(axis=1), scores.std(axis=1)))
    counts, curves = exact_counts(logits, records.labels, edges, weights), None
    if probabilities is not None:
        bins, expected = np.searchsorted(edges, scores), np.zeros_like(counts)
        for index, share in enumerate(probabilities[-len(counts) :]):
            parts = weights * (1 - share), weights * share
            expected[index] = [np.bincount(bins[index], each, BINS) for each in parts]
        rarer = counts.sum(axis=2, keepdims=True).min(axis=1, keepdims=True)
        blend = (rarer * counts + _PRIOR_ROWS * expected) / (rarer + _PRIOR_ROWS)
        curves = calibrated(blend, 0.0, edges, job.data, widening=1.0, is_penalised=True)[0]
    return exact_calibration(counts, edges, job.data, curves)


def _report(job: Job, start: WarmStart, parameters: Floats, site: str, found: Json) -> Report:
    """Build the adapted run's report from the measurements in `found`, and mark it not private."""
    shared = start.run.typed_report
    not_private: Json = {
        "format_version": FORMAT_VERSION,
        "private": False,
        "epsilon": None,
        "delta": shared.delta,
        "neighbours": shared.neighbours,
        "trust": "local",
        "colluders": 0,
        "person": job.data.person,
        **job.data.model_dump(include={"weight"}),
        "sites": 1,
        "site_names": [site],
        "exchanges": 0,
        "releases": [],
    }
    origin = provenance(job, start.run._model.state(parameters), secrets.token_hex(16))
    if shared.anchor_run:
        origin["anchor_run"] = shared.anchor_run
    return Report(**not_private, **found, **origin, adapted=start.origin).completed()
