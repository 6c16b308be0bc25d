"""The ServerApp for real sites, and the steps that it shares with the simulation's ServerApp."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flower_raco.core.base.errors import UserError
from flower_raco.run.folder import RunFolder

# A site loads the whole app for every message, so the functions import what only the server needs.
if TYPE_CHECKING:
    from flower_raco.coordinator.coordinator import Coordinator
    from flower_raco.job.job import Job, JobSource


log = logging.getLogger("flower_raco")

_KEYS_OF_TASKS = {
    "describe": ("by",),
    "cluster": ("k", "rank"),
    "validate": ("run", "predictions", "scores", "threshold", "no-labels"),
}
"""The keys of the run config that belong to one value of its `query`."""


def server_app(job: "JobSource") -> ServerApp:
    """Make the Flower ServerApp that runs a job on real sites.

    The app reads these keys of Flower's run config: `out` (the run's folder), `query` (a query to
    answer, or "validate", in place of training), `resume` (continue a stopped run), `timeout` (the
    most seconds to wait for a site) and `patience` (the seconds after which a late site is dropped,
    if the job sets `federation.min_sites`). The keys `by`, `k`, `rank`, `run`, `predictions`,
    `scores`, `threshold` and `no-labels` are the flags of `describe`, `cluster` and `validate`.

    Args:
        job: A `Job`, the path of a job file, or a dict with a job file's TOML sections. It must
            give `federation.sites`. The job is read and checked when the app runs.

    Returns:
        The app, to name as `serverapp` in a Flower project's pyproject.toml.

    Examples:
        In the module that pyproject.toml names:

        >>> from flower_raco import client_app, server_app
        >>> server = server_app("/path/to/job.toml")
        >>> client = client_app()
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        from flower_raco.job.job import as_job

        with run_folder(context) as folder:
            loaded = as_job(job)
            loaded.federation.require_sites("the job")
            run_coordinator(coordinator_for(loaded, context), grid, context, folder)

    return app


def out_path(context: Context) -> Path:
    """Return the run's folder, from `out` in the run config.

    A relative path starts from the folder in which the SuperLink was started. `{run}` stands for
    the id of the Flower run.

    Args:
        context: The Flower context that holds the run config.
    """
    pattern = str(context.run_config.get("out", "~/flower-raco-runs/{run}"))
    return Path(pattern.replace("{run}", str(context.run_id))).expanduser().absolute()


@contextmanager
def run_folder(context: Context) -> Iterator[RunFolder]:
    """Lock the run's folder for a `with` block, and send this package's logging to Flower's log.

    Args:
        context: The Flower context, whose run config gives `out` and `resume`.

    Yields:
        The locked folder.

    Raises:
        UserError: If the folder cannot be used for this run, or the block raises a `UserError`. The
            error is logged, with advice on resuming if there is a checkpoint.
    """
    log.setLevel(logging.INFO)
    log.handlers = list(logging.getLogger("flwr").handlers)
    out = out_path(context)
    try:
        with RunFolder.claimed(out, bool(context.run_config.get("resume"))) as folder:
            yield folder
    except UserError as error:
        log.error("%s", error)
        if RunFolder(out).checkpoint.exists():
            log.error("To resume at no extra cost, add --run-config \"resume=true out='%s'\"", out)
        raise UserError(str(error)).with_traceback(None) from None


def coordinator_for(job: "Job", context: Context) -> "Coordinator[Any]":
    """Return the coordinator that trains the job, or that does what the run config's `query` says.

    Args:
        job: The job to run.
        context: The Flower context that holds the run config.

    Raises:
        UserError: If the run config is invalid, or has a key of another task.
    """
    config: dict[str, Any] = {key: each for key, each in context.run_config.items() if each != ""}
    query = str(config.get("query", ""))
    for task, keys in _KEYS_OF_TASKS.items():
        given = [key for key in keys if config.get(key, False) is not False]
        if given and task != query:
            raise UserError(f"`{given[0]}` in the run config needs query='{task}'")
    if query == "validate":
        from flower_raco.analyses.validated_model import ValidatedModel
        from flower_raco.analyses.validation import Validator

        run = Path(str(config["run"])).expanduser() if "run" in config else None
        scores = str(config["scores"]).split(",") if "scores" in config else None
        model = ValidatedModel.of(run, config.get("predictions"), scores, config.get("threshold"))
        return Validator(job, model, labelled=not config.get("no-labels"))
    if query:
        from flower_raco.queries.asking import QueryCoordinator

        by = str(config["by"]) if "by" in config else None
        return QueryCoordinator(query, job, by=by, k=config.get("k"), rank=config.get("rank"))
    from flower_raco.analyses.strategy import strategy_for

    return strategy_for(job)


def run_coordinator(
    coordinator: "Coordinator[Any]",
    grid: Grid,
    context: Context,
    folder: RunFolder,
    sites: Sequence[str] = (),
    seed: int | None = None,
) -> None:
    """Carry out a training run or query in a ServerApp, and log the progress and the result.

    Args:
        coordinator: The training run or query to carry out.
        grid: Flower's connection to the sites.
        context: The Flower context, whose run config may give `timeout` and `patience`.
        folder: The folder for the checkpoint and the result, already locked for this run.
        sites: The sites' names, in place of those in the job.
        seed: Fixes the noise that the server adds, so the run is not private.
    """
    from flower_raco.coordinator.waiting import PATIENCE_SECONDS, Waiting

    def progress(done: int, rounds: int) -> None:
        if done % max(rounds // 60, 1) == 0:
            log.info("%d of %d rounds done", done, rounds)

    config = {"timeout": Waiting.timeout, "patience": PATIENCE_SECONDS, **context.run_config}
    waiting = Waiting(float(config["timeout"]), float(config["patience"]))
    run = coordinator.run(grid, waiting, folder, sites, seed, progress)
    log.info("\n%s\nThe run is in %s", run, folder.path)
