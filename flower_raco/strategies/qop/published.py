"""The published QOP, by Cortild and Cartis (arXiv 2605.05905): its plan and its private fit.

It minimises the records' losses plus a random quadratic. Its epsilon is *conditional*: it holds
only if one model minimises every record's loss at once. The solver reads the records, and its
iterates are not private, so this variant runs in one process on one table, with no coordinator.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import UserError
from flower_raco.core.privacy.mechanisms import GAUSSIAN_RESOLUTION, gram, granularity_within
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Records
from flower_raco.core.spec.columns import ListColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.qop.published_noise import (
    Assumptions,
    NoiseCalibration,
    calibrate_perturbation,
)
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.strategies.qop.solvers import (
    PerturbedObjective,
    Problem,
    Region,
    accelerated,
    last_iterate,
    logistic_slope,
    squared_slope,
)

_PAPERS_DELTA = 0.01
"""The largest delta allowed. It is that of the paper's experiments, so they can be repeated."""
_LOGIT_BOX = 10.0
"""The default bound on the weights of a classifier."""
_EXACT = 1e-30
"""The default tolerance as a share of the objective's range. It is below floating-point error."""
_STOTOS_STEPS = 1_000
"""The default number of steps of the paper's solver."""
_SEPARABLE = "The assumed model separates the classes so widely that the logistic loss is flat."


@dataclass(frozen=True, eq=False)
class ConditionalPlan:
    """The noise of the published QOP for a job, and the conditions under which it is private."""

    schema: Schema
    """The description of the table."""
    epsilon: float
    """The job's epsilon."""
    delta: float
    """The job's delta."""
    settings: ConditionalSettings
    """The job's `[strategy]` section."""
    anchor: Floats
    """The public parameters around which the random quadratic is centred."""

    @cached_property
    def region(self) -> Region:
        """The L1 penalty and the bounds of the parameters."""
        schema = self.schema
        largest = max(map(abs, schema.range)) if schema.range else _LOGIT_BOX
        box = self.settings.box or largest
        counts = (c.at_most if isinstance(c, ListColumn) else 1 for c in schema.features.values())
        effects = sum(counts) + len(schema.curves)  # Each adds at most `box` to a score.
        return self.settings.region(schema.width, box, largest + box * effects)

    @cached_property
    def assumed(self) -> Assumptions:
        """What the noise's calibration assumes about the loss, the solver and the anchor.

        The anchor is the public model at the centre of the random quadratic. Without
        `anchor_distance`, the model that fits every record may be anywhere within the parameters'
        bounds.
        """
        schema, distance = self.schema, self.settings.anchor_distance
        farthest = float(np.linalg.norm(np.abs(self.anchor) + self.region.high))
        smoothness = schema.radius**2 / (4 if schema.classes else 1)
        distance = farthest if distance is None else distance
        return Assumptions(schema.width, smoothness, self.settings.tolerance, distance)

    @cached_property
    def calibration(self) -> NoiseCalibration:
        """The noise that gives the job's epsilon and delta.

        Raises:
            UserError: If epsilon is infinite, or delta is above the paper's 0.01.
        """
        if math.isinf(self.epsilon):
            raise UserError("the published qop needs a finite epsilon; use the default variant")
        if self.delta > _PAPERS_DELTA:
            raise UserError(
                f"privacy.delta is {self.delta:g}, and the limit for the published qop is its "
                f"paper's {_PAPERS_DELTA:g}. Use a delta below one over the number of people"
            )
        rows, l1, diameter = self.schema.rows or 0, self.settings.l1, self.region.diameter
        return calibrate_perturbation(self.assumed, self.epsilon, self.delta, rows, l1, diameter)

    @property
    def conditions(self) -> list[str]:
        """The assumptions on which the privacy guarantee rests, as sentences for the report."""
        tolerance, distance = self.assumed.tolerance, self.assumed.distance
        relation = f"lies within {distance:g} of" if distance else "is"
        stopped = f"StoTOS stopped within {tolerance:g} of the minimum, which it cannot certify."
        return [
            "One model minimises every record's loss at once, whichever record is replaced. "
            "A single record that breaks this can void the privacy guarantee.",
            f"That model {relation} the anchor, the public model that the fit is shrunk towards.",
            *([_SEPARABLE] if self.schema.classes else []),
            "The solver's rounding errors reveal nothing. The proof assumes exact arithmetic.",
            *([stopped] if self.settings.solver == "stotos" else []),
        ]


def released_parameters(plan: ConditionalPlan, records: Records, randomness: Randomness) -> Floats:
    """Fit the private model. All of the published QOP's noise is drawn here.

    Args:
        plan: The job's noise and assumptions.
        records: The private records.
        randomness: The source of the noise.

    Returns:
        The minimiser of the perturbed objective, with any Gaussian noise added, rounded, and
        clipped to the parameters' bounds.
    """
    noise, settings, schema = plan.calibration, plan.settings, plan.schema
    curvature = noise.variance * gram(schema.width, noise.columns, randomness)
    slope, targets = logistic_slope, records.labels.astype(np.float64)
    if schema.range:
        slope, targets = squared_slope, records.targets_within(schema.span)
    inputs = np.asarray(records.inputs)
    objective = PerturbedObjective(inputs, targets, slope, curvature, plan.anchor, plan.region)
    loss_smoothness = (schema.rows or 0) * plan.assumed.smoothness
    if settings.solver == "stotos":
        drawn = randomness.uniform(settings.steps or _STOTOS_STEPS) * len(records)
        solution = last_iterate(objective.by_stotos(drawn.astype(np.int64), loss_smoothness))
    else:
        # The number of steps follows from public values. Stopping on convergence would leak.
        convexity = noise.variance * noise.min_eigenvalue
        smoothness = loss_smoothness + noise.variance * noise.max_eigenvalue
        problem = Problem(objective.gradient, plan.region, convexity, smoothness)
        tolerance = settings.tolerance or _EXACT * smoothness * plan.region.diameter**2
        solution = last_iterate(accelerated(problem, plan.anchor), problem.steps_for(tolerance))
    noised = solution + noise.output_sigma * randomness.normal(schema.width)
    # The low bits of a floating-point sum could reveal the noise, so they are rounded away.
    granularity = granularity_within(noise.output_sigma / GAUSSIAN_RESOLUTION)
    return plan.region.project(np.rint(noised / granularity) * granularity)
