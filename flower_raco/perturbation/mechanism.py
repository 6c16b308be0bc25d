"""Quadratic objective perturbation as published. Its iterates are not private, only its result."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from scipy.special import expit

from flower_raco.arrays import Floats, Ints
from flower_raco.perturbation.solvers import Problem, Region, stotos

Slope = Callable[[Floats, Floats], Floats]
"""The derivative of each record's loss by its score, from the scores and the targets."""


def squared_slope(scores: Floats, targets: Floats) -> Floats:
    return scores - targets


def logistic_slope(scores: Floats, targets: Floats) -> Floats:
    slopes: Floats = expit(scores) - targets
    return slopes


@dataclass(frozen=True, eq=False)
class Perturbed:
    """The sum of the records' losses, plus (parameters - anchor) . curvature . (the same) / 2."""

    inputs: Floats
    targets: Floats
    slope: Slope
    curvature: Floats
    anchor: Floats
    region: Region

    def gradient(self, parameters: Floats) -> Floats:
        slopes = self.slope(self.inputs @ parameters, self.targets)
        return slopes @ self.inputs + self.curvature @ (parameters - self.anchor)

    def problem(self, convexity: float, smoothness: float) -> Problem:
        return Problem(self.gradient, self.region, convexity, smoothness)

    def by_stotos(self, drawn: Ints, smoothness: float) -> Iterator[Floats]:
        """The iterates of `stotos`, one for each drawn record.

        `smoothness` is that of the records' losses together.
        """

        def gradient(row: int, parameters: Floats) -> Floats:
            slope = self.slope(self.inputs[row] @ parameters, self.targets[row])
            pull = self.curvature @ (parameters - self.anchor)
            return len(self.inputs) * slope * self.inputs[row] + pull  # type: ignore[no-any-return]

        steepest = smoothness + np.linalg.eigvalsh(self.curvature)[-1]
        return stotos((partial(gradient, row) for row in drawn), self.region, steepest)


def last(iterates: Iterator[Floats], steps: int | None = None) -> Floats:
    return deque(islice(iterates, steps), maxlen=1)[0]
