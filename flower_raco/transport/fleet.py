"""A serving site's connection to a SuperLink, the Flower server that relays a run's messages.

The SuperLink belongs to the coordinator, and is not trusted. So the connection calls only the parts
of Flower's Fleet API that move messages, and never asks for a run's app. It also limits the size of
every response, and follows no redirect.

Flower transfers a message as a tree of *objects*, each uploaded and downloaded by itself.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common import constant
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as transfers
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    inflate_object_from_contents,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from flower_raco.core.base.files import write_atomically
from flower_raco.core.site.protocol import MAX_BODY_BYTES, MAX_HEADER_BYTES, PIECE_BYTES

_OBJECTS_OF_ONE_PIECE = 3
"""Flower sends a short message in three parts: the message, its content and a `ConfigRecord`."""
_MOST_OBJECTS = _OBJECTS_OF_ONE_PIECE + MAX_BODY_BYTES // PIECE_BYTES
_MOST_BYTES = MAX_HEADER_BYTES + MAX_BODY_BYTES
_PIECE_SECONDS = 180.0
"""The longest that the SuperLink waits for one part (object) of a message to upload."""
TIMEOUT = httpx.Timeout(30.0, read=_PIECE_SECONDS, write=_PIECE_SECONDS)
"""The time limits of a request. On a slow network, one transfer can exceed Flower's usual 30 s."""
_OFFLINE_SECONDS = 2.0
"""How long a restarted node stays offline.

A node gets its old id back, so a coordinator learns of a restart only by finding it offline.
"""
_MOST_ARRIVING = 2
"""How many incomplete messages are kept.

If a message's sender is killed, the message is never completed. Later messages then push it out.
"""


class NotAdmitted(Exception):
    """The SuperLink does not know the node's key, or has another node online with it."""


def _require_small(response: httpx.Response) -> None:
    """Refuse a response of large or unknown size before reading it, to protect the memory."""
    length = int(response.headers.get("content-length", _MOST_BYTES + 1))
    if length > _MOST_BYTES or {"content-encoding", "transfer-encoding"} & set(response.headers):
        raise ValueError("the SuperLink's response is too large, or does not state its size")


class Arrival:
    """A message that the SuperLink has announced, but whose parts (objects) may be uploading.

    Args:
        client: The client through which to download the objects.
        node: The node that receives the message.
        run: The id of the Flower run that the message belongs to.
        tree: The ids of the message's objects.
    """

    def __init__(
        self, client: FleetHttpClient | RuntimeHttpClient, node: Node, run: int, tree: ObjectTree
    ) -> None:
        self._id = tree.object_id
        self._object_ids = {each.object_id for each in objects.iterate_object_tree(tree)}
        self._downloaded: dict[str, bytes] = {}
        self._pull = transfers.make_pull_object_fn_protobuf(client.PullObject, node, run)
        self._confirm = transfers.make_confirm_message_received_fn_protobuf(
            client.ConfirmMessageReceived, node, run
        )

    def fetch(self, before_object: Callable[[int], None] = lambda count: None) -> Message | None:
        """Download the parts (objects) of the message that are ready, without waiting for the rest.

        Flower's own function for this would sleep for seconds whenever an object is missing.

        Args:
            before_object: Called before each download, with the message's number of objects.

        Returns:
            The message if it is complete, or else None.

        Raises:
            ValueError: If the message is too large, or the objects do not form a message.
        """
        for name in self._object_ids - set(self._downloaded):
            received = sum(map(len, self._downloaded.values()))
            if len(self._object_ids) > _MOST_OBJECTS or received > _MOST_BYTES:
                raise ValueError("the message is too large")
            before_object(len(self._object_ids))
            try:
                self._downloaded[name] = self._pull(name)
            except ObjectUnavailableError:
                return None
        self._confirm(self._id)
        message = inflate_object_from_contents(self._id, self._downloaded)
        if not isinstance(message, Message):
            raise ValueError("the downloaded objects do not form a Flower message")
        message.metadata.__dict__["_message_id"] = self._id  # Flower has no setter for it.
        return message


