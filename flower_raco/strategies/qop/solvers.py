"""Solvers for a smooth, strongly convex function plus an L1 penalty, over a box.

`accelerated` serves both variants of QOP. `PerturbedObjective` is the published variant's
objective, and has the paper's solver as its method `by_stotos`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy

from flower_raco.core.base.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Region:
    """The non-smooth parts of an objective: the L1 penalty, and the box of parameter bounds."""

    l1: Floats
    """The weight of the L1 penalty on each coordinate."""
    low: Floats
    """The lower bound of each coordinate."""
    high: Floats
    """The upper bound of each coordinate."""

    @property
    def diameter(self) -> float:
        """The distance between opposite corners of the box that bounds the parameters."""
        return float(np.linalg.norm(self.high - self.low))

    def shrink(self, point: Floats, step: float) -> Floats:
        """Return the point after soft thresholding, the proximal step of the L1 penalty.

        Args:
            point: The parameters.
            step: The step size.
        """
        return np.sign(point) * np.maximum(np.abs(point) - step * self.l1, 0)

    def project(self, point: Floats) -> Floats:
        """Return the nearest point that lies within every parameter's bounds.

        Args:
            point: The parameters.
        """
        return np.clip(point, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Problem:
    """The problem of minimising F, a smooth function plus an L1 penalty, over a box."""

    gradient: Callable[[Floats], Floats]
    """The gradient of the smooth function."""
    region: Region
    """The L1 penalty and the box."""
    convexity: float
    """A lower bound on the curvature of the smooth function."""
    smoothness: float
    """An upper bound on the curvature of the smooth function."""

    def gap(self, point: Floats) -> float:
        """Return an upper bound on how far the objective F at a point lies above its minimum.

        With s the shortest subgradient, F - min F <= |s|^2 / (2 convexity).

        Args:
            point: Parameters within the box.
        """
        slope, l1 = self.gradient(point), self.region.l1
        least = np.where(point <= self.region.low, -np.inf, slope + np.where(point > 0, l1, -l1))
        most = np.where(point >= self.region.high, np.inf, slope + np.where(point < 0, -l1, l1))
        return float(np.sum(np.clip(0, least, most) ** 2) / (2 * self.convexity))

    def steps_for(self, tolerance: float) -> int:
        """Return how many iterates `accelerated` needs at most to reach a tolerance, on any data.

        Args:
            tolerance: How far above its minimum the objective may be at the last iterate.
        """
        ratio = self.smoothness * self.region.diameter**2 / tolerance
        return 1 + math.ceil(math.sqrt(self.smoothness / self.convexity) * math.log(max(ratio, 1)))


def accelerated(problem: Problem, start: Floats) -> Iterator[Floats]:
    """Yield the iterates of accelerated proximal gradient descent, without end.

    Args:
        problem: The problem to solve.
        start: The point to start from. The first iterate is one plain proximal step from it.
    """
    step, region = 1 / problem.smoothness, problem.region
    root = math.sqrt(problem.convexity * step)

    def descend(point: Floats) -> Floats:
        return region.project(region.shrink(point - step * problem.gradient(point), step))

    ahead = point = descend(region.project(start))
    while True:
        yield point
        point, previous = descend(ahead), point
        ahead = point + (1 - root) / (1 + root) * (point - previous)


def last_iterate(iterates: Iterator[Floats], steps: int | None = None) -> Floats:
    """Run a solver, and return its last iterate.

    Args:
        iterates: The solver's iterates.
        steps: How many iterates to compute. The default is all of them.

    Returns:
        The parameters after those steps.
    """
    return deque(islice(iterates, steps), maxlen=1)[0]


def squared_slope(scores: Floats, targets: Floats) -> Floats:
    """Return the derivative of half the squared error with respect to each score.

    Args:
        scores: The model's output for each record.
        targets: Each record's label.
    """
    return scores - targets


def logistic_slope(scores: Floats, targets: Floats) -> Floats:
    """Return the derivative of the logistic loss with respect to each score.

    Args:
        scores: The model's logit for each record.
        targets: Each record's label, 0 or 1.
    """
    return np.asarray(scipy.special.expit(scores) - targets)


@dataclass(frozen=True, eq=False)
class PerturbedObjective:
    """The published QOP's objective: the sum of a linear model's losses, plus a random quadratic.

    With `d = parameters - anchor`, the quadratic is `d @ curvature @ d / 2`.
    """

    inputs: Floats
    """The encoded rows."""
    targets: Floats
    """Each row's label."""
    slope: Callable[[Floats, Floats], Floats]
    """The derivative of the loss, as a function of the scores and the targets."""
    curvature: Floats
    """The random matrix of the quadratic."""
    anchor: Floats
    """The parameters at which the quadratic is 0."""
    region: Region
    """The L1 penalty and the box."""

    def gradient(self, parameters: Floats) -> Floats:
        """Return the gradient of the losses and the quadratic, without the L1 penalty.

        Args:
            parameters: The point at which to take the gradient.
        """
        slopes = self.slope(self.inputs @ parameters, self.targets)
        return slopes @ self.inputs + self.curvature @ (parameters - self.anchor)

    def by_stotos(self, drawn: Ints, smoothness: float) -> Iterator[Floats]:
        """Yield the iterates of StoTOS (stochastic three-operator splitting), the paper's solver.

        Args:
            drawn: For each step, the index of the random row from which it estimates the gradient.
            smoothness: An upper bound on the curvature of the sum of the losses.
        """
        region, state = self.region, np.zeros(len(self.anchor))
        step = 1 / (smoothness + np.linalg.eigvalsh(self.curvature)[-1])
        for number, row in enumerate(drawn, 1):
            point = region.shrink(state, step)
            slope = self.slope(self.inputs[row] @ point, self.targets[row])
            of_quadratic = self.curvature @ (point - self.anchor)
            gradient = len(self.inputs) * slope * self.inputs[row] + of_quadratic
            reflected = region.project(2 * point - state - step * gradient)
            state = state + number**-0.502 * (reflected - point)
            yield region.project(region.shrink(state, step))
