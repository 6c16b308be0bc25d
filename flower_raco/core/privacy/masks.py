"""Secure aggregation: pairwise masks over 64-bit integers, which cancel only in the total."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_raco.core.base.arrays import Ints
from flower_raco.core.base.blocks import in_blocks
from flower_raco.core.privacy.randomness import Randomness


class MaskKey:
    """A site's long-term X25519 key, from which it derives the masks on its replies.

    Args:
        secret: The 32 bytes of the private key.
    """

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self._shared: dict[str, bytes] = {}
        self.public = self._private.public_key().public_bytes_raw().hex()
        """The public key, in hexadecimal."""

    def shared_with(self, peer: str) -> bytes:
        """Return the secret that this key shares with a peer's key.

        Args:
            peer: The peer's public key, in hexadecimal.

        Raises:
            ValueError: If the peer's key is malformed, or gives a secret that anyone could guess.
        """
        if peer not in self._shared:
            public = X25519PublicKey.from_public_bytes(bytes.fromhex(peer))
            self._shared[peer] = self._private.exchange(public)
        return self._shared[peer]

    def mask(self, words: Ints, peers: Iterable[str], context: bytes) -> Ints:
        """Return a reply masked with one ChaCha20 stream for each peer, modulo 2**64.

        In each pair of sites, one adds the stream and the other subtracts it.

        Args:
            words: The reply's integers.
            peers: The other sites' public keys, in hexadecimal.
            context: The bytes that identify the round. Two sites' masks cancel only if both sites
                use the same context.
        """
        keys = [(self._stream_key(peer, context), self.public < peer) for peer in peers]
        if not keys:
            return words
        masked = np.empty_like(words)

        def fill(block: slice) -> None:
            total = masked[block]
            total[:] = words[block]
            for key, adds in keys:
                mask = Randomness(key, block.start).words(len(total)).view(np.int64)
                (np.add if adds else np.subtract)(total, mask, out=total)  # Overflow wraps around.

        in_blocks(fill, len(words))
        return masked

    def _stream_key(self, peer: str, context: bytes) -> bytes:
        """Return the key of the stream that this site shares with a peer in one round."""
        pair = "".join(sorted([self.public, peer])).encode()
        derive = HKDF(SHA256(), 32, salt=None, info=b"flower-raco mask 1" + pair + context)
        return derive.derive(self.shared_with(peer))
