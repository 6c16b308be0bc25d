"""A heartbeat counts only if the SuperLink accepts it. The SuperLink here is a mock."""

from unittest.mock import Mock

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.proto.fleet_pb2 import PullMessagesResponse
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatResponse
from flwr.proto.runtime_pb2 import SendTaskHeartbeatResponse

from flower_raco.transport.fleet import FleetConnection, NotAdmitted
from flower_raco.transport.link import _Grid

ACCEPTED, REJECTED = (SendNodeHeartbeatResponse(success=each) for each in (True, False))
ERRORS = [
    httpx.ReadTimeout("no answer"),
    httpx.HTTPStatusError("busy", request=Mock(), response=httpx.Response(503)),
    ValueError("a garbled response"),
]


@pytest.fixture
def connection(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "flower_raco.transport.fleet.FleetHttpClient.from_server_address", fake_client
    )
    return FleetConnection("unused", None, ec.generate_private_key(ec.SECP384R1()), tmp_path / "id")


def fake_client(*_):
    client = Mock(_client=Mock(headers={}))
    client.PullMessages.return_value = PullMessagesResponse()
    return client


@pytest.mark.parametrize("failure", [*ERRORS, REJECTED])
def test_the_poll_after_a_failed_heartbeat_sends_another(connection, failure):
    heartbeat = connection._client.SendNodeHeartbeat
    heartbeat.side_effect = [ACCEPTED, failure, ACCEPTED]
    connection.receive()
    with pytest.raises(NotAdmitted if failure is REJECTED else type(failure)):
        connection.stay_online(300)
    connection.receive()
    assert heartbeat.call_count == 3


def test_an_accepted_heartbeat_is_not_repeated_while_it_lasts(connection):
    heartbeat = connection._client.SendNodeHeartbeat
    heartbeat.return_value = ACCEPTED
    connection.stay_online(300)
    connection.receive()
    connection.stay_online(200)
    assert [call.args[0].heartbeat_interval for call in heartbeat.call_args_list] == [330]


@pytest.mark.parametrize("failure", [*ERRORS, REJECTED])
def test_a_failed_heartbeat_does_not_drop_a_message_that_is_arriving(connection, failure):
    connection._client.SendNodeHeartbeat.side_effect = [ACCEPTED, failure]
    message = Mock()

    def fetch(before_object):
        before_object(10)
        return message

    connection._arriving.append(Mock(fetch=fetch))
    assert connection.receive() is message
    assert connection._client.SendNodeHeartbeat.call_count == 2


@pytest.mark.parametrize("failure", [*ERRORS, SendTaskHeartbeatResponse(success=False)])
def test_the_coordinator_has_a_failed_heartbeat_repeated(failure):
    grid = Mock()
    accepted = SendTaskHeartbeatResponse(success=True)
    grid._runtime_client.SendTaskHeartbeat.side_effect = [failure, accepted]
    assert [_Grid.beat(grid), _Grid.beat(grid)] == [False, True]
