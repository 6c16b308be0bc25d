"""A Flower grid whose nodes are function calls."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run

_FIRST_NODE = 2  # Node 1 is Flower's SuperLink.


class InProcessGrid(Grid):
    """Runs one ClientApp as each of so many nodes, numbered as in Flower's own simulation."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        self._app = app
        self._run = Run.create_empty(run_id=1)
        self._contexts = {
            node: Context(1, node, {"partition-id": at, "num-partitions": nodes}, RecordDict(), {})
            for at, node in enumerate(range(_FIRST_NODE, _FIRST_NODE + nodes))
        }
        self._ids = map(str, count(1))
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(self, *given: Any, **named: Any) -> Message:
        raise NotImplementedError("Flower has deprecated this; call Message itself")

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            # Flower's own grids set the id in the same way: it has no setter.
            ids.append(message_id := next(self._ids))
            message.metadata.__dict__["_message_id"] = message_id
            context = self._contexts[message.metadata.dst_node_id]
            self._replies[message_id] = self._app(message, context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
