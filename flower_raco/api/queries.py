"""`describe`, `synthesize` and `cluster`, which answer private queries in the calling process."""

from collections.abc import Sequence
from numbers import Integral
from os import PathLike
from typing import cast

from flower_raco.api.fit import in_process
from flower_raco.core.base.errors import UserError
from flower_raco.core.records.reading import Source
from flower_raco.job.job import JobSource, as_job
from flower_raco.options import MAX_ROWS, Options, Progress
from flower_raco.queries.asking import QueryCoordinator
from flower_raco.queries.cluster.clusters import Clusters
from flower_raco.queries.describe.description import Description
from flower_raco.queries.synthesize.synthesis import Synthesis


def describe(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    by: str | None = None,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    images: str | PathLike[str] | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Description:
    """Estimate each column's quantiles or category shares, at the cost of the job's epsilon.

    Use this to find each column's bounds (`min` and `max`) for data that you cannot see. The bounds
    that the job starts with may be far too wide.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        data: One table or site file, or a list with one for each site.
        by: Also describe each group, and measure how far each column differs between the groups.
            It is the label, a column with categories or bands, or "@site".
        out: A folder for the checkpoint and the answer.
        split: Split a single table over simulated sites, in one of the ways that `fit` takes.
        images: The folder that image paths are relative to. By default, each file's own folder.
        ledger: A file that tracks a lifetime privacy budget. The query is charged to it, and is
            refused if it would exceed that budget.
        resume: Continue the stopped query in `out`, at no extra privacy cost.
        seed: Makes the answer repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The answer. Its `table` has the estimates, and its `job` is the job with tight bounds.
        With `by`, it also has the tables `by_group` and `distances`, and the list `proxies`.

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the query.

    Examples:
        >>> from flower_raco import describe, load_adult
        >>> columns = {"age": {"min": 0, "max": 1000}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> answer = describe(job, load_adult()[0], seed=0)
        >>> answer.job.data.columns["age"].max < 100
        True

        Compare the ages of the two classes:

        >>> table = describe(job, load_adult()[0], by="income", seed=0).by_group
        >>> means = table[table["figure"] == "mean"]
        >>> dict(zip(means["group"], means["estimate"].round()))
        {'(all)': 39.0, '<=50K': 37.0, '>50K': 44.0}
    """
    query = QueryCoordinator("describe", as_job(job), by=by)
    options = Options(split, images, ledger, resume, seed, device, out, progress)
    return cast(Description, in_process(lambda _: query, query.job, data, options))


def synthesize(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    rows: int | None = None,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    images: str | PathLike[str] | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Synthesis:
    """Make a private synthetic table, at the cost of the job's epsilon.

    Using the table costs no more privacy, so you can try out jobs on it freely.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        data: One table or site file, or a list with one for each site.
        rows: The number of synthetic rows. By default, the private estimate of the row count.
        out: A folder for the checkpoint and the answer.
        split: Split a single table over simulated sites, in one of the ways that `fit` takes.
        images: The folder that image paths are relative to. By default, each file's own folder.
        ledger: A file that tracks a lifetime privacy budget. The query is charged to it, and is
            refused if it would exceed that budget.
        resume: Continue the stopped query in `out`, at no extra privacy cost.
        seed: Makes the answer repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The answer. Its `table` has the synthetic rows. It also has the features' estimated
        `covariance`, the standard deviation of that estimate's noise (`covariance_noise`), and the
        principal `components`.

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the query.

    Examples:
        >>> from flower_raco import load_adult, synthesize
        >>> columns = {"age": {"min": 17, "max": 90}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> synthesize(job, load_adult()[0], rows=500, seed=0).table.shape
        (500, 2)
    """
    if rows is not None and not (isinstance(rows, Integral) and 1 <= rows <= MAX_ROWS):
        raise UserError(f"rows must be an integer from 1 to {MAX_ROWS:,}")
    query = QueryCoordinator("synthesize", as_job(job), rows=rows)
    options = Options(split, images, ledger, resume, seed, device, out, progress)
    return cast(Synthesis, in_process(lambda _: query, query.job, data, options))


def cluster(
    job: JobSource,
    data: Source | Sequence[Source],
    *,
    k: int,
    rank: int | None = None,
    out: str | PathLike[str] | None = None,
    split: int | str | None = None,
    images: str | PathLike[str] | None = None,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Clusters:
    """Find clusters of the rows by the job's features, at the cost of the job's epsilon.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections.
        data: One table or site file, or a list with one for each site.
        k: The number of clusters, from 2 to 100.
        rank: Find subspaces with this many dimensions, from 1 to 20. By default, find centres, as
            k-means does.
        out: A folder for the table of clusters, their page, and the job that declares them.
        split: Split a single table over simulated sites, in one of the ways that `fit` takes.
        images: The folder that image paths are relative to. By default, each file's own folder.
        ledger: A file that tracks a lifetime privacy budget. The query is charged to it, and is
            refused if it would exceed that budget.
        resume: Continue the stopped query in `out`, at no extra privacy cost.
        seed: Makes the answer repeatable, and so not private.
        device: Where the sites compute: "auto", "cpu", "cuda" or "cuda:N".
        progress: A function that is called as `progress(finished_rounds, total_rounds)`.

    Returns:
        The clusters. Its `table` describes them, its `assign` labels rows, and its `job` has them
        as a group column.

    Raises:
        UserError: If the job, the data or an option is invalid, or the ledger refuses the query.

    Examples:
        >>> from flower_raco import cluster, load_adult
        >>> columns = {"age": {"min": 17, "max": 90}, "education_num": {"min": 1, "max": 16}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> found = cluster(job, load_adult()[0], k=3, seed=0)
        >>> found.table["cluster"].tolist(), list(found.job.data.columns)
        ([1, 2, 3], ['age', 'education_num', 'cluster'])
    """
    query = QueryCoordinator("cluster", as_job(job), k=k, rank=rank)
    options = Options(split, images, ledger, resume, seed, device, out, progress)
    return cast(Clusters, in_process(lambda _: query, query.job, data, options))
