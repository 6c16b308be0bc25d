"""The coordinator's commands for training at real sites: `coordinate` and `app`."""

import logging
import signal
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from flower_raco.cli import arguments as arg
from flower_raco.cli.console import advising_to_resume, progress_bar, show, tell
from flower_raco.cli.task import Task
from flower_raco.core.base.errors import UserError, printable

app = typer.Typer()
PANEL = "Train at real sites"

_TIMEOUT = arg.option("S", "Stop after waiting this many seconds for a site.", min=0)
_PATIENCE = arg.option("S", "If min_sites is set, drop a site that is S seconds late.", min=0)
_SIMULATION = arg.option(None, "Target Flower's simulation, not real sites.", "--simulation")


@app.command("coordinate", rich_help_panel=PANEL)
def _coordinate(
    job_file: arg.JobFile,
    out: arg.Out,
    superlink: Annotated[str, arg.option("HOST:PORT", "The Flower SuperLink's address.")],
    certificate: arg.Certificate = None,
    timeout: Annotated[float, _TIMEOUT] = 3600,
    patience: Annotated[float, _PATIENCE] = 300,
    command: arg.Command = "train",
    bounds: arg.Bounds = None,
    constraint: arg.Constraint = 1,
    tries: arg.Tries = None,
    score: arg.Score = None,
    rows: arg.Rows = None,
    by: arg.By = None,
    k: arg.K = None,
    rank: arg.Rank = None,
    run: arg.Run = None,
    predictions: arg.Predictions = None,
    scores: arg.Scores = None,
    threshold: arg.Threshold = None,
    no_labels: arg.NoLabels = False,
    by_site: arg.BySite = False,
    changes: arg.Changes = None,
    start: arg.Start = None,
    resume: arg.Resume = False,
) -> None:
    """Run a job on real sites through a Flower SuperLink, and write the result on this machine."""
    from flower_raco.apps.coordinate import coordinate
    from flower_raco.coordinator.waiting import Waiting
    from flower_raco.core.site.site_file import Serve
    from flower_raco.core.spec.strata import NO_EARLIER_MODEL
    from flower_raco.run.folder import RunFolder

    task = Task(
        job_file,
        changes,
        command,
        bounds,
        constraint,
        tries,
        score,
        rows,
        by=by,
        k=k,
        rank=rank,
        run=run,
        predictions=predictions,
        scores=scores,
        threshold=threshold,
        no_labels=no_labels,
        by_site=by_site,
    )
    Serve.checked({"superlink": superlink}, "the options")
    job = task.load_job()
    job.federation.require_sites(job_file)
    coordinator = task.coordinator(job)
    if coordinator.job.needs_start:
        raise UserError(NO_EARLIER_MODEL)
    if start:
        coordinator.start_from(start)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log, handler = logging.getLogger("flower_raco"), _AboveTheBar(logging.WARNING)
    with RunFolder.claimed(out, resume) as folder, ExitStack() as stack:
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        with advising_to_resume(out, BaseException), progress_bar(task.activity) as bar:
            waiting = Waiting(timeout, patience, bar.show_waiting)
            outcome = coordinate(coordinator, superlink, certificate, folder, waiting, bar)
    show(outcome)
    task.tell_where(out)


class _AboveTheBar(logging.Handler):
    """A log handler that prints above the progress bar, which `console.tell` would garble."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


@app.command("app", rich_help_panel=PANEL)
def _app(
    job_file: arg.JobFile,
    out: Annotated[Path, arg.option("DIR", "A new folder for the app.")],
    simulation: Annotated[bool, _SIMULATION] = False,
    changes: arg.Changes = None,
) -> None:
    """Write a Flower app for the job, ready for `flwr run`.

    The app holds no data.
    """
    from flower_raco.apps.template import app_files, factory_source, write_app
    from flower_raco.job.job import Job
    from flower_raco.job.planning import make_plan

    job = Job.load(job_file, changes or ())
    if not simulation:
        job.federation.require_sites(job_file)
    make_plan(job, job.federation.count or 1)  # Refuse a job that could not run.
    name, network = out.resolve().name, job.model.family.uses_torch
    source = factory_source(job.model.factory)
    write_app(out, app_files(name, job.to_toml(), simulation=simulation, network=network) | source)
    if job.model.factory:
        needed = f"The app includes {min(source)}, whose imports" if source else job.model.factory
        tell(f"{needed} must be installed at the coordinator and at every site.")
    if simulation and not find_spec("ray"):
        tell('A simulation needs Ray first: pip install "flower-raco[simulation]"')
    tell(f"Wrote the app. Start it with: flwr run {out}")
