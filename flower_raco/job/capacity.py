"""What model and what bounds a job's budget and rows can carry, worked out without any data."""

import math

from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.optimism import fit_of
from flower_raco.constraints.resolution import Resolution, smallest_group
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.privacy.budget import check_aside, hits_noise, noise_of
from flower_raco.privacy.plan import Plan
from flower_raco.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.strategies.base import freedom_of
from flower_raco.strategies.qop import LiftedSettings
from flower_raco.strategies.raco.survey import FLOOR, largest_noise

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
    constraints = job.rows(plan.strata.sites, label_apart=plan.label_apart)

    def resolution(constraint: Rows) -> Resolution:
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
