"""From a job to its plan. No data is involved."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from flower_raco.constraints.strata import Strata
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.job import aside
from flower_raco.job.job import Job
from flower_raco.job.spares import with_spares
from flower_raco.models.model import Model
from flower_raco.privacy import accounting, noise
from flower_raco.privacy.budget import release, shares_of, with_shares
from flower_raco.privacy.plan import MAX_SITES, Plan, Release, Role, Stage, numbered
from flower_raco.statistics.base import Dimensions
from flower_raco.statistics.slopes import MAX_SLOPES, Slopes
from flower_raco.strategies import qop
from flower_raco.strategies.descent_settings import DescentSettings
from flower_raco.strategies.qop import LiftedSettings
from flower_raco.strategies.qop_settings import ConditionalSettings

_HELD_OUT: dict[str, Any] = {"name": "held_out", "records": "held_out"}
_HELD_OUT_SHARES: dict[str, float] = {"sizes": 0.03, "histogram": 0.07}
_SCORES = 0.3
"""The budget of a check's scores, as a multiple of its histogram's: about 2% of the whole."""
_SCORES_OF_PEOPLE = 2.0
"""The same with `person`, where a row counts for less in the scores."""


def make_plan(
    job: Job,
    sites: int | tuple[str, ...],
    model: Model | None = None,
    stages_with: accounting.Stages | None = None,
) -> Plan:
    """Fix every release of a new run, with noise that is calibrated to the job's epsilon and delta.

    Args:
        job: The job to plan. It is refused if its delta is too large.
        sites: The sites' names or their number. A number invites the job's own sites, if it names
            that many.
        model: The job's model, which saves building it again.
        stages_with: Divides the budget in place of the job's strategy.
    """
    plan = hypothetical_plan(job, sites, model, stages_with)
    accounting.require_small_delta(plan)
    noise.require_drawable(plan)
    return plan


def hypothetical_plan(
    job: Job,
    sites: int | tuple[str, ...],
    model: Model | None = None,
    stages_with: accounting.Stages | None = None,
) -> Plan:
    """The plan that a job would have, for estimating its noise. It is not checked as fit to run.

    The arguments are those of `make_plan`.
    """
    if isinstance(sites, int):
        count, invited = sites, job.federation.names if job.federation.count == sites else ()
    else:
        count, invited = len(sites), sites
    if count > MAX_SITES:
        raise UserError(f"the run has {count:,} sites and the limit is {MAX_SITES:,}")
    privacy, losses = job.privacy, _losses(job, count, is_composite=stages_with is not None)
    network = (model or job.model.build(job.data)).blueprint
    label_apart = stages_with is None and _label_stands_apart(job)
    strata = Strata(job.data, job.crossings, invited or numbered(count), label_apart=label_apart)
    stages = _stages(job, losses, stages_with, Dimensions(strata, network))
    share = qop.SET_ASIDE if isinstance(job.strategy, LiftedSettings) else aside.SHARE
    plan = {
        "data": job.data,
        "crossings": job.crossings,
        "stages": stages,
        "epsilon": None if math.isinf(privacy.epsilon) else privacy.epsilon,
        "delta": privacy.delta,
        "trust": privacy.trust,
        "colluders": privacy.colluders,
        "sites": count,
        "invited": invited,
        "network": network,
        "min_sites": count - losses if losses else None,
        "label_apart": label_apart,
        "set_aside": share if any(r.set_aside for s in stages for r in s.releases) else None,
    }
    return Plan.checked(plan, "the plan")


def _label_stands_apart(job: Job) -> bool:
    """Whether the groups are better counted without their labels, which no constraint reads."""
    is_read = any(constraint.reads(job.data.label) for constraint in job.constraints)
    return job.strategy.sets_label_apart and all(job.crossings) and not is_read


def _losses(job: Job, sites: int, is_composite: bool) -> int:
    """How many sites the training may go on without."""
    losses = max(sites - (job.federation.min_sites or sites), 0)
    if losses and (is_composite or not isinstance(job.strategy, DescentSettings)):
        what = "a frontier, a search or a query" if is_composite else job.strategy.name
        warnings.warn(f"{what} waits for every site, whatever min_sites says", stacklevel=4)
        return 0
    return losses


def _stages(
    job: Job, losses: int, instead: accounting.Stages | None, dimensions: Dimensions
) -> Sequence[Stage]:
    """Divide the budget among the stages, and calibrate them together to the job's epsilon.

    The calibration includes any held-out check and any spare rounds.
    """
    strategy, privacy, constrained = job.strategy, job.privacy, bool(job.constraints)

    def calibrated(stages_with: accounting.Stages) -> Sequence[Stage]:
        sets_aside = aside.is_needed(job, stages_with(math.inf))

        def sendable(budget: float) -> list[Stage]:
            stages = stages_with(budget)
            if not sets_aside:  # Otherwise the scores are of those set aside.
                stages = _with_scores(stages, job.data)
            return [_without_unfit_sums(stage, dimensions) for stage in stages]

        stages = accounting.calibrate(sendable, privacy.epsilon, privacy.delta)
        if not sets_aside:
            return stages
        return aside.with_check_aside(job, stages, losses, dimensions.strata)

    if instead:
        return calibrated(instead)
    if isinstance(strategy, LiftedSettings):
        return strategy.calibrated_stages(job.data, privacy.epsilon, privacy.delta)
    if isinstance(strategy, ConditionalSettings):
        raise UserError(
            "the published qop runs only in one process, on one table, with `train` or `fit`, and "
            "enters no ledger; use the default variant"
        )

    def needed(budget: float) -> list[Stage]:
        if not job.federation.held_out:
            return strategy.stages(budget, constrained)
        # Nothing shows that a held-out record is not a training record too, so it is charged.
        rest = 1 - sum(_HELD_OUT_SHARES.values())
        stages = strategy.stages(rest * budget, constrained)
        held_out = release(Role.CHECK, _HELD_OUT_SHARES, budget, **_HELD_OUT)
        return [*stages, Stage(releases=(held_out,))]

    def stages_with(budget: float) -> list[Stage]:
        return with_spares(needed(budget), losses) if losses else needed(budget)

    return calibrated(stages_with)


def _with_scores(stages: Sequence[Stage], schema: Schema) -> list[Stage]:
    """Add a histogram of scores to the check of each model that is returned.

    That is the final check. A frontier has none, and returns the model of every trial.
    """
    checks = [s.releases[0] for s in stages if s.role is Role.CHECK]
    checks = [r for r in checks if r.records == "training" and "histogram" in shares_of(r)]
    chosen = [check for check in checks if not check.trial] or checks
    ratio = _SCORES_OF_PEOPLE if schema.person else _SCORES

    def scored(release: Release) -> Release:
        shares = shares_of(release)
        more = {"scores": ratio * shares["histogram"]} if release in chosen else {}
        return with_shares(release, shares | more)

    return [s.model_copy(update={"releases": tuple(map(scored, s.releases))}) for s in stages]


def _without_unfit_sums(stage: Stage, dimensions: Dimensions) -> Stage:
    """The stage without the sums that these data cannot use, whose budget then goes to the rest.

    Arrays have no features with means. Slopes that are too many to send would be mere noise.
    """
    unfit = {"means": 0.0} if dimensions.strata.schema.input else {}
    if math.prod(Slopes().shape(dimensions)) > MAX_SLOPES:
        unfit["slopes"] = 0.0
    releases = (with_shares(each, shares_of(each) | unfit) for each in stage.releases)
    return stage.model_copy(update={"releases": tuple(releases)})
