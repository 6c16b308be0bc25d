"""The kinds of noise, and how each is added to an exact sum and rounded.

The plan and the accountant assume ideal noise, in real numbers. A site has finite precision, and
the low bits of a floating-point reply can reveal the sum beneath the noise. So a reply holds
integers. They count multiples of a public *granularity*, which is a power of two and a multiple of
`exact.UNIT`. Each mechanism's docstring argues why its rounding reveals nothing more.

The noise is added in *shares*. Each site, or else a trusted coordinator, adds a fraction of the
variance, and the honest parties' shares add up to at least the whole.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.blocks import BLOCK, in_blocks
from flower_raco.core.privacy.randomness import ROUGHNESS, TAIL, Randomness

MAX_NOISE_MULTIPLIER = 1e9
"""The largest noise multiplier that a release may have."""
MAX_GRANULARITY = 2.0**30
"""The coarsest granularity allowed. Counted in `exact.UNIT`s, more could overflow 64 bits."""
GAUSSIAN_RESOLUTION = 16
"""The least standard deviation of a share of Gaussian noise, as a multiple of the granularity.

Rounding then adds 0.03% to the variance. `Gaussian` explains why it also hides the low bits.
"""

_LAPLACE_RESOLUTION = 2**12
"""The least ratio of Laplace noise's scale to the granularity. Rounding then costs about 0.01%."""
_WISHART_RESOLUTION = 32 * GAUSSIAN_RESOLUTION
"""The least ratio of a Wishart share's standard deviation to the granularity.

The Gaussian noise that is added before rounding then adds at most 0.1% to the variance.
"""
_COLUMNS_AT_ONCE = 512
"""How many columns of G, the normal matrix of Wishart noise, are held in memory at a time."""
_PRODUCT_ERROR = 2.0**-40
"""A bound on the rounding error in an entry of G G^T, relative to G's largest squared row norm."""
_SPARE_DELTA = 2.0**-20
"""The share of delta that covers the rare Wishart draws whose rounding reveals more than usual."""


class PartNoise(NamedTuple):
    """The noise on one of a round's sums, for a site or coordinator that adds a share of it."""

    span: slice
    """Where the sum lies in the flat vector of all the round's sums."""
    scale: float
    """The scale of the whole noise that the sum needs, and not of one party's share."""
    granularity: float
    """The rounding step: the party reports this sum as integer multiples of it."""


@dataclass(frozen=True)
class Mechanism(ABC):
    """The noise on one round's sums. Each subclass is a kind of noise, which `Plan.noise` builds.

    A subclass must increase (widen) its noise to make up for finite precision. The sum of the
    honest parties' replies must reveal no more than real-valued noise would, apart from the
    sampler's truncated tails, for which the accountant pays.
    """

    name: ClassVar[str]
    """The name by which a plan refers to the mechanism."""
    uses_l1_norm: ClassVar[bool] = False
    """Whether the noise is scaled to the L1 sensitivity, and not to the L2 sensitivity."""
    hides_one_row: ClassVar[bool] = False
    """Whether the noise protects only one row, so that each person must contribute a single row."""

    scales: Sequence[tuple[slice, float]]
    """For each sum, its slice of the round's flat vector and the scale of its whole noise."""
    noise_multiplier: float
    """The ratio of the noise's scale to the sensitivity, for the release as a whole."""
    wishart: tuple[int, int]
    """For Wishart noise, the rows and columns of the normal matrix G. Otherwise (0, 0)."""
    sites: int
    """The number of sites, each of which may add a share of the noise."""
    least_share: float
    """The smallest share of the variance that a party adds, if it adds any."""
    delta: float
    """The plan's delta."""

    @abstractmethod
    def std(self, scale: float, share: float) -> float:
        """Return the standard deviation of the noise that one party adds to a coordinate.

        Args:
            scale: The scale of the whole noise that the sum needs.
            share: The share of the noise's variance that one site or the coordinator adds.
        """

    @abstractmethod
    def granularity(self, scale: float, share: float) -> float:
        """Return the step to which a noisy sum is rounded. Without noise, it is `exact.UNIT`.

        Args:
            scale: The scale of the whole noise that the sum needs.
            share: The share of the noise's variance that one site or the coordinator adds.
        """

    @abstractmethod
    def widening_factor(self) -> float:
        """Return the factor by which the noise must grow to make up for rounding errors.

        It is inf if no factor is enough.
        """

    @abstractmethod
    def noised(self, sums: Ints, share: float, randomness: Randomness) -> Ints:
        """Return the sums plus one party's share of the noise, as counts of the rounding step.

        Args:
            sums: The release's exact sums, in fixed-point units (`exact.UNIT`).
            share: The share of the noise's variance that one site or the coordinator adds, above 0.
            randomness: The stream from which the noise is drawn.
        """

    def parts(self, share: float) -> tuple[PartNoise, ...]:
        """Return the position, noise scale and rounding step of each of the round's sums.

        Args:
            share: The share of the noise's variance that one site or the coordinator adds.
        """
        if share not in self._parts:
            self._parts[share] = tuple(
                PartNoise(at, scale, self.granularity(scale, share)) for at, scale in self.scales
            )
        return self._parts[share]

    @cached_property
    def _parts(self) -> dict[float, tuple[PartNoise, ...]]:
        """What `parts` has returned, by the share. Each round asks several times."""
        return {}

    def wishart_columns(self, share: float) -> int:
        """Return how many columns of G one party draws for Wishart noise G G^T.

        The result is 0 for any other kind of noise. The mean of the party's noise is at most this
        number times the square of the noise's scale, which `scales` holds.

        Args:
            share: The share of the noise's variance that one site or the coordinator adds.
        """
        return math.ceil(share * self.wishart[1] - 1e-9)

    @property
    def _draws(self) -> int:
        """The number of coordinates that get noise in one round, over all sites."""
        return int(self.scales[-1][0].stop) * self.sites


