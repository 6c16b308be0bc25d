"""The two base classes of a strategy, and what a run takes over from a warm start.

A strategy consists of a `StrategySettings` subclass, which reads the job's `[strategy]` table and
divides the privacy budget, and an `Algorithm` subclass, which trains a model from noisy sums.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from flower_raco.analysis import Analysis, EvaluatedModel, saved
from flower_raco.assessment.results import Assessment
from flower_raco.budget import evaluation_noise
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import fit_of
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.settings import Count, Number, Positive, Settings, Share
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.model import ParameterLayout
from flower_raco.core.privacy.plan import Plan, Stage
from flower_raco.core.spec.schema import Schema

Steps = Annotated[Count, Field(le=100_000)]

SampleRate = Annotated[Share, Field(ge=1e-6)]

Hyperparameter = Annotated[Positive, Field(ge=1e-6, le=1e4)]

Fraction = Annotated[Number, Field(ge=0, lt=1)]

_MIN_NEW_WEIGHT = 0.1
"""The least weight of new data against a warm start, so that the model still follows a drift."""
_MIN_NEW_WEIGHT_IF_CHANGED = 0.5
"""The least weight of new data if the job's bounds have changed, and the model must move far."""
_AMPLE_EPSILON = 3.0
"""The epsilon above which less noise no longer makes a record more informative."""


class WarmStartState(NamedTuple):
    """What a run takes over from its warm start, apart from the model's parameters.

    Noisy steps on a few new records would erase what the earlier run had learnt. So the new data
    gets only the weight that it would have if the old and the new records were pooled.
    """

    multipliers: Mapping[str, float]
    """The earlier run's final Lagrange multipliers, by the names of their inequalities."""
    worth: float
    """The information in the records of all the earlier runs, as `information_in` measures it."""
    has_other_bounds: bool = False
    """Whether the new job's bounds differ from those of the earlier run."""

    def new_data_weight(self, records: float, epsilon: float | None) -> float:
        """Return the weight of the new data against the warm-start model, from 0 to 1.

        Args:
            records: The released number of new records.
            epsilon: The new run's epsilon, or None if it adds no noise.
        """
        new_worth = information_in(records, epsilon)
        least = _MIN_NEW_WEIGHT_IF_CHANGED if self.has_other_bounds else _MIN_NEW_WEIGHT
        return max(new_worth / (new_worth + self.worth), least)


def information_in(records: float, epsilon: float | None) -> float:
    """Return a measure of how much a run can learn: its records times its capped epsilon.

    The noise in a released mean is about inversely proportional to that product.

    Args:
        records: The number of records.
        epsilon: The run's epsilon, or None if it adds no noise.
    """
    return records * min(epsilon or _AMPLE_EPSILON, _AMPLE_EPSILON)


class StrategySettings(Settings):
    """The `[strategy]` table of a job. Each strategy has a subclass with its own keys."""

    name: str
    """The name of the strategy."""

    @property
    def given(self) -> dict[str, Any]:
        """The strategy's name and the keys that the user set.

        Defaults are left out, because they depend on the model and on the other keys.
        """
        table = self.model_dump(include={"name", "variant", *self.model_fields_set})
        return dict(item for item in table.items() if item != ("variant", "default"))

    @classmethod
    def read(
        cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice
    ) -> "StrategySettings":
        """Return the validated settings, with the defaults that suit the data and the model.

        Args:
            given: The job's `[strategy]` table.
            schema: The description of the data.
            model: The job's choice of model.

        Raises:
            ValueError: If the table is invalid, or the strategy cannot train this kind of model.
        """
        return cls.model_validate(given)

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        """Divide a privacy budget among the strategy's releases.

        `make_plan` searches for the budget at which the releases cost the job's epsilon.

        Args:
            budget: The total mu^2, the measure in which Gaussian releases add up.
            constrained: Whether the job has rate constraints.

        Returns:
            The stages of the plan, in order.
        """
        raise NotImplementedError

    @property
    def algorithm(self) -> type["Algorithm"]:
        """The class that trains a model with these settings."""
        raise NotImplementedError

    @property
    def counts_label_separately(self) -> bool:
        """Whether labels and groups get separate strata if no constraint depends on the label."""
        return False

    def require_fit(self, schema: Schema) -> None:
        """Check that the strategy can train on the data.

        Args:
            schema: The description of the data.

        Raises:
            ValueError: If the strategy does not support this data.
        """


