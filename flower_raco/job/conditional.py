"""From a job for the published QOP to its noise and its conditions. No data is involved."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.errors import UserError
from flower_raco.job.job import Job
from flower_raco.perturbation.calibration import Assumptions, Calibration, calibrate
from flower_raco.perturbation.solvers import Region
from flower_raco.strategies.qop_settings import ConditionalSettings

_PAPERS_DELTA = 0.01
"""The delta of the paper's experiments, which is allowed so that they can be repeated."""
_LOGIT_BOX = 10.0
_SEPARABLE = "Its margins are so wide that the logistic loss, which is never 0, is flat there."


@dataclass(frozen=True, eq=False)
class ConditionalPlan:
    """The noise of the published QOP for a job, and the conditions under which it is private."""

    job: Job
    settings: ConditionalSettings
    anchor: Floats

    @cached_property
    def region(self) -> Region:
        schema = self.job.data
        reach = max(map(abs, schema.range)) if schema.range else _LOGIT_BOX
        box = self.settings.box or reach
        effects = len(schema.features) + len(schema.curves)  # Each adds at most `box` to a score.
        return self.settings.region(schema.width, box, reach + box * effects)

    @cached_property
    def assumed(self) -> Assumptions:
        """What the calibration assumes of the loss, the solver and the minimiser.

        Without `anchor_distance`, the minimiser may be anywhere in the box.
        """
        schema, distance = self.job.data, self.settings.anchor_distance
        farthest = float(np.linalg.norm(np.abs(self.anchor) + self.region.high))
        smoothness = schema.radius**2 / (4 if schema.classes else 1)
        distance = farthest if distance is None else distance
        return Assumptions(schema.width, smoothness, self.settings.tolerance, distance)

    @cached_property
    def calibration(self) -> Calibration:
        privacy, rows = self.job.privacy, self.job.data.rows or 0
        if math.isinf(privacy.epsilon):
            raise UserError("the published qop always has noise; use the default variant")
        if privacy.delta > _PAPERS_DELTA:
            raise UserError(
                f"privacy.delta is {privacy.delta:g}, and the limit for the published qop is its "
                f"paper's {_PAPERS_DELTA:g}. Use a delta below one over the number of people"
            )
        l1, diameter = self.settings.l1, self.region.diameter
        return calibrate(self.assumed, privacy.epsilon, privacy.delta, rows, l1, diameter)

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
            *([_SEPARABLE] if self.job.data.classes else []),
            "The solver's rounding tells nothing. The analysis is of real numbers.",
            *([solver] if unproven else []),
        ]
