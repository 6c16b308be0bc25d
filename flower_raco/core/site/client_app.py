"""The Flower ClientApp of a site, and the one function through which every reply leaves.

The threat is the text of an error, which can quote a record. Flower would send that text to the
coordinator. So `answer` catches every exception and sends only a fixed code, while the details go
to the site's own log.
"""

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


def answer(open_site: OpenSite, on_fault: OnFault, message: Message, context: Context) -> Message:
    """Answer one message, and turn any exception into a fixed code that holds no details.

    Args:
        open_site: A context manager that provides the `Site` while the message is handled.
        on_fault: Gets any exception, to log at the site. It must not pass the exception on.
        message: The coordinator's invitation to a run, or its request for a round's noisy sums.
        context: Flower's context for the node.

    Returns:
        The site's reply, or a Flower error whose reason is a `Declined`.

    Raises:
        BaseException: Only a signal to stop, such as `KeyboardInterrupt`, gets through.
    """
    name = None
    try:
        with open_site(context) as site:
            name, kind = site.name, message.metadata.message_type
            if kind not in (ENROL, RELEASE):
                raise Refusal(Code.MALFORMED, "the message was not sent by flower-raco")
            handle = site.enrol if kind == ENROL else site.release
            reply = handle(Envelope.from_content(message.content))
        return Message(reply.to_content(), reply_to=message)
    except Exception as error:
        with suppress(Exception):  # An error in logging would carry the first error's text out.
            on_fault(context, error)
        code = error.code if isinstance(error, Refusal) else Code.FAULT
        reason = Declined(site=name, code=code.name).model_dump_json()
        return Message(Error(DECLINED, reason), reply_to=message)


def site_app(open_site: OpenSite, on_fault: OnFault) -> ClientApp:
    """Return a Flower ClientApp that passes each of the coordinator's messages to `answer`.

    Args:
        open_site: A context manager that provides a node's `Site` while one message is handled.
        on_fault: Gets any exception, to log at the site.
    """
    return with_handler(partial(answer, open_site, on_fault))


def with_handler(
    handler: Callable[[Message, Context], Message], add_to: ClientApp | None = None
) -> ClientApp:
    """Return a Flower ClientApp that passes this package's messages, and no others, to a handler.

    Args:
        handler: Answers an invitation or a round.
        add_to: The app that gets the handler, or None for a new one.

    Raises:
        UserError: If `add_to` is no ClientApp, was made from a `client_fn`, or has the handlers.
    """
    app = ClientApp() if add_to is None else add_to
    if not isinstance(app, ClientApp):
        raise UserError(f"add_to must be a Flower ClientApp, not a {type(app).__name__}")
    try:
        app.query(ENROL.removeprefix("query."))(handler)
        app.train(RELEASE.removeprefix("train."))(handler)
    except ValueError:
        raise UserError(
            f"add_to needs a ClientApp that was made without a client_fn, and has no handler for "
            f"the message types {ENROL!r} and {RELEASE!r} yet"
        ) from None
    return app


def client_app(
    load_table: LoadTable | None = None,
    make_model: MakeModel | Mapping[str, Any] | None = None,
    *,
    add_to: ClientApp | None = None,
) -> ClientApp:
    """Make the ClientApp for a real site on a stock Flower SuperNode.

    Start the SuperNode with `--node-config 'site="site.toml"'`. That site file says where the data
    is and what the site allows.

    Args:
        load_table: Takes the path of a table from the site file, and returns a data frame or a data
            set. Each row must be made from one record alone. A `loader` in the site file overrides
            this function. With neither, the built-in reader is used.
        make_model: The network that the site trains, unless its site file names another. Give a
            torch module, a function that returns one, or a job file's `[model]` section as a dict.
            Linear and additive models need none.
        add_to: A ClientApp of your own, which then gets the site's handlers and is returned. It
            keeps its mods and its other handlers. What those send is outside the privacy guarantee.

    Returns:
        The app to name as `clientapp` in the Flower project's `pyproject.toml`.

    Raises:
        UserError: If `make_model` is not a valid choice of model, or `add_to` was made from a
            `client_fn` or already has these handlers.

    Examples:
        >>> from flower_raco import client_app
        >>> app = client_app(make_model={"kind": "mlp", "hidden": [32]})
        >>> type(app).__name__
        'ClientApp'
    """
    choice = ModelChoice.checked({} if make_model is None else make_model, "make_model")

    @contextmanager
    def open_site(context: Context) -> Iterator[Site]:
        file = _site_file(context)
        store, own_model = Snapshots(file, load_table), partial(file.own_model, default=choice)
        with closing(file.open_ledger()) as ledger:
            key = file.open_key()
            yield Site(file.name, file, ledger, store, key, own_model, on_supernode=True)

    return with_handler(partial(answer, open_site, log_fault), add_to)


def _site_file(context: Context) -> SiteFile:
    """Load the site file that the node's configuration names, or refuse the message."""
    if "site" not in context.node_config:
        detail = "start the SuperNode with --node-config 'site=\"/path/to/site.toml\"'"
        raise Refusal(Code.NO_SITE_FILE, detail)
    try:
        return SiteFile.load(Path(str(context.node_config["site"])))
    except UserError as error:
        raise Refusal(Code.NO_SITE_FILE, str(error)) from None


def log_fault(context: Context, error: Exception) -> None:
    """Write an error to the site's log, or to standard error if the site file or a key is unusable.

    Args:
        context: Flower's context for the node, which names the site file.
        error: What went wrong.
    """
    if isinstance(error, Refusal) and error.code is Code.NO_SITE_FILE:
        print(f"flower-raco: {error}", file=sys.stderr)
    else:
        write_fault(_site_file(context).log, f"run {context.run_id}", error)


def write_fault(path: Path, where: str, error: Exception) -> None:
    """Append an error to a log. A new log is readable only by its owner, as it may quote records.

    Args:
        path: The log file.
        where: A few words on what the site was doing, such as "round 3".
        error: What went wrong. Anything but a `UserError` is logged with its traceback.
    """
    expected = isinstance(error, UserError)
    details = f"refused: {error}\n" if expected else "".join(traceback.format_exception(error))
    path.touch(0o600)
    with path.open("a", encoding="utf-8") as log:
        log.write(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S%z} {where} {details}")
