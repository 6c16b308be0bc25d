"""The ticks in which replies count. Each is a power of two, and a whole number of `exact.UNIT`.

Laplace noise, scaled to the L1 sensitivity.

A share of it is mostly a spike at zero, so rounding a noisy share would show the sum beneath. The
sum is therefore rounded first, up or down at random and without bias, and the noise is drawn in
whole ticks. A share is the difference of two Pólya variables, whose shapes add, and so the total
has discrete Laplace noise. The logarithm of each outcome's chance then changes by at most
1 / scale for each unit by which the sum moves, and no such release tells more than a Laplace one.

Wishart noise, scale^2 * G G^T for a standard normal G. The shares' columns add.

A share of few columns is far from smooth, so each party also adds a little Gaussian noise before
it rounds. The total is then a function of the ideal release and of fresh randomness, and the
rounding of G G^T only shifts that Gaussian slightly.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.privacy.randomness import ROUGHNESS, TAIL, Randomness
from flower_raco.core.statistics.base import Dimensions, Statistic

if TYPE_CHECKING:
    from flower_raco.core.privacy.plan import Plan, Release


COARSEST = 2.0**30
"""The largest tick allowed. A larger one, counted in units, could overflow a 64-bit integer."""


def granularity_within(limit: float) -> float:
    """The largest tick that is at most the limit, or else the exact sums' own unit."""
    return math.ldexp(0.5, math.frexp(max(limit, exact.UNIT))[1])


def width_of(granularity: float) -> int:
    """How many of an exact sum's low bits lie below the tick."""
    return math.frexp(granularity / exact.UNIT)[1] - 1


def divided(sums: Ints, granularity: float) -> tuple[Ints, Ints]:
    """Exact sums as whole ticks, and the units that are left over.

    Noise meets only what is left over, so it is rounded alike however large the sum.
    """
    width = width_of(granularity)
    return sums >> width, sums & ((1 << width) - 1)


class PartNoise(NamedTuple):
    """One part of a release, under one party's share of the noise."""

    span: slice
    """Where the part lies in the release's vector."""
    scale: float
    """The scale of the part's whole noise, and not of one share."""
    granularity: float
    """The tick in which the party's reply counts this part."""


class Mechanism(ABC):
    """A kind of noise, which the parties add in shares.

    A plan and its accounting speak of ideal noise, in real numbers. `noised` draws with finite
    precision and returns whole numbers. It must widen its noise by enough that the honest parties'
    total tells no more than the ideal release would, the sampler's cut tails aside.
    """

    name: ClassVar[str]
    """The name by which a plan refers to the mechanism."""
    hides_one_row: ClassVar[bool] = False
    """Whether a person must be represented by one of their rows."""

    def require_fit(self, release: "Release") -> None:
        """Raise a ValueError for a release that this mechanism's accounting does not cover."""
        if release.wishart or any(each.is_outer_product for each in release.statistics):
            raise ValueError("lifted moments, unsampled and alone, take Wishart noise and no other")

    def sensitivity(self, statistic: Statistic, dimensions: Dimensions) -> float:
        """A statistic's sensitivity, in the norm by which this mechanism's noise is scaled."""
        return statistic.sensitivity(dimensions)

    @abstractmethod
    def deviation(self, release: "Release", scale: float, share: float) -> float:
        """The standard deviation that one share adds to a coordinate."""

    def largest_mean(self, release: "Release", scale: float, share: float) -> float:
        """The most that one share adds to a coordinate on average."""
        return 0.0

    @abstractmethod
    def granularity(self, release: "Release", scale: float, share: float) -> float:
        """A part's tick under one share of the noise. Without noise, it is `exact.UNIT`."""

    @abstractmethod
    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the planned noise that pays for rounding. It is infinite if none would."""

    @abstractmethod
    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Draw one share of the noise, add it to exact sums, and return whole ticks."""

    def epsilon(self, release: "Release", delta: float) -> float:
        """What the release costs as a plan's only one. A `Composable` states its losses instead."""
        raise NotImplementedError

    def terms(self, plan: "Plan", release: "Release") -> dict[str, Any]:
        """What a report lists, so that anyone can recompute epsilon."""
        return {"noise_multiplier": release.noise_multiplier}

    def slots(self, plan: "Plan", release: "Release", share: float) -> Iterator[PartNoise]:
        for statistic, span in plan.spans(release).items():
            scale = plan.scale(release, statistic)
            yield PartNoise(span, scale, self.granularity(release, scale, share))


