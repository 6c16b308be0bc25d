"""`flower-raco site ...`: the commands of a site's operator. None of them sends anything."""

import json
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from flower_raco.cli.console import AsJson, JobFile, show, tell
from flower_raco.errors import UserError

app = typer.Typer(no_args_is_help=True, help="Set up a real site, and see what it has spent.")

SITE_FILE = Path("site.toml")


class RuleName(StrEnum):
    sum = "sum"
    gaussian = "gaussian"


SitePath = Annotated[Path, typer.Option("--site", metavar="FILE", help="The site file.")]
Delta = Annotated[float, typer.Option(help="The lifetime delta.")]
RuleOption = Annotated[
    RuleName, typer.Option(help="How trainings add up: gaussian is tighter, for full batches only.")
]


@app.command()
def init(
    name: Annotated[str, typer.Option(help="The site's name, as jobs list it.")],
    data: Annotated[Path, typer.Option(metavar="FILE", help="The site's table.")],
    epsilon: Annotated[float, typer.Option(help="The lifetime epsilon.")],
    delta: Delta = 1e-4,
    held_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table to test on.")
    ] = None,
    person: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that ties a person's rows.")
    ] = None,
    rule: RuleOption = RuleName.sum,
    site: SitePath = SITE_FILE,
) -> None:
    """Write a site file, with a new key and an empty ledger beside it."""
    from flower_raco.client.setup import create_site, site_file_text

    tables = str(data.absolute()), str(held_out.absolute()) if held_out else None
    create_site(site, site_file_text(name, *tables, person, epsilon, delta), rule.value)
    tell(f"Wrote {site}. Give the other operators this line for their [peers]:")
    key(site)


@app.command()
def key(site: SitePath = SITE_FILE) -> None:
    """Print the site's public key, as a line for the other sites' [peers]."""
    from flower_raco.client.setup import quoted
    from flower_raco.client.site_file import SiteFile

    file = SiteFile.load(site)
    typer.echo(f'{quoted(file.name)} = "{file.open_key().public}"')


@app.command()
def check(
    job_file: JobFile,
    site: SitePath = SITE_FILE,
    sites: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many sites, if the job does not say."),
    ] = None,
) -> None:
    """Say whether this site's data fits a job, and what the job would cost. Nothing is spent."""
    from flower_raco.client.setup import check_job
    from flower_raco.client.site_file import SiteFile
    from flower_raco.job.job import Job
    from flower_raco.report.text import plain

    file, job = SiteFile.load(site), Job.load(job_file)
    remarks = list(check_job(file, job, job.federation.count or sites or len(file.peers) + 1))
    styles = {"ok": "green", "warning": "yellow", "problem": "bold red"}
    show(*(plain(f"{r.level}: ", styles[r.level]) + plain(r.text) for r in remarks))
    if any(remark.level == "problem" for remark in remarks):
        raise UserError(f"{file.name} is not ready for {job_file}")


@app.command()
def ledger(
    file: Annotated[
        Path | None, typer.Argument(help="A ledger; by default that of the site file.")
    ] = None,
    site: SitePath = SITE_FILE,
    new: Annotated[
        bool, typer.Option("--new", help="Make FILE, for `train --ledger`; needs --epsilon.")
    ] = False,
    epsilon: Annotated[float | None, typer.Option(help="The lifetime epsilon.")] = None,
    delta: Delta = 1e-4,
    rule: RuleOption = RuleName.sum,
    as_json: AsJson = False,
) -> None:
    """Show what has been spent, and on which trainings."""
    from flower_raco.client.site_file import SiteFile
    from flower_raco.privacy.ledger import Budget, Ledger
    from flower_raco.report.account import account_of, describe

    if new != (epsilon is not None) or (new and file is None):
        raise UserError("to make a ledger, give its FILE with both --new and --epsilon")
    if file and new:
        budget = Budget.checked({"epsilon": epsilon, "delta": delta}, "the budget")
        Ledger.create(file, budget, rule.value).close()
    with closing(Ledger(file) if file else SiteFile.load(site).open_ledger()) as opened:
        account = account_of(opened.statement())
    if as_json:
        typer.echo(json.dumps(account, indent=2))
    else:
        show(describe(account))
