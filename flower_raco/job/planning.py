"""Turn a job into a plan, which fixes every release of a run and its noise in advance.

A *release* is a set of noisy sums that the sites compute in one round. The job's strategy divides
the budget among its own releases, where a budget is a total mu^2 of Gaussian differential privacy.
This module adds the releases below, and calibrates the noise to the job's epsilon.

- A histogram of the final model's scores, and an evaluation on the sites' separate test files.
- Each site's own counts in the final evaluation, if the job has `federation.by_site`.
- Spare rounds, if `min_sites` lets the run continue without some sites. A stalled round is
  abandoned and never repeated, so every release needs another round to fall back on. The size of
  each *stratum* (a combination of label and group) must also be measured again for the remaining
  sites. All of this counts towards epsilon, whether it is used or not.
- An *evaluation split* for a network: people who are held out at random, on whom its rates on new
  records are judged. A network has so many parameters that an allowance for overfitting would leave
  most constraints' verdicts undecided (neither met nor missed), and held-out people need no such
  allowance. No training step reads them, so their evaluation may spend the whole budget again.
"""

import math
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np

from flower_raco.budget import Stages, calibrate, counted, release, shares_of, with_shares
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy import accounting, noise
from flower_raco.core.privacy.plan import (
    MAX_SITES,
    MIN_DELTA,
    Plan,
    Release,
    Role,
    Stage,
    placeholder_names,
)
from flower_raco.core.spec.schema import Schema
from flower_raco.core.spec.strata import SITE, Strata
from flower_raco.core.statistics.base import Dimensions
from flower_raco.core.statistics.training import MAX_SLOPES, Slopes
from flower_raco.job.costs import require_trainable
from flower_raco.job.job import Job
from flower_raco.job.purity import Purity
from flower_raco.job.weight_sums import with_weight_sums
from flower_raco.strategies.descent.settings import DescentSettings
from flower_raco.strategies.qop import lifted
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.qop.settings import ConditionalSettings

_HELD_OUT_SHARES: dict[str, float] = {"sizes": 0.03, "histogram": 0.07}
"""The shares of the whole budget for the evaluation on the sites' separate test files."""
_SCORES = 0.3
"""The budget for a histogram of the model's scores, relative to that for its predicted classes.

It comes to about 2% of the total budget.
"""
_SCORES_OF_PEOPLE = 2.0
"""Replaces `_SCORES` if the job protects people (`person`), as each row then counts for less."""
_BY_SITE = {"sizes_by_site": 0.5, "histogram_by_site": 0.8, "scores_by_site": 0.9}
"""The budgets for each site's own counts, relative to that for all sites' predicted classes.

docs/by-site.md says what share of the total they come to.
"""
_BY_SITE_ON_SPLIT = 0.5
"""The factor on `_BY_SITE` in an evaluation split, whose predicted classes have a large budget."""

_MAX_SPARE_SHARE = 0.6
"""The cap on a run's spare steps, as a share of its training steps.

A spare step replaces one that is lost when a site drops out. Spare steps cost privacy even if
unused, and once they run out, losing more sites only ends training early. But a run with few steps
cannot afford to lose many steps.
"""
_STEP_SIZES = 0.5
"""A training step's budget for counting each stratum, relative to that for counting predictions.

A stratum is a combination of label and group. The ratio is less than in an evaluation, because
sizes can be averaged over the steps.
"""

_EVALUATION_SHARE = 0.25
"""The probability with which each person is held out for a network's evaluation split.

A rate in that split has twice the sampling error of one over everyone, and about the same noise as
the default evaluation of everyone. A larger split would narrow the intervals only slowly, and would
leave too few training records of the rarest class.
"""
_SPLIT_SHARES = {"sizes": 0.4, "histogram": 0.6}
"""How the evaluation on held-out people divides its budget between group sizes and predictions.

These shares minimise the noise in a rate near 0.2 or 0.8. With K classes, the best shares for a
rate r are in the ratio of |r - 1/K| to 1 - 1/K. These suit any number of classes.
"""
_SPLIT_SHARES_WITH_HITS = {"sizes": 0.3, "histogram": 0.22, "hits": 0.48}
"""Replaces `_SPLIT_SHARES` if constraints are judged by `hits` (correct minus wrong predictions).

Only the report then needs the full histogram of predictions.
"""
_SPLIT_SCORES = 0.18
"""The additional budget share for the histogram of the model's scores on the held-out people."""
_SPLIT_SCORES_OF_PEOPLE = 0.6
"""Replaces `_SPLIT_SCORES` if the job protects people (`person`), as each row counts for less."""


