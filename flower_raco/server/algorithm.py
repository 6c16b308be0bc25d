"""What a training algorithm is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Arrays, Floats
from flower_raco.constraints.algebra import Rows
from flower_raco.job.planning import noise_of
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Plan, Release
from flower_raco.report.assessment import Json
from flower_raco.statistics.broadcast import Broadcast


class Stateful:
    """A checkpoint holds every public attribute that is an array, a number or itself `Stateful`."""

    def state(self) -> Arrays:
        state: Arrays = {}
        for name, value in self._kept():
            if isinstance(value, Stateful):
                state |= {f"{name}.{key}": array for key, array in value.state().items()}
            elif isinstance(value, np.ndarray | float | int):
                state[name] = np.asarray(value)
        return state

    def restore(self, state: Arrays, prefix: str = "") -> None:
        for name, value in self._kept():
            if isinstance(value, Stateful):
                value.restore(state, f"{prefix}{name}.")
            elif isinstance(value, np.ndarray):
                setattr(self, name, state[prefix + name].copy())
            elif isinstance(value, float | int):
                setattr(self, name, state[prefix + name].item())

    def _kept(self) -> list[tuple[str, object]]:
        return [(name, value) for name, value in vars(self).items() if not name.startswith("_")]


class Algorithm(Stateful, ABC):
    """It sees only noisy totals, so nothing that it does can cost privacy."""

    def __init__(self, plan: Plan, constraints: Sequence[Rows]) -> None:
        self.plan, self.constraints = plan, constraints
        self.history = np.zeros((0, len(self.columns)))

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """Those of the history."""

    @abstractmethod
    def broadcast(self, release: Release) -> Broadcast:
        """The state that the sites need for this release."""

    @abstractmethod
    def update(self, release: Release, sums: Sums, round_number: int) -> None: ...

    def recount(self, sizes: Floats) -> None:
        """Take in newer sizes of the strata than the survey's, where sites may leave."""

    @property
    @abstractmethod
    def model(self) -> Floats:
        """The parameters that the training returns."""

    def findings(self) -> Json:
        """What the report says of the model, for an algorithm whose plan has no check."""
        raise NotImplementedError


def released_total(plan: Plan, sizes: Floats) -> float:
    """The number of records by the released sizes, kept clear of zero. The true one is secret."""
    return max(float(sizes.sum()) / len(plan.crossings), 3 * noise_of(plan)[1], 1.0)
