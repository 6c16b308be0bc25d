"""What every strategy has: its table of a job file, and the algorithm that follows from that."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flower_raco.analysis import Analysis, saved
from flower_raco.arrays import Floats
from flower_raco.assessment.model import Assessment
from flower_raco.constraints.algebra import Rows
from flower_raco.constraints.optimism import fit_of
from flower_raco.data.schema import Schema
from flower_raco.models.choice import ModelChoice
from flower_raco.models.model import Layout
from flower_raco.privacy.budget import noise_of
from flower_raco.privacy.plan import Plan, Stage
from flower_raco.settings import Settings
from flower_raco.strategies.inheritance import Inheritance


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


class Algorithm(Analysis):
    """Trains a model from noisy totals. It never sees a record, or Flower."""

    history: Floats = saved("history")
    """The training's history: a row for each step, with the `columns`."""
    inheritance: Inheritance | None = None
    """What the run that this one starts from left, beside its weights."""

    def __init__(
        self,
        settings: StrategySettings,
        plan: Plan,
        constraints: Sequence[Rows],
        initial: Floats,
        layout: Layout | None = None,
    ) -> None:
        """`layout` is what `Model.layout` says of the initial parameters."""
        self.layout = layout or Layout()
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

    @property
    @abstractmethod
    def model(self) -> Floats:
        """The parameters that the training returns."""

    def score_moments(self) -> tuple[Floats, Floats] | None:
        """The mean and the deviation over the records of each scored class's score under `model`.

        A score is the log-odds of the class's softmax, which with two classes is the one logit. A
        check's bins are placed by these. An algorithm that cannot tell them returns None.
        """
        return None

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
        if not (share and self.inheritance):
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