def make_plan(
    job: Job,
    sites: int | tuple[str, ...],
    model: Model | None = None,
    stages_with: Stages | None = None,
) -> Plan:
    """Return the plan of a new run, with noise that is calibrated to the job's epsilon and delta.

    Args:
        job: The job to plan.
        sites: The sites' names, or their number. If a number is given and the job names exactly
            that many sites, the job's sites are invited.
        model: The job's model, if it has been built already.
        stages_with: A function that divides a budget among stages (runs of rounds that repeat the
            same releases), to use in place of the job's strategy. A sweep of a constraint's bound
            (`frontier`), a search over settings, a validation and a query each pass their own.

    Raises:
        UserError: If the job exceeds a limit, its delta is too large, or its epsilon is too small
            for the noise to be drawn safely.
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
    """Return the plan that a job would have, for estimating its noise and not for running.

    Unlike `make_plan`, this does not check that delta is small and that the noise can be drawn.

    Args:
        job: The job to plan.
        sites: The sites' names or their number, as for `make_plan`.
        model: The job's model, if it has been built already.
        stages_with: A function that divides a budget among stages, in place of the job's strategy.

    Raises:
        UserError: If the job exceeds a limit, or no noise is found that gives its epsilon.
    """
    if isinstance(sites, int):
        count, invited = sites, job.federation.names if job.federation.count == sites else ()
    else:
        count, invited = len(sites), sites
    if count > MAX_SITES:
        raise UserError(f"the run has {count:,} sites and the limit is {MAX_SITES:,}")
    losses = _tolerated_losses(job, count, is_composite=stages_with is not None)
    network = (model or job.model.build(job.data)).signature
    label_apart = stages_with is None and _counts_label_apart(job)
    strata = Strata(
        job.data, job.crossings, invited or placeholder_names(count), label_apart=label_apart
    )
    stages = _stages(job, losses, stages_with, Dimensions(strata, network))
    share = (
        lifted.EVALUATION_SHARE if isinstance(job.strategy, LiftedSettings) else _EVALUATION_SHARE
    )
    plan = {
        "data": job.data,
        "crossings": job.crossings,
        "stages": stages,
        **job.privacy.model_dump(include={"trust", "colluders"}),
        # With a delta of 0, the sums have a far smaller delta than this, but not none.
        "delta": job.privacy.delta or MIN_DELTA,
        "epsilon": None if math.isinf(job.privacy.epsilon) else job.privacy.epsilon,
        "sites": count,
        "invited": invited,
        "network": network,
        "min_sites": count - losses if losses else None,
        "label_apart": label_apart,
        "set_aside": share if any(r.set_aside for s in stages for r in s.releases) else None,
    }
    return Plan.checked(plan, "the plan")


def _counts_label_apart(job: Job) -> bool:
    """Return whether to count records by group and by label separately, and not by both at once.

    That lowers the noise in each group's counts, but is possible only if no constraint depends on
    the label.
    """
    is_read = any(constraint.reads(job.data.label) for constraint in job.constraints)
    return job.strategy.counts_label_separately and all(job.crossings) and not is_read


def _stages(
    job: Job, losses: int, custom: Stages | None, dimensions: Dimensions
) -> Sequence[Stage]:
    """Return the plan's stages (runs of rounds), with noise that together gives the job's epsilon.

    The calibration includes any evaluation on test files and any spare rounds. `custom` replaces
    the stages of the job's strategy.
    """
    strategy, privacy = job.strategy, job.privacy
    if not custom and isinstance(strategy, LiftedSettings):
        return strategy.calibrated_stages(job.data, privacy.epsilon, privacy.delta)
    if not custom and isinstance(strategy, ConditionalSettings):
        raise UserError(
            "the published variant of qop runs only in one process, on one table, with `train` or "
            "`fit`, and cannot be charged to a ledger of privacy spending; use the default variant"
        )
    if custom and not privacy.delta:
        raise UserError(
            "only the training of one model can have privacy.delta = 0; for a frontier, a search, "
            "a validation or a query, set a delta above 0, as in --set privacy.delta=1e-5"
        )
    purity = None if privacy.delta else Purity.of(job)
    divide = custom or partial(_training_stages, job, losses)
    trains = any(stage.role is Role.STEP for stage in divide(math.inf))
    if trains:
        require_trainable(job.data, job.model, strategy)
    has_split = trains and needs_evaluation_split(job, divide(math.inf))
    if job.federation.by_site and trains and not any(map(_is_final, divide(math.inf))):
        raise UserError("a frontier gives no figures by site; `validate` one of its points instead")

    def completed(budget: float) -> list[Stage]:
        stages = list(divide(budget))
        if not has_split:  # With an evaluation split, these sums are released there instead.
            stages = _with_scores(stages, job.data) if trains else stages
            stages = [_with_site_counts(stage, job, dimensions.strata) for stage in stages]
        stages = [with_weight_sums(stage, job.data, trains) for stage in stages]
        return [_without_unusable_sums(stage, dimensions) for stage in stages]

    if purity:
        return _calibrated_for(purity, completed)
    stages = calibrate(completed, privacy.epsilon, privacy.delta)
    return _with_split_evaluation(job, stages, losses, dimensions.strata) if has_split else stages


def _calibrated_for(purity: Purity, stages_with: Stages) -> Sequence[Stage]:
    """Return the stages with the noise that a delta of 0 needs."""
    allowed = purity.mu_squared * (1 - 1e-6)  # The margin is for the rounding of the next step.
    purity.require_accountable(counted(stages_with(allowed)))
    stages = calibrate(stages_with, accounting.gaussian_epsilon(allowed, MIN_DELTA), MIN_DELTA)
    purity.require_enough_noise(counted(stages))
    return stages


def _training_stages(job: Job, losses: int, budget: float) -> list[Stage]:
    """Return the rounds of training, plus any for test files and any spares for `losses` sites."""
    # A record in a test file may be a training record too, so its evaluation shares the budget.
    rest = 1 - sum(_HELD_OUT_SHARES.values()) if job.federation.held_out else 1
    stages = list(job.strategy.stages(rest * budget, bool(job.constraints)))
    if job.federation.held_out:
        test = release(
            Role.EVALUATION, _HELD_OUT_SHARES, budget, name="held_out", records="held_out"
        )
        stages.append(Stage(releases=(test,)))
    return _with_spares(stages, losses)


def _with_scores(stages: Sequence[Stage], schema: Schema) -> list[Stage]:
    """Add a histogram of scores to the private evaluation of each model that the run returns.

    That is normally the final evaluation. A sweep of a constraint's bound (`frontier`) has no final
    evaluation, and returns the model for every bound.
    """
    evaluations = [s.releases[0] for s in stages if s.role is Role.EVALUATION]
    evaluations = [
        r for r in evaluations if r.records == "training" and "histogram" in shares_of(r)
    ]
    chosen = [r for r in evaluations if not r.trial] or evaluations
    ratio = _SCORES_OF_PEOPLE if schema.person else _SCORES

    def scored(release: Release) -> Release:
        shares = shares_of(release)
        more = {"scores": ratio * shares["histogram"]} if release in chosen else {}
        return with_shares(release, shares | more)

    return [s.model_copy(update={"releases": tuple(map(scored, s.releases))}) for s in stages]


def _is_final(stage: Stage) -> bool:
    """Return whether a stage evaluates the final model on the sites' own tables."""
    first = stage.releases[0]
    return first.role is Role.EVALUATION and not first.trial and first.records == "training"


