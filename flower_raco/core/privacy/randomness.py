"""Random draws from the ChaCha20 stream cipher, because NumPy's generators can be predicted."""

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
"""Where the sampler's tails are truncated. The accountant reserves a share of delta for this.

Exponential draws end just beyond this value, and normal draws at 64 standard deviations.
"""
ROUGHNESS = 2.0**-33
"""A bound on the relative error that rounding causes in the probability of a draw's outcome.

An outcome is an interval (bin) of values that round alike, at least 1/64 of a standard deviation
wide. A pair of normal draws is within 2**-42 of the ideal pair for the same uniform numbers. Along
each of the four edges of the pair's bin, the density is at most 100 times the bin's probability per
unit of width. That worst case is reached 64 standard deviations from the mean.
"""

_ONE = np.float64(1).view(np.uint64)
_REDRAWN_BELOW = 2.0**-8
"""`exponential` redraws any uniform number below this, where logarithms are coarsely spaced."""


class Randomness:
    """One ChaCha20 stream, from which samples, noise and masks are drawn.

    Args:
        key: The cipher's 32-byte key. The same key gives the same draws.
    """

    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    @classmethod
    def for_use(cls, seed: int | None, *use: str | int) -> Self:
        """Return a stream with a new key from the operating system, or with a key from a seed.

        Args:
            seed: None for a private stream. With a seed, the stream is repeatable and not private.
            *use: Labels, such as a purpose and a round. One seed gives a different stream for each.
        """
        if seed is None:
            return cls(secrets.token_bytes(32))
        return cls(hashlib.sha256(json.dumps([int(seed), *use]).encode()).digest())

    def words(self, count: int) -> NDArray[np.uint64]:
        """Return uniformly random 64-bit unsigned integers.

        Args:
            count: The number of draws.
        """
        return np.frombuffer(self._stream.update(bytes(8 * count)), dtype="<u8")

    def bits(self, count: int, width: int | Ints) -> Ints:
        """Return uniformly random integers from 0 to 2**width - 1.

        Args:
            count: The number of draws.
            width: The number of random bits, for all draws or for each.
        """
        return self.words(count).view(np.int64) & ((1 << width) - 1)

    def bernoulli(self, count: int, probability: float | Floats) -> Mask:
        """Return independent random booleans.

        Args:
            count: The number of draws.
            probability: The probability of True, for all draws or for each. It is rounded down to a
                multiple of 2**-52.
        """
        return self.bits(count, 52) < np.floor(probability * 2.0**52)

    def uniform(self, count: int) -> Floats:
        """Return uniform draws from 2**52 evenly spaced values, strictly between 0 and 1.

        Args:
            count: The number of draws.
        """
        bits = self.words(count) >> np.uint64(12)
        bits |= _ONE  # The random bits are now the mantissa of a double between 1 and 2.
        values = bits.view(np.float64)
        values -= 1 - 2.0**-53
        return values

    def exponential(self, count: int, xp: Any = np) -> Floats:
        """Return standard exponential draws, which are as finely spaced in the tail as near zero.

        The distribution is memoryless, so a draw that passes a fixed point is replaced by that
        point plus a fresh draw. The tail ends just beyond `TAIL`.

        Args:
            count: The number of draws.
            xp: The library that takes the logarithms: NumPy or torch.
        """
        values, redraws = self.uniform(count), 0
        far, stride = np.flatnonzero(values < _REDRAWN_BELOW), -math.log(_REDRAWN_BELOW)
        view = xp.asarray(values, device="cpu")  # It shares its memory with `values`.
        xp.log(view, out=view)
        np.negative(values, out=values)
        while len(far) and redraws * stride < TAIL:
            again, redraws = self.uniform(len(far)), redraws + 1
            values[far] = redraws * stride - np.log(again)
            far = far[again < _REDRAWN_BELOW]
        return values

    def normal(self, count: int, xp: Any = np) -> Floats:
        """Return standard normal draws, by the Box-Muller method.

        Args:
            count: The number of draws.
            xp: NumPy, or torch, whose sines and logarithms are several times as fast.
        """
        pairs = (count + 1) // 2
        radius, angle = self.exponential(pairs, xp), self.uniform(pairs)
        radius += radius
        angle *= 2 * np.pi
        values = np.empty((2, pairs))
        first, second = xp.asarray(values, device="cpu")
        xp.cos(xp.asarray(angle, device="cpu"), out=first)
        xp.sin(xp.asarray(angle, device="cpu"), out=second)
        values *= np.sqrt(radius, out=radius)
        return values.ravel()[:count]
