"""The settings that both variants of QOP share, and those of the published variant."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from flower_raco.core.base.settings import Count, Number, Positive
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.strategies.base import StrategySettings
from flower_raco.strategies.qop.solvers import Region

Limit = Annotated[Positive, Field(ge=1e-6, le=1e9)]
NonNegative = Annotated[Number, Field(ge=0, le=1e12)]


class PerturbationSettings(StrategySettings):
    """The settings that both variants of quadratic objective perturbation (QOP) share."""

    name: Literal["qop"] = "qop"
    anchor: str | None = None
    """The folder of an earlier run. The fit is shrunk towards its model, which must be public."""
    l1: NonNegative = 0.0
    """The weight of an L1 penalty on the weights, which is added to the sum of the losses."""
    box: Limit | None = None
    """The largest absolute value of a weight."""

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        if not model.family.has_coefficients:
            raise ValueError('qop fits only the linear model; for a network, use name = "raco"')
        return super().read(given, schema, model)

    def require_fit(self, schema: Schema) -> None:
        if schema.outputs > 1:
            raise ValueError('qop fits a range or two classes; for more classes, use name = "raco"')
        if schema.width > MAX_MOMENTS_WIDTH:
            limit = f"at most {MAX_MOMENTS_WIDTH:,} encoded features"
            raise ValueError(f"qop takes {limit}; declare fewer columns or categories")

    def region(self, width: int, box: float, bias: float = math.inf) -> Region:
        """Return the L1 penalty and the bounds of each parameter. The bias has no penalty.

        Args:
            width: The number of parameters. The last one is the bias.
            box: The largest absolute value of a weight.
            bias: The largest absolute value of the bias.
        """
        high = np.array([*[box] * (width - 1), bias])
        return Region(np.array([*[self.l1] * (width - 1), 0.0]), -high, high)


class ConditionalSettings(PerturbationSettings):
    """The settings of the published QOP, which is private only if one model fits every record."""

    variant: Literal["published"] = "published"
    """The variant of the strategy."""
    assume_interpolation: Annotated[bool, Field(strict=True)] = False
    """Must be true, to state the assumption that one model minimises every record's loss."""
    anchor_distance: NonNegative | None = None
    """How far the model that minimises every record's loss may be from the `anchor` model.

    By default, that model may be anywhere within the parameters' bounds.
    """
    tolerance: NonNegative = 0.0
    """How far above the objective's minimum the solver may stop."""
    solver: Literal["accelerated", "stotos"] = "accelerated"
    """The solver. "stotos" is the paper's, and cannot confirm that it came within `tolerance`."""
    steps: Annotated[Count, Field(le=10**7)] | None = None
    """The number of steps of the solver "stotos". The default is 1,000."""

    @model_validator(mode="before")
    @classmethod
    def _apply_stotos_tolerance(cls, given: Any) -> Any:
        is_stotos = isinstance(given, dict) and given.get("solver") == "stotos"
        return {"tolerance": 1e-3, **given} if is_stotos else given

    @model_validator(mode="after")
    def _check_assumption_and_solver(self) -> Self:
        if not self.assume_interpolation:
            raise ValueError(
                "the published qop is private only if one model fits every record exactly; set "
                "assume_interpolation = true to make that assumption, or use the default variant"
            )
        if self.solver == "stotos" and not self.tolerance:
            raise ValueError("the StoTOS solver never reaches the minimum; set a tolerance above 0")
        if self.steps and self.solver != "stotos":
            raise ValueError('steps needs solver = "stotos"; for the default solver, set tolerance')
        return self

    def require_fit(self, schema: Schema) -> None:
        super().require_fit(schema)
        if not schema.rows:
            raise ValueError("the published qop needs a public number of rows; set data.rows")
        if schema.person:
            raise ValueError("the published qop protects rows, not people; use the default variant")
        if schema.weight:
            raise ValueError("the published qop takes no data.weight; use the default variant")
