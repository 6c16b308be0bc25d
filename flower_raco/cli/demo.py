"""`flower-raco demo`."""

from pathlib import Path
from typing import Annotated

from flower_raco.cli.console import option, progress_bar, show, tell

_SITES = 5


def demo(
    out: Annotated[
        Path | None, option("DIR", "Keep the constrained run, its job and its report here.")
    ] = None,
) -> None:
    """Train on UCI Adult over five simulated sites, with and without a fairness constraint."""
    from flower_raco.api.fit import fit
    from flower_raco.data.adult import JOB, load_adult
    from flower_raco.job.job import Job
    from flower_raco.report import text
    from flower_raco.run.run import Run

    job, (training, test) = Job.load(JOB), load_adult()
    bound = job.constraints[0].bound
    with progress_bar("With the constraint   ") as progress:
        fair = fit(job, training, split=_SITES, out=out, progress=progress)
    with progress_bar("Without the constraint") as progress:
        free = fit(job.replace(constraints=()), training, split=_SITES, progress=progress)

    def row(title: str, run: Run) -> tuple[str, ...]:
        found = Run(job, run.parameters, run.report, run.history).evaluate(test)
        figures = found["accuracy"]["estimate"], found["constraints"][0]["estimate"]
        spent = f"epsilon {run.report['epsilon']:g}, delta {run.report['delta']:g}"
        return title, *map(text.figure, figures), spent

    (check,) = fair.report["constraints"]
    show(
        "",
        f"Who earns over 50K? UCI Adult (Becker and Kohavi, 1996), over {_SITES} simulated sites.",
        "",
        text.table(
            ("", "Test accuracy", "Parity gap by sex", "Privacy spent"),
            [row("No constraint", free), row(f"Gap at most {bound:g}", fair)],
        ),
        "",
        f"Private check of the gap, for new records: {check['verdict']} "
        f"({text.interval(check['interval'])}).",
        "These are two runs on public data. On private data, each would spend its own budget.",
    )
    if out:
        tell(f"The constrained run is in {out}; open {out / 'report.html'}")
