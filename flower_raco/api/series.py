"""`frontier` and `tune` as functions, which run in this process."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from flower_raco.analyses import trials
from flower_raco.analyses.series import SeriesStrategy
from flower_raco.api.fit import in_process
from flower_raco.core.records.reading import Source
from flower_raco.job.job import JobSource
from flower_raco.options import KEYWORDS, Options, spelt_out
from flower_raco.run.run import Run


@spelt_out(KEYWORDS)
def frontier(
    job: JobSource,
    data: Source | Sequence[Source],
    bounds: Sequence[float] = (),
    *,
    constraint: int = 1,
    **options: Unpack[Options],
) -> Run:
    """Train without one constraint, and then under each of its bounds, from loose to tight.

    The result is the run nearest to the job's own bound. Its `points` are all the runs, by bound,
    and its report has their figures under "frontier". `options` are those of `fit`.

    All the trials are in one plan, so together they cost the job's epsilon.
    """
    return in_process(
        lambda job: SeriesStrategy(trials.frontier_trials(job, bounds, constraint)),
        job,
        data,
        options,
    )


@spelt_out(KEYWORDS)
def tune(
    job: JobSource,
    data: Source | Sequence[Source],
    choices: Mapping[str, Sequence[Any]],
    *,
    score: str = "accuracy",
    **options: Unpack[Options],
) -> Run:
    """Try each combination of choices, such as `{"strategy.learning_rate": [1, 3, 10]}`.

    The result is the best run, whose report lists all under "search". `score` is "accuracy",
    "mean-class" or "worst-class". `options` are those of `fit`.

    All the trials are in one plan, so together they cost the job's epsilon.
    """
    return in_process(
        lambda job: SeriesStrategy(trials.search_trials(job, choices, score)), job, data, options
    )
