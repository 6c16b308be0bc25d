"""Tells a node's failing ClientApp from a failing connection, by the error that Flower reports."""

from flwr.app import Error
from flwr.common.constant import ErrorCode

from flower_raco.core.base.errors import printable

_APP_FAILURES = {
    ErrorCode.LOAD_CLIENT_APP_EXCEPTION: "its ClientApp cannot be loaded",
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION: "its ClientApp failed outside flower-raco's handlers",
    ErrorCode.MOD_FAILED_PRECONDITION: "one of its ClientApp's mods rejected the message",
    ErrorCode.INVALID_FAB: "it rejected the Flower app",
}
"""What each of Flower's errors about an app means. The others are about connections."""
_NO_HANDLER = "function registered with name", "Invalid message type"
"""Flower's words for a missing handler, in an app with decorators and in one with a `client_fn`."""
_MAX_QUOTED = 300
"""The most characters of a node's error that are quoted."""


def is_lasting(error: Error) -> bool:
    """Return whether a real site's error would only come again if the message were sent again.

    An exception need not, since it may come from the machine, as when it is short of memory.

    Args:
        error: An error that Flower or a mod sent in place of a reply.
    """
    if error.code not in _APP_FAILURES:
        return False
    return error.code == ErrorCode.MOD_FAILED_PRECONDITION or _lacks_handler(error)


def _lacks_handler(error: Error) -> bool:
    return any(words in (error.reason or "") for words in _NO_HANDLER)


def app_failure(error: Error) -> str | None:
    """Say why a node's ClientApp did not answer, in a phrase in which "it" is the node.

    Args:
        error: An error that Flower or a mod sent in place of a reply.

    Returns:
        The phrase, or None if it was not the app that failed, but a connection or a process.
    """
    if error.code not in _APP_FAILURES:
        return None
    if _lacks_handler(error):
        return (
            "its ClientApp lacks the handlers of this version of flower-raco. Add them with "
            "`client_app(add_to=app)`, or in a simulation with `simulation_apps(job, add_to=app)`"
        )
    # In a simulation the reason is a whole traceback, which ends with the exception's message.
    last_line = printable((error.reason or "").strip().rpartition("\n")[2][-_MAX_QUOTED:])
    return ": ".join(filter(None, [_APP_FAILURES[error.code], last_line]))
