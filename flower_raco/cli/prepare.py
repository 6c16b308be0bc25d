"""The commands to run before training on private data: `demo`, `init`, `plan` and `audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco.cli import arguments as arg
from flower_raco.cli.arguments import AsJson, Changes, Device, JobFile, argument, option
from flower_raco.cli.console import progress_bar, show, show_json, tell
from flower_raco.cli.task import Task

if TYPE_CHECKING:
    from flower_raco.audit.audit import Audit

app = typer.Typer()
_PANEL = "Prepare a job"
_DEMO_SITES, _AUDIT_SITES = 5, 3


@app.command("demo", rich_help_panel="Get started")
def _demo(
    out: Annotated[Path | None, option("DIR", "Save the constrained run in this folder.")] = None,
) -> None:
    """Train on UCI Adult over five simulated sites, with and without a fairness constraint."""
    from flower_raco import Job, Run, fit
    from flower_raco.data.adult import JOB, load_adult
    from flower_raco.report import text

    job, (training, test) = Job.load(JOB), load_adult()
    with progress_bar("With the constraint   ") as progress:
        fair = fit(job, training, split=_DEMO_SITES, out=out, progress=progress)
    with progress_bar("Without the constraint") as progress:
        free = fit(job.replace(constraints=()), training, split=_DEMO_SITES, progress=progress)

    def row(title: str, run: Run) -> tuple[str, ...]:
        # Evaluate under the constrained job, so that both runs report their parity gap.
        metrics = Run(job, run.parameters, run.report, run.history).evaluate(test)
        estimates = metrics["accuracy"]["estimate"], metrics["constraints"][0]["estimate"]
        spent = f"epsilon {run.report['epsilon']:g}, delta {run.report['delta']:g}"
        return title, *map(text.format_estimate, estimates), spent

    rows = row("No constraint", free), row(f"Gap at most {job.constraints[0].bound:g}", fair)
    (gap,) = fair.report["constraints"]
    show(
        "\nWho earns over 50K? UCI Adult (Becker and Kohavi, 1996), "
        f"over {_DEMO_SITES} simulated sites.\n",
        text.table(("", "Test accuracy", "Parity gap by sex", "Privacy spent"), rows),
        f"\nPrivate evaluation of the gap, for new records: {gap['verdict']} "
        f"({text.interval(gap['interval'])}).",
        "These are two runs on public data. On private data, each would spend its own budget.",
    )
    if out:
        tell(f"The constrained run is in {out}; open {out / 'report.html'}")


_POSITIVE = option("VALUE", "The positive class. All other values become the negative class.")
_DATE_FORMAT = option("FORMAT", "A format of dates, as in %d/%m/%Y. May be repeated.")
_GROUP = option("COL", "Suggest a fairness constraint on this column's groups. Bins numbers.")


@app.command("init", rich_help_panel=_PANEL)
def _init(
    data: Annotated[Path, argument("DATA", "A table like the one that you will train on.")],
    label: Annotated[str, option("COL", "The column to predict.")],
    positive: Annotated[str | None, _POSITIVE] = None,
    group: Annotated[list[str] | None, _GROUP] = None,
    drop: Annotated[list[str] | None, option("COL", "Leave this column out of the job.")] = None,
    encoding: Annotated[str, option("NAME", "A CSV file's encoding, such as cp1252.")] = "utf-8",
    date_format: Annotated[list[str] | None, _DATE_FORMAT] = None,
    decimal: Annotated[str | None, option("CHAR", "The decimal separator, if unclear.")] = None,
    thousands: Annotated[str | None, option("CHAR", "The thousands separator, if unclear.")] = None,
    header: Annotated[str | None, option("A,B,...", "Column names, if the file has none.")] = None,
) -> None:
    """Draft a job file from a table, and print it.

    The draft is read from private data, so check it against public knowledge before you use it.
    """
    from flower_raco.tools.draft import draft
    from flower_raco.tools.draft_file import WARNING

    names = [name.strip() for name in header.split(",")] if header else []
    given = data, label, positive, group or (), drop or (), encoding, date_format or ()
    drafted = draft(*given, decimal=decimal, thousands=thousands, header=names)
    typer.echo(drafted.to_toml().encode(), nl=False)
    for note in (*drafted.notes, f"warning: {WARNING}"):
        tell(note)


_POSITIVES = option("SHARE", "The expected share of the positive or rarest class, as in 0.01.")


@app.command("plan", rich_help_panel=_PANEL)
def _plan(
    job_file: JobFile,
    rows: Annotated[int | None, option("N", "A public estimate of the total rows.", min=1)] = None,
    positives: Annotated[float | None, _POSITIVES] = None,
    sites: Annotated[int | None, option("N", "How many sites will take part.", min=1)] = None,
    changes: Changes = None,
    as_json: AsJson = False,
) -> None:
    """Show which noisy statistics a job would release, and how many rows it needs.

    This reads no data, and spends no privacy budget.
    """
    from flower_raco.job.job import Job
    from flower_raco.tools.forecast import forecast, show_forecast

    job = Job.load(job_file, changes or ())
    result = forecast(job, sites or job.federation.count or 1, rows or job.data.rows, positives)
    if as_json:
        show_json(result.as_json())
    else:
        show(show_forecast(result))


@app.command("audit", rich_help_panel=_PANEL)
def _audit(
    job_file: JobFile,
    command: Annotated[str, argument("[TASK]", "train, validate or a query.")] = "train",
    sites: Annotated[int | None, option("N", "Number of sites, if not the job's.", min=1)] = None,
    by: arg.By = None,
    k: arg.K = None,
    rank: arg.Rank = None,
    run: arg.Run = None,
    predictions: arg.Predictions = None,
    scores: arg.Scores = None,
    threshold: arg.Threshold = None,
    no_labels: arg.NoLabels = False,
    by_site: arg.BySite = False,
    changes: Changes = None,
    as_json: AsJson = False,
    device: Device = "auto",
) -> None:
    """Test the job's privacy claim: measure a lower bound on epsilon with synthetic records.

    The exit status is 1 if the measured epsilon exceeds the job's claim. A job that does not give
    its number of sites is audited with three.
    """
    from flower_raco.audit.audit import audit

    task = Task(
        job_file,
        changes,
        command,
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
    job, stages = task.plan_inputs(task.load_job())
    count = sites or job.federation.count or _AUDIT_SITES
    with progress_bar("Auditing") as progress:
        result = audit(job, count, device, progress=progress, stages=stages)
    if as_json:
        keys = "claimed_epsilon", "audited_epsilon", "runs"
        fault = {"fault_of_sides": result.fault_of_sides} if result.fault_of_sides else {}
        show_json({key: getattr(result, key) for key in keys} | fault)
    else:
        _show_audit(result, f"sites: {count}, trust: {job.privacy.trust}")
    if result.is_exceeded:
        raise typer.Exit(1)


def _show_audit(result: "Audit", setting: str) -> None:
    """Print an audit's measurements, and whether they contradict the job's claimed epsilon.

    `setting` is the text that states the audit's number of sites and its trust mode.
    """
    from flower_raco.audit.audit import CONFIDENCE
    from flower_raco.report.text import plain, table

    rows = ((m.planned.name, m.count, *(f"{x:.4g}" for x in m.figures)) for m in result.releases)
    verdict = "EXCEEDS" if result.audited_epsilon > result.claimed_epsilon else "is within"
    claim = f"which {verdict} the claim of {result.claimed_epsilon:g}"
    lines = [f"Epsilon is at least {result.audited_epsilon:.4g}, {claim}."]
    if result.fault_of_sides:
        lines.append(
            f"The site FAILED to set people aside for evaluation: {result.fault_of_sides}. The "
            "claim relies on that split, so this epsilon charges every release to the same person."
        )
    elif result.set_aside:
        names = ", ".join(m.planned.name for m in result.releases if m.planned.set_aside)
        lines.append(
            "Each synthetic person was assigned at random to training or evaluation for a whole "
            f"run. So this epsilon is the larger of two: that of the evaluation split ({names}) "
            "and that of the training split."
        )
    mechanisms = " and ".join(dict.fromkeys(m.planned.mechanism.title() for m in result.releases))
    show(
        table(("Release", "Times", "Multiplier", "At most", "Sample rate", "At least"), rows),
        "",
        plain("\n".join(lines), "bold red" if result.is_exceeded else "bold"),
        f"This is a {mechanisms} trade-off estimate at {CONFIDENCE:.1%} confidence, from "
        f"{result.runs:,} rounds; {setting}. An audit can find a fault in the sites' code, but "
        "cannot prove that there is none, and it relies on the privacy accountant.",
    )
