"""What a training takes over from an earlier run beside its weights, and how firmly it keeps them.

Steps on a few new records would wash the earlier weights out with noise. So the new records get
only their share of the say, as if the two sets of records had been pooled.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flower_raco.analysis import Analysis, EvaluatedModel, saved
from flower_raco.assessment.results import Assessment
from flower_raco.budget import noise_of
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import fit_of
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.settings import Settings
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.model import ParameterLayout
from flower_raco.core.privacy.plan import Plan, Stage
from flower_raco.core.spec.schema import Schema

LEAST_SHARE = 0.1
"""The least say that new records get, so that a model still follows a source that changes."""
LEAST_SHARE_IF_CHANGED = 0.5
"""The same where the bounds have changed, so that the model must be free to move far."""
_AMPLE_EPSILON = 3.0
"""The epsilon beyond which less noise no longer makes a record tell more."""


class WarmStartState(NamedTuple):
    multipliers: Mapping[str, float]
    """The multipliers with which the earlier run ended, by the names of their lines."""
    worth: float
    """What the earlier run's records, and those of any before it, are worth: see `worth_of`."""
    has_other_bounds: bool = False
    """Whether the new job's bounds are others than those that the earlier run was held to."""

    def share(self, records: float, epsilon: float | None) -> float:
        """The say that so many new records get, beside the earlier ones."""
        own = worth_of(records, epsilon)
        least = LEAST_SHARE_IF_CHANGED if self.has_other_bounds else LEAST_SHARE
        return max(own / (own + self.worth), least)


def worth_of(records: float, epsilon: float | None) -> float:
    """How much records tell at an epsilon, or with no noise. Noise falls with the product."""
    return records * min(epsilon or _AMPLE_EPSILON, _AMPLE_EPSILON)


class StrategySettings(Settings):
    """The `[strategy]` table of a job."""

    name: str

    @property
    def given(self) -> dict[str, Any]:
        """The table without its defaults, which depend on the model and on one another."""
        table = self.model_dump(include={"name", "variant", *self.model_fields_set})
        return {
            key: value for key, value in table.items() if (key, value) != ("variant", "default")
        }

    @classmethod
    def read(
        cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice
    ) -> "StrategySettings":
        """Validate the table, with the defaults that suit the data and the model."""
        return cls.model_validate(given)

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        """Divide the budget, a total mu^2, among the strategy's releases.

        `make_plan` picks the budget at which the accountant finds them within the job's epsilon.
        """
        raise NotImplementedError

    @property
    def algorithm(self) -> type["Algorithm"]:
        raise NotImplementedError

    @property
    def sets_label_apart(self) -> bool:
        """Whether to count the label apart from the groups, where no constraint reads it."""
        return False

    def require_fit(self, schema: Schema) -> None:
        """Raise a ValueError for data that this strategy cannot train on."""


class Algorithm(Analysis, EvaluatedModel):
    """Trains a model from noisy totals. It never sees a record, or Flower."""

    history: Floats = saved("history")
    """The training's history: a row for each step, with the `columns`."""
    warm_start: WarmStartState | None = None
    """What the run that this one starts from left, beside its weights."""

    def __init__(
        self,
        settings: StrategySettings,
        plan: Plan,
        constraints: Sequence[Inequalities],
        initial: Floats,
        layout: ParameterLayout | None = None,
    ) -> None:
        """`layout` is what `Model.layout` says of the initial parameters."""
        self.layout = layout or ParameterLayout()
        self.settings, self.plan, self.constraints = settings, plan, constraints
        self.prepare(initial)
        self.history = np.zeros((0, len(self.columns)))

    @abstractmethod
    def prepare(self, initial: Floats) -> None:
        """Set up the state of a training that starts from these parameters."""

    @property
    def columns(self) -> list[str]:
        """The names of the history's columns."""
        return ["round"]

    def recount(self, sizes: Floats) -> None:
        """Take in newer sizes of the strata than the survey's, where sites may leave."""

    @property
    def freedom(self) -> float:
        """How many numbers the model is in effect free to fit to its records."""
        return freedom_of(self.plan)

    def fit_aside(self, fitted: float) -> float:
        """How closely the model may have been fitted to the people who are set aside.

        This training never touches them, but the run that it starts from may have. Their rates are
        then as optimistic as everyone's, and have more sampling error to set that against.

        Args:
            fitted: The released number of the other people, to whom the model is fitted.
        """
        share = self.plan.set_aside
        if not (share and self.warm_start):
            return 0.0
        return math.sqrt(share) * fit_of(self.freedom, fitted / (1 - share))

    @property
    def share(self) -> float:
        """The say that this training's records have, beside those of the run it starts from."""
        return 1.0

    @property
    def named_multipliers(self) -> dict[str, float]:
        """What a later training may inherit: the multipliers above zero, by their lines' names."""
        return {}

    def starts_from_anchor(self, anchor: Floats) -> bool:
        """Whether the algorithm pulls its model towards `anchor`, as only QOP does."""
        return False

    def findings(self) -> Assessment:
        """What the report says of the model, for an algorithm whose plan has no check."""
        raise NotImplementedError


def freedom_of(plan: Plan) -> int:
    """How many numbers a plan's model can fit to its records.

    Under noise, a network fits about as many as a linear model of its inputs would.
    """
    schema = plan.data
    linear = schema.outputs * (math.prod(schema.inputs.shape) if schema.inputs else schema.width)
    return min(linear, math.prod(plan.dimensions.parameters))


def released_total(plan: Plan, sizes: Floats) -> float:
    """The number of records by the released sizes, kept clear of zero. The true one is secret."""
    return max(float(sizes.sum()) / sum(plan.strata.weights), 3 * noise_of(plan)[1], 1.0)
