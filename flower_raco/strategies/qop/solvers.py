"""Minimise a smooth, strongly convex function plus an L1 penalty, over a box."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from flower_raco.core.base.arrays import Floats

Gradient = Callable[[Floats], Floats]


@dataclass(frozen=True, eq=False)
class Region:
    """What is not smooth in the objective: each coordinate's L1 weight and bounds."""

    l1: Floats
    low: Floats
    high: Floats

    @property
    def diameter(self) -> float:
        return float(np.linalg.norm(self.high - self.low))

    def shrink(self, point: Floats, step: float) -> Floats:
        return np.sign(point) * np.maximum(np.abs(point) - step * self.l1, 0)

    def project(self, point: Floats) -> Floats:
        return np.clip(point, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Problem:
    gradient: Gradient
    region: Region
    convexity: float
    """The least curvature of the smooth function."""
    smoothness: float
    """The most curvature of the smooth function."""

    def gap(self, point: Floats) -> float:
        """An upper bound on how far the objective F at a point lies above its minimum.

        With s the shortest subgradient, F - min F <= |s|^2 / (2 convexity).
        """
        slope, (l1, low, high) = self.gradient(point), vars(self.region).values()
        least = np.where(point <= low, -np.inf, slope + np.where(point > 0, l1, -l1))
        most = np.where(point >= high, np.inf, slope + np.where(point < 0, -l1, l1))
        return float(np.sum(np.clip(0, least, most) ** 2) / (2 * self.convexity))

    def steps_for(self, tolerance: float) -> int:
        """How many iterates of `accelerated` reach the tolerance, whatever the records."""
        reach = self.smoothness * self.region.diameter**2 / tolerance
        return 1 + math.ceil(math.sqrt(self.smoothness / self.convexity) * math.log(max(reach, 1)))


def accelerated(problem: Problem, start: Floats) -> Iterator[Floats]:
    """The iterates of one proximal gradient step, and then of accelerated ones."""
    step, region = 1 / problem.smoothness, problem.region
    root = math.sqrt(problem.convexity * step)

    def descend(point: Floats) -> Floats:
        return region.project(region.shrink(point - step * problem.gradient(point), step))

    ahead = point = descend(region.project(start))
    while True:
        yield point
        point, last = descend(ahead), point
        ahead = point + (1 - root) / (1 + root) * (point - last)


def stotos(gradients: Iterable[Gradient], region: Region, smoothness: float) -> Iterator[Floats]:
    """The iterates of stochastic three-operator splitting, one for each unbiased gradient."""
    anchor, step = np.zeros(len(region.l1)), 1 / smoothness
    for number, gradient in enumerate(gradients, 1):
        point = region.shrink(anchor, step)
        reflected = region.project(2 * point - anchor - step * gradient(point))
        anchor = anchor + number**-0.502 * (reflected - point)
        yield region.project(region.shrink(anchor, step))