MAX_NOISE_MULTIPLIER = 1e9


class Composable(Mechanism):
    @abstractmethod
    def losses(self, noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
        """One release's privacy loss distribution, as dp-accounting holds it."""


SMOOTH = 16
"""The least deviation of a share, in ticks. Rounding then adds 0.03% to the variance.

It also leaves no trace of where between two ticks a site's own sum lay: a total of rounded shares
is within exp(-pi**2 * SMOOTH**2) of a function of the unrounded total, far below the cut tails.
"""
_AT_ONCE = 2**17
"""How many draws are made at a time, so that they stay in the processor's cache."""


class Gaussian(Composable):
    name = "gaussian"

    def deviation(self, release: "Release", scale: float, share: float) -> float:
        return scale * math.sqrt(share)

    def granularity(self, release: "Release", scale: float, share: float) -> float:
        return granularity_within(self.deviation(release, scale, share) / SMOOTH)

    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the planned noise that pays for the sampler's rounding.

        A release's mu is 1 / noise_multiplier. Rounding adds to it on both neighbours.
        """
        left = 1 - 2 * rounding_mu(plan.length(release) * plan.sites) * release.noise_multiplier
        return 1 / left if left > 0 else math.inf

    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Add a normal draw of its own to each coordinate, and round to the nearest tick."""
        xp = import_module("torch") if plan.family.uses_torch else np
        widening, slots = self.widening(plan, release), list(self.slots(plan, release, share))
        ticks = np.zeros(len(sums), np.int64)
        for start in range(0, len(sums), _AT_ONCE):
            some = slice(start, start + _AT_ONCE)
            noise = randomness.normal(len(sums[some]), xp)
            for span, scale, granularity in slots:
                part = slice(max(span.start - start, 0), max(span.stop - start, 0))
                if len(own := noise[part]):
                    own *= widening * self.deviation(release, scale, share) / granularity
                    ticks[some][part] = rounded(sums[some][part], own, granularity)
        return ticks

    def losses(self, noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
        from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

        return from_gaussian_mechanism(
            noise_multiplier, sampling_prob=sample_rate, value_discretization_interval=spacing
        )


def rounded(sums: Ints, noise: Floats, granularity: float) -> Ints:
    """The whole number of ticks nearest to each exact sum plus its noise, which is in ticks."""
    whole, left = divided(sums, granularity)
    noise += left * (exact.UNIT / granularity)
    whole += np.rint(noise, out=noise).astype(np.int64)
    return whole


def rounding_mu(draws: int) -> float:
    """A bound mu on what the sampler's rounding tells over this many draws.

    The rounded draws are no easier to tell from ideal ones than N(0, 1) from N(mu, 1). Each draw is
    ROUGHNESS-private against its ideal, which is a mu of at most sqrt(pi / 2) times that, and mus
    add in squares (Dong, Roth and Su, arXiv 1905.02383).
    """
    return ROUGHNESS * math.sqrt(math.pi / 2 * draws)


_TICKS_IN_A_SCALE = 2**12
"""The fewest ticks in one scale of the noise.

Rounding the sum then costs about 0.01% more noise.
"""


class Laplace(Composable):
    name = "laplace"

    def require_fit(self, release: "Release") -> None:
        super().require_fit(release)
        if [each.has_l1_sensitivity for each in release.statistics] != [True]:
            raise ValueError(
                "Laplace noise takes one sum with an L1 sensitivity, on a sample of its own"
            )

    def sensitivity(self, statistic: Statistic, dimensions: Dimensions) -> float:
        return statistic.l1_sensitivity(dimensions)

    def deviation(self, release: "Release", scale: float, share: float) -> float:
        return scale * math.sqrt(2 * share)

    def granularity(self, release: "Release", scale: float, share: float) -> float:
        return granularity_within(scale / _TICKS_IN_A_SCALE if share else 0)

    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the planned noise that pays for rounding the sum and the draws.

        With the draws' roughness, chances may fall by a factor of 1 + tick / scale a tick.
        """
        ((_, scale, granularity),) = self.slots(plan, release, 1.0)
        return granularity / scale / (math.log1p(granularity / scale) - 4 * plan.sites * ROUGHNESS)

    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Round each sum to a tick at random, and add a difference of two Pólya draws."""
        ((_, scale, granularity),) = self.slots(plan, release, share)
        whole, left = divided(sums, granularity)
        whole += randomness.bits(len(sums), width_of(granularity)) < left
        rate = granularity / (scale * self.widening(plan, release))
        draws = _geometric(2 * len(sums), rate, randomness)
        up, down = _thinned(draws, share, randomness).reshape(2, -1)
        noised: Ints = whole + up - down
        return noised

    def losses(self, noise_multiplier: float, sample_rate: float, spacing: float) -> Any:
        from dp_accounting.pld.privacy_loss_distribution import from_laplace_mechanism

        return from_laplace_mechanism(
            noise_multiplier, sampling_prob=sample_rate, value_discretization_interval=spacing
        )


def _geometric(count: int, rate: float, randomness: Randomness) -> Ints:
    """Draw whole numbers k with chances in proportion to exp(-rate * k).

    Their bits are independent. The low ones are drawn singly, so that no outcome is a narrow bin.
    """
    width = max(math.ceil(-math.log2(rate)), 0)
    powers = 1 << np.arange(width)
    chances = np.tile(1 / (1 + np.exp(rate * powers)), count)
    low: Ints = randomness.bernoulli(len(chances), chances).reshape(count, width) @ powers
    high: Ints = (randomness.exponential(count) / (rate * 2**width)).astype(np.int64)
    return low + (high << width)


def _thinned(counts: Ints, share: float, randomness: Randomness) -> Ints:
    """Turn geometric variables into Pólya ones of shape `share`, in whole numbers throughout.

    A geometric variable is a Poisson sum of pieces, which are as long as the cycles of a random
    permutation of it. Keeping each piece with some chance leaves a Pólya variable of that shape.
    """
    if share == 1:
        return counts
    kept, left = np.zeros_like(counts), counts.copy()
    while len(unfinished := np.flatnonzero(left)):
        rest = left[unfinished]
        pieces = 1 + randomness.bits(len(rest), np.frexp(rest - 1)[1].astype(np.int64))
        pieces *= pieces <= rest  # One that is too long is drawn again.
        kept[unfinished] += pieces * ~randomness.bernoulli(len(rest), 1 - share)
        left[unfinished] -= pieces
    return kept


_TICKS_IN_A_DEVIATION = 32 * SMOOTH
"""The fewest ticks in a share's deviation.

The Gaussian noise then adds at most 0.1% to the variance.
"""
_COLUMNS_AT_ONCE = 512
_PRODUCT_ERROR = 2.0**-40
"""The most by which an entry of G G^T is off, over the largest squared norm of a row of G."""
_SPARE_DELTA = 2.0**-20
"""The share of delta that goes to the rare draws whose rounding tells more than the others'."""


class Wishart(Mechanism):
    name = "wishart"
    hides_one_row = True

    def require_fit(self, release: "Release") -> None:
        is_one_vector = [each.is_outer_product for each in release.statistics] == [True]
        if not (release.wishart and is_one_vector and release.sample_rate == 1):
            raise ValueError("lifted moments, unsampled and alone, take Wishart noise and no other")
        if _freedom(release) < 3:
            raise ValueError("Wishart noise needs two more columns than rows")

    def epsilon(self, release: "Release", delta: float) -> float:
        from flower_raco.core.privacy import wishart_accounting

        return wishart_accounting.wishart_epsilon(
            release.noise_multiplier**-2, _freedom(release), delta
        )

    def columns(self, release: "Release", share: float) -> int:
        """How many columns of G one share has."""
        return math.ceil(share * _shape(release)[1] - 1e-9)

    def deviation(self, release: "Release", scale: float, share: float) -> float:
        return scale**2 * math.sqrt(self.columns(release, share))

    def largest_mean(self, release: "Release", scale: float, share: float) -> float:
        return scale**2 * self.columns(release, share)

    def granularity(self, release: "Release", scale: float, share: float) -> float:
        return granularity_within(self.deviation(release, scale, share) / _TICKS_IN_A_DEVIATION)

    def widening(self, plan: "Plan", release: "Release") -> float:
        """The factor on the noise's variance that pays for rounding G G^T and the draws."""
        columns = self.columns(release, plan.site_share or plan.server_share)
        longest = (math.sqrt(columns) + math.sqrt(2 * TAIL)) ** 2
        smoothing = SMOOTH * math.sqrt(columns) / (2 * _TICKS_IN_A_DEVIATION)
        draws = plan.length(release) * plan.sites
        mu = _PRODUCT_ERROR * longest / smoothing * math.sqrt(draws) + rounding_mu(draws)
        # Wider noise is rounded more coarsely too. `require_drawable` refuses more than twice it.
        return _widening(release.noise_multiplier**-2, _freedom(release), plan.delta, 2 * mu)

    def noised(
        self, sums: Ints, plan: "Plan", release: "Release", share: float, randomness: Randomness
    ) -> Ints:
        """Add one share's G G^T and a little Gaussian noise, and round to the nearest tick."""
        ((_, scale, granularity),), rows = self.slots(plan, release, share), _shape(release)[0]
        noise = gram(rows, self.columns(release, share), randomness)[np.triu_indices(rows)]
        noise *= self.widening(plan, release) * scale**2 / granularity
        noise += SMOOTH * randomness.normal(len(sums))
        return rounded(sums, noise, granularity)

    def terms(self, plan: "Plan", release: "Release") -> dict[str, Any]:
        (rows, columns), ((_, scale, _),) = _shape(release), self.slots(plan, release, 1.0)
        return {"degrees_of_freedom": columns, "scale": scale**2, "dimension": rows}


def gram(rows: int, columns: int, randomness: Randomness) -> Floats:
    """G G^T for a standard normal G, drawn some columns at a time."""
    matrix = np.zeros((rows, rows))
    for at in range(0, columns, _COLUMNS_AT_ONCE):
        some = randomness.normal(rows * min(_COLUMNS_AT_ONCE, columns - at)).reshape(-1, rows)
        matrix += some.T @ some
    return matrix


@lru_cache(maxsize=8)
def _widening(shift: float, freedom: int, delta: float, mu: float) -> float:
    """The factor on the variance that saves as much of epsilon as a Gaussian of this mu takes.

    The rounded release is that near to the ideal one, with the record and without it.
    """
    from flower_raco.core.privacy import wishart_accounting

    epsilon = wishart_accounting.wishart_epsilon(shift, freedom, delta)
    taken = mu**2 / 2 + mu * math.sqrt(2 * (epsilon - math.log(delta * _SPARE_DELTA / 2)))
    if not 2 * taken < epsilon < math.inf:
        return math.inf
    left = delta * (1 - _SPARE_DELTA) * math.exp(-taken)
    return shift / wishart_accounting.largest_shift(epsilon - 2 * taken, freedom, left)


def _shape(release: "Release") -> tuple[int, int]:
    assert release.wishart
    return release.wishart


def _freedom(release: "Release") -> int:
    rows, columns = _shape(release)
    return columns - rows + 1


GAUSSIAN, LAPLACE, WISHART = Gaussian(), Laplace(), Wishart()

MECHANISMS: dict[str, Mechanism] = {each.name: each for each in (GAUSSIAN, LAPLACE, WISHART)}
