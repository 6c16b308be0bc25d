"""The published variant of QOP (quadratic objective perturbation), for a single data owner.

Its solver reads the records directly, so it cannot run on sites.
"""

import secrets

import pandas as pd

from flower_raco.assessment.regression import without_rates
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.inspection.checks import MAX_KEPT
from flower_raco.job.job import Job
from flower_raco.report.build import provenance
from flower_raco.report.guarantee import conditional_guarantee
from flower_raco.report.report import Report
from flower_raco.run.anchor import anchor_fields, anchor_of
from flower_raco.run.run import Run
from flower_raco.strategies.qop.published import ConditionalPlan, released_parameters
from flower_raco.strategies.qop.settings import ConditionalSettings


def fit_conditional(job: Job, records: Records, site: str, seed: int | None) -> Run:
    """Train with the published QOP, whose epsilon is conditional and is charged to no ledger.

    Args:
        job: A job whose strategy is the published variant of QOP.
        records: All the training records.
        site: The name that the report gives to the one site.
        seed: Makes the run repeatable, and so not private.

    Returns:
        The finished run, which has no private evaluation.

    Raises:
        UserError: If there are more rows than `data.rows`, to which the noise is calibrated, or
            the records would take too much memory.
    """
    assert isinstance(job.strategy, ConditionalSettings)
    if len(records) > (job.data.rows or 0):
        raise UserError(f"the table has {len(records):,} usable rows, more than data.rows declares")
    if len(records) * job.data.width > MAX_KEPT:  # The solvers need dense rows.
        size = f"{len(records):,} rows of {job.data.width:,} encoded features"
        raise UserError(f"{size} are past the published qop's limit of {MAX_KEPT:,} numbers")
    plan = ConditionalPlan(
        job.data, job.privacy.epsilon, job.privacy.delta, job.strategy, anchor_of(job)[0]
    )
    parameters = released_parameters(plan, records, Randomness.for_use(seed, "qop"))
    state = Linear(job.data).state(parameters[None])
    fields = provenance(job, state, secrets.token_hex(16))
    fields |= {"private": seed is None, "site_names": [site]} | anchor_fields(job)
    report = Report(**conditional_guarantee(plan).given, **without_rates(None).given, **fields)
    return Run(job, state, report.completed().as_json(), pd.DataFrame({"round": [1]}))
