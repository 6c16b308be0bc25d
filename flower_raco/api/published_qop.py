"""The published QOP, for one data holder. It solves on the records, so no site runs it."""

import secrets

import numpy as np
import pandas as pd

from flower_raco.assessment.regression import unchecked
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy import mechanisms
from flower_raco.core.privacy.mechanisms import SMOOTH, gram
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.inspection.checks import MAX_KEPT
from flower_raco.job.job import Job
from flower_raco.report.build import provenance
from flower_raco.report.guarantee import conditional_guarantee
from flower_raco.report.report import Report
from flower_raco.run.run import Run
from flower_raco.run.warm_start import anchor_fields, anchor_of
from flower_raco.strategies.qop.published import (
    ConditionalPlan,
    Perturbed,
    last,
    logistic_slope,
    squared_slope,
)
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.strategies.qop.solvers import accelerated

_EXACT = 1e-30
"""The default tolerance, as a share of the objective's range: below what doubles can tell."""
_STOTOS_ITERATIONS = 1_000


def fit_conditional(job: Job, records: Records, site: str, seed: int | None) -> Run:
    """Train by the published QOP, whose epsilon is conditional and enters no ledger.

    A table with more rows than `data.rows` is refused, since the noise is calibrated to that.
    """
    assert isinstance(job.strategy, ConditionalSettings)
    if len(records) > (job.data.rows or 0):
        raise UserError(f"the table has {len(records):,} usable rows, more than data.rows declares")
    if len(records) * job.data.width > MAX_KEPT:  # Its solvers take the rows with their zeros.
        size = f"{len(records):,} rows of {job.data.width:,} encoded features"
        raise UserError(f"{size} are past the published qop's limit of {MAX_KEPT:,} numbers")
    plan = ConditionalPlan(job, job.strategy, anchor_of(job)[0])
    parameters = _released(plan, records, Randomness.for_use(seed, "qop"))
    state = Linear(job.data).state(parameters[None])
    facts = provenance(job, state, secrets.token_hex(16))
    facts |= {"private": seed is None, "site_names": [site]} | anchor_fields(job)
    report = Report(**conditional_guarantee(plan).given, **unchecked(None).given, **facts)
    return Run(job, state, report.completed().as_json(), pd.DataFrame({"round": [1]}))


def _released(plan: ConditionalPlan, records: Records, randomness: Randomness) -> Floats:
    """The private model: the minimiser under Wishart curvature, with Gaussian noise added.

    This draws all of the published QOP's noise, and rounds the result to whole ticks.
    """
    found, settings, schema = plan.calibration, plan.settings, plan.job.data
    curvature = found.variance * gram(schema.width, found.columns, randomness)
    slope, targets = logistic_slope, records.labels.astype(np.float64)
    if schema.range:
        slope, targets = squared_slope, records.targets_within(schema.span)
    inputs = np.asarray(records.inputs)
    objective = Perturbed(inputs, targets, slope, curvature, plan.anchor, plan.region)
    losses = (schema.rows or 0) * plan.assumed.smoothness
    if settings.solver == "stotos":
        drawn = randomness.uniform(settings.steps or _STOTOS_ITERATIONS) * len(records)
        solution = last(objective.by_stotos(drawn.astype(np.int64), losses))
    else:
        # The iteration count comes from public values, since stopping on a certificate would leak.
        problem = objective.problem(
            found.variance * found.least, losses + found.variance * found.largest
        )
        tolerance = settings.tolerance or _EXACT * problem.smoothness * plan.region.diameter**2
        solution = last(accelerated(problem, plan.anchor), problem.steps_for(tolerance))
    noised = solution + found.output_sigma * randomness.normal(schema.width)
    tick = mechanisms.tick_within(
        found.output_sigma / SMOOTH
    )  # Low bits could give the noise away.
    return plan.region.project(np.rint(noised / tick) * tick)
