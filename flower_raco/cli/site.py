"""`flower-raco site ...`: setting a site up, and its account. None of this sends anything."""

from collections.abc import Iterable
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flower_raco.cli.console import AsJson, JobFile, option, show, show_json, tell
from flower_raco.core.base.errors import UserError

if TYPE_CHECKING:
    from flower_raco.tools.site_review import Remark, Review

app = typer.Typer(no_args_is_help=True, help="Set up and run a real site, and see what it spent.")

SITE_FILE = Path("site.toml")


class RuleName(StrEnum):
    sum = "sum"
    gaussian = "gaussian"


SitePath = Annotated[Path, option("FILE", "The site file.", "--site")]
Certificate = Annotated[Path | None, option("FILE", "That of the SuperLink or its authority.")]
Sites = Annotated[int | None, option("N", "How many sites, if the job does not say.", min=1)]
Delta = Annotated[float, typer.Option(help="The lifetime delta.")]
RuleOption = Annotated[
    RuleName, typer.Option(help="How trainings add up: gaussian is tighter, for full batches only.")
]


@app.command()
def init(
    name: Annotated[str, typer.Option(help="The site's name, as jobs list it.")],
    data: Annotated[Path, option("FILE", "The site's table.")],
    epsilon: Annotated[float, typer.Option(help="The lifetime epsilon.")],
    delta: Delta = 1e-4,
    held_out: Annotated[Path | None, option("FILE", "A table to test on.")] = None,
    person: Annotated[str | None, option("COLUMN", "The column that ties a person's rows.")] = None,
    loader: Annotated[
        str | None, option("MODULE:FUNCTION", "The site's own way to read data.")
    ] = None,
    superlink: Annotated[str | None, option("HOST:PORT", "For a site that will serve.")] = None,
    certificate: Certificate = None,
    max_rows: Annotated[
        int | None, option("N", "A public ceiling on rows; by default 100,000.")
    ] = None,
    rule: RuleOption = RuleName.sum,
    site: SitePath = SITE_FILE,
) -> None:
    """Write a site file, with new keys and an empty ledger beside it."""
    from flower_raco.core.site.site_file import Serve
    from flower_raco.tools.site_setup import create_site, site_file_text

    tables = str(data.absolute()), str(held_out.absolute()) if held_out else None
    given = {
        "superlink": superlink,
        "certificate": certificate and certificate.absolute(),
        "max_rows": max_rows,
    }
    serve = Serve.checked({k: v for k, v in given.items() if v is not None}, "the options")
    text = site_file_text(name, *tables, person, epsilon, delta, loader, serve)
    public = create_site(site, text, rule.value).serve.public_node_key
    tell(f"Wrote {site}. Give the coordinator {public}.")
    tell("Give the other operators this line for their [peers]:")
    key(site)


@app.command()
def key(site: SitePath = SITE_FILE) -> None:
    """Print the site's public keys, as a line for the other sites' [peers]."""
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools.site_setup import peer_line

    file = SiteFile.load(site)
    typer.echo(peer_line(file))
    if file.serve.key.exists():
        tell(f"The line says that this site serves. Never let a SuperNode read {file.serve.key}.")
    else:
        tell("The line is for a stock SuperNode. To serve, set `superlink` under [serve] first.")


@app.command()
def check(job_file: JobFile, site: SitePath = SITE_FILE, sites: Sites = None) -> None:
    """Say whether this site's data fits a job, and what the job would cost. Nothing is spent."""
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.job.job import Job
    from flower_raco.tools import proposal
    from flower_raco.tools.site_review import Review

    file = SiteFile.load(site)
    review = Review(file, Job.load(job_file, embedder=file.embedder(may_download=True)), sites)
    show(proposal.releases(review.plan))
    problems = show_remarks(review.of_rules())
    if not problems:
        show_cost(review)
    problems += show_remarks(review.of_data())
    if problems:
        raise UserError(f"{file.name} is not ready for {job_file}")


def show_cost(review: "Review", runs: int = 1) -> None:
    """Show what so many runs of the reviewed plan would take of the site's budget."""
    from flower_raco.tools import site_budget

    with closing(review.site.open_ledger()) as opened:
        show("", site_budget.show_quote(opened, review.plan, runs))


def show_remarks(remarks: Iterable["Remark"]) -> list["Remark"]:
    """Show them all, and return the problems among them."""
    from flower_raco.report.text import plain

    styles, found = {"ok": "green", "warning": "yellow", "problem": "bold red"}, list(remarks)
    show(*(plain(f"{r.level}: ", styles[r.level]) + plain(r.text) for r in found))
    return [remark for remark in found if remark.level == "problem"]


@app.command()
def ledger(
    file: Annotated[
        Path | None, typer.Argument(help="A ledger; by default that of the site file.")
    ] = None,
    site: SitePath = SITE_FILE,
    new: Annotated[
        bool, option(None, "Make FILE, for `train --ledger`; needs --epsilon.", "--new")
    ] = False,
    epsilon: Annotated[float | None, typer.Option(help="The lifetime epsilon.")] = None,
    delta: Delta = 1e-4,
    rule: RuleOption = RuleName.sum,
    as_json: AsJson = False,
) -> None:
    """Show what has been spent, and on which trainings."""
    from flower_raco.core.privacy.ledger import Budget, Ledger
    from flower_raco.core.site.site_file import SiteFile
    from flower_raco.tools.site_budget import account_of, show_account

    if new != (epsilon is not None) or (new and file is None):
        raise UserError("to make a ledger, give its FILE with both --new and --epsilon")
    if file and new:
        budget = Budget.checked({"epsilon": epsilon, "delta": delta}, "the budget")
        Ledger.create(file, budget, rule.value).close()
    if file and not file.exists():
        raise UserError(f"there is no ledger {file}; to make one, add --new and --epsilon")
    with closing(Ledger(file) if file else SiteFile.load(site).open_ledger()) as opened:
        account = account_of(opened.statement())
    if as_json:
        show_json(account)
    else:
        show(show_account(account))
