"""The main loop of `flower-raco site serve`, with its log and the key that identifies its node.

The loop joins the SuperLink, passes each message to the site's `Service`, and sends back the reply.
After any failure it joins again.
"""

import logging
import ssl
import time
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flower_raco.core.base.errors import UserError, printable
from flower_raco.core.base.files import locked, write_atomically
from flower_raco.core.site.serving import Service, log
from flower_raco.core.site.site_file import Serve, SiteFile
from flower_raco.transport.fleet import FleetConnection, NotAdmitted

_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.1, 1.0
"""The pauses between polls. Polls load the SuperLink, so only a site in mid-run polls often."""
_BUSY_SECONDS = 10.0
"""For how long after its last reply a site expects another round, and so counts as busy."""
_RETRY_SECONDS = 2.0
"""The pause before joining the SuperLink again after a failure."""
_MAX_LOG_CHARACTERS = 500
"""The longest line in the log. A line may quote a coordinator's text, which could be huge."""


def serve(path: Path) -> None:
    """Answer a coordinator's messages until interrupted. The process may be killed at any moment.

    Args:
        path: The site file.

    Raises:
        UserError: If the site is not set up for serving, or another process is serving it.
    """
    file = SiteFile.load(path)
    address = file.serve.superlink
    if not address:
        raise UserError(f'{path}: serving needs superlink = "HOST:PORT" under [serve]')
    # Report a missing ledger or key now, and not only when the first message comes.
    file.open_ledger().close()
    file.open_key()
    file.open_serving_key()
    connection = _connect(address, file.serve)
    service = Service(path.absolute(), connection.before_silence)
    file.serve.approvals.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(file.serve.approvals / ".lock", f"another process is serving {path}"):
        log_to(file.log)
        log.info("serving as %s", file.name)
        try:
            _delete_needless_snapshots(path)
            while True:
                try:
                    with connection.joined() as node:
                        log.info("joined the SuperLink at %s as node %d", address, node)
                        _answer_all(connection, service)
                except Exception as error:  # Joining again tells the coordinator to ask again.
                    log.warning("%s; trying again", _explain(error, file.serve))
                time.sleep(_RETRY_SECONDS)
        except KeyboardInterrupt:
            log.info("stopped")


def node_key(settings: Serve) -> ec.EllipticCurvePrivateKey:
    """Return the key by which a SuperLink knows the site's node. It is not used to mask replies.

    If there is no key yet, one is made, in the format that `flwr supernode register` takes.

    Args:
        settings: The site file's `[serve]` section, which names the key's file.

    Raises:
        UserError: If the file holds any other kind of key.
    """
    path = settings.node_key
    if not path.exists():
        new_key = ec.generate_private_key(ec.SECP384R1())
        public = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        write_atomically(settings.public_node_key, new_key.public_key().public_bytes(*public))
        private = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
        secret = new_key.private_bytes(*private, serialization.NoEncryption())
        write_atomically(path, secret, secret=True)
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise UserError(f"{path} must be an ECDSA private key in OpenSSH's format, with no passphrase")


def _delete_needless_snapshots(path: Path) -> None:
    """Delete stored copies of records that a killed process left behind. Only log a failure."""
    try:
        Service(path).delete_needless_snapshots()
    except (UserError, OSError) as error:  # The operator can fix this while the site serves.
        log.warning("could not delete the snapshots that are no longer needed: %s", error)


def _connect(address: str, settings: Serve) -> FleetConnection:
    """Set up the connection to the SuperLink, without contacting it yet."""
    key, id_file = node_key(settings), settings.approvals / ".node-id"
    try:
        return FleetConnection(address, settings.certificate, key, id_file)
    except (OSError, ssl.SSLError) as error:
        raise UserError(f"cannot use the certificate {settings.certificate}: {error}") from None


def _answer_all(connection: FleetConnection, service: Service) -> None:
    """Poll for messages and answer each one, until the connection fails."""
    busy_until = 0.0
    while True:
        if message := connection.receive():
            try:
                connection.send(service(message))
            except httpx.HTTPStatusError:
                log.warning("the SuperLink rejected a reply; its run may have ended")
            busy_until = time.monotonic() + _BUSY_SECONDS
        time.sleep(_BUSY_POLL_SECONDS if time.monotonic() < busy_until else _IDLE_POLL_SECONDS)


def _explain(error: Exception, settings: Serve) -> str:
    """Describe a failure of the connection for the operator."""
    if isinstance(error, NotAdmitted):
        return (
            f"the SuperLink does not admit this node: the coordinator must register "
            f"{settings.public_node_key.name}, and the clocks must agree within 5 s"
        )
    if isinstance(error, httpx.TransportError):
        return f"cannot reach the SuperLink at {settings.superlink}: {error}"
    if isinstance(error, httpx.HTTPStatusError):
        return f"the SuperLink answered with HTTP status {error.response.status_code}"
    return f"dropped a message: {error}"


def log_to(path: Path) -> None:
    """Send a serving site's log to standard error and to a file.

    Args:
        path: The log file. A new one is readable only by its owner.
    """
    path.touch(0o600)
    log.setLevel(logging.INFO)
    log.propagate = False
    log.filters = [_NoRepeats()]
    log.handlers = [logging.StreamHandler(), logging.FileHandler(path, encoding="utf-8")]
    for handler in log.handlers:
        handler.setFormatter(_OneLine("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S%z"))


class _OneLine(logging.Formatter):
    """A log format in which a coordinator's text cannot start a new line or control a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)[:_MAX_LOG_CHARACTERS])


class _NoRepeats(logging.Filter):
    """A log filter that drops a refusal or a connection failure if it repeats the previous line.

    A coordinator asks again and again while it waits for an approval, and so does a site that waits
    for its SuperLink. Every other line is kept, so that every missed deadline is logged.
    """

    _previous = ""

    def filter(self, record: logging.LogRecord) -> bool:
        line = record.getMessage()
        is_repeat = line == self._previous
        self._previous = line
        return not (is_repeat and (line.startswith("declined:") or line.endswith("trying again")))
