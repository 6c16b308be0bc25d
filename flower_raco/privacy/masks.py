"""Secure sums: pairwise masks over 64-bit fixed-point numbers, which cancel only in the total."""

import math
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from flower_raco.arrays import Floats
from flower_raco.privacy.plan import Plan, Release
from flower_raco.privacy.randomness import Randomness

MAX_ROWS = 10**9
"""Over all sites. No total can overflow below it."""

Words = NDArray[np.uint64]


class MaskKey:
    """A site's long-term X25519 key."""

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self._shared: dict[str, bytes] = {}
        self.public = self._private.public_key().public_bytes_raw().hex()

    def shared_with(self, peer: str) -> bytes:
        """Raises ValueError for a key whose shared secret anyone could guess."""
        if peer not in self._shared:
            public = X25519PublicKey.from_public_bytes(bytes.fromhex(peer))
            self._shared[peer] = self._private.exchange(public)
        return self._shared[peer]

    def mask(self, words: Words, peers: Iterable[str], context: bytes) -> Words:
        """Add one stream for each peer, which subtracts the same if it has the same `context`."""
        for peer in peers:
            pair = "".join(sorted([self.public, peer])).encode()
            derive = HKDF(SHA256(), 32, salt=None, info=b"flower-raco mask 1" + pair + context)
            stream = Randomness(derive.derive(self.shared_with(peer))).words(len(words))
            words = words + stream if self.public < peer else words - stream
        return words


def to_fixed_point(vector: Floats, plan: Plan, release: Release) -> Words:
    return np.rint(vector / _unit(plan, release)).astype(np.int64).view(np.uint64)


def from_fixed_point(words: Words, plan: Plan, release: Release) -> Floats:
    return words.view(np.int64).astype(np.float64) * _unit(plan, release)


def is_plausible(total: Floats, plan: Plan, release: Release) -> bool:
    """Whether honest sites could have sent this. Masks that fail to cancel leave far more."""
    return bool((np.abs(total) <= _largest(plan, release)).all())


def _largest(plan: Plan, release: Release) -> float:
    """A row adds at most 1 to any coordinate."""
    sigma = max(plan.sigma(release, part.statistic) for part in release.parts)
    return MAX_ROWS + sigma * (100 + math.sqrt(plan.wishart_columns(release)))


def _unit(plan: Plan, release: Release) -> float:
    """A power of two that leaves the largest total 4 bits of room."""
    return 2.0 ** (math.ceil(math.log2(_largest(plan, release))) - 59)
