"""What every mechanism states about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from flower_raco.arrays import Ints
from flower_raco.privacy.randomness import Randomness
from flower_raco.statistics.base import Dimensions, Statistic

if TYPE_CHECKING:
    from flower_raco.privacy.plan import Plan, Release


class Slot(NamedTuple):
    """One part of a release, under one party's share of the noise."""

    span: slice
    """Where the part lies in the release's vector."""
    scale: float
    """The scale of the part's whole noise, and not of one share."""
    tick: float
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
    def tick(self, release: "Release", scale: float, share: float) -> float:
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

    def slots(self, plan: "Plan", release: "Release", share: float) -> Iterator[Slot]:
        for statistic, span in plan.spans(release).items():
            scale = plan.scale(release, statistic)
            yield Slot(span, scale, self.tick(release, scale, share))
