"""What a training algorithm is: it forms each query from its state, and updates that from sums."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Arrays, Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.planning import noise_of
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.protocol import Query

UNCLIPPED = 1e4
"""How far the clipping norm is raised where noise is off, so that nothing is clipped."""


class Stateful:
    """A checkpoint holds every attribute that is an array, a number or itself `Stateful`."""

    def state(self) -> Arrays:
        state: Arrays = {}
        for name, value in vars(self).items():
            if isinstance(value, Stateful):
                state |= {f"{name}.{key}": array for key, array in value.state().items()}
            elif isinstance(value, np.ndarray | float | int):
                state[name] = np.asarray(value)
        return state

    def restore(self, state: Arrays, prefix: str = "") -> None:
        for name, value in vars(self).items():
            if isinstance(value, Stateful):
                value.restore(state, f"{prefix}{name}.")
            elif isinstance(value, np.ndarray):
                setattr(self, name, state[prefix + name].copy())
            elif isinstance(value, float | int):
                setattr(self, name, state[prefix + name].item())


class Algorithm(Stateful, ABC):
    """It sees only noisy totals, so nothing that it does can cost privacy."""

    def __init__(self, plan: Plan, constraints: Sequence[Rows], parameters: Floats) -> None:
        self.plan, self.constraints = plan, constraints
        self.parameters = parameters
        self.history = np.zeros((0, len(self.columns)))

    @property
    def columns(self) -> list[str]:
        numbers = range(1, len(self.constraints) + 1)
        each = [f"{what}_{n}" for n in numbers for what in ("constraint", "multiplier")]
        return ["round", "accuracy", *each]

    @abstractmethod
    def query(self, release: Release) -> Query:
        """The state that the sites need for this release."""

    @abstractmethod
    def update(self, release: Release, sums: Sums, round_number: int) -> None: ...

    @property
    def model(self) -> Floats:
        """The parameters that the training returns."""
        return self.parameters

    def note(self, round_number: int, mass: Floats, multipliers: Sequence[Floats]) -> None:
        """Add a row to the history, from an estimate of the histogram."""
        first = self.plan.layout.partitions[0]
        accuracy = mass[first.span][first.correct].sum() / max(mass[first.span].sum(), 1e-9)
        row = [round_number, np.clip(accuracy, 0, 1)]
        least = max(3 * noise_of(self.plan)[1], 0.5)  # A smaller group's rate would be all noise.
        for rows, each in zip(self.constraints, multipliers, strict=True):
            span = rows.partition.span
            counted = ~(rows.uses & (rows.sizes(mass[span]) < least)).any(axis=1)
            figures = rows.sign * rows.figures(rows.values(mass[span]))[counted]
            row += [rows.sign * figures.max() if counted.any() else np.nan, each.sum()]
        self.history = np.vstack([self.history, row])
