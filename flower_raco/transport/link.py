"""The coordinator's connection to a SuperLink, the Flower server that relays a run's messages.

Normally the SuperLink's executor runs the coordinator's code. Here the coordinator starts a Flower
run and claims that run's task itself, so the training and its files stay on its own machine.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import httpx
from flwr.app import Error, Message, Metadata
from flwr.app.message import make_message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import message_from_proto, run_from_proto
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

from flower_raco.core.base.errors import UserError
from flower_raco.transport.fleet import TIMEOUT, Arrival

AppFiles = Callable[[], Mapping[str, str]]
"""A function that returns the texts of a Flower app's files, by name.

It is called again for each attempt to start a Flower run.
"""
_TRIES = 10
"""How many Flower runs to start, at most, if the SuperLink keeps executing them itself."""


class _Grid(HttpGrid):
    """Flower's HTTP grid, except that a lost connection raises an error and is not retried."""

    def __init__(self, address: str, certificate: bytes | None, token: str) -> None:
        super().__init__(address, False, certificate, token=token)
        self._retry_invoker = None  # type: ignore[assignment]
        self._runtime_client._client.timeout = TIMEOUT
        self._arriving: dict[str, tuple[Metadata, Arrival]] = {}
        """The replies that are still arriving, by the id of the message that each answers.

        The SuperLink announces a reply only once, so it cannot be asked about those ids again.
        """

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the complete replies. A slow or killed site does not hold up the others."""
        client, wanted = self._runtime_client, set(message_ids)
        request = runtime.PullAppMessagesRequest(message_ids=wanted - set(self._arriving))
        pulled = client.PullMessages(request)
        for bare, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            metadata = message_from_proto(bare).metadata
            arrival = Arrival(client, self.node, self.run.run_id, tree)
            self._arriving[metadata.reply_to_message_id] = metadata, arrival
        replies = []
        for asked in wanted & set(self._arriving):
            if reply := _fetch_reply(*self._arriving[asked]):
                del self._arriving[asked]
                replies.append(reply)
        return replies

    def beat(self) -> bool:
        """Send a heartbeat, and return whether it was accepted. If not, Flower soon sends another.

        Errors are not raised, because they would end the heartbeat thread. If the run has ended,
        the next exchange of messages will show that.
        """
        try:
            response = self._runtime_client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())
        except (httpx.HTTPError, ValueError):  # A ValueError means a garbled response.
            return False
        return response.success


def _fetch_reply(metadata: Metadata, arrival: Arrival) -> Message | None:
    """Return a reply if it is complete, None if not yet, or an error message if it is lost."""
    try:
        return arrival.fetch()
    except (ObjectPullError, ValueError):  # Its upload has expired, or it is malformed.
        return make_message(metadata, error=Error(ErrorCode.MESSAGE_UNAVAILABLE))


@contextmanager
def grid_at(address: str, certificate: bytes | None, app: AppFiles) -> Iterator[HttpGrid]:
    """Start a Flower run at a SuperLink, and keep it alive for the length of a block.

    Args:
        address: The SuperLink's address, as "HOST:PORT".
        certificate: The certificate of the SuperLink or its authority, or None to trust the public
            certificate authorities.
        app: Returns the files of the run's app. Only stock SuperNodes run the ClientApp in them.

    Yields:
        The Flower `Grid` through which to send messages to the sites.

    Raises:
        UserError: If the SuperLink's own executor claims every run that is started.
    """
    with closing(_Grid(address, certificate, _claim_task(address, certificate, app))) as grid:
        client = grid._runtime_client
        grid.set_run(run_from_proto(client.PullTaskInput(runtime.PullTaskInputRequest()).run))
        heartbeat, status = HeartbeatSender(grid.beat), SubStatus.FAILED
        heartbeat.start()
        try:
            yield grid
            status = SubStatus.COMPLETED
        finally:
            heartbeat.stop()
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=status))


def _claim_task(address: str, certificate: bytes | None, app: AppFiles) -> str:
    """Start a Flower run, claim the task of executing it, and return the task's access token."""
    with (
        closing(ControlHttpClient.from_server_address(address, False, certificate, [])) as control,
        closing(RuntimeHttpClient.from_server_address(address, False, certificate, [])) as executor,
    ):
        for _ in range(_TRIES):
            files = {name: text.encode() for name, text in app().items()}
            content, _ = build_fab_from_files(files)
            digest = hashlib.sha256(content).hexdigest()
            control.StartRun(StartRunRequest(fab=Fab(hash_str=digest, content=content)))
            task = executor.AcquireTask(runtime.AcquireTaskRequest(agentapp_fab_hashes=[digest]))
            if task.token:
                return task.token
    raise UserError("the SuperLink executes each run itself; restart it with --isolation process")
