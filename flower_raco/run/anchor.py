"""Loads QOP's anchor: the model of an earlier run, towards which the new fit is shrunk."""

import numpy as np

from flower_raco.assessment.results import Json
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.linear import Linear
from flower_raco.core.spec.schema import Schema
from flower_raco.job.job import Job
from flower_raco.run.run import Run
from flower_raco.run.warm_start import WarmStart, with_indicators
from flower_raco.strategies.monotone import without_order
from flower_raco.strategies.qop.least_squares import constant_model, rescaled, scores_from_logits
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.qop.settings import PerturbationSettings


def anchor_of(job: Job) -> Floats:
    """Load the anchor, the model towards which QOP (quadratic objective perturbation) is shrunk.

    Args:
        job: A job whose strategy is QOP.

    Returns:
        The parameters of the run that `strategy.anchor` names, as (1, features), in the units that
        the job's variant fits. If that key is not set, those of a constant model that predicts the
        middle of the label's range.

    Raises:
        UserError: If the run cannot be loaded, or has another kind of model, features or classes.
    """
    assert isinstance(job.strategy, PerturbationSettings)
    if job.strategy.anchor is None:
        return constant_model(job.data, float(np.mean(job.data.span)))
    try:
        earlier = Run.load(job.strategy.anchor)
    except UserError as error:
        raise UserError(f"strategy.anchor: {error}") from None
    is_encoded_alike = _encoding(earlier.job.data) == _encoding(job.data)
    if not (earlier.job.model.family.has_coefficients and is_encoded_alike):
        kind = "an additive" if job.data.additive else "a linear"
        raise UserError(f"strategy.anchor must be {kind} run with this job's features and classes")
    parameters = _parameters_for(job.data, earlier)
    if not job.data.classes:
        return parameters
    # The lifted QOP fits least-squares scores. It stores them as logits, unless its plan had no
    # evaluation split. All other strategies fit and store logits.
    report, wants_scores = earlier.typed_report, isinstance(job.strategy, LiftedSettings)
    was_lifted = isinstance(earlier.job.strategy, LiftedSettings)
    if was_lifted and report.set_aside and wants_scores:
        auc = report.auc.estimate if report.auc else None
        return scores_from_logits(parameters, job.data, report.classes[1].share.estimate, auc)
    return rescaled(parameters, was_lifted and not report.set_aside, wants_scores)


def anchor_fields(job: Job) -> Json:
    """Return the report's fields that name the job's anchor and give its privacy cost.

    The anchor is the earlier run towards whose model a QOP fit is shrunk. An anchor that cannot be
    read is reported without a cost. That is not an error here, because the command `plan` may be
    run before the anchor exists. `anchor_of` refuses it when training starts.

    Args:
        job: Any job. The result is empty if it has no anchor.
    """
    folder = job.strategy.anchor if isinstance(job.strategy, PerturbationSettings) else None
    if folder is None:
        return {}
    try:
        return {"anchor": folder, "anchor_run": WarmStart.of(folder).origin}
    except UserError:
        return {"anchor": folder}


def _parameters_for(schema: Schema, earlier: Run) -> Floats:
    """Return an earlier run's parameters, adapted to the schema's features that mark blank cells.

    Weights for those features are added if only the schema has them, and removed if it has none.
    """
    if schema.indicators:
        return Linear(schema).adopt(with_indicators(earlier.state, schema), "strategy.anchor")
    return np.delete(earlier.parameters, list(earlier.job.data.indicators.values()), axis=1)


def _encoding(schema: Schema) -> object:
    """Return the features and classes, which a QOP job and the run it is anchored to must share."""
    features = [(name, without_order(column)) for name, column in schema.features.items()]
    return features, schema.curves, schema.classes
