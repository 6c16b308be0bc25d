"""Estimate how many rows a job needs at its privacy budget, without reading any data.

There are three questions: how many rows it takes to learn anything (`rows_needed`), to benefit from
the additive model (`rows_for_additive_model`), and to verify each constraint (`resolutions`).
"""

import math

import numpy as np

from flower_raco.budget import evaluation_noise, hits_noise, split_evaluation
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import fit_of
from flower_raco.constraints.resolution import Resolution, smallest_group
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.strategies.base import effective_parameters_of
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.raco.whitening import WHITENING_FLOOR, largest_noise

AMPLE = 4
"""The multiple of `rows_needed` that counts as plenty of data.

With that many rows, a private model keeps about nine tenths of a non-private model's AUC above 0.5.
"""
_RECORDS_PER_NOISE = 0.5
"""The constant in the formula of `rows_needed`, for training with clipped gradients.

It is about the median over real and synthetic tables of 3 to 60 columns, with 1% to 60% positives,
at epsilons of 0.1 to 3. Most of them lie within a factor of 2.
"""
_RECORDS_PER_QOP_NOISE = 1.0
"""The constant in the formula of `rows_needed`, for QOP (quadratic objective perturbation).

QOP releases second moments, in which a record's features and label share one norm bound.
"""
_RECORDS_PER_REGRESSION_NOISE = 3.0
"""The constant in `rows_needed` for a regression to reach half of its non-private R squared.

It is larger than a classifier's because a regression needs the size of its weights, and not only
their direction.
"""
_ARRAY_COLUMNS = 10
"""The number of columns that `rows_needed` assumes for an array input (`data.input`).

As in an embedding, an array's numbers are strongly correlated, so their actual count says little.
"""
_MIN_SHARE = 1e-9
"""The smallest share of positives: one row of the largest table that a job may declare."""
_MAX_ADDITIVE_NOISE = 1.0
"""The most noise in the features' second moments at which an additive model beats a linear one.

The noise is measured by the largest eigenvalue of its matrix. No feature has a variance above 1, so
any more noise would outweigh every feature.
"""


def rarest_share(schema: Schema, positives: float | None) -> float:
    """Return the expected share of the rarest class.

    Args:
        schema: The job's `[data]`. A regression counts as two equally common classes.
        positives: With two classes, the expected share of the records in the positive (second)
            class. With more classes, the expected share in the rarest. If it is None, the classes
            are assumed to be equally common.

    Raises:
        UserError: If `positives` is not a possible share, or is given for a regression.
    """
    classes = len(schema.classes) or 2
    if positives is None:
        return 1 / classes
    if schema.range:
        raise UserError("a regression has no positives (no positive class); leave --positives out")
    if not _MIN_SHARE <= positives <= 1 - _MIN_SHARE:
        raise UserError(
            f"--positives is {positives:g}; give a share between 0 and 1, such as 0.01 for 1%"
        )
    if classes > 2 and positives > 1 / classes:
        raise UserError(
            f"with {classes} classes, --positives is the share of the rarest class, which is at "
            f"most 1/{classes}"
        )
    return min(positives, 1 - positives)


def rows_needed(plan: Plan, share: float) -> int:
    """Estimate the number of rows below which noise hides most of what a model could learn.

    A model learns how a class differs from the other records. With n rows, of which a share p is in
    the class, the sum of the clipped gradients contains that difference about n p (1 - p) times.
    The noise in the sum does not grow with n. Each column spreads the clipping norm thinner, and
    also adds its own noise to a score. So::

        rows = constant * noise in the sum * columns / (p * (1 - p))

    With that many rows, a private model keeps about half of a non-private model's AUC above 0.5.
    This is a rough guide: weak features need more rows, and correlated ones need fewer.

    Args:
        plan: The plan of a training run.
        share: The share of the rarest class, p.

    Returns:
        The number of rows, to two significant digits, or 0 if there is no noise. For a job with
        `person` it is a number of people, because a person's rows together weigh as much as one.
    """
    fitted = _records_per_column(plan) * _effective_columns(plan.data) / (share * (1 - share))
    rows = fitted / (1 - (plan.set_aside or 0))
    return math.ceil(float(f"{rows:.2g}"))


def _records_per_column(plan: Plan) -> float:
    """Return `constant * noise in the sum`, the first two factors in the formula of `rows_needed`.

    The noise is that of the gradients, pooled over all the training rounds, or of QOP's moments.
    """
    for stage in plan.stages:
        for release in stage.releases:
            if release.wishart:
                factor = (
                    _RECORDS_PER_REGRESSION_NOISE if plan.data.range else _RECORDS_PER_QOP_NOISE
                )
                return factor * plan.sigma(release, "lifted_moments")
            if "gradient" in plan.spans(release):
                pooling = release.sample_rate * math.sqrt(stage.count - stage.spare)
                return _RECORDS_PER_NOISE * plan.sigma(release, "gradient") / pooling
    raise ValueError("the plan trains no model")


