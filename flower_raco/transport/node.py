"""The key by which a SuperLink knows a site's node. It has no part in the masks."""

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


def node_key(settings: Serve) -> ec.EllipticCurvePrivateKey:
    """Read the key, or make one in the format that `flwr supernode register` takes."""
    path = settings.node_key
    if not path.exists():
        private = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
        made = ec.generate_private_key(ec.SECP384R1())
        public = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        write_atomically(settings.public_node_key, made.public_key().public_bytes(*public))
        secret = made.private_bytes(*private, serialization.NoEncryption())
        write_atomically(path, secret, secret=True)
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise UserError(f"{path} is not an ECDSA private key in OpenSSH's format with no passphrase")


BUSY_POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 1.0
"""Each poll costs the SuperLink some milliseconds, so a site polls fast only during a training."""
BUSY_SECONDS = 10.0
"""How long after its last reply a site expects another round."""
RETRY_SECONDS = 2.0


def serve(path: Path) -> None:
    """Answer the SuperLink's messages until interrupted. It is safe to be killed at any moment."""
    file = SiteFile.load(path)
    if not (address := file.serve.superlink):
        raise UserError(f'{path}: serving needs superlink = "HOST:PORT" under [serve]')
    file.open_ledger().close()
    file.open_key()
    file.open_serving_key()
    line, trouble = _line_of(address, file.serve), ""
    service = Service(path.absolute(), line.before_silence)
    file.serve.approvals.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(file.serve.approvals / ".lock", f"another process is serving {path}"):
        _log_to(file.log)
        log.info("serving as %s", file.name)
        try:
            _delete_needless_snapshots(path)
            while True:
                try:
                    with line.joined() as node:
                        log.info("joined the SuperLink at %s as node %d", address, node)
                        trouble = ""
                        _answer_all(line, service)
                except Exception as error:  # Joining anew tells the coordinator to ask again.
                    if trouble != (trouble := _explained(error, file.serve)):
                        log.warning("%s; trying again", trouble)
                time.sleep(RETRY_SECONDS)
        except KeyboardInterrupt:
            log.info("stopped")


def _delete_needless_snapshots(path: Path) -> None:
    try:
        Service(path).delete_needless_snapshots()
    except (UserError, OSError) as error:  # The operator can mend this while the site serves.
        log.warning("could not delete the snapshots that are not needed: %s", error)


def _line_of(address: str, settings: Serve) -> FleetConnection:
    key, id_file = node_key(settings), settings.approvals / ".node-id"
    try:
        return FleetConnection(address, settings.certificate, key, id_file)
    except (OSError, ssl.SSLError) as error:
        raise UserError(f"cannot use the certificate {settings.certificate}: {error}") from None


def _answer_all(line: FleetConnection, service: Service) -> None:
    busy_until = 0.0
    while True:
        if message := line.receive():
            try:
                line.send(service(message))
            except httpx.HTTPStatusError:
                log.warning("the SuperLink did not take a reply, as when its run has ended")
            busy_until = time.monotonic() + BUSY_SECONDS
        time.sleep(BUSY_POLL_SECONDS if time.monotonic() < busy_until else IDLE_POLL_SECONDS)


def _explained(error: Exception, settings: Serve) -> str:
    if isinstance(error, NotAdmitted):
        return (
            f"the SuperLink does not admit this node: the coordinator must register "
            f"{settings.public_node_key.name}, and the clocks must agree within 5 s"
        )
    if isinstance(error, httpx.TransportError):
        return f"no line to the SuperLink at {settings.superlink}: {error}"
    if isinstance(error, httpx.HTTPStatusError):
        return f"the SuperLink answered {error.response.status_code}"
    return f"dropped a message: {error}"


class _OneLine(logging.Formatter):
    """A log format in which a coordinator's words cannot start a line or steer a terminal."""

    longest = 500

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)[: self.longest])


def _log_to(path: Path) -> None:
    path.touch(0o600)
    log.setLevel(logging.INFO)
    log.propagate = False
    log.handlers = [logging.StreamHandler(), logging.FileHandler(path, encoding="utf-8")]
    for handler in log.handlers:
        handler.setFormatter(_OneLine("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S%z"))
