"""Setting up a real site: its settings file, its keys, and its ledger of privacy spending."""

import tomllib
from pathlib import Path

from flower_raco.core.base.errors import UserError
from flower_raco.core.base.files import read_or_create_secret, write_atomically
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.privacy.ledger import Ledger, Rule
from flower_raco.core.site.policy import Limits
from flower_raco.core.site.site_file import Serve, SiteFile
from flower_raco.job.writing import inline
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
separator = ","  # the format of the data files; `flower-raco site check` suggests corrections
header_row = 1
decimal = "."
# thousands = ","  # or ".", " " or "'"
encoding = "utf-8"
# header = ["age", "sex"]  # all the columns, in order, if the files have no header
# date_format = "%d/%m/%Y"  # not needed for dates such as 2020-12-31
# encoders = ["sentence-transformers/all-MiniLM-L6-v2"]  # the encoders that jobs may use here
# images = "scans"  # the folder that the paths in a column of images are relative to

ledger = "ledger.sqlite"  # records the budget that was spent: back it up, and never replace it
key = "site.key"  # secret; `flower-raco site key` prints the public half

trust = ["local", "secure"]  # add "trusted" only if the coordinator may see exact sums
min_colluders = 1  # a secure job must stay private even if this many sites help the coordinator

[budget]  # for all runs together, over the life of the data
epsilon = {epsilon!r}
delta = {delta!r}

[serve]  # for `flower-raco site serve`
{superlink}
{certificate}
max_rows = {serve.max_rows}  # a round number above the table's rows; the coordinator can infer it

[columns]  # where this site's files have other names or spellings than the jobs
# sex = {{ from = "Geschlecht", spellings = {{ Female = ["w"], Male = ["m"] }} }}

[limits]  # the most that a job may make this site build and keep
# row_bytes = {limits.row_bytes}  # three copies of a table with such rows should fit in memory
# input_numbers = {limits.input_numbers}
# parameters = {limits.parameters}
# plan_bytes = {limits.plan_bytes}
# snapshots = {limits.snapshots}
# trainings = {limits.trainings}

[peers]  # each other site's line from `flower-raco site key`; get it directly from the operator
"""
"""The template of a new site file."""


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
    """Return the text of a new site file, with comments. Unset options are commented out.

    Args:
        name: The site's name, as jobs list it.
        data: The path of the training table.
        held_out: The path of a separate test table, or None.
        person: The column that identifies a person, or None to protect each row by itself.
        epsilon: The epsilon that all of the site's runs together may spend.
        delta: The delta that all of the site's runs together may spend.
        loader: The site's own function for reading its tables, as "module:function".
        serve: The settings for `flower-raco site serve`.
    """

    def line(key: str, value: object, example: str, comment: str) -> str:
        return f"{'' if value else '# '}{key} = {quoted(str(value or example))}  # {comment}"

    serve = serve or Serve()
    return _SITE_FILE.format(
        version=FORMAT_VERSION,
        name=quoted(name),
        data=quoted(data),
        held_out=line("held_out", held_out, "test.csv", "a test table, for jobs that ask for one"),
        person=line("person", person, "patient_id", "the column that identifies a person"),
        loader=line("loader", loader, "module:function", "your own function to read the data"),
        superlink=line("superlink", serve.superlink, "HOST:8000", "the coordinator's SuperLink"),
        certificate=line("certificate", serve.certificate, "link.crt", "verifies the SuperLink"),
        serve=serve,
        epsilon=epsilon,
        delta=delta,
        limits=Limits(),
    )


def quoted(text: str) -> str:
    """Return a string as TOML writes it, with quotes and escapes.

    Args:
        text: Any string.
    """
    return inline(text)


def peer_line(site: SiteFile) -> str:
    """Return the line with a site's public keys, for other sites to add under `[peers]`.

    A site whose file names a SuperLink under `[serve]` also gets a second key, which only `site
    serve` uses. That key is made here if it is missing.

    Args:
        site: This site's file.
    """
    key = site.open_key().public
    if site.serve.superlink:
        read_or_create_secret(site.serve.key)
    serving = site.open_serving_key()
    keys = f'{{ key = "{key}", serving = "{serving.public}" }}' if serving else f'"{key}"'
    return f"{quoted(site.name)} = {keys}"


def create_site(path: Path, text: str, rule: Rule) -> SiteFile:
    """Write a new site's file, its keys and its empty ledger. No existing file is replaced.

    Args:
        path: Where to write the site file.
        text: The site file's content, from `site_file_text`.
        rule: How the ledger adds up the costs of runs.

    Returns:
        The new site's settings.

    Raises:
        UserError: If the text is invalid, a file that it names is missing, or the site exists.
    """
    site = SiteFile.checked(tomllib.loads(text), "the site").beside(path)
    for file in (site.data, site.held_out, site.serve.certificate):
        if file and not (file.exists() if site.loader else file.is_file()):
            raise UserError(f"there is no file {file}")
    for file in (path, site.ledger, site.key, site.serve.key):
        if file.exists():
            raise UserError(
                f"{file} exists; set a site up only once, or its spent budget would be forgotten"
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    node_key(site.serve)
    read_or_create_secret(site.key)
    Ledger.create(site.ledger, site.budget, rule).close()
    write_atomically(path, text)
    return site
