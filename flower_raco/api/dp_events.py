"""`dp_events`, which gives a plan's releases to dp-accounting, so that anyone can check epsilon."""

from os import PathLike
from pathlib import Path

from dp_accounting import dp_event

from flower_raco import upgrade
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.mechanisms import Gaussian, Laplace
from flower_raco.job.job import Federation, JobSource, as_job
from flower_raco.job.planning import make_plan
from flower_raco.queries.base import Answer
from flower_raco.report.guarantee import Guarantee, ReleaseTerms, guarantee_of
from flower_raco.run.folder import REPORT
from flower_raco.run.run import Run
from flower_raco.run.stored import read_any_report
from flower_raco.run.validation import Validation
from flower_raco.strategies.qop.settings import PerturbationSettings

_EVENTS = {Gaussian.name: dp_event.GaussianDpEvent, Laplace.name: dp_event.LaplaceDpEvent}
_NONE_FOR_QOP = (
    "qop has no DpEvent, since dp-accounting does not know Wishart noise. The report's `releases` "
    "give that noise's scale and degrees of freedom"
)


def dp_events(
    source: JobSource | Run | Validation | Answer, *, sites: int | None = None
) -> dict[str, dp_event.DpEvent]:
    """Return a plan's releases as dp-accounting's events, from which to recompute its epsilon.

    The events are for adding or removing one record, or one person if the job has `person`. They
    hold the plan's own releases, without any description or earlier run that it builds on.

    Args:
        source: A job, as `fit` takes it, for the plan of its training. Or the result or the folder
            of a training run, a validation or a query, for the plan that it followed.
        sites: For a job, the number of sites, if `federation.sites` does not give it. The default
            is 1. A job with `min_sites` needs it, since its spare rounds count towards epsilon.

    Returns:
        One event under "training". If the plan holds people out at random, a second one under
        "evaluation" covers those. Nobody is in both, so the plan's epsilon is the larger of the
        two. A run with a seed or without noise gives a `NonPrivateDpEvent`.

    Raises:
        UserError: If the source is invalid, or its strategy is QOP.

    Examples:
        >>> from dp_accounting.pld import PLDAccountant
        >>> from flower_raco import dp_events
        >>> columns = {"age": {"min": 17, "max": 90}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> event = dp_events(job)["training"]
        >>> round(PLDAccountant().compose(event).get_epsilon(1e-5), 2)
        1.0
    """
    guarantee = _guarantee_in(source, sites)
    if not guarantee.private or guarantee.epsilon is None:
        return {"training": dp_event.NonPrivateDpEvent()}
    return {
        split: dp_event.ComposedDpEvent([_event_of(release) for release in releases])
        for split, releases in guarantee.releases_by_split.items()
    }


def _guarantee_in(source: JobSource | Run | Validation | Answer, sites: int | None) -> Guarantee:
    """Return the guarantee in a result's report, or that of a job's plan."""
    if isinstance(source, Run | Validation | Answer):
        return Guarantee.checked(upgrade.report(source.report), "the report")
    if isinstance(source, str | PathLike) and Path(source).is_dir():
        report = upgrade.report(read_any_report(Path(source)))
        return Guarantee.checked(report, Path(source, REPORT))
    job = as_job(source)
    if isinstance(job.strategy, PerturbationSettings):
        raise UserError(_NONE_FOR_QOP)
    count = Federation.checked({"sites": sites}, "dp_events").count or job.federation.count
    if job.federation.min_sites and not count:
        raise UserError("the job has min_sites, so its plan depends on `sites`; give their number")
    return guarantee_of(make_plan(job, count or 1))


def _event_of(release: ReleaseTerms) -> dp_event.DpEvent:
    """Return the event of all the rounds that make one release."""
    if release.mechanism not in _EVENTS:
        raise UserError(_NONE_FOR_QOP)
    event = _EVENTS[release.mechanism](release.noise_multiplier)
    if release.sample_rate < 1:
        event = dp_event.PoissonSampledDpEvent(release.sample_rate, event)
    return dp_event.SelfComposedDpEvent(event, release.count)
