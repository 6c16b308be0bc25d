"""The noise of quadratic objective perturbation, by Cortild and Cartis (arXiv 2605.05905).

The formulas follow the authors' code, but for `spread`: see docs/qop.md. They are worked in
logarithms, since the gamma functions overflow at a few hundred columns.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, hyp1f1, softmax

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy import mechanisms
from flower_raco.core.privacy.mechanisms import SMOOTH, gram
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.strategies.qop.solvers import Problem, Region, accelerated, stotos

_RANK = 1
"""The rank of one record's Hessian in a linear model."""
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class Assumptions:
    """What the published guarantee takes as given about the loss and the solver."""

    dimension: int
    smoothness: float
    """The most curvature of one record's loss."""
    tolerance: float = 0.0
    """How far the solver may stop above the minimum."""
    distance: float = 0.0
    """The distance from the anchor to the point that minimises every record's loss."""

    @property
    def is_exact(self) -> bool:
        return not (self.tolerance or self.distance)


@dataclass(frozen=True)
class NoiseCalibration:
    """The noise of the published mechanism, for one split of epsilon and delta.

    The objective gains variance / 2 * |G^T (parameters - anchor)|^2, with G standard normal.
    """

    assumed: Assumptions
    columns: int
    """The number of columns of G."""
    epsilons: tuple[float, float]
    """The epsilons spent on the curvature, and on the noise on the output."""
    deltas: tuple[float, float, float, float]
    """The deltas for the curvature, the output, and G G^T's least and largest eigenvalue."""

    @cached_property
    def least(self) -> float:
        """A lower bound on the eigenvalues of G G^T, which fails with the third delta's chance."""
        return _quantile(self.deltas[2], self.assumed.dimension, self.columns)

    @property
    def spread(self) -> float:
        first, _, third, _ = self.deltas
        chance = third + first * (1 - third)
        return _quantile(chance, self.assumed.dimension, self.columns) - self.least

    @property
    def largest(self) -> float:
        """An upper bound on the eigenvalues of G G^T, which fails with the fourth delta's chance.

        Where that delta is 0, the bound only sets the solver's step size.
        """
        tail = 2 * math.log(2 / ((self.deltas[3] or 1e-30) * (1 - self.deltas[2])))
        return (self.columns**0.5 + self.assumed.dimension**0.5 + tail**0.5) ** 2  # type: ignore[no-any-return]

    @cached_property
    def variance(self) -> float:
        """The factor on G G^T that the first epsilon and delta require."""
        spare = self.columns - self.assumed.dimension + 4 * _RANK + 5
        needed = max((1 + spare / self.least) / self.epsilons[0], 1 / self.spread)
        return 2 * self.assumed.smoothness * needed

    @property
    def output_sigma(self) -> float:
        """The deviation of the noise on the result, which covers an inexact solver or anchor."""
        if self.assumed.is_exact:
            return 0.0
        solver = math.sqrt(2 * self.assumed.tolerance / (self.least * self.variance))
        anchor = self.largest * self.assumed.distance / self.least
        classical = 2 / self.epsilons[1] * math.sqrt(2 * math.log(1.25 / self.deltas[1]))
        return classical * (solver + anchor)


@lru_cache(maxsize=8)
def calibrate_perturbation(
    assumed: Assumptions, epsilon: float, delta: float, rows: int, l1: float, diameter: float
) -> NoiseCalibration:
    """Choose G's columns and the budget's splits to minimise the paper's bound on excess risk."""
    dimension = assumed.dimension

    def at(point: Floats) -> NoiseCalibration:
        columns = dimension + 1 + round(math.exp(min(point[0], 10)))
        if assumed.is_exact:
            first, third = delta * _shares(point[1:3])
            return NoiseCalibration(assumed, columns, (epsilon, 0), (first, 0, third, 0))
        output = min(epsilon * _shares(point[1:3])[1], 1)  # Its formula holds only up to 1.
        deltas = tuple(delta * _shares(point[3:]))
        return NoiseCalibration(assumed, columns, (epsilon - output, output), deltas)

    def log_risk(point: Floats) -> float:
        found = at(point)
        pull, sigma = found.variance * found.columns, found.output_sigma
        if assumed.is_exact:
            return math.log(pull)
        moved = (diameter if l1 else 0) ** 2 + assumed.distance**2
        noise = dimension * sigma * (rows * assumed.smoothness * sigma / 2 + l1)
        return math.log(noise + assumed.tolerance + pull * moved)

    start = np.array([math.log(4 * dimension + 40), *[0.0] * (2 if assumed.is_exact else 6)])
    simplex = np.vstack([start, start + np.eye(len(start))])
    options = {"initial_simplex": simplex, "fatol": 1e-4, "xatol": 1e-2}
    return at(minimize(log_risk, start, method="Nelder-Mead", options=options).x)  # type: ignore[call-overload]


def _shares(scores: Floats) -> Floats:
    shares: Floats = _LEAST_SHARE + (1 - len(scores) * _LEAST_SHARE) * softmax(scores)
    return shares


