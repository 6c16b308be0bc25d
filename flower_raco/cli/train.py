"""The commands that spend privacy budget on this machine: training, validating and querying."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from flower_raco.cli import arguments as arg
from flower_raco.cli.console import advising_to_resume, progress_bar, show
from flower_raco.cli.task import Task
from flower_raco.core.base.errors import UserError
from flower_raco.options import Options

app = typer.Typer()
_TRAIN, _QUERY = "Train on this machine", "Explore data privately"
_VALIDATE = "Check any model privately"
_HELD_OUT = arg.option("FILE", "Also evaluate privately on this file. Give one for each DATA.")


@app.command("train", rich_help_panel=_TRAIN)
def _train(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    changes: arg.Changes = None,
    test: arg.Test = None,
    held_out: Annotated[list[Path] | None, _HELD_OUT] = None,
    by_site: arg.BySite = False,
    start: arg.Start = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Train a private model, at the cost of the job's epsilon.

    Each file is one simulated site, so a single file gives centralised training. A site file
    (site.toml) stands for its table, with its own column names and spellings. That site's ledger,
    keys and approvals are not used.
    """
    options = Options(split, images, ledger, resume, seed, device, held_out=held_out or ())
    _run(Task(job_file, changes, by_site=by_site), data, out, replace(options, start=start), test)


@app.command("frontier", rich_help_panel=_TRAIN)
def _frontier(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    bounds: arg.Bounds = None,
    constraint: arg.Constraint = 1,
    changes: arg.Changes = None,
    test: arg.Test = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Train a model for each of several values of a constraint's bound, and plot the accuracy.

    All the models together cost the job's epsilon.
    """
    task = Task(job_file, changes, "frontier", bounds, constraint)
    _run(task, data, out, Options(split, images, ledger, resume, seed, device), test)


@app.command("tune", rich_help_panel=_TRAIN)
def _tune(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    tries: arg.Tries = None,
    score: arg.Score = None,
    changes: arg.Changes = None,
    test: arg.Test = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Train with several settings, and keep the model with the best privately estimated score.

    The whole search costs the job's epsilon.
    """
    task = Task(job_file, changes, "tune", tries=tries, score=score)
    _run(task, data, out, Options(split, images, ledger, resume, seed, device), test)


@app.command("validate", rich_help_panel=_VALIDATE)
def _validate(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    run: arg.Run = None,
    predictions: arg.Predictions = None,
    scores: arg.Scores = None,
    threshold: arg.Threshold = None,
    no_labels: arg.NoLabels = False,
    by_site: arg.BySite = False,
    changes: arg.Changes = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Measure a fixed model against the job's constraints, at the cost of the job's epsilon.

    The model is a --run, or any other model's --scores or --predictions. It must not have been
    fitted on these records. With --run, the report also shows drift since the training.
    """
    task = Task(
        job_file,
        changes,
        "validate",
        run=run,
        predictions=predictions,
        scores=scores,
        threshold=threshold,
        no_labels=no_labels,
        by_site=by_site,
    )
    _run(task, data, out, Options(split, images, ledger, resume, seed, device))


def add_query(name: str, summary: str) -> None:
    """Register the command for a private query that needs no extra flags.

    Args:
        name: The query's key in `QUERIES`, which becomes the command's name.
        summary: One sentence for `--help`.
    """

    @app.command(name, help=f"{summary}\n\nThis costs the job's epsilon.", rich_help_panel=_QUERY)
    def query(
        job_file: arg.JobFile,
        data: arg.Data,
        out: arg.Out,
        changes: arg.Changes = None,
        split: arg.Split = None,
        images: arg.Images = None,
        ledger: arg.Ledger = None,
        resume: arg.Resume = False,
        seed: arg.Seed = None,
        device: arg.Device = "auto",
    ) -> None:
        task = Task(job_file, changes, name)
        _run(task, data, out, Options(split, images, ledger, resume, seed, device))


@app.command("describe", rich_help_panel=_QUERY)
def _describe(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    by: arg.By = None,
    changes: arg.Changes = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Estimate quantiles, shares and group sizes, and tighten column bounds.

    With --by, compare the groups of one column instead. This costs the job's epsilon.
    """
    task = Task(job_file, changes, "describe", by=by)
    _run(task, data, out, Options(split, images, ledger, resume, seed, device))


@app.command("synthesize", rich_help_panel=_QUERY)
def _synthesize(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    rows: arg.Rows = None,
    changes: arg.Changes = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Write a private synthetic table, on which you can try out jobs.

    This costs the job's epsilon. Using the table costs nothing more.
    """
    task = Task(job_file, changes, "synthesize", rows=rows)
    _run(task, data, out, Options(split, images, ledger, resume, seed, device))


@app.command("cluster", rich_help_panel=_QUERY)
def _cluster(
    job_file: arg.JobFile,
    data: arg.Data,
    out: arg.Out,
    k: arg.K = None,
    rank: arg.Rank = None,
    changes: arg.Changes = None,
    split: arg.Split = None,
    images: arg.Images = None,
    ledger: arg.Ledger = None,
    resume: arg.Resume = False,
    seed: arg.Seed = None,
    device: arg.Device = "auto",
) -> None:
    """Find segments of the records, which a job can then use as groups.

    Rows are compared by the job's features, and need a valid label. This costs the job's epsilon.
    """
    task = Task(job_file, changes, "cluster", k=k, rank=rank)
    _run(task, data, out, Options(split, images, ledger, resume, seed, device))


def _run(task: Task, data: list[Path], out: Path, options: Options, test: arg.Test = None) -> None:
    """Run a task on simulated sites, write its result to `out`, and print a summary."""
    from flower_raco.api.fit import in_process
    from flower_raco.api.validation import validate_in_process
    from flower_raco.report import text
    from flower_raco.run.scoring import read_labelled
    from flower_raco.simulation.site_tables import as_test_table

    job = task.load_job()
    if options.ledger and not Path(options.ledger).exists():
        advice = "make one with `flower-raco site ledger --new`"
        raise UserError(f"there is no ledger {options.ledger}; {advice}")
    # Read the test file first, so that a mistake in it is found before any budget is spent.
    tested = [as_test_table(test, data)] if test else []
    test_records = [read_labelled(each, job, options.images, options.device) for each in tested]
    with advising_to_resume(out, KeyboardInterrupt), progress_bar(task.activity) as bar:
        options = replace(options, out=out, progress=bar)
        outcome: Any
        if task.command == "validate":
            labels = False if task.no_labels else None
            outcome = validate_in_process(job, task.validated_model(), data, options, labels)
        elif task.is_query:
            query = task.coordinator(job)
            outcome = in_process(lambda _: query, query.job, data, options)
        else:
            outcome = in_process(task.coordinator, job, data, options)
    show(outcome)
    if test:
        show("", text.evaluation(outcome.measure_records(test_records), str(tested[0])))
    task.tell_where(out)
