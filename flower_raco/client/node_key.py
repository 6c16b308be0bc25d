"""The key by which a SuperLink knows a site's node. It has no part in the masks."""

from contextlib import suppress

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from flower_raco.client.site_file import Serve
from flower_raco.errors import UserError
from flower_raco.files import write_atomically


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
