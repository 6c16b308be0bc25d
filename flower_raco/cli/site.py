"""`flower-raco site ...`: the commands for the person who runs a real site.

Only `serve` sends anything to the coordinator. The other commands work on the site's own files.
"""

import signal
import sys
from collections.abc import Iterable
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco.cli import arguments as arg
from flower_raco.cli.arguments import argument, option
from flower_raco.cli.console import show, show_json, tell
from flower_raco.cli.task import Task
from flower_raco.core.base.errors import UserError

if TYPE_CHECKING:
    from flower_raco.tools.site_review import Remark, Review

app = typer.Typer(no_args_is_help=True, help="Set up and run a real site, and see its budget.")
_SET_UP, _TAKE_PART, _SITE_FILE = "Set up a site", "Take part in runs", Path("site.toml")


class _Rule(StrEnum):
    """How a site's ledger (its record of the privacy budget spent) adds up the costs of runs."""

    sum = "sum"
    gaussian = "gaussian"


SitePath = Annotated[Path, option("FILE", "The site file.", "--site")]
Delta = Annotated[float, option("D", "The delta of the lifetime privacy budget.")]
Rule = Annotated[_Rule, option(None, "How costs add up. gaussian is tighter; full batches only.")]
_EPSILON = option("E", "The epsilon of the lifetime privacy budget.")
_LOADER = option("MODULE:FUNCTION", "The site's own function for reading its data.")
_MAX_ROWS = option("N", "A public upper limit on the site's rows. Default: 100,000.")


@app.command("init", rich_help_panel=_SET_UP)
def _init(
    name: Annotated[str, option("TEXT", "The site's name, as jobs list it.")],
    data: Annotated[Path, option("FILE", "The site's table.")],
    epsilon: Annotated[float, _EPSILON],
    delta: Delta = 1e-4,
    held_out: Annotated[Path | None, option("FILE", "A separate table to evaluate on.")] = None,
    person: Annotated[str | None, option("COLUMN", "The column that identifies a person.")] = None,
    loader: Annotated[str | None, _LOADER] = None,
    superlink: Annotated[str | None, option("HOST:PORT", "The SuperLink to connect to.")] = None,
    certificate: arg.Certificate = None,
    max_rows: Annotated[int | None, _MAX_ROWS] = None,
    rule: Rule = _Rule.sum,
    site: SitePath = _SITE_FILE,
) -> None:
    """Write a site file (the site's settings), with new keys and an empty ledger beside it.

    The ledger records how much of the site's lifetime privacy budget is spent.
    """
    from flower_raco.core.site.site_file import Serve
    from flower_raco.tools.site_setup import create_site, site_file_text

    tables = str(data.absolute()), str(held_out.absolute()) if held_out else None
    certificate = certificate and certificate.absolute()
    given = {"superlink": superlink, "certificate": certificate, "max_rows": max_rows}
    serve = Serve.checked({k: v for k, v in given.items() if v is not None}, "the options")
    text = site_file_text(name, *tables, person, epsilon, delta, loader, serve)
    public_key = create_site(site, text, rule.value).serve.public_node_key
    tell(f"Wrote {site}. Give the coordinator {public_key}.")
    tell("Give the other sites this line for the [peers] section of their site files:")
    _key(site)


@app.command("key", rich_help_panel=_SET_UP)
def _key(site: SitePath = _SITE_FILE) -> None:
    """Print the site's public keys, as a line for the [peers] section of other sites' files."""
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools.site_setup import peer_line

    file = SiteFile.load(site)
    typer.echo(peer_line(file))
    if file.serve.key.exists():
        tell(f"This line is for `site serve`. Never let a SuperNode read {file.serve.key}.")
    else:
        tell("This line is for a stock SuperNode. For `site serve`, first set [serve] superlink.")


