"""The two base classes of a strategy, and what a run takes from the run that it continues.

A strategy consists of a `StrategySettings` subclass, which reads the job's `[strategy]` section and
divides the privacy budget, and an `Algorithm` subclass, which trains a model from noisy sums.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from flower_raco.analysis import Analysis, EvaluatedModel, saved
from flower_raco.assessment.results import Assessment
from flower_raco.budget import evaluation_noise
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.histogram import fit_of
from flower_raco.core.base.arrays import Arrays, Floats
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
"""The least weight of new data against an earlier model, so that a drift is still followed."""
_MIN_NEW_WEIGHT_IF_CHANGED = 0.5
"""The least weight of new data if the constraints' bounds changed, as the model must move far."""
_AMPLE_EPSILON = 3.0
"""The epsilon above which less noise no longer makes a record more informative."""


class WarmStartState(NamedTuple):
    """What a run takes over from its warm start (the earlier run that it continues).

    The model's parameters are passed separately. Noisy steps on a few new records would erase what
    the earlier run had learnt. So the new data gets only the weight that it would have if the old
    and the new records were pooled.
    """

    multipliers: Mapping[str, float]
    """The earlier run's final Lagrange multipliers, by the names of their inequalities."""
    worth: float
    """The information in the records of all the earlier runs, as `information_in` measures it."""
    has_other_bounds: bool = False
    """Whether the bounds of the new job's constraints differ from those of the earlier run."""

    def new_data_weight(self, records: float, epsilon: float | None) -> float:
        """Return the weight of the new data against the warm-start model, from 0 to 1.

        Args:
            records: The noisy number of new records.
            epsilon: The new run's epsilon, or None if it adds no noise.
        """
        new_worth = information_in(records, epsilon)
        least = _MIN_NEW_WEIGHT_IF_CHANGED if self.has_other_bounds else _MIN_NEW_WEIGHT
        return max(new_worth / (new_worth + self.worth), least)


def information_in(records: float, epsilon: float | None) -> float:
    """Return how much a run can learn: its number of records times min(epsilon, 3).

    The noise in a released mean is about inversely proportional to that product.

    Args:
        records: The number of records.
        epsilon: The run's epsilon, or None if it adds no noise.
    """
    return records * min(epsilon or _AMPLE_EPSILON, _AMPLE_EPSILON)


class StrategySettings(Settings):
    """The `[strategy]` section of a job file. Each strategy has a subclass with its own keys."""

    name: str
    """The name of the strategy."""
    finds_interactions: ClassVar[bool] = False
    """Whether the strategy can train a `pairs` model, whose interactions it must choose."""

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
            given: The job's `[strategy]` section.
            schema: The description of the data.
            model: The job's choice of model.

        Raises:
            ValueError: If the section is invalid, or the strategy cannot train this kind of model.
        """
        return cls.model_validate(given)

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        """Divide a privacy budget among the strategy's releases (the noisy sums that it asks for).

        `make_plan` searches for the budget at which the releases cost the job's epsilon.

        Args:
            budget: The total budget as mu^2 of Gaussian differential privacy, which adds up over
                Gaussian releases.
            constrained: Whether the job has constraints on the rates of the model's predictions.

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
        """Whether records are counted by label and by group separately, and not by both at once.

        This applies only if no constraint depends on the label.
        """
        return False

    def require_fit(self, schema: Schema) -> None:
        """Check that the strategy can train on the data.

        Args:
            schema: The description of the data.

        Raises:
            ValueError: If the strategy does not support this data.
        """


class Algorithm(Analysis, EvaluatedModel):
    """The server's side of a strategy, which trains a model from the sites' noisy sums.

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
    """What this run takes over from the earlier run that it continues, or None."""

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
        """The names of the columns of the training history, which has a row for each step."""
        return ["round"]

    def update_sizes(self, sizes: Floats) -> None:
        """Adopt new estimates of the number of records, which changes if sites drop out.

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
        """The Lagrange multipliers above 0, by inequality name, for a later run to start from."""
        return {}

    def explanation(self) -> Arrays:
        """Return what is known that explains a linear model, beyond its parameters.

        Returns:
            Under "means", the mean of each feature over the training rows. Under "noise", draws of
            the privacy noise in the weights, as (draws, outputs, features). Either may be missing.
        """
        schema = self.plan.data
        if self.plan.epsilon is None and self.plan.family.has_coefficients:
            return {"noise": np.zeros((1, schema.outputs, schema.width))}
        return {}

    def starts_from_anchor(self, anchor: Floats) -> bool:
        """Return whether this run shrinks its fit towards the given public model, the anchor.

        Only the strategy `qop` uses an anchor.

        Args:
            anchor: The parameters of the anchor model.
        """
        return False

    def findings(self) -> Assessment:
        """Return the model's metrics for the report, as the algorithm itself measured them.

        This is used only if the plan has no separate private evaluation (`Role.EVALUATION`).
        """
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
    """Return an estimate of the number of records from noisy counts. The true number is private.

    With `data.weight`, it is their total scaled weight. The result is at least one record, and at
    least three standard deviations of one count's noise, so it is safe to divide by.

    Args:
        plan: The run's plan.
        sizes: The noisy number of records in each stratum (combination of label and group).
    """
    one_record = 1 / plan.data.weight.repeats if plan.data.weight else 1.0
    total = float(sizes.sum()) / sum(plan.strata.weights)
    return max(total, 3 * evaluation_noise(plan)[1], one_record)
