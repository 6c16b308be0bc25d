"""`flower-raco train`, `frontier` and `tune`: the commands that spend a budget."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from flower_raco.cli.console import Changes, Device, JobFile, progress_bar, show, tell
from flower_raco.cli.series import TRY, Bounds, Moved, Score, bounds_in, choices_in
from flower_raco.errors import UserError

Data = Annotated[list[Path], typer.Argument(help="One file for each site.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write the run.")]
Split = Annotated[
    int | None, typer.Option(metavar="N", help="Deal one file out to N simulated sites.")
]
Test = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Print exact figures on this file; they are not private."),
]
Ledger = Annotated[Path | None, typer.Option(metavar="FILE", help="Charge the run to this ledger.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with a stopped run.")]
Seed = Annotated[
    int | None, typer.Option(metavar="N", help="Make the run repeatable, and so not private.")
]


def train(
    job_file: JobFile,
    data: Data,
    out: Out,
    split: Split = None,
    test: Test = None,
    held_out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Check privately on this file too; one for each DATA."),
    ] = None,
    ledger: Ledger = None,
    resume: Resume = False,
    seed: Seed = None,
    device: Device = "auto",
    changes: Changes = None,
) -> None:
    """Train in this process. One file is centralized training; each further file is a site."""
    from flower_raco.local.fit import fit

    act = partial(fit, data=data, split=split, held_out=held_out or (), resume=resume)
    _spend(partial(act, seed=seed, device=device), job_file, changes, out, test, ledger)


def frontier(
    job_file: JobFile,
    data: Data,
    out: Out,
    bounds: Bounds = None,
    constraint: Moved = 1,
    split: Split = None,
    test: Test = None,
    ledger: Ledger = None,
    resume: Resume = False,
    seed: Seed = None,
    device: Device = "auto",
    changes: Changes = None,
) -> None:
    """Draw the accuracy that each bound costs. All the points share the job's one epsilon."""
    from flower_raco.local import series

    wanted = bounds_in(bounds)
    act = partial(series.frontier, data=data, bounds=wanted, constraint=constraint, split=split)
    _spend(
        partial(act, resume=resume, seed=seed, device=device), job_file, changes, out, test, ledger
    )
    tell_of_points(out)


def tell_of_points(out: Path) -> None:
    tell(f"The plot is {out / 'frontier.png'}, and each bound's model is in {out / 'points'}")


def tune(
    job_file: JobFile,
    data: Data,
    out: Out,
    tries: Annotated[list[str], TRY],
    score: Score = "accuracy",
    split: Split = None,
    test: Test = None,
    ledger: Ledger = None,
    resume: Resume = False,
    seed: Seed = None,
    device: Device = "auto",
    changes: Changes = None,
) -> None:
    """Pick among settings by private scores. The whole search shares the job's one epsilon."""
    from flower_raco.local import series

    act = partial(series.tune, data=data, choices=choices_in(tries), score=score, split=split)
    _spend(
        partial(act, resume=resume, seed=seed, device=device), job_file, changes, out, test, ledger
    )


def _spend(
    act: Callable[..., Any],
    job_file: Path,
    changes: list[str] | None,
    out: Path,
    test: Path | None,
    ledger: Path | None,
) -> None:
    from flower_raco.job.job import Job
    from flower_raco.report import text
    from flower_raco.report.evaluation import labelled
    from flower_raco.report.folder import RunFolder

    job = Job.load(job_file, changes or ())
    if ledger and not ledger.exists():
        raise UserError(
            f"there is no ledger {ledger}; make one with `flower-raco site ledger --new`"
        )
    tested = [labelled(test, job)] if test else []
    try:
        with progress_bar("Training") as progress:
            run = act(job, out=out, ledger=ledger, progress=progress)
    except KeyboardInterrupt:
        if RunFolder(out).checkpoint.exists():
            tell("Stopped. The same command with --resume goes on at no new privacy cost.")
        raise
    show(text.summary(run.report))
    if tested:
        show("", text.evaluation(run._measure(tested), str(test)))
    tell(f"The run is in {out}; open {out / 'report.html'}")
