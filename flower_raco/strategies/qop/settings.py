"""The settings that both variants of `qop` share, and those of the published one."""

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

Size = Annotated[Positive, Field(ge=1e-6, le=1e9)]
Amount = Annotated[Number, Field(ge=0, le=1e12)]


class PerturbationSettings(StrategySettings):
    name: Literal["qop"] = "qop"
    anchor: str | None = None
    """The folder of an earlier run, whose model is public."""
    l1: Amount = 0.0
    box: Size | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        if not model.family.has_coefficients:
            raise ValueError("qop fits only the linear model")
        return super().read(given, schema, model)

    def require_fit(self, schema: Schema) -> None:
        if schema.outputs > 1:
            raise ValueError('qop fits a range or two classes; for more, use name = "raco"')
        if schema.width > MAX_MOMENTS_WIDTH:
            raise ValueError(f"qop takes at most {MAX_MOMENTS_WIDTH:,} encoded features")

    def region(self, width: int, box: float, bias: float = math.inf) -> Region:
        """The L1 penalty and the box, which are on the weights. `bias` bounds the bias alone."""
        high = np.array([*[box] * (width - 1), bias])
        return Region(np.array([*[self.l1] * (width - 1), 0.0]), -high, high)


class ConditionalSettings(PerturbationSettings):
    """The paper's mechanism, whose guarantee holds only if the records can be interpolated."""

    variant: Literal["published"] = "published"
    assume_interpolation: Annotated[bool, Field(strict=True)] = False
    anchor_distance: Amount | None = None
    tolerance: Amount = 0.0
    solver: Literal["accelerated", "stotos"] = "accelerated"
    steps: Annotated[Count, Field(le=10**7)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _stotos_is_inexact(cls, given: Any) -> Any:
        is_stotos = isinstance(given, dict) and given.get("solver") == "stotos"
        return {"tolerance": 1e-3, **given} if is_stotos else given

    @model_validator(mode="after")
    def _is_asked_for(self) -> Self:
        if not self.assume_interpolation:
            raise ValueError(
                "the published qop is private only if one model fits every record exactly; set "
                "assume_interpolation = true to assume so, or use the default variant"
            )
        if self.solver == "stotos" and not self.tolerance:
            raise ValueError("StoTOS never reaches the minimum, so its tolerance must be above 0")
        if self.steps and self.solver != "stotos":
            raise ValueError("the accelerated solver's steps follow from its tolerance")
        return self

    def require_fit(self, schema: Schema) -> None:
        super().require_fit(schema)
        if not schema.rows:
            raise ValueError("the published qop needs the public number of rows, as data.rows")
        if schema.person:
            raise ValueError("the published qop protects rows, not people; use the default variant")
