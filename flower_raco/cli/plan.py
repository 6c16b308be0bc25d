"""`flower-raco plan`."""

import json
from typing import Annotated

import typer

from flower_raco.cli.console import AsJson, Changes, JobFile, show


def plan(
    job_file: JobFile,
    rows: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A public estimate of all sites' rows.")
    ] = None,
    sites: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many sites will take part.")
    ] = None,
    changes: Changes = None,
    as_json: AsJson = False,
) -> None:
    """Show what a job would release and what it can resolve. No data is read or spent."""
    from flower_raco.job.job import Job
    from flower_raco.report.forecast import describe, forecast

    job = Job.load(job_file, changes or ())
    found = forecast(job, sites or job.federation.count or 1, rows or job.data.rows)
    if as_json:
        typer.echo(json.dumps(found.as_json(), indent=2))
    else:
        show(describe(found))
