"""The ServerApp that coordinates real sites."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flower_raco.core.base.errors import UserError
from flower_raco.job.job import Job, JobSource, as_job
from flower_raco.run.folder import RunFolder

if TYPE_CHECKING:
    from flower_raco.coordinator.coordinator import Coordinator


log = logging.getLogger("flower_raco")


USUAL_OUT = "~/flower-raco-runs/{run}"


def server_app(job: JobSource) -> ServerApp:
    """The ServerApp for a job. docs/flower.md lists its run config."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        with run_folder(context) as folder:
            loaded = as_job(job)
            loaded.federation.require_sites("the job")
            carry_out(coordinator_for(loaded, context), grid, context, folder)

    return app


def out_path(context: Context) -> Path:
    """The run's folder, from `out` in the run config.

    A relative path starts where the SuperLink was started. `{run}` stands for the run's id.
    """
    text = str(context.run_config.get("out", USUAL_OUT)).replace("{run}", str(context.run_id))
    return Path(text).expanduser().absolute()


@contextmanager
def run_folder(context: Context) -> Iterator[RunFolder]:
    """Claim the run's folder, and say what happens in Flower's log while it is in use."""
    log.setLevel(logging.INFO)
    log.handlers = list(logging.getLogger("flwr").handlers)
    out = out_path(context)
    try:
        with RunFolder.claimed(out, bool(context.run_config.get("resume"))) as folder:
            yield folder
    except UserError as error:
        log.error("%s", error)
        if RunFolder(out).checkpoint.exists():
            log.error("To go on at no new cost, add --run-config \"resume=true out='%s'\"", out)
        raise UserError(str(error)).with_traceback(None) from None


def coordinator_for(job: Job, context: Context) -> "Coordinator[Any]":
    """The job's strategy, or the coordinator of the query that the run config names."""
    # A site loads the whole app for every message, and must not pay for the server's imports.
    if query := str(context.run_config.get("query", "")):
        from flower_raco.queries.asking import Asking

        return Asking(query, job)
    from flower_raco.analyses.strategy import strategy_for

    return strategy_for(job)


def carry_out(
    coordinator: "Coordinator[Any]",
    grid: Grid,
    context: Context,
    folder: RunFolder,
    sites: Sequence[str] = (),
    seed: int | None = None,
) -> None:
    from flower_raco.coordinator.waiting import PATIENCE_SECONDS, Waiting

    def progress(done: int, rounds: int) -> None:
        if done % max(rounds // 60, 1) == 0:
            log.info("%d of %d rounds done", done, rounds)

    config = {"timeout": Waiting.timeout, "patience": PATIENCE_SECONDS, **context.run_config}
    waiting = Waiting(float(config["timeout"]), float(config["patience"]))
    run = coordinator.run(grid, waiting, folder, sites, seed, progress)
    log.info("\n%s\nThe run is in %s", run, folder.path)
