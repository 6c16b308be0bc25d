"""Loads the earlier run that QOP takes as its anchor."""

import numpy as np

from flower_raco.assessment.results import Json
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.linear import Linear
from flower_raco.core.spec.schema import Schema
from flower_raco.job.job import Job
from flower_raco.report.report import Report
from flower_raco.run.run import Run
from flower_raco.run.warm_start import WarmStart, with_indicators
from flower_raco.strategies.qop.least_squares import Discriminant
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.qop.settings import PerturbationSettings

_RAREST = 0.001
"""How near a share or an AUC is taken to be to 0 or 1, at most."""


def anchor_of(job: Job) -> Floats:
    """An earlier run's model, or else the one that predicts the middle of the range."""
    assert isinstance(job.strategy, PerturbationSettings)
    if job.strategy.anchor is None:
        return np.array([[*np.zeros(job.data.width - 1), np.mean(job.data.span)]])
    try:
        earlier = Run.load(job.strategy.anchor)
    except UserError as error:
        raise UserError(f"strategy.anchor: {error}") from None
    if not earlier.job.model.family.has_coefficients or _encoding(earlier.job.data) != _encoding(
        job.data
    ):
        kind = "an additive" if job.data.additive else "a linear"
        raise UserError(f"strategy.anchor must be {kind} run with this job's features and classes")
    parameters = _parameters_for(job.data, earlier)
    if not job.data.classes:
        return parameters
    report, wants_scores = earlier._typed, isinstance(job.strategy, LiftedSettings)
    is_lifted = isinstance(earlier.job.strategy, LiftedSettings)
    if is_lifted and report.set_aside and wants_scores:
        scores = _discriminant_of(report).to_scores(parameters[0])
        return _with_small_weights(scores, job.data)[None]
    # A logistic model's logits are about twice the scores that least squares gives two classes.
    has_scores = is_lifted and not report.set_aside
    return parameters * 2.0 ** (has_scores - wants_scores)


def _parameters_for(schema: Schema, earlier: Run) -> Floats:
    """An earlier run's parameters, with just the indicators that the schema has."""
    if schema.indicators:
        return Linear(schema).adopt(with_indicators(earlier.state, schema), "strategy.anchor")
    return np.delete(earlier.parameters, list(earlier.job.data.indicators.values()), axis=1)


def _with_small_weights(parameters: Floats, schema: Schema) -> Floats:
    """The same model, with what a column's categories have in common moved into the bias.

    Large weights would multiply the noise in the base rate, which a rare class cannot bear.
    """
    smaller = parameters.copy()
    for name, slot in schema.feature_slices.items():
        if schema.features[name].categories:
            common = np.median(smaller[slot])
            smaller[slot] -= common
            smaller[-1] += common
    return smaller


def _discriminant_of(report: Report) -> Discriminant:
    """About the one that turned a QOP run's scores into logits, going by that run's check."""
    share, auc = report.classes[1].share.estimate, report.auc and report.auc.estimate
    share, auc = (np.clip(each or 0.5, _RAREST, 1 - _RAREST) for each in (share, auc))
    return Discriminant.of_auc(float(share), float(auc))


def anchor_fields(job: Job) -> Json:
    """The fields of a report that name the job's anchor and its cost, if the job has one.

    An anchor that cannot be read is reported without a cost. That is no error here, since `plan`
    may be asked before the anchor exists, and `anchor_of` refuses it for a training.
    """
    if not isinstance(job.strategy, PerturbationSettings) or job.strategy.anchor is None:
        return {}
    try:
        return {
            "anchor": job.strategy.anchor,
            "anchor_run": WarmStart.of(job.strategy.anchor).origin,
        }
    except UserError:
        return {"anchor": job.strategy.anchor}


def _encoding(schema: Schema) -> object:
    return list(schema.features.items()), schema.curves, schema.classes
