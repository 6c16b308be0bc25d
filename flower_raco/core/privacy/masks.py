"""Secure sums: pairwise masks over 64-bit whole numbers, which cancel only in the total."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_raco.core.base.arrays import Ints
from flower_raco.core.privacy.randomness import Randomness


class MaskKey:
    """A site's long-term X25519 key, from which it derives the masks on its replies."""

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self._shared: dict[str, bytes] = {}
        self.public = self._private.public_key().public_bytes_raw().hex()

    def shared_with(self, peer: str) -> bytes:
        """The secret shared with a peer's key. Raises ValueError if anyone could guess it."""
        if peer not in self._shared:
            public = X25519PublicKey.from_public_bytes(bytes.fromhex(peer))
            self._shared[peer] = self._private.exchange(public)
        return self._shared[peer]

    def mask(self, words: Ints, peers: Iterable[str], context: bytes) -> Ints:
        """Mask a reply with one ChaCha20 stream for each peer, modulo 2**64.

        Of each pair of sites, one adds the stream and the other subtracts it. The two cancel only
        if both sites have the same `context`.
        """
        for peer in peers:
            pair = "".join(sorted([self.public, peer])).encode()
            derive = HKDF(SHA256(), 32, salt=None, info=b"flower-raco mask 1" + pair + context)
            stream = Randomness(derive.derive(self.shared_with(peer))).words(len(words))
            mask = stream.view(np.int64)  # Sums of arrays wrap around.
            words = words + mask if self.public < peer else words - mask
        return words
