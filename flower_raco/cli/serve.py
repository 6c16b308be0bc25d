"""The commands of an operator whose site runs only its own code: approve, approvals and serve."""

import signal
import sys
from typing import Annotated, Any

import typer

from flower_raco.cli.console import AsJson, option, show, show_json, tell
from flower_raco.cli.site import SITE_FILE, SitePath, Sites, show_cost, show_remarks
from flower_raco.cli.task import WORDS, Task
from flower_raco.core.base.errors import UserError
from flower_raco.options import spelt_out

_OF_ROWS = (
    "warning: a training on these rows may be worthless. That does not stop the approval, since "
    "the coordinator could then learn of one record by whether you take part. If the file is at "
    "fault, mend it and approve again."
)


@spelt_out(WORDS.values())
def approve(
    runs: Annotated[int, option("N", "Each run is charged.", min=1)] = 1,
    sites: Sites = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask at a terminal.")] = False,
    site: SitePath = SITE_FILE,
    **given: Any,
) -> None:
    """Show what a job asks, check the data, and let `site serve` take part. Nothing is spent."""
    from flower_raco.core.site.approvals import Approvals
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools import proposal
    from flower_raco.tools.site_review import Review

    file, task = SiteFile.load(site), Task(**given)
    coordinator = task.coordinator(task.job(file.embedder(may_download=True)))
    review = Review(file, job := coordinator.job, sites, coordinator.stages)
    pins = {name: pin.serving is not None for name, pin in file.peers.items()}
    show(proposal.show_proposal(job, review.plan, review.model, pins, file.name))
    refused, asks = UserError(f"{task.job_file} is not approved"), sys.stdin.isatty() and not yes
    if show_remarks(review.of_rules(to_serve=True)):
        raise refused
    show_cost(review, runs)
    deadlines = review.deadlines()
    slowest, times = max(deadlines.rounds.values()), "one run" if runs == 1 else f"{runs} runs"
    show(f"A round will take up to {slowest:.1f} s, as for {file.serve.max_rows:,} rows.")
    kept = Approvals(file.serve.approvals)
    for earlier in kept.replaced_by(review.plan):
        show(f"This replaces approval {earlier.name}. Its unused runs ({earlier.runs_left}) end.")
    for earlier in kept.outlasting(review.plan, task.as_typed()):
        why = "an unfinished training" if earlier.unfinished else "another plan"
        show(
            f"Approval {earlier.name} keeps its earlier rows in use, for {why}. To end that, run "
            f"`flower-raco site approvals --withdraw {earlier.name}`."
        )
    if asks and not typer.confirm(f"Approve it for {times}?", err=True):
        raise refused
    problems = show_remarks(review.of_data(to_serve=True))
    if not all(problem.is_of_rows for problem in problems):
        raise refused
    if problems:
        tell(_OF_ROWS)
        if asks and not typer.confirm("Approve it with the rows as they are?", True, err=True):
            raise refused
    approval = review.approve(task.as_typed(), runs, deadlines)
    tell(f"Approved plan {review.plan.label} for {times}, as approval {approval.name}.")


def approvals(
    withdraw: Annotated[
        str | None, option("NAME", "Delete one with its snapshot, and end its training.")
    ] = None,
    site: SitePath = SITE_FILE,
    as_json: AsJson = False,
) -> None:
    """List what has been approved and how much of it is used, or withdraw an approval."""
    from flower_raco.core.site.approvals import Approvals
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.report.text import table

    kept = Approvals(SiteFile.load(site).serve.approvals)
    if withdraw is not None:
        kept.withdraw(withdraw)
        tell(f"Withdrew {withdraw}. What a training under it was charged stays spent.")
        return
    found = [approval.summary for approval in kept.all()]
    if as_json:
        show_json(found)
    elif found:
        titles = [key.replace("_", " ").capitalize() for key in found[0]]
        show(table(titles, (list(each.values()) for each in found)))
    else:
        tell("Nothing is approved.")


def serve(site: SitePath = SITE_FILE) -> None:
    """Join the SuperLink and answer approved plans, until stopped. No app is fetched or run."""
    from flower_raco.transport import node

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    node.serve(site)
