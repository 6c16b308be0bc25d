"""A Flower `Grid` that runs simulated nodes in this process, and a way to address any node."""

import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, NoReturn

from flwr.app import DEFAULT_TTL, Context, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.run import Run

from flower_raco.core.site.protocol import Envelope

_FIRST_NODE = 2  # Node 1 is Flower's SuperLink.


class InProcessGrid(Grid):
    """A Flower `Grid` whose nodes all run one ClientApp in this process.

    The nodes are numbered as in Flower's own simulation.

    Args:
        app: The ClientApp, or a function like one, that answers the messages to every node.
        nodes: How many nodes there are.
    """

    def __init__(self, app: Callable[[Message, Context], Message], nodes: int) -> None:
        self._app = app
        self._run = Run.create_empty(run_id=1)
        self._contexts = {}
        for index, node in enumerate(range(_FIRST_NODE, _FIRST_NODE + nodes)):
            config: dict[str, Any] = {"partition-id": index, "num-partitions": nodes}
            self._contexts[node] = Context(1, node, config, RecordDict(), {})
        self._ids = map(str, count(1))
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        """Set the Flower run that the grid belongs to.

        Args:
            run: The run that the `run` property will return.
        """
        self._run = run

    @property
    def run(self) -> Run:
        """The Flower run that the grid belongs to."""
        return self._run

    def create_message(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        """Fail. Flower's `Grid` requires this method, but has deprecated it."""
        raise NotImplementedError("create_message is deprecated; call Message() instead")

    def get_node_ids(self) -> list[int]:
        """Return the ids of all the nodes."""
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Have each message answered at once, and keep the replies for `pull_messages`.

        Args:
            messages: The messages, each addressed to one node.

        Returns:
            The ids given to the messages, in order.
        """
        ids = []
        for message in messages:
            message_id = next(self._ids)
            ids.append(message_id)
            # The id has no setter, and Flower's own grids set it in the same way.
            message.metadata.__dict__["_message_id"] = message_id
            context = self._contexts[message.metadata.dst_node_id]
            self._replies[message_id] = self._app(message, context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies to some messages. Each reply is returned only once.

        Args:
            message_ids: Ids from `push_messages`.
        """
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Return the nodes' replies to some messages.

        Args:
            messages: The messages, each addressed to one node.
            timeout: Ignored, because every node answers before this returns.
        """
        return self.pull_messages(self.push_messages(messages))


def reaches_real_sites(grid: Grid) -> bool:
    """Return whether a grid belongs to a deployment, and not to a simulation on this machine.

    Args:
        grid: Any Flower grid. A run that no SuperLink has started has no app bundle (FAB).
    """
    return bool(grid.run.fab_hash) and grid.run.primary_task_type != TaskType.SIMULATION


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
