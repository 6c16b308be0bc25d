"""`flower-raco coordinate`."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from flower_raco.cli.console import flag, option, progress_bar, show
from flower_raco.cli.site import Certificate
from flower_raco.cli.task import WORDS, Task
from flower_raco.cli.train import Out, resumable, tell_where
from flower_raco.core.base.errors import UserError, printable
from flower_raco.options import spelt_out


@spelt_out([*WORDS.values(), flag("start"), flag("resume")])
def coordinate(
    out: Out,
    superlink: Annotated[str, option("HOST:PORT", "The SuperLink to use.")],
    certificate: Certificate = None,
    timeout: Annotated[float, option("S", "Stop if a site is so many seconds late.", min=0)] = 3600,
    patience: Annotated[
        float, option("S", "Under min_sites, give up one that is so late.", min=0)
    ] = 300,
    **given: Any,
) -> None:
    """Train on real sites through a SuperLink, and write the run on this machine."""
    from flower_raco.apps import coordinate
    from flower_raco.coordinator.waiting import Waiting
    from flower_raco.core.site.site_file import Serve
    from flower_raco.core.spec.strata import NO_EARLIER_MODEL
    from flower_raco.run.folder import RunFolder

    resume, start = bool(given.pop("resume")), given.pop("start")
    task = Task(**given)
    Serve.checked({"superlink": superlink}, "the options")
    job = task.job()
    job.federation.require_sites(task.job_file)
    coordinator = task.coordinator(job)
    if coordinator.job.needs_start:
        raise UserError(NO_EARLIER_MODEL)
    if start:
        coordinator.start_from(start)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        RunFolder.claimed(out, resume) as folder,
        _telling_the_log(),
        resumable(out, BaseException),
        progress_bar(task.doing) as bar,
    ):
        waiting = Waiting(timeout, patience, bar.awaiting)
        outcome = coordinate.coordinate(coordinator, superlink, certificate, folder, waiting, bar)
    show(outcome)
    tell_where(task, out)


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
