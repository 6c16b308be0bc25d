"""Making a Flower message for a node, inside or outside Flower's own runtimes."""

import time

from flwr.app import DEFAULT_TTL, Message, Metadata
from flwr.app.message import make_message
from flwr.serverapp import Grid

from flower_raco.core.site.protocol import Envelope


def message_to(node: int, kind: str, envelope: Envelope, grid: Grid) -> Message:
    """Return the Flower message that carries a request to a node.

    Args:
        node: The id of the node to send it to.
        kind: The message type, `ENROL` or `RELEASE`.
        envelope: The request.
        grid: The grid that will send it, which gives the Flower run's id.
    """
    try:
        return Message(envelope.to_content(), node, kind)
    except RuntimeError:  # Outside Flower's runtimes, nothing fills in the metadata.
        metadata = Metadata(grid.run.run_id, "", 1, node, "", "", time.time(), DEFAULT_TTL, kind)
        return make_message(metadata, envelope.to_content())
