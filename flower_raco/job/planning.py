"""What a plan needs so that its training can go on without some sites. All of it is charged.

A stalled round is given up, and never asked again. So every release needs another round to fall
back on, and the sizes of the strata must be measured again for the sites that remain.

The check on people who are set aside, by which a network's rates on new records are judged.

A network can fit so many numbers that an allowance for overfitting would leave most verdicts
undecided. People whom it was not fitted to need none. No step touches them, so their check may
spend the whole budget again.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from flower_raco.budget import Stages, calibrate, release, shares_of, with_shares
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy import accounting, noise
from flower_raco.core.privacy.plan import MAX_SITES, Plan, Release, Role, Stage, numbered
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.base import Dimensions
from flower_raco.core.statistics.training import MAX_SLOPES, Slopes
from flower_raco.job.job import Job
from flower_raco.strategies.descent.settings import DescentSettings
from flower_raco.strategies.qop import lifted
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.qop.settings import ConditionalSettings

_MOST_SPARE = 0.6
"""The most spare steps, as a share of the steps.

Unused spares are paid for too, and further losses only end the steps early. But a training of few
steps cannot do without many of them.
"""
_STEP_SIZES = 0.5
"""The budget of a step's sizes, as a multiple of its histogram's.

It is less than a check's, since the steps pool their sizes and a check cannot.
"""


def with_spares(stages: Sequence[Stage], losses: int) -> list[Stage]:
    """Add the spare rounds and the sizes that a training needs to lose so many sites.

    The result costs more than `stages`. The caller calibrates it as a whole, so the job's epsilon
    covers every spare.
    """
    return [_lengthened(s, losses) if s.role is Role.STEP else _halved(s) for s in stages]


def _halved(stage: Stage) -> Stage:
    """Split a survey or a check into two rounds of half its budget. Either will do alone."""
    whole = _with_sizes(stage.releases[0], 1.0)
    half = whole.model_copy(update={"noise_multiplier": math.sqrt(2) * whole.noise_multiplier})
    return Stage(releases=(half,), count=2)


def _lengthened(stage: Stage, losses: int) -> Stage:
    spare = min(losses, math.ceil(_MOST_SPARE * stage.count))
    releases = tuple(_with_sizes(release, _STEP_SIZES) for release in stage.releases)
    return Stage(releases=releases, count=stage.count + spare, spare=spare)


def _with_sizes(release: Release, ratio: float) -> Release:
    """Add the strata's sizes to a release of a histogram, at `ratio` times that part's budget.

    The other parts keep their noise, so the noise multiplier falls and the release costs more.
    """
    shares = shares_of(release)
    if "sizes" in shares or "histogram" not in shares:
        return release
    return with_shares(release, shares | {"sizes": ratio * shares["histogram"]})


SHARE = 0.25
"""The chance with which each person is set aside from a network's training.

A rate among them has twice the sampling error of everyone's, and about the noise of the default
check on everyone. More would narrow the intervals only slowly, and starve the rarest class.
"""
_PARTS = {"sizes": 0.4, "histogram": 0.6}
"""The split that leaves the least noise in a rate near 0.2 or 0.8, whatever the classes.

