"""The ClientApp. Flower would send an exception's text to the server, so none gets out."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from flower_raco.core.base.errors import UserError
from flower_raco.core.models.choice import MakeModel, ModelChoice
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site.protocol import DECLINED, ENROL, RELEASE, Declined, Envelope
from flower_raco.core.site.site import Site
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.snapshots import LoadTable, Snapshots

OpenSite = Callable[[Context], AbstractContextManager[Site]]
OnFault = Callable[[Context, Exception], None]


def site_app(open_site: OpenSite, on_fault: OnFault) -> ClientApp:
    app, handler = ClientApp(), partial(answer, open_site, on_fault)
    app.query("enrol")(handler)
    app.train()(handler)
    return app


def answer(open_site: OpenSite, on_fault: OnFault, message: Message, context: Context) -> Message:
    """Answer one message, and turn any exception into a fixed code that holds no detail.

    `on_fault` gets the details of whatever went wrong, for the site's own eyes.
    """
    name = None
    try:
        with open_site(context) as site:
            name, kind = site.name, message.metadata.message_type
            if kind not in (ENROL, RELEASE):
                raise Refusal(Code.MALFORMED, "the message is not one of flower-raco's")
            act = site.enrol if kind == ENROL else site.release
            reply = act(Envelope.from_content(message.content))
        return Message(reply.to_content(), reply_to=message)
    except Exception as error:
        with suppress(Exception):  # A failure to log would carry the first error with it.
            on_fault(context, error)
        code = error.code if isinstance(error, Refusal) else Code.FAULT
        reason = Declined(site=name, code=code.name).model_dump_json()
        return Message(Error(DECLINED, reason), reply_to=message)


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
