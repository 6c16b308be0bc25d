"""`flower-raco plan`."""

from typing import Annotated

from flower_raco.cli.console import AsJson, Changes, JobFile, option, show, show_json


def plan(
    job_file: JobFile,
    rows: Annotated[int | None, option("N", "A public estimate of all sites' rows.", min=1)] = None,
    positives: Annotated[
        float | None,
        option("SHARE", "The expected share of positives, or of the rarest class, as in 0.01."),
    ] = None,
    sites: Annotated[int | None, option("N", "How many sites will take part.", min=1)] = None,
    changes: Changes = None,
    as_json: AsJson = False,
) -> None:
    """Show what a job would release and how many rows it needs. No data is read or spent."""
    from flower_raco.job.job import Job
    from flower_raco.tools.forecast import forecast, show_forecast

    job = Job.load(job_file, changes or ())
    found = forecast(job, sites or job.federation.count or 1, rows or job.data.rows, positives)
    if as_json:
        show_json(found.as_json())
    else:
        show(show_forecast(found))
