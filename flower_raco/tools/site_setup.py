"""Setting a site up: its file, its keys and its ledger."""

import tomllib
from pathlib import Path

import tomlkit

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import secret_at, write_atomically
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.privacy.ledger import Ledger, Rule
from flower_raco.core.site.policy import Limits
from flower_raco.core.site.site_file import Serve, SiteFile
from flower_raco.transport.node import node_key

_SITE_FILE = """\
# This site's own rules. No message from a coordinator can change them.
# Paths are relative to this file's folder.
format_version = {version}
name = {name}
data = {data}
{held_out}
{person}
{loader}
separator = ","  # how the files are written; `flower-raco site check` proposes changes
header_row = 1
decimal = "."
# thousands = ","  # or ".", " " or "'"
encoding = "utf-8"
# header = ["age", "sex"]  # all the columns, in order, if the files have no header
# date_format = "%d/%m/%Y"  # dates such as 2020-12-31 need none
# encoders = ["sentence-transformers/all-MiniLM-L6-v2"]  # those that may embed text or images here
# images = "scans"  # the folder below which the paths in a column of images lead

ledger = "ledger.sqlite"  # the account of what was spent: back it up, and never replace it
key = "site.key"  # secret; `flower-raco site key` prints the public half

trust = ["local", "secure"]  # add "trusted" only if the coordinator may see exact sums
min_colluders = 1  # a secure plan must hold against the coordinator with this many sites

[budget]  # for all trainings together, over the life of the data
epsilon = {epsilon!r}
delta = {delta!r}

[serve]  # for `flower-raco site serve`
{superlink}
{certificate}
max_rows = {serve.max_rows}  # a round number above the table's rows; the coordinator can tell it

[columns]  # where this site's files have other names or spellings than the jobs
# sex = {{ from = "Geschlecht", spellings = {{ Female = ["w"], Male = ["m"] }} }}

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
    name: str,
    data: str,
    held_out: str | None,
    person: str | None,
    epsilon: float,
    delta: float,
    loader: str | None = None,
    serve: Serve | None = None,
) -> str:
    def line(key: str, value: object, example: str, why: str) -> str:
        return f"{'' if value else '# '}{key} = {quoted(str(value or example))}  # {why}"

    serve = serve or Serve()
    return _SITE_FILE.format(
        version=FORMAT_VERSION,
        name=quoted(name),
        data=quoted(data),
        held_out=line("held_out", held_out, "test.csv", "for jobs that ask for a held-out check"),
        person=line("person", person, "patient_id", "the column that ties one person's rows"),
        loader=line("loader", loader, "module:function", "this site's own way to read its data"),
        superlink=line("superlink", serve.superlink, "HOST:8000", "the coordinator's SuperLink"),
        certificate=line("certificate", serve.certificate, "link.crt", "by which to know it"),
        serve=serve,
        epsilon=epsilon,
        delta=delta,
        limits=Limits(),
    )


def quoted(text: str) -> str:
    return tomlkit.string(text).as_string()


def peer_line(site: SiteFile) -> str:
    """The line by which other sites pin this one, under their `[peers]`.

    A site file that names a SuperLink under `[serve]` is a serving site's. Only such a site gets a
    serving key, which is made here if it is missing.

    Args:
        site: This site's file.
    """
    key = site.open_key().public
    if site.serve.superlink:
        secret_at(site.serve.key)
    serving = site.open_serving_key()
    keys = f'{{ key = "{key}", serving = "{serving.public}" }}' if serving else f'"{key}"'
    return f"{quoted(site.name)} = {keys}"


def create_site(path: Path, text: str, rule: Rule) -> SiteFile:
    """Write the site file, its keys and its ledger. Nothing that exists is replaced."""
    site = SiteFile.checked(tomllib.loads(text), "the site").beside(path)
    for file in (site.data, site.held_out, site.serve.certificate):
        if file and not (file.exists() if site.loader else file.is_file()):
            raise UserError(f"there is no file {file}")
    for file in (path, site.ledger, site.key, site.serve.key):
        if file.exists():
            raise UserError(f"{file} exists; a site is set up once, so that its ledger stays whole")
    path.parent.mkdir(parents=True, exist_ok=True)
    node_key(site.serve)
    secret_at(site.key)
    Ledger.create(site.ledger, site.budget, rule).close()
    write_atomically(path, text)
    return site
