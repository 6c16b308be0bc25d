"""The ClientApp of a real site. It takes no seed and no path from the server."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.clientapp import ClientApp

from flower_raco.client.app import site_app
from flower_raco.client.site import Site
from flower_raco.client.site_file import SiteFile
from flower_raco.client.snapshots import LoadTable, Snapshots
from flower_raco.errors import UserError
from flower_raco.models.choice import MakeModel, ModelChoice
from flower_raco.privacy.refusal import Code, Refusal


def client_app(
    load_table: LoadTable | None = None, make_model: MakeModel | Mapping[str, Any] | None = None
) -> ClientApp:
    """The app for a SuperNode that was started with `--node-config 'site="site.toml"'`.

    `load_table(path)` reads the paths in the site file, unless that names a loader of its own. It
    returns a data frame or a data set, each of whose rows it must make from one record alone.

    `make_model` is the network that the site trains unless its site file names another: a torch
    module, a function that makes one, or a `[model]` table.
    """
    of_app = ModelChoice.checked({} if make_model is None else make_model, "make_model")

    @contextmanager
    def open_site(context: Context) -> Iterator[Site]:
        file = _site_file(context)
        with closing(file.open_ledger()) as ledger:
            store, own_model = Snapshots(file, load_table), partial(file.own_model, of_app=of_app)
            yield Site(
                file.name, file, ledger, store, file.open_key(), own_model, on_supernode=True
            )

    return site_app(open_site, log_fault)


def _site_file(context: Context) -> SiteFile:
    if "site" not in context.node_config:
        detail = "start the SuperNode with --node-config 'site=\"/path/to/site.toml\"'"
        raise Refusal(Code.NO_SITE_FILE, detail)
    try:
        return SiteFile.load(Path(str(context.node_config["site"])))
    except UserError as error:
        raise Refusal(Code.NO_SITE_FILE, str(error)) from None


def log_fault(context: Context, error: Exception) -> None:
    if isinstance(error, Refusal) and error.code is Code.NO_SITE_FILE:
        print(f"flower-raco: {error}", file=sys.stderr)
        return
    write_fault(_site_file(context).log, f"run {context.run_id}", error)


def write_fault(path: Path, where: str, error: Exception) -> None:
    expected = isinstance(error, UserError)
    details = f"refused: {error}\n" if expected else "".join(traceback.format_exception(error))
    path.touch(0o600)
    with path.open("a", encoding="utf-8") as log:
        log.write(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S%z} {where} {details}")
