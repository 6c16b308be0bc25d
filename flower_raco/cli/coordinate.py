"""`flower-raco coordinate`."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from flower_raco.cli import series
from flower_raco.cli.console import Changes, JobFile, progress_bar, show, tell
from flower_raco.cli.train import Out, Resume, tell_of_points
from flower_raco.errors import UserError, printable


def coordinate(
    job_file: JobFile,
    out: Out,
    superlink: Annotated[str, typer.Option(metavar="HOST:PORT", help="The SuperLink to use.")],
    command: series.Which = series.Command.train,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="That of the SuperLink or its authority.")
    ] = None,
    resume: Resume = False,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="S", help="Stop if a site is so many seconds late.")
    ] = 3600,
    patience: Annotated[
        float,
        typer.Option(min=0, metavar="S", help="Under min_sites, give up one that is so late."),
    ] = 300,
    bounds: series.Bounds = None,
    constraint: series.Moved = 1,
    tries: series.Tries = None,
    score: series.Score = "accuracy",
    changes: Changes = None,
) -> None:
    """Train on real sites through a SuperLink, and write the run on this machine."""
    from flower_raco.apps import coordinating
    from flower_raco.client.site_file import Serve
    from flower_raco.job.job import Job
    from flower_raco.report import text
    from flower_raco.report.folder import RunFolder
    from flower_raco.server.series import SeriesStrategy
    from flower_raco.server.strategies import strategy_for
    from flower_raco.server.waiting import Waiting

    Serve.checked({"superlink": superlink}, "the options")
    job = Job.load(job_file, changes or ())
    if job.federation.sites is None:
        raise UserError(
            f"{job_file}: real sites need [federation] with sites = [their names], or a count"
        )
    trials = series.series_of(job, command, bounds, constraint, tries, score)
    strategy = SeriesStrategy(trials) if trials else strategy_for(job)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with RunFolder.claimed(out, resume) as folder, _telling_the_log():
        try:
            with progress_bar("Training") as bar:
                waiting = Waiting(timeout, patience, bar.awaiting)
                run = coordinating.coordinate(
                    strategy, superlink, certificate, folder, waiting, bar
                )
        except BaseException:
            if folder.checkpoint.exists():
                tell("Stopped. The same command with --resume goes on at no new privacy cost.")
            raise
    show(text.summary(run.report))
    tell(f"The run is in {out}; open {out / 'report.html'}")
    if run.points:
        tell_of_points(out)


class _Teller(logging.Handler):
    """It prints above the progress bar, where `tell` would write into the bar's line."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


@contextmanager
def _telling_the_log() -> Iterator[None]:
    log, handler = logging.getLogger("flower_raco"), _Teller(logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
