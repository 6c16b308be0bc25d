"""The ClientApp. Flower would send an exception's text to the server, so none gets out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from flower_raco.client.site import Site
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.protocol import DECLINED, Declined, Envelope

OpenSite = Callable[[Context], AbstractContextManager[Site]]
OnFault = Callable[[Context, Exception], None]


def site_app(open_site: OpenSite, on_fault: OnFault) -> ClientApp:
    """`on_fault` gets the details of whatever went wrong, for the site's own eyes."""
    app = ClientApp()

    def answer(
        act: Callable[[Site, Envelope], Envelope], message: Message, context: Context
    ) -> Message:
        name = None
        try:
            with open_site(context) as site:
                name = site.name
                reply = act(site, Envelope.from_content(message.content))
            return Message(reply.to_content(), reply_to=message)
        except Exception as error:
            with suppress(Exception):  # A failure to log would carry the first error with it.
                on_fault(context, error)
            code = error.code if isinstance(error, Refusal) else Code.FAULT
            reason = Declined(site=name, code=code.name).model_dump_json()
            return Message(Error(DECLINED, reason), reply_to=message)

    @app.query("enrol")
    def enrol(message: Message, context: Context) -> Message:
        return answer(Site.enrol, message, context)

    @app.train()
    def release(message: Message, context: Context) -> Message:
        return answer(Site.release, message, context)

    return app