class Algorithm(Analysis, EvaluatedModel):
    """The server's side of a strategy, which trains a model from noisy totals.

    An algorithm never sees a record, and does not depend on Flower.

    Args:
        settings: The strategy's settings.
        plan: The run's plan, which lists its releases and their noise.
        constraints: The inequalities of each of the job's constraints.
        initial: The parameters that training starts from.
        layout: Where the biases and the first layer lie in `initial`, from `Model.layout`.
    """

    history: Floats = saved("history")
    """The training history, with a row for each step. `columns` names its columns."""
    warm_start: WarmStartState | None = None
    """What the run takes over from its warm start, if it has one."""

    def __init__(
        self,
        settings: StrategySettings,
        plan: Plan,
        constraints: Sequence[Inequalities],
        initial: Floats,
        layout: ParameterLayout | None = None,
    ) -> None:
        self.layout = layout or ParameterLayout()
        self.settings, self.plan, self.constraints = settings, plan, constraints
        self.prepare(initial)
        self.history = np.zeros((0, len(self.columns)))

    @abstractmethod
    def prepare(self, initial: Floats) -> None:
        """Set up the algorithm's state, including every `saved` attribute.

        Args:
            initial: The parameters that training starts from.
        """

    @property
    def columns(self) -> list[str]:
        """The names of the history's columns."""
        return ["round"]

    def update_sizes(self, sizes: Floats) -> None:
        """Adopt new estimates of the strata's sizes, which change if sites leave the run.

        Args:
            sizes: The noisy number of records in each stratum (combination of label and group).
        """

    @property
    def effective_parameters(self) -> float:
        return effective_parameters_of(self.plan)

    def overfitting_on_split(self, fitted: float) -> float:
        # This run never trains on the evaluation split, but its warm start may have. The split's
        # rates are then as optimistic as everyone's, relative to a larger sampling error.
        share = self.plan.set_aside
        if not (share and self.warm_start):
            return 0.0
        return math.sqrt(share) * fit_of(self.effective_parameters, fitted / (1 - share))

    @property
    def new_data_weight(self) -> float:
        """The weight of the new data against the warm-start model, from 0 to 1."""
        return 1.0

    @property
    def named_multipliers(self) -> dict[str, float]:
        """The positive Lagrange multipliers by their inequalities' names, for later warm starts."""
        return {}

    def starts_from_anchor(self, anchor: Floats) -> bool:
        """Return whether the model is shrunk towards an anchor model. Only QOP does that.

        Args:
            anchor: The parameters of the anchor model.
        """
        return False

    def findings(self) -> Assessment:
        """Return the model's metrics for the report, if the plan has no `Role.EVALUATION`."""
        raise NotImplementedError


def effective_parameters_of(plan: Plan) -> int:
    """Return the effective number of parameters that a model can fit to its records.

    Under noise, a network fits about as many parameters as a linear model of its inputs would.

    Args:
        plan: The plan of the run that trains the model.
    """
    schema = plan.data
    linear = schema.outputs * (math.prod(schema.inputs.shape) if schema.inputs else schema.width)
    return min(linear, math.prod(plan.dimensions.parameters))


def released_total(plan: Plan, sizes: Floats) -> float:
    """Return the number of records according to the noisy sizes. The true number is private.

    The result is at least 1, and at least three standard deviations of a size's noise, so it is
    safe to divide by.

    Args:
        plan: The run's plan.
        sizes: The noisy number of records in each stratum.
    """
    return max(float(sizes.sum()) / sum(plan.strata.weights), 3 * evaluation_noise(plan)[1], 1.0)