def _effective_columns(schema: Schema) -> float:
    """Return `columns` in the formula of `rows_needed`: an encoded row's largest squared norm.

    That is 1 for the intercept, and 1 for each simple column. An additive model's shape functions
    (its per-column curves) are not counted, because they stay straight where they would only fit
    noise.
    """
    return _ARRAY_COLUMNS if schema.input else schema.radius**2 - len(schema.curves)


def rows_for_additive_model(job: Job, sites: int) -> float:
    """Return the fewest rows at which an additive model should beat a linear one, at this budget.

    The result is infinite if the additive model would have too many features to whiten. A strategy
    that releases no second moments is judged by the second moments that the default strategy would
    release.

    Args:
        job: The job, with any kind of model.
        sites: The number of sites.
    """
    strategy = job.strategy.given if isinstance(job.strategy, LiftedSettings) else {}
    all_sites = job.federation.model_copy(update={"min_sites": None})
    try:
        additive = job.replace(model={"kind": "additive"}, strategy=strategy, federation=all_sites)
    except ValueError:  # The shape functions exceed a limit on the number of features.
        return math.inf
    if additive.data.width > MAX_MOMENTS_WIDTH:
        return math.inf
    return _noise_in_moments(make_plan(additive, sites), rows=1) / _MAX_ADDITIVE_NOISE


def resolutions(job: Job, plan: Plan, rows: int | None) -> list[Resolution]:
    """Return, for each constraint, the smallest group for which its bound can be verified.

    If the plan holds out people at random for evaluation, a size counts the group's training and
    held-out records together.

    Args:
        job: The job that has the constraints.
        plan: The job's plan.
        rows: A public estimate of the number of rows. Without it, overfitting is not allowed for.
    """
    fit = fit_of(_max_freedom(plan, rows), rows) if rows else 0.0
    constraints = job.inequalities(plan.strata.sites, label_apart=plan.label_apart)

    def resolution(constraint: Inequalities) -> Resolution:
        evaluation = split_evaluation(plan)
        if not (evaluation and plan.set_aside):
            return smallest_group(constraint, *evaluation_noise(plan), fit)
        if constraint.on_population:
            noise, hits = evaluation_noise(plan, evaluation), hits_noise(plan, evaluation)
            share, found = plan.set_aside, smallest_group(constraint, *noise, hits=hits)
        else:
            share, found = 1 - plan.set_aside, smallest_group(constraint, *evaluation_noise(plan))
        return found._replace(size=found.size / share)

    return [resolution(each) for each in constraints]


def share_with_label(constraint: Inequalities, positives: float) -> float | None:
    """Return the expected share of records in the rarest true class that a constraint covers.

    The result is None if the constraint covers only some of three or more classes, because those
    need not include the rarest.

    Args:
        constraint: A constraint whose rates are among the records with a given label, as recall is.
        positives: With two classes, the expected share of the records in the positive (second)
            class. With more classes, the expected share in the rarest.
    """
    is_counted = constraint.among.any(axis=(0, 2))
    by_label = np.asarray(is_counted.reshape(-1, constraint.partition.labels).any(axis=0))
    if len(by_label) == 2:
        return float(np.array([1 - positives, positives])[by_label].min())
    return positives if by_label.all() else None


def _max_freedom(plan: Plan, rows: int) -> float:
    """Return an upper bound on the model's degrees of freedom, when it is trained on `rows` rows.

    Whitening (decorrelating the features) damps the directions whose variance is small against the
    noise. The bound assumes that variance is spread evenly over the features, which damps least.
    """
    if "moments" not in plan.spans(plan.release_in(1)):
        return effective_parameters_of(plan)
    variance = plan.data.radius**2 / plan.data.width
    return (
        effective_parameters_of(plan)
        * variance
        / (variance + WHITENING_FLOOR * _noise_in_moments(plan, rows))
    )


def _noise_in_moments(plan: Plan, rows: int) -> float:
    """Return the largest eigenvalue of the noise in the features' second moments, over `rows`."""
    release, moments = next(
        (r, name) for r, _ in plan.releases for name in plan.spans(r) if name.endswith("moments")
    )
    sigma = plan.sigma(release, moments) / math.sqrt(plan.count_of(release))
    return largest_noise(plan.data.radius**2 * sigma / rows, plan.data.width)
