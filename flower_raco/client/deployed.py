"""The ClientApp of a real site. It takes no seed and no path from the server."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

from flwr.app import Context
from flwr.clientapp import ClientApp

from flower_raco.client.app import site_app
from flower_raco.client.site import Site
from flower_raco.client.site_file import SiteFile
from flower_raco.client.snapshots import LoadTable, Snapshots
from flower_raco.errors import UserError
from flower_raco.privacy.refusal import Code, Refusal


def client_app(load_table: LoadTable | None = None) -> ClientApp:
    """The app for a SuperNode that was started with `--node-config 'site="site.toml"'`.

    `load_table(path)` may replace the built-in reader for the paths in the site file. It must
    make each row of its data frame from one record alone.
    """

    @contextmanager
    def open_site(context: Context) -> Iterator[Site]:
        file = _site_file(context)
        with closing(file.open_ledger()) as ledger:
            yield Site(file.name, file, ledger, Snapshots(file, load_table), file.open_key())

    return site_app(open_site, _log)


def _site_file(context: Context) -> SiteFile:
    if "site" not in context.node_config:
        detail = "start the SuperNode with --node-config 'site=\"/path/to/site.toml\"'"
        raise Refusal(Code.NO_SITE_FILE, detail)
    try:
        return SiteFile.load(Path(str(context.node_config["site"])))
    except UserError as error:
        raise Refusal(Code.NO_SITE_FILE, str(error)) from None


def _log(context: Context, error: Exception) -> None:
    if isinstance(error, Refusal) and error.code is Code.NO_SITE_FILE:
        print(f"flower-raco: {error}", file=sys.stderr)
        return
    expected = isinstance(error, UserError)
    details = f"refused: {error}\n" if expected else "".join(traceback.format_exception(error))
    path = _site_file(context).log
    path.touch(0o600)
    with path.open("a", encoding="utf-8") as log:
        log.write(
            f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S%z} run {context.run_id} {details}"
        )
