"""`flower-raco audit`."""

import json
from typing import Annotated

import typer

from flower_raco.cli.console import AsJson, Changes, JobFile, flag, progress_bar, show
from flower_raco.options import spelt_out

_USUAL_SITES = 3


@spelt_out([flag("device")])
def audit(
    job_file: JobFile,
    sites: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default the job's sites, or three.")
    ] = None,
    changes: Changes = None,
    as_json: AsJson = False,
    **options: str,
) -> None:
    """Measure the job's epsilon on made-up records. Exits with 1 if it exceeds the claim."""
    from flower_raco.audit import audit as auditing
    from flower_raco.job.job import Job
    from flower_raco.report.text import plain, table

    job = Job.load(job_file, changes or ())
    with progress_bar("Auditing") as progress:
        count = sites or job.federation.count or _USUAL_SITES
        found = auditing.audit(job, count, options["device"], progress=progress)
    if as_json:
        keys = "claimed_epsilon", "audited_epsilon", "runs"
        typer.echo(json.dumps({key: getattr(found, key) for key in keys}, indent=2))
    else:
        rows = (
            (m.planned.name, m.count, *(f"{each:.4g}" for each in figures))
            for m in found.releases
            for figures in [
                (
                    m.planned.noise_multiplier,
                    m.noise_multiplier,
                    m.planned.sample_rate,
                    m.sample_rate,
                )
            ]
        )
        verdict = "EXCEEDS" if found.is_exceeded else "is within"
        shapes = " and ".join(dict.fromkeys(m.planned.mechanism.title() for m in found.releases))
        show(
            table(("Release", "Times", "Multiplier", "At most", "Sample rate", "At least"), rows),
            "",
            plain(
                f"Epsilon is at least {found.audited_epsilon:.4g}, which {verdict} the claim of "
                f"{found.claimed_epsilon:g}.",
                "bold red" if found.is_exceeded else "bold",
            ),
            f"This is a {shapes} trade-off estimate at {auditing.CONFIDENCE:.1%} confidence, from "
            f"{found.runs:,} rounds; sites: {count}, trust: {job.privacy.trust}. An audit can "
            "find a fault in the sites' code, but cannot prove that there is none, and it "
            "relies on the accountant.",
        )
    if found.is_exceeded:
        raise typer.Exit(1)
