"""The ClientApp. Flower would send an exception's text to the server, so none gets out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from flower_raco.client.site import Site
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.protocol import DECLINED, ENROL, RELEASE, Declined, Envelope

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
