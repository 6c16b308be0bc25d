"""The public model towards which QOP's noise pulls."""

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.assessment.model import Json
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.job.job import Job
from flower_raco.report.run import Run
from flower_raco.report.start import Start
from flower_raco.strategies.qop import LiftedSettings
from flower_raco.strategies.qop_settings import PerturbationSettings


def anchor_of(job: Job) -> Floats:
    """An earlier run's model, or else the one that predicts the middle of the range."""
    assert isinstance(job.strategy, PerturbationSettings)
    if job.strategy.anchor is None:
        return np.array([[*np.zeros(job.data.width - 1), np.mean(job.data.span)]])
    try:
        earlier = Run.load(job.strategy.anchor)
    except UserError as error:
        raise UserError(f"strategy.anchor: {error}") from None
    if not earlier.job.model.is_linear or _encoding(earlier.job.data) != _encoding(job.data):
        kind = "an additive" if job.data.additive else "a linear"
        raise UserError(f"strategy.anchor must be {kind} run with this job's features and classes")
    if not job.data.classes:
        return earlier.parameters
    # A logistic model's logits are about twice the scores that least squares gives two classes.
    is_fitted_alike = [isinstance(each.strategy, LiftedSettings) for each in (earlier.job, job)]
    return earlier.parameters * 2.0 ** (is_fitted_alike[0] - is_fitted_alike[1])


def anchor_fields(job: Job) -> Json:
    """The fields of a report that name the job's anchor and its cost, if the job has one.

    An anchor that cannot be read is reported without a cost. That is no error here, since `plan`
    may be asked before the anchor exists, and `anchor_of` refuses it for a training.
    """
    if not isinstance(job.strategy, PerturbationSettings) or job.strategy.anchor is None:
        return {}
    try:
        return {"anchor": job.strategy.anchor, "anchor_run": Start.of(job.strategy.anchor).origin}
    except UserError:
        return {"anchor": job.strategy.anchor}


def _encoding(schema: Schema) -> object:
    return list(schema.features.items()), schema.curves, schema.classes
