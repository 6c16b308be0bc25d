"""Randomness from the ChaCha20 stream cipher. NumPy's generators can be predicted."""

import hashlib
import json
import secrets
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from flower_raco.arrays import Floats


class Randomness:
    def __init__(self, key: bytes) -> None:
        self._stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    @classmethod
    def for_use(cls, seed: int | None, *use: str | int) -> Self:
        """Keyed by the operating system; or by a seed and its use, which is not private."""
        if seed is None:
            return cls(secrets.token_bytes(32))
        return cls(hashlib.sha256(json.dumps([int(seed), *use]).encode()).digest())

    def words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self._stream.update(bytes(8 * count)), dtype="<u8")

    def uniform(self, count: int) -> Floats:
        """Evenly spaced values, strictly between 0 and 1."""
        values = (self.words(count) >> np.uint64(12)).view(np.int64).astype(np.float64)
        values += 0.5
        values *= 2.0**-52
        return values

    def normal(self, count: int, xp: Any = np) -> Floats:
        """By Box and Muller's method. `xp` may be torch, whose sines are ten times as fast."""
        values = self.uniform(count + count % 2)
        first, second = xp.asarray(values, device="cpu").reshape(2, -1)
        radius, angle = xp.sqrt(-2 * xp.log(first)), 2 * np.pi * second
        xp.multiply(radius, xp.cos(angle), out=first)
        xp.multiply(radius, xp.sin(angle), out=second)
        return values[:count]

    def gamma(self, shape: float, count: int) -> Floats:
        from scipy.special import gammainccinv

        return np.asarray(gammainccinv(shape, self.uniform(count)), np.float64)