def _with_site_counts(stage: Stage, job: Job, strata: Strata, factor: float = 1.0) -> Stage:
    """Add each site's own counts to the final evaluation, if the job asks for figures by site.

    Counts that the evaluation has already are not released again. `factor` scales their budget.
    """
    if not (job.federation.by_site and _is_final(stage) and len(strata.sites) > 1):
        return stage
    shares = shares_of(stage.releases[0])
    ratios = dict(_BY_SITE)
    if all(SITE in partition.columns for partition in strata.partitions):
        ratios["sizes_by_site"] = ratios["histogram_by_site"] = 0.0
    if "scores" not in shares or not job.data.labelled:
        ratios["scores_by_site"] = 0.0
    more = {name: factor * ratio * shares["histogram"] for name, ratio in ratios.items()}
    return stage.model_copy(update={"releases": (with_shares(stage.releases[0], shares | more),)})


def _without_unusable_sums(stage: Stage, dimensions: Dimensions) -> Stage:
    """Remove the statistics that are useless for these data, so that the others get their budget.

    Array inputs have no per-feature means. The statistic `slopes` is removed if it has too many
    entries to send, since it would then be mere noise.
    """
    unusable = {"means": 0.0} if dimensions.strata.schema.input else {}
    if math.prod(Slopes().shape(dimensions)) > MAX_SLOPES:
        unusable["slopes"] = 0.0
    releases = (with_shares(each, shares_of(each) | unusable) for each in stage.releases)
    return stage.model_copy(update={"releases": tuple(releases)})


def _tolerated_losses(job: Job, sites: int, is_composite: bool) -> int:
    """Return how many sites the run may lose. Warn if this kind of run ignores `min_sites`."""
    losses = max(sites - (job.federation.min_sites or sites), 0)
    if losses and (is_composite or not isinstance(job.strategy, DescentSettings)):
        what = (
            "a frontier, a search, a validation or a query" if is_composite else job.strategy.name
        )
        warnings.warn(f"{what} waits for every site, and ignores min_sites", stacklevel=4)
        return 0
    return losses


