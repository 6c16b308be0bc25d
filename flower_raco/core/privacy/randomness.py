"""Random draws from the ChaCha20 stream cipher, because NumPy's generators can be predicted."""

import hashlib
import json
import math
import secrets
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache, partial
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Floats, Ints, Mask
from flower_raco.core.base.blocks import BLOCK, slices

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
LONG_DRAW = 2**16
"""Above this many normal draws, each block has its own stream, so that any thread can draw it."""

_ONE = np.float64(1).view(np.uint64)
_REDRAWN_BELOW = 2.0**-8
"""`exponential` redraws any uniform number below this, where logarithms are coarsely spaced."""
_SECTOR_BITS = 14
"""How many of an angle's 52 random bits choose a sector of the circle. See `_directions`."""
_FEW_PAIRS = 2**10
"""For fewer pairs of normal draws, NumPy's sine and cosine are faster than `_directions`."""
_WORDS_PER_COUNT = 8
"""How many 64-bit words ChaCha20 gives for each value of its counter."""
_ZEROS = memoryview(bytes(8 * BLOCK))
"""The text that is encrypted, so that the result is the cipher's own stream."""


class Randomness:
    """One ChaCha20 stream, from which samples, noise and masks are drawn.

    Args:
        key: The cipher's 32-byte key. The same key gives the same draws.
        skipped: How many of the stream's words to pass over. It must be a multiple of 8.
    """

    def __init__(self, key: bytes, skipped: int = 0) -> None:
        counter = (skipped // _WORDS_PER_COUNT).to_bytes(16, "little")
        self._stream = Cipher(algorithms.ChaCha20(key, counter), mode=None).encryptor()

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

    def branch(self) -> "Randomness":
        """Return an independent stream, whose key is the next 32 bytes of this one."""
        return Randomness(self.words(4).tobytes())

    def words(self, count: int) -> NDArray[np.uint64]:
        """Return uniformly random 64-bit unsigned integers.

        Args:
            count: The number of draws.
        """
        words = np.empty(count, "<u8")
        for start in range(0, count, BLOCK):
            room = words[start : start + BLOCK].data.cast("B")
            self._stream.update_into(_ZEROS[: len(room)], room)
        return words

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
        bits = self.words(count)
        bits >>= np.uint64(12)
        bits |= _ONE  # The random bits are now the mantissa of a double between 1 and 2.
        values = bits.view(np.float64)
        values -= 1 - 2.0**-53
        return values

    def exponential(self, count: int) -> Floats:
        """Return standard exponential draws, which are as finely spaced in the tail as near zero.

        The distribution is memoryless, so a draw that passes a fixed point is replaced by that
        point plus a fresh draw. The tail ends just beyond `TAIL`.

        Args:
            count: The number of draws.
        """
        values, redraws = self.uniform(count), 0
        far, stride = (values < _REDRAWN_BELOW).nonzero()[0], -math.log(_REDRAWN_BELOW)
        np.log(values, out=values)
        np.negative(values, out=values)
        while len(far) and redraws * stride < TAIL:
            again, redraws = self.uniform(len(far)), redraws + 1
            values[far] = redraws * stride - np.log(again)
            far = far[again < _REDRAWN_BELOW]
        return values

    def normal(self, count: int) -> Floats:
        """Return standard normal draws, by the Box-Muller method.

        Args:
            count: The number of draws.
        """
        pairs = (count + 1) // 2
        radius = self.exponential(pairs)
        radius += radius
        np.sqrt(radius, out=radius)
        if pairs < _FEW_PAIRS:
            angles = self.uniform(pairs) * (2 * np.pi)
            return np.concatenate([np.cos(angles) * radius, np.sin(angles) * radius])[:count]
        directions, values = _directions(self.words(pairs)), np.empty((2, pairs))
        np.multiply(directions.real, radius, out=values[0])
        np.multiply(directions.imag, radius, out=values[1])
        return values.ravel()[:count]

    def normal_blocks(self, count: int) -> list[Callable[[], Floats]]:
        """Return, for each `BLOCK` of a vector, a function that gives its standard normal draws.

        Each function is to be called once. The draws do not depend on the order of the calls, or on
        the threads that make them.

        Args:
            count: The vector's number of entries.
        """
        if count <= LONG_DRAW:
            return [partial(self.normal, count)]
        blocks = slices(slice(0, count), BLOCK)
        return [partial(self.branch().normal, block.stop - block.start) for block in blocks]


class DrawnAhead(Randomness):
    """A stream whose first `normal_blocks` is drawn by other threads, before it is asked for.

    It gives just the draws that a `Randomness` with the same key would.

    Args:
        key: The cipher's 32-byte key.
        count: The number of normal draws that will be asked for. It must exceed `LONG_DRAW`.
        pool: The threads that draw.
    """

    def __init__(self, key: bytes, count: int, pool: Executor) -> None:
        super().__init__(key)
        self._started = {count: [pool.submit(draw) for draw in super().normal_blocks(count)]}

    def normal_blocks(self, count: int) -> list[Callable[[], Floats]]:
        """Hand over the draws that were started. A second call gets new ones."""
        started = self._started.pop(count, None)
        return [each.result for each in started] if started else super().normal_blocks(count)


def _directions(words: NDArray[np.uint64]) -> NDArray[np.complex128]:
    """Return exp(2 pi i u) for the uniform number u that `Randomness.uniform` makes of each word.

    This takes a fifth of the time of NumPy's sine and cosine. The first bits of u choose a sector
    of the circle, whose middle is looked up. The other bits turn it by an angle x below 2**-12. Two
    terms of the series of cos x and sin x then leave out less than 2**-53. With all roundings the
    error is under 2**-49, and so under 2**-43 at the largest radius, as `ROUGHNESS` requires.

    The words are overwritten.
    """
    low_bits = 52 - _SECTOR_BITS
    directions = _sector_middles().take((words >> np.uint64(64 - _SECTOR_BITS)).view(np.int64))
    words >>= np.uint64(12)
    words &= np.uint64(2**low_bits - 1)
    words |= _ONE
    angles = words.view(np.float64)
    angles -= 1 + 2.0 ** -(_SECTOR_BITS + 1)  # This is exact, and so is the next line.
    angles += 2.0**-53
    angles *= 2 * np.pi
    turns, series = np.empty_like(directions), angles * angles
    series *= -1 / 2
    np.add(series, 1, out=turns.real)
    series *= 1 / 3
    series += 1
    np.multiply(series, angles, out=turns.imag)
    directions *= turns
    return directions


@cache
def _sector_middles() -> NDArray[np.complex128]:
    """Return the point of the unit circle in the middle of each of its equal sectors."""
    quarter = 2**_SECTOR_BITS // 4
    angles = (np.arange(quarter) + 0.5) * (np.pi / 2 / quarter)
    first = np.cos(angles) + 1j * np.sin(angles)
    return np.concatenate([first, 1j * first, -first, -1j * first])
