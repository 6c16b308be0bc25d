"""`flower-raco audit`."""

from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco.cli.console import (
    AsJson,
    Changes,
    JobFile,
    flag,
    option,
    progress_bar,
    show,
    show_json,
)
from flower_raco.options import spelt_out

if TYPE_CHECKING:
    from flower_raco.audit.audit import Audit

_USUAL_SITES = 3


@spelt_out([flag("device")])
def audit(
    job_file: JobFile,
    query: Annotated[str | None, typer.Argument(help="A query to audit, such as describe.")] = None,
    sites: Annotated[
        int | None, option("N", "By default the job's sites, or three.", min=1)
    ] = None,
    changes: Changes = None,
    as_json: AsJson = False,
    **options: str,
) -> None:
    """Measure the job's epsilon on made-up records. Exits with 1 if it exceeds the claim."""
    from flower_raco.audit import audit as auditing
    from flower_raco.job.job import Job
    from flower_raco.queries.asking import Asking
    from flower_raco.report.text import plain, table

    job = Job.load(job_file, changes or ())
    asking = Asking(query, job) if query else None
    job, stages = (asking.job, asking.stages) if asking else (job, None)
    with progress_bar("Auditing") as progress:
        count = sites or job.federation.count or _USUAL_SITES
        found = auditing.audit(job, count, options["device"], progress=progress, stages=stages)
    if as_json:
        keys = "claimed_epsilon", "audited_epsilon", "runs"
        fault = {"fault_of_sides": found.fault_of_sides} if found.fault_of_sides else {}
        show_json({key: getattr(found, key) for key in keys} | fault)
    else:
        rows = ((m.planned.name, m.count, *(f"{x:.4g}" for x in m.figures)) for m in found.releases)
        verdict = "EXCEEDS" if found.audited_epsilon > found.claimed_epsilon else "is within"
        shapes = " and ".join(dict.fromkeys(m.planned.mechanism.title() for m in found.releases))
        claim = f"which {verdict} the claim of {found.claimed_epsilon:g}"
        style = "bold red" if found.is_exceeded else "bold"
        show(
            table(("Release", "Times", "Multiplier", "At most", "Sample rate", "At least"), rows),
            "",
            plain(f"Epsilon is at least {found.audited_epsilon:.4g}, {claim}.", style),
            *([plain(_of_sides(found), style)] if found.set_aside else []),
            f"This is a {shapes} trade-off estimate at {auditing.CONFIDENCE:.1%} confidence, from "
            f"{found.runs:,} rounds; sites: {count}, trust: {job.privacy.trust}. An audit can "
            "find a fault in the sites' code, but cannot prove that there is none, and it "
            "relies on the accountant.",
        )
    if found.is_exceeded:
        raise typer.Exit(1)


def _of_sides(found: "Audit") -> str:
    """What the audit found of a plan that sets people aside."""
    if found.fault_of_sides:
        return (
            f"The site FAILED to set people aside as planned: {found.fault_of_sides}. The claim "
            "rests on that, so the figure above charges every release to one person."
        )
    aside = ", ".join(each.planned.name for each in found.releases if each.planned.set_aside)
    return (
        "Each made-up person stayed on one side for a whole run, by a coin of their own. So the "
        f"figure above is that of the dearer side: the releases on those set aside ({aside}), or "
        "the others."
    )
