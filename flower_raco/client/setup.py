"""What a site's operator does before a training: set the site up, and try a job against it."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from flower_raco.client.limits import Limits
from flower_raco.client.site import matching_model
from flower_raco.client.site_file import SiteFile
from flower_raco.data.encoding import encode
from flower_raco.data.inspection import inspect
from flower_raco.data.reading import find_layout, read_laid_out
from flower_raco.data.schema import Schema
from flower_raco.errors import UserError
from flower_raco.files import secret_at, write_atomically
from flower_raco.job.job import Job
from flower_raco.job.planning import make_plan
from flower_raco.privacy.ledger import Ledger, Rule
from flower_raco.report.statement import DRAFTED
from flower_raco.settings import FORMAT_VERSION

_SITE_FILE = """\
# This site's own rules. No message from a coordinator can change them.
# Paths are relative to this file's folder.
format_version = {version}
name = {name}
data = {data}
{held_out}
{person}
separator = ","  # how the files are written; `flower-raco site check` proposes changes
header_row = 1
decimal = "."
encoding = "utf-8"
# date_format = "%d/%m/%Y"  # dates such as 2020-12-31 need none

ledger = "ledger.sqlite"  # the account of what was spent: back it up, and never replace it
key = "site.key"  # secret; `flower-raco site key` prints the public half

trust = ["local", "secure"]  # add "trusted" only if the coordinator may see exact sums
min_colluders = 1  # a secure plan must hold against the coordinator with this many sites

[budget]  # for all trainings together, over the life of the data
epsilon = {epsilon!r}
delta = {delta!r}

[limits]  # the most that a job may make this site build and keep
# row_bytes = {limits.row_bytes}  # all rows at this size should fit in memory three times
# input_numbers = {limits.input_numbers}
# parameters = {limits.parameters}
# plan_bytes = {limits.plan_bytes}
# snapshots = {limits.snapshots}
# trainings = {limits.trainings}

[peers]  # each other site's line from `flower-raco site key`, got from its operator directly
"""


def site_file_text(
    name: str, data: str, held_out: str | None, person: str | None, epsilon: float, delta: float
) -> str:
    def line(key: str, value: str | None, example: str, why: str) -> str:
        return f"{'' if value else '# '}{key} = {quoted(value or example)}  # {why}"

    return _SITE_FILE.format(
        version=FORMAT_VERSION,
        name=quoted(name),
        data=quoted(data),
        held_out=line("held_out", held_out, "test.csv", "for jobs that ask for a held-out check"),
        person=line("person", person, "patient_id", "the column that ties one person's rows"),
        epsilon=epsilon,
        delta=delta,
        limits=Limits(),
    )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def create_site(path: Path, text: str, rule: Rule) -> SiteFile:
    """Write the site file, its key and its ledger. Nothing that exists is replaced."""
    site = SiteFile.checked(tomllib.loads(text), "the site").beside(path)
    for file in (site.data, site.held_out):
        if file and not file.is_file():
            raise UserError(f"there is no file {file}")
    for file in (path, site.ledger, site.key):
        if file.exists():
            raise UserError(f"{file} exists; a site is set up once, so that its ledger stays whole")
    path.parent.mkdir(parents=True, exist_ok=True)
    secret_at(site.key)
    Ledger.create(site.ledger, site.budget, rule).close()
    write_atomically(path, text)
    return site


@dataclass(frozen=True)
class Remark:
    level: Literal["ok", "warning", "problem"]
    text: str


def check_job(site: SiteFile, job: Job, sites: int) -> Iterator[Remark]:
    """All that enrolment would do, in full detail and without agreeing to anything."""
    if job.data.drafted:
        yield Remark("warning", f"the job's epsilon is conditional. {DRAFTED}")
    if job.model.kind == "custom":  # A job comes from the coordinator, so its factory is not run.
        yield Remark("warning", "the job has a model of its own, which only enrolment can compare")
        job = job.replace(model=site.model or {"kind": "mlp"})
    plan = make_plan(job, sites, job.model.build(job.data, folder=site.folder))
    try:
        site.open_key()
        site.check_plan(plan, site.name)
        matching_model(partial(site.own_model, of_app=job.model), plan)
        yield Remark("ok", f"the site's rules allow trust {plan.trust!r} among {sites} sites")
    except UserError as error:
        yield Remark("problem", str(error))
    try:
        with closing(site.open_ledger()) as ledger:
            site.check_size(plan, ledger.charged())
            cost, account = ledger.quote(plan), ledger.statement()
        yield Remark(
            "ok",
            f"the job costs epsilon {cost:.4g} and delta {plan.delta:g}; "
            f"epsilon {account.epsilon:.4g} of {site.budget.epsilon:g} is spent so far",
        )
    except UserError as error:
        yield Remark("problem", str(error))
    yield from _check_table(site.data, site, job.data)
    if job.federation.held_out and site.held_out:
        yield from _check_table(site.held_out, site, job.data)
    elif job.federation.held_out:
        yield Remark("warning", "the job has a held-out check, to which this site adds only noise")


def _check_table(path: Path, site: SiteFile, schema: Schema) -> Iterator[Remark]:
    schema = site.reading(schema)
    try:
        found = find_layout(path, schema.names, site.encoding)
        changes = [
            f"{key} = {json.dumps(value, ensure_ascii=False)}"
            for key, value in found.model_dump(exclude_unset=True).items()
            if value != getattr(site, key)
        ]
        try:
            table = read_laid_out(path, schema.names, site, "site check")
        except UserError:
            if not changes:
                raise
            raise UserError(f"{path.name}: in the site file, set {' and '.join(changes)}") from None
    except UserError as error:
        yield Remark("problem", str(error))
        return
    for finding in inspect(table, schema):
        yield Remark("problem" if finding.blocks else "warning", f"{path.name}: {finding.text}")
    records = encode(table, schema)
    people = f" of {records.headcount:,} people" if schema.person else ""
    level: Literal["ok", "warning"] = "ok" if len(records) else "warning"
    yield Remark(level, f"{path.name}: {len(records):,} usable rows{people}")
