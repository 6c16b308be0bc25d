"""What model and what bounds a job's budget and rows can carry, worked out without any data.

How many rows a plan needs to learn anything through its noise, worked out without any data.

A model learns how a class differs from the other records. With n rows, of which a share p is in the
class, the sum of the clipped gradients shows that difference about n p (1 - p) times over. The
noise in that sum does not grow with n. Each column spreads the clipping norm thinner, and also
brings its own noise into a score. So

    rows = a constant * the sum's noise * the columns / (p (1 - p))

At that many rows, a private model keeps about half of a non-private model's AUC above 0.5. Weak
features need more rows and correlated ones fewer, which no plan can know, so it is a rough guide.
"""

import math

import numpy as np

from flower_raco.budget import check_aside, hits_noise, noise_of
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import fit_of
from flower_raco.constraints.resolution import Resolution, smallest_group
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.strategies.base import freedom_of
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.raco.whitening import FLOOR, largest_noise

CURVES_NOISE = 1.0
"""The most noise in the moments at which curves are worth their cost, as its largest eigenvalue.

No feature has a variance above 1, so past this the noise outweighs every one of them.
"""


def rows_for_curves(job: Job, sites: int) -> float:
    """The fewest rows with which the job's budget carries the additive model, or infinity.

    A strategy that releases no moments is judged by those that the default one would.
    """
    strategy = job.strategy.given if isinstance(job.strategy, LiftedSettings) else {}
    one_each = job.federation.model_copy(update={"min_sites": None})
    try:
        additive = job.replace(model={"kind": "additive"}, strategy=strategy, federation=one_each)
    except ValueError:  # The curves take it past a limit on features.
        return math.inf
    if additive.data.width > MAX_MOMENTS_WIDTH:
        return math.inf
    return _noise_in_moments(make_plan(additive, sites), rows=1) / CURVES_NOISE


def resolutions(job: Job, plan: Plan, rows: int | None) -> list[Resolution]:
    """The smallest group that each constraint resolves, counting those set aside and the rest.

    Args:
        job: The job whose constraints are meant.
        plan: The job's plan.
        rows: A public estimate of the number of rows. Without it, overfitting is left out.
    """
    fit = fit_of(_most_freedom(plan, rows), rows) if rows else 0.0
    constraints = job.inequalities(plan.strata.sites, label_apart=plan.label_apart)

    def resolution(constraint: Inequalities) -> Resolution:
        check = check_aside(plan)
        if not (check and plan.set_aside):
            return smallest_group(constraint, *noise_of(plan), fit)
        if constraint.on_population:
            noise, hits = noise_of(plan, check), hits_noise(plan, check)
            share, found = plan.set_aside, smallest_group(constraint, *noise, hits=hits)
        else:
            share, found = 1 - plan.set_aside, smallest_group(constraint, *noise_of(plan))
        return found._replace(size=found.size / share)

    return [resolution(each) for each in constraints]


def _most_freedom(plan: Plan, rows: int) -> float:
    """A bound on how many numbers a training of so many rows will be free to fit.

    Whitening frees the most where the features' variance is spread evenly.
    """
    if "moments" not in plan.spans(plan.release_in(1)):
        return freedom_of(plan)
    variance = plan.data.radius**2 / plan.data.width
    return freedom_of(plan) * variance / (variance + FLOOR * _noise_in_moments(plan, rows))


def _noise_in_moments(plan: Plan, rows: int) -> float:
    """The largest eigenvalue of the noise in the mean moments, for a plan that releases them."""
    release, moments = next(
        (r, name) for r, _ in plan.releases for name in plan.spans(r) if name.endswith("moments")
    )
    sigma = plan.sigma(release, moments) / math.sqrt(plan.count_of(release))
    return largest_noise(plan.data.radius**2 * sigma / rows, plan.data.width)


RECORDS_PER_NOISE = 0.5
"""The constant for clipped gradients. It is about the median over real and made-up tables of 3 to
60 columns, with 1% to 60% of positives, at epsilons of 0.1 to 3. Most lie within a factor of 2."""
RECORDS_PER_QOP_NOISE = 1.0
"""The same for QOP's moments, where a record's features and its label share one bound."""
RECORDS_PER_REGRESSION_NOISE = 3.0
"""The same for half of a regression's R squared, which needs its weights' size and not only their
direction."""
AMPLE = 4
"""With so many times the rows that are needed, a model keeps about nine tenths of that AUC."""
_ARRAY_COLUMNS = 10
"""What `data.input` counts for, which is about an embedding. Its numbers move together, so that
their count says little."""
_LEAST_SHARE = 1e-9
"""One row of the largest table that a job may declare."""


def rarest_share(schema: Schema, positives: float | None) -> float:
    """Check an expected share of positives, and return the share of the rarest class.

    Args:
        schema: The job's description of its table. A regression counts as two even classes.
        positives: The expected share of the second of two classes, or of the rarest of more.
            Without it, the classes are taken to be even.
    """
    classes = len(schema.classes) or 2
    if positives is None:
        return 1 / classes
    if schema.range:
        raise UserError("a regression has no positives; leave --positives out")
    if not _LEAST_SHARE <= positives <= 1 - _LEAST_SHARE:
        raise UserError(
            f"--positives is {positives:g}; give a share between 0 and 1, such as 0.01 for 1%"
        )
    if classes > 2 and positives > 1 / classes:
        raise UserError(
            f"with {classes} classes, --positives is the share of the rarest, which is at most "
            f"1/{classes}"
        )
    return min(positives, 1 - positives)


def share_with_label(constraint: Inequalities, positives: float) -> float | None:
    """The expected share of the rarest label among whose records a constraint takes a rate.

    It is None if the constraint picks some of many classes, which need not include the rarest.

    Args:
        constraint: A constraint whose rates are among the records with a label.
        positives: The expected share of the second of two classes, or of the rarest of more.
    """
    is_counted = constraint.among.any(axis=(0, 2))
    by_label = np.asarray(is_counted.reshape(-1, constraint.partition.labels).any(axis=0))
    if len(by_label) == 2:
        return float(np.array([1 - positives, positives])[by_label].min())
    return positives if by_label.all() else None


def rows_needed(plan: Plan, share: float) -> int:
    """The rows below which noise hides most of what a model could learn, to two digits.

    With `person` they are people, whose rows together weigh as one. Without noise it is 0.

    Args:
        plan: The plan of a training.
        share: The share of the rarest class.
    """
    fitted = _records_per_column(plan) * _columns(plan.data) / (share * (1 - share))
    rows = fitted / (1 - (plan.set_aside or 0))
    return math.ceil(float(f"{rows:.2g}"))


def _records_per_column(plan: Plan) -> float:
    """The constant times the noise of the release that trains, with all of its rounds pooled."""
    for stage in plan.stages:
        for release in stage.releases:
            if release.wishart:
                factor = RECORDS_PER_REGRESSION_NOISE if plan.data.range else RECORDS_PER_QOP_NOISE
                return factor * plan.sigma(release, "lifted_moments")
            if "gradient" in plan.spans(release):
                pooling = release.sample_rate * math.sqrt(stage.count - stage.spare)
                return RECORDS_PER_NOISE * plan.sigma(release, "gradient") / pooling
    raise ValueError("the plan trains no model")


def _columns(schema: Schema) -> float:
    """The largest squared norm of a row: 1 for the constant, and 1 for each plain column.

    Curves are left out, since they stay straight where they would be noise.
    """
    return _ARRAY_COLUMNS if schema.input else schema.radius**2 - len(schema.curves)
