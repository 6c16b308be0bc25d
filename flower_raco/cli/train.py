"""`flower-raco train`."""

from pathlib import Path
from typing import Annotated

import typer

from flower_raco.cli.console import Changes, JobFile, progress_bar, show, tell
from flower_raco.errors import UserError


def train(
    job_file: JobFile,
    data: Annotated[list[Path], typer.Argument(help="One file for each site.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the run.")],
    split: Annotated[
        int | None, typer.Option(metavar="N", help="Deal one file out to N simulated sites.")
    ] = None,
    test: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Print exact figures on this file; they are not private."
        ),
    ] = None,
    held_out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Check privately on this file too; one for each DATA."),
    ] = None,
    ledger: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Charge the run to this ledger.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a stopped run.")] = False,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Make the run repeatable, and so not private.")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="D", help="Where to compute: auto, cpu, cuda or cuda:N.")
    ] = "auto",
    changes: Changes = None,
) -> None:
    """Train in this process. One file is centralized training; each further file is a site."""
    from flower_raco.job.job import Job
    from flower_raco.local.fit import fit
    from flower_raco.report import text
    from flower_raco.report.folder import RunFolder
    from flower_raco.report.run import labelled, measure

    job = Job.load(job_file, changes or ())
    if ledger and not ledger.exists():
        raise UserError(
            f"there is no ledger {ledger}; make one with `flower-raco site ledger --new`"
        )
    tested = [labelled(test, job)] if test else []
    try:
        with progress_bar("Training") as progress:
            run = fit(
                job,
                data,
                out=out,
                split=split,
                held_out=held_out or (),
                ledger=ledger,
                resume=resume,
                seed=seed,
                device=device,
                progress=progress,
            )
    except KeyboardInterrupt:
        if RunFolder(out).checkpoint.exists():
            tell("Stopped. The same command with --resume goes on at no new privacy cost.")
        raise
    show(text.summary(run.report))
    if tested:
        show("", text.evaluation(measure(run, tested), str(test)))
    tell(f"The run is in {out}; open {out / 'report.html'}")