@app.command("check", rich_help_panel=_SET_UP)
def _check(job_file: arg.JobFile, site: SitePath = _SITE_FILE, sites: arg.Sites = None) -> None:
    """Check that the site's data fits a job, and show what the job would cost.

    This spends no privacy budget.
    """
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.job.job import Job
    from flower_raco.tools import proposal
    from flower_raco.tools.site_review import Review

    file = SiteFile.load(site)
    review = Review(file, Job.load(job_file, embedder=file.embedder(may_download=True)), sites)
    show(proposal.releases(review.plan))
    problems = _show_remarks(review.check_rules())
    if not problems:
        _show_cost(review)
    problems += _show_remarks(review.check_data())
    if problems:
        raise UserError(f"{file.name} is not ready for {job_file}; see the problems above")


_ROWS_WARNING = (
    "warning: a model trained on these rows may be worthless. You can still approve, because a "
    "refusal that depends on the rows could tell the coordinator about one record. If the file is "
    "at fault, fix it and approve again."
)


@app.command("approve", rich_help_panel=_TAKE_PART)
def _approve(
    job_file: arg.JobFile,
    command: arg.Command = "train",
    runs: Annotated[int, option("N", "Runs to allow. Each spends privacy budget.", min=1)] = 1,
    sites: arg.Sites = None,
    yes: Annotated[bool, option(None, "Do not ask for confirmation.", "--yes")] = False,
    site: SitePath = _SITE_FILE,
    bounds: arg.Bounds = None,
    constraint: arg.Constraint = 1,
    tries: arg.Tries = None,
    score: arg.Score = None,
    rows: arg.Rows = None,
    by: arg.By = None,
    k: arg.K = None,
    rank: arg.Rank = None,
    run: arg.Run = None,
    predictions: arg.Predictions = None,
    scores: arg.Scores = None,
    threshold: arg.Threshold = None,
    no_labels: arg.NoLabels = False,
    by_site: arg.BySite = False,
    changes: arg.Changes = None,
) -> None:
    """Review what a job would release, check the data, and allow `site serve` to run the job.

    Approving spends no privacy budget. Give the same TASK and flags as the coordinator will.
    """
    from flower_raco.core.site.approvals import Approvals
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools import proposal, site_approvals
    from flower_raco.tools.site_review import Review

    file = SiteFile.load(site)
    task = Task(
        job_file,
        changes,
        command,
        bounds,
        constraint,
        tries,
        score,
        rows,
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
    job, stages = task.plan_inputs(task.load_job(file.embedder(may_download=True)))
    review = Review(file, job, sites, stages)
    is_serving = {name: peer.serving is not None for name, peer in file.peers.items()}
    show(proposal.show_proposal(job, review.plan, review.model, is_serving, file.name))
    refused, should_ask = UserError(f"{job_file} is not approved"), sys.stdin.isatty() and not yes
    if _show_remarks(review.check_rules(to_serve=True)):
        raise refused
    _show_cost(review, runs)
    deadlines = review.deadlines()
    slowest, times = max(deadlines.rounds.values()), "one run" if runs == 1 else f"{runs} runs"
    show(f"A round will take up to {slowest:.1f} s, as timed for {file.serve.max_rows:,} rows.")
    approvals = Approvals(file.serve.approvals)
    for earlier in site_approvals.replaced_by(approvals, review.plan):
        show(f"This replaces approval {earlier.name}. Its unused runs ({earlier.runs_left}) end.")
    for earlier in site_approvals.still_in_use(approvals, review.plan, task.as_typed()):
        why = (
            "an unfinished training run"
            if site_approvals.unfinished_runs(earlier)
            else "another plan"
        )
        show(
            f"Approval {earlier.name} keeps an older copy of the rows in use, for {why}. To end "
            f"that, run `flower-raco site approvals --withdraw {earlier.name}`."
        )
    if should_ask and not typer.confirm(f"Approve it for {times}?", err=True):
        raise refused
    problems = _show_remarks(review.check_data(to_serve=True))
    if not all(problem.depends_on_rows for problem in problems):
        raise refused
    if problems:
        tell(_ROWS_WARNING)
        if should_ask and not typer.confirm("Approve it with these rows anyway?", True, err=True):
            raise refused
    approval = review.pending.approve(task.as_typed(), runs, deadlines)
    tell(f"Approved plan {review.plan.short_id} for {times}, as approval {approval.name}.")


_WITHDRAW = option("NAME", "Delete this approval and its copy of the rows, which ends its run.")


@app.command("approvals", rich_help_panel=_TAKE_PART)
def _approvals(
    withdraw: Annotated[str | None, _WITHDRAW] = None,
    site: SitePath = _SITE_FILE,
    as_json: arg.AsJson = False,
) -> None:
    """List this site's approved jobs and how many runs each has left, or withdraw one."""
    from flower_raco.core.site.approvals import Approvals
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.report.text import table
    from flower_raco.tools import site_approvals

    approvals = Approvals(SiteFile.load(site).serve.approvals)
    if withdraw is not None:
        approvals.withdraw(withdraw)
        tell(f"Withdrew {withdraw}. The budget that its runs were charged stays spent.")
        return
    summaries = [site_approvals.summarise(approval) for approval in approvals.all()]
    if as_json:
        show_json(summaries)
    elif summaries:
        titles = [key.replace("_", " ").capitalize() for key in summaries[0]]
        show(table(titles, (list(summary.values()) for summary in summaries)))
    else:
        tell("Nothing is approved.")


@app.command("serve", rich_help_panel=_TAKE_PART)
def _serve(site: SitePath = _SITE_FILE) -> None:
    """Connect to the Flower SuperLink and take part in approved runs, until stopped.

    The site runs only its own code. It never fetches or runs the coordinator's Flower app.
    """
    from flower_raco.transport import node

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    node.serve(site)


_NEW = option(None, "Create FILE, for use with `train --ledger`. Needs --epsilon.", "--new")


@app.command("ledger", rich_help_panel="Keep a privacy budget")
def _ledger(
    file: Annotated[Path | None, argument("[FILE]", "A ledger. Default: the site's own.")] = None,
    site: SitePath = _SITE_FILE,
    new: Annotated[bool, _NEW] = False,
    epsilon: Annotated[float | None, _EPSILON] = None,
    delta: Delta = 1e-4,
    rule: Rule = _Rule.sum,
    as_json: arg.AsJson = False,
) -> None:
    """Show how much of the lifetime privacy budget is spent, and on which runs."""
    from flower_raco.core.privacy.ledger import Budget, Ledger
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools.site_budget import show_account, statement_as_json

    if new != (epsilon is not None) or (new and file is None):
        raise UserError("to make a ledger, give its FILE with both --new and --epsilon")
    if file and new:
        budget = Budget.checked({"epsilon": epsilon, "delta": delta}, "the budget")
        Ledger.create(file, budget, rule.value).close()
    if file and not file.exists():
        raise UserError(f"there is no ledger {file}; to make one, add --new and --epsilon")
    with closing(Ledger(file) if file else SiteFile.load(site).open_ledger()) as ledger:
        account = statement_as_json(ledger.statement())
    if as_json:
        show_json(account)
    else:
        show(show_account(account))


def _show_cost(review: "Review", runs: int = 1) -> None:
    """Show how much of the site's privacy budget the reviewed job would spend in `runs` runs."""
    from flower_raco.tools import site_budget

    with closing(review.site.open_ledger()) as ledger:
        show("", site_budget.show_quote(ledger, review.plan, runs))


def _show_remarks(remarks: Iterable["Remark"]) -> list["Remark"]:
    """Print the results of checking a job at a site, and return those of level "problem"."""
    from flower_raco.report.text import plain

    styles, remarks = {"ok": "green", "warning": "yellow", "problem": "bold red"}, list(remarks)
    show(*(plain(f"{r.level}: ", styles[r.level]) + plain(r.text) for r in remarks))
    return [remark for remark in remarks if remark.level == "problem"]