def _quantile(chance: float, dimension: int, columns: int) -> float:
    """The Q with A * P(k, Q / 2) = chance, where P is the regularised lower gamma function."""
    k, log_gamma = (columns - dimension + 1) / 2, math.lgamma
    log_above = log_gamma(0.5) + log_gamma((columns + 1) / 2)
    log_a = log_above - log_gamma(dimension / 2) - log_gamma(k + 0.5)

    def excess(log_half: float) -> float:
        half = math.exp(log_half)
        log_p = k * log_half - half - log_gamma(k + 1) + math.log(hyp1f1(1, k + 1, half))
        return log_a + log_p - math.log(chance)

    return 2 * math.exp(brentq(excess, -700, math.log(k + 8 * math.sqrt(k) + 8), xtol=1e-14))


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


_PAPERS_DELTA = 0.01
"""The delta of the paper's experiments, which is allowed so that they can be repeated."""
_LOGIT_BOX = 10.0
_SEPARABLE = "Its margins are so wide that the logistic loss, which is never 0, is flat there."


@dataclass(frozen=True, eq=False)
class ConditionalPlan:
    """The noise of the published QOP for a job, and the conditions under which it is private."""

    schema: Schema
    epsilon: float
    delta: float
    settings: ConditionalSettings
    anchor: Floats

    @cached_property
    def region(self) -> Region:
        schema = self.schema
        reach = max(map(abs, schema.range)) if schema.range else _LOGIT_BOX
        box = self.settings.box or reach
        effects = len(schema.features) + len(schema.curves)  # Each adds at most `box` to a score.
        return self.settings.region(schema.width, box, reach + box * effects)

    @cached_property
    def assumed(self) -> Assumptions:
        """What the calibration assumes of the loss, the solver and the minimiser.

        Without `anchor_distance`, the minimiser may be anywhere in the box.
        """
        schema, distance = self.schema, self.settings.anchor_distance
        farthest = float(np.linalg.norm(np.abs(self.anchor) + self.region.high))
        smoothness = schema.radius**2 / (4 if schema.classes else 1)
        distance = farthest if distance is None else distance
        return Assumptions(schema.width, smoothness, self.settings.tolerance, distance)

    @cached_property
    def calibration(self) -> NoiseCalibration:
        rows = self.schema.rows or 0
        if math.isinf(self.epsilon):
            raise UserError("the published qop always has noise; use the default variant")
        if self.delta > _PAPERS_DELTA:
            raise UserError(
                f"privacy.delta is {self.delta:g}, and the limit for the published qop is its "
                f"paper's {_PAPERS_DELTA:g}. Use a delta below one over the number of people"
            )
        l1, diameter = self.settings.l1, self.region.diameter
        return calibrate_perturbation(self.assumed, self.epsilon, self.delta, rows, l1, diameter)

    @property
    def conditions(self) -> list[str]:
        assumed, unproven = self.assumed, self.settings.solver == "stotos"
        place = f"lies within {assumed.distance:g} of" if assumed.distance else "is"
        solver = (
            f"StoTOS stopped within {assumed.tolerance:g} of the minimum, which it cannot certify."
        )
        return [
            "One model minimises every record's loss at once, whichever record is replaced. "
            "A single record that breaks this can void the guarantee.",
            f"That model {place} the anchor.",
            *([_SEPARABLE] if self.schema.classes else []),
            "The solver's rounding tells nothing. The analysis is of real numbers.",
            *([solver] if unproven else []),
        ]


_EXACT = 1e-30
"""The default tolerance, as a share of the objective's range: below what doubles can tell."""
_STOTOS_ITERATIONS = 1_000


def released_parameters(plan: ConditionalPlan, records: Records, randomness: Randomness) -> Floats:
    """The private model: the minimiser under Wishart curvature, with Gaussian noise added.

    This draws all of the published QOP's noise, and rounds the result to whole ticks.
    """
    found, settings, schema = plan.calibration, plan.settings, plan.schema
    curvature = found.variance * gram(schema.width, found.columns, randomness)
    slope, targets = logistic_slope, records.labels.astype(np.float64)
    if schema.range:
        slope, targets = squared_slope, records.targets_within(schema.span)
    inputs = np.asarray(records.inputs)
    objective = Perturbed(inputs, targets, slope, curvature, plan.anchor, plan.region)
    losses = (schema.rows or 0) * plan.assumed.smoothness
    if settings.solver == "stotos":
        drawn = randomness.uniform(settings.steps or _STOTOS_ITERATIONS) * len(records)
        solution = last(objective.by_stotos(drawn.astype(np.int64), losses))
    else:
        # The iteration count comes from public values, since stopping on a certificate would leak.
        problem = objective.problem(
            found.variance * found.least, losses + found.variance * found.largest
        )
        tolerance = settings.tolerance or _EXACT * problem.smoothness * plan.region.diameter**2
        solution = last(accelerated(problem, plan.anchor), problem.steps_for(tolerance))
    noised = solution + found.output_sigma * randomness.normal(schema.width)
    granularity = mechanisms.granularity_within(
        found.output_sigma / SMOOTH
    )  # Low bits could give the noise away.
    return plan.region.project(np.rint(noised / granularity) * granularity)
