"""A job's `[costs]` section: what each kind of mistake costs, and which jobs can train for that."""

from typing import Any, Self

from pydantic import ValidationError, model_validator

from flower_raco.core.base.errors import UserError, listing
from flower_raco.core.base.settings import Positive, Settings, optional
from flower_raco.core.gradients.decisions import decides_by_costs
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.spec.costs import Matrix
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.adaptive_clipping import AdaptiveSettings
from flower_raco.strategies.base import StrategySettings
from flower_raco.strategies.raco.few_rounds import RaCOSettings


class Costs(Settings):
    """What each kind of mistake costs: a job's `[costs]` section. Training minimises the mean cost.

    With two classes, the second is the positive one. The costs may be in any unit.

    Attributes:
        false_negative: The cost of missing a positive record. It is 1 if only the other is given.
        false_positive: The cost of a false alarm. It is 1 if only the other is given.
        matrix: In place of those, a row for each label with the cost of each prediction, both in
            the order of the job's classes. A negative cost is a gain.

    Examples:
        >>> from flower_raco import Costs
        >>> Costs(false_negative=5, false_positive=1).as_matrix
        ((0.0, 1.0), (5.0, 0.0))
    """

    false_negative: Positive | None = optional()
    false_positive: Positive | None = optional()
    matrix: Matrix | None = optional()

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.matrix) == bool(self.false_negative or self.false_positive):
            raise ValueError("give either false_negative and false_positive, or a matrix")
        if not self.matrix:
            try:
                Costs(matrix=self.as_matrix)
            except ValidationError as error:
                raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self

    @property
    def as_matrix(self) -> tuple[tuple[float, ...], ...]:
        """The cost of each prediction (column) for each label (row), in either form of the keys."""
        return self.matrix or ((0.0, self.false_positive or 1.0), (self.false_negative or 1.0, 0.0))

    def require_fit(self, schema: Schema, strategy: StrategySettings) -> None:
        """Check that the costs are for as many classes as the data has, and that it has classes.

        Args:
            schema: The job's `[data]`.
            strategy: The job's `[strategy]`.

        Raises:
            ValueError: If the job is a regression, uses QOP, or has another number of classes.
        """
        count = len(schema.classes)
        if not count:
            raise ValueError("costs: a regression has no classes to mistake; remove [costs]")
        if strategy.name == "qop":
            raise ValueError('qop takes no costs; remove them, or use strategy.name = "raco"')
        if len(self.as_matrix) != count:
            raise ValueError(
                f"costs: the {count} classes need a matrix of {count} rows and {count} columns, "
                f"in the order {listing(map(str, schema.classes), 6)}"
            )


def matrix_for(given: Any, schema: Schema) -> tuple[tuple[float, ...], ...]:
    """Return the matrix of a job's `[costs]`. It is empty if they are absent or do not fit.

    Args:
        given: The section as the user gave it. Validating the job reports what is wrong with it.
        schema: The job's `[data]`.
    """
    try:
        matrix = Costs.model_validate(given).as_matrix
    except ValidationError:
        return ()
    return matrix if len(matrix) == len(schema.classes) else ()


def require_trainable(schema: Schema, model: ModelChoice, strategy: StrategySettings) -> None:
    """Check that a strategy can train a model for the costs in a schema, if it has any.

    With three or more classes, predictions follow from the model's own probabilities. Clipping
    distorts those, unless the clipping norm is set from the known length of the gradients.

    Args:
        schema: The job's `[data]`, which holds the matrix of its costs.
        model: The job's `[model]`.
        strategy: The job's `[strategy]`.

    Raises:
        UserError: If the strategy cannot.
    """
    if schema.costs and not isinstance(strategy, RaCOSettings | AdaptiveSettings):
        raise UserError(
            "costs: only the default variant of raco and adaptive-clipping train for costs"
        )
    if not decides_by_costs(schema.costs):
        return
    why = "costs: with more than two classes, clipping must leave the probabilities undistorted"
    if not isinstance(strategy, RaCOSettings) or strategy.clipping != "constant":
        raise UserError(f'{why}; use the strategy raco with clipping = "constant"')
    if model.family.is_user_code:
        raise UserError(f"{why}, which is not known of your own network; use a built-in model.kind")