class FleetConnection:
    """A node's connection to a SuperLink, over which it receives messages and replies.

    Heartbeats tell the SuperLink that the node is online. They are sent from the main thread, since
    the delays of a separate thread would reveal when the site is working on its records.

    Args:
        address: The SuperLink's address, as "HOST:PORT".
        certificate: The certificate of the SuperLink or its authority, or None to trust the public
            certificate authorities.
        key: The private key that identifies the node.
        id_file: Where to keep the node's id between restarts.
    """

    def __init__(
        self, address: str, certificate: Path | None, key: EllipticCurvePrivateKey, id_file: Path
    ) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        roots = str(certificate) if certificate else None
        self._client = FleetHttpClient.from_server_address(address, False, roots, [signer])
        http = self._client._client
        http.follow_redirects = False  # A redirect could lead into the site's own network.
        http.headers["accept-encoding"] = "identity"
        http.timeout, http.event_hooks = TIMEOUT, {"response": [_require_small]}
        self._public, self._id_file = public_key_to_bytes(key.public_key()), id_file
        self._node, self._online_until = Node(), 0.0
        self._arriving: deque[Arrival] = deque(maxlen=_MOST_ARRIVING)

    @contextmanager
    def joined(self) -> Iterator[int]:
        """Keep the node online at the SuperLink for the length of a block.

        The SuperLink would count a killed process as online for minutes. So the node's id is saved,
        and the next process reports that id as offline before it joins.

        Yields:
            The node's id.

        Raises:
            NotAdmitted: If the SuperLink rejects the node.
        """
        if self._id_file.exists():
            self._sign_off(int(self._id_file.read_text()))
            time.sleep(_OFFLINE_SECONDS)
        interval = constant.HEARTBEAT_DEFAULT_INTERVAL
        request = fleet.ActivateNodeRequest(public_key=self._public, heartbeat_interval=interval)
        try:
            node = self._client.ActivateNode(request).node_id
        except httpx.HTTPStatusError as error:
            raise NotAdmitted from error
        self._node, self._online_until = Node(node_id=node), 0.0
        self._arriving.clear()
        try:
            write_atomically(self._id_file, str(node))
            yield node
        finally:
            self._sign_off(node)

    def stay_online(self, seconds: float = 0.0) -> None:
        """Send a heartbeat, unless the last accepted one keeps the node online for long enough.

        Args:
            seconds: How long the node is about to be silent.

        Raises:
            NotAdmitted: If the SuperLink answers that it does not know the node.
        """
        now, wanted = time.monotonic(), seconds + constant.HEARTBEAT_DEFAULT_INTERVAL
        if now + wanted <= self._online_until:
            return
        interval = min(wanted, constant.HEARTBEAT_MAX_INTERVAL)
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=interval)
        self._online_until = 0.0  # If this heartbeat fails, the next poll sends another.
        if not self._client.SendNodeHeartbeat(request).success:
            raise NotAdmitted
        self._online_until = now + constant.HEARTBEAT_PATIENCE * interval

    def before_silence(self, seconds: float) -> None:
        """Ask the SuperLink to count the node as online while it works. A failure is ignored.

        The next call to `receive` sends another heartbeat, and raises an error if that fails too.

        Args:
            seconds: How long the work may take.
        """
        with suppress(httpx.HTTPError, NotAdmitted, ValueError):  # ValueError: a bad response.
            self.stay_online(seconds)

    def receive(self) -> Message | None:
        """Return a message that has arrived completely, or None if there is none yet.

        An incomplete message does not hold up later ones.
        """
        self.stay_online()
        pulled = self._client.PullMessages(fleet.PullMessagesRequest(node=self._node))
        for bare, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            self._arriving.append(Arrival(self._client, self._node, bare.metadata.run_id, tree))
        for arrival in list(self._arriving):
            try:
                message = arrival.fetch(self._before_object)
            except (httpx.HTTPStatusError, ObjectPullError):  # Its run or its upload has ended.
                self._arriving.remove(arrival)
                continue
            if message:
                self._arriving.remove(arrival)
                return message
        return None

    def send(self, reply: Message) -> None:
        """Upload a reply to the SuperLink.

        Args:
            reply: The reply to a message from `receive`.
        """
        with objects.no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            parts, tree = objects.get_all_nested_objects(reply), objects.get_object_tree(reply)
        bare = remove_content_from_message(reply) if reply.has_content() else reply
        request = fleet.PushMessagesRequest(
            node=self._node, messages_list=[message_to_proto(bare)], message_object_trees=[tree]
        )
        pushed = self._client.PushMessages(request)
        push = transfers.make_push_object_fn_protobuf(
            self._client.PushObject, self._node, reply.metadata.run_id, pushed.session_id
        )
        for name in dict.fromkeys(pushed.objects_to_push):
            self._before_object(len(parts))
            push(name, parts[name].deflate())

    def _before_object(self, count: int) -> None:
        """Keep the node online while one of a message's `count` parts is transferred."""
        self.before_silence(_PIECE_SECONDS if count > _OBJECTS_OF_ONE_PIECE else 0.0)

    def _sign_off(self, node: int) -> None:
        """Tell the SuperLink that a node is offline, if the SuperLink can be reached."""
        with suppress(httpx.HTTPError):
            self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node))