With K classes, the best shares for a rate r are in the ratio of |r - 1/K| to 1 - 1/K.
"""
_PARTS_WITH_HITS = {"sizes": 0.3, "histogram": 0.22, "hits": 0.48}
"""The split where the verdicts follow from `hits`, and the histogram only serves the report."""
_SPLIT_SCORES, _SPLIT_SCORES_OF_PEOPLE = 0.18, 0.6
"""The further share of the histogram of scores. With `person`, a row counts for less in it."""


def is_needed(job: Job, stages: Sequence[Stage]) -> bool:
    """Whether a job trains a network under a constraint on new records, and has a final check.

    A frontier has none, since it returns the model of every trial.

    Args:
        job: The job that is planned.
        stages: The job's stages, at any budget.
    """
    is_about_new = any(constraint.on == "population" for constraint in job.constraints)
    is_checked = any(
        stage.role is Role.EVALUATION and not stage.releases[0].trial for stage in stages
    )
    return is_about_new and is_checked and job.model.family.is_flexible


def with_check_aside(job: Job, stages: Sequence[Stage], losses: int, strata: Strata) -> list[Stage]:
    """Add the check on those set aside, calibrated to the job's whole epsilon on its own side.

    Args:
        job: The job that is planned.
        stages: All the other stages, already calibrated.
        losses: How many sites the training may go on without.
        strata: The plan's strata.
    """
    held_out = [stage for stage in stages if stage.releases[0].records == "held_out"]
    parts = _PARTS_WITH_HITS if _follows_from_hits(job, strata) else _PARTS
    shares = parts | {"scores": _SPLIT_SCORES_OF_PEOPLE if job.data.person else _SPLIT_SCORES}

    def side(budget: float) -> list[Stage]:
        check = release(Role.EVALUATION, shares, budget, name="set_aside", set_aside=True)
        own = [Stage(releases=(check,))]
        # Someone who is set aside may be in a held-out table too.
        return [*(with_spares(own, losses) if losses else own), *held_out]

    fitted = [stage for stage in stages if stage not in held_out]
    return [*fitted, *calibrate(side, job.privacy.epsilon, job.privacy.delta)]


def _follows_from_hits(job: Job, strata: Strata) -> bool:
    """Whether no rate on new records tells one wrong prediction from another, as a recall does not.

    With two classes there is only one wrong prediction, and the histogram has all that `hits` has.
    """
    wrong_classes = len(job.data.classes) - 1
    constraints = [each.inequalities(strata) for each in job.constraints if each.on == "population"]
    if wrong_classes == 1 or not all(rows.reads_label for rows in constraints):
        return False
    wrong = (
        events[:, ~rows.partition.correct].reshape(-1, wrong_classes)
        for rows in constraints
        for events in (rows.of, rows.among)
    )
    return not any(np.ptp(each, axis=1).any() for each in wrong)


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
    stages_with: Stages | None = None,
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
    stages_with: Stages | None = None,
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
    network = (model or job.model.build(job.data)).signature
    label_apart = stages_with is None and _label_stands_apart(job)
    strata = Strata(job.data, job.crossings, invited or numbered(count), label_apart=label_apart)
    stages = _stages(job, losses, stages_with, Dimensions(strata, network))
    share = lifted.SET_ASIDE if isinstance(job.strategy, LiftedSettings) else SHARE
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
    job: Job, losses: int, instead: Stages | None, dimensions: Dimensions
) -> Sequence[Stage]:
    """Divide the budget among the stages, and calibrate them together to the job's epsilon.

    The calibration includes any held-out check and any spare rounds.
    """
    strategy, privacy, constrained = job.strategy, job.privacy, bool(job.constraints)

    def calibrated(stages_with: Stages) -> Sequence[Stage]:
        sets_aside = is_needed(job, stages_with(math.inf))

        def sendable(budget: float) -> list[Stage]:
            stages = stages_with(budget)
            if not sets_aside:  # Otherwise the scores are of those set aside.
                stages = _with_scores(stages, job.data)
            return [_without_unfit_sums(stage, dimensions) for stage in stages]

        stages = calibrate(sendable, privacy.epsilon, privacy.delta)
        if not sets_aside:
            return stages
        return with_check_aside(job, stages, losses, dimensions.strata)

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
        held_out = release(Role.EVALUATION, _HELD_OUT_SHARES, budget, **_HELD_OUT)
        return [*stages, Stage(releases=(held_out,))]

    def stages_with(budget: float) -> list[Stage]:
        return with_spares(needed(budget), losses) if losses else needed(budget)

    return calibrated(stages_with)


def _with_scores(stages: Sequence[Stage], schema: Schema) -> list[Stage]:
    """Add a histogram of scores to the check of each model that is returned.

    That is the final check. A frontier has none, and returns the model of every trial.
    """
    checks = [s.releases[0] for s in stages if s.role is Role.EVALUATION]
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
