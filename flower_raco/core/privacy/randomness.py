"""Randomness from the ChaCha20 stream cipher. NumPy's generators can be predicted."""

import hashlib
import json
import math
import secrets
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints, Mask

TAIL = 2_048
"""Where the sampler's tails end, which a share of delta pays for.

Exponential draws end just past this, and normal ones at 64 deviations.
"""
ROUGHNESS = 2.0**-33
"""The most by which rounding changes the chance of a draw's outcome, as a share of that chance.

An outcome is a bin at least 1/64 wide. A pair of normal draws is within 2**-42 of the ideal pair
for the same uniform numbers. Along each of its bin's four edges, the density is at most 100 times
the bin's chance per unit of width, which is reached 64 deviations out.
"""

_ONE = np.float64(1).view(np.uint64)
_REDRAWN_BELOW = 2.0**-8
"""`exponential` redraws uniform numbers below this, whose logarithms lie too far apart."""


class Randomness:
    """One ChaCha20 stream, and the draws from it that make samples, noise and masks."""

    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    @classmethod
    def for_use(cls, seed: int | None, *use: str | int) -> Self:
        """A stream keyed by the operating system.

        With a seed, it is keyed by that and by `use`, and is not private.
        """
        if seed is None:
            return cls(secrets.token_bytes(32))
        return cls(hashlib.sha256(json.dumps([int(seed), *use]).encode()).digest())

    def words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self._stream.update(bytes(8 * count)), dtype="<u8")

    def bits(self, count: int, width: int | Ints) -> Ints:
        """Whole numbers from 0 and below 2**width, all equally likely."""
        return self.words(count).view(np.int64) & ((1 << width) - 1)

    def bernoulli(self, count: int, probability: float | Floats) -> Mask:
        """Draw booleans, each true with this probability, or with at most 2**-52 less."""
        return self.bits(count, 52) < np.floor(probability * 2.0**52)

    def uniform(self, count: int) -> Floats:
        """Draw uniformly from 2**52 evenly spaced values, strictly between 0 and 1."""
        bits = self.words(count) >> np.uint64(12)
        bits |= _ONE  # They are now the fraction of a double between 1 and 2.
        values = bits.view(np.float64)
        values -= 1 - 2.0**-53
        return values

    def exponential(self, count: int, xp: Any = np) -> Floats:
        """Draw standard exponential values, as finely spaced in the tail as near zero.

        Past any point, the rest of a value is a fresh draw. The tail ends just past `TAIL`.
        """
        values, passed = self.uniform(count), 0
        far, stride = np.flatnonzero(values < _REDRAWN_BELOW), -math.log(_REDRAWN_BELOW)
        xp.log(logs := xp.asarray(values, device="cpu"), out=logs)
        np.negative(values, out=values)
        while len(far) and passed * stride < TAIL:
            again, passed = self.uniform(len(far)), passed + 1
            values[far] = passed * stride - np.log(again)
            far = far[again < _REDRAWN_BELOW]
        return values

    def normal(self, count: int, xp: Any = np) -> Floats:
        """Draw standard normal values, by Box and Muller's method.

        `xp` may be torch, whose sines and logarithms are several times as fast.
        """
        pairs = (count + 1) // 2
        radius, angle = self.exponential(pairs, xp), self.uniform(pairs)
        radius += radius
        angle *= 2 * np.pi
        first, second = xp.asarray(values := np.empty((2, pairs)), device="cpu")
        xp.cos(xp.asarray(angle, device="cpu"), out=first)
        xp.sin(xp.asarray(angle, device="cpu"), out=second)
        values *= np.sqrt(radius, out=radius)
        return values.ravel()[:count]