class Gaussian(Mechanism):
    """Gaussian noise, scaled to the L2 sensitivity.

    Each party adds a normal draw to each coordinate, and rounds the noisy sum to the nearest
    multiple of a public step, the granularity. The standard deviation of a party's share of the
    noise is at least `GAUSSIAN_RESOLUTION` times the granularity. Rounding then leaves no trace of
    where between two multiples a site's own sum lay: a total of rounded shares is within exp(-pi**2
    * GAUSSIAN_RESOLUTION**2) of a function of the unrounded total and of fresh randomness. That is
    far below the probability of the sampler's truncated tails.

    The draws themselves have rounding errors, whose effect `rounding_mu` bounds. A release's mu is
    1 / noise_multiplier, and those errors add to it twice: once with the person in the data, and
    once without. The noise is widened until its own mu plus both terms is the planned mu.
    """

    name = "gaussian"

    def std(self, scale: float, share: float) -> float:
        return scale * math.sqrt(share)

    def granularity(self, scale: float, share: float) -> float:
        return granularity_within(self.std(scale, share) / GAUSSIAN_RESOLUTION)

    def widening_factor(self) -> float:
        remaining = 1 - 2 * rounding_mu(self._draws) * self.noise_multiplier
        return 1 / remaining if remaining > 0 else math.inf

    def noised(self, sums: Ints, share: float, randomness: Randomness) -> Ints:
        widening, parts = self.widening_factor(), self.parts(share)
        draws, reply = randomness.normal_blocks(len(sums)), np.zeros(len(sums), np.int64)

        def fill(block: slice) -> None:
            drawn = draws[block.start // BLOCK]()
            for span, scale, granularity in parts:
                overlap = slice(max(span.start - block.start, 0), max(span.stop - block.start, 0))
                noise = drawn[overlap]
                if len(noise):
                    noise *= widening * self.std(scale, share) / granularity
                    reply[block][overlap] = add_and_round(sums[block][overlap], noise, granularity)

        in_blocks(fill, len(sums))
        return reply


class Laplace(Mechanism):
    """Laplace noise, scaled to the L1 sensitivity.

    One party's share of Laplace noise is mostly a spike at zero, so rounding a noisy share would
    reveal the sum beneath it. The sum is therefore rounded first, up or down at random and without
    bias, and the noise is drawn as an integer multiple of the rounding step (the granularity).

    A share is the difference of two Pólya (negative binomial) variables. Their shape parameters add
    over the parties, so the total has discrete Laplace noise. The log-probability of each outcome
    then changes by at most 1 / scale for each unit by which the sum moves, and no such release
    reveals more than one with ideal Laplace noise.

    For that, the probabilities of neighbouring outcomes may differ by a factor of at most
    1 + granularity / scale, including the rounding errors of every site's draws. The noise is
    widened until they do.
    """

    name = "laplace"
    uses_l1_norm = True

    def std(self, scale: float, share: float) -> float:
        return scale * math.sqrt(2 * share)

    def granularity(self, scale: float, share: float) -> float:
        return granularity_within(scale / _LAPLACE_RESOLUTION if share else 0)

    def widening_factor(self) -> float:
        ((_, scale, granularity),) = self.parts(1.0)
        return granularity / scale / (math.log1p(granularity / scale) - 4 * self.sites * ROUGHNESS)

    def noised(self, sums: Ints, share: float, randomness: Randomness) -> Ints:
        ((_, scale, granularity),) = self.parts(share)
        quotients, remainders = divided(sums, granularity)
        quotients += randomness.bits(len(sums), _bits_below(granularity)) < remainders
        rate = granularity / (scale * self.widening_factor())
        up, down = polya(2 * len(sums), rate, share, randomness).reshape(2, -1)
        reply: Ints = quotients + up - down
        return reply


class Wishart(Mechanism):
    """Wishart noise, scale^2 * G G^T for a standard normal matrix G.

    Each party draws its share of the columns of G, so the shares add up to the whole.

    A share with few columns is far from smooth, so rounding it could reveal the sum beneath. Each
    party therefore also adds a little Gaussian noise, of `GAUSSIAN_RESOLUTION` times the
    granularity (the rounding step), before it rounds. By the argument in `Gaussian`, the total is
    then a function of the ideal release and of fresh randomness.

    The floating-point error in G G^T only shifts that Gaussian noise slightly. Together with the
    errors of the draws, the shift reveals no more than a Gaussian mechanism with a small mu. The
    variance is widened until the ideal release saves as much epsilon as that mechanism costs, once
    with the record in the data and once without.
    """

    name = "wishart"
    hides_one_row = True

    def std(self, scale: float, share: float) -> float:
        return scale**2 * math.sqrt(self.wishart_columns(share))

    def granularity(self, scale: float, share: float) -> float:
        return granularity_within(self.std(scale, share) / _WISHART_RESOLUTION)

    def widening_factor(self) -> float:
        columns = self.wishart_columns(self.least_share)
        largest_square = (math.sqrt(columns) + math.sqrt(2 * TAIL)) ** 2
        smoothing = GAUSSIAN_RESOLUTION * math.sqrt(columns) / (2 * _WISHART_RESOLUTION)
        mu = _PRODUCT_ERROR * largest_square / smoothing * math.sqrt(self._draws)
        # Wider noise has larger errors too. `require_drawable` refuses a factor above 2.
        mu = 2 * (mu + rounding_mu(self._draws))
        freedom = degrees_of_freedom(self.wishart)
        return _widening(self.noise_multiplier**-2, freedom, self.delta, mu)

    def noised(self, sums: Ints, share: float, randomness: Randomness) -> Ints:
        ((_, scale, granularity),) = self.parts(share)
        rows = self.wishart[0]
        noise = gram(rows, self.wishart_columns(share), randomness)[np.triu_indices(rows)]
        noise *= self.widening_factor() * scale**2 / granularity
        noise += GAUSSIAN_RESOLUTION * randomness.normal(len(sums))
        return add_and_round(sums, noise, granularity)


MECHANISMS: dict[str, type[Mechanism]] = {kind.name: kind for kind in (Gaussian, Laplace, Wishart)}
"""The kinds of noise, by the names that plans store. `accounting` must be able to cost each."""


def granularity_within(limit: float) -> float:
    """Return the largest power of two that is at most `limit`, but no less than `exact.UNIT`.

    Args:
        limit: The largest acceptable rounding step (granularity).
    """
    return math.ldexp(0.5, math.frexp(max(limit, exact.UNIT))[1])


def _bits_below(granularity: float) -> int:
    """Return how many of a fixed-point sum's low bits lie below the rounding step."""
    return math.frexp(granularity / exact.UNIT)[1] - 1


def divided(sums: Ints, granularity: float) -> tuple[Ints, Ints]:
    """Divide fixed-point sums by the rounding step (granularity), with remainders.

    Floating-point noise is added only to the remainders, so a sum's size cannot affect rounding.

    Args:
        sums: The sums, in `exact.UNIT`s.
        granularity: A power of two, at least `exact.UNIT`.

    Returns:
        The quotients, rounded down, and the remainders in `exact.UNIT`s.
    """
    bits = _bits_below(granularity)
    return sums >> bits, sums & ((1 << bits) - 1)


def add_and_round(sums: Ints, noise: Floats, granularity: float) -> Ints:
    """Return each sum plus its noise, as the nearest integer count of the rounding step.

    Args:
        sums: The exact sums, in fixed-point units (`exact.UNIT`).
        noise: The noise, divided by the granularity. The array is overwritten.
        granularity: The value of one integer step in the result.
    """
    quotients, remainders = divided(sums, granularity)
    noise += remainders * (exact.UNIT / granularity)
    quotients += np.rint(noise, out=noise).astype(np.int64)
    return quotients


def rounding_mu(draws: int) -> float:
    """Return a bound on what the noise sampler's rounding errors reveal, as a Gaussian DP mu.

    The sampler's draws are no easier to tell from ideal ones than N(0, 1) is from N(mu, 1). Each
    draw is `ROUGHNESS`-differentially private against its ideal, which gives a mu of at most
    sqrt(pi / 2) times `ROUGHNESS`. Squared mus add (Dong, Roth and Su, arXiv 1905.02383).

    Args:
        draws: The number of normal draws.
    """
    return ROUGHNESS * math.sqrt(math.pi / 2 * draws)


def polya(count: int, rate: float, share: float, randomness: Randomness) -> Ints:
    """Return Pólya (negative binomial) draws, made by thinning geometric draws in integers.

    A geometric variable is the sum of a Poisson number of pieces. Their lengths are distributed as
    the cycles of a random permutation of that many items. Keeping each piece with probability
    `share` leaves a Pólya variable with that shape parameter.

    Args:
        count: The number of draws.
        rate: The geometric variable takes the value k with probability proportional to
            exp(-rate * k).
        share: The shape parameter, above 0 and at most 1. At 1, the draws are geometric.
        randomness: The stream to draw from.
    """
    remaining = _geometric(count, rate, randomness)
    if share == 1:
        return remaining
    kept = np.zeros_like(remaining)
    while len(unfinished := np.flatnonzero(remaining)):
        rest = remaining[unfinished]
        pieces = 1 + randomness.bits(len(rest), np.frexp(rest - 1)[1].astype(np.int64))
        pieces *= pieces <= rest  # A piece that is too long is drawn again in the next pass.
        kept[unfinished] += pieces * ~randomness.bernoulli(len(rest), 1 - share)
        remaining[unfinished] -= pieces
    return kept


def _geometric(count: int, rate: float, randomness: Randomness) -> Ints:
    """Draw integers k >= 0 with probability proportional to exp(-rate * k).

    The bits of such an integer are independent. The low bits are drawn one by one, so that no
    outcome depends on a narrow interval of a continuous draw, as `ROUGHNESS` requires.
    """
    bits = max(math.ceil(-math.log2(rate)), 0)
    powers = 1 << np.arange(bits)
    probabilities = np.tile(1 / (1 + np.exp(rate * powers)), count)
    low: Ints = randomness.bernoulli(count * bits, probabilities).reshape(count, bits) @ powers
    high: Ints = (randomness.exponential(count) / (rate * 2**bits)).astype(np.int64)
    return low + (high << bits)


def gram(rows: int, columns: int, randomness: Randomness) -> Floats:
    """Return G G^T for a random matrix G of standard normal entries.

    Args:
        rows: The number of rows of G, and so the size of the result.
        columns: The number of columns of G.
        randomness: The stream to draw from.
    """
    matrix = np.zeros((rows, rows))
    for at in range(0, columns, _COLUMNS_AT_ONCE):
        block = randomness.normal(rows * min(_COLUMNS_AT_ONCE, columns - at)).reshape(-1, rows)
        matrix += block.T @ block
    return matrix


def degrees_of_freedom(wishart: tuple[int, int]) -> int:
    """Return the degrees of freedom, columns - rows + 1, on which Wishart noise's epsilon depends.

    Args:
        wishart: The rows and columns of the normal matrix G in the noise G G^T.
    """
    return wishart[1] - wishart[0] + 1


@lru_cache(maxsize=8)
def _widening(shift: float, freedom: int, delta: float, mu: float) -> float:
    """Return the factor on Wishart noise's variance that offsets rounding, or inf if none does.

    The rounded release differs from the ideal one by at most a Gaussian mechanism with this `mu`.
    That cost is paid twice: with the record in the data, and without it.
    """
    from flower_raco.core.privacy import wishart_accounting

    epsilon = wishart_accounting.wishart_epsilon(shift, freedom, delta)
    cost = mu**2 / 2 + mu * math.sqrt(2 * (epsilon - math.log(delta * _SPARE_DELTA / 2)))
    if not 2 * cost < epsilon < math.inf:
        return math.inf
    remaining_delta = delta * (1 - _SPARE_DELTA) * math.exp(-cost)
    return shift / wishart_accounting.largest_shift(epsilon - 2 * cost, freedom, remaining_delta)