def _with_spares(stages: Sequence[Stage], losses: int) -> list[Stage]:
    """Add the spare rounds and fresh record counts that let a run lose up to `losses` sites.

    The result costs more than `stages`. The caller then scales the noise of all the stages
    together, so the job's epsilon covers every spare round.
    """
    if not losses:
        return list(stages)
    return [
        _with_spare_steps(s, losses) if s.role is Role.STEP else _in_two_rounds(s) for s in stages
    ]


def _in_two_rounds(stage: Stage) -> Stage:
    """Split a one-round release into two rounds of half the budget each.

    If a site drops out during one round, the other round's result is used alone.
    """
    whole = _with_sizes(stage.releases[0], 1.0)
    half = whole.model_copy(update={"noise_multiplier": math.sqrt(2) * whole.noise_multiplier})
    return Stage(releases=(half,), count=2)


def _with_spare_steps(stage: Stage, losses: int) -> Stage:
    """Add a spare training step for each site that may drop out, up to a cap.

    Every step also counts the records in each stratum (combination of label and group), since those
    counts change when a site drops out.
    """
    spare = min(losses, math.ceil(_MAX_SPARE_SHARE * stage.count))
    releases = tuple(_with_sizes(release, _STEP_SIZES) for release in stage.releases)
    return Stage(releases=releases, count=stage.count + spare, spare=spare)


def _with_sizes(release: Release, ratio: float) -> Release:
    """Make a release that counts predictions also count the records of each label and group.

    The new counts (`sizes`) get `ratio` times the budget of the predictions (`histogram`). The
    release's other statistics keep their noise, so the noise multiplier falls and the release costs
    more.
    """
    shares = shares_of(release)
    if "sizes" in shares or "histogram" not in shares:
        return release
    return with_shares(release, shares | {"sizes": ratio * shares["histogram"]})


def needs_evaluation_split(job: Job, stages: Sequence[Stage]) -> bool:
    """Return whether a run must hold out people at random, to evaluate its model on.

    It must if it trains a neural network under a constraint on new records, and ends with a final
    private evaluation. A sweep of a constraint's bound (`frontier`) has no final evaluation,
    because it returns the model for every bound.

    Args:
        job: The job that is being planned.
        stages: The job's stages, at any budget.
    """
    is_on_population = any(constraint.on == "population" for constraint in job.constraints)
    return is_on_population and any(map(_is_final, stages)) and job.model.family.is_flexible


def _with_split_evaluation(
    job: Job, stages: Sequence[Stage], losses: int, strata: Strata
) -> list[Stage]:
    """Add the private evaluation on the people who are held out at random from training.

    No training step reads those people, so their evaluation is calibrated to the job's whole
    epsilon.

    Args:
        job: The job that is being planned.
        stages: All the other stages, already calibrated.
        losses: How many sites the run may lose.
        strata: The plan's strata.
    """
    held_out = [stage for stage in stages if stage.releases[0].records == "held_out"]
    parts = _SPLIT_SHARES_WITH_HITS if _follows_from_hits(job, strata) else _SPLIT_SHARES
    shares = parts | {"scores": _SPLIT_SCORES_OF_PEOPLE if job.data.person else _SPLIT_SCORES}

    def split_stages(budget: float) -> list[Stage]:
        evaluation = release(Role.EVALUATION, shares, budget, name="set_aside", set_aside=True)
        stage = _with_site_counts(Stage(releases=(evaluation,)), job, strata, _BY_SITE_ON_SPLIT)
        # A person in the evaluation split may also be in a test file, so both are charged.
        stage = with_weight_sums(stage, job.data, trains=True)
        return [*_with_spares([stage], losses), *held_out]

    training = [stage for stage in stages if stage not in held_out]
    return [*training, *calibrate(split_stages, job.privacy.epsilon, job.privacy.delta)]


def _follows_from_hits(job: Job, strata: Strata) -> bool:
    """Return whether constraints on new records are best judged by the statistic `hits`.

    `hits` counts only correct minus wrong predictions. That is enough if no constrained rate
    depends on which wrong class was predicted. Recall is such a rate. With two classes there is
    only one wrong prediction, so the histogram already holds everything that `hits` would.
    """
    wrong_classes = len(job.data.classes) - 1
    constraints = [each.inequalities(strata) for each in job.constraints if each.on == "population"]
    if wrong_classes == 1 or not all(each.reads_label for each in constraints):
        return False
    wrong = (
        events[:, ~constraint.partition.correct].reshape(-1, wrong_classes)
        for constraint in constraints
        for events in (constraint.of, constraint.among)
    )
    return not any(np.ptp(each, axis=1).any() for each in wrong)
